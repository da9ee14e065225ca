"""The processes of one job, and how they come to agree. Without torch.distributed there is just this one."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import TypeVar

from ckpt import _native
from ckpt._errors import Error
from ckpt._transport import Transport

T = TypeVar("T")


def _as_ours(error: Exception) -> Error:
    return error if isinstance(error, Error) else Error("IoError", ascii(error))


class Ranks:
    """The calls that return something, and agree(), are collective."""

    def __init__(self, rank: int = 0, size: int = 1, topic: str = "", call: str = "") -> None:
        self.rank, self.size = rank, size
        self._transport = Transport(topic, rank, size, call) if size > 1 else None
        self.native = _native.Ranks(rank, size, self._transport.carry if self._transport else lambda *_: "")

    @property
    def connected(self) -> bool:
        return self._transport is None or self._transport.connected

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    @contextlib.contextmanager
    def in_step(self, *, closes: bool = False) -> Iterator[None]:
        """Around a series of collective calls, in which the ranks agree on errors, but not on Ctrl-C or an exit."""
        try:
            yield
        except BaseException as error:
            if self._transport and not isinstance(error, Exception):
                self._transport.close() if closes else self._transport.give_up()
            raise

    def all_reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        """All ranks' values as one. `combine` joins those of two runs of ranks, the lower first. It may raise."""
        if self.size == 1:
            return value

        def on_bytes(*pickles: bytes) -> bytes:
            lower, upper = map(pickle.loads, pickles)
            try:
                failure = next((one for one in (lower, upper) if isinstance(one, Error)), None)
                return pickle.dumps(failure or combine(lower, upper))
            except Exception as error:
                return pickle.dumps(_as_ours(error))

        result: T = pickle.loads(self.native.all_reduce(pickle.dumps(value), on_bytes))
        if isinstance(result, Error):
            raise result
        return result

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return self.all_reduce([value], list.__add__)

    def meet(self, call: str, flag: bool = False) -> bool:
        """Raises on all unless all make the same call. Returns whether any has the flag."""
        if self._transport is None:
            return flag
        self._transport.calls[0], self._transport.arriving = call, True
        callers, flag = self.all_reduce(({call: self.rank}, flag), lambda a, b: (b[0] | a[0], a[1] or b[1]))
        self._transport.arriving = False
        if len(callers) > 1:
            calls = sorted((rank, one) for one, rank in callers.items())
            why = ", but ".join(f"rank {rank} has called {one}" for rank, one in calls[:2])
            way_out = "Every rank must make the same calls in the same order: put none under `if rank == 0`."
            raise Error("BadUsage", f"{why}. {way_out}", rank=calls[1][0])
        return flag

    def agree(self, action: Callable[[], T]) -> T:
        """Does the action on every rank. If it fails on any, all raise, so that none is left waiting."""
        try:
            result = action()
        except Exception as error:
            with contextlib.suppress(Error):
                self.native.agree(_as_ours(error))
            if isinstance(error, Error) and error.rank is None and self.size > 1:
                error.rank = self.rank
            raise
        self.native.agree(None)
        return result
