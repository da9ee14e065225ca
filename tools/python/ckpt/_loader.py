"""A DataLoader that can go on from the middle of an epoch."""

import copy
import itertools
import random
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils import data

from ckpt._dividing import is_divided, rest_of_epoch, samples_done, why_not_divisible
from ckpt._errors import Error
from ckpt._held import GENERATOR_TYPES
from ckpt._objects import accessors, global_generators, set_global_generators
from ckpt._tensors import digest_of, oddity

Batch = TypeVar("Batch")

_PARTS = ("batch_sampler", "sampler", "dataset")
# What decides the order in the samplers of PyTorch and Accelerate.
_SETTINGS = (
    *("batch_size", "drop_last", "shuffle", "seed", "initial_seed", "replacement", "num_samples"),
    *("num_replicas", "rank", "num_processes", "process_index", "split_batches", "even_batches"),
)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, np.ndarray | np.generic):
        value = torch.tensor(value.copy()) if value.dtype.kind in "bif" and value.dtype.isnative else value.tolist()
    if isinstance(value, list | tuple) and set(map(type, value)) != {int}:
        for item in value:
            yield from _leaves(item)
    elif (
        isinstance(value, torch.Tensor)
        and not oddity(value)
        or isinstance(value, int | float | str | bytes | range | list | tuple)
    ):
        yield value


def _checksum(value: Any) -> int:
    """Of a batch or a list of rows. Floats count only if there is nothing else, since machines round them otherwise."""
    leaves = list(_leaves(value))
    exact = [
        one
        for one in leaves
        if not (one.is_floating_point() if isinstance(one, torch.Tensor) else isinstance(one, float))
    ]
    words = [digest_of("value", one) if isinstance(one, torch.Tensor) else one for one in exact or leaves]
    return zlib.crc32(ascii(words).encode())


