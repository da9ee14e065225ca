"""For PyTorch Lightning: `Trainer(callbacks=[ckpt.lightning.Resume("runs/a")])`.

Importing this also lets load_from_checkpoint read ckpt's files.
"""

import datetime
import os
from typing import Any

import lightning
from lightning.pytorch import callbacks, plugins

from ckpt._errors import Error
from ckpt._file import Path, check_local
from ckpt._lightning_files import CheckpointIO
from ckpt._lightning_fit import Fit
from ckpt._lightning_pending import PendingIO
from ckpt._model import class_names
from ckpt._monitoring import OnEvent
from ckpt._settings import check_version

__all__ = ["CheckpointIO", "Resume"]

_FINDERS = (callbacks.BatchSizeFinder, callbacks.LearningRateFinder)
_SHARDING = {"FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy", "XLAStrategy"}


def _check_supported(trainer: Any) -> None:
    check_version("lightning", lightning.__version__, (2, 6), 3)
    if class_names(trainer.strategy) & _SHARDING:
        why = f"a {type(trainer.strategy).__name__} saves in a way of its own, which Resume cannot follow."
        raise Error("Unsupported", why)
    if any(isinstance(one, callbacks.ModelPruning) for one in trainer.callbacks):
        raise Error("Unsupported", "ModelPruning saves the weights without their masks, so no resume could follow it.")
    if finders := [one for one in trainer.callbacks if isinstance(one, _FINDERS)]:
        raise Error(
            "Unsupported", f"a {type(finders[0]).__name__} would train a resumed model. Use a Tuner before fit."
        )


class Resume(callbacks.Callback):
    """Keeps a run in the folder, and makes fit() go on from its newest step that verifies, to the same bits.

    A step is saved in the background after each epoch, or else by `save_every`; whenever ModelCheckpoint saves; on
    SIGTERM; and at the end. ModelCheckpoint's files become verified ones. A resume with another seed or other numbers
    among the hyperparameters needs allow_change=True. The other arguments are those of ckpt.Run.
    """

    def __init__(
        self,
        folder: Path,
        keep: int | None = 2,
        *,
        keep_every: int | None = None,
        save_every: int | str | datetime.timedelta | None = None,
        on_event: OnEvent | None = None,
        buffer_bytes: int | None = None,
        allow_change: bool = False,
    ) -> None:
        check_local(folder, "the folder of Resume")
        self.folder = os.path.abspath(folder)
        self._options: dict[str, Any] = {"keep": keep, "keep_every": keep_every, "save_every": save_every}
        self._options |= {"on_event": on_event, "buffer_bytes": buffer_bytes}
        self._allows_change = allow_change
        self._fit: Fit | None = None
        self._finished_calls = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        is_tuning = any(isinstance(one, _FINDERS) and one._early_exit for one in trainer.callbacks)
        if stage == "fit" and (is_tuning or trainer.fast_dev_run):
            return
        if stage == "fit":
            _check_supported(trainer)
        if type(trainer.strategy._checkpoint_io) in (type(None), plugins.TorchCheckpointIO, CheckpointIO):
            trainer.strategy.checkpoint_io = PendingIO()
        if stage == "fit":
            # A trainer that has finished goes on from where it is with new optimizers, in a folder of its own.
            earlier = self._finished_calls = self._finished_calls if trainer.global_step else 0
            folder = os.path.join(self.folder, *([f"fit_{earlier + 1}"] if earlier else []))
            self._fit = Fit(trainer, folder, self._options, allows_change=self._allows_change)
            self._fit.open()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.check_settings()

    def _close(self, error: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        if fit:
            self._finished_calls += error is None
            fit.close(error)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}
