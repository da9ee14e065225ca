"""Hugging Face's models into the trainer and back, and what is refused on either way."""

import json

import pytest
from support.cli import cat, ckpt, need_module
from support.foreign import moments, roles

pytestmark = pytest.mark.frameworks
torch = need_module("torch")
transformers = need_module("transformers")
safetensors = need_module("safetensors.torch")

from support.language_models import (  # noqa: E402
    SCALED,
    VOCAB,
    assert_comes_back,
    assert_same_loss,
    export,
    load,
    random_model,
    refusal,
    start,
)
from support.torch_checks import raw  # noqa: E402

SMALL = ["--layers", 1, "--heads", 4, "--channels", 32, "--vocab", VOCAB]


def save(model, tmp_path, **options):
    model.save_pretrained(tmp_path / "model", **options)
    return tmp_path / "model"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def change_config(folder, without=(), **keys):
    config = {key: value for key, value in config_of(folder).items() if key not in without}
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


def change_weights(folder, change):
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in safetensors.load_file(path).items()}
    change(weights)
    path.unlink()
    safetensors.save_file(weights, path, {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"n_inner": 40, "layer_norm_epsilon": 0.05, "tie_word_embeddings": False}),
        ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.05, "rope_parameters": {"rope_theta": 50.0}}),
        ("llama", {"num_key_value_heads": 2, "head_dim": 6}),
    ],
)
def test_a_model_computes_the_same_here_and_after_its_export(tmp_path, kind, options):
    model = random_model(kind, **options)
    back = assert_comes_back(save(model, tmp_path), model)
    assert (back.config.bos_token_id, back.config.eos_token_id) == (3, 4)
    assert back.num_parameters() == model.num_parameters()


@pytest.mark.parametrize(("kind", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float16)])
def test_narrow_shards_come_back_as_f32_also_through_a_ckpt_file(tmp_path, kind, dtype):
    folder = save(random_model(kind).to(dtype), tmp_path, max_shard_size="12KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    change_config(folder, torch_dtype=config_of(folder)["dtype"])
    ckpt("convert", folder, tmp_path / "a.ckpt")
    assert_comes_back(tmp_path / "a.ckpt", load(folder, dtype=torch.float32))
    assert config_of(tmp_path / "a.ckpt-run-hf")["torch_dtype"] == "float32"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_matrix_of_several_pieces_is_transposed_exactly(tmp_path, dtype):
    model = random_model("gpt2", num_hidden_layers=1, hidden_size=36, n_inner=15001).to(dtype)
    start(tmp_path / "run", "--init", save(model, tmp_path))
    for name in ("h.0.mlp.c_fc.weight", "h.0.mlp.c_proj.weight"):
        assert cat(tmp_path / "run", name) == raw(model.transformer.get_parameter(name).detach().float().t())


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("llama", {}),
        ("llama", {"rope_theta": 50, "rope_scaling": None}),
        ("llama", {"rope_theta": 50, "rope_parameters": {"rope_theta": 7.0}}),
        ("gpt2", {"n_head": 1, "num_attention_heads": 4}),
    ],
)
def test_old_and_absent_keys_mean_what_they_mean_to_transformers(tmp_path, kind, keys):
    model = random_model(kind)
    model.get_input_embeddings().weight.data *= 0.01  # so that the epsilon counts
    needed = {"model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"}
    needed |= {"num_attention_heads", "n_embd", "n_layer", "n_positions", "bos_token_id", "eos_token_id"}
    folder = save(model, tmp_path)
    change_config(folder, config_of(folder).keys() - needed, **keys)
    assert_comes_back(folder, load(folder))


TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INVERSE = "model.layers.0.self_attn.rotary_emb.inv_freq"


