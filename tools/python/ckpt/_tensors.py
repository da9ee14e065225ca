"""Tensors as the fields of a checkpoint."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ckpt import _native
from ckpt._boxes import Box, boxes_of, check_boxes, is_distributed, local_of, memory_of
from ckpt._copying import Wanted, provider_of, read_boxes, wait_for_devices
from ckpt._errors import unstorable
from ckpt._manifest import DATA, Manifest, Storage

Target = tuple[int, int, Tensor | Box]  # a storage's number, a kind of field, and where that, or a box of it, goes
# Where a storage comes among the others: a section and, in that of the optimizers, a count of their members.
Place = tuple[int, ...]
WEIGHTS, OPTIMIZERS, EXTRA, REST = range(4)
# Of ranks that have the same box: they share its writing; they must also be alike; or the lowest one's is saved.
TRUSTED, COMPARED, FIRST = range(3)

_TORCH_NAMES = {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_TORCH_NAMES |= {f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_TORCH_NAMES |= {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)}
_TORCH_NAMES |= {f"c{bits}": f"complex{bits}" for bits in (32, 64, 128)}
_TORCH_NAMES |= {f"f8{form}": f"float8_{form}" for form in ("e5m2", "e4m3fnuz", "e5m2fnuz")}
_TORCH_NAMES |= {"bool": "bool", "bf16": "bfloat16", "f8e4m3": "float8_e4m3fn", "f8e8m0": "float8_e8m0fnu"}
_TORCH_NAMES |= {"f4e2m1x2": "float4_e2m1fn_x2"}
TORCH_DTYPES: dict[str, torch.dtype] = {
    ours: getattr(torch, theirs) for ours, theirs in _TORCH_NAMES.items() if hasattr(torch, theirs)
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def is_lazy(tensor: object) -> bool:
    return isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer)


def oddity(tensor: Tensor) -> str:
    """Why its memory cannot be taken for its values, or nothing."""
    tensor = local_of(tensor)
    kind = type(tensor)
    if kind is not Tensor and kind is not nn.Parameter:
        if is_lazy(tensor):
            return "it is lazy, and has no shape yet. Run a batch through the model first."
        protocols = ("__torch_function__", "__torch_dispatch__")
        if any(getattr(kind, name) is not getattr(nn.Parameter, name) for name in protocols):
            return f"it is a {kind.__name__}, and only plain tensors and parameters can be."
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return "it is sparse, nested or on the meta device. Make it a dense tensor with data."
    return "" if tensor.dtype in DTYPE_NAMES else f"a checkpoint has no dtype for {tensor.dtype}."


def check_tensor(key: str, tensor: Tensor) -> None:
    check_boxes(key, tensor)
    if why := oddity(tensor):
        raise unstorable(key, why)


def identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the very same values in memory, as tied weights are."""
    if oddity(tensor) or tensor.numel() == 0:
        return id(tensor)
    if is_distributed(tensor):
        return memory_of(tensor)
    lazy = (tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), lazy


def storage_of(name: str, tensor: Tensor, role: str) -> Storage:
    check_tensor(name, tensor)
    storage = Storage(name, role, DTYPE_NAMES[tensor.dtype], list(tensor.shape))
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    if not tensor.is_contiguous() and order != sorted(order):
        storage.stride_order = order
    return storage


def allocate(
    storage: Storage, dtype: str | None = None, device: torch.device | str = "cpu", like: object = None
) -> Tensor:
    """If `like` is a DTensor of the storage's shape, the result is sharded as that is."""
    if isinstance(like, Tensor) and is_distributed(like) and list(like.shape) == storage.shape and not like.is_meta:
        return torch.empty_like(like.detach(), dtype=TORCH_DTYPES[dtype or storage.dtype])
    order = storage.stride_order or list(range(len(storage.shape)))
    return torch.empty_permuted(storage.shape, order, dtype=TORCH_DTYPES[dtype or storage.dtype], device=device)


class Held(NamedTuple):
    """A box of a field that this rank has."""

    storage: int
    kind: int
    box: Box
    replicas: int = COMPARED


@dataclass
class Holding:
    """A checkpoint's manifest, and all that this rank has of its fields."""

    manifest: Manifest
    held: list[Held]

    def memory(self) -> _native.Memory:
        tensors = [one.box.tensor for one in self.held]
        wait_for_devices(tensors)
        described = []
        for storage, kind, (origin, tensor), replicas in self.held:
            provider = provider_of(tensor, tensor.dtype if kind == DATA else torch.float32)
            described.append((storage, kind, origin, tuple(tensor.shape), replicas, provider))
        return _native.Memory(self.manifest, described, tensors)


@dataclass
class Draft:
    """A checkpoint that is being put together from tensors, none of which it copies."""

    manifest: Manifest = field(default_factory=Manifest)
    tensors: list[list[Tensor]] = field(default_factory=list)  # by storage, then by kind
    places: list[Place] = field(default_factory=list)  # by storage
    place: Place = (REST,)  # of those that are added next
    undigested: dict[str, Tensor] = field(default_factory=dict)  # omitted weights whose digests take all ranks
    trains: bool = False  # whether any parameter needs a gradient, or has an optimizer's state
    _names: set[str] = field(default_factory=set)

    def claim(self, wanted: str) -> str:
        """That name or, if it is taken, one like it."""
        name, number = wanted or "value", len(self._names)
        while name in self._names:
            name, number = f"{wanted}#{number}", number + 1
        self._names.add(name)
        return name

    def add(self, storage: Storage, tensor: Tensor) -> None:
        self.manifest.storages.append(storage)
        self.tensors.append([tensor if is_distributed(tensor) else tensor.detach()])
        self.places.append(self.place)

    def holding(self) -> Holding:
        """As a process on its own has it."""
        held = [
            Held(storage, kind, box)
            for storage, tensors in enumerate(self.tensors)
            for kind, tensor in enumerate(tensors)
            for box in boxes_of(tensor, self.manifest.storages[storage].name)
        ]
        return Holding(self.manifest, held)


def draft_of(tensors: dict[str, Tensor]) -> Draft:
    draft = Draft(place=(WEIGHTS,))
    for name, tensor in tensors.items():
        draft.add(storage_of(name, tensor, "frozen"), tensor)
    return draft


def digests_of(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Of tensors that this rank has whole."""
    checkpoint = _native.from_memory(draft_of(tensors).holding().memory())
    return {name: checkpoint.digest(number) for number, name in enumerate(tensors)}


def digest_of(name: str, tensor: Tensor) -> str:
    return digests_of({name: tensor})[name]


def fill(checkpoint: _native.Checkpoint, targets: list[Target], storages: Sequence[Storage] = ()) -> None:
    """Reads each (storage, kind) into its tensor, which has the field's shape, or what a box or a DTensor has of it.

    Unless it takes a moment it has the field's dtype too, or else `storages` is given, and the values are cast.
    """
    wanted: list[Wanted] = []
    for storage, kind, target in targets:
        stored = torch.float32 if kind != DATA else TORCH_DTYPES[storages[storage].dtype] if storages else None
        for box in boxes_of(target):
            # PyTorch takes a vector of one for a scalar.
            flat = box.tensor.dim() == 0 and Box((0,), box.tensor.view(1))
            wanted.append((storage, kind, flat or box, stored or box.tensor.dtype))
    if wanted:
        read_boxes(checkpoint, wanted)
    for _, _, box, _ in wanted:
        torch.autograd.graph.increment_version(box.tensor)
