"""For torch.distributed.checkpoint: a `storage_writer` and a `storage_reader`."""

import atexit
import contextlib
import dataclasses
import hashlib
import io
import os
import uuid
import warnings
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint import planner as plans
from torch.distributed.checkpoint import storage
from torch.futures import Future

from ckpt._boxes import Box, memory_of
from ckpt._errors import CheckpointWarning, Error, printable
from ckpt._file import Path, open_checkpoint
from ckpt._manifest import DATA
from ckpt._native import is_url
from ckpt._ranks import Ranks
from ckpt._saving import draft_tree
from ckpt._sharing import shard_of
from ckpt._stored import Stored
from ckpt._tensors import TORCH_DTYPES, Draft, Target, fill, identity
from ckpt._transport import place_in_job
from ckpt._tree import State, dict_parts, entries_of, reference_in

__all__ = ["Reader", "Writer"]

_IN_A_FOLDER = "state.ckpt"
_PICKLED = "pickled by torch.save"
_BATCH_BYTES = 64 << 20
_Keys = tuple[str | int, ...]

# Saves may overlap, so a writer takes the groups out of here while it may need them.
_idle: dict[str, Ranks] = {}
_last_topics: dict[int, str] = {}  # a coordinator's, by the number of ranks


@atexit.register
def _close_groups() -> None:
    for ranks in _idle.values():
        ranks.close()


@dataclasses.dataclass
class _Briefing:
    """What travels with a rank's plan, to the coordinator and back."""

    member: int  # the rank in the job
    items: list[plans.WriteItem]  # before the planner has taken the replicas out
    idle: set[str]  # the groups that this rank can use
    topic: str = ""
    rank: int = 0
    size: int = 1


def _file_at(path: Path | None) -> str:
    if path is None:
        raise Error("BadUsage", "give a path, either to the writer or reader or as checkpoint_id=.")
    return os.path.join(path, _IN_A_FOLDER) if os.path.isdir(path) else os.fspath(path)


def _done(result: Any) -> "Future[Any]":
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _is_branch(tree: Any) -> bool:
    """Whether DCP looks into such a value, and gives its parts keys of their own."""
    if isinstance(tree, list):
        return any(reference_in(item) or _is_branch(item) for item in tree)
    return dict_parts(tree) is not None and not reference_in(tree)


def _leaves(tree: Any, keys: _Keys = ()) -> Iterator[tuple[_Keys, Any]]:
    if not _is_branch(tree):
        yield keys, tree
    elif isinstance(tree, list):
        for place, item in enumerate(tree):
            yield from _leaves(item, (*keys, place))
    else:
        for key, item in entries_of(tree).items():
            yield from _leaves(item, (*keys, str(key)))


def _nested(leaves: dict[_Keys, Any]) -> Any:
    if () in leaves:
        return leaves[()]
    branches: dict[str | int, dict[_Keys, Any]] = {}
    for (first, *rest), value in leaves.items():
        branches.setdefault(first, {})[tuple(rest)] = value
    if branches and all(isinstance(key, int) for key in branches):
        return [_nested(branches.get(place, {})) for place in range(int(max(branches)) + 1)]
    return {key: _nested(branch) for key, branch in branches.items()}


def _value_of(pickled: bytes) -> Any:
    """The value that the planner has just pickled or, if a checkpoint has no form for that, the pickle itself."""
    try:
        value = torch.load(io.BytesIO(pickled), weights_only=False)
        if not _is_branch(draft_tree(State(value)).manifest.metadata["tree"]):
            return State(value)
    except Exception:  # a planner may have made the bytes in any way
        pass
    return _PICKLED, torch.frombuffer(bytearray(pickled), dtype=torch.uint8) if pickled else b""


