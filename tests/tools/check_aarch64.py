"""The build for aarch64 under qemu-user, beside this machine's. `.ci/run arm` builds it and runs these."""

import subprocess
import sys

import pytest
from support.cli import ROOT, ckpt
from support.runs import TINY, log, step_file, train

EMULATED = ROOT / "build-aarch64/emulated"


def on_arm(*arguments):
    done = subprocess.run([EMULATED, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_uses_neon():
    assert "instruction set: neon\n" in on_arm("--version")


def test_the_conformance_corpus_passes():
    subprocess.run([sys.executable, ROOT / "specs/conformance/check.py", EMULATED], check=True)


@pytest.mark.parametrize(
    "model",
    [
        [],
        ["--norm", "batch"],
        ["--norm", "group", "--arch", "qwen2"],
        ["--arch", "qwen3", "--kv-heads", 1, "--untied"],
        ["--precision", "bf16"],
    ],
    ids=lambda flags: " ".join(map(str, flags)) or "gpt2",
)
def test_a_run_that_moves_to_arm_and_back_ends_in_the_bytes_of_one_that_stayed(tmp_path, text, model):
    flags = [*TINY, *model, "--seq", 37, "--train", text, "--val", text, "--val-every", 3, "--val-batches", 1]
    flags += ["--sample-every", 3, "--sample-tokens", 9, "--accumulate", 2, "--clip", 0.5, "--weight-decay", 0.1]
    flags += ["--lr", 0.01, "--warmup", 2, "--schedule", "cosine", "--horizon", 9]
    train(tmp_path / "stayed", *flags, "--steps", 9)
    train(tmp_path / "moved", *flags, "--steps", 2)
    on_arm("train", "--out", tmp_path / "moved", "--steps", 7)
    train(tmp_path / "moved", "--steps", 9)
    assert step_file(tmp_path / "moved", 9).read_bytes() == step_file(tmp_path / "stayed", 9).read_bytes()
    assert log(tmp_path / "moved") == log(tmp_path / "stayed")


@pytest.mark.parametrize("isa", ["", "baseline"])
def test_a_run_that_begins_on_arm_has_the_same_bytes(tmp_path, text, monkeypatch, isa):
    monkeypatch.setenv("CKPT_ISA", isa)
    flags = [*TINY, "--train", text, "--steps", 2]
    train(tmp_path / "here", *flags)
    on_arm("train", "--out", tmp_path / "there", *flags)
    assert step_file(tmp_path / "there", 2).read_bytes() == step_file(tmp_path / "here", 2).read_bytes()


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_16_bit_weights_give_the_same_text(tmp_path, text, dtype):
    train(tmp_path / "run", *TINY, "--arch", "llama", "--train", text, "--steps", 5, "--lr", 0.01)
    ckpt("edit", tmp_path / "run", tmp_path / "narrow.ckpt", "--cast", dtype)
    generate = ["generate", tmp_path / "narrow.ckpt", "--prompt", "the king", "--tokens", 30, "--no-stop"]
    assert on_arm(*generate) == ckpt(*generate).stdout
