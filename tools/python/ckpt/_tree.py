"""Python values as a manifest's trees. Only the types named here are stored, and nothing is pickled."""

import argparse
import collections
import pathlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckpt._errors import unstorable
from ckpt._file import NUMPY_DTYPES
from ckpt._instances import class_name, data_of, holds_data
from ckpt._manifest import Optimizer, Ref, Slot, Storage, Tagged
from ckpt._pickled import FACTORIES, modern_name
from ckpt._tensors import Draft, check_tensor, identity, storage_of

MAX_DEPTH = 56  # the manifest's 64 levels, less those above the deepest tree in it
_MAX_INTEGER = 10**4096


def _ordered_dict(items: list[Any]) -> collections.OrderedDict[Any, Any]:
    result = collections.OrderedDict(items[0])
    vars(result).update(items[1])  # a state dict's module versions
    return result


def _default_dict(items: list[Any]) -> collections.defaultdict[Any, Any]:
    return collections.defaultdict(FACTORIES[items[0]], items[1])


def _torch_dtype(items: list[Any]) -> torch.dtype:
    return {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}[items[0]]


_FACTORY_NAMES = {factory: name for name, factory in FACTORIES.items()}

# For each further type: its tag, its items, and how they make it again. A lone dict among the items is the type's own.
_Kind = tuple[str, Callable[[Any], Iterable[Any]], Callable[[list[Any]], Any]]
_KINDS: dict[type, _Kind] = {
    collections.OrderedDict: ("python.OrderedDict", lambda v: (dict(v), vars(v)), _ordered_dict),
    collections.Counter: ("python.Counter", lambda v: [dict(v)], lambda items: collections.Counter(items[0])),
    collections.defaultdict: (
        "python.defaultdict",
        lambda v: (_FACTORY_NAMES[v.default_factory], dict(v)),
        _default_dict,
    ),
    collections.deque: ("python.deque", lambda v: (v.maxlen, *v), lambda items: collections.deque(items[1:], items[0])),
    argparse.Namespace: ("python.Namespace", lambda v: [vars(v)], lambda items: argparse.Namespace(**items[0])),
    set: ("python.set", lambda v: sorted(v, key=repr), set),
    frozenset: ("python.frozenset", lambda v: sorted(v, key=repr), frozenset),
    range: ("python.range", lambda v: (v.start, v.stop, v.step), lambda items: range(*items)),
    complex: ("python.complex", lambda v: (v.real, v.imag), lambda items: complex(*items)),
    bytearray: ("python.bytearray", lambda v: [bytes(v)], lambda items: bytearray(memoryview(items[0]))),
    pathlib.PosixPath: ("python.Path", lambda v: [str(v)], lambda items: pathlib.Path(items[0])),
    torch.Size: ("torch.Size", list, torch.Size),
    torch.dtype: ("torch.dtype", lambda v: [str(v)], _torch_dtype),
    torch.device: ("torch.device", lambda v: [str(v)], lambda items: torch.device(items[0])),
    torch.torch_version.TorchVersion: ("torch.version", lambda v: [str(v)], lambda items: items[0]),
}
BUILDERS: dict[str, Callable[[list[Any]], Any]] = {tag: build for tag, _, build in _KINDS.values()} | {
    "torch.Parameter": lambda items: nn.Parameter(items[0], items[0].requires_grad),
    "detached": lambda items: items[0].detach(),
    "numpy.ndarray": lambda items: items[0].cpu().numpy(),
    "numpy.scalar": lambda items: np.frombuffer(items[1], NUMPY_DTYPES[items[0]])[0],
}
BUILDERS |= {"parameter": BUILDERS["torch.Parameter"]}  # as a pickle has it
_NUMPY_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}


def child_key(key: str, part: object) -> str:
    return f"{key}.{part}" if key else str(part)


def _hashable(tree: Any) -> Any:
    if isinstance(tree, Tagged):
        return tree.tag, *map(_hashable, tree.items)
    if isinstance(tree, Ref):
        return id(tree)
    return tuple(map(_hashable, tree)) if isinstance(tree, tuple) else tree


@dataclass
class Weights:
    """Marks a value whose float tensors may be weights, so that their health matters."""

    value: Any
    buffers: frozenset[Hashable] = frozenset()  # the identities of those that are known to be buffers


