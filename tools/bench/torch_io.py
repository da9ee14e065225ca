"""Saves and loads GPT-2 124M with its AdamW moments with one Python library. Prints the seconds as JSON."""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch_side import Gpt2, seconds_of

Jobs = dict[str, Callable[[], object]]


def sync(path: Path) -> None:
    for name in (path, path.parent):
        descriptor = os.open(name, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm_seconds(load: Callable[[], object]) -> float:
    load()
    return statistics.median(seconds_of(load) for _ in range(3))


def trained_gpt2() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = Gpt2(argparse.Namespace(layers=12, heads=12, channels=768, context=1024, vocab=50257))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for weight in model.parameters():
        weight.grad = torch.rand_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def flat_tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    tensors = {}
    for name, weight in model.named_parameters():
        tensors[name] = weight.detach()
        tensors |= {f"{name}.{moment}": optimizer.state[weight][moment] for moment in ("exp_avg", "exp_avg_sq")}
    return tensors


def flat_jobs(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    path: Path,
    write: Callable[[dict[str, Tensor], Path], None],
    read: Callable[[Path], dict[str, Tensor]],
) -> Jobs:
    """The quickest use of a library that knows no optimizers: one dict of tensors, copied into place."""
    tensors = flat_tensors(model, optimizer)

    def save() -> None:
        write(tensors, path)
        sync(path)

    def load() -> None:
        for name, stored in read(path).items():
            tensors[name].copy_(stored)

    return {"save": save, "load": load}


def jobs_of(library: str, model: nn.Module, optimizer: torch.optim.Optimizer, path: Path) -> Jobs:
    if library == "ckpt":
        import ckpt  # only this side needs the package

        return {
            "save": lambda: ckpt.save(path, model, optimizer),
            "load": lambda: ckpt.load(path, model, optimizer),
            "one_pass": lambda: ckpt.load(path, model, optimizer, one_pass=True),
        }
    if library == "safetensors":
        return flat_jobs(model, optimizer, path, safetensors.torch.save_file, safetensors.torch.load_file)
    return flat_jobs(model, optimizer, path, torch.save, lambda name: torch.load(name, mmap=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["ckpt", "safetensors", "torch.save"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    model, optimizer = trained_gpt2()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        path = Path(folder, "state")
        loads = jobs_of(args.library, model, optimizer, path)
        os.sync()
        seconds = {"save_s": seconds_of(loads.pop("save"))}
        for name, load in loads.items():
            seconds[f"{name}_s"] = warm_seconds(load)
        evict(path)
        seconds["cold_s"] = seconds_of(loads["load"])
        seconds["reread_s"] = warm_seconds(loads["load"])
        print(json.dumps(seconds))


if __name__ == "__main__":
    main()
