"""State that an object holds in an attribute, which its state_dict() may well leave out."""

import random
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckpt._boxes import local_of
from ckpt._errors import Error, printable
from ckpt._tensors import identity, oddity
from ckpt._tree import Weights

GENERATOR_TYPES = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)

_STATEFUL = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler, *GENERATOR_TYPES)
_MODULE_ATTRIBUTES = vars(nn.Module()).keys()
_SCALARS = frozenset((type(None), bool, int, float, str))
_SAMPLE = 64  # a container that has no state in this many first items holds data


def _items(container: Any) -> Iterator[tuple[object, Any]]:
    """A key such as a parameter has no lasting name, so its place stands for it."""
    for place, key in enumerate(container):
        if isinstance(container, dict):
            yield key if isinstance(key, str | int) else place, container[key]
        else:
            yield place, key


def _attributes(owner: object, seen: set[int]) -> Iterator[tuple[object, Any]]:
    if isinstance(owner, list | tuple | dict | set | frozenset):
        if len(owner) <= _SAMPLE or any(held_by("", [value for _, value in islice(_items(owner), _SAMPLE)], {*seen})):
            yield from _items(owner)
    elif isinstance(owner, nn.Module):
        yield from ((name, value) for name, value in vars(owner).items() if name not in _MODULE_ATTRIBUTES)
        yield from owner._modules.items()
    elif isinstance(owner, torch.optim.Optimizer):
        for name, value in vars(owner).items():
            if name not in ("state", "param_groups"):
                yield name, value
            if not hasattr(type(value), "state_dict"):  # a plain helper may hold the optimizer that does the work
                inner = getattr(value, "__dict__", {}).items()
                yield from ((f"{name}.{key}", one) for key, one in inner if isinstance(one, torch.optim.Optimizer))
    elif hasattr(type(owner), "state_dict") and not isinstance(owner, torch.utils.data.DataLoader):
        yield from getattr(owner, "__dict__", {}).items()


def held_by(path: str, owner: object, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The optimizers, schedulers, scalers and generators in it, each with its path, but for those `seen`.

    It looks into modules, containers and whatever else has a state_dict(), and adds what it passes to `seen`.
    """
    for name, value in _attributes(owner, seen):
        if type(value) in _SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, _STATEFUL) and not isinstance(value, random.SystemRandom):
            if isinstance(owner, set | frozenset):
                why = f"{path} is a set, whose order will not last, and holds a {type(value).__name__}. Make it a list."
                raise Error("BadUsage", printable(why), path)
            yield f"{path}.{name}", value
        yield from held_by(f"{path}.{name}", value, seen)


def same(ours: Any, theirs: Any) -> bool:
    if ours is theirs:
        return True
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and not oddity(ours) and not oddity(theirs)
        if not alike or identity(ours) == identity(theirs):
            return alike
        return torch.equal(local_of(ours), local_of(theirs).to(ours.device))  # DTensor's own would be a collective
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        return ours.keys() == theirs.keys() and all(same(ours[key], theirs[key]) for key in ours)
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    return np.array_equal(ours, theirs) if isinstance(ours, np.ndarray) else (ours == theirs) in (True,)


def within(part: Any, tree: Any) -> bool:
    """Whether a state, or a copy of it, lies anywhere in another."""
    tree = tree.value if isinstance(tree, Weights) else tree
    if same(part, tree):
        return True
    if isinstance(tree, Mapping):
        merged = isinstance(part, Mapping) and part and all(key in tree and same(part[key], tree[key]) for key in part)
        return bool(merged) or any(within(part, item) for item in tree.values())
    return isinstance(tree, list | tuple) and any(within(part, item) for item in tree)
