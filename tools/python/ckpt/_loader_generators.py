"""The generators that loading may draw from, and the moments at which it did."""

import contextlib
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
_NOT_SEARCHED = (type, types.ModuleType, types.FunctionType, torch.Tensor, np.ndarray, str, bytes, int, float)


def _members(owner: Any) -> dict[Any, Any]:
    if type(owner) in (list, tuple, dict):
        return {} if len(owner) > _MOST_ITEMS else owner if isinstance(owner, dict) else dict(enumerate(owner))
    return dict(getattr(owner, "__dict__", {}))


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
        self._glances = 0

    def own(self) -> dict[str, Any]:
        self._known = {
            path: value
            for path, value in _search(self._roots()).items()
            if isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)
        }
        return self._known

    def own_states(self, generators: dict[str, Any] | None = None) -> dict[str, Any]:
        generators = self.own() if generators is None else generators
        return {path: accessors(path, generator)[0]() for path, generator in generators.items()}

    def set_own_states(self, states: dict[str, Any]) -> None:
        """One that its owner makes at the first use is made here."""
        found = _search(self._roots()) if states else {}
        for path, state in states.items():
            place, _, name = path.rpartition(".")
            if path not in found and name in _members(found.get(place)) and _members(found[place])[name] is None:
                with contextlib.suppress(TypeError):  # its owner is a container
                    found[path] = vars(found[place])[name] = _generator_for(state)
            if isinstance(found.get(path), GENERATOR_TYPES):
                accessors(path, found[path])[1](state)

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
        self.before = dict(earlier)  # by the number of the call
        self.replaying = False
        self._generators, self._depth = generators, depth

    def next(self, number: int, iterator: Iterator[Any]) -> Any:
        if self.replaying:
            if number in self.before:
                self._generators.set(self.before[number])
            return next(iterator)
        before = self._generators.glance()
        try:
            return next(iterator)
        finally:
            if not same(before, self._generators.glance()):
                self.before[number] = before
                for old in sorted(self.before)[1 : -self._depth]:
                    del self.before[old]
