"""Running the built command, as the tests of every folder do."""

import importlib
import importlib.util
import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CKPT = Path(os.environ.get("CKPT_COMMAND", ROOT / "build" / "ckpt")).resolve()
SHARED = Path(os.environ.get("CKPT_SHARED", ROOT.parent / "shared"))

needs_plain_build = pytest.mark.skipif(
    "CKPT_SANITIZED" in os.environ, reason="a sanitized program takes no cap on its memory, and links to no other"
)


def need(present, reason):
    """Skips visibly without something that a user's machine may lack. In CI it must be there."""
    if not present:
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason, allow_module_level=True)


def need_module(name):
    need(importlib.util.find_spec(name.partition(".")[0]), f"{name} is not installed")
    return importlib.import_module(name)


def command(*args):
    return [str(CKPT), *map(str, args)]


def ckpt(*args, code=0, env=None, text=True, **options):
    """Runs the command and checks its exit code, unless `code` is None."""
    done = subprocess.run(
        command(*args), capture_output=True, text=text, timeout=600, env=os.environ | (env or {}), **options
    )
    assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def inspect(path):
    return json.loads(ckpt("inspect", path, "--json").stdout)


def validate(*paths, code=0):
    return json_lines(ckpt("validate", *paths, "--json", code=code).stdout)


def cat(path, name, field="data"):
    return ckpt("cat", path, name, "--field", field, text=False).stdout


def features(path):
    """The required-feature bits of a file's header."""
    return int.from_bytes(path.read_bytes()[12:16], "little")


def flip(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)
