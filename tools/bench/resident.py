"""The memory that a piece of work takes, as Linux counts it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def _kilobytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def with_rise_mb(work: Callable[[], T]) -> tuple[T, float]:
    """Its result, and how far this process's resident size has risen above what it was."""
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
    before = _kilobytes("VmRSS")
    return work(), (_kilobytes("VmHWM") - before) * 1024 / 1e6