@pytest.mark.parametrize(
    ("change", "tied"),
    [
        (lambda weights: weights.update({HEAD: weights[TABLE].clone(), INVERSE: torch.ones(4)}), True),
        (lambda weights: weights.update({HEAD: weights.pop(TABLE)}), True),
        (lambda weights: weights.update({name[6:]: weights.pop(name) for name in list(weights)}), True),
        (lambda weights: weights.update({HEAD: -weights[TABLE]}), False),
    ],
    ids=["a copy", "the head alone", "the body alone", "another head"],
)
def test_a_tied_model_is_found_however_it_was_saved(tmp_path, change, tied):
    folder = change_weights(save(random_model("llama", tie_word_embeddings=True), tmp_path), change)
    back = assert_comes_back(folder, transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert back.config.tie_word_embeddings == tied


def test_a_llama_goes_on_from_a_trainer_folder_and_gives_its_moments_back(tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(16).view(2, 8)]
    arguments = transformers.TrainingArguments(
        str(tmp_path / "theirs"), max_steps=1, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    trainer = transformers.Trainer(random_model("llama", num_key_value_heads=1), arguments, train_dataset=rows)
    trainer.train()
    start(tmp_path / "run", "--continue-from", tmp_path / "theirs", steps=1)
    folder = export(tmp_path / "run")
    for name, parameter in trainer.model.named_parameters():
        state = trainer.optimizer.state[parameter]
        assert moments(folder, name) == [raw(state["exp_avg"]), raw(state["exp_avg_sq"])]


def test_a_llama_that_was_trained_here_loads_in_transformers(tmp_path):
    start(tmp_path / "run", *SMALL, "--arch", "llama", "--kv-heads", 2, "--rope-theta", 30, "--lr", 0.01, steps=5)
    assert_same_loss(tmp_path / "run", load(export(tmp_path / "run")))


def test_a_cut_vocabulary_is_exported_without_the_tokens_that_it_lost(tmp_path):
    model = random_model("llama", vocab_size=60, pad_token_id=55, tie_word_embeddings=True)
    start(tmp_path / "run", "--init", save(model, tmp_path))
    ckpt("edit", tmp_path / "run", tmp_path / "cut.ckpt", "--resize", f"{TABLE}=55")
    config = load(export(tmp_path / "cut.ckpt")).config
    assert (config.vocab_size, config.pad_token_id, config.eos_token_id) == (55, None, 4)


def test_running_statistics_are_taken_over_as_state(tmp_path):
    start(tmp_path / "first", *SMALL, "--norm", "batch", steps=2)
    start(tmp_path / "second", "--init", tmp_path / "first")
    assert roles(tmp_path / "second")["ln_f.running_var"] == "state"
    assert cat(tmp_path / "second", "ln_f.running_var") == cat(tmp_path / "first", "ln_f.running_var")


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("llama", "model_type", "mistral"),
        ("llama", "rope_scaling", {"type": "linear", "factor": 2.0}),
        ("llama", "rope_parameters", SCALED | {"attention_factor": 2}),
        ("qwen2", "rope_scaling", {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4}),
        ("qwen2", "use_sliding_window", True),
        ("qwen3", "use_sliding_window", True),
        ("qwen3", "attention_bias", True),
        ("qwen3", "model_type", "qwen3_moe"),
        ("llama", "rope_parameters", {"rope_type": "default", "partial_rotary_factor": 0.5}),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "attention_bias", True),
        ("llama", "mlp_bias", True),
        ("llama", "hidden_act", "gelu"),
        ("llama", "sliding_window", 8),
        ("llama", "attention_chunk_size", 8),
        ("llama", "layer_types", ["full_attention", "sliding_attention"]),
        ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.5}}),
        ("gpt2", "pruned_heads", {"0": [1]}),
        ("llama", "is_causal", False),
        ("llama", "quantization_config", {"quant_method": "gptq"}),
        ("gpt2", "activation_function", "gelu"),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "add_cross_attention", True),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, kind, key, value):
    message = refusal(change_config(save(random_model(kind), tmp_path), **{key: value}))
    assert f"Unsupported: config.json has {key} {json.dumps(value, separators=(',', ':'))}" in message


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"hidden_size": "32"}, "needs one whole number for hidden_size"),
        ({"num_attention_heads": 0}, "heads is 0"),
        ({"num_key_value_heads": 3}, "not divisible"),
        ({"intermediate_size": 65}, "model.layers.0.mlp.gate_proj.weight is f32 [64, 32]"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "needs a positive factor"),
        ({"rope_scaling": SCALED | {"high_freq_factor": 1}}, "needs a high_freq_factor above"),
        ({"rope_scaling": SCALED, "original_max_position_embeddings": 8}, "has original_max_position_embeddings 8"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2."),
        ({"num_hidden_layers": 1}, "would not use: model.layers.1."),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
    ],
)
def test_a_config_that_does_not_describe_the_weights_is_refused(tmp_path, keys, cause):
    assert cause in refusal(change_config(save(random_model("llama", tie_word_embeddings=True), tmp_path), **keys))


def test_a_bias_that_the_config_does_not_mention_is_refused_by_name(tmp_path):
    folder = change_config(save(random_model("llama", attention_bias=True), tmp_path), ["attention_bias"])
    assert "model.layers.0.self_attn.q_proj.bias" in refusal(folder)


@pytest.mark.parametrize(
    ("flags", "target", "cause"),
    [
        (["--norm", "rms"], "hf", "no GPT-2 with rms norm"),
        (["--arch", "llama", "--norm", "batch"], "hf", "no Llama with batch norm"),
        (["--norm", "group", "--norm-groups", 2], "llmc", "has group norm"),
        (["--arch", "llama"], "llmc", "has the Llama architecture"),
        ({"n_inner": 40}, "llmc", "has an MLP of width 40"),
        ({"layer_norm_epsilon": 0.01}, "llmc", "has the norm epsilon 0.01"),
        ({"tie_word_embeddings": False}, "llmc", "has an untied head"),
    ],
)
def test_a_model_that_the_other_program_cannot_express_is_refused_by_name(tmp_path, flags, target, cause):
    if isinstance(flags, dict):
        save(random_model("gpt2", **flags), tmp_path)
    else:
        start(tmp_path / "model", *SMALL, *flags)
    refused = ckpt("convert", tmp_path / "model", tmp_path / "out", "--to", target, "--allow-lossy", code=1)
    assert cause in refused.stderr
    assert not (tmp_path / "out").exists()
