"""A DataLoader that skips batches without loading them, and whose workers go on drawing where they left off.

It is a copy of the user's, with a stand-in for the sampler. Each worker sends its generators along with each batch.
"""

import collections
import copy
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from ckpt._loader_generators import Draws, Generators
from ckpt._loader_order import checksum

_LOOK_AHEAD = 2  # batches that a wrapper or a framework may have taken, and not yet handed on


def is_plain(loader: Any) -> bool:
    """Whether it iterates as PyTorch's own does."""
    names = ("__iter__", "_get_iterator")
    return all(getattr(type(loader), name, None) is getattr(data.DataLoader, name) for name in names)


class Rows:
    """Stands in for the sampler. Of an epoch's batches of row numbers, it withholds the first `skip`."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self.seeding: torch.Tensor | None = None  # the generator, just before the workers' seed is drawn from it
        self.begin([], None, 0)

    def begin(self, sampler: Any, draws: Draws | None, skip: int, *, once: bool = False) -> None:
        """New workers start the sampler twice, and those that persist `once`."""
        self._sampler, self._draws, self._skip, self._once = sampler, draws, skip, once
        self._iterator: Any = None
        self.count, self.closed = 0, False
        self.first: int | None = None  # the checksum
        self.last: Any = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> "Rows":
        if self._iterator is None or not self._once:
            self._iterator = iter(self._sampler)
        if self.seeding is None:
            self.seeding = self._generator.get_state()
        return self

    def _draw(self) -> Any:
        self.last = self._draws.next(self.count, self._iterator) if self._draws else next(self._iterator)
        self.first = self.first if self.count else checksum(self.last)
        self.count += 1
        return self.last

    def skip(self) -> int:
        """Returns how many the sampler had."""
        try:
            while self.count < self._skip:
                self._draw()
        except StopIteration:
            self.closed = True
        return min(self.count, self._skip)

    def __next__(self) -> Any:
        self.skip()
        if self.closed:
            raise StopIteration
        return self._draw()


class _InWorker:
    def __init__(self, collate: Callable[[Any], Any], initialise: Callable[[int], None] | None, states: Any) -> None:
        self._collate, self._initialise, self._states = collate, initialise, states

    def initialise(self, number: int) -> None:
        if self._initialise:
            self._initialise(number)
        worker: Any = data.get_worker_info()
        self._number = number
        self._generators = Generators(lambda: {"dataset": worker.dataset, "collate_fn": self._collate})
        if number in self._states:
            self._generators.set(self._states[number])

    def collate(self, samples: Any) -> tuple[Any, int, bytes]:
        """As bytes, since each tensor would take shared memory of its own."""
        batch = self._collate(samples)
        states = self._generators.glance()
        states["global"]["torch"] = states["global"]["torch"].numpy()
        return batch, self._number, pickle.dumps(states)


class _StartingAt(_MultiProcessingDataLoaderIter):
    """Hands its first batch to the worker whose turn it is."""

    def __init__(self, loader: Any, batch: int) -> None:
        self._turns = batch % loader.num_workers
        super().__init__(loader)

    def _next_index(self) -> Any:
        while self._turns:
            self._turns -= 1
            next(self._worker_queue_idx_cycle)
        return super()._next_index()  # type: ignore[no-untyped-call]


class Workers:
    """Those of one DataLoader, from epoch to epoch. It may have none."""

    def __init__(self, loader: data.DataLoader[Any], state: dict[str, Any] | None = None) -> None:
        self._loader = loader
        self.rows = Rows(loader.generator or torch.default_generator)
        self._twin: Any = None  # while its workers persist
        self._states: dict[int, Any] = {}
        self._reports: collections.deque[tuple[int, int, bytes]] = collections.deque()
        self._started = loader.persistent_workers and loader._iterator is not None
        if state:
            self._states = dict(state["states"]) if state["count"] == loader.num_workers else {}
            self._started = loader.persistent_workers and state["seeding"] is not None
            self.rows.seeding = state["seeding"] if self._started else None

    def state(self, batches: int | None = None) -> dict[str, Any]:
        """As they were after so many batches of this epoch, or after all."""
        latest = {worker: one for number, worker, one in self._reports if batches is None or number < batches}
        states = sorted((self._states | latest).items())
        return {
            "count": self._loader.num_workers,
            "states": {worker: pickle.loads(one) if isinstance(one, bytes) else one for worker, one in states},
            "seeding": self.rows.seeding if self._started else None,
        }

    def go_on_from(self, state: dict[str, Any]) -> None:
        """From the middle of the epoch that they are about to begin."""
        self._states = dict(state["states"]) if state["count"] == self._loader.num_workers else {}

    def begin(self, loader: Any, draws: Draws | None, skip: int) -> Any:
        """The loader is this one, or a copy with another sampler. What its workers give must go through take()."""
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self.rows.begin(getattr(loader, name), draws, skip, once=self._started)
        if self._twin is not None:
            return iter(self._twin)
        twin = copy.copy(loader)
        vars(twin)[name] = self.rows
        if not twin.num_workers:
            return iter(twin)
        in_worker = _InWorker(twin.collate_fn, twin.worker_init_fn, self.state()["states"])
        twin.collate_fn, twin.worker_init_fn = in_worker.collate, in_worker.initialise
        if self._started:  # an earlier epoch has drawn their seed
            twin.generator = torch.Generator()
            if self.rows.seeding is not None:
                twin.generator.set_state(self.rows.seeding)
        iterator = _StartingAt(twin, skip)
        if twin.persistent_workers:
            twin._iterator, self._twin, self._started = iterator, twin, True
        return iterator

    def take(self, number: int, delivery: Any) -> Any:
        if not self._loader.num_workers:
            return delivery
        batch, worker, report = delivery
        self._reports.append((number, worker, report))
        if len(self._reports) > _LOOK_AHEAD:
            _, worker, report = self._reports.popleft()
            self._states[worker] = report
        return batch

    def close(self) -> None:
        """Lets go of workers that persist."""
        self._twin = None

    def end_epoch(self) -> None:
        """Workers that persist have drawn for the batches that nobody took, too."""
        self.rows.closed = True
        for delivery in self._twin._iterator if self._twin is not None else ():
            self.take(0, delivery)
        self._states = self.state()["states"] if self._started else {}
        self._reports.clear()
