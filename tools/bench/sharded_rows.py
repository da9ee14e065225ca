"""The rows for sharded state, beside torch.distributed.checkpoint (DCP) in whichever setting suits it best."""

import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from rows import Figures, Row, Settings, alternate, run

SIDE = Path(__file__).with_name("sharded_side.py")
WRITERS = (1, 2, 4)  # DCP's threads on each rank


def side(settings: Settings, ranks: int, library: str, work: str, *options: object) -> Figures:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, "--rdzv-backend", "c10d"]
    torchrun += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    each = replace(settings, threads=max(settings.threads // ranks, 1))
    lines = run(each, [*torchrun, SIDE, library, work, settings.scratch, *options]).stdout.splitlines()
    return dict(json.loads(next(line for line in lines if line.startswith("{"))))  # DCP's process logs there too


def _time_row(work: str, ours: float, peer: str, theirs: float, note: str = "") -> Row:
    return Row(work, f"{ours:.2f} s{note}", f"{peer}: {theirs:.2f} s", f"{ours / theirs:.2f}x the time")


def _plan_rows(settings: Settings) -> Iterator[Row]:
    few, many = (run(settings, [settings.ckpt, "bench", "plan", ranks, "--json"]).json() for ranks in (64, 1024))
    texts = [f"{1000 * one['cpu_s']:.0f} ms, {one['plan_bytes'] / 1e6:.0f} MB" for one in (few, many)]
    yield Row(
        "the busiest rank's planning, for 1,000 weights of 1 TB",
        f"1,024 simulated ranks: {texts[1]}",
        f"64 of them: {texts[0]}",
        f"{many['cpu_s'] / few['cpu_s']:.1f}x the time for 16x the ranks",
    )


def sharded_rows(settings: Settings) -> Iterator[Row]:
    if importlib.util.find_spec("ckpt") is None:
        print("compare.py: this Python lacks the ckpt package, so the sharded rows are left out", file=sys.stderr)
        return
    on = partial(partial, side, settings)
    ours, *theirs = alternate(settings, on(2, "ckpt", "save"), *(on(2, "dcp", "save", "--threads", n) for n in WRITERS))
    seconds, threads = min((one["save_s"], count) for one, count in zip(theirs, WRITERS, strict=True))
    yield _time_row("durable save of 1.49 GB from 2 ranks", ours["save_s"], f"DCP, `thread_count={threads}`", seconds)
    memory = [(ours["mb"], min(one["mb"] for one in theirs))]

    for ranks in (2, 3):
        mine, dcp = alternate(settings, on(ranks, "ckpt", "load"), on(ranks, "dcp", "load"))
        note = f" (in two: {mine['two_pass_s']:.2f} s)"
        yield _time_row(
            f"verified load in one pass, on {ranks} ranks", mine["load_s"], "DCP, unverified", dcp["load_s"], note
        )

    sides = on(2, "ckpt", "train"), on(2, "dcp", "train"), on(2, "dcp", "train", "--process")
    mine, *peers = alternate(settings, *sides)
    best, kind = min(zip(peers, ("thread", "process"), strict=True), key=lambda pair: pair[0]["lost_s"])
    peer = f"`async_save` in a {kind}, of which the call takes {best['stall_s']:.2f} s"
    note = f", of which the call takes {mine['stall_s']:.2f} s"
    yield _time_row("training time lost to a background save", mine["lost_s"], peer, best["lost_s"], note)

    large = alternate(replace(settings, rounds=1), *(on(2, one, "save", "--copies", 4) for one in ("ckpt", "dcp")))
    memory.append((large[0]["mb"], large[1]["mb"]))
    for size, (our_mb, their_mb) in zip(("1.49", "5.97"), memory, strict=True):
        work = f"a rank's extra memory in a blocking save of {size} GB"
        yield Row(work, f"{our_mb:.0f} MB", f"DCP: {their_mb:.0f} MB", f"{our_mb / their_mb:.2f}x the memory")
    yield from _plan_rows(settings)
