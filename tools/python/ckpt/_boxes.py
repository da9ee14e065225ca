"""What this rank holds of a tensor, as boxes. That is all the rest knows of FSDP and tensor parallelism."""

import functools
import itertools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpt._errors import Error, printable

_Runs = list[range]  # of one axis: the indexes of the whole that the local tensor has, in its order


class Box(NamedTuple):
    """A block of a larger tensor: where it starts there, and a plain tensor with its values."""

    origin: tuple[int, ...]
    tensor: Tensor


@functools.cache
def _is_dtensor(kind: type) -> bool:
    return any(base.__name__ == "DTensor" for base in kind.__mro__)


def is_distributed(tensor: object) -> bool:
    kind: type = type(tensor)
    return _is_dtensor(kind)


def local_of(tensor: Any) -> Tensor:
    """The plain tensor that holds this rank's values."""
    local: Tensor = tensor._local_tensor if is_distributed(tensor) else tensor
    return local


def not_boxes(key: str, what: str, way_out: str) -> Error:
    why = f"{printable(key)} is {what}, which cannot be described as blocks of whole tensors. {way_out}"
    return Error("Unsupported", why, key)


def check_boxes(key: str, tensor: Any) -> None:
    if is_distributed(tensor):
        for placement in tensor.placements:
            if type(placement).__name__ not in ("Shard", "_StridedShard", "Replicate"):
                raise not_boxes(key, f"placed as {placement!r}", "Redistribute it to Shard or Replicate first.")
    elif type(tensor).__name__ == "ShardedTensor":
        raise not_boxes(key, "a ShardedTensor", "Use DTensor, or save it with dcp.save and ckpt.dcp.Writer.")
    elif hasattr(tensor, "ds_id") or hasattr(tensor, "_is_flat_param"):
        raise not_boxes(key, "a flattened shard of DeepSpeed or FSDP1", "Gather it first, or shard with fully_shard.")


def is_whole(tensor: Any) -> bool:
    """Whether every rank that has any of it has all."""
    return not is_distributed(tensor) or all(placement.is_replicate() for placement in tensor.placements)


def memory_of(tensor: Any) -> Hashable:
    """Equal for tensors that are the very same values. An empty shard has no address, but still has a storage."""
    local = local_of(tensor)
    return local.untyped_storage()._cdata, local.storage_offset(), local.stride(), tensor.shape, tensor.dtype


def _chunk(runs: _Runs, count: int, index: int) -> _Runs:
    """As torch.chunk, with empty chunks at the end."""
    size = -(-sum(map(len, runs)) // count)
    start, taken = index * size, []
    for run in runs:
        taken.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in taken if run]


def _runs_of_axis(length: int, cuts: tuple[tuple[int, int, int], ...]) -> _Runs:
    """Each cut is a dimension of the mesh: its size, this rank's index in it, and its split factor."""
    if not cuts:
        return [range(length)]
    counts = [count for count, _, _ in cuts]
    # FSDP over tensor parallelism cuts the shard that the later dimensions have left, and says so by its split factor.
    if cuts[0][2] > 1 and cuts[0][2] == math.prod(counts[1:]):
        return _chunk(_runs_of_axis(length, cuts[1:]), *cuts[0][:2])
    runs = [range(length)]
    for count, index, splits in cuts:
        runs = [run for split in range(splits) for run in _chunk(_chunk(runs, splits, split), count, index)]
    return runs


@functools.lru_cache(4096)
def _joined_runs(length: int, cuts: tuple[tuple[int, int, int], ...]) -> _Runs:
    joined: _Runs = []
    for run in filter(None, _runs_of_axis(length, cuts)):
        touches = joined and joined[-1].stop == run.start
        joined.append(range(joined.pop().start, run.stop) if touches else run)
    return joined


