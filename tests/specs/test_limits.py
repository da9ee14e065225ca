"""Excessive files are refused in little memory, and names never become anything but text."""

import json
import os
import resource
import shutil
import unicodedata

import pytest
from assemble import PIECE_BYTES, assemble, checkpoint, header, manifest, pattern, storage, text_of
from generate import omitted, optimizer, run
from support.cli import ckpt, inspect, json_lines, needs_plain_build

MOST = 2**28
HOSTILE = ["../../escaped", "/escaped", 'a"b\\', "x\nforged line", "\x1b[2J\r\x07", "\x7f\x9b\u202e", "{} %s {0}"]


def under_cap(*args, code):
    cap = 256 * 10**6
    return ckpt(*args, code=code, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (cap, cap)))


def first_code(path, code=1):
    return json.loads(under_cap("validate", path, "--json", code=code).stdout)["problems"][0]["code"]


@pytest.fixture
def path(tmp_path):
    """Not kept for later inspection, since it is large."""
    yield tmp_path / "large.ckpt"
    shutil.rmtree(tmp_path)


@needs_plain_build
@pytest.mark.parametrize(
    ("end", "code"),
    [(b"[" * 65, "NestingTooDeep"), (b'"shape":[' + b"1," * 16, "RankTooLarge"), (None, "TooManyStorages")],
    ids=["nesting", "rank", "storages"],
)
def test_a_limit_that_is_passed_at_the_end_of_the_longest_manifest_is_refused_under_the_cap(path, end, code):
    text = (end or b'"shape":[]' * (10**6 + 1)).rjust(MOST, b"0")
    with path.open("wb") as file:
        file.writelines([header(text), text])
    assert first_code(path) == code


@needs_plain_build
@pytest.mark.parametrize(("length", "code"), [(MOST + 1, "ManifestTooLarge"), (MOST, "HeaderDigestMismatch")])
def test_a_long_manifest_is_not_believed(path, length, code):
    path.write_bytes(header(b"", length=length))
    os.truncate(path, 40 + length)
    assert first_code(path) == code


@needs_plain_build
def test_a_tiny_file_that_claims_terabytes_is_refused_under_the_cap(path):
    size = 15 * 2**40
    path.write_bytes(assemble(text_of(manifest(storage(dtype="u8", shape=[size])))))
    assert first_code(path) == "Truncated"
    under_cap("cat", path, "w", code=1)
    try:
        os.truncate(path, 4096 + size + 16 * (size // PIECE_BYTES) + 16)
    except OSError:
        pytest.skip("this file system has no sparse files of 15 TiB")
    assert first_code(path) == "RootDigestMismatch"


@needs_plain_build
def test_a_manifest_within_the_limits_that_needs_more_memory_is_not_called_damaged(path):
    path.write_bytes(assemble(text_of(manifest(metadata=["list"] + [0] * 5_000_000))))
    assert first_code(path, code=3) == "OutOfMemory"


@needs_plain_build
def test_100_000_storages_fit_under_the_cap(path):
    path.write_bytes(checkpoint(manifest(*(storage(f"h.{index}.weight") for index in range(100_000)))))
    under_cap("inspect", path, code=0)
    under_cap("cat", path, "h.99999.weight", code=0)


def assert_is_text(done):
    for line in (done.stdout + done.stderr).decode().split("\n"):
        assert not any(unicodedata.category(character) in ("Cc", "Cf") for character in line), line
        assert not line.lstrip().startswith("forged"), line


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_name_stays_text(tmp_path, name):
    tree = manifest(
        storage(name, "trainable", aliases=[name + "2"], init=name),
        storage(name + "3", "state", "u8", attachment=True),
        storage(name + "4", "state", "u8", slot={"owner": name, "name": name, "optimizer": 0}, block_type=name),
        step=7,
        omitted=[omitted(name + "5")],
        optimizers=[optimizer({"name": name}, options=(name, name)) | {"name": name, "class": name}],
        metadata=["map", name, ["tagged", name, ["ref", name]]],
    )
    good = checkpoint(tree)
    folder = tmp_path / name.replace("/", "_")
    folder.mkdir()
    files = run(good) | run(checkpoint(tree | {"step": 8}, {0: b"\xff" * 12}), 8)
    files["twice"] = checkpoint(manifest(storage(name), storage(name)))
    files["dtype"] = checkpoint(manifest(storage(dtype=name)))
    files["damaged"] = good.replace(pattern(12, 0), bytes(12))
    files["plan"] = text_of({"storages": [storage(name)]}) + text_of({"storages": [storage(name, shape=[2**63])]})
    for file, data in files.items():
        (folder / file).write_bytes(data)

    bad = [folder / file for file in ("twice", "dtype", "damaged")]
    for arguments in (["inspect", folder], ["validate", folder, *bad], ["layout", folder / "plan"]):
        assert_is_text(ckpt(*arguments, code=None, text=False))
        as_json = ckpt(*arguments, "--json", code=None, text=False)
        assert_is_text(as_json)
        assert json_lines(as_json.stdout.decode())
    for arguments in (["cat", bad[2], name], ["cat", folder, name + "5"], ["cat", folder, name + "6"]):
        assert_is_text(ckpt(*arguments, code=1, text=False))
    assert inspect(folder)["storages"][0]["name"] == name
    assert ckpt("cat", folder, name + "2", text=False).stdout == pattern(12, 0)

    # The path is for a script, and so is exact.
    latest = ckpt("latest", folder, text=False)
    assert latest.stdout == os.fsencode(folder / "step_00000007.ckpt") + b"\n"
    latest.stdout = b""
    assert_is_text(latest)
    assert_is_text(ckpt("rollback", folder, 7, text=False))
    assert list(tmp_path.iterdir()) == [folder]
