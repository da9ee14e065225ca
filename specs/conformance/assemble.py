"""Makes a file around any manifest, well formed or not, with every digest right. It shares no code with a reader."""

import json
import math
import struct
from collections.abc import Sequence
from typing import Any

from xxhash import xxh3_128_digest

MAGIC = b"\x89CKPT\r\n\x1a"
PIECE_BYTES = 2**20
WIDTHS = {"f64": 8, "f32": 4, "f16": 2, "bf16": 2, "c32": 4, "c64": 8, "c128": 16}
WIDTHS |= {f"{sign}{bits}": bits // 8 for sign in "iu" for bits in (8, 16, 32, 64)}
WIDTHS |= dict.fromkeys(["bool", "f8e4m3", "f8e5m2", "f8e4m3fnuz", "f8e5m2fnuz", "f8e8m0", "f4e2m1x2"], 1)
Tree = dict[str, Any]


def storage(
    name: str = "w", role: str = "frozen", dtype: str = "f32", shape: Sequence[Any] = (3,), **attributes: Any
) -> Tree:
    return {"name": name, "role": role, "dtype": dtype, "shape": list(shape)} | attributes


def manifest(*storages: Tree, **members: Any) -> Tree:
    return {"step": None, "storages": list(storages), "omitted": [], "optimizers": [], "metadata": None} | members


def text_of(tree: Any) -> bytes:
    return json.dumps(tree, ensure_ascii=False, separators=(",", ":")).encode()


def field_sizes(tree: Tree) -> list[int]:
    elements = [(s, math.prod(s["shape"])) for s in tree["storages"]]
    data = [count * WIDTHS.get(s["dtype"], 1) for s, count in elements]
    return data + [4 * count for s, count in elements if s["role"] == "trainable" for _ in range(2)]


def pattern(size: int, seed: int) -> bytes:
    """Bytes from 1 to 63, which are finite and positive in every float type wider than four bits."""
    return (bytes(1 + (seed * 7 + index) % 63 for index in range(63)) * (size // 63 + 1))[:size]


def header(text: bytes, version: int = 1, features: int = 0, length: int | None = None) -> bytes:
    covered = MAGIC + struct.pack("<IIQ", version, features, len(text) if length is None else length)
    return covered + xxh3_128_digest(covered + text)


def assemble(text: bytes, fields: Sequence[bytes] = (), version: int = 1, features: int = 0) -> bytes:
    file = bytearray(header(text, version, features) + text)
    file += bytes(-len(file) % 4096)
    table = bytearray()
    for field in fields:
        file += bytes(-len(file) % 64) + field
        for start in range(0, len(field), PIECE_BYTES):
            table += xxh3_128_digest(field[start : start + PIECE_BYTES])
    return bytes(file + table + xxh3_128_digest(bytes(file[24:40] + table)))


def checkpoint(tree: Tree, given: dict[int, bytes] | None = None) -> bytes:
    """The file of a manifest. The fields that are not `given`, by their index, hold a pattern."""
    fields = [(given or {}).get(index, pattern(size, index)) for index, size in enumerate(field_sizes(tree))]
    return assemble(text_of(tree), fields)
