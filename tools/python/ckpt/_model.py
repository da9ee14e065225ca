"""A model's tensors under names that do not depend on how it is wrapped."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ckpt._errors import Error
from ckpt._tensors import check_tensor, identity, sharded

_WRAPPERS = {"DistributedDataParallel": "module", "DataParallel": "module", "OptimizedModule": "_orig_mod"}


@dataclass
class Weight:
    """A parameter or a buffer, with every name that it has."""

    names: list[str]
    tensor: Tensor


@dataclass
class ModelView:
    model: nn.Module
    state_dict: dict[str, Any]  # as the model gives it, with the live tensors
    keys: dict[str, str] = field(default_factory=dict)  # the state dict's key for each of our names
    weights: list[Weight] = field(default_factory=list)
    by_identity: dict[Hashable, Weight] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)  # what get_extra_state() gives


def class_names(value: object) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}


def _wrapped_paths(model: nn.Module) -> set[str]:
    paths = set()
    for path, module in model.named_modules(remove_duplicate=False):
        kinds = class_names(module)
        if "FullyShardedDataParallel" in kinds:
            raise sharded(path or "the model", "FSDP")
        paths |= {f"{path}.{_WRAPPERS[kind]}".removeprefix(".") for kind in kinds & _WRAPPERS.keys()}
    return paths


def view_model(model: nn.Module) -> ModelView:
    if not isinstance(model, nn.Module):
        raise Error("BadUsage", f"the model is a {type(model).__name__}. Give a module; several go in a ModuleDict.")
    wrapped = _wrapped_paths(model)
    view = ModelView(model, model.state_dict(keep_vars=True))
    for key, value in view.state_dict.items():
        parts = key.split(".")
        name = ".".join(part for i, part in enumerate(parts) if ".".join(parts[: i + 1]) not in wrapped)
        view.keys[name] = key
        if not isinstance(value, Tensor) or parts[-1] == "_extra_state":
            view.others[name] = value
            continue
        check_tensor(name, value)
        weight = view.by_identity.setdefault(identity(value), Weight([], value))
        if not weight.names:
            view.weights.append(weight)
        weight.names.append(name)
    return view


def _bare(name: str) -> str:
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
            candidates.setdefault(_bare(name), ([], []))[side].append(name)
    return matches | {left[0]: right[0] for left, right in candidates.values() if len(left) == len(right) == 1}
