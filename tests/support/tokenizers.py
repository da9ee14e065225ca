"""A small tokenizer.json made without any library, and reading what `ckpt tokenize` writes."""

import array
import json
import struct

from support.cli import ckpt

VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
HIDDEN = [byte for byte in range(256) if byte not in VISIBLE]
LETTERS = {byte: chr(byte) for byte in VISIBLE} | {byte: chr(256 + place) for place, byte in enumerate(HIDDEN)}
MERGES = ["t h", "th e", "Ġ the", "i n", "in g", "Ġ k", "Ġk ing", "a a", "aa aa", "Ġ Ġ", "ĠĠ ĠĠ", "1 2", "Ċ Ċ", ". Ċ"]
END = 256 + len(MERGES)


def byte_level(**options):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True} | options


def added(token, content, **options):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"id": token, "content": content} | plain | options


def small_tokenizer(model=None, **parts):
    """Byte b is token 255 - b, so that text that was read as bytes cannot pass for its tokens."""
    vocab = {LETTERS[byte]: 255 - byte for byte in range(256)}
    vocab |= {merge.replace(" ", ""): 256 + rank for rank, merge in enumerate(MERGES)}
    return {
        "version": "1.0",
        "added_tokens": [added(END, "<|endoftext|>")],
        "pre_tokenizer": byte_level(),
        "decoder": byte_level(),
        "model": {"type": "BPE", "vocab": vocab, "merges": MERGES} | (model or {}),
    } | parts


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def read_shard(path):
    data = path.read_bytes()
    magic, version, count = struct.unpack_from("<3i", data)
    tokens = array.array({(20240520, 1): "H", (20240801, 7): "I"}[magic, version], data[1024:]).tolist()
    assert len(tokens) == count and not any(data[12:1024])
    return tokens


def tokenize(folder, text, tokenizer, *flags):
    (folder / "input.txt").write_bytes(text.encode())
    ckpt("tokenize", folder / "input.txt", "--tokenizer", tokenizer, "-o", folder / "tokens.bin", *flags)
    return read_shard(folder / "tokens.bin")
