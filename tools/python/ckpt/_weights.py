"""Whether a stored tensor is one that a live weight can take."""

import collections
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ckpt._boxes import boxes_of, is_distributed
from ckpt._copying import stretches
from ckpt._manifest import DATA, Omitted, Storage
from ckpt._model import ModelView, Weight
from ckpt._stored import Entry, Joined, Other, Stored
from ckpt._tensors import DTYPE_NAMES, TORCH_DTYPES, digest_of, is_lazy, oddity


def shape_fits(shape: list[int], tensor: Tensor) -> bool:
    """PyTorch also takes a vector of one for a scalar."""
    return shape == list(tensor.shape) or (shape == [1] and tensor.dim() == 0)


def _digest(source: Stored, stored: Storage | Omitted) -> str:
    return stored.digest if isinstance(stored, Omitted) else source.checkpoint.digest(source.index[stored.name])


def can_cast(stored: Entry, tensor: Tensor) -> bool:
    """Whether the two differ in their dtypes, and both are plain floats."""
    dtype = TORCH_DTYPES.get(stored.dtype) if isinstance(stored, Storage) and stored.dtype != "f4e2m1x2" else None
    return dtype is not None and dtype != tensor.dtype and dtype.is_floating_point and tensor.is_floating_point()


def _overflows(source: Stored, stored: Storage, tensor: Tensor) -> bool:
    """Whether a cast would make a finite weight infinite. In a buffer, which may be a mask, -infinity does no harm."""
    dtype, limits = TORCH_DTYPES[stored.dtype], torch.finfo(tensor.dtype)
    if torch.finfo(dtype).max / 2 < limits.max:
        return False
    for storage in [part for part, _, _ in stored.parts] if isinstance(stored, Joined) else [stored]:
        blocks: list[tuple[tuple[int, ...], tuple[int, ...]]] = [((0,), (math.prod(storage.shape),))]
        if is_distributed(tensor) and storage is stored:
            blocks = [(box.origin, tuple(box.tensor.shape)) for box in boxes_of(tensor)]
        field = (source.index[storage.name], DATA)
        for _, flat in (one for block in blocks for one in stretches(source.checkpoint, field, *block, dtype)):
            sizes = (flat.double().abs() if isinstance(tensor, nn.Parameter) else flat.double()).nan_to_num(0, 0, 0)
            if sizes.max().item() > limits.max * (1 + limits.eps / 4):
                return True
    return False


def difference(
    source: Stored, weight: Weight, entries: Sequence[Entry], *, any_shape: bool = False, cast: bool = False
) -> str:
    """How what is stored under the weight's names does not fit it, or nothing."""
    found = [entry for entry in entries if not isinstance(entry, Other)]
    if not found:
        return ""
    stored, tensor = found[0], weight.tensor
    if is_distributed(tensor):
        boxes_of(tensor, weight.names[0])  # refuses a shard that is not where its placements say
    dtype = DTYPE_NAMES.get(tensor.dtype, tensor.dtype)
    cast = cast and can_cast(stored, tensor)
    if (stored.dtype != dtype and not cast) or not (any_shape or shape_fits(stored.shape, tensor)):
        shape = "" if is_lazy(tensor) else f" {list(tensor.shape)}"
        return f"is stored as {stored.dtype} {stored.shape}, not {dtype}{shape}"
    if len({one.name for one in found}) > 1 and len({(*one.shape, _digest(source, one)) for one in found}) > 1:
        return f"is tied to {', '.join(weight.names[1:])} here, but they are stored with different values"
    if isinstance(stored, Omitted):
        known = next(filter(None, map(source.peers.digests.get, (stored.name, *stored.aliases))), "")
        same = not oddity(tensor) and shape_fits(stored.shape, tensor)
        same = same and ((is_distributed(tensor) and known) or digest_of(stored.name, tensor)) == stored.digest
        return "" if same else "was left out of the checkpoint, and is not the base weight that it was saved with"
    if cast and _overflows(source, stored, tensor):
        return f"holds a value that is too large for {dtype}"
    if any_shape or oddity(tensor) or 0 not in tensor.stride() or not tensor.numel():
        return ""
    expanded = any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    return "is an expanded view, which cannot be written to" if expanded else ""


def suspects(view: ModelView, entries: Sequence[Sequence[Entry]]) -> dict[str, str]:
    """The square matrices that fit only because they are square, given what is stored for each of the view's weights.

    Programs differ in whether a layer keeps its matrix as [out, in] or [in, out]. The oblong ones of its class tell.
    """
    turned: collections.Counter[type] = collections.Counter()
    squares = []
    for weight, found in zip(view.weights, entries, strict=True):
        if not found or isinstance(found[0], Other) or len(found[0].shape) != 2 or is_lazy(weight.tensor):
            continue
        kind = type(view.modules.get(view.keys[weight.names[0]].rpartition(".")[0]))
        straight, reverse = (shape == list(weight.tensor.shape) for shape in (found[0].shape, found[0].shape[::-1]))
        if straight and reverse:
            squares.append((weight.names[0], kind))
        turned[kind] += reverse - straight
    why = "is square, and the other matrices of its kind of layer are stored transposed"
    way_out = "(`ckpt convert --to hf` turns those of `ckpt train`)"
    return {name: f"{why} {way_out}" for name, kind in squares if turned[kind] > 0}
