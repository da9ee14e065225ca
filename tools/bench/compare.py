#!/usr/bin/env python3
"""Times ckpt beside PyTorch, and prints the table of docs/performance.md. Run it with a Python that has PyTorch."""

import argparse
import importlib.metadata
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import compute_rows
import generate_rows
import io_rows
import rank_rows
import s3_rows
import sharded_rows
from rows import Row, Settings

BUILD = Path(__file__).resolve().parents[2] / "build"
SECTIONS: dict[str, Callable[[Settings], Iterable[Row]]] = {
    "steps": compute_rows.step_rows,
    "products": compute_rows.product_rows,
    "bf16": compute_rows.bf16_rows,
    "ranks": rank_rows.rank_rows,
    "generate": generate_rows.generate_rows,
    "io": io_rows.io_rows,
    "python": io_rows.python_rows,
    "sharded": sharded_rows.sharded_rows,
    "s3": s3_rows.s3_rows,
    "kept": io_rows.kept_rows,
}


def describe_cpu() -> str:
    """With its family and model, since a virtual machine's name for its CPU is often vague."""
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "CPU part" in facts:
        return f"Arm part {facts['CPU part']} (NEON)"
    flags = facts["flags"].split()
    widest = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "no AVX2"
    cap = f", CKPT_ISA={os.environ['CKPT_ISA']}" if os.environ.get("CKPT_ISA") else ""
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']}, {widest}{cap})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=list(SECTIONS), help="one part of the table; may repeat")
    parser.add_argument("--ckpt", type=Path, default=BUILD / "ckpt", help="the command to time")
    parser.add_argument("--dir", type=Path, help="where to write temporary files, several GB of them")
    parser.add_argument("--rounds", type=int, default=3, help="how often each side runs")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    if min(args.rounds, args.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    if not args.ckpt.is_file():
        parser.error(f"{args.ckpt} does not exist: run tools/build.sh")
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        parser.error(f"{sys.executable} has no PyTorch: run this script with a Python that has")

    print(f"{describe_cpu()}, {args.threads} threads; PyTorch {version}; medians of {args.rounds} rounds.\n")
    print("| work | ckpt | peer | ratio |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
        settings = Settings(args.ckpt.resolve(), Path(scratch), args.rounds, args.threads)
        for section in args.only or SECTIONS:
            for row in SECTIONS[section](settings):
                print(f"| {row.work} | {row.ours} | {row.theirs} | {row.ratio} |", flush=True)


if __name__ == "__main__":
    main()