@dataclass
class State:
    """Marks a value that a live object will be given, so that its dataclasses and the like must keep their classes."""

    value: Any


class Packer:
    """Turns values into trees. Their tensors join the draft, named after the keys that lead to them."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._weights: Weights | None = None
        self.keeps_classes = False
        self._seen: dict[Hashable, Storage] = {}

    def pack(self, value: Any, key: str, depth: int = 0) -> Any:
        kind = type(value)
        if depth > MAX_DEPTH:
            raise unstorable(key[:200], f"it is nested more than {MAX_DEPTH} deep, or contains itself.")
        if value is None or kind in (bool, float, bytes):
            return value
        if kind is Weights:
            outside, self._weights = self._weights, value
            packed = self.pack(value.value, key, depth)
            self._weights = outside
            return packed
        if kind is State:
            before, self.keeps_classes = self.keeps_classes, True
            packed = self.pack(value.value, key, depth)
            self.keeps_classes = before
            return packed
        if kind is int or kind is str:
            return self._checked(value, key)
        if isinstance(value, Tensor):
            reference = self._tensor(value, key)
            return Tagged("torch.Parameter", [reference]) if isinstance(value, nn.Parameter) else reference
        if kind is list or kind is tuple:
            return kind(self.pack(item, child_key(key, i), depth + 1) for i, item in enumerate(value))
        if kind is dict:
            return self._dict(value, key, depth)
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype in _NUMPY_NAMES:
            if kind is not np.ndarray:
                return Tagged("numpy.scalar", [_NUMPY_NAMES[value.dtype], value.tobytes()])
            return Tagged(
                "numpy.ndarray", [self._tensor(torch.from_numpy(np.require(value, None, ["C", "A", "W"])), key)]
            )
        if holds_data(kind):
            data = data_of(value, key, whole=self.keeps_classes)
            if not self.keeps_classes or kind.__name__ == "ListConfig":
                return self.pack(data, key, depth)
            return Tagged("python.instance", [*class_name(kind), self.pack(data, key, depth + 1)])
        if kind not in _KINDS or (kind is collections.defaultdict and value.default_factory not in _FACTORY_NAMES):
            hint = "its state_dict()" if hasattr(value, "state_dict") else "numbers, strings, lists, dicts or tensors"
            raise unstorable(
                key, f"it is a {kind.__module__}.{kind.__qualname__}, and nothing is pickled. Store {hint}."
            )
        tag, items_of, _ = _KINDS[kind]
        items = enumerate(items_of(value))
        packed = [self.pack(item, key if type(item) is dict else child_key(key, i), depth + 1) for i, item in items]
        if kind in (set, frozenset):
            self._check_keys(packed, key)
        return Tagged(tag, packed)

    def _check_keys(self, keys: list[Any], key: str) -> None:
        """As plain data, a dataclass is a dict, and an enum's member may equal another key."""
        if self.keeps_classes:
            return
        try:
            if len(set(map(_hashable, keys))) == len(keys):
                return
        except TypeError as error:
            raise unstorable(key, "one of its keys would be a dict or a list as plain data. Use a tuple.") from error
        raise unstorable(key, "two of its keys would be equal as plain data.")

    @staticmethod
    def _checked(value: int | str, key: str) -> int | str:
        if isinstance(value, int) and abs(value) >= _MAX_INTEGER:
            raise unstorable(key, "it has more than 4096 digits.")
        if isinstance(value, str) and value.encode(errors="ignore").decode() != value:
            raise unstorable(key, "it has surrogates, which are not Unicode text. Store it as bytes.")
        return value

    def _dict(self, value: Mapping[Any, Any], key: str, depth: int) -> Any:
        first_storage = len(self._draft.tensors)
        pairs = [
            (self.pack(name, key, depth + 1), self.pack(item, child_key(key, name), depth + 1))
            for name, item in value.items()
        ]
        if self._weights and {"state", "param_groups"} <= value.keys():
            self._as_slots(key, first_storage)
        if all(type(name) in (str, int) for name in value):
            return dict(pairs)
        self._check_keys([name for name, _ in pairs], key)
        return Tagged("python.dict", [part for pair in pairs for part in pair])

    def _as_slots(self, key: str, first_storage: int) -> None:
        """An optimizer's state dict has no names. Its tensors are no weights, and each is a slot of itself."""
        manifest = self._draft.manifest
        for storage in manifest.storages[first_storage:]:
            storage.role, storage.maybe_buffer = "state", False
            storage.slot = Slot(storage.name, storage.name.rpartition(".")[2], len(manifest.optimizers))
        manifest.optimizers.append(Optimizer(key, "", []))

    def _tensor(self, tensor: Tensor, key: str) -> Ref:
        check_tensor(key, tensor)
        name = self._draft.claim(key)
        same = (identity(tensor), tensor.requires_grad)
        if tensor.numel() and same in self._seen:
            self._seen[same].aliases.append(name)
            return Ref(name)
        buffer = self._weights is not None and identity(tensor) in self._weights.buffers
        weight = self._weights is not None and not buffer and (tensor.is_floating_point() or tensor.is_complex())
        storage = self._seen[same] = storage_of(name, tensor, "frozen" if weight else "state")
        storage.maybe_buffer = weight
        storage.requires_grad = tensor.requires_grad if buffer else tensor.requires_grad or None
        self._draft.add(storage, tensor)
        return Ref(name)


