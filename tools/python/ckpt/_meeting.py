"""Which ranks take part in a call.

A Run is always the whole job's. So is a ckpt.save or ckpt.load of state that is visibly sharded. Plain tensors are
harder: they may be a pipeline's stage, or a whole model that one rank saves by itself. So their rank looks in the job's
store whether all others come to the same file, and the first time it waits a little for them.
"""

import atexit
import collections
import contextlib
import gc
import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ckpt._boxes import is_distributed
from ckpt._errors import Error, unstorable
from ckpt._file import Path, absolute
from ckpt._model import class_of
from ckpt._optimizer import Optimizers, by_name, unwrapped
from ckpt._ranks import Ranks
from ckpt._tensors import identity
from ckpt._transport import all_come, place_in_job, store_for, timeout_seconds, wait_until
from ckpt._tree import MAX_DEPTH, child_key
from ckpt._zero import is_zero

SAVE, LOAD = "ckpt.save", "ckpt.load"
_PLAIN_SECONDS = 5
_SHORT_SECONDS = 1  # for replicas, which keep in step; and again, while other ranks make the call too
_STAGE_SECONDS = 60  # for a module that torch.distributed.pipelining is seen to hold


@dataclass
class _Job:
    """What lasts for as long as the job's default group."""

    world: weakref.ref[Any]
    ranks: Ranks | None = None  # for ckpt.save and ckpt.load
    counts: collections.Counter[str] = field(default_factory=collections.Counter)  # of this rank's calls, by file
    # The rest is by the digest of a state's names.
    stages: set[str] = field(default_factory=set)  # that the ranks have saved together
    patience: dict[str, int] = field(default_factory=dict)
    alone: set[tuple[str, str]] = field(default_factory=set)  # with a call, to which not all have come


_jobs: list[_Job] = []
_busy = threading.Lock()  # held by the one call that may use the job's ranks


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


def ranks_for_a_run() -> Ranks:
    rank, size = place_in_job()
    return Ranks(rank, size, all_come("run", "ckpt.Run")[0], "ckpt.Run") if size > 1 else Ranks()


@contextlib.contextmanager
def all_ranks(call: str) -> Iterator[Ranks]:
    if place_in_job()[1] == 1:
        yield Ranks()
        return
    job = _job()
    token, renew = all_come("call", call, job.ranks is None or not job.ranks.connected)
    if renew or job.ranks is None:
        job.ranks = Ranks(*place_in_job(), token, call)
    with job.ranks.in_step(closes=True):
        job.ranks.meet(call)
        yield job.ranks


def _tensors_in(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, nn.Module):
        yield from (*value.named_parameters(path), *value.named_buffers(path))
    elif isinstance(value, Mapping | list | tuple):
        if depth > MAX_DEPTH:
            raise unstorable(path[:200], f"it is nested more than {MAX_DEPTH} deep, or contains itself.")
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(part, child_key(path, key), depth + 1)


def has_dtensor(value: object) -> bool:
    return any(is_distributed(tensor) for _, tensor in _tensors_in(value))


def _is_sharded(model: object, optimizer: Optimizers) -> bool:
    """Whether this rank can see that it has only a part. After a forward pass, FSDP may show whole weights."""
    optimizers = list(map(unwrapped, by_name(optimizer).values()))
    if any(map(is_zero, optimizers)) or has_dtensor(
        [model, *(getattr(one, "param_groups", None) for one in optimizers)]
    ):
        return True
    return isinstance(model, nn.Module) and any(class_of(module) is not type(module) for module in model.modules())


def _patience(model: object) -> int:
    """How long to wait for other stages, by what else holds these tensors."""
    ours = {identity(tensor) for _, tensor in _tensors_in(model)}
    seconds = _PLAIN_SECONDS
    for holder in gc.get_objects():
        if issubclass(type(holder), nn.parallel.DistributedDataParallel):
            group = vars(holder).get("process_group")
            if group and group.size() == dist.get_world_size() and ours & set(map(identity, holder.parameters())):
                return _SHORT_SECONDS
        elif type(holder).__name__.endswith("PipelineStage"):
            theirs = _tensors_in(getattr(holder, "__dict__", {}).get("submod"))
            seconds = _STAGE_SECONDS if any(identity(tensor) in ours for _, tensor in theirs) else seconds
    return seconds


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(texts)).encode()).hexdigest()[:32]


def _announce(call: str, path: Path, names: str) -> Any:
    """The last rank to come gives the verdict, unless one has grown tired before."""
    topic, size = _digest([call, absolute(path)]), dist.get_world_size()
    _job().counts[topic] += 1
    store = store_for(f"{topic}/{_job().counts[topic]}")
    if store.add(f"rank {dist.get_rank()}", 1) > 1:  # the store has outlived a process of this rank
        return store
    store.add(names, 1)
    if store.add("came", 1) >= size:
        store.compare_set("verdict", "", "replicas" if store.add(names, 0) >= size else "stages")
    return store