def _held_runs(tensor: Any, coordinate: list[int]) -> list[_Runs]:
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in tensor.shape]
    for placement, count, index in zip(tensor.placements, tensor.device_mesh.shape, coordinate, strict=True):
        if not placement.is_replicate():
            cuts[placement.dim].append((count, index, getattr(placement, "split_factor", 1)))
    return [_joined_runs(length, tuple(some)) for length, some in zip(tensor.shape, cuts, strict=True)]


def boxes_of(tensor: Any, key: str = "a tensor") -> list[Box]:
    """Of a tensor that has passed check_boxes(). None is empty, and their tensors are views that need no gradient."""
    if isinstance(tensor, Box):
        return [tensor] if tensor.tensor.numel() else []
    local = local_of(tensor).detach()
    if not is_distributed(tensor):
        return [Box((0,) * local.dim(), local)] if local.numel() else []
    if (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return []
    axes = _held_runs(tensor, coordinate)
    sizes = [sum(map(len, runs)) for runs in axes]
    if sizes != list(local.shape) and (0 not in sizes or local.numel()):
        what = f"a DTensor whose shard is {list(local.shape)} where its placements give {sizes}"
        raise not_boxes(key, what, "Shard it as torch.chunk does.")
    if all(len(runs) == 1 for runs in axes):
        return [Box(tuple(runs[0].start for runs in axes), local)]
    places = [zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False) for runs in axes]
    return [
        Box(tuple(run.start for run, _ in block), local[tuple(slice(at, at + len(run)) for run, at in block)])
        for block in itertools.product(*places)
    ]


def overlap(box: Box, origin: list[int], size: list[int]) -> Box | None:
    """What the box has of a block, with its origin in that block."""
    starts = list(map(max, box.origin, origin))
    ends = [min(a + m, b + n) for a, m, b, n in zip(box.origin, box.tensor.shape, origin, size, strict=True)]
    if any(start >= end for start, end in zip(starts, ends, strict=True)):
        return None
    view = box.tensor[
        tuple(slice(start - at, end - at) for start, end, at in zip(starts, ends, box.origin, strict=True))
    ]
    return Box(tuple(start - at for start, at in zip(starts, origin, strict=True)), view)


def boxes_of_part(tensor: Tensor, name: str, shape: list[int], offset: int, strides: list[int]) -> list[Box]:
    """What this rank has of as_strided(shape, strides, offset) of a contiguous DTensor, as boxes of that part."""
    steps = list(tensor.stride())
    origin = [offset // step % length for step, length in zip(steps, tensor.shape, strict=True)]
    spans = {stride: length for length, stride in zip(shape, strides, strict=True) if length > 1}
    size = [spans.get(step, 1) if length > 1 else 1 for step, length in zip(steps, tensor.shape, strict=True)]
    if math.prod(size) != math.prod(shape) or any(map(lambda a, b, c: a + b > c, origin, size, tensor.shape)):
        raise not_boxes(name, "an interleaved part of a sharded weight", "Load the model before it is sharded.")
    axes = {steps[axis]: axis for axis, length in enumerate(size) if length > 1}
    mine = [axes.get(stride) if length > 1 else None for length, stride in zip(shape, strides, strict=True)]
    return [
        Box(
            tuple(0 if axis is None else box.origin[axis] for axis in mine),
            box.tensor.as_strided(
                [1 if axis is None else box.tensor.shape[axis] for axis in mine],
                [1 if axis is None else box.tensor.stride(axis) for axis in mine],
            ),
        )
        for box in filter(None, (overlap(one, origin, size) for one in boxes_of(tensor)))
    ]


def sharded_like(whole: Tensor, like: Tensor) -> Tensor:
    """This rank's shard of a tensor that it has whole."""
    shard = torch.empty_like(like.detach(), dtype=whole.dtype)
    for origin, view in boxes_of(shard):
        view.copy_(whole.detach()[tuple(slice(at, at + length) for at, length in zip(origin, view.shape, strict=True))])
    return shard
