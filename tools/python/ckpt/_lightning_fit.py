"""One call of a Lightning Trainer's fit(): where it resumes, and when it saves."""

import contextlib
import os
import pathlib
import signal
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import callbacks
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from ckpt._errors import Error, printable
from ckpt._lightning_files import CheckpointIO, record_of
from ckpt._lightning_loops import Loops, around
from ckpt._lightning_pending import PendingIO, apply, carry_over, moved
from ckpt._lightning_run import LightningRun
from ckpt._meeting import all_ranks
from ckpt._settings import first_change, numbers_in
from ckpt._stopping import StopListener


def _optimizer_settings(trainer: Any) -> dict[str, Any]:
    """Those that a step would silently override."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    names = ("lr", "weight_decay", "momentum", "betas", "eps")
    return {
        f"{name} of group {place}": str(one[name]) for place, one in enumerate(groups) for name in names if name in one
    }


def _unsaved(callback: callbacks.ModelCheckpoint) -> dict[str, Any]:
    """What its own state leaves out."""
    names = ("dirpath", "_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")
    return {name: vars(callback)[name] for name in names if name in vars(callback)}


def _has_stopped_early(trainer: Any) -> bool:
    """Any other reason to stop, such as a time limit, does not outlast the process."""
    stoppers = [one for one in trainer.callbacks if isinstance(one, callbacks.EarlyStopping)]
    return bool(trainer.should_stop and any(one.stopping_reason_message for one in stoppers))


class Fit:
    """Every rank has one, and rank 0's has the run."""

    def __init__(self, trainer: Any, folder: str, options: dict[str, Any], *, allows_change: bool) -> None:
        self._trainer, self._folder, self._stack = trainer, folder, contextlib.ExitStack()
        io = trainer.strategy.checkpoint_io
        self._files = io if isinstance(io, PendingIO) else PendingIO()
        self._callbacks = [one for one in trainer.callbacks if isinstance(one, callbacks.ModelCheckpoint)]
        self._saves_each_epoch = options["save_every"] is None
        self._run: LightningRun | None = None
        self._step: str | None = None  # the file that is resumed
        self._record: dict[str, Any] = {}
        self._settings: dict[str, Any] = {}
        self._saved = self._before_batch = trainer.global_step
        self._old_folders: dict[str, str] = {}  # of the callbacks, by their keys
        self._allows_change = allows_change
        self._has_started = False
        self._has_updated = False  # in the last batch
        self._owes_a_save = False
        self._open = partial(LightningRun, folder, self._files, **options)

    def open(self) -> None:
        trainer, stack = self._trainer, self._stack
        self._stop = StopListener(frozenset([int(signal.SIGTERM)]))
        stack.callback(self._stop.close)
        self._handler = signal.getsignal(signal.SIGTERM)
        with all_ranks("Trainer.fit") as ranks:
            self._step = ranks.all_gather(ranks.agree(self._open_run))[0]
            self._record = ranks.agree(self._read_record)
        self._loops = Loops(trainer, stack, self._record["ranks"][trainer.global_rank] if self._step else None)
        around(stack, trainer.fit_loop, "run", self._run_loop)
        around(stack, trainer.fit_loop, "on_run_start", self._start)
        around(stack, trainer.fit_loop, "on_run_end", self._end)
        around(stack, trainer.fit_loop, "on_advance_end", self._after_epoch)
        around(stack, trainer.fit_loop.epoch_loop, "on_advance_end", self._after_batch)
        if self._step:
            around(stack, trainer._checkpoint_connector, "resume_start", self._read_step)
            stack.enter_context(mock.patch.object(trainer, "num_sanity_val_steps", 0))
            self._find_folders()

    def _open_run(self) -> str | None:
        if not self._trainer.is_global_zero:
            return None
        self._run = self._open()
        self._stack.enter_context(self._run)
        return self._run.newest()

    def _read_record(self) -> dict[str, Any]:
        record, size = record_of(self._step) if self._step else {}, self._trainer.world_size
        if self._step and "ranks" not in record:
            raise Error("BadUsage", "this step was not saved by ckpt.lightning.Resume.", path=self._step)
        if self._step and len(record["ranks"]) != size:
            why = f"the run was saved by {len(record['ranks'])} processes, not {size}."
            raise Error("FlagChanged", f"{why} Give another folder, and this file as ckpt_path=.", path=self._step)
        return record

    def close(self, error: BaseException | None) -> None:
        """Files that were asked for since the last step are left to the resume."""
        try:
            if error is not None and self._run:
                with contextlib.suppress(Error):
                    self._run.change_files(waits=True)
        finally:
            self._files.stop_waiting()
            self._stack.__exit__(type(error) if error else None, error, None)

    def _find_folders(self) -> None:
        """By default ModelCheckpoint's is the logger's, which is new at each start."""
        for callback in self._callbacks:
            if unsaved := self._record["checkpoints"].get(callback.state_key):
                old = str(unsaved["dirpath"])
                if callback.dirpath is None and os.path.isdir(old):
                    callback.dirpath = old
                self._old_folders[callback.state_key] = old

    def _begin_run(self, run: LightningRun) -> None:
        """In a new folder ModelCheckpoint would forget its best files, so they come along."""
        changes = self._record.get("changes", [])
        for callback in self._callbacks:
            if old := self._old_folders.get(callback.state_key):
                changes = moved(changes, old, str(callback.dirpath))
                carry_over(callback, old, changes)
        run.begin(self._saved if self._step else None, changes, self._callbacks)

    def _read_step(self, resume_start: Callable[..., None], path: Any = None, **_: Any) -> None:
        """The run's step goes before ckpt_path, so that the same call resumes after a kill."""
        connector = self._trainer._checkpoint_connector
        with mock.patch.object(self._trainer.strategy, "_checkpoint_io", CheckpointIO()):
            resume_start(self._step)
        connector._ckpt_path = path or self._step  # which ModelCheckpoint never removes
        connector._loaded_checkpoint |= self._record["exact"]
        states = connector._loaded_checkpoint["callbacks"]
        for callback in self._callbacks:
            if (key := callback.state_key) in self._old_folders and key in states:
                relocated = partial(moved, old=self._old_folders[key], new=str(callback.dirpath))
                states[key], unsaved = relocated(states[key]), relocated(self._record["checkpoints"][key])
                vars(callback).update({name: unsaved[name] for name in unsaved.keys() & _unsaved(callback).keys()})

    def check_settings(self) -> None:
        """While the optimizers are as the script has made them."""
        trainer, then = self._trainer, self._record.get("settings", {})
        owners = {"hparams": trainer.lightning_module, "datamodule": trainer.datamodule}
        script = numbers_in({name: owner.hparams for name, owner in owners.items() if owner is not None})
        now = {"optimizers": _optimizer_settings(trainer), "script": script | {"the seed": os.getenv("PL_GLOBAL_SEED")}}
        way_out = "Give a new training another folder."
        if change := first_change(then.get("optimizers", {}), now["optimizers"]):
            why = f"{change}, but the saved value would silently stay. {way_out}"
            raise Error("FlagChanged", printable(why), path=self._folder)
        if not self._allows_change and (change := first_change(then.get("script", {}), now["script"])):
            why = f"{change}, so this may be another training. {way_out} To go on all the same, give allow_change=True."
            raise Error("FlagChanged", printable(why), path=self._folder)
        self._settings = now

    def _run_loop(self, run: Callable[[], None]) -> None:
        """Of a finished run, Lightning would skip the hooks that end a training, which may yet change the weights."""
        trainer = self._trainer
        trainer.should_stop |= self._record.get("stopped_early", False)
        run()
        if self._step and not self._has_started:
            trainer.fit_loop.on_run_start()
            trainer.fit_loop.on_run_end()

    def _start(self, on_run_start: Callable[[], None]) -> None:
        trainer, files = self._trainer, self._files
        self._has_started, self._saved, self._before_batch = True, trainer.global_step, trainer.global_step
        if self._step:
            self._loops.check()
        if self._run:
            self._begin_run(self._run)
        if trainer.strategy.checkpoint_io is files:
            files.wait_for_steps(self._callbacks, self._is_next_step)
            for callback in self._callbacks:
                around(self._stack, callback, "file_exists", self._file_exists)
        # Lightning's handler would end the loop without a save, and talks to other ranks in the middle of a step.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)
        on_run_start()
        if self._step:
            self._loops.go_on(partial(trainer._checkpoint_connector.restore, trainer.ckpt_path))

    def _file_exists(self, file_exists: Callable[..., bool], path: str, trainer: Any) -> bool:
        return bool(trainer.strategy.broadcast(self._files.will_exist(path, file_exists(path, trainer))))

    def _epoch_ends(self) -> bool:
        loop = self._trainer.fit_loop.epoch_loop
        return bool(loop._is_training_done or loop.done)

    def _is_next_step(self) -> bool:
        """The module's hooks come after a callback's, and those of an epoch's end after a batch's."""
        trainer, progress = self._trainer, self._trainer.fit_loop.epoch_progress.current
        if trainer.global_step <= self._saved or progress.processed > progress.completed:
            return trainer.global_step > self._saved and self._ends_without_gradients()
        hooks = ("on_train_batch_end", "on_validation_end", "on_validation_model_train")
        may_change = self._epoch_ends() or any(is_overridden(hook, trainer.lightning_module) for hook in hooks)
        return trainer.global_step > self._before_batch and not may_change

    def _after_batch(self, on_advance_end: Callable[[Any], None], fetcher: Any) -> None:
        """A batch without an update has left gradients, which no step holds."""
        on_advance_end(fetcher)
        step = self._trainer.global_step
        self._has_updated, self._before_batch = step > self._before_batch, step
        if self._has_updated and not self._epoch_ends():
            self._between(in_epoch=True)

    def _after_epoch(self, on_advance_end: Callable[[], None]) -> None:
        on_advance_end()
        if self._ends_without_gradients():
            self._between(in_epoch=False)
        else:
            self._owes_a_save = self._saves_each_epoch

    def _ends_without_gradients(self) -> bool:
        """A module that optimises by itself may carry them into the next epoch."""
        return self._has_updated or self._trainer.lightning_module.automatic_optimization or self._is_last_epoch()

    def _is_last_epoch(self) -> bool:
        trainer = self._trainer
        return bool(
            trainer.should_stop
            or trainer.global_step == trainer.max_steps
            or trainer.current_epoch == trainer.max_epochs
        )

    def _between(self, *, in_epoch: bool) -> None:
        trainer, run, step = self._trainer, self._run, self._trainer.global_step
        is_due = self._owes_a_save or (not in_epoch and (self._saves_each_epoch or self._is_last_epoch()))
        if run:
            self._change_files(waits=False)
            if not in_epoch or self._files.asked or step % (trainer.log_every_n_steps or step + 1) == 0:
                self._log(run, step)
            is_due |= run.due(step) or bool(self._files.asked)
        stops = self._stop.requested
        if trainer.world_size > 1:
            votes = torch.tensor([float(is_due), float(stops)], device=trainer.strategy.root_device)
            is_due, stops = map(bool, trainer.strategy.reduce(votes, reduce_op="sum").tolist())
        if (is_due or stops) and step > self._saved:
            self._save(step, in_epoch=in_epoch)
        if stops:
            self._change_files(waits=True)
            trainer.strategy.barrier()
            trainer._signal_connector.received_sigterm = True
            raise SIGTERMException

    def _log(self, run: LightningRun, step: int) -> None:
        logged = self._trainer._logger_connector._callback_metrics
        if values := {name: one for name, one in logged.items() if name not in ("step", "self")}:
            run.log(step, **values)

    def _save(self, step: int, *, in_epoch: bool) -> None:
        trainer, self._saved, self._owes_a_save = self._trainer, step, False
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        with all_ranks("Trainer.fit") as ranks:
            record = {"ranks": ranks.all_gather(self._loops.state(in_epoch=in_epoch)), "settings": self._settings}
        if self._run:
            self._change_files(waits=True)
            record["checkpoints"] = {one.state_key: _unsaved(one) for one in self._callbacks}
            self._run.save_checkpoint(step, checkpoint, record | {"stopped_early": _has_stopped_early(trainer)})

    def _change_files(self, *, waits: bool) -> None:
        """A logger that uploads checkpoints has looked for them too early."""
        if self._run and self._run.change_files(waits=waits):
            for logger in self._trainer.loggers:
                for callback in self._callbacks:
                    logger.after_save_checkpoint(weakref.proxy(callback))

    def _end(self, on_run_end: Callable[[], None]) -> None:
        files = self._files
        if self._run:
            self._run.wait()
            self._change_files(waits=True)
            apply(files.asked, pathlib.Path(), healthy=True)  # no step has come for these, so none is a link
        files.stop_waiting()
        self._trainer.strategy.barrier()
        on_run_end()
