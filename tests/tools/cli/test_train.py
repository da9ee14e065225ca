"""What the trainer computes, and what it refuses before it starts."""

import fcntl
import json
import os
import pty
import struct
import termios

import pytest
from support.cli import cat, inspect
from support.runs import TINY, log, start, step_file, steps, train, write_shard, write_text


def llmc_flags(folder, model="model.bin"):
    files = {"--init": model, "--tokenizer": "tokenizer.bin", "--train": "train.bin", "--val": "val.bin"}
    return [word for flag, name in files.items() for word in (flag, folder / name)] + ["--batch", 4, "--seq", 64]


def test_it_reproduces_the_losses_and_samples_of_llmc(shared, tmp_path):
    along_the_way = ["--val-every", 10, "--val-batches", 5, "--sample-every", 20, "--sample-tokens", 63]
    train(tmp_path, *llmc_flags(shared / "llmc"), "--steps", 41, "--lr", "1e-4", *along_the_way)
    expected = json.loads((shared / "llmc/expected.json").read_text())

    def logged(key):
        return {line["step"]: line[key] for line in log(tmp_path) if key in line}

    assert logged("loss") == pytest.approx(dict(enumerate(expected["train_loss"], 1)), abs=1e-4)
    assert logged("val_loss") == pytest.approx(dict(zip(range(0, 41, 10), expected["val_loss"], strict=True)), abs=1e-4)
    assert logged("sample") == dict(zip([20, 40], expected["samples"], strict=True))


def test_a_bf16_model_is_widened_exactly_and_loses_its_padding(shared, tmp_path):
    train(tmp_path, *llmc_flags(shared / "llmc", "model_bf16.bin"), "--steps", 0)
    halves = (shared / "llmc/model_bf16.bin").read_bytes()[1024:][: 257 * 64 * 2]
    assert cat(tmp_path, "wte.weight") == b"".join(b"\0\0" + halves[i : i + 2] for i in range(0, len(halves), 2))


def test_it_learns(finished):
    losses = [line["val_loss"] for line in log(finished) if "val_loss" in line]
    assert losses[0] == pytest.approx(5.55, abs=0.1)  # the logarithm of 257
    assert losses[-1] < losses[0] - 0.5


def test_init_takes_the_weights_alone(finished, text, tmp_path):
    train(tmp_path, "--init", finished, "--train", text, "--steps", 0)
    assert cat(tmp_path, "wte.weight") == cat(finished, "wte.weight")
    assert set(cat(tmp_path, "wte.weight", "first-moment")) == {0}
    assert inspect(tmp_path)["storages"][0]["step"] == 0


def test_continue_from_takes_everything(finished, text, tmp_path):
    samples = ["--sample-every", 10, "--sample-tokens", 40]
    train(tmp_path, "--continue-from", step_file(finished, 10), "--train", text, "--steps", 30, *samples)
    assert step_file(tmp_path, 30).read_bytes() == step_file(finished, 30).read_bytes()


def test_weight_decay_shrinks_matrices_alone(text, tmp_path):
    for decay in (0, 0.5):
        train(tmp_path / str(decay), *TINY, "--train", text, "--steps", 1, "--weight-decay", decay)
    assert cat(tmp_path / "0", "ln_f.weight") == cat(tmp_path / "0.5", "ln_f.weight")
    assert cat(tmp_path / "0", "wpe.weight") != cat(tmp_path / "0.5", "wpe.weight")


def test_the_seed_affects_only_the_weights(text, tmp_path):
    for seed in (1, 2):
        train(tmp_path / str(seed), *TINY, "--train", text, "--steps", 2, "--seed", seed)
    assert inspect(tmp_path / "1")["metadata"] == inspect(tmp_path / "2")["metadata"]
    assert cat(tmp_path / "1", "wpe.weight") != cat(tmp_path / "2", "wpe.weight")


def test_invalid_utf8_in_a_sample_becomes_the_replacement_character(finished):
    assert any("\ufffd" in line.get("sample", "") for line in log(finished))


def test_shards_are_found_by_pattern_from_a_folder_with_any_name(tmp_path):
    home = tmp_path / "a [b] *"
    home.mkdir()
    for index in range(2):
        write_shard(home / f"shard_{index}.bin", [index * 299] * 200)
    train("run", *TINY, "--train", "shard_*.bin", "--vocab", 300, "--steps", 2, cwd=home)
    train(home / "run", "--steps", 9)
    assert steps(home / "run") == [2, 9]


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--train", "nothing_*.bin"], 3, "no file matches"),
        (["--train", "shard.bin", "--vocab", 300], 1, "position 150 is 300"),
        (["--train", "short.txt"], 1, "fewer than the 52"),
        (["--train", "text.txt", "--val", "short.txt"], 1, "short.txt"),
        (["--train", "cut.bin"], 1, "Truncated"),
        (["--train", "text.txt", "shard.bin"], 1, "one is text"),
        (["--train", "wide.txt"], 1, "UTF-16"),
        (["--train", "text.txt", "--context", 16], 2, "--seq 17 is beyond"),
        (["--train", "text.txt", "--layers", 1000, "--channels", 49152], 3, "memory"),
        (["--train", "text.txt", "--batch", 2**50], 3, "memory"),
        (["--train", "text.txt", "--heads", 5], 2, "heads"),
        (["--train", "text.txt", "--vocab", 100], 2, "257"),
        (["--train", "text.txt", "--batch", 0], 2, "--batch"),
        (["--train", "text.txt", "--steps", -1], 2, "--steps"),
        (["--train", "text.txt", "--lr", "nan"], 2, "--lr"),
        (["--train", "text.txt", "--lr", "0,001"], 2, "--lr"),
        (["--train", "text.txt", "--beta2", 1], 2, "--beta2"),
        (["--train", "text.txt", "--save-buffer", "lots"], 2, "--save-buffer"),
        (["--train", "text.txt", "--init", "text.txt"], 1, "UnknownFormat"),
        (["--train", "text.txt", "--tokenizer", "text.txt"], 1, "tokenizer"),
        (["--train", "text.txt", "--init", "a", "--continue-from", "b"], 2, "not both"),
        ([], 2, "--train"),
    ],
)
def test_bad_flags_and_bad_data_are_refused_before_anything_is_written(tmp_path, flags, code, words):
    write_text(tmp_path / "text.txt")
    write_text(tmp_path / "short.txt", 51)
    (tmp_path / "wide.txt").write_text("the king " * 100, encoding="utf-16")
    write_shard(tmp_path / "shard.bin", [299] * 150 + [300])
    (tmp_path / "cut.bin").write_bytes((tmp_path / "shard.bin").read_bytes()[:-1])
    assert words in train("run", *TINY, *flags, cwd=tmp_path, code=code).stderr
    assert not (tmp_path / "run").exists()


def test_a_terminal_gets_a_bar_and_a_pipe_plain_lines(text, tmp_path):
    flags = [*TINY, "--train", text, "--steps", 3, "--sample-every", 1, "--sample-tokens", 500]
    piped = train(tmp_path / "pipe", *flags, text=False).stdout
    assert b"\nstep 2/3  loss " in piped
    assert not set(piped) & set(range(32)) - {ord("\n")}

    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    process = start(tmp_path / "terminal", *flags, stdout=terminal, env=os.environ | {"TERM": "xterm"})
    shown = b""
    while b"Finished" not in shown:
        shown += os.read(screen, 4096)
    assert process.wait() == 0
    bar = shown[shown.index(b"[####") :]
    assert b"loss" in bar and b"tokens/s" in bar and b" left" in bar
