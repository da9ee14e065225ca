"""Our tokens beside those of Hugging Face's `tokenizers`."""

import json
import random
import struct
import unicodedata

import pytest
from support.cli import ROOT, need_module
from support.hub import GPT2, SMOLLM2, hub_model
from support.tokenizers import END, LETTERS, added, byte_level, small_tokenizer, tokenize, write_json

pytestmark = pytest.mark.frameworks
tokenizers = need_module("tokenizers")

NFC = {"type": "NFC"}
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
FRAGMENTS = [
    *["the", " the", " king", "aaa", "I'll", "WE'RE", "'s", "'ſ", "don’t", "x_y", "12", "1234567", "3.14", "٣٤", "Ⅻ½²"],
    *[
        " ",
        " ",
        "   ",
        "\t",
        "\n",
        "\r\n",
        ".\n\n",
        "\x0b",
        "\x1c",
        "\x85",
        "\xa0",
        "\u180e",
        "\u2028",
        "\u3000",
        "\ufeff",
    ],
    *[
        "\0",
        "\x04",
        "\x04\x06",
        "naïve",
        "e\u0301",
        "重みを保存",
        "检查点。",
        "한국어",
        "ภาษาไทย",
        "हिन्दी",
        "שלום",
        "𠀋",
    ],
    *[
        "😀",
        "👩‍👩‍👧",
        "🇳🇴",
        "👍🏽",
        "❤️",
        "🩷",
        "->",
        "){",
        "<",
        "<|",
        "<|endoftext|>",
        "<|im_end|>",
        "<a>",
        "<a>b",
        "ab",
    ],
]


def mixture(count=6000):
    return "".join(random.Random(0).choices(FRAGMENTS, k=count))


def code():
    return "".join((ROOT / name).read_text() for name in ("trainer/text/pattern.cpp", "specs/reader.py"))


def assert_same_tokens(folder, text, path):
    theirs = tokenizers.Tokenizer.from_file(str(path)).encode(text, add_special_tokens=False).ids
    assert tokenize(folder, text, path) == theirs


def split(regex, behavior="Isolated", invert=False):
    step = {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}
    return {"type": "Sequence", "pretokenizers": [step, byte_level(use_regex=False)]}


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_real_tokenizers_on_code_emoji_and_cjk(tmp_path, name):
    assert_same_tokens(tmp_path, code() + mixture(), hub_model(name) / "tokenizer.json")


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_real_tokenizers_on_shakespeare(shared, tmp_path, name):
    assert_same_tokens(tmp_path, (shared / "tinyshakespeare.txt").read_text(), hub_model(name) / "tokenizer.json")


def test_llmcs_file_of_gpt2s_pieces_encodes_as_gpt2(tmp_path):
    path = hub_model(GPT2) / "tokenizer.json"
    vocab = json.loads(path.read_text())["model"]["vocab"]
    byte_of = {letter: byte for byte, letter in LETTERS.items()}
    pieces = [bytes([len(name), *map(byte_of.get, name)]) for name in sorted(vocab, key=vocab.get)]
    (tmp_path / "gpt2.bin").write_bytes(struct.pack("<4i1008x", 20240328, 2, len(pieces), 50256) + b"".join(pieces))
    text = code() + mixture()
    assert tokenize(tmp_path, text, tmp_path / "gpt2.bin") == tokenize(tmp_path, text, path)


@pytest.mark.parametrize(
    "steps",
    [
        byte_level(),
        byte_level(add_prefix_space=True),
        split(LLAMA3),
        split(LLAMA3.replace("{1,3}", "")),
        split(r"[\p{Lu}\p{Lo}]+|\d|[一-龥\-]+"),
        split(r"\p{L}+|\s", "Removed", invert=True),
        {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": False}, byte_level()]},
        {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, byte_level()]},
    ],
)
def test_each_word_is_where_theirs_is(tmp_path, steps):
    """Every one of their words is a token, so a boundary in any other place shows."""
    text = mixture()
    config = small_tokenizer(pre_tokenizer=steps, added_tokens=[], model={"ignore_merges": True})
    vocab = config["model"]["vocab"]
    for word, _ in tokenizers.Tokenizer.from_str(json.dumps(config)).pre_tokenizer.pre_tokenize_str(text):
        vocab.setdefault(word, len(vocab))
    assert_same_tokens(tmp_path, text, write_json(tmp_path / "tokenizer.json", config))


