"""Dataclasses, enums, named tuples and OmegaConf's containers as plain data, and back."""

import dataclasses
import enum
import sys
from collections.abc import Iterator
from typing import Any

from ckpt._errors import unstorable


def _is_config(kind: type) -> bool:
    return kind.__module__.startswith("omegaconf.") and kind.__name__ in ("DictConfig", "ListConfig")


def _is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) and not hasattr(kind, "state_dict")


def holds_data(kind: type) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return issubclass(kind, enum.Enum) or is_named_tuple or _is_record(kind) or _is_config(kind)


def data_of(value: Any, key: str, *, whole: bool) -> Any:
    """With `whole`, all that it takes to make the value again: a dataclass may have attributes besides its fields."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, tuple):
        return tuple(value)
    if _is_config(type(value)):
        omegaconf = sys.modules["omegaconf"]
        try:
            return omegaconf.OmegaConf.to_container(value, resolve=True)
        except omegaconf.errors.OmegaConfBaseException as error:
            raise unstorable(key, f"{' '.join(str(error).split())}.") from error
    if whole and isinstance(value, dict | list | set | int | float | str | bytes):
        raise unstorable(key, f"it is a {type(value).__qualname__}, which is more than a dataclass. Store a dict.")
    fields = {one.name: getattr(value, one.name) for one in dataclasses.fields(value) if hasattr(value, one.name)}
    return fields | (getattr(value, "__dict__", {}) if whole else {})


def class_name(kind: type) -> tuple[str, str]:
    """A worker of multiprocessing knows the script under another name."""
    return "__main__" if kind.__module__ == "__mp_main__" else kind.__module__, kind.__qualname__


def _subclasses(kind: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(kind)
    for child in reversed(children):
        yield child
        yield from _subclasses(child)


def find_class(module: str, name: str) -> type | None:
    """Among those that the program has defined: nothing is imported."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type):  # it may lie in a function
        found = next((kind for kind in _subclasses(object) if class_name(kind) == (module, name)), None)
    return found if found is not None and holds_data(found) else None


def instance_of(kind: Any, data: Any) -> Any:
    """No constructor is called, since a file chooses the class."""
    if issubclass(kind, enum.Enum):
        return kind(data)
    if issubclass(kind, tuple):
        if len(data) != len(vars(kind).get("_fields", data)):
            raise ValueError("it has other fields now")
        return tuple.__new__(kind, data)
    if _is_config(kind):
        return sys.modules["omegaconf"].OmegaConf.create(data, flags={"allow_objects": True})
    value = object.__new__(kind)
    for name, item in data.items():
        object.__setattr__(value, name, item)
    return value


_Place = tuple[Any, ...]  # the keys and positions that lead to a value


def classes_in(value: Any, place: _Place = ()) -> Iterator[tuple[_Place, str, str]]:
    """Those that a value loses as plain data."""
    if holds_data(type(value)):
        yield place, *class_name(type(value))
        value = data_of(value, "", whole=False)
    if type(value) in (dict, list, tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from classes_in(part, (*place, key)) if type(key) in (str, int) else ()


def with_classes(value: Any, classes: dict[_Place, type | None], place: _Place = ()) -> Any:
    """The way back from plain data."""
    if type(value) is dict:
        value = {key: with_classes(part, classes, (*place, key)) for key, part in value.items()}
    elif type(value) in (list, tuple):
        value = type(value)(with_classes(part, classes, (*place, key)) for key, part in enumerate(value))
    return instance_of(kind, value) if (kind := classes.get(place)) else value
