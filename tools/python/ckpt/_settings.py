"""What tells another training in the same folder from the same one, started again."""

import re
from collections.abc import Mapping
from typing import Any

from ckpt._errors import Error
from ckpt._instances import data_of, holds_data

# These say how long to train and on what machine, so a script may change them between starts.
_FREE = re.compile(r".*(epochs|max_steps|total_steps|workers?|devices|num_proc|port)")
_MOST_DEPTH = 8


def numbers_in(value: Any, path: str = "", depth: int = 0) -> dict[str, str]:
    """By their paths. Text is left out, since paths and names often have the time in them."""
    if type(value) in (int, float) and not _FREE.fullmatch(path):
        return {path: repr(value)}
    if holds_data(type(value)):
        try:
            value = data_of(value, path, whole=False)
        except Error:
            return {}
    if depth > _MOST_DEPTH or not isinstance(value, Mapping | list | tuple):
        return {}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {
        name: one
        for key, part in parts
        for name, one in numbers_in(part, f"{path}.{key}".lstrip("."), depth + 1).items()
    }


def first_change(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Of those that both have: another version of a library may have others."""
    return next(
        (f"{name} was {then[name]} and is {now[name]}" for name in then if now.get(name, then[name]) != then[name]), ""
    )


def check_version(name: str, version: str, first: tuple[int, int], next_major: int) -> None:
    """An adapter follows a framework's loop closely, so it takes only the versions that it is known to fit."""
    if not first <= tuple(map(int, re.findall(r"[0-9]+", version)[:2])) < (next_major,):
        known = f"{first[0]}.{first[1]} and later, below {next_major}"
        raise Error("Unsupported", f"a resume could go wrong with {name} {version}: ckpt knows {known}.")