def _others_may_come(call: str, names: str) -> bool:
    """Whether, as far as is known by now, two ranks have made the call with different names or for one file."""
    store, rank = store_for(f"callers/{call}"), str(dist.get_rank())
    first_rank, first_names = store.compare_set("first", "", f"{rank} {names}").decode().split()
    return bool(store.add("others", int(first_rank != rank and first_names != names)))


def _verdict(call: str, path: Path, model: object, names: str) -> str:
    """Who has come: "stages", "replicas", or else "some NAMES", with the names of the first to give up waiting."""
    job = _job()
    if names not in job.patience:
        job.patience[names] = _patience(model)
    seconds = job.patience[names]
    try:
        varied = _others_may_come(call, names)
        if names in job.stages:
            seconds = _STAGE_SECONDS
        elif (call, names) in job.alone:
            seconds = _SHORT_SECONDS if varied else 0
        store = _announce(call, path, names)
        if not varied and store.add("came", 0) > 1:  # perhaps late, so the others should wait for the next call
            store_for(f"callers/{call}").add("others", 1)
        wait_until(lambda: store.check(["verdict"]), seconds)
        return str(store.compare_set("verdict", "", f"some {names}").decode())
    except RuntimeError:  # the job has failed, and this may be the save that rescues its work
        return f"some {names}"


def others_join_rank_0(call: str, path: Path) -> bool:
    """For a call that a script makes on every rank, or on rank 0 alone."""
    rank, size = place_in_job()
    if size == 1:
        return False
    others_call = store_for(f"callers/{call}").add("others", int(rank > 0))
    store, job = _announce(call, path, ""), _job()
    wait_until(
        lambda: store.check(["verdict"]), timeout_seconds() if others_call else job.patience.get(call, _PLAIN_SECONDS)
    )
    job.patience[call] = 0
    return bool(store.compare_set("verdict", "", "alone") != b"alone")


def _all_others_come(call: str, path: Path, model: object, names: str, is_part_of_file: Callable[[], bool]) -> bool:
    if call == LOAD and not is_part_of_file():
        return False
    verdict = _verdict(call, path, model, names)
    if verdict == "stages" and call == SAVE:
        _job().stages.add(names)
    if not verdict.startswith("some"):
        return verdict == "stages" or call == SAVE
    _job().alone.add((call, names))
    seems_a_stage = _job().patience[names] >= (_PLAIN_SECONDS if isinstance(model, nn.Module) else _STAGE_SECONDS)
    way_out = "If these are a pipeline's stages, call dist.barrier() before ckpt.save."
    if call == SAVE and not verdict.endswith(names):
        why = f"another rank has come to this file with other names, and did not wait for this one. {way_out}"
    elif call == SAVE and seems_a_stage and is_part_of_file():
        why = f"the file has these names and more, and not all ranks have come to save it. {way_out} Else remove it."
    else:
        return False
    raise Error("BadUsage", why, path=os.fsdecode(path), rank=dist.get_rank())


@contextlib.contextmanager
def ranks_for(
    call: str, path: Path, model: object, optimizer: Optimizers, is_part_of_file: Callable[[], bool]
) -> Iterator[Ranks]:
    """Those of a ckpt.save or a ckpt.load: all, or this one alone."""
    if place_in_job()[1] == 1 or not ((sharded := _is_sharded(model, optimizer)) or any(_tensors_in(model))):
        yield Ranks()
        return
    names = "sharded" if sharded else _digest(name for name, _ in _tensors_in(model))
    must_meet = sharded or (call == SAVE and names in _job().stages)
    with contextlib.ExitStack() as stack:
        if is_free := _busy.acquire(blocking=False):
            stack.callback(_busy.release)
        if must_meet and not is_free:
            raise Error("BadUsage", f"{call} of sharded state was called during another save or load.")
        if must_meet:
            _announce(call, path, names)  # for the stages that cannot tell
        elif not (is_free and _all_others_come(call, path, model, names, is_part_of_file)):
            stack.close()
            yield Ranks()
            return
        ranks = stack.enter_context(all_ranks(call))
        yield ranks if _have_one_file(ranks, path, sharded) else Ranks()


def is_whole_here(model: object, optimizer: Optimizers) -> bool:
    """Of state that the ranks have set out to save together: whether they are only replicas."""
    return not _is_sharded(model, optimizer) and _digest(name for name, _ in _tensors_in(model)) not in _job().stages


def _have_one_file(ranks: Ranks, path: Path, sharded: bool) -> bool:
    paths, any_sharded = ranks.all_reduce(({absolute(path)}, sharded), lambda a, b: (a[0] | b[0], a[1] or b[1]))
    # Machines may have one folder under different paths.
    if any_sharded and len(names := sorted({os.fsdecode(os.path.basename(one)) for one in paths})) > 1:
        why = f"the ranks name different files, such as {names[0]!a} and {names[1]!a}, but sharded state is one file."
        raise Error("BadUsage", why)
    return any_sharded or len(paths) == 1
