"""Counts, steps and a run's rules as callers give them."""

import datetime
import operator
from typing import Any

from ckpt import _native
from ckpt._errors import Error, printable

WantedStep = int | str | None


def count(what: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if not 0 <= number < 2**64:
        raise Error("BadUsage", f"{what} is a whole number from 0 on, unlike {printable(repr(value))}.")
    return int(number)


def wanted_step(step: WantedStep) -> WantedStep:
    return step if step is None or step == "best" else count('step=, unless it is "best",', step)


def policy_of(
    keep: int | None,
    keep_every: int | None,
    keep_best: int | None,
    best: str | None,
    best_mode: str,
    save_every: int | str | datetime.timedelta | None,
    buffer_bytes: int | None,
) -> _native.Policy:
    if best_mode not in ("min", "max"):
        raise Error("BadUsage", f'best_mode= is "min" or "max", unlike {printable(repr(best_mode))}.')
    if not isinstance(best, str | None) or not (best or " ").isprintable() or (keep_best and not best):
        raise Error("BadUsage", 'best= names the number in the log that is a step\'s score, as in best="val_loss".')
    if isinstance(save_every, datetime.timedelta):
        save_every = f"{save_every.total_seconds()}s"
    if not isinstance(save_every, str):
        save_every = str(count('save_every=, unless it is a time such as "10m",', save_every or 0))
    return _native.policy(
        count("keep", keep or 0),
        count("keep_every", keep_every or 0),
        count("keep_best", int(bool(best)) if keep_best is None else keep_best),
        best or "",
        best_mode == "max",
        printable(save_every),
        None if buffer_bytes is None else count("buffer_bytes", buffer_bytes),
    )
