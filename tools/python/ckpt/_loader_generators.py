"""The generators that loading may draw from, and the moments at which it did."""

import contextlib
import functools
import os
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ckpt._held import GENERATOR_TYPES, same
from ckpt._objects import accessors, global_generators, set_global_generators

_MOST_OBJECTS = 1000  # that are searched
_MOST_ITEMS = 64  # a larger container holds data
_NOT_SEARCHED = (type, types.ModuleType, torch.Tensor, np.ndarray, str, bytes, int, float)
_TRAINERS = ("trainer", "_trainer")  # through which a data module leads to all else
_COUNTERS = ("epoch", "_epoch", "current_epoch")  # from which a sampler or a dataset may seed itself


def _members(owner: Any) -> dict[Any, Any]:
    if type(owner) in (list, tuple, dict):
        return {} if len(owner) > _MOST_ITEMS else owner if isinstance(owner, dict) else dict(enumerate(owner))
    if isinstance(owner, types.MethodType):
        return {"self": owner.__self__}
    if isinstance(owner, functools.partial):
        return {"func": owner.func, "args": owner.args, "keywords": owner.keywords}
    if isinstance(owner, types.FunctionType):
        with contextlib.suppress(ValueError):  # a variable of its closure has no value yet
            return dict(
                zip(owner.__code__.co_freevars, (cell.cell_contents for cell in owner.__closure__ or ()), strict=True)
            )
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if name not in _TRAINERS}


def _search(roots: dict[str, Any]) -> dict[str, Any]:
    """The roots and what lies in them, such as a dataset's transforms, by their paths. The nearest come first."""
    found, seen = dict(roots), set(map(id, roots.values()))
    pending = list(roots.items())
    for path, owner in pending:
        for name, value in _members(owner).items():
            if not isinstance(name, str | int) or value is None or isinstance(value, _NOT_SEARCHED):
                continue
            if isinstance(value, GENERATOR_TYPES):
                found[f"{path}.{name}"] = value
            elif id(value) not in seen and len(pending) < _MOST_OBJECTS:
                seen.add(id(value))
                found[f"{path}.{name}"] = value
                pending.append((f"{path}.{name}", value))
    return found


def _generator_for(state: Any) -> Any:
    if isinstance(state, torch.Tensor):
        return torch.Generator()
    if isinstance(state, dict):
        kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
        return np.random.Generator(kinds[state["bit_generator"]]())
    return np.random.RandomState() if isinstance(state[0], str) else random.Random()


class Generators:
    """The global ones, and those that lie in some objects."""

    def __init__(self, roots: Callable[[], dict[str, Any]]) -> None:
        self._roots = roots
        self._known: dict[str, Any] = {}
        self._counters: dict[str, tuple[dict[str, Any], str]] = {}  # the attributes that each is among, and its name
        self._made: dict[str, tuple[dict[str, Any], str]] = {}  # here, before its owner would have
        self._glances = 0

    def own(self) -> dict[str, Any]:
        found = _search(self._roots())
        owners = {path: vars(owner) for path, owner in found.items() if type(getattr(owner, "__dict__", None)) is dict}
        self._counters = {
            f"{path}.{name}": (own, name)
            for path, own in owners.items()
            for name in _COUNTERS
            if type(own.get(name)) is int
        }
        self._known = {
            path: value
            for path, value in found.items()
            if isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)
        }
        return self._known

    def own_states(self, generators: dict[str, Any] | None = None) -> dict[str, Any]:
        """With the counts of epochs."""
        generators = self.own() if generators is None else generators
        states = {path: accessors(path, generator)[0]() for path, generator in generators.items()}
        return states | {path: own[name] for path, (own, name) in self._counters.items()}

    def set_own_states(self, states: dict[str, Any]) -> None:
        """A generator that its owner makes at the first use is made here, and unmade for an earlier state."""
        for own, name in (self._made.pop(path) for path in self._made.keys() - states.keys()):
            own[name] = None
        found = _search(self._roots()) if states else {}
        for path, state in states.items():
            place, _, name = path.rpartition(".")
            own = getattr(found.get(place), "__dict__", {})
            if type(state) is int:
                own |= {name: state}
                continue
            if path not in found and own.get(name, "") is None:
                found[path] = own[name] = _generator_for(state)
                self._made[path] = own, name
            if isinstance(found.get(path), GENERATOR_TYPES):
                accessors(path, found[path])[1](state)
                # The collators of transformers make a generator anew unless this process has made it.
                own |= {f"_{name}_pid": os.getpid()} if f"_{name}_pid" in own else {}

    def get(self) -> dict[str, Any]:
        return {"global": global_generators(), "own": self.own_states()}

    def glance(self) -> dict[str, Any]:
        """Quick enough for every batch: it leaves out the devices, and looks for new generators ever less often."""
        self._glances += 1
        known = self.own() if self._glances.bit_count() == 1 else self._known
        return {"global": global_generators(devices=False), "own": self.own_states(known)}

    def set(self, states: dict[str, Any]) -> None:
        set_global_generators(states["global"])
        self.set_own_states(states["own"])

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        before = self.get()
        try:
            yield
        finally:
            self.set(before)


class Draws:
    """The generators as they were before the first and the latest of a series of calls that drew from them.

    Training draws between these calls, so a replay could not tell from the start of the epoch what they got.
    """

    def __init__(self, generators: Generators, depth: int, earlier: dict[int, Any]) -> None:
        """With a depth of 0, only the first call is watched."""
        self.before = dict(earlier)  # by the number of the call
        self.replaying = False
        self._generators, self._depth = generators, depth

    def next(self, number: int, iterator: Iterator[Any]) -> Any:
        if self.replaying:
            if number in self.before:
                self._generators.set(self.before[number])
            return next(iterator)
        if number and not self._depth:
            return next(iterator)
        before = self._generators.glance()
        try:
            return next(iterator)
        finally:
            if not same(before, self._generators.glance()):
                self.before[number] = before
                for old in sorted(self.before)[1 : -self._depth or None]:
                    del self.before[old]
