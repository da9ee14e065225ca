"""`generate` and `eval` keep bf16 and f16 matrices as they are, and compute what they do from the same in f32."""

import json

import pytest
from support.cli import ckpt, need_module

pytestmark = pytest.mark.frameworks
torch = need_module("torch")
need_module("transformers")
need_module("gguf")

from support.gguf_models import Type, write_gguf  # noqa: E402
from support.language_models import TOKENS, random_model  # noqa: E402
from support.runs import write_shard  # noqa: E402


def results(path):
    """The context of 16 is passed, so runs of tokens are decoded as well as single ones."""
    data = write_shard(path.with_name("tokens.bin"), TOKENS)
    text = json.loads(ckpt("generate", path, "--tokens", 40, "--no-stop", "--json").stdout)["tokens"]
    return text, json.loads(ckpt("eval", path, "--val", data, "--batch", 2, "--seq", 12, "--json").stdout)["loss"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_a_folder_gives_the_tokens_and_the_loss_of_its_f32_copy(tmp_path, kind, dtype):
    model = random_model(kind).to(dtype)
    model.save_pretrained(tmp_path / "narrow")
    model.float().save_pretrained(tmp_path / "wide")
    assert results(tmp_path / "narrow") == results(tmp_path / "wide")


@pytest.mark.parametrize("kind", [Type.BF16, Type.F16])
def test_a_gguf_does_so_too(tmp_path, kind):
    model = random_model("llama")
    path = write_gguf(tmp_path / "narrow.gguf", model, kind)
    model.save_pretrained(tmp_path / "wide")
    assert results(path) == results(tmp_path / "wide")


def test_the_weights_need_half_the_memory(tmp_path):
    """No machine has room for such a batch, and the refusal says what the weights would take."""
    model = random_model("llama", vocab_size=30_000, hidden_size=64, max_position_embeddings=64)
    sizes = []
    for dtype in (torch.float32, torch.bfloat16):
        model.to(dtype).save_pretrained(tmp_path / "model")
        refusal = ckpt(
            "eval", tmp_path / "model", "--val", write_shard(tmp_path / "a.bin", TOKENS), "--batch", 2**30, code=3
        )
        sizes.append(float(refusal.stderr.split("the model needs ")[1].split()[0]))
    assert sizes[1] == pytest.approx(sizes[0] / 2, rel=0.02)
