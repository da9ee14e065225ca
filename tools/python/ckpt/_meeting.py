"""Which ranks take part in a call.

A Run is always the whole job's. So is a ckpt.save or ckpt.load of state that is visibly sharded. A plain module is
harder: it may be a pipeline's stage, or a whole model that one rank saves by itself. So its rank looks in the job's
store whether all others come to the same file with other names, and the first time it waits a little for them.
"""

import atexit
import collections
import gc
import hashlib
import os
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import nn

from ckpt._boxes import is_distributed
from ckpt._errors import Error
from ckpt._file import Path
from ckpt._model import class_of
from ckpt._optimizer import Optimizers, by_name, unwrapped
from ckpt._ranks import Ranks
from ckpt._transport import all_come, place_in_job, store_for, wait_until
from ckpt._tree import MAX_DEPTH
from ckpt._zero import is_zero

_PLAIN_SECONDS = 5
_STAGE_SECONDS = 60  # for a module that torch.distributed.pipelining is seen to hold


@dataclass
class _Job:
    """What lasts for as long as the job's default group."""

    world: weakref.ref[Any]
    ranks: Ranks | None = None  # for ckpt.save and ckpt.load
    counts: collections.Counter[str] = field(default_factory=collections.Counter)  # of what has taken place
    stages: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)
    alone: weakref.WeakKeyDictionary[nn.Module, set[str]] = field(default_factory=weakref.WeakKeyDictionary)  # in calls


_jobs: list[_Job] = []


@atexit.register
def _forget() -> None:
    while _jobs:
        if ranks := _jobs.pop().ranks:
            ranks.close()


def _job() -> _Job:
    if not _jobs or _jobs[0].world() is not dist.group.WORLD:
        _forget()
        _jobs.append(_Job(weakref.ref(dist.group.WORLD)))
    return _jobs[0]


def _assemble(kind: str, call: str) -> str:
    """Waits for all ranks, and returns a topic that is new."""
    topic = f"{kind}/{_job().counts[kind]}"
    all_come(topic, dist.get_world_size(), call)
    _job().counts[kind] += 1
    return topic


def ranks_for_a_run() -> Ranks:
    rank, size = place_in_job()
    return Ranks(rank, size, _assemble("run", "ckpt.Run"), "ckpt.Run") if size > 1 else Ranks()


def _all_ranks(call: str) -> Ranks:
    job, topic = _job(), _assemble("call", call)
    if job.ranks is None or not job.ranks.connected:
        job.ranks = Ranks(*place_in_job(), topic, call)
    job.ranks.meet(call)
    return job.ranks


def _patience(model: nn.Module) -> int:
    """How long to wait for other stages, by what holds the module."""
    for holder in gc.get_objects():
        if issubclass(type(holder), nn.parallel.DistributedDataParallel):
            group = vars(holder).get("process_group")
            if group and group.size() == dist.get_world_size() and any(one is model for one in holder.modules()):
                return 0
        elif type(holder).__name__.endswith("PipelineStage") and vars(holder).get("submod") is model:
            return _STAGE_SECONDS
    return _PLAIN_SECONDS


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(texts)).encode()).hexdigest()[:32]


def _announce(call: str, path: Path, names: str) -> Any:
    """The last rank to come gives the verdict, unless one has grown tired before."""
    topic, size = _digest([call, os.path.abspath(path)]), dist.get_world_size()
    _job().counts[topic] += 1
    store = store_for(f"{topic}/{_job().counts[topic]}")
    store.add(names, 1)
    if store.add("came", 1) >= size:
        store.compare_set("verdict", "", f"all {names}" if store.add(names, 0) >= size else "stages")
    return store


def _other_stages_come(call: str, path: Path, model: nn.Module) -> bool:
    alone = _job().alone.setdefault(model, set())
    if call in alone or not (seconds := _patience(model)):
        alone.add(call)
        return False
    names = _digest(name for name, _ in (*model.named_parameters(), *model.named_buffers()))
    try:
        store = _announce(call, path, names)
        wait_until(lambda: store.check(["verdict"]), seconds)
        verdict = store.compare_set("verdict", "", f"some {names}").decode()
    except RuntimeError:  # the job has failed, and this may be the save that rescues its work
        return False
    if verdict == "stages":
        return True
    if call == "ckpt.save" and not verdict.endswith(names):
        why = f"another rank has saved other names to this file, after waiting {seconds} s for this one."
        way_out = "If they are stages of a pipeline, the file is incomplete: call dist.barrier() before ckpt.save."
        raise Error("BadUsage", f"{why} {way_out}", path=os.fsdecode(path), rank=dist.get_rank())
    alone.add(call)
    return False


def is_in_a_job() -> bool:
    return place_in_job()[1] > 1


def has_dtensor(value: object, depth: int = 0) -> bool:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return is_distributed(value) or (depth < MAX_DEPTH and any(has_dtensor(part, depth + 1) for part in parts))


def is_sharded(model: object, optimizer: Optimizers) -> bool:
    """Whether this rank can see that it has only a part. After a forward pass, FSDP may show whole weights."""
    if not is_in_a_job():
        return False
    optimizers = list(map(unwrapped, by_name(optimizer).values()))
    if any(map(is_zero, optimizers)) or has_dtensor([getattr(one, "param_groups", None) for one in optimizers]):
        return True
    if not isinstance(model, nn.Module):
        return has_dtensor(model)
    is_fsdp = any(class_of(module) is not type(module) for module in model.modules())
    return is_fsdp or has_dtensor([*model.parameters(), *model.buffers()])


def ranks_for(call: str, path: Path, model: object, *, sharded: bool, may_be_a_stage: bool) -> Ranks:
    """Those of a ckpt.save or a ckpt.load: all, or this one alone."""
    if not is_in_a_job() or not (sharded or may_be_a_stage):
        return Ranks()
    if sharded:
        _announce(call, path, "sharded")  # for the stages that are not
    elif not isinstance(model, nn.Module):
        return Ranks()
    elif (call == "ckpt.save" and model in _job().stages) or _other_stages_come(call, path, model):
        _job().stages.add(model)
    else:
        return Ranks()
    ranks = _all_ranks(call)
    paths, any_sharded = ranks.all_reduce(({os.path.abspath(path)}, sharded), lambda a, b: (a[0] | b[0], a[1] or b[1]))
    if len(paths) > 1 and not any_sharded:
        return Ranks()
    # Machines may have one folder under different paths.
    if len(names := sorted({os.fsdecode(os.path.basename(one)) for one in paths})) > 1:
        why = f"the ranks name different files, such as {names[0]!a} and {names[1]!a}, but sharded state is one file."
        raise Error("BadUsage", why)
    return ranks
