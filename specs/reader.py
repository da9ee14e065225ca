"""A second reader, made from the specification alone and meant to be read: `reader.py validate --json PATH`."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_digest as digest

PIECE = 1 << 20
DTYPES = {1: "i8 u8 bool f8e4m3 f8e5m2 f8e4m3fnuz f8e5m2fnuz f8e8m0 f4e2m1x2", 2: "i16 u16 f16 bf16"}
DTYPES |= {4: "i32 u32 f32 c32", 8: "i64 u64 f64 c64", 16: "c128"}
WIDTH = {name: width for width, names in DTYPES.items() for name in names.split()}
INFINITY = {"f8e5m2": 0x7C, "f16": 0x7C00, "bf16": 0x7F80, "f32": 0xFF << 23, "f64": 0x7FF << 52}
NAN = {"f8e4m3": b"\x7f\xff", "f8e4m3fnuz": b"\x80", "f8e5m2fnuz": b"\x80", "f8e8m0": b"\xff", "f4e2m1x2": b""}
Form = Callable[[Any], bool]
Field = tuple[Any, str, int, int]  # storage, kind, offset, bytes


class Refused(Exception):
    """Its argument is the code."""


def need(holds: object, code: str) -> None:
    if not holds:
        raise Refused(code)


def record(**forms: Form) -> Form:
    """An object with these keys in this order. One that ends in _ may be absent, and is never empty."""
    return lambda x: (
        type(x) is dict
        and list(x) == [key.rstrip("_") for key in forms if key[-1] != "_" or key[:-1] in x]
        and all(forms[k](v) if k in forms else forms[k + "_"](v) and v != "" and v != [] for k, v in x.items())
    )


def value(x: Any) -> bool:
    match x:
        case ["f64" | "bytes" | "ref" as kind, item]:
            return {"f64": hexed("{8}"), "bytes": hexed("*"), "ref": text}[kind](item)
        case ["list" | "tuple", *items] | ["tagged", str(), *items]:
            return all(map(value, items))
        case ["map", *items]:
            return len(items) % 2 == 0 and all(type(k) in (str, int) for k in items[::2]) and all(map(value, items))
    return x is None or type(x) in (bool, str) or (type(x) is int and len(str(abs(x))) <= 4096)


# fmt: off
def text(x: Any) -> bool: return type(x) is str
def true(x: Any) -> bool: return x is True
def count(x: Any) -> bool: return type(x) is int and 0 <= x < 1 << 64
def mapping(x: Any) -> bool: return type(x) is list and x[:1] == ["map"] and value(x)
def each(form: Form) -> Form: return lambda x: type(x) is list and all(map(form, x))
def hexed(times: str) -> Form: return lambda x: text(x) and bool(re.fullmatch("(?:[0-9a-f]{2})" + times, x))

STORAGE = record(name=text, role=text, dtype=text, shape=each(count), aliases_=each(text), init_=text, step_=count,
                 slot_=record(owner=text, name=text, optimizer=count), attachment_=true, maybe_buffer_=true,
                 moment_dtype_=text, stride_order_=each(count), requires_grad_=lambda x: type(x) is bool,
                 block_type_=text)
OMITTED = record(name=text, dtype=text, shape=each(count), aliases_=each(text), digest=hexed("{16}"))
GROUP = record(options=mapping, members=each(record(name=text, state_=lambda x: mapping(x) and len(x) > 1)))
MANIFEST = record(step=lambda x: x is None or count(x), storages=each(STORAGE), omitted=each(OMITTED),
                  optimizers=each(record(name=text, **{"class": text}, groups=each(GROUP))), metadata=value)
# fmt: on


def parse(raw: bytes) -> Any:  # F8 to F12
    depth, shapes, commas = 0, 0, None
    for match in re.finditer(rb'"(?:[^"\\]|\\.)*+"?|[\[\]{},]', raw, re.DOTALL):
        token = match[0]
        if raw.endswith(b'"shape":[', 0, match.end()) and token == b"[":
            shapes, commas = shapes + 1, 0
        elif commas is not None and token in b",[]{}":
            commas = commas + 1 if token == b"," else None
        depth = max(0, depth + (token in b"[{") - (token in b"]}"))
        need(shapes <= 1_000_000, "TooManyStorages")
        need((commas or 0) <= 15, "RankTooLarge")
        need(depth <= 64, "NestingTooDeep")
    try:
        tree = json.loads(raw.decode())
        canonical = json.dumps(tree, ensure_ascii=False, separators=(",", ":")).encode()
    except ValueError:
        raise Refused("MalformedManifest") from None
    need(canonical == raw and MANIFEST(tree), "MalformedManifest")
    for s in tree["storages"] + tree["omitted"]:
        need(s.get("role", "state") in ("trainable", "frozen", "state"), "UnknownRole")
        need(s["dtype"] in WIDTH and s.get("moment_dtype", "f16") in WIDTH, "UnknownDType")
    return tree


def check_value(x: Any, names: dict[str, str]) -> None:  # F18, F19
    if type(x) is list:
        need(x[0] != "ref" or x[1] in names, "UnknownName")
        keys = set()
        for index, item in enumerate(x):
            if x[0] == "map" and index % 2:
                need(item not in keys, "DuplicateKey")
                keys.add(item)
            check_value(item, names)


def check_meaning(tree: Any) -> None:  # F13 to F19
    names: dict[str, str] = {}
    for s in tree["storages"] + tree["omitted"]:
        for name in [s["name"], *s.get("aliases", [])]:
            need(name, "InvalidName")
            need(name not in names, "DuplicateName")
            names[name] = s["name"]
    for s in tree["storages"]:
        role, dtype, axes, narrow = s["role"], s["dtype"], list(range(len(s["shape"]))), s.get("moment_dtype", "f16")
        allowed = {"slot": role == "state", "maybe_buffer": role == "frozen", "block_type": dtype == "u8"}
        allowed["attachment"] = (role, dtype, axes) == ("state", "u8", [0]) and "slot" not in s
        allowed["moment_dtype"] = role == "trainable" and narrow.startswith(("f", "bf")) and WIDTH[narrow] < 4
        allowed["stride_order"] = sorted(s.get("stride_order", [])) == axes != s.get("stride_order")
        need(all(allowed.get(key, True) for key in s), "InvalidStorage")
    slots = set()
    for slot in (s["slot"] for s in tree["storages"] if "slot" in s):
        need(slot["owner"] in names, "UnknownName")
        key = (names[slot["owner"]], slot["optimizer"], slot["name"])
        need(slot["optimizer"] < len(tree["optimizers"]) and key not in slots, "InvalidSlot")
        slots.add(key)
    for group in (group for optimizer in tree["optimizers"] for group in optimizer["groups"]):
        check_value(group["options"], names)
        for member in group["members"]:
            check_value(["list", ["ref", member["name"]], member.get("state")], names)
    check_value(tree["metadata"], names)


def derive(storages: list[Any]) -> Iterator[Field]:  # D1 to D10
    cursor = 0
    places = [(s, "data") for s in storages]
    places += [(s, kind) for s in storages if s["role"] == "trainable" for kind in ("first", "second")]
    for s, kind in places:
        elements, offset = math.prod(s["shape"]), -(-cursor // 64) * 64
        size = elements * (WIDTH[s["dtype"]] if kind == "data" else 4)
        cursor = offset + size
        need(elements < 1 << 64, "ElementCountOverflow")
        need(offset < 1 << 64, "AlignmentOverflow")
        need(size < 1 << 64, "ByteCountOverflow")
        need(cursor < 1 << 64, "ParameterExtentOverflow" if kind == "data" else "LearnerMomentExtentOverflow")
        need(kind != "second" or elements <= 1 << 53, "MomentDomainTooLarge")
        yield s, kind, offset, size


def check_health(s: Any, kind: str, data: bytes) -> None:  # H1, H2
    dtype = {"c32": "f16", "c64": "f32", "c128": "f64"}.get(s["dtype"], s["dtype"]) if kind == "data" else "f32"
    if (s["role"] == "state" and "slot" not in s) or not dtype.startswith(("f", "bf")):
        return
    squares = kind == "second" or (s.get("slot", {}).get("name") == "exp_avg_sq" and s["dtype"][0] != "c")
    width, sign = WIDTH[dtype], 1 << 8 * WIDTH[dtype] - 1
    for bits in (int.from_bytes(data[at : at + width], "little") for at in range(0, len(data), width)):
        finite = bits not in NAN[dtype] if dtype in NAN else bits % sign < INFINITY[dtype] + ("maybe_buffer" in s)
        need(finite, "NonFinite")
        below_zero = max(bits % 16, bits // 16) > 8 if dtype == "f4e2m1x2" else bits > sign and dtype != "f8e8m0"
        need(not (squares and below_zero), "NegativeSecondMoment")


def is_spoiled(s: Any, data: bytes) -> bool:
    strict = "maybe_buffer" in s or s["name"].endswith(("running_mean", "running_var"))
    try:
        check_health({"role": "frozen", "dtype": s["dtype"]} | ({} if strict else {"maybe_buffer": True}), "data", data)
    except Refused:
        return True
    return False


def refers_to(x: Any, name: str) -> bool:
    return isinstance(x, list) and (x == ["ref", name] or any(refers_to(item, name) for item in x))


def check_file(data: bytes, marker: Any = None) -> dict[str, bool]:
    """Gives each buffer's name, and whether it has what H3 looks for."""
    need(data, "EmptyFile")
    need(b"\x89CKPT\r\n\x1a".startswith(data[:8]), "UnknownFormat")
    need(len(data) >= 40, "Truncated")
    version, features, length = (int.from_bytes(data[a:b], "little") for a, b in ((8, 12), (12, 16), (16, 24)))
    need(length <= 1 << 28, "ManifestTooLarge")
    need(len(data) >= 40 + length, "Truncated")
    need(digest(data[:24] + data[40 : 40 + length]) == data[24:40], "HeaderDigestMismatch")
    need(version == 1, "NewerVersion" if version else "InvalidVersion")
    need(features & ~0b111110 == 0, "NewerFeature")
    tree = parse(data[40 : 40 + length])
    check_meaning(tree)
    start = -(-(40 + length) // 4096) * 4096
    fields = [(s, kind, start + at, start + at + size) for s, kind, at, size in derive(tree["storages"])]
    table = fields[-1][3] if fields else start
    end = table + 16 * sum(len(range(a, b, PIECE)) for _, _, a, b in fields) + 16
    need(end < 1 << 63, "FileTooLarge")
    need(len(data) == end, "Truncated" if len(data) < end else "TrailingBytes")
    need(digest(data[24:40] + data[table:-16]) == data[-16:], "RootDigestMismatch")
    need(not marker or (marker["bytes"], marker["root"]) == (end, data[-16:].hex()), "MarkerMismatch")
    need(not marker or marker["step"] == tree["step"], "StepMismatch")
    pieces = (data[at : min(at + PIECE, b)] for _, _, a, b in fields for at in range(a, b, PIECE))
    need(b"".join(map(digest, pieces)) == data[table:-16], "DigestMismatch")
    gaps = zip([40 + length] + [f[3] for f in fields], [f[2] for f in fields] + [table], strict=True)
    need(not any(any(data[a:b]) for a, b in gaps), "NonZeroPadding")
    for s, kind, a, b in fields:
        check_health(s, kind, data[a:b])
    buffers = {}
    for s, kind, a, b in fields:
        is_buffer = s["role"] == "state" and "slot" not in s
        is_buffer = is_buffer and ("requires_grad" in s or not refers_to(tree["metadata"], s["name"]))
        if kind == "data" and (is_buffer or "maybe_buffer" in s):
            buffers[s["name"]] = is_spoiled(s, data[a:b])
    return buffers


def check_step(path: Path, healthy: list[dict[str, bool]]) -> None:  # R1 to R5, H3
    forms: dict[str, Form] = {"step": count, "file": text, "bytes": count, "root": hexed("{16}")}
    try:
        marker, step = json.loads(path.read_bytes().decode("utf-8-sig")), int(path.name[5:])
        formed = all(form(marker[key]) for key, form in forms.items()) and type(marker["healthy"]) is bool
    except (ValueError, KeyError, TypeError):
        raise Refused("MalformedMarker") from None
    formed = formed and marker["step"] == step and path.stat().st_size <= 4096
    need(formed and re.fullmatch(rf"step_0*{step}\.ckpt", marker["file"]), "MalformedMarker")
    need((path.parent / marker["file"]).exists(), "MissingStepFile")
    buffers = check_file((path.parent / marker["file"]).read_bytes(), marker)
    need(marker["healthy"], "NonFinite")
    earlier = healthy[:1] + healthy[-1:]
    healthy.append(buffers)
    need(all(one.get(name, True) for one in earlier for name, nan in buffers.items() if nan), "NonFinite")


def validate(path: Path) -> int:
    """Prints a line for the file, or for each committed step of the run, and gives the exit status."""
    status, markers = 0, [p for p in path.glob("DONE_*") if re.fullmatch("DONE_[0-9]+", p.name)]
    healthy: list[dict[str, bool]] = []
    for item in sorted(markers, key=lambda p: int(p.name[5:])) or [path]:
        problems = []
        try:
            check_step(item, healthy) if markers else check_file(item.read_bytes())
        except Refused as refusal:
            problems.append({"code": str(refusal)})
            status = max(status, 3 if str(refusal).startswith("Newer") else 1)
        print(json.dumps({"path": str(item), "ok": not problems, "problems": problems}))
    return status


if __name__ == "__main__":
    sys.exit(validate(Path(sys.argv[-1])))
