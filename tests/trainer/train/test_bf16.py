"""--precision bf16: a second arithmetic, which a run keeps to, with the same bytes on every machine."""

import os
import subprocess
import sys

import pytest
from support.cli import ROOT, SHARED, ckpt, features, need
from support.runs import TINY, assert_same_end, events, log, start, step_file, steps, train, wait_for

BF16 = ["--precision", "bf16"]


@pytest.mark.parametrize("arch", ["gpt2", "qwen3"])
def test_a_killed_run_ends_in_the_same_bytes_on_any_threads_and_instruction_set(text, tmp_path, monkeypatch, arch):
    flags = [*TINY, *BF16, "--arch", arch, "--train", text, "--val", text, "--val-every", 3, "--save-every", 1]
    run = tmp_path / "run"
    for threads, isa, recompute in [(1, "avx2", "false"), (3, "avx512", "true"), (2, "", "false")]:
        monkeypatch.setenv("CKPT_ISA", isa)
        reached = steps(run)[-1] if run.exists() else 0
        with start(run, *flags, "--threads", threads, f"--recompute={recompute}", "--steps", 10**6) as process:
            wait_for(step_file(run, reached + 4), process)
            process.kill()
    total = steps(run)[-1] + 3
    train(run, "--steps", total)
    train(tmp_path / "calm", *flags, "--steps", total, "--save-every", 0)
    assert_same_end(run, tmp_path / "calm")


@pytest.mark.parametrize(("first", "then"), [("f32", "bf16"), ("bf16", "f32")])
def test_a_resume_holds_to_its_precision(text, tmp_path, first, then):
    flags = [*TINY, "--train", text, "--precision", first]
    run = tmp_path / "run"
    train(tmp_path / "calm", *flags, "--steps", 4)
    train(run, *flags, "--steps", 2)
    assert f'--precision from "{first}" to "{then}"' in train(run, "--precision", then, "--steps", 4, code=2).stderr
    (run / "run.json").unlink()
    train(run, "--train", text, "--steps", 4)
    assert_same_end(run, tmp_path / "calm")

    train(run, "--precision", then, "--allow-change")  # it ends before any update
    train(run, "--steps", 5)
    assert any("--precision" in event["message"] for event in events(run, "changed"))
    assert {first: features(step_file(run, 4)), then: features(step_file(run, 5))} == {"f32": 0, "bf16": 32}
    train(tmp_path / "calm", "--steps", 5)
    assert log(run)[-1]["loss"] != log(tmp_path / "calm")[-1]["loss"]


def test_only_a_continuation_takes_over_the_precision(text, tmp_path):
    train(tmp_path / "base", *TINY, *BF16, "--train", text, "--steps", 1)
    for how, expected in (("--init", 0), ("--continue-from", 32)):
        train(tmp_path / how[2:], how, tmp_path / "base", "--train", text, "--batch", 3, "--steps", 2)
        assert features(step_file(tmp_path / how[2:], 2)) == expected


def test_other_readers_take_its_steps(text, tmp_path):
    assert "in bf16" in train(tmp_path, *TINY, *BF16, "--train", text, "--steps", 1).stdout
    ckpt("generate", tmp_path, "--tokens", 3)
    subprocess.run([sys.executable, ROOT / "specs/reader.py", step_file(tmp_path, 1)], check=True, capture_output=True)


def test_another_precision_is_refused(text, tmp_path):
    assert "one of f32, bf16" in train(tmp_path, "--train", text, "--precision", "f16", code=2).stderr
    assert "one of f32, bf16" in ckpt("bench", "matmul", "--precision", "f16", code=2).stderr
    assert "only `ckpt bench matmul`" in ckpt("bench", "plan", 2, "--precision", "bf16", code=2).stderr


@pytest.mark.slow
@pytest.mark.skipif("CKPT_SANITIZED" in os.environ, reason="a sanitized trainer would take an hour")
def test_it_learns_as_well_as_f32(tmp_path):
    book = SHARED / "data/tinyshakespeare.txt"
    need(book.exists(), "the reference data is absent")
    (tmp_path / "train").write_bytes(book.read_bytes()[:1_000_000])
    (tmp_path / "val").write_bytes(book.read_bytes()[1_000_000:])
    flags = ["--train", tmp_path / "train", "--val", tmp_path / "val", "--val-every", 2000, "--val-batches", 100]
    losses = {}
    for precision in ("f32", "bf16"):
        train(tmp_path / precision, *flags, "--steps", 2000, "--save-every", 0, "--precision", precision)
        losses[precision] = log(tmp_path / precision)[-1]["val_loss"]
    assert losses["bf16"] == pytest.approx(losses["f32"], rel=0.01)
    assert losses["bf16"] < 2.2
