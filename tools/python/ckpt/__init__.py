"""Verified checkpoints: what loads is what was saved, and a killed run goes on as if it never was.

`open`, `validate`, `steps` and `follow` need only NumPy. The rest imports PyTorch when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

from ckpt._errors import CheckpointWarning, Error, PartialLoadWarning
from ckpt._file import File, open, validate
from ckpt._native import VERSION
from ckpt._steps import Step, follow, steps

if TYPE_CHECKING:
    from ckpt._io import load, save
    from ckpt._loader import ResumableLoader
    from ckpt._pickled import Pickled
    from ckpt._run import Run

__version__ = VERSION
__all__ = [
    "CheckpointWarning",
    "Error",
    "File",
    "PartialLoadWarning",
    "Pickled",
    "ResumableLoader",
    "Run",
    "Step",
    "follow",
    "load",
    "open",
    "save",
    "steps",
    "validate",
]

_NEEDS_TORCH = {"load": "_io", "save": "_io", "Pickled": "_pickled", "ResumableLoader": "_loader", "Run": "_run"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("accelerate", "dcp", "lightning", "transformers"):
            return importlib.import_module(f"ckpt.{name}")
        if name not in _NEEDS_TORCH:
            raise AttributeError(f"module 'ckpt' has no attribute {name!r}")
        return getattr(importlib.import_module(f"ckpt.{_NEEDS_TORCH[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
