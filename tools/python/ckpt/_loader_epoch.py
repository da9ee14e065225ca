"""One pass over a loader, and the way back into the middle of one."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from ckpt._dividing import rest_of_epoch
from ckpt._errors import Error
from ckpt._loader_generators import Draws, Generators
from ckpt._loader_order import checksum, contents_of, draws_order_at_once, inner_loader, is_stream, wrapper_names
from ckpt._loader_workers import Workers
from ckpt._transport import place_in_job


class _StandIn:
    """Takes the place of a wrapper's DataLoader while the wrapper begins an epoch."""

    def __init__(self, loader: Any, epoch: "Epoch") -> None:
        self._loader, self._epoch = loader, epoch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._epoch.begin_inner()


class Epoch:
    """It draws from the generators just when the bare loader would. `start` is an earlier state() of the same epoch.

    Without `workers` the loader has its own way to iterate, and can only be replayed.
    """

    def __init__(
        self, loader: Any, generators: Generators, workers: Workers | None, start: dict[str, Any] | None, divided: int
    ) -> None:
        self._loader, self._inner, self._generators, self._workers = loader, inner_loader(loader), generators, workers
        self._start = dict(start or {})
        self._divided = divided  # samples that another arrangement of ranks has done
        self._skip = 0
        self._is_stream = is_stream(loader)
        self._first: int | None = None  # the checksum of a stream's first batch
        # A dispatcher fetches for all ranks, and a batch ahead.
        ahead = 2 * place_in_job()[1] + 2
        prefetched = getattr(self._inner, "num_workers", 0) * (getattr(self._inner, "prefetch_factor", 0) or 0)
        self._samples = Draws(
            generators, 0 if draws_order_at_once(self._inner) else ahead + prefetched, self._start.get("samples", {})
        )
        self._fetches = Draws(generators, ahead, self._start.get("fetches", {}))

    @property
    def can_skip(self) -> bool:
        """Accelerate's dispatcher pads its last batch from its first."""
        return self._workers is not None and not self._is_stream and "slice_fn" not in vars(self._loader)

    def _marks(self) -> dict[str, Any]:
        """By which a replay is known to have taken the same way."""
        if self._is_stream or self._workers is None:
            return {"first": self._first}
        rows = self._workers.rows
        return {"first": rows.first, "drawn": rows.count, "last": checksum(rows.last)}

    def state(self) -> dict[str, Any]:
        draws = {"samples": dict(self._samples.before), "fetches": dict(self._fetches.before)}
        return self._start | self._marks() | draws

    def begin_inner(self) -> Iterator[Any]:
        if "global" in self._start:
            self._generators.set(self._start)
        else:
            self._start |= self._generators.get() | {"contents": contents_of(self._inner)}
        if self._workers is None:
            return self._fetched(iter(self._inner))
        loader = rest_of_epoch(self._inner, self._divided) if self._divided else self._inner
        return self._fetched(self._workers.begin(loader, None if self._is_stream else self._samples, self._skip))

    def _fetched(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """None stands for a batch that is skipped."""
        workers = self._workers
        if workers and self._skip:
            yield from itertools.repeat(None, workers.rows.skip())
        is_replayed = self._is_stream or not workers or self._inner is not self._loader
        is_watched = is_replayed and not (workers and self._inner.num_workers)
        for number in itertools.count(self._skip):
            try:
                batch = self._fetches.next(number, iterator) if is_watched else next(iterator)
            except StopIteration:
                return
            yield workers.take(number, batch) if workers else batch

    def _through_wrapper(self, name: str) -> Iterator[Any]:
        vars(self._loader)[name] = _StandIn(self._inner, self)
        try:
            iterator = iter(self._loader)
            first = list(itertools.islice(iterator, 1))
        finally:
            vars(self._loader)[name] = self._inner
        while first:
            yield first.pop()
        yield from iterator

    def _marked(self, iterator: Iterator[Any]) -> Iterator[Any]:
        for number, batch in enumerate(iterator):
            if number == 0 and self._is_stream:
                self._first = checksum([batch])
            yield batch

    def begin(self) -> Iterator[Any]:
        names = wrapper_names(self._loader)
        return self._marked(self._through_wrapper(names[0]) if names else self.begin_inner())

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Within, the loader draws what it drew before. Afterwards the generators are as they were."""
        self._samples.replaying = self._fetches.replaying = True
        with self._generators.preserved():
            yield
        self._samples.replaying = self._fetches.replaying = False

    def go_on(self, batches: int, again: int, *, skips: bool) -> Iterator[Any]:
        """After so many batches, of which the last `again` are given once more."""
        self._skip = batches - again if skips else 0
        then = dict(self._start)
        with self.replaying():
            iterator = self.begin()
            last = collections.deque(enumerate(itertools.islice(iterator, batches), 1), max(again, 1))
        if not last or last[-1][0] < batches:
            raise Error("DataChanged", f"the loader has fewer than the {batches} batches that were done.")
        self._check(then)
        return itertools.chain((last.popleft()[1] for _ in range(again)), iterator)

    def _check(self, then: dict[str, Any]) -> None:
        now = self._marks() | {"contents": contents_of(self._inner)}
        keys = ["first", "contents", *(["last"] if now.get("drawn") == then.get("drawn") else [])]
        if any(then.get(key) not in (None, now.get(key)) for key in keys):
            why = "the loader begins its epoch otherwise than before, so rows would be repeated or missed."
            way_out = "Draw its order from a seeded generator, or set `loader.batches = 0` to start the epoch again."
            raise Error("DataChanged", f"{why} {way_out}")
