"""What the comparison's modules share: their settings, running a measurement, and the rows that they return."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, float]


@dataclass(frozen=True)
class Settings:
    ckpt: Path
    scratch: Path  # an empty folder, on the disk to be measured
    rounds: int
    threads: int


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    theirs: str
    ratio: str


@dataclass(frozen=True)
class Finished:
    stdout: str
    peak_mb: float

    def json(self) -> Any:
        return json.loads(self.stdout)


def run(settings: Settings, command: Sequence[object]) -> Finished:
    """Runs a command in a process of its own, whose peak memory is therefore its alone."""
    words = [str(word) for word in command]
    threads = {name: str(settings.threads) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")}
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=os.environ | threads) as process:
        assert process.stdout is not None
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"compare.py: `{' '.join(words)}` ended with code {process.returncode}")
    return Finished(stdout, usage.ru_maxrss * 1024 / 1e6)


def alternate(settings: Settings, *sides: Callable[[], Figures]) -> list[Figures]:
    """The median of each figure of each side. The sides take turns, so that a noisy minute slows them all."""
    samples: list[list[Figures]] = [[] for _ in sides]
    for _ in range(settings.rounds):
        for side, taken in zip(sides, samples, strict=True):
            taken.append(side())
    return [{name: statistics.median(one[name] for one in taken) for name in taken[0]} for taken in samples]
