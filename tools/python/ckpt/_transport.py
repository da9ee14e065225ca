"""Messages between ranks, over a gloo group of our own, which never meets the job's collectives or needs a device."""

import contextlib
import datetime
import os
import time
import uuid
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


class _Follower:
    """The store may outlive the ranks, so the token there may be of a meeting that is over, or was never finished."""

    def __init__(self, store: Any, size: int, flag: bool) -> None:
        self.store, self.size, self.flag = store, size, flag
        self.token, self.counted = "", False

    def may_go(self) -> bool:
        if self.counted and self.store.check([f"{self.token}/go"]):
            return True
        if self.store.check(["token"]) and (token := self.store.get("token").decode()) != self.token:
            self.store.add(f"{token}/flags", int(self.flag))
            self.token, self.counted = token, self.store.add(f"{token}/came", 1) < self.size
        return False


def all_come(topic: str, call: str, flag: bool = False) -> tuple[str, bool]:
    """A barrier that does no harm if it fails. Returns a token that is new, and whether any rank has the flag."""
    (rank, size), store, seconds = place_in_job(), store_for(topic), timeout_seconds()
    try:
        if rank == 0:
            token = uuid.uuid4().hex
            store.set("token", token)
            if wait_until(lambda: store.add(f"{token}/came", 0) >= size - 1, seconds):
                flag = bool(store.add(f"{token}/flags", int(flag)))
                store.set(f"{token}/go", str(int(flag)))
                return token, flag
        else:
            follower = _Follower(store, size, flag)
            if wait_until(follower.may_go, seconds):
                return follower.token, store.get(f"{follower.token}/go") == b"1"
            store.add(f"{follower.token}/came", -int(follower.counted))
    except RuntimeError as error:
        raise Error("IoError", _lost(call, "the job's store", error)) from error
    why = f"rank {rank} has called {call}, and not all others did within {seconds:g} s."
    raise Error("BadUsage", f"{why} {_IF_ALIVE}", rank=rank)


_IF_ALIVE = "Unless a rank has failed, it has left out this call, which must not be under `if rank == 0`."


def _lost(call: str, whom: str, error: Exception) -> str:
    timed_out = "timed out" in str(error).lower()
    cause = f"has not answered for {timeout_seconds():g} s" if timed_out else "has ended, or has lost another"
    return f"the ranks have lost each other in {call}: {whom} {cause}."


class Transport:
    def __init__(self, topic: str, rank: int, size: int, call: str) -> None:
        """Collective. The topic is the same on all ranks, and new."""
        self.calls = [call, "a save in the background"]  # what is under way on each channel, for the messages
        self.arriving = False  # whether the others have yet to show that they make the same call
        self._group: Any = None
        self._interrupted = False
        self._unfinished: list[Any] = []  # gloo stalls at a message whose request is gone
        self._why_closed = "the ranks have parted."
        try:
            timeout = datetime.timedelta(seconds=timeout_seconds())
            self._group = dist.ProcessGroupGloo(store_for(f"{topic}/gloo"), rank, size, timeout)
        except RuntimeError as error:
            raise Error("IoError", f"{_lost(call, 'another rank', error)} {printable(str(error))}") from error

    @property
    def connected(self) -> bool:
        return self._group is not None and not self._interrupted

    def give_up(self) -> None:
        """After an interruption the ranks are out of step. A save in the background can still end."""
        self._interrupted = True

    def close(self) -> None:
        """A group that lives on into the interpreter's shutdown can abort the process."""
        self._group, self._unfinished = None, []

    def carry(self, sends: _Messages, receives: _Messages, channel: int) -> str:
        """Returns why it has failed, or nothing. After a failure the others fail too, since the group is closed."""
        group, peer = self._group, -1
        if group is None:
            return self._why_closed
        if self._interrupted and not channel:
            return "the ranks are out of step, since a call was interrupted."
        requests = []
        try:
            for start, messages in ((group.recv, receives), (group.send, sends)):
                for peer, message in messages:
                    requests.append((peer, start([torch.frombuffer(message, dtype=torch.uint8)], peer, channel)))
            for peer, request in requests:  # noqa: B007
                request.wait()
        except RuntimeError as error:
            why = _lost(self.calls[channel], f"rank {peer}", error)
            self._why_closed = f"{why} {_IF_ALIVE}" if self.arriving and not channel else why
            self.close()
            return self._why_closed
        except BaseException:
            self._unfinished += requests
            self.give_up()
            raise
        return ""
