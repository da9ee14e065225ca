"""Llama 3, Qwen2 and Qwen3 beside transformers: their loss, their gradients, their text and their way back."""

import json

import pytest
from support.cli import ckpt, need_module
from support.foreign import moments
from support.runs import log, step_file, train
from support.tokenizers import END, small_tokenizer, tokenize, write_json

pytestmark = pytest.mark.frameworks
torch = need_module("torch")
transformers = need_module("transformers")

from support.language_models import (  # noqa: E402
    SCALED,
    VOCAB,
    assert_comes_back,
    assert_same_loss,
    export,
    load,
    loss,
    random_model,
    start,
)

FAMILIES = {
    "llama 3": ("llama", {"num_key_value_heads": 2, "rope_parameters": SCALED, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_theta": 50.0}, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 20, "hidden_size": 30, "rms_norm_eps": 0.05}),
}


@pytest.fixture(params=FAMILIES)
def model(request, tmp_path):
    kind, options = FAMILIES[request.param]
    model = random_model(kind, **options)
    model.save_pretrained(tmp_path / "model")
    return model


def assert_same_gradients(run, model, names):
    """After one update with a beta1 of 0, the first moment is the gradient."""
    loss(model).backward()
    for name in names:
        ours = torch.frombuffer(bytearray(moments(run, name)[0]), dtype=torch.float32)
        theirs = model.get_parameter(name).grad.flatten()
        assert (ours - theirs).norm() < 2e-5 * theirs.norm(), name


def test_the_loss_is_the_same_here_and_after_an_export(tmp_path, model):
    assert type(assert_comes_back(tmp_path / "model", model)) is type(model)


def test_every_gradient_is_that_of_transformers(tmp_path, model):
    start(tmp_path / "run", "--init", tmp_path / "model", "--beta1", 0, steps=1)
    assert_same_gradients(tmp_path / "run", model, dict(model.named_parameters()))


@pytest.mark.parametrize("learner", ["q_norm", "k_norm"])
def test_the_backward_pass_reaches_a_norm_of_heads_that_alone_learns(tmp_path, learner):
    model = random_model("qwen3", head_dim=12)
    model.save_pretrained(tmp_path / "model")
    name = f"model.layers.0.self_attn.{learner}.weight"
    frozen = [other for other, _ in model.named_parameters() if other != name]
    start(tmp_path / "run", "--init", tmp_path / "model", "--beta1", 0, "--freeze", *frozen, steps=1)
    assert_same_gradients(tmp_path / "run", model, [name])


def test_a_resumed_run_ends_in_the_bytes_of_one_that_never_stopped(tmp_path, model):
    start(tmp_path / "whole", "--init", tmp_path / "model", "--threads", 1, steps=4)
    start(tmp_path / "parts", "--init", tmp_path / "model", "--threads", 3, "--recompute", steps=2)
    start(tmp_path / "parts", steps=4)
    assert step_file(tmp_path / "parts", 4).read_bytes() == step_file(tmp_path / "whole", 4).read_bytes()
    needs_scaling = step_file(tmp_path / "whole", 4).read_bytes()[12] & 16 != 0
    assert needs_scaling == (model.config.rope_parameters["rope_type"] == "llama3")


def test_generate_and_eval_agree_with_transformers(tmp_path, model):
    flags = ["--temperature", 0, "--tokens", 15, "--no-stop", "--json"]
    ours = json.loads(ckpt("generate", tmp_path / "model", *flags).stdout)
    tokens = torch.tensor([ours["prompt_tokens"] + ours["tokens"]])
    assert model(tokens[:, :-1]).logits[0].argmax(-1).tolist() == ours["tokens"]

    start(tmp_path / "run", "--init", tmp_path / "model")
    flags = ["--val", tmp_path / "tokens.bin", "--batch", 2, "--seq", 12, "--val-batches", 1, "--json"]
    assert json.loads(ckpt("eval", tmp_path / "model", *flags).stdout)["loss"] == log(tmp_path / "run")[-1]["val_loss"]


@pytest.mark.parametrize("flags", [["--arch", "qwen2"], ["--arch", "qwen3", "--head-size", 12]], ids=["qwen2", "qwen3"])
def test_a_model_that_was_begun_here_loads_in_transformers(tmp_path, flags):
    sizes = ["--layers", 2, "--heads", 4, "--kv-heads", 2, "--channels", 32, "--vocab", VOCAB]
    start(tmp_path / "run", *sizes, *flags, "--lr", 0.01, steps=5)
    back = load(export(tmp_path / "run"))
    assert back.config.model_type == flags[1]
    assert_same_loss(tmp_path / "run", back)


# The keys as transformers 4 wrote them, which is how the published models have them.
OLD_SCALING = {key: value for key, value in SCALED.items() if key != "rope_theta"}
UNUSED_WINDOW = {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("kind", "options", "keys"),
    [
        ("llama", {}, {"rope_scaling": OLD_SCALING, "rope_theta": 50.0}),
        ("llama", {}, {"rope_scaling": {"type": "llama3", "factor": 4, "low_freq_factor": 1, "high_freq_factor": 2}}),
        ("qwen2", {}, UNUSED_WINDOW | {"rope_theta": 1e6, "use_mrope": False, "num_key_value_heads": 2}),
        ("qwen2", {"num_key_value_heads": 4}, {"num_key_value_heads": None}),
        ("qwen3", {"head_dim": 128}, UNUSED_WINDOW | {"rope_scaling": None, "num_key_value_heads": 2}),
    ],
)
def test_older_and_absent_keys_mean_what_they_mean_to_transformers(tmp_path, kind, options, keys):
    random_model(kind, **options).save_pretrained(tmp_path / "model")
    path = tmp_path / "model" / "config.json"
    absent = {"rope_parameters", "layer_types", "head_dim", "num_key_value_heads", "rms_norm_eps"}
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key not in absent} | keys)
    )
    assert_comes_back(path.parent, load(path.parent))


@pytest.mark.parametrize("arch", ["llama", "qwen2", "qwen3"])
def test_a_tokenizer_from_another_family_keeps_its_rules_in_an_export(tmp_path, text, arch):
    """As GPT-2's, its tokenizer_config.json names no class. Qwen's rules would take the digits one by one."""
    source = tmp_path / "tokenizer"
    source.mkdir()
    write_json(source / "tokenizer.json", small_tokenizer())
    write_json(source / "tokenizer_config.json", {"model_max_length": 1024})
    train(tmp_path / "run", "--arch", arch, "--layers", 1, "--tokenizer", source, "--train", text, "--steps", 0)
    convert = ["convert", tmp_path / "run", tmp_path / "hf", "--to", "hf", "--weights-only"]
    if arch == "qwen2":
        assert "PreTrainedTokenizerFast" in ckpt(*convert, code=1).stderr
        convert.append("--allow-lossy")
    ckpt(*convert)
    loader = transformers.PreTrainedTokenizerFast if arch == "qwen2" else transformers.AutoTokenizer
    tokenizer = loader.from_pretrained(tmp_path / "hf")
    assert tokenizer.encode("the king 12") == tokenize(tmp_path, "the king 12", source)
    assert tokenizer.eos_token_id == END
