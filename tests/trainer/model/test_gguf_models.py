"""Models and vocabularies that llama.cpp's Python package wrote, into the trainer and to transformers."""

import json

import pytest
from support.cli import ckpt, need_module
from support.foreign import moments

pytestmark = pytest.mark.frameworks
torch = need_module("torch")
transformers = need_module("transformers")
tokenizers = need_module("tokenizers")
gguf = need_module("gguf")

from support.gguf_models import Type, write_gguf  # noqa: E402
from support.language_models import (  # noqa: E402
    TOKENS,
    VOCAB,
    assert_comes_back,
    export,
    load,
    logits,
    random_model,
    refusal,
    start,
)

LLAMA_3_2 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3_2["original_max_position_embeddings"] = 8192


@pytest.mark.parametrize(
    ("arch", "kind", "options"),
    [
        ("llama", Type.F32, {"num_key_value_heads": 2, "rope_parameters": {"rope_theta": 50.0}}),
        ("llama", Type.F16, {"tie_word_embeddings": True, "rms_norm_eps": 0.05}),
        ("llama", Type.BF16, {"head_dim": 6}),
        ("llama", Type.Q8_0, {"num_key_value_heads": 1, "tie_word_embeddings": True}),
        ("llama", Type.Q4_0, {"num_key_value_heads": 2}),
        ("llama", Type.Q5_0, {}),
        ("llama", Type.F32, {"head_dim": 64, "rope_parameters": LLAMA_3_2, "max_position_embeddings": 131072}),
        ("qwen2", Type.Q8_0, {"tie_word_embeddings": True}),
        ("qwen3", Type.BF16, {"head_dim": 16}),
        ("gpt2", Type.F16, {"tie_word_embeddings": False}),
        ("gpt2", Type.Q4_0, {"layer_norm_epsilon": 0.05}),
    ],
)
def test_a_model_computes_the_same_here_and_in_transformers(tmp_path, arch, kind, options):
    model = random_model(arch, **options)
    path = write_gguf(tmp_path / "a.gguf", model, kind)
    assert_comes_back(path, model)
    ckpt("convert", path, tmp_path / "a.ckpt")
    for source in (path, tmp_path / "a.ckpt"):
        back = load(export(source))
        assert torch.equal(logits(back), logits(model))
        assert back.num_parameters() == model.num_parameters()


def test_a_llama_3_keeps_its_scaling_through_a_cast(tmp_path):
    model = random_model("llama", head_dim=64, rope_parameters=LLAMA_3_2, max_position_embeddings=131072)
    ckpt("edit", write_gguf(tmp_path / "a.gguf", model), tmp_path / "a.ckpt", "--cast", "bf16")
    assert load(export(tmp_path / "a.ckpt")).config.rope_parameters == LLAMA_3_2


