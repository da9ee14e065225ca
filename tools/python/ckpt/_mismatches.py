"""The names in which a checkpoint and the live objects differ."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from ckpt._errors import Error, PartialLoadWarning, printable


@dataclass
class Mismatches:
    path: str
    strict: bool
    changed: bool = False  # whether the live objects have begun to take their states
    allows_surplus: bool = False
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    reshaped: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    advise: Callable[[], list[str]] = list  # what would mend them, in sentences

    def lacks(self, name: str) -> None:
        self._note(self.missing, name, "is missing from the checkpoint")

    def surplus(self, name: str) -> None:
        if not self.allows_surplus:
            self._note(self.unexpected, name, "is extra in the checkpoint")

    def differs(self, name: str, how: str) -> None:
        self._note(self.reshaped, name, how)

    def _note(self, names: list[str], name: str, how: str) -> None:
        names.append(name)
        self.lines.append("\n  " + printable(f"{name} {how}"))

    def refusal(self) -> Error:
        head = (
            "the checkpoint does not fit. Only load_state_dict could tell, so the objects are partly loaded:"
            if self.changed
            else "the checkpoint does not fit, and nothing was changed (strict=False loads what does):"
        )
        advice = "".join("\n" + printable(sentence) for sentence in self.advise())
        error = Error("PlanMismatch", head + "".join(self.lines) + advice, path=self.path)
        error.missing, error.unexpected, error.reshaped = self.missing, self.unexpected, self.reshaped
        return error

    def settle(self) -> None:
        """Raises or warns of what has been noted, and starts afresh."""
        if not self.lines:
            return
        if self.strict:
            raise self.refusal()
        warning = PartialLoadWarning(f"{printable(self.path)}: these were left out:" + "".join(self.lines))
        warning.missing, warning.unexpected, warning.reshaped = self.missing, self.unexpected, self.reshaped
        self.missing, self.unexpected, self.reshaped, self.lines = [], [], [], []
        warnings.warn(warning, stacklevel=3)