@pytest.mark.parametrize("option", ["lstrip", "rstrip", "single_word", "normalized"])
def test_added_tokens_and_their_options(tmp_path, option):
    chosen = {option: True}
    tokens = [added(END, "<a>b", **chosen), added(END + 1, "<a>"), added(END + 2, "ab", **chosen)]
    tokens += [added(END + 3, "   ", special=False), added(257, "the", **chosen)]
    config = small_tokenizer(added_tokens=tokens, pre_tokenizer=byte_level(add_prefix_space=True))
    assert_same_tokens(tmp_path, mixture(), write_json(tmp_path / "tokenizer.json", config))


@pytest.mark.parametrize("model", [{}, {"unk_token": "?"}, {"unk_token": "?", "fuse_unk": True}])
def test_merges_as_pairs_in_any_order_and_bytes_without_a_token(tmp_path, model):
    config = small_tokenizer(model=model, added_tokens=[])
    config["model"]["merges"] = [merge.split(" ") for merge in reversed(config["model"]["merges"])]
    for byte in (4, 6, 0xE9):
        del config["model"]["vocab"][LETTERS[byte]]
    assert_same_tokens(tmp_path, mixture(), write_json(tmp_path / "tokenizer.json", config))


def normalizable():
    """Every character that has a combining class or decomposes in Python's Unicode, which is newer than theirs."""
    everything = map(chr, range(0x110000))
    return [each for each in everything if unicodedata.combining(each) or not unicodedata.is_normalized("NFD", each)]


def assert_same_with_nfc(folder, text, **parts):
    config = small_tokenizer(**{"normalizer": NFC} | parts)
    assert_same_tokens(folder, text, write_json(folder / "tokenizer.json", config))


def test_nfc_of_each_character_whole_decomposed_and_between_marks(tmp_path):
    cases = (f"{each} {unicodedata.normalize('NFD', each)} a\u0345{each}\u0334 " for each in normalizable())
    assert_same_with_nfc(tmp_path, "".join(cases))


def test_nfc_of_marks_and_jamo_in_any_order(tmp_path):
    characters = "ae<=\0 \xc5\xea\u0300\u0301\u0302\u0323\u0327\u0338\u0344\u0345\u03b1\u07fd\u09c7\u09be\u0f73\u1e69"
    characters += "\u1100\u1161\u11a7\u11a8\uac00\u212b\u304b\u3099\u4e00\U000105d2\u0307\U00011935\U00011930"
    nested = {"type": "Sequence", "normalizers": [NFC, {"type": "Sequence", "normalizers": [NFC]}]}
    assert_same_with_nfc(tmp_path, "".join(random.Random(0).choices(characters, k=50_000)), normalizer=nested)


def test_a_long_row_of_marks_is_sorted_in_time(tmp_path):
    """A quadratic sort would take 10^11 steps."""
    count = 400_000
    path = write_json(tmp_path / "tokenizer.json", small_tokenizer(normalizer=NFC))
    text, normal = "\u0301" * count + "\u0323" * count, "\u0323" * count + "\u0301" * count
    assert tokenize(tmp_path, text, path) == [255 - byte for byte in normal.encode()]


@pytest.mark.parametrize("normalized", [False, True])
def test_added_tokens_are_sought_before_nfc_or_after_it(tmp_path, normalized):
    contents = ["<a>", "xe\u0301", "y\xe9", "ze"]
    tokens = [added(END + place, content, normalized=normalized) for place, content in enumerate(contents)]
    parts = [*contents, "x\xe9", "ye\u0301", "\u0301", "\u0338", " "]
    assert_same_with_nfc(tmp_path, "".join(random.Random(0).choices(parts, k=3000)), added_tokens=tokens)


def test_normalized_text_outlasts_a_batch_of_words(tmp_path):
    text = "e\u0301.\n" * 100_000 + "<|endoftext|>o\u0308 the king" * 20_000
    assert_same_with_nfc(tmp_path, text, pre_tokenizer=byte_level(add_prefix_space=True))
