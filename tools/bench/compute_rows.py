"""The rows for arithmetic: training steps, and a linear layer's three products."""

import json
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rows import Figures, Row, Settings, alternate, run

TORCH_SIDE = Path(__file__).with_name("torch_side.py")
WARM_UP_STEPS = 2
PRODUCTS = {"forward": "forward, with bias", "backward_input": "input gradient", "backward_weight": "weight gradient"}


@dataclass(frozen=True)
class Training:
    title: str
    layers: int
    heads: int
    channels: int
    vocab: int
    batch: int
    seq: int
    timed_steps: int

    def flags(self) -> list[str]:
        sizes = {name: getattr(self, name) for name in ("layers", "heads", "channels", "vocab", "batch", "seq")}
        sizes |= {"context": self.seq, "steps": WARM_UP_STEPS + self.timed_steps}
        return [word for name, size in sizes.items() for word in (f"--{name}", str(size))]

    def gflop(self) -> float:
        """A step's matrix products, forward and backward. Attention counts only the keys that a query may see."""
        weights = (12 * self.layers * self.channels + self.vocab) * self.channels
        attention = self.layers * self.channels * (self.seq + 1)
        return 6e-9 * self.batch * self.seq * (weights + attention)


TRAININGS = [
    Training("GPT-2 124M", 12, 12, 768, 50257, batch=4, seq=64, timed_steps=5),
    Training("GPT-2 124M", 12, 12, 768, 50257, batch=1, seq=1024, timed_steps=3),
    Training("4 layers, 4 heads, 128 channels, vocabulary 257", 4, 4, 128, 257, batch=16, seq=64, timed_steps=60),
]


def our_step(
    settings: Settings, training: Training, flags: Sequence[object] = (), launcher: Sequence[object] = ()
) -> Figures:
    with tempfile.TemporaryDirectory(dir=settings.scratch) as folder:
        text, out = Path(folder, "text"), Path(folder, "run")
        text.write_text(" ".join(str(number**2) for number in range(20_000)))
        quiet = ["--val-every", 0, "--sample-every", 0, "--save-every", 0]
        command = [settings.ckpt, "train", "--out", out, "--train", text, *training.flags(), *quiet, *flags]
        finished = run(settings, [*launcher, *command])
        lines = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    times = [line["ms"] for line in lines if "ms" in line]
    return {"ms": statistics.median(times[WARM_UP_STEPS:]), "mb": finished.peak_mb}


def their_step(settings: Settings, training: Training, *flags: str) -> Figures:
    finished = run(settings, [sys.executable, TORCH_SIDE, "train", *training.flags(), *flags])
    return {"ms": statistics.median(finished.json()[WARM_UP_STEPS:]), "mb": finished.peak_mb}


def faster_of(eager: Figures, compiled: Figures) -> tuple[Figures, str]:
    figures, mode = (eager, "eager") if eager["ms"] <= compiled["ms"] else (compiled, "compiled")
    return figures, f"{mode}: {figures['ms']:,.0f} ms, {figures['mb']:,.0f} MB"


def step_rows(settings: Settings) -> Iterator[Row]:
    # On a shared host one measurement of the peak can come out at half of it.
    command = [settings.ckpt, "bench", "matmul", "--json"]
    peak = max(run(settings, command).json()["peak_gflops"] for _ in range(settings.rounds))
    for training in TRAININGS:
        peer = partial(their_step, settings, training)
        ours, eager, compiled = alternate(
            settings, partial(our_step, settings, training), peer, partial(peer, "--compile")
        )
        theirs, shown = faster_of(eager, compiled)
        share = training.gflop() / (ours["ms"] / 1000) / peak
        yield Row(
            f"a step of {training.title}, batch {training.batch} x {training.seq}",
            f"{ours['ms']:,.0f} ms ({share:.0%} of peak), {ours['mb']:,.0f} MB",
            f"PyTorch, {shown}",
            f"{theirs['ms'] / ours['ms']:.2f}x the speed, {ours['mb'] / theirs['mb']:.2f}x the memory",
        )


def product_rows(settings: Settings) -> Iterator[Row]:
    yield from layer_rows(settings, "f32", small=False)
    yield from layer_rows(settings, "f32", small=True)


def bf16_rows(settings: Settings) -> Iterator[Row]:
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        print("compare.py: this CPU has no avx512_bf16, so the rows for bf16 are left out", file=sys.stderr)
        return
    yield from layer_rows(settings, "bf16", small=False)
    yield from layer_rows(settings, "bf16", small=True)
    flag = "--precision=bf16"
    for training in TRAININGS:
        own, peer = partial(our_step, settings, training), partial(their_step, settings, training, flag)
        ours, in_f32, eager, compiled = alternate(settings, partial(own, [flag]), own, peer, partial(peer, "--compile"))
        theirs, shown = faster_of(eager, compiled)
        yield Row(
            f"a bf16 step of {training.title}, batch {training.batch} x {training.seq}",
            f"{ours['ms']:,.0f} ms, {ours['mb']:,.0f} MB",
            f"autocast, {shown}",
            f"{theirs['ms'] / ours['ms']:.2f}x the speed, and {in_f32['ms'] / ours['ms']:.2f}x that of our f32",
        )


def layer_rows(settings: Settings, precision: str, *, small: bool) -> Iterator[Row]:
    shape: dict[str, int] = {}

    def our_products() -> Figures:
        report = run(settings, [settings.ckpt, "bench", "matmul", "--precision", precision, "--json"]).json()
        layer = report["small"] if small else report
        shape.update({name: layer[name] for name in ("rows", "inputs", "outputs")})
        return {"peak": report["peak_gflops"]} | {name: layer["products"][name]["gflops"] for name in PRODUCTS}

    def their_products(library: str) -> Figures:
        flags = [f"--{name}={size}" for name, size in shape.items()]
        return dict(run(settings, [sys.executable, TORCH_SIDE, library, "--precision", precision, *flags]).json())

    ours, torch, onednn = alternate(
        settings, our_products, partial(their_products, "products"), partial(their_products, "onednn-products")
    )
    sides = {"PyTorch": torch, "oneDNN": onednn} if precision == "f32" else {"PyTorch's oneDNN": torch}
    for name, title in PRODUCTS.items():
        peers = {peer: found[name] for peer, found in sides.items() if name in found}
        yield Row(
            f"{precision} product {shape['rows']} x {shape['inputs']} x {shape['outputs']}: {title}",
            f"{ours[name]:.0f} GFLOP/s ({ours[name] / ours['peak']:.0%} of peak)",
            ", ".join(f"{peer}: {gflops:.0f}" for peer, gflops in peers.items()),
            f"{ours[name] / max(peers.values()):.2f}x the faster",
        )
