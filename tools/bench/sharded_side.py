"""One side of the rows for sharded state: GPT-2 124M with both moments under FSDP2. Rank 0 prints JSON."""

import argparse
import ctypes
import importlib
import json
import os
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from resident import with_rise_mb
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch_io import sync
from torch_side import Block, Gpt2

importlib.import_module("torch.distributed.checkpoint.state_dict")
dcp: Any = importlib.import_module("torch.distributed.checkpoint")

SIZES = argparse.Namespace(layers=12, heads=12, channels=768, context=1024, vocab=50257)
WINDOW = 2  # steps, by whose end a save has ended too
SAVES = 3


def seconds_of_all(work: Callable[[], object]) -> float:
    """Until the last rank is done."""
    dist.barrier()
    started = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - started


def extra_mb(work: Callable[[], object]) -> float:
    """How far the resident size of any rank rises above what it was."""
    ctypes.CDLL(None).malloc_trim(0)
    most = torch.tensor(with_rise_mb(work)[1], dtype=torch.float64)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return float(most.item())


class Job:
    def __init__(self, folder: Path, copies: int) -> None:
        self.folder = folder
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        with torch.device("meta"):
            models = [Gpt2(SIZES) for _ in range(copies)]
        for module in (one for model in models for one in [*model.modules()][::-1] if isinstance(one, Block | Gpt2)):
            fully_shard(module, mesh=mesh)
        self.model: nn.Module = (models[0] if copies == 1 else nn.ModuleList(models)).to_empty(device="cpu")
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        weight: Any
        for weight in self.model.parameters():
            weight.grad = torch.empty_like(weight)
            for tensor in (weight, weight.grad):
                tensor.detach().to_local().uniform_(-0.02, 0.02)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self) -> None:
        self.model(*torch.randint(SIZES.vocab, (2, 1, 64))).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def remove(self, name: str) -> None:
        if dist.get_rank() == 0:
            shutil.rmtree(self.folder / name, ignore_errors=True)
            os.makedirs(self.folder / name)
            os.sync()
        dist.barrier()


class Ours:
    def __init__(self, job: Job) -> None:
        import ckpt  # only this side needs the package

        self.ckpt, self.job, self.steps = ckpt, job, 0
        self.run: ckpt.Run | None = None
        self.path = job.folder / "ckpt/state.ckpt"

    def save(self) -> None:
        self.ckpt.save(self.path, self.job.model, self.job.optimizer)

    def load(self) -> None:
        self.ckpt.load(self.path, self.job.model, self.job.optimizer, one_pass=True)

    def load_twice(self) -> None:
        self.ckpt.load(self.path, self.job.model, self.job.optimizer)

    def start(self) -> Callable[[], object]:
        self.run = self.run or self.ckpt.Run(self.job.folder / "background")
        self.steps += 1
        self.run.save(self.steps, self.job.model, self.job.optimizer)
        return self.run.wait


class Theirs:
    """With its plans cached, and with a state dict that is made once."""

    def __init__(self, job: Job, threads: int, in_a_process: bool) -> None:
        self.job, self.threads, self.in_a_process, self.steps = job, threads, in_a_process, 0
        self.state = dict(
            zip(("model", "optimizer"), dcp.state_dict.get_state_dict(job.model, job.optimizer), strict=True)
        )
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self.path = job.folder / "dcp/state"
        self.group = dist.new_group(backend="gloo")
        # It keeps its copy from one save to the next.
        self.stager = dcp.staging.DefaultStager(dcp.staging.StagingOptions(False, in_a_process, False, False))

    def save(self) -> None:
        writer = dcp.FileSystemWriter(self.path, thread_count=self.threads)
        dcp.save(self.state, storage_writer=writer, planner=self.planner)
        sync(self.path)

    def load(self) -> None:
        dcp.load(self.state, checkpoint_id=self.path)

    def start(self) -> Callable[[], object]:
        self.steps += 1
        kinds = dcp.state_dict_saver.AsyncCheckpointerType
        future: Future[Any] = dcp.async_save(
            self.state,
            storage_writer=dcp.FileSystemWriter(
                self.job.folder / f"background/{self.steps}", thread_count=self.threads
            ),
            planner=self.planner,
            process_group=self.group,
            async_checkpointer_type=kinds.PROCESS if self.in_a_process else kinds.THREAD,
            async_stager=self.stager,
        )
        return future.result


def saving(job: Job, side: Ours | Theirs, library: str) -> dict[str, float]:
    job.remove(library)
    megabytes = extra_mb(side.save)
    seconds = []
    for _ in range(SAVES):
        job.remove(library)
        seconds.append(seconds_of_all(side.save))
    return {"mb": megabytes, "save_s": statistics.median(seconds)}


def loading(side: Ours | Theirs) -> dict[str, float]:
    side.load()  # warms the page cache
    loads = {"load_s": side.load} | ({"two_pass_s": side.load_twice} if isinstance(side, Ours) else {})
    return {key: statistics.median(seconds_of_all(load) for _ in range(3)) for key, load in loads.items()}


def training(job: Job, side: Ours | Theirs) -> dict[str, float]:
    """Windows of steps with a save and without take turns. The first save, which sets things up, does not count."""
    stalls: list[float] = []

    def window(saves: bool) -> None:
        started = time.perf_counter()
        wait = side.start() if saves else lambda: None
        stalls.extend([time.perf_counter() - started] if saves else [])
        for _ in range(WINDOW):
            job.step()
        wait()

    job.remove("background")
    job.step()
    window(True)
    plain, lost = seconds_of_all(lambda: window(False)), []
    for _ in range(SAVES):
        with_save, before = seconds_of_all(lambda: window(True)), plain
        plain = seconds_of_all(lambda: window(False))
        lost.append(with_save - (before + plain) / 2)
    return {"lost_s": statistics.median(lost), "stall_s": statistics.median(stalls[1:]), "step_s": plain / WINDOW}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["ckpt", "dcp"])
    parser.add_argument("work", choices=["save", "load", "train"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="with which each of DCP's ranks writes")
    parser.add_argument("--process", action="store_true", help="DCP saves in the background in a process")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    job = Job(args.folder, args.copies)
    side = Ours(job) if args.library == "ckpt" else Theirs(job, args.threads, args.process)
    if args.work == "save":
        figures = saving(job, side, args.library)
    else:
        figures = loading(side) if args.work == "load" else training(job, side)
    if dist.get_rank() == 0:
        print(json.dumps(figures), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