def _draft(
    items: list[plans.WriteItem], paths: Mapping[str, _Keys], planner: plans.SavePlanner
) -> tuple[Draft, dict[int, list[Box]]]:
    """A tensor of which this rank has only chunks stands in the draft as one element, expanded to its shape."""
    values: dict[str, Any] = {}
    chunks: dict[str, list[Box]] = {}
    for item in items:
        data, name = planner.resolve_data(item), item.index.fqn
        if isinstance(data, io.BytesIO) or item.tensor_data is None:
            values[name] = _value_of(data.getvalue())  # type: ignore[union-attr]
        elif item.type == plans.WriteItemType.TENSOR:
            values[name] = data
        else:
            values[name] = torch.empty((), dtype=data.dtype, device="cpu").expand(item.tensor_data.size)
            chunks.setdefault(name, []).append(Box(tuple(item.tensor_data.chunk.offsets), data.detach()))
    stand_ins: dict[Hashable, Tensor] = {}  # tied weights share one
    for name, boxes in chunks.items():
        memory = (values[name].shape, *((box.origin, memory_of(box.tensor)) for box in boxes))
        values[name] = stand_ins.setdefault(memory, values[name])
    draft = draft_tree(_nested({tuple(paths.get(name, (name,))): value for name, value in values.items()}))
    held = {identity(values[name]): [box for box in boxes if box.tensor.numel()] for name, boxes in chunks.items()}
    known = enumerate(identity(tensors[DATA]) for tensors in draft.tensors)
    return draft, {number: held[one] for number, one in known if one in held}


class Writer(storage.StorageWriter):
    """Writes one verified file at `path` or, if that is a folder already, state.ckpt in it."""

    def __init__(self, path: Path | None = None, *, allow_unhealthy: bool = False, check_replicas: bool = True) -> None:
        self.path, self._allow_unhealthy, self._check_replicas = path, allow_unhealthy, check_replicas
        self._taken: dict[str, Ranks] = {}

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return "://" not in os.fspath(checkpoint_id).removeprefix("s3://")

    def reset(self, checkpoint_id: Path | None = None) -> None:
        self.path = checkpoint_id or self.path

    def set_up_storage_writer(self, is_coordinator: bool, *_: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True) and place_in_job()[1] > 1:
            raise Error("BadUsage", "the ranks write one file together, so use_collectives=False cannot work.")
        if is_coordinator and not is_url(_file_at(self.path)):
            os.makedirs(os.path.dirname(os.path.abspath(_file_at(self.path))), exist_ok=True)

    def prepare_local_plan(self, plan: plans.SavePlan) -> plans.SavePlan:
        with contextlib.suppress(KeyError):
            while True:
                self._taken.update([_idle.popitem()])
        return dataclasses.replace(plan, storage_data=_Briefing(place_in_job()[0], list(plan.items), set(self._taken)))

    def prepare_global_plan(self, all_plans: list[plans.SavePlan]) -> list[plans.SavePlan]:
        """A plan that the planner has cached comes back without its briefing, and its rank uses the one before."""
        briefings = {rank: plan.storage_data for rank, plan in enumerate(all_plans) if plan.usable}
        if not briefings or not all(isinstance(one, _Briefing) for one in briefings.values()):
            return all_plans
        if len(briefings) == len(all_plans):
            members = hashlib.sha256(ascii([one.member for one in briefings.values()]).encode()).hexdigest()
            common = [one for one in set.intersection(*(one.idle for one in briefings.values())) if members in one]
            topic = _last_topics[len(all_plans)] = min(common, default=f"dcp/{members}/{uuid.uuid4().hex}")
        else:
            topic = _last_topics.get(len(all_plans), "")
        for rank, one in briefings.items():
            one.topic, one.rank, one.size = topic, rank, len(all_plans)
        return all_plans

    def write_data(self, plan: plans.SavePlan, planner: plans.SavePlanner) -> "Future[list[storage.WriteResult]]":
        briefing, taken, self._taken = plan.storage_data, self._taken, {}
        topic = briefing.topic if isinstance(briefing, _Briefing) else ""
        ranks = taken.pop(topic, None)
        _idle.update(taken)
        if not topic:
            raise Error("BadUsage", "the planner's cache has a plan that is not this writer's. Turn its caching off.")
        ranks = ranks or Ranks(briefing.rank, briefing.size, topic, "dcp.save")
        paths, path = plan.planner_data if isinstance(plan.planner_data, Mapping) else {}, _file_at(self.path)
        try:
            with ranks.in_step(closes=True):
                draft, boxes = ranks.agree(lambda: _draft(briefing.items, paths, planner))
                shard = shard_of(ranks, draft, path, check_replicas=self._check_replicas, boxes=boxes)
                unhealthy = ranks.native.save(shard, path, self._allow_unhealthy)
        finally:
            _idle.update({topic: ranks} if ranks.connected else {})
        if unhealthy:
            warnings.warn(f"{printable(path)}: {unhealthy}", CheckpointWarning, stacklevel=2)
        return _done([storage.WriteResult(item.index, item.tensor_storage_size() or 0, None) for item in plan.items])

    def finish(self, metadata: md.Metadata, results: list[list[storage.WriteResult]]) -> None:
        """The file is durable by now."""


