"""Looking at a run from outside, beside its writer."""

import json
import math
import os
import pathlib
import re
import time
import warnings
from collections.abc import Iterator
from typing import Any

from ckpt import _native
from ckpt._arguments import count
from ckpt._errors import CheckpointWarning, Error, printable
from ckpt._file import Path, absolute

_POLL_SECONDS = (0.05, 2.0)  # the shortest and the longest pause


class Step(int):
    """A step's number, with what `ckpt list` says of it."""

    step: int
    path: Any  # a pathlib.Path, or in a bucket the URL as text
    bytes: int
    time: float | None  # when it was written, as time.time() counts
    health: str  # "healthy", "unhealthy", "damaged", "unmarked" or "unreadable"
    scores: dict[str, float | None]  # all that the log has for it
    kept: list[str]  # why


def step_name(step: int) -> str:
    return f"step_{step:08}.ckpt"


def numbered(folder: pathlib.Path, prefix: str) -> list[tuple[int, pathlib.Path]]:
    """A framework's folders of checkpoints, oldest first."""
    matches = ((re.fullmatch(f"{prefix}([0-9]+)", path.name), path) for path in folder.glob(f"{prefix}*"))
    return sorted((int(match[1]), path) for match, path in matches if match and path.is_dir())


def _step_of(folder: Path, entry: dict[str, Any]) -> Step:
    step = Step(entry["step"])
    path = os.path.join(
        os.fsdecode(folder), os.path.basename(entry["path"])
    )  # JSON has no room for a name that is not text
    vars(step).update(entry, path=path if _native.is_url(path) else pathlib.Path(path))
    return step


def steps(folder: Path) -> list[Step]:
    """The steps of a run, oldest first. It takes no lock and reads no tensor."""
    return [_step_of(folder, entry) for entry in json.loads(_native.inventory(folder))["steps"]]


def _hold(folder: str, number: int) -> _native.Hold | None:
    """None if the step has been pruned meanwhile, or is damaged."""
    try:
        return _native.hold(folder, number)
    except Error as error:
        if error.code in (
            "PermissionDenied",
            "IoError",
            "OutOfMemory",
            "NewerVersion",
            "NewerFeature",
            "NoSuchBucket",
            "WrongRegion",
            "ClockSkew",
        ):
            raise
        if error.code != "NotFound":
            warnings.warn(f"Skipped step {number}: {error}", CheckpointWarning, stacklevel=3)
        return None


def follow(folder: Path, *, after: int | None = None, timeout: float | None = None) -> Iterator[Step]:
    """Yields each usable step of a run once, oldest first, and waits for more. Those up to `after` are left out.

    In a folder, the writer does not prune a step until the next one is asked for. A step that was pruned before its
    turn is missed, and one that is saved anew after a rollback comes again. It ends once the run has finished or, with
    a `timeout`, once no step has come for so many seconds.
    """
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise Error("BadUsage", f"timeout= is a number of seconds, unlike {printable(repr(timeout))}.")
    first = 0 if after is None else count("after=", after) + 1
    return _follow(absolute(folder), first, timeout)


def _follow(folder: str, first: int, timeout: float | None) -> Iterator[Step]:
    seen: set[tuple[int, str]] = set()
    idle_since = time.monotonic()
    while True:
        finished = timeout is None and _native.has_finished(folder)  # asked first, so that no last step is missed
        new = [commit for commit in _native.commits(folder) if commit[0] >= first and commit not in seen]
        listed = {int(step): step for step in steps(folder)} if new else {}
        for commit in new:
            if commit[0] in listed and (hold := _hold(folder, commit[0])):
                try:
                    yield listed[commit[0]]
                finally:
                    hold.release()
                idle_since = time.monotonic()
            seen.add(commit)
        if new:
            continue
        idle = time.monotonic() - idle_since
        left = math.inf if timeout is None else timeout - idle
        if finished or left <= 0:
            return
        time.sleep(min(max(idle / 10, _POLL_SECONDS[0]), _POLL_SECONDS[1], left))
