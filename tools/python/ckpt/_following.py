"""A framework's loaders. Each iter() begins an epoch, but the first after a resume goes on with the saved one."""

import itertools
from collections.abc import Iterator
from typing import Any

from ckpt._loader import ResumableLoader, check_in_order, generators_of
from ckpt._loader_epoch import Epoch
from ckpt._loader_order import inner_loader, length, shape_of, wrapper_names
from ckpt._loader_workers import Workers
from ckpt._model import class_names
from ckpt._objects import accessors


def _epoch_of(loader: Any) -> int:
    return int(getattr(loader, names[1])) if (names := wrapper_names(loader)) else 0


def _set_epoch(loader: Any, epoch: int) -> None:
    if names := wrapper_names(loader):
        setattr(loader, names[1], epoch)


def _has_ended(follower: "Follower") -> bool:
    """Whether it has given its epoch's last batch. Accelerate's loader knows that as it gives it."""
    is_told = follower.batches and not follower.is_waiting and getattr(follower.loader, "end_of_dataloader", False)
    return bool(follower.is_exhausted or is_told)


class FollowedLoader(ResumableLoader[Any]):
    """One that is `lenient` may change between epochs, as a loader for evaluation may."""

    def __init__(self, loader: Any, *, lenient: bool) -> None:
        super().__init__(loader)
        self.is_waiting = False  # to go on with an epoch
        self.ahead = 0  # of its batches, those that the framework has taken and not yet trained on
        self._lenient = lenient
        self.notes: dict[str, Any] = {}  # the framework's, which are saved with this rank's position
        self.is_exhausted = False

    def end_epoch(self) -> None:
        if self.has_saved_epoch and self._workers:
            self._workers = Workers(inner_loader(self.loader), self._loaded.get("workers"))
        self._end_epoch()
        self.is_waiting, self.ahead, self.is_exhausted = False, 0, False

    def skip(self, batches: int) -> None:
        """In whichever epoch begins next."""
        self.end_epoch()
        self.batches, self.is_waiting = batches, bool(batches)
        self._loaded = {"start": None, "workers": None}

    @property
    def has_saved_epoch(self) -> bool:
        return self.is_waiting and self._loaded["start"] is not None

    def _until_exhausted(self, iterator: Iterator[Any]) -> Iterator[Any]:
        yield from iterator
        self.is_exhausted = True

    def __iter__(self) -> Iterator[Any]:
        if not self.is_waiting:
            self.end_epoch()
        if not self.has_saved_epoch:
            self.epoch = _epoch_of(self.loader)
        if self.is_exhausted and not self.ahead:
            batches = self.batches
            self.end_epoch()
            self.batches, self.is_exhausted = batches, True
            return iter(())
        again, self.is_waiting, self.ahead = self.ahead, False, 0
        return self._until_exhausted(self._go_on(again))

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def done_batches(self) -> Iterator[Any]:
        """Those of the epoch that it waits to go on with, once more."""
        start = self._loaded["start"] or {}
        workers = self._workers and Workers(inner_loader(self.loader), start.get("workers"))
        epoch = Epoch(self.loader, self._generators, workers, start, 0)
        with epoch.replaying():
            yield from itertools.islice(epoch.begin(), self.batches)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | self._position(self.ahead) | {"ahead": self.ahead, "exhausted": _has_ended(self)}
        return state | {"notes": self.notes} | ({} if self.batches else {"epoch": _epoch_of(self.loader)})

    def check_state_dict(self, state: dict[str, Any]) -> str:
        why = super().check_state_dict(state)
        return "" if self._lenient and "shape" in state and not state["batches"] else why

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.is_waiting, self.ahead = bool(self.batches), state.get("ahead", 0)
        self.is_exhausted, self.notes = state.get("exhausted", False), state.get("notes", {})
        _set_epoch(self.loader, self.epoch)


class RestartedLoader(FollowedLoader):
    """A saved epoch that this one cannot go on with begins again, with the generators that it began with."""

    def state_for_other_ranks(self, states: list[dict[str, Any]]) -> tuple[dict[str, Any], str]:
        state, why = super().state_for_other_ranks(states)
        if not why and state["batches"]:
            return state, ""
        first = states[0]
        fresh = {"epoch": first["epoch"], "batches": 0, "shape": shape_of(self.loader), "start": None}
        return fresh | {"own": (first.get("start") or first).get("own", {})}, ""


