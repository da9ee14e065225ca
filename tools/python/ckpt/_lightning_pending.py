"""ModelCheckpoint's files, which change only together with a step of the run.

A step records the files that were asked for or dropped since the one before, and these changes are made once it is
committed, or by a resume. So the files always match the callbacks' state in the newest step. A file that holds what
the step holds is a hard link to it, and so costs no time. Any other is written at once, under a hidden name.
"""

import os
import pathlib
import shutil
from collections.abc import Callable
from typing import Any

from lightning.pytorch import plugins
from lightning.pytorch.callbacks import ModelCheckpoint

from ckpt._file import Path, sync_folder
from ckpt._lightning_files import CheckpointIO, write

_HIDDEN = ".{}.ckpt-pending"
_LINK, _REMOVE = "link", "remove"
Change = tuple[str, str]  # a path, and one of the above or the hidden name beside it


def _link(step: pathlib.Path, path: pathlib.Path) -> None:
    if path.exists() and path.samefile(step):
        return
    hidden = path.with_name(_HIDDEN.format(path.name))
    hidden.unlink(missing_ok=True)
    try:
        os.link(step, hidden)
    except OSError:  # another file system
        with open(step, "rb") as source, open(hidden, "wb") as copy:
            shutil.copyfileobj(source, copy, 2**24)
            copy.flush()
            os.fsync(copy.fileno())
    hidden.replace(path)


def apply(changes: list[Change], step: pathlib.Path, *, healthy: bool) -> None:
    """It may be repeated. An unhealthy step takes no file's place."""
    last = dict(changes)
    for name, how in sorted(changes, key=lambda change: change[1] == _REMOVE):
        path = pathlib.Path(name)
        is_wanted = last[name] == how and (healthy or not path.exists())
        if how == _REMOVE and is_wanted:
            path.unlink(missing_ok=True)
        elif how == _LINK and is_wanted:
            path.parent.mkdir(parents=True, exist_ok=True)
            _link(step, path)
        elif how not in (_LINK, _REMOVE) and (hidden := path.with_name(how)).exists():
            hidden.replace(path) if is_wanted else hidden.unlink()
    for folder in filter(os.path.isdir, set(map(os.path.dirname, last))):
        sync_folder(folder)


def moved(value: Any, old: str, new: str) -> Any:
    """With the paths in one folder changed to another."""
    if isinstance(value, dict):
        return {moved(key, old, new): moved(part, old, new) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(moved(part, old, new) for part in value)
    return new + value[len(old) :] if isinstance(value, str) and f"{value}/".startswith(f"{old}/") else value


def carry_over(callback: ModelCheckpoint, old: str, changes: list[Change]) -> None:
    """Links its files into its new folder. The old one may be another program's by now, so nothing there changes."""
    hidden = [os.path.join(os.path.dirname(path), how) for path, how in changes if how not in (_LINK, _REMOVE)]
    for path in filter(None, [callback.best_model_path, callback.last_model_path, *callback.best_k_models, *hidden]):
        if not os.path.exists(path) and os.path.isfile(before := moved(path, str(callback.dirpath), old)):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            _link(pathlib.Path(before).resolve(), pathlib.Path(path))


def redo(changes: list[Change], step: pathlib.Path | None, callbacks: list[ModelCheckpoint]) -> None:
    """At a start. It touches only the callbacks' own folders, and clears what a later, lost step has left there."""
    folders = [
        pathlib.Path(one.dirpath).absolute() for one in callbacks if one.dirpath and "://" not in str(one.dirpath)
    ]
    if step:
        inside = [change for change in changes if any(map(pathlib.Path(change[0]).is_relative_to, folders))]
        apply([change for change in inside if ".." not in pathlib.Path(change[0]).parts], step, healthy=True)
    for left in (path for folder in folders for path in folder.glob(_HIDDEN.format("*"))):
        left.unlink(missing_ok=True)


class PendingIO(CheckpointIO):
    def __init__(self) -> None:
        self.stop_waiting()

    def wait_for_steps(self, callbacks: list[ModelCheckpoint], is_next_step: Callable[[], bool]) -> None:
        """From now on the files of these callbacks do. The function says whether the next step will have the weights
        and the optimizer state of this moment."""
        self.callbacks, self.is_next_step = callbacks, is_next_step
        self.asked: list[Change] = []  # since the last step
        self.saved: list[Change] = []  # with the step that is on its way
        self.as_asked: dict[str, Any] = {}  # how far the loops were, as a linked file is to tell it

    def stop_waiting(self) -> None:
        self.wait_for_steps([], bool)

    def _is_theirs(self, path: str) -> bool:
        return any(path in (one.best_model_path, one.last_model_path, *one.best_k_models) for one in self.callbacks)

    def will_exist(self, path: str, exists: bool) -> bool:
        how = dict(self.saved + self.asked).get(os.path.abspath(path))
        return exists if how is None else how != _REMOVE

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None) -> None:
        if "://" in str(path):
            plugins.TorchCheckpointIO().save_checkpoint(checkpoint, str(path), storage_options)
        elif not self._is_theirs(str(path)):
            super().save_checkpoint(checkpoint, path, storage_options)
        elif "optimizer_states" in checkpoint and self.is_next_step():
            pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
            self.asked.append((os.path.abspath(path), _LINK))
            self.as_asked = {key: checkpoint[key] for key in ("epoch", "loops")}
        else:
            hidden = _HIDDEN.format(f"{os.path.basename(path)}.{checkpoint['global_step']}.{len(self.asked)}")
            write(checkpoint, pathlib.Path(path).with_name(hidden))
            self.asked.append((os.path.abspath(path), hidden))

    def load_checkpoint(self, path: Path, map_location: Any = None, weights_only: bool | None = None) -> Any:
        """The script has given no plugin, so a file of torch.save is read as Lightning reads it."""
        return plugins.TorchCheckpointIO().load_checkpoint(str(path), weights_only=weights_only)

    def remove_checkpoint(self, path: Path) -> None:
        if "://" in str(path):
            plugins.TorchCheckpointIO().remove_checkpoint(str(path))
        elif self.callbacks:
            self.asked.append((os.path.abspath(path), _REMOVE))
        else:
            super().remove_checkpoint(path)