def test_heads_that_lie_across_pieces_get_their_rows_back(tmp_path):
    model = random_model("llama", num_hidden_layers=1, hidden_size=736, num_attention_heads=8)
    back = load(export(write_gguf(tmp_path / "a.gguf", model, Type.Q8_0)))
    torch.testing.assert_close(back.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert back.config.rms_norm_eps == 1e-6


def test_a_gpt2_with_a_copy_of_its_table_as_the_head_is_tied_and_reaches_llmc(tmp_path):
    model = random_model("gpt2")
    table = model.lm_head.weight.detach().numpy()
    path = write_gguf(tmp_path / "a.gguf", model, more=lambda writer: writer.add_tensor("output.weight", table))
    ckpt("convert", path, tmp_path / "a.bin", "--to", "llmc", "--allow-lossy")
    assert torch.equal(logits(load(export(tmp_path / "a.bin"))), logits(model))


def test_the_padding_token_gets_no_gradient(tmp_path):
    path = write_gguf(
        tmp_path / "a.gguf", random_model("llama"), more=lambda writer: writer.add_pad_token_id(TOKENS[0])
    )
    start(tmp_path / "run", "--init", path, steps=1)
    first = torch.frombuffer(bytearray(moments(tmp_path / "run", "model.embed_tokens.weight")[0]), dtype=torch.float32)
    assert set(first.view(VOCAB, -1).any(1).nonzero().flatten().tolist()) == set(TOKENS[:-1]) - {TOKENS[0]}


def test_settings_that_change_nothing_are_accepted(tmp_path):
    def more(writer):
        writer.add_expert_count(0)
        writer.add_rope_dimension_count(8)
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(1.0)
        writer.add_rope_scaling_orig_ctx_len(16)
        writer.add_causal_attention(True)

    model = random_model("llama")
    assert torch.equal(logits(load(export(write_gguf(tmp_path / "a.gguf", model, more=more)))), logits(model))


REFUSED = {
    'general.architecture "gemma"': lambda writer: writer.add_string("general.architecture", "gemma"),
    'llama.rope.scaling.type "yarn"': lambda writer: writer.add_rope_scaling_type(gguf.RopeScalingType.YARN),
    "llama.rope.scaling.factor 4": lambda writer: writer.add_rope_scaling_factor(4.0),
    "llama.rope.dimension_count 4": lambda writer: writer.add_rope_dimension_count(4),
    "llama.attention.value_length 4": lambda writer: writer.add_value_length(4),
    "llama.attention.sliding_window 8": lambda writer: writer.add_sliding_window(8),
    "llama.attention.causal false": lambda writer: writer.add_causal_attention(False),
    "llama.expert_count 8": lambda writer: writer.add_expert_count(8),
    "rope_freqs.weight scales": lambda writer: writer.add_tensor("rope_freqs.weight", torch.full([4], 2.0).numpy()),
    "blk.0.attn_q.bias": lambda writer: writer.add_tensor("blk.0.attn_q.bias", torch.ones(32).numpy()),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, cause):
    def more(writer):
        if "architecture" in cause:
            del writer.kv_data[0]["general.architecture"]
        REFUSED[cause](writer)

    path = write_gguf(tmp_path / "a.gguf", random_model("llama"), Type.F32, more)
    for message in (refusal(path), ckpt("convert", path, tmp_path / "hf", "--to", "hf", code=1).stderr):
        assert "Unsupported" in message and cause in message


TEXT = "We'LL pay 1234567 or 12;\n\n  it's naïve 重み \"x\\y\"!\n<end>1234567 a<tool>b  "
CUTS = tokenizers.pre_tokenizers
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
LLAMA3 += r"|\s+(?!\S)|\s+"
WORDS = {
    "gpt-2": [],
    "smollm": [CUTS.Digits(individual_digits=True)],
    "llama-bpe": [CUTS.Split(tokenizers.Regex(LLAMA3), "isolated")],
}


def gguf_with_vocabulary(tmp_path, pre, kind="gpt2", change=lambda tokens: tokens):
    """The file and its tokenizer, whose merges cross every boundary of words, so that a wrong one shows."""
    original = tokenizers.Tokenizer(tokenizers.models.BPE())
    original.pre_tokenizer = CUTS.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"initial_alphabet": CUTS.ByteLevel.alphabet(), "special_tokens": ["<start>", "<end>"]}
    pairs = [TEXT[at : at + 2] for at in range(len(TEXT))]
    original.train_from_iterator(pairs, tokenizers.trainers.BpeTrainer(show_progress=False, **options))
    original.add_tokens(["<tool>"])
    last = CUTS.ByteLevel(add_prefix_space=False, use_regex=pre != "llama-bpe")
    original.pre_tokenizer = CUTS.Sequence([*WORDS.get(pre, []), last])
    tokens = [original.id_to_token(index) for index in range(original.get_vocab_size())]

    def more(writer):
        writer.add_tokenizer_model(kind)
        writer.add_tokenizer_pre(pre)
        writer.add_token_list(change(tokens))
        writer.add_token_types([3, 3, *[1] * (len(tokens) - 3), 4])
        writer.add_token_merges([" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(1)
        writer.add_chat_template("{{ messages }}")

    model = random_model("llama", vocab_size=len(tokens))
    return write_gguf(tmp_path / "a.gguf", model, more=more), model, original


@pytest.mark.parametrize("pre", WORDS)
def test_a_byte_level_vocabulary_becomes_the_same_tokenizer(tmp_path, pre):
    path, model, original = gguf_with_vocabulary(tmp_path, pre)
    assert_comes_back(path, model)
    for folder in (export(path), tmp_path / "a.gguf-run-hf"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = tokenizer.encode(TEXT)
        assert tokens == [0] * (pre == "llama-bpe") + original.encode(TEXT).ids
        assert tokenizer.decode(tokens, skip_special_tokens=True) == TEXT.replace("<end>", "")
        assert (tokenizer.bos_token, tokenizer.eos_token) == ("<start>", "<end>")
        assert tokenizer.chat_template == "{{ messages }}"
        for name in ("config.json", "generation_config.json"):
            config = json.loads((folder / name).read_text())
            assert (config["bos_token_id"], config["eos_token_id"]) == (0, 1)


@pytest.mark.parametrize(("kind", "pre"), [("llama", "default"), ("gpt2", "tekken")])
def test_with_another_vocabulary_the_model_comes_without_a_tokenizer(tmp_path, kind, pre):
    path, model, _ = gguf_with_vocabulary(tmp_path, pre, kind)
    assert assert_comes_back(path, model).config.eos_token_id == 1
    assert not list(export(path).glob("tokenizer*"))


def test_a_vocabulary_with_a_token_twice_is_refused(tmp_path):
    path, _, _ = gguf_with_vocabulary(tmp_path, "gpt-2", change=lambda tokens: [*tokens[:9], tokens[2], *tokens[10:]])
    assert "token 9 of tokenizer.ggml.tokens" in refusal(path)


@pytest.mark.parametrize("pre", WORDS)
def test_generate_and_eval_read_text_by_the_files_own_vocabulary(tmp_path, pre):
    path, model, original = gguf_with_vocabulary(tmp_path, pre)
    tokens = original.encode(TEXT).ids
    result = json.loads(ckpt("generate", path, "--prompt", TEXT, "--tokens", 1, "--json").stdout)
    assert result["prompt_tokens"] == [0] * (pre == "llama-bpe") + tokens
    (tmp_path / "text.txt").write_text(TEXT)
    flags = ["--val", tmp_path / "text.txt", "--batch", 1, "--seq", 8, "--val-batches", 1, "--json"]
    first = torch.tensor([tokens[:9]])
    expected = model(first, labels=first).loss.item()
    assert json.loads(ckpt("eval", path, *flags).stdout)["loss"] == pytest.approx(expected, abs=1e-4)


def test_a_prompt_for_another_vocabulary_is_refused_by_name(tmp_path):
    path, _, _ = gguf_with_vocabulary(tmp_path, "tekken")
    assert "tekken" in ckpt("generate", path, "--prompt", "the", code=1).stderr