class StatefulLoader:
    """As FollowedLoader, for a loader that has a state_dict() of its own, such as torchdata's."""

    def __init__(self, loader: Any) -> None:
        check_in_order(inner_loader(loader))
        self.loader = loader
        self.epoch = self.batches = self.ahead = 0
        self.is_waiting = False
        self.notes: dict[str, Any] = {}
        self._has_begun = False
        self.is_exhausted = False
        self._generators = generators_of(inner_loader(loader))
        self._before_last: Any = None  # a framework fetches ahead only from a loader without a length

    def end_epoch(self) -> None:
        if self.is_waiting and "StatefulDataLoader" in class_names(inner_loader(self.loader)):
            iter(inner_loader(self.loader))  # takes up the saved epoch, so that the next is a new one
        self.batches, self.ahead, self.is_waiting, self.is_exhausted = 0, 0, False, False

    def skip(self, batches: int) -> None:
        """Its own state has its position."""

    def close(self) -> None:
        """Its workers are its own."""

    @property
    def has_saved_epoch(self) -> bool:
        return self.is_waiting

    def _counted(self, iterator: Iterator[Any]) -> Iterator[Any]:
        may_be_ahead = length(self.loader) is None and not wrapper_names(self.loader)
        while True:
            self._before_last = self.loader.state_dict() if may_be_ahead else None
            try:
                batch = next(iterator)
            except StopIteration:
                return
            self.batches += 1
            yield batch

    def __iter__(self) -> Iterator[Any]:
        if not self.is_waiting:
            self.epoch, self.batches = _epoch_of(self.loader), 0
        self.is_waiting, self.ahead, self.is_exhausted = False, 0, False
        self._has_begun = True
        return self._counted(iter(self.loader))

    def state_dict(self) -> dict[str, Any]:
        """Asking torchdata's loader for its state before its first epoch would begin that epoch."""
        state = None
        if self._has_begun:
            state = self._before_last if self.ahead else self.loader.state_dict()
        if isinstance(state, dict) and "_iterator_finished" in state:  # or the next epoch would take this one's place
            state = state | {"_iterator_finished": False}
        epoch = self.epoch if self.batches else _epoch_of(self.loader)
        counts = {"epoch": epoch, "batches": self.batches - self.ahead, "open": bool(self.batches), "notes": self.notes}
        return counts | {"exhausted": _has_ended(self), "state": state, "own": self._generators.own_states()}

    def check_state_dict(self, state: dict[str, Any]) -> str:
        return "" if "state" in state else "was saved from a loader without a state of its own"

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self.batches = state["epoch"], state["batches"]
        _set_epoch(self.loader, self.epoch)
        if state["state"] is not None:
            accessors("the loader", inner_loader(self.loader))[1](state["state"])
            self.is_waiting = self._has_begun = True
            if not state["open"]:
                self.end_epoch()
        self.is_exhausted, self.notes = state["exhausted"], state["notes"]
        self._generators.set_own_states(state["own"])


Follower = FollowedLoader | StatefulLoader


def is_stateful(loader: Any) -> bool:
    return all(hasattr(inner_loader(loader), name) for name in ("state_dict", "load_state_dict"))


def follower_of(loader: Any, *, lenient: bool = False, kind: type[FollowedLoader] = FollowedLoader) -> Follower:
    return StatefulLoader(loader) if is_stateful(loader) else kind(loader, lenient=lenient)


class Followed:
    """What the framework gets: the loader, but for its iteration."""

    def __init__(self, follower: Follower) -> None:
        self.follower = follower
        self.loader: Any = follower.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.follower)


class LateLoaders:
    """The states of loaders for evaluation, which a framework makes only when it first needs them."""

    def __init__(self) -> None:
        self._followers: dict[str, Follower] = {}
        self._waiting: dict[str, Any] = {}

    def add(self, name: str, follower: Follower) -> None:
        self._followers[name] = follower
        if name in self._waiting and not follower.check_state_dict(state := self._waiting.pop(name)):
            follower.load_state_dict(state)

    def close(self) -> None:
        for follower in self._followers.values():
            follower.close()

    def state_dict(self) -> dict[str, Any]:
        for follower in self._followers.values():
            follower.end_epoch()
        return self._waiting | {name: follower.state_dict() for name, follower in self._followers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = dict(state)
        for name, follower in self._followers.items():
            self.add(name, follower)
