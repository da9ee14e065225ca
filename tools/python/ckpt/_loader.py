"""A DataLoader that can go on from the middle of an epoch."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from ckpt._errors import Error
from ckpt._objects import global_generators, set_global_generators

Batch = TypeVar("Batch")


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
        self.loader = loader
        self.epoch = 0
        self.batches = 0  # handed out in this epoch
        self._start: dict[str, Any] | None = None  # the generators at the epoch's start

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def _parts(self) -> list[Any]:
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        samplers = [getattr(owner, "sampler", None) for owner in (self.loader, batch_sampler)]
        return [self.loader, batch_sampler, *samplers, getattr(self.loader, "dataset", None)]

    def _own_generators(self) -> list[torch.Generator]:
        found = [getattr(part, "generator", None) for part in self._parts()]
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _own_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._own_generators()]

    def _set_own_states(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._own_generators(), states, strict=True):
            generator.set_state(state)

    def _replay(self, start: dict[str, Any]) -> Iterator[Batch]:
        now = global_generators(), self._own_states()
        set_global_generators(start["global"])
        self._set_own_states(start["own"])
        try:
            iterator = iter(self.loader)
            if sum(1 for _ in itertools.islice(iterator, self.batches)) < self.batches:
                raise Error("DataChanged", f"the loader has fewer than the {self.batches} batches that were done.")
            return iterator
        finally:
            set_global_generators(now[0])
            self._set_own_states(now[1])

    def __iter__(self) -> Iterator[Batch]:
        for part in self._parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        if self._start is None or self.batches == 0:
            self._start = {"global": global_generators(), "own": self._own_states()}
        for batch in self._replay(self._start) if self.batches else self.loader:
            self.batches += 1
            yield batch
        self.epoch, self.batches, self._start = self.epoch + 1, 0, None

    def _shape(self) -> dict[str, Any]:
        try:
            length = len(self)
        except TypeError:
            length = None
        sampler = getattr(self.loader, "sampler", None)
        order = {key: getattr(sampler, key, None) for key in ("shuffle", "seed")}
        order = {key: value for key, value in order.items() if type(value) in (bool, int)}
        order |= {"sampler": type(sampler).__name__, "generators": len(self._own_generators())}
        return {"batch_size": getattr(self.loader, "batch_size", None), "length": length} | order

    def state_dict(self) -> dict[str, Any]:
        position = {"epoch": self.epoch, "batches": self.batches}
        return position | {"shape": self._shape(), "start": self._start, "own": self._own_states()}

    def check_state_dict(self, state: dict[str, Any]) -> str:
        """Why the state does not fit, or nothing."""
        return "" if state["shape"] == self._shape() else f"was saved with {state['shape']}, not {self._shape()}"

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if why := self.check_state_dict(state):
            raise Error("DataChanged", f"the loader {why}.")
        self.epoch, self.batches, self._start = state["epoch"], state["batches"], state["start"]
        self._set_own_states(state["own"])
