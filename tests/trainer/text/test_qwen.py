"""Qwen's tokenizer, from a Hugging Face folder and from GGUF, beside transformers' own class for it."""

import json

import pytest
from support.cli import ckpt, need_module
from support.runs import TINY, train
from support.tokenizers import END, small_tokenizer, tokenize

pytestmark = pytest.mark.frameworks
transformers = need_module("transformers")
gguf = need_module("gguf")

ROWS = END + 16
TEXT = f"<|im_start|>the king's 1212 cafe\u0301.\n\n<tool_call>\u0338 \u1112\u1161\u11ab [PAD{ROWS - 1}]<|im_end|>"
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5


@pytest.fixture
def qwen():
    model = small_tokenizer()["model"]
    made = transformers.Qwen2Tokenizer(model["vocab"], [tuple(merge.split(" ")) for merge in model["merges"]])
    made.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    made.add_tokens(transformers.AddedToken("<tool_call>", normalized=False))
    return made


def test_a_model_may_have_more_rows_than_its_tokenizer_has_tokens(tmp_path, qwen):
    qwen.save_pretrained(tmp_path / "qwen")
    flags = ["--tokenizer", tmp_path / "qwen", "--train", tmp_path / "text.txt", "--vocab", ROWS]
    (tmp_path / "text.txt").write_text(TEXT * 100)
    train(tmp_path / "run", *TINY, *flags, "--steps", 1)
    flags = ["--prompt", TEXT, "--tokens", 300, "--no-stop", "--json"]
    result = json.loads(ckpt("generate", tmp_path / "run", *flags).stdout)
    assert result["prompt_tokens"] == qwen.encode(TEXT)
    assert max(result["tokens"]) >= len(qwen) and f"<|{max(result['tokens'])}|>" in result["text"]


@pytest.mark.parametrize("padding_type", [UNUSED, USER_DEFINED])
def test_a_padded_gguf_vocabulary_gives_the_same_tokens(tmp_path, qwen, padding_type):
    padding = [f"[PAD{token}]" for token in range(len(qwen), ROWS)]
    writer = gguf.GGUFWriter(tmp_path / "vocab.gguf", "qwen2")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(qwen.convert_ids_to_tokens(range(len(qwen))) + padding)
    writer.add_token_types([NORMAL] * END + [CONTROL] * 3 + [USER_DEFINED] + [padding_type] * len(padding))
    writer.add_token_merges(small_tokenizer()["model"]["merges"])
    writer.add_bos_token_id(END)
    writer.add_eos_token_id(END + 2)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert tokenize(tmp_path, TEXT, tmp_path / "vocab.gguf", "--end-of-text") == [END + 2, *qwen.encode(TEXT)]

    (tmp_path / "text.txt").write_text(TEXT * 100)
    flags = ["--tokenizer", tmp_path / "vocab.gguf", "--train", tmp_path / "text.txt"]
    train(tmp_path / "run", *TINY, *flags, "--steps", 0)
    result = json.loads(ckpt("generate", tmp_path / "run", "--prompt", TEXT, "--tokens", 1, "--json").stdout)
    assert result["prompt_tokens"] == qwen.encode(TEXT)
