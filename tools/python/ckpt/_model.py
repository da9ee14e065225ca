"""A model's tensors under names that do not depend on how it is wrapped."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ckpt._boxes import check_boxes, not_boxes
from ckpt._errors import Error
from ckpt._tensors import check_tensor, identity, is_lazy, oddity
from ckpt._tree import child_key

EXTRA_STATE = "_extra_state"

_WRAPPERS = {"DistributedDataParallel": "module", "DataParallel": "module", "OptimizedModule": "_orig_mod"}


@dataclass
class Weight:
    """A parameter or a buffer, with every name that it has."""

    names: list[str]
    tensor: Tensor


@dataclass
class ModelView:
    """A key or a path is PyTorch's, and leads through the wrappers. A name is ours, and leaves them out."""

    model: nn.Module
    modules: dict[str, nn.Module] = field(default_factory=dict)  # by path, in the order of load_state_dict
    wrappers: dict[str, str] = field(default_factory=dict)  # for each one's path, the attribute that it wraps
    own: dict[str, Tensor] = field(default_factory=dict)  # by key, what load_state_dict copies into
    state_dict: dict[str, Any] = field(default_factory=dict)  # as the model gives it
    keys: dict[str, str] = field(default_factory=dict)  # the state dict's key for each of our names
    weights: list[Weight] = field(default_factory=list)  # the state dict's tensors: own ones, or what hooks made
    by_identity: dict[Hashable, Weight] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)  # its other values, such as get_extra_state() gives
    quantised: set[str] = field(default_factory=set)  # the keys of 4-bit weights, whose scales are left out
    derived: bool = False  # whether hooks made any of its values

    def name_of(self, key: str) -> str:
        if not self.wrappers:
            return key
        parts = key.split(".")
        return ".".join(part for i, part in enumerate(parts) if self.wrappers.get(".".join(parts[:i])) != part)

    def key_of(self, name: str) -> str:
        """The key for a stored name that the model does not have, which may have other wrappers' prefixes."""
        key = ""
        for part in name.split("."):
            while key in self.wrappers:
                key = child_key(key, self.wrappers[key])
            leads = part == "module" and not self.name_of(key) and child_key(key, part) not in self.modules
            key = key if leads or part == "_orig_mod" else child_key(key, part)
        return key

    def versions(self) -> dict[str, Any]:
        """The state dict's `_metadata`, by the modules' names."""
        return {self.name_of(path): one for path, one in getattr(self.state_dict, "_metadata", {}).items()}

    def named_state_dict(self) -> OrderedDict[str, Any]:
        state = OrderedDict((name, self.state_dict[key]) for name, key in self.keys.items())
        vars(state)["_metadata"] = OrderedDict(self.versions())
        return state

    def check_storable(self, *, once_run: bool = False) -> None:
        """With `once_run`, lazy weights pass, since the first batch gives them their shapes."""
        for weight in self.weights:
            if not (once_run and is_lazy(weight.tensor)):
                check_tensor(weight.names[0], weight.tensor)


def class_names(value: object) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}


def class_of(module: nn.Module) -> type:
    """The one that it had before fully_shard gave it another."""
    bases = type(module).__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ == "FSDPModule" else type(module)


def usual_version(module: nn.Module) -> dict[str, int]:
    """Its entry in `_metadata`, if only the classes of torch.nn had a say."""
    base: Any = type(module)
    if base._version != 1:
        base = next(
            kind for kind in base.__mro__ if kind.__module__.startswith("torch.nn.") and issubclass(kind, nn.Module)
        )
    return {"version": base._version}


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def _add_module(view: ModelView, path: str, module: nn.Module) -> None:
    kinds = class_names(module)
    if "FullyShardedDataParallel" in kinds:
        way_out = "Shard with fully_shard, or save with dcp.save and ckpt.dcp.Writer."
        raise not_boxes(path or "the model", "flattened by FullyShardedDataParallel", way_out)
    view.modules[path] = module
    for kind in kinds & _WRAPPERS.keys():
        view.wrappers[path] = _WRAPPERS[kind]
    for name, child in module._modules.items():
        if child is not None:
            _add_module(view, child_key(path, name), child)


def _is_detached(value: Tensor, own: Tensor) -> bool:
    """For a tensor without plain memory to be known by: whether this is what state_dict() makes of it."""
    if is_lazy(own) or is_lazy(value) or value.dtype != own.dtype:
        return value is own
    return (bool(oddity(own)) or own.numel() == 0) and value.shape == own.shape


def _without_scales(view: ModelView) -> None:
    """A 4-bit weight of bitsandbytes stands for its codes. Its module saves the scales too, but cannot load them."""
    view.quantised = {key for key, tensor in view.own.items() if "Params4bit" in class_names(tensor)}
    for key in view.quantised:
        with torch._C.DisableTorchFunctionSubclass():
            view.own[key] = nn.Parameter(view.own[key].data, requires_grad=False)
    for key in list(view.state_dict) if view.quantised else ():
        if key in view.quantised:
            view.state_dict[key] = view.own[key].detach()
        elif key.rpartition(".weight.")[0] + ".weight" in view.quantised:
            del view.state_dict[key]


def view_model(model: nn.Module) -> ModelView:
    if not isinstance(model, nn.Module):
        raise Error("BadUsage", f"the model is a {type(model).__name__}. Give a module; several go in a ModuleDict.")
    view = ModelView(model)
    _add_module(view, "", model)
    view.state_dict = model.state_dict()  # first, since it makes FSDP put its shards back
    view.own = {
        child_key(path, name): one for path, module in view.modules.items() for name, one in own_tensors(module)
    }
    _without_scales(view)
    for key, tensor in view.own.items():
        check_boxes(key, tensor)
    owns = {identity(tensor): tensor for tensor in reversed(view.own.values())}
    for key, value in view.state_dict.items():
        name = view.name_of(key)
        view.keys[name] = key
        is_extra = key.rpartition(".")[2] == EXTRA_STATE
        if is_extra or not isinstance(value, Tensor):
            view.others[name] = value
            view.derived |= not is_extra
            continue
        known_by = identity(value)
        if known_by not in owns:
            check_boxes(name, value)
            if key in view.own and _is_detached(value, view.own[key]):
                known_by = identity(view.own[key])
            view.derived |= known_by not in owns
        if known_by not in view.by_identity:
            view.weights.append(view.by_identity.setdefault(known_by, Weight([], owns.get(known_by, value))))
        view.by_identity[known_by].names.append(name)
    return view


def bare(name: str) -> str:
    name = ".".join(part for part in name.split(".") if part != "_orig_mod")
    while name.startswith("module."):
        name = name.removeprefix("module.")
    return name


def match_names(ours: Iterable[str], stored: Iterable[str]) -> dict[str, str]:
    """For each of our names, the stored one that is the same or, if just one is, the same but for wrappers."""
    wanted, free = set(ours), set(stored)
    matches = {name: name for name in wanted & free}
    candidates: dict[str, tuple[list[str], list[str]]] = {}
    for side, names in enumerate((wanted - free, free - wanted)):
        for name in names:
            candidates.setdefault(bare(name), ([], []))[side].append(name)
    return matches | {left[0]: right[0] for left, right in candidates.values() if len(left) == len(right) == 1}