class _Watched:
    """A sampler that keeps the first thing that it gave."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.first: Any = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        # A sampler may draw its order as early as here, before the loader draws its seed.
        return map(self._note, itertools.count(), iter(self._sampler))

    def _note(self, number: int, rows: Any) -> Any:
        if number == 0:
            self.first = _checksum(rows)
        return rows


class ResumableLoader(Generic[Batch]):
    """Iterating gives the rest of the current epoch. Hand it to Run.save and Run.resume under any keyword.

    It calls the sampler's set_epoch() itself. To resume, it starts the epoch again with the generators as they were at
    its start, and loads and drops the batches that were done: so the order and the workers' random draws are the same,
    at the cost of reading up to one epoch.
    """

    def __init__(self, loader: Iterable[Batch]) -> None:
        if getattr(loader, "persistent_workers", False):
            raise Error(
                "BadUsage", "persistent workers carry their generators across epochs, where no resume can follow."
            )
        if not getattr(loader, "in_order", True) and getattr(loader, "num_workers", 0) > 1:
            raise Error(
                "BadUsage", "with in_order=False the loader's order is a matter of timing, which no resume can repeat."
            )
        self.loader = loader
        self.epoch = 0
        self.batches = 0  # handed out in this epoch
        self._skipped = 0  # samples of this epoch that another arrangement of ranks has done
        self._start: dict[str, Any] | None = None  # the generators at the epoch's start, and how it began

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def _near_parts(self) -> list[Any]:
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        samplers = [getattr(owner, "sampler", None) for owner in (self.loader, batch_sampler)]
        return [self.loader, batch_sampler, *samplers, getattr(self.loader, "dataset", None)]

    def _parts(self) -> dict[str, Any]:
        """The loader, its samplers and its dataset, and those that they wrap, by their paths."""
        parts: dict[str, Any] = {}
        pending: list[tuple[str, Any]] = [("loader", self.loader)]
        for path, part in pending:
            if part is not None and all(part is not other for other in parts.values()):
                parts[path] = part
                names = [name for name in _PARTS if part is self.loader or name in getattr(part, "__dict__", ())]
                pending += [(f"{path}.{name}", getattr(part, name, None)) for name in names]
        return parts

    def generators(self) -> dict[str, Any]:
        """Those of the loader and of its parts, by their paths."""
        found = {"loader.generator": getattr(self.loader, "generator", None)}
        for path, part in self._parts().items():
            found |= {f"{path}.{name}": value for name, value in getattr(part, "__dict__", {}).items()}
        return {
            path: value
            for path, value in found.items()
            if isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)
        }

    def _own_states(self) -> dict[str, Any]:
        return {path: accessors(path, generator)[0]() for path, generator in self.generators().items()}

    def _listed_generators(self) -> list[torch.Generator]:
        """Those that a state has if it lists them without their paths."""
        found = [getattr(part, "generator", None) for part in self._near_parts()]
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _set_own_states(self, states: dict[str, Any] | list[torch.Tensor]) -> None:
        if isinstance(states, list):
            for generator, state in zip(self._listed_generators(), states, strict=True):
                generator.set_state(state)
            return
        # One that a sampler makes at its first use is not there yet, and is seeded as it is made.
        for path, value in self.generators().items():
            if path in states:
                accessors(path, value)[1](states[path])

    def _is_stream(self) -> bool:
        return not isinstance(self.loader, data.DataLoader) or isinstance(self.loader.dataset, data.IterableDataset)

    def _begin(self) -> tuple[Iterator[Batch], int | None]:
        """The epoch's batches, and a checksum of the first one's row numbers or, in a stream, of its values."""
        loader: Any = self.loader
        watched = None
        if not self._is_stream() and type(loader).__iter__ is data.DataLoader.__iter__:
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            loader = rest_of_epoch(loader, self._skipped) if self._skipped else copy.copy(loader)
            watched = vars(loader)[name] = _Watched(getattr(loader, name))
        iterator = iter(loader)
        first = list(itertools.islice(iterator, 1))
        checksum = _checksum(first) if self._is_stream() else getattr(watched, "first", None)
        return itertools.chain(iter(first), iterator), checksum

    def _replay(self, start: dict[str, Any]) -> Iterator[Batch]:
        now = global_generators(), self._own_states()
        set_global_generators(start["global"])
        self._set_own_states(start["own"])
        try:
            contents = self._contents()
            iterator, first = self._begin()
            if (start.get("first", first), start.get("contents", contents)) != (first, contents):
                why = (
                    f"the loader begins epoch {self.epoch} otherwise than before, so rows would be repeated or missed."
                )
                way_out = (
                    "Draw its order from a seeded generator, or set `loader.batches = 0` to start the epoch again."
                )
                raise Error("DataChanged", f"{why} {way_out}")
            if sum(1 for _ in itertools.islice(iterator, self.batches)) < self.batches:
                raise Error("DataChanged", f"the loader has fewer than the {self.batches} batches that were done.")
            return iterator
        finally:
            set_global_generators(now[0])
            self._set_own_states(now[1])

    def __iter__(self) -> Iterator[Batch]:
        for part in self._near_parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        if self._start is None or self.batches == 0:
            self._start = {"global": global_generators(), "own": self._own_states(), "contents": self._contents()}
        if self.batches:
            iterator = self._replay(self._start)
        else:
            iterator, self._start["first"] = self._begin()
        for batch in iterator:
            self.batches += 1
            yield batch
        self.epoch, self.batches, self._skipped, self._start = self.epoch + 1, 0, 0, None

    def _contents(self) -> dict[str, int]:
        """What the samplers draw from. A script may change that between epochs, so it is compared only in a replay."""
        found = {}
        for path, part in self._parts().items():
            if isinstance(part, data.WeightedRandomSampler | data.SubsetRandomSampler):
                found[path] = _checksum(part.indices if isinstance(part, data.SubsetRandomSampler) else part.weights)
            elif path.endswith("sampler") and isinstance(part, list | tuple | range | np.ndarray | torch.Tensor):
                found[path] = _checksum(part)
        return found

    def _shape(self) -> dict[str, Any]:
        """All that the order depends on, besides the generators."""
        sampler = getattr(self.loader, "sampler", None)
        shape = {"batch_size": getattr(self.loader, "batch_size", None), "length": _length(self.loader)}
        shape |= {
            key: value for key in ("shuffle", "seed") if type(value := getattr(sampler, key, None)) in (bool, int)
        }
        shape["sampler"] = type(sampler).__name__
        if self._is_stream():
            shape["workers"] = max(getattr(self.loader, "num_workers", 0), 1)
        for path, part in self._parts().items():
            own = getattr(part, "__dict__", {})
            if path.endswith("sampler"):
                shape[path] = type(part).__name__
            if path.endswith("sampler") or part is self.loader:
                shape |= {f"{path}.{key}": own[key] for key in _SETTINGS if type(own.get(key)) in (bool, int)}
            if type(part).__module__.startswith("torch.") and "generator" in own:
                shape[f"{path} has a generator"] = own["generator"] is not None
            if path.endswith("dataset"):
                shape[f"len({path})"] = _length(part)
            if isinstance(part, data.Subset):
                shape[f"the checksum of {path}.indices"] = _checksum(part.indices)
        return shape

    def state_dict(self) -> dict[str, Any]:
        position = {"epoch": self.epoch, "batches": self.batches} | (
            {"skipped": self._skipped} if self._skipped else {}
        )
        return position | {"shape": self._shape(), "start": self._start, "own": self._own_states()}

    def check_state_dict(self, state: dict[str, Any]) -> str:
        """Why the state does not fit, or nothing."""
        if not isinstance(state, dict) or "shape" not in state:
            return "was saved from something else than a ResumableLoader"
        then, now = state["shape"], self._shape()
        if isinstance(state["own"], list):  # such a state has fewer settings, and counts its generators
            now = {key: now.get(key) for key in then} | {"generators": len(self._listed_generators())}
        changes = [f"{key} {then.get(key)}, not {now.get(key)}" for key in then | now if then.get(key) != now.get(key)]
        return f"would give another order: it was saved with {'; '.join(changes)}" if changes else ""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if why := self.check_state_dict(state):
            raise Error("DataChanged", f"the loader {why}.")
        self.epoch, self.batches, self._start = state["epoch"], state["batches"], state["start"]
        self._skipped = state.get("skipped", 0)
        self._set_own_states(state["own"])

    def state_for_other_ranks(self, states: list[dict[str, Any]]) -> tuple[dict[str, Any], str]:
        """From its states on the ranks of another job: a state for this rank, or why there is none."""
        if not all(isinstance(state, dict) and "shape" in state for state in states):
            return {}, self.check_state_dict({})
        first, shape = states[0], self._shape()
        if len({(state["epoch"], state["batches"], state.get("skipped", 0)) for state in states}) > 1:
            return {}, "had come to another batch on each rank"
        orders = {(state["start"] or {}).get("first") for state in states}
        if len(orders) == 1 and not is_divided(shape) and not self.check_state_dict(first):
            return first, ""  # every rank reads all
        fresh = {"epoch": first["epoch"], "batches": 0, "shape": shape, "start": None, "own": {}}
        if not first["batches"] and not first.get("skipped"):
            return fresh, ""
        if why := why_not_divisible(self.loader, first["shape"], shape):
            return {}, f"is in the middle of an epoch, and {why}"
        return fresh | {"skipped": samples_done(first)}, ""


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
