"""A run's log lines on their way out, and its events on their way to the program."""

import json
import logging
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ckpt._boxes import is_whole, local_of
from ckpt._errors import CheckpointWarning, printable, unstorable

OnEvent = Callable[[dict[str, Any]], object]

_MOST_DEPTH = 50
_logger = logging.getLogger("ckpt")
_logger.addHandler(logging.NullHandler())  # what must be seen is a warning or an exception too


def log_line(step: int, values: dict[str, Any]) -> str:
    return json.dumps({"step": step} | _plain(values, ""), separators=(",", ":"), allow_nan=False)


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _plain(value: Any, key: str, depth: int = 0) -> Any:
    """JSON has neither tensors nor NaN. Whatever is written must be read again, since a score may be in the line."""
    if depth > _MOST_DEPTH:
        raise unstorable(key[:200], f"it is nested more than {_MOST_DEPTH} deep, or contains itself.")
    if not is_whole(value):
        raise unstorable(key, "no rank has all of this DTensor. Log its full_tensor(), which every rank must call.")
    value = local_of(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        items = ((_text(str(name)), item) for name, item in value.items())
        return {name: _plain(item, f"{key}.{name}".removeprefix("."), depth + 1) for name, item in items}
    if isinstance(value, list | tuple):
        return [_plain(item, key, depth + 1) for item in value]
    if isinstance(value, int | float):
        return value if abs(value) <= sys.float_info.max else None
    if isinstance(value, str):
        return _text(value)
    if value is None:
        return None
    raise unstorable(key, f"it is a {type(value).__name__}, and a log holds numbers, text, lists and dicts.")


def tell(events: list[tuple[str, bool]], on_event: OnEvent) -> None:
    """A fault in the program's monitoring must not cost a save, so it is only a warning."""
    to_warn = []
    for line, is_warning in events:
        event = json.loads(line)
        failed = event["event"] in ("save_failed", "failed")
        level = logging.ERROR if failed else logging.WARNING if is_warning else logging.INFO
        _logger.log(level, "%s", event["message"], extra={"event": event})
        to_warn += [event["message"]] if is_warning else []
        try:
            on_event(json.loads(line))
        except Exception as error:
            to_warn.append(printable(f"on_event has raised {error!r} at the event {event['event']}."))
    for message in to_warn:
        warnings.warn(message, CheckpointWarning, stacklevel=3)
