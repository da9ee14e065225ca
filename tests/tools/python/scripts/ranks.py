"""What two ranks must agree on, or refuse together. Started by torchrun."""

import os
import signal
import sys
import time

import ckpt
import torch
import torch.distributed as dist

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
    run.save(1, linear(rank))
    refused("ReplicaMismatch", run.wait)
    refused("ShapeMismatch", run.save, 1, torch.nn.Linear(4, 4 + rank))
    refused("BadUsage", run.save, 1 + rank, model)
    refused("InvalidValue", run.save, 1, model, extra=object() if rank else None)
    run.save(1, model)
    run.save(1, model)
    run.save(1, model, extra="another state")
    refused("StepNotNewer", run.wait)
    refused("PlanMismatch", run.resume, torch.nn.Linear(4, 4 + rank))
    assert not run.stop_requested
    if rank:
        os.kill(os.getpid(), signal.SIGTERM)
    assert run.stop_requested and run.due(2)
with ckpt.Run(f"{sys.argv[1]}/timed", save_every="0.3s", best="loss") as run:
    run.resume(model)
    answers = []
    for step in range(1, 6):
        time.sleep(0.2 * rank)
        if not rank:
            run.log(step, loss=min(step, 2))
        answers.append(run.due(step))
        if answers[-1]:
            run.save(step, model)
    everyones = [None, None]
    dist.all_gather_object(everyones, answers)
    assert everyones[0] == everyones[1] and answers[0] and any(answers[1:])
    run.wait()
    assert run.resume(model, step="best") == 1
dist.destroy_process_group()
