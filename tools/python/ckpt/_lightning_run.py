"""A run of Lightning's checkpoints. As in Lightning, rank 0 alone writes."""

import pathlib
from typing import Any

from ckpt._file import Path
from ckpt._lightning_files import draft_of
from ckpt._lightning_pending import Change, PendingIO, apply, redo
from ckpt._ranks import Ranks
from ckpt._run import Run
from ckpt._steps import step_name
from ckpt._tensors import Draft

_APPLIED = ".applied"  # has the number of the last step whose changes to ModelCheckpoint's files are durable


class LightningRun(Run):
    _join_ranks = staticmethod(Ranks)

    def __init__(self, folder: Path, files: PendingIO, **options: Any) -> None:
        super().__init__(folder, **options)
        self._path, self._files = pathlib.Path(folder), files
        self._last = 0
        self._unhealthy: set[int] = set()

    def _hear(self, event: dict[str, Any]) -> None:
        if event["event"] == "unhealthy":
            self._unhealthy.add(event["step"])
        super()._hear(event)

    def newest(self) -> str | None:
        """The step that begin() will go back to."""
        with self._call("resume"):
            found = self._survey()
            return None if found is None else str(self._path / pathlib.Path(found.path).name)

    def begin(self, step: int | None, changes: list[Change], callbacks: list[Any]) -> None:
        """The step's changes are made, unless they have been: a later training may have changed the files since."""
        with self._call("resume"):
            self._begin()
        is_applied = (self._path / _APPLIED).exists() and (self._path / _APPLIED).read_text() == str(step)
        redo(changes, None if step is None or is_applied else self._path / step_name(step), callbacks)
        (self._path / _APPLIED).write_text(str(step))

    def save_checkpoint(self, step: int, checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
        """The changes of the step before must have been made."""
        files = self._files

        def make_draft() -> Draft:
            exact = {key: checkpoint[key] for key in files.as_asked}
            draft = draft_of(checkpoint | files.as_asked, record | {"exact": exact, "changes": files.asked})
            draft.manifest.step = step
            return draft

        self._save(step, make_draft)
        self._last, files.saved, files.asked, files.as_asked = step, files.asked, [], {}

    def change_files(self, *, waits: bool) -> bool:
        """Those of the last step, if it is committed. Returns whether there were any."""
        if not self._files.saved:
            return False
        with self._call("wait"):
            if waits:
                self._finish_save()
            if not self._collect(0):
                return False
        changes, self._files.saved = self._files.saved, []
        apply(changes, self._path / step_name(self._last), healthy=self._last not in self._unhealthy)
        (self._path / _APPLIED).write_text(str(self._last))
        return True
