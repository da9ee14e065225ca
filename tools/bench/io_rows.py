"""The rows for checkpoints: GPT-2 124M with both moments, 1.49 GB."""

import importlib.util
import json
import mmap
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from rows import Figures, Row, Settings, alternate, run

TORCH_IO = Path(__file__).with_name("torch_io.py")
MODEL = ["--layers", 12, "--heads", 12, "--channels", 768, "--vocab", 50257, "--context", 1024, "--batch", 4]
SAVE_EVERY = 8
STEPS_DURING_A_SAVE = 5


def library_side(settings: Settings) -> Figures:
    return dict(run(settings, [settings.ckpt, "bench", "io", settings.scratch, "--repeats", 1, "--json"]).json())


def python_side(settings: Settings, library: str) -> Figures:
    return dict(run(settings, [sys.executable, TORCH_IO, library, settings.scratch]).json())


def read_seconds(path: Path, threads: int) -> float:
    """The file through buffers of 1 MiB, on all threads, with nothing done to it."""

    def read_share(place: int) -> None:
        buffer = mmap.mmap(-1, 2**20)  # aligned: on some CPUs a copy to a bytearray is much slower
        with path.open("rb", buffering=0) as file:
            share = path.stat().st_size // threads // len(buffer) * len(buffer) + len(buffer)
            for offset in range(place * share, (place + 1) * share, len(buffer)):
                os.preadv(file.fileno(), [buffer], offset)

    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read_share, range(threads)))
    return time.perf_counter() - started


def trainer_side(settings: Settings) -> Figures:
    """Trains through two background saves, and then validates the last step."""
    with tempfile.TemporaryDirectory(dir=settings.scratch) as folder:
        text, out = Path(folder, "text"), Path(folder, "run")
        text.write_text(" ".join(str(number**2) for number in range(20_000)))
        steps = 3 * SAVE_EVERY
        saving = ["--steps", steps, "--save-every", SAVE_EVERY, "--keep", 1]
        run(settings, [settings.ckpt, "train", "--out", out, "--train", text, *MODEL, *saving])
        seconds = {line["step"]: line["ms"] / 1000 for line in map(json.loads, (out / "log.jsonl").open())}
        windows = [range(save + 1, save + 1 + STEPS_DURING_A_SAVE) for save in (SAVE_EVERY, 2 * SAVE_EVERY)]
        usual = statistics.median(s for step, s in seconds.items() if step > 2 and not any(step in w for w in windows))
        lost = [sum(seconds[step] - usual for step in window) for window in windows]

        path = out / f"step_{steps:08}.ckpt"
        read_seconds(path, settings.threads)  # warms the page cache
        reading = read_seconds(path, settings.threads)
        started = time.perf_counter()
        validation = run(settings, [settings.ckpt, "validate", path, "--threads", settings.threads])
        validating = time.perf_counter() - started
        gigabytes = path.stat().st_size / 1e9
    rates = {"validate_rate": gigabytes / validating, "read_rate": gigabytes / reading}
    return {"first_lost_s": lost[0], "lost_s": lost[1], "validate_mb": validation.peak_mb} | rates


def io_rows(settings: Settings) -> Iterator[Row]:
    ours, safetensors, trainer = alternate(
        settings,
        partial(library_side, settings),
        partial(python_side, settings, "safetensors"),
        partial(trainer_side, settings),
    )
    for key, work, peer, theirs in (
        ("save_s", "durable save of 1.49 GB", "with fsync", safetensors["save_s"]),
        ("load_s", "verified load of it, in one pass", "unverified", safetensors["load_s"]),
        ("two_pass_load_s", "verified load of it, in two", "unverified", safetensors["load_s"]),
    ):
        ratio = f"{ours[key] / theirs:.2f}x the time"
        yield Row(work, f"{ours[key]:.2f} s", f"safetensors, {peer}: {theirs:.2f} s", ratio)
    for key, which in (("first_lost_s", "a run's first"), ("lost_s", "a later")):
        yield Row(
            f"training time lost to {which} background save",
            f"{trainer[key]:.2f} s",
            f"safetensors' save: {safetensors['save_s']:.2f} s",
            f"{trainer[key] / safetensors['save_s']:.2f}x the time",
        )
    yield Row(
        "`validate`, from the page cache",
        f"{trainer['validate_rate']:.1f} GB/s, {trainer['validate_mb']:.0f} MB",
        f"reading the file: {trainer['read_rate']:.1f} GB/s",
        f"{trainer['validate_rate'] / trainer['read_rate']:.2f}x the speed",
    )


def python_rows(settings: Settings) -> Iterator[Row]:
    if importlib.util.find_spec("ckpt") is None:
        print("compare.py: this Python lacks the ckpt package, so its rows are left out", file=sys.stderr)
        return
    sides = (partial(python_side, settings, library) for library in ("ckpt", "safetensors", "torch.save"))
    ours, safetensors, torch_save = alternate(settings, *sides)
    for key, their_key, work in (
        ("save_s", "save_s", "`ckpt.save` from Python, durable"),
        ("load_s", "load_s", "`ckpt.load` from Python, verified first"),
        ("one_pass_s", "load_s", "the same with `one_pass=True`"),
        ("cold_s", "cold_s", "`ckpt.load` of a file that is not in the page cache"),
        ("reread_s", "reread_s", "`ckpt.load` of that file again"),
    ):
        peers = f"safetensors: {safetensors[their_key]:.2f} s, `torch.save`: {torch_save[their_key]:.2f} s"
        yield Row(work, f"{ours[key]:.2f} s", peers, f"{ours[key] / safetensors[their_key]:.2f}x safetensors' time")


def kept_rows(settings: Settings) -> Iterator[Row]:
    command = [sys.executable, TORCH_IO.with_name("kept_steps.py"), settings.scratch]
    [seconds] = alternate(settings, lambda: dict(run(settings, command).json()))
    few, many, peer = (f"{1000 * seconds[key]:.1f} ms" for key in ("300", "3000", "torch.save"))
    yield Row(
        "a durable save of 15 kB that prunes a step",
        f"{few} with 300 steps kept, {many} with 3,000",
        f"`torch.save` over one file, with fsync: {peer}",
        f"{seconds['3000'] / seconds['300']:.2f}x the time for ten times the steps",
    )
