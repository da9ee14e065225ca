"""What two ranks must agree on, or refuse together. Started by torchrun."""

import os
import signal
import sys

import ckpt
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

dist.init_process_group("gloo")
rank = dist.get_rank()


def linear(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Linear(4, 4)


def refused(code, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except ckpt.Error as error:
        assert error.code == code, error
    else:
        raise AssertionError("it was not refused")


with ckpt.Run(sys.argv[1]) as run:
    model = linear()
    refused("Locked", ckpt.Run, sys.argv[1])
    refused("Unsupported", run.save, 1, fully_shard(linear(), mesh=dist.init_device_mesh("cpu", (2,))))
    refused("Unsupported", run.save, 1, model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW))
    refused("Unsupported", run.save, 1, linear(rank))
    refused("Unsupported", run.save, 1 + rank, model)
    refused("InvalidValue", run.save, 1, model, extra=object() if rank else None)
    run.save(1, model)
    run.save(1, model, extra="another state")
    refused("StepNotNewer", run.wait)
    refused("PlanMismatch", run.resume, torch.nn.Linear(4, 4 + rank))
    assert not run.stop_requested
    if rank:
        os.kill(os.getpid(), signal.SIGTERM)
    assert run.stop_requested
dist.destroy_process_group()
