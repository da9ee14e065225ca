"""Messages between ranks, over a gloo group of our own, which never meets the job's collectives or needs a device."""

import contextlib
import datetime
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ckpt._errors import Error, printable

_Messages = list[tuple[int, bytearray]]
_forked_from: Any = None  # the job's group at a fork, whose sockets are the parent's


def _note_fork() -> None:
    global _forked_from
    _forked_from = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


os.register_at_fork(after_in_child=_note_fork)


def is_in_a_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.group.WORLD is not _forked_from


def place_in_job() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if is_in_a_group() else (0, 1)


def timeout_seconds() -> float:
    """How long a rank waits for another: CKPT_TIMEOUT, or else as long as the job's own collectives do."""
    if (given := os.environ.get("CKPT_TIMEOUT")) is not None:
        if not (given.isascii() and given.isdigit() and int(given)):
            raise Error("BadUsage", f'CKPT_TIMEOUT is a whole number of seconds, unlike "{printable(given)}".')
        return min(int(given), 2**31)
    world: Any = dist.group.WORLD
    with contextlib.suppress(AttributeError, LookupError, RuntimeError):  # not every backend tells
        return float(world._get_backend(world._device_types[0]).options._timeout.total_seconds())
    return 1800


def store_for(topic: str) -> Any:
    """A corner of the store through which the job's ranks have found each other."""
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore(f"ckpt/{topic}", c10d._get_default_store())


def wait_until(done: Callable[[], bool], seconds: float) -> bool:
    """It asks less often as time goes on, since all ranks ask one store."""
    began = time.monotonic()
    while not done():
        if (waited := time.monotonic() - began) > seconds:
            return False
        time.sleep(min(waited / 8 + 0.0005, 0.5))
    return True


def all_come(topic: str, size: int, call: str) -> None:
    """A barrier that does no harm if it fails: the rank takes back its arrival."""
    store, seconds = store_for(topic), timeout_seconds()
    try:
        store.add("came", 1)
        if wait_until(lambda: store.add("came", 0) >= size, seconds):
            return
        others = store.add("came", -1)
    except RuntimeError as error:
        raise Error("IoError", _lost(call, "the job's store", error)) from error
    why = f"{others + 1} of the {size} ranks have called {call}, and the others did not within {seconds:g} s."
    raise Error("BadUsage", f"{why} {_EVERY_RANK}", rank=place_in_job()[0])


_EVERY_RANK = "Every rank must make this call: do not put it under `if rank == 0`."


def _lost(call: str, whom: str, error: Exception) -> str:
    cause = "has timed out" if "timed out" in str(error).lower() else "has ended"
    return f"the ranks have lost each other in {call}: the wait for {whom} {cause}."


class Transport:
    def __init__(self, topic: str, rank: int, size: int, call: str) -> None:
        """Collective. The topic is the same on all ranks, and new."""
        self.calls = [call, "a save in the background"]  # what is under way on each channel, for the messages
        self.arriving = False  # whether the others have yet to show that they make the same call
        self._seconds = timeout_seconds()
        self._group: Any = None
        self._why_closed = "the ranks have parted."
        try:
            timeout = datetime.timedelta(seconds=self._seconds)
            self._group = dist.ProcessGroupGloo(store_for(f"{topic}/gloo"), rank, size, timeout)
        except RuntimeError as error:
            raise Error("IoError", f"{_lost(call, 'the others', error)} {printable(str(error))}") from error

    @property
    def connected(self) -> bool:
        return self._group is not None

    def close(self) -> None:
        """A group that lives on into the interpreter's shutdown can abort the process."""
        self._group = None

    def carry(self, sends: _Messages, receives: _Messages, channel: int) -> str:
        """Returns why it has failed, or nothing. After a failure the others fail too, since the group is closed."""
        group, peer = self._group, -1
        if group is None:
            return self._why_closed
        try:
            requests = []
            for start, messages in ((group.recv, receives), (group.send, sends)):
                for peer, message in messages:
                    requests.append((peer, start([torch.frombuffer(message, dtype=torch.uint8)], peer, channel)))
            for peer, request in requests:  # noqa: B007
                request.wait()
        except RuntimeError as error:
            why = _lost(self.calls[channel], f"rank {peer}", error)
            why += f" A rank has died, or has not answered for {self._seconds:g} s."
            self._why_closed = f"{why} {_EVERY_RANK}" if self.arriving and not channel else why
            self.close()
            return self._why_closed
        return ""
