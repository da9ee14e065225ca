"""What goes wrong, and what is only worth telling."""

from collections.abc import Sequence


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class Error(Exception):
    """Any refusal. `code` is one of specs/codes.md, such as "DigestMismatch".

    A "PlanMismatch" has the names that do not fit in `missing` (from the checkpoint), `unexpected` (in the checkpoint)
    and `reshaped` (there, but of another shape or kind). In a collective call, `rank` is the one that met the problem.
    """

    missing: Sequence[str] = ()
    unexpected: Sequence[str] = ()
    reshaped: Sequence[str] = ()

    def __init__(
        self,
        code: str,
        message: str,
        name: str | None = None,
        field: str | None = None,
        offset: int | None = None,
        path: str | None = None,
        rank: int | None = None,
    ) -> None:
        super().__init__(code, message, name, field, offset, path, rank)
        self.code = code
        self.message = message
        self.name = name
        self.field = field
        self.offset = offset
        self.path = path
        self.rank = rank

    def __str__(self) -> str:
        return (f"{printable(self.path)}: " if self.path else "") + f"{self.code}: {self.message}"


class CheckpointWarning(UserWarning):
    """A step was skipped, a save was tried again, or a saved state is unhealthy."""


class PartialLoadWarning(CheckpointWarning):
    """What a load with strict=False left out, with the same lists as an Error."""

    missing: Sequence[str] = ()
    unexpected: Sequence[str] = ()
    reshaped: Sequence[str] = ()


def unstorable(key: str, why: str) -> Error:
    return Error("InvalidValue", f"{printable(key) or 'the value'} cannot be stored: {why}", key)