def parts_of(tree: Any) -> Iterable[Any]:
    if isinstance(tree, dict):
        return tree.values()
    return tree.items if isinstance(tree, Tagged) else tree if isinstance(tree, list | tuple) else ()


def references(tree: Any) -> Iterable[str]:
    if isinstance(tree, Ref):
        yield tree.name
    for part in parts_of(tree):
        yield from references(part)


def reference_in(tree: Any) -> str | None:
    """The storage that a tensor or a parameter is, with attributes of its own or without."""
    match tree:
        case Ref(name) | Tagged("parameter" | "torch.Parameter" | "detached", [Ref(name)]):
            return str(name)
        case Tagged("call", [Tagged("global", [_, "_rebuild_parameter_with_state"]), (inner, *_)]):
            return reference_in(inner)
        case Tagged("call", [Tagged("global", [_, "_rebuild_from_type_v2"]), (_, _, (inner, _, _), _)]):
            return reference_in(inner)
    return None


def references_by_path(tree: Any) -> dict[str, str]:
    """Each reference, by the keys that lead to it. Paths that would be spelled alike are told apart by their order."""
    found: dict[str, str] = {}

    def visit(part: Any, path: str) -> None:
        if name := reference_in(part.items[0] if getattr(part, "tag", "") == "numpy.ndarray" else part):
            found[f"{path}#{len(found)}" if path in found else path] = name
            return
        for key, item in entries_of(part).items() if dict_parts(part) else enumerate(parts_of(part)):
            visit(item, child_key(path, key))

    visit(tree, "")
    return found


def pickled_class(tree: Any) -> str:
    """The class or function that made an object of a torch.save file, or nothing."""
    match tree:
        case Tagged("global", [module, name]):
            return modern_name(str(module), str(name))
        case Tagged("call" | "new", [maker, *_]):
            return pickled_class(maker)
    return ""


def dict_parts(tree: Any) -> tuple[dict[Any, Any], dict[Any, Any]] | None:
    """The entries and the attributes of a dict of any class, whether we stored it or torch.save did."""
    match tree:
        case dict():
            return tree, {}
        case Tagged("python.OrderedDict", [dict(entries), dict(attributes)]):
            return entries, attributes
        case Tagged("python.defaultdict", [_, dict(entries)]) | Tagged("python.instance", [_, _, dict(entries)]):
            return entries, {}
        case Tagged("call" | "new", [_, _, attributes, dict(entries), *_]):
            return entries, attributes if isinstance(attributes, dict) else {}
        case Tagged("call", [_, (), *rest]) if len(rest) < 2 and pickled_class(tree) == "collections.OrderedDict":
            return {}, rest[0] if rest and isinstance(rest[0], dict) else {}
    return None


def entries_of(tree: Any) -> dict[Any, Any]:
    """Those of a dict, and none of anything else."""
    parts = dict_parts(tree)
    return parts[0] if parts else {}
