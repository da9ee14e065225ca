"""Small runs of the trainer, and what their folders hold."""

import json
import random
import struct
import subprocess
import time

from support.cli import ckpt, command, json_lines

TINY = ["--layers", 2, "--heads", 3, "--channels", 48, "--batch", 3, "--seq", 17]


def write_text(path, size=4000, seed=0):
    words = ["the ", "king ", "is ", "dead", ".\n", "naïve ", "重み ", "long ", "live "]
    path.write_bytes("".join(random.Random(seed).choices(words, k=size)).encode()[:size])
    return path


def write_shard(path, tokens):
    path.write_bytes(struct.pack(f"<3i1012x{len(tokens)}H", 20240520, 1, len(tokens), *tokens))
    return path


def train(out, *flags, **options):
    return ckpt("train", "--out", out, *flags, **options)


def start(out, *flags, **options):
    arguments = command("train", "--out", out, *flags)
    return subprocess.Popen(arguments, **({"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE} | options))


def wait_for(path, process):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.002)


def step_file(run, step):
    return run / f"step_{step:08}.ckpt"


def marker(run, step):
    return run / f"DONE_{step:08}"


def steps(run):
    return sorted(json.loads(path.read_text())["step"] for path in run.glob("DONE_" + "[0-9]" * 8))


def log(run):
    """The log without its timings."""
    lines = json_lines((run / "log.jsonl").read_text())
    return [{key: value for key, value in line.items() if key != "ms"} for line in lines]


def events(run, kind):
    return [event for event in json_lines((run / "events.jsonl").read_text()) if event["event"] == kind]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_end(run, other):
    last = steps(other)[-1]
    assert steps(run)[-1] == last
    assert step_file(run, last).read_bytes() == step_file(other, last).read_bytes()
    assert log(run) == log(other)
