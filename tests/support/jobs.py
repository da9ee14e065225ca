"""Jobs of one rank or several on this machine. They are forks of a process with PyTorch, and start fast."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from support.cli import ROOT
from support.package import ckpt

sys.path.append(str(ROOT))  # from where a rank imports the test's module
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch.distributed.fsdp", "torch.distributed.checkpoint", "torch.distributed.optim", "torch._dynamo"]
)


def _be_a_rank(folder, rank, size, environment, function, arguments):
    import torch
    import torch.distributed as dist

    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "CKPT_TIMEOUT": "120"} | environment)
    if "MASTER_ADDR" in environment:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    if state := sys.modules.get("accelerate.state"):  # as another test has left it in the parent
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
    torch.set_num_threads(1)
    warnings.simplefilter("error", ckpt.CheckpointWarning)
    if size > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    try:
        outcome = True, function(*arguments)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, f"{rank}.part").write_bytes(pickle.dumps(outcome))
    os.rename(f"{folder}/{rank}.part", f"{folder}/{rank}")
    if outcome[0]:
        time.sleep(600)  # as a rank that goes on to other work


def on_ranks(size, function, *arguments, environment=None, lost=(), context=_CONTEXT):
    """What the function returns on each rank. Those that are `lost` need not return, and give None.

    With lost="any" the job ends as soon as a rank has died, as under torchrun.
    """
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(rank)) for rank in range(size)]
        ranks = [
            context.Process(target=_be_a_rank, args=(folder, rank, size, environment or {}, function, arguments))
            for rank in range(size)
        ]
        needed = [rank for rank in range(size) if lost == "any" or rank not in lost]
        try:
            for process in ranks:
                process.start()
            deadline = time.monotonic() + 200
            while not all(files[rank].exists() for rank in needed) and all(ranks[rank].is_alive() for rank in needed):
                assert time.monotonic() < deadline, "the job hangs"
                time.sleep(0.02)
            killed = any(process.exitcode == -9 for process in ranks)
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.join()
        if lost == "any" and killed:
            return None
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
    failures = [f"rank {rank}: {one[1]}" for rank, one in enumerate(outcomes) if one and not one[0]]
    assert not failures, "\n".join(failures)
    assert all(outcomes[rank] for rank in needed), f"exit codes {[process.exitcode for process in ranks]}"
    return [one and one[1] for one in outcomes]


def launched(size, function, *arguments):
    """As torchrun would start a framework's script, but in forks of this process, which has imported the framework.

    Returns what rank 0 does, or None if a rank was killed.
    """
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}
    environment |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "OMP_NUM_THREADS": "1"}
    options = {"environment": environment if size > 1 else {}, "context": multiprocessing.get_context("fork")}
    outcomes = on_ranks(size, function, *arguments, lost="any", **options)
    return outcomes and outcomes[0]


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except ckpt.Error as error:
        return error
    raise AssertionError("it was not refused")
