"""The row for ranks: as many ranks of one thread as one process has threads."""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from compute_rows import TRAININGS, our_step
from rows import Row, Settings, alternate

MICRO_BATCHES = 8


def rank_rows(settings: Settings) -> Iterator[Row]:
    if shutil.which("mpirun") is None:
        print("compare.py: there is no mpirun, so the row for ranks is left out", file=sys.stderr)
        return
    training = replace(TRAININGS[0], timed_steps=1)
    count = min(settings.threads, MICRO_BATCHES)
    flags = ["--accumulate", MICRO_BATCHES, "--threads"]
    mpirun = ["mpirun", "--allow-run-as-root", "--use-hwthread-cpus", "-n", count]
    ranks, process = alternate(
        settings,
        partial(our_step, settings, training, [*flags, 1], mpirun),
        partial(our_step, settings, training, [*flags, count]),
    )
    yield Row(
        f"an update of {training.title}, {MICRO_BATCHES} batches of {training.batch} x {training.seq}",
        f"{count} ranks of one thread: {ranks['ms']:,.0f} ms, {ranks['mb']:,.0f} MB each",
        f"one process of {count} threads: {process['ms']:,.0f} ms, {process['mb']:,.0f} MB",
        f"{process['ms'] / ranks['ms']:.2f}x the speed",
    )
