"""A DataLoader that can go on from the middle of an epoch."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

import torch

from ckpt._dividing import is_divided, samples_done, why_not_divisible
from ckpt._errors import Error
from ckpt._loader_epoch import Epoch
from ckpt._loader_generators import Generators
from ckpt._loader_order import changes, inner_loader, near_parts, parts_of, shape_of, wrapper_names
from ckpt._loader_workers import Workers, is_plain

Batch = TypeVar("Batch")


def _roots(loader: Any) -> dict[str, Any]:
    return parts_of(loader) | {"loader.collate_fn": getattr(loader, "collate_fn", None)}


def generators_of(loader: Any) -> Generators:
    return Generators(partial(_roots, loader))


def check_in_order(loader: Any) -> None:
    if not getattr(loader, "in_order", True) and getattr(loader, "num_workers", 0) > 1:
        why = "with in_order=False the loader's order is a matter of timing, which no resume can repeat."
        raise Error("BadUsage", why)


class ResumableLoader(Generic[Batch]):
    """Iterating gives the rest of the current epoch. Hand it to Run.save and Run.resume under any keyword.

    It calls the sampler's set_epoch() itself. The batches, and all that the dataset draws at random, are those of the
    bare loader. To resume it runs the sampler past the batches that were done, and loads none of them. A stream must be
    loaded up to there, and with replay=True any dataset is, for one that keeps count of what it has given.
    """

    def __init__(self, loader: Iterable[Batch], *, replay: bool = False) -> None:
        inner = inner_loader(loader)
        check_in_order(inner)
        if getattr(inner, "persistent_workers", False) and not is_plain(inner):
            why = (
                f"a {type(inner).__name__} has its own way to iterate, so no resume can follow its persistent workers."
            )
            raise Error("BadUsage", why)
        self.loader = loader
        self.epoch = 0
        self.batches = 0  # handed out in this epoch
        self._replay = replay
        self._skipped = 0  # samples of this epoch that another arrangement of ranks has done
        self._generators = generators_of(inner)
        self._workers = Workers(inner) if is_plain(inner) else None
        self._current: Epoch | None = None
        self._loaded: dict[str, Any] = {}  # the state to go on from, until then
        self._workers_at_start: dict[str, Any] | None = None

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def generators(self) -> dict[str, Any]:
        """Those of the loader and of its parts, by their paths."""
        return self._generators.own()

    def _position(self, ahead: int = 0) -> dict[str, Any]:
        """The epoch's start, and the workers then and now, if the last batches are `ahead` of the training."""
        if self._loaded or not self._current or not self.batches:
            at_rest = {"start": None, "workers": self._workers and self._workers.state()}
            return self._loaded if self._loaded and self.batches else at_rest
        start = self._current.state() | {"workers": self._workers_at_start}
        return {"start": start, "workers": self._workers and self._workers.state(self.batches - ahead)}

    def _go_on(self, again: int = 0) -> Iterator[Batch]:
        """The rest of the epoch, after its last `again` batches once more."""
        position, inner = self._position(), inner_loader(self.loader)
        start = position["start"] if self.batches else None
        if names := wrapper_names(self.loader):
            setattr(self.loader, names[1], self.epoch)
        if self._workers and self.batches:
            self._workers = Workers(inner, (start or {}).get("workers"))
        elif self._workers and self._current:
            self._workers.end_epoch()
        self._workers_at_start = self._workers.state() if self._workers else None
        epoch = Epoch(self.loader, self._generators, self._workers, start, self._skipped)
        if self.batches:
            skips = epoch.can_skip and not self._replay and ("workers" in position or not inner.num_workers)
            if skips and self._workers and position.get("workers"):
                self._workers.go_on_from(position["workers"])
            self._loaded = position  # in case it fails
            iterator = epoch.go_on(self.batches, again, skips=skips)
        else:
            iterator = epoch.begin()
        self._current, self._loaded = epoch, {}
        return itertools.chain(itertools.islice(iterator, again), self._counted(epoch, iterator))

    def _counted(self, epoch: Epoch, iterator: Iterator[Batch]) -> Iterator[Batch]:
        for batch in iterator:
            self.batches += epoch is self._current
            yield batch

    def _end_epoch(self) -> None:
        if self._workers:
            self._workers.end_epoch()
        self.batches, self._skipped, self._current, self._loaded = 0, 0, None, {}

    def __iter__(self) -> Iterator[Batch]:
        for part in near_parts(self.loader):
            if hasattr(part, "set_epoch"):
                part.set_epoch(self.epoch)
        yield from self._go_on()
        self._end_epoch()
        self.epoch += 1

    def state_dict(self) -> dict[str, Any]:
        counts = {"epoch": self.epoch, "batches": self.batches} | ({"skipped": self._skipped} if self._skipped else {})
        return counts | self._position() | {"shape": shape_of(self.loader), "own": self._generators.own_states()}

    def _listed_generators(self) -> list[str]:
        """The paths of those that a state of format version 1 lists without them."""
        paths = {id(generator): path for path, generator in self.generators().items()}
        found = [getattr(part, "generator", None) for part in near_parts(self.loader)]
        return [paths[id(generator)] for generator in found if isinstance(generator, torch.Generator)]

    def _with_paths(self, state: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(state["own"], list):
            return state
        return state | {"own": dict(zip(self._listed_generators(), state["own"], strict=True))}

    def check_state_dict(self, state: dict[str, Any]) -> str:
        """Why the state does not fit, or nothing."""
        if not isinstance(state, dict) or "shape" not in state:
            return "was saved from something else than a ResumableLoader"
        then, now = state["shape"], shape_of(self.loader)
        if isinstance(state["own"], list):  # such a state has fewer settings, and counts its generators
            now = {key: now.get(key) for key in then} | {"generators": len(self._listed_generators())}
        return f"would give another order: it was saved with {changed}" if (changed := changes(then, now)) else ""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if why := self.check_state_dict(state):
            raise Error("DataChanged", f"the loader {why}.")
        self.epoch, self.batches, self._skipped = state["epoch"], state["batches"], state.get("skipped", 0)
        start = state["start"] and self._with_paths(state["start"])
        self._current, self._loaded = None, {key: state[key] for key in state.keys() & {"workers"}} | {"start": start}
        if self._workers:
            self._workers = Workers(inner_loader(self.loader), start.get("workers") if start else state.get("workers"))
        self._generators.set_own_states(self._with_paths(state)["own"])

    def state_for_other_ranks(self, states: list[dict[str, Any]]) -> tuple[dict[str, Any], str]:
        """From its states on the ranks of another job: a state for this rank, or why there is none."""
        if not all(isinstance(state, dict) and "shape" in state for state in states):
            return {}, self.check_state_dict({})
        first, shape = states[0], shape_of(self.loader)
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