class Reader(storage.StorageReader):
    """Reads a checkpoint of any format. Each rank verifies what it needs before any rank changes a tensor."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return Writer.validate_checkpoint_id(checkpoint_id)

    def reset(self, checkpoint_id: Path | None = None) -> None:
        self.path = checkpoint_id or self.path

    def read_metadata(self, *_: Any) -> md.Metadata:
        path = _file_at(self.path)
        checkpoint = open_checkpoint(path if os.path.exists(path) else self.path or "")
        is_tree = checkpoint.origin == "tree"
        self._source = Stored(checkpoint.with_state_dicts() if is_tree else checkpoint.dequantized().as_torch_tree())
        self._checkpoint = checkpoint
        leaves = list(_leaves(self._source.metadata["tree" if is_tree else "torch"]))
        paths = {".".join(map(str, keys)): keys for keys, _ in leaves}
        self._trees = {".".join(map(str, keys)): tree for keys, tree in leaves}
        return md.Metadata({name: self._describe(tree) for name, tree in self._trees.items()}, planner_data=paths)

    def _describe(self, tree: Any) -> md.STORAGE_TYPES:
        if (name := reference_in(tree)) is None:
            return md.BytesStorageMetadata()
        stored = self._source.tensors[name]
        size = torch.Size(stored.shape)
        whole = md.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
        return md.TensorStorageMetadata(md.TensorProperties(TORCH_DTYPES[stored.dtype]), size, [whole])

    def set_up_storage_reader(self, metadata: md.Metadata, is_coordinator: bool, *_: Any, **__: Any) -> None:
        if is_coordinator:
            self._checkpoint.verify_rest()

    def _storage_of(self, item: plans.ReadItem) -> int:
        return self._source.index[reference_in(self._trees[item.storage_index.fqn]) or ""]

    def _pickle_of(self, item: plans.ReadItem) -> bytes:
        value = self._source.unpacker.unpack(self._trees[item.storage_index.fqn], item.storage_index.fqn)
        if type(value) is tuple and len(value) == 2 and isinstance(value[0], str) and value[0] == _PICKLED:
            return bytes(value[1].numpy()) if len(value[1]) else b""
        torch.save(value, pickled := io.BytesIO())
        return pickled.getvalue()

    def prepare_local_plan(self, plan: plans.LoadPlan) -> plans.LoadPlan:
        """DCP raises any rank's failure here on all ranks, before it reads."""
        values = [item for item in plan.items if item.type == plans.LoadItemType.BYTE_IO]
        self._pickles = {item.storage_index.fqn: self._pickle_of(item) for item in values}
        tensors = [item for item in plan.items if item.type != plans.LoadItemType.BYTE_IO]
        boxes = [(self._storage_of(item), DATA, item.storage_offsets, item.lengths) for item in tensors]
        self._source.checkpoint.verify(boxes)
        return dataclasses.replace(plan, storage_data=self._checkpoint.identity)

    def prepare_global_plan(self, all_plans: list[plans.LoadPlan]) -> list[plans.LoadPlan]:
        if odd := [rank for rank, plan in enumerate(all_plans) if plan.storage_data != all_plans[0].storage_data]:
            why = f"rank {odd[0]} sees another file there than rank 0."
            raise Error("UnfitFileSystem", why, path=self._checkpoint.path, rank=odd[0])
        return all_plans

    def read_data(self, plan: plans.LoadPlan, planner: plans.LoadPlanner) -> "Future[None]":
        batch: list[tuple[plans.ReadItem, Tensor]] = []  # a planner may make a new tensor for each
        size = 0
        for item in plan.items:
            if item.type == plans.LoadItemType.BYTE_IO:
                planner.load_bytes(item, io.BytesIO(self._pickles[item.storage_index.fqn]))
                continue
            batch.append((item, planner.resolve_tensor(item).detach()))
            if (size := size + batch[-1][1].nbytes) >= _BATCH_BYTES:
                self._read_batch(batch, planner)
                batch, size = [], 0
        self._read_batch(batch, planner)
        return _done(None)

    def _read_batch(self, batch: list[tuple[plans.ReadItem, Tensor]], planner: plans.LoadPlanner) -> None:
        targets: list[Target] = [
            (self._storage_of(item), DATA, Box(tuple(item.storage_offsets), one)) for item, one in batch
        ]
        fill(self._source.checkpoint, targets, self._source.manifest.storages)
        for item, tensor in batch:
            planner.commit_tensor(item, tensor)
