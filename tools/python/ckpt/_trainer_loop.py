"""One pass of a Hugging Face Trainer through its training loop, from a step and to further ones.

The Trainer asks for a save before it has ended an epoch, and resumes after that end. So a save that falls on an epoch's
last step, or on the training's, waits until all that belongs to the step has happened.
"""

import contextlib
import json
import pathlib
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers

from ckpt._errors import Error
from ckpt._following import Followed, Follower, LateLoaders, RestartedLoader, follower_of
from ckpt._loader_order import length
from ckpt._objects import global_generators, set_global_generators
from ckpt._trainer_callbacks import First, Last
from ckpt._trainer_state import callback_settings, gather_files, restore_callbacks, write_files
from ckpt._trainer_steps import SCORE, TrainerSteps


class _Ignored(RestartedLoader):
    """For ignore_data_skip, it takes any state and keeps none."""

    def check_state_dict(self, state: dict[str, Any]) -> str:
        return ""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _TrainLoader(Followed):
    epochs_uncounted = 0  # the Trainer resumes a loader without a length as if it were in its first epoch

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(epoch + self.epochs_uncounted)


class Training:
    """`extra` is that of the step to resume, if any."""

    def __init__(
        self,
        trainer: Any,
        steps: TrainerSteps,
        settings: dict[str, Any],
        extra: dict[str, Any] | None,
        save_as_usual: Callable[[], object],
    ) -> None:
        self._trainer, self.steps, self._settings, self._save_as_usual = trainer, steps, settings, save_as_usual
        self._extra = extra or {}
        self.resumes_a_step = extra is not None
        self._knows_position = "files" in self._extra  # which a step of format version 1 does not
        self.loss_sum: Any = self._extra.get("loss_sum", 0.0)  # over all steps, and with each start's
        self._loader: _TrainLoader | None = None
        self.eval_loaders = LateLoaders()
        self._generators: dict[str, Any] | None = None  # of the step
        self._saved = json.loads(extra["trainer_state"])["global_step"] if extra else 0
        self._best_step: int | None = self._extra.get("best_step")
        self.stopped_early = self._extra.get("stopped_early") == callback_settings(trainer)  # on an evaluation
        self.stopped_by_signal = False
        self.epoch_has_ended = False
        self.was_stopping = False  # before the evaluation that is under way
        self._restores_arguments = trainer.args.restore_callback_states_from_checkpoint
        self._asked = False  # for a save, by the Trainer
        self._until_begun = contextlib.ExitStack()
        self._until_first_step = contextlib.ExitStack()
        self._after_summary = contextlib.ExitStack()

    def enter(self, stack: contextlib.ExitStack, usual: str | None) -> str | None:
        """Returns the folder from which the Trainer is to resume. `usual` is a checkpoint of the usual Trainer's."""
        trainer, callbacks = self._trainer, self._trainer.callback_handler.callbacks
        # A save in the middle of a step could not be resumed, and SIGTERM is heeded here anyway.
        aside = [one for one in callbacks if type(one).__name__ == "JITCheckpointCallback"]
        first, last = First(self), Last(self)
        callbacks[:] = [first, *(one for one in callbacks if one not in aside), last]
        stack.callback(callbacks.extend, aside)
        stack.callback(lambda: [callbacks.remove(one) for one in (first, last)])
        stack.enter_context(self._until_begun)
        stack.enter_context(self._after_summary)
        # On the object, since a subclass may override these without calling ours.
        stack.enter_context(
            mock.patch.object(trainer, "get_train_dataloader", partial(self._follow, trainer.get_train_dataloader))
        )
        stack.enter_context(mock.patch.object(trainer, "training_step", partial(self._add_loss, trainer.training_step)))
        stack.enter_context(self._until_first_step)
        if not self._extra and not usual:
            return None
        self._until_begun.enter_context(
            mock.patch.object(trainer.args, "restore_callback_states_from_checkpoint", False)
        )
        for owner, name, value in (
            (trainer.args, "eval_on_start", False),
            (transformers.trainer, "skip_first_batches", self._skip),
        ):
            self._until_first_step.enter_context(mock.patch.object(owner, name, value))
        if usual:
            return usual
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        write_files(self._extra, folder)
        return folder

    def _add_loss(self, training_step: Callable[..., Any], *args: Any, **options: Any) -> Any:
        loss = training_step(*args, **options)
        self.loss_sum = self.loss_sum + loss.detach().float().nan_to_num(0, 0, 0)
        return loss

    def _follow(self, get_train_dataloader: Callable[[], Any]) -> Any:
        loader = get_train_dataloader()
        if self._loader is not None:  # a callback has asked for one
            return loader
        ignores = self._trainer.args.ignore_data_skip
        self._loader = _TrainLoader(_Ignored(loader, lenient=True) if ignores else follower_of(loader))
        return self._loader

    @property
    def _follower(self) -> Follower:
        if self._loader is None:
            raise Error("Unsupported", "this Trainer trains without get_train_dataloader(), so no resume could follow.")
        return self._loader.follower

    def _objects(self, *, with_loader: bool = True) -> dict[str, Any]:
        """TRL's reference model changes only with sync_ref_model."""
        trainer = self._trainer
        objects = {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        if getattr(trainer.args, "sync_ref_model", False) and with_loader:
            objects["ref_model"] = getattr(trainer, "ref_model", None)
        return objects | ({"loader": self._follower} if with_loader else {})

    @property
    def usual_folder(self) -> pathlib.Path:
        return self.steps.folder / f"checkpoint-{self._trainer.state.global_step}"

    def has_nothing_to_do(self, max_steps: int) -> bool:
        is_finished = bool(self._extra) and (self._saved >= max_steps or self.stopped_early)
        if self._extra.get("model_only") and not is_finished:
            why = "with save_only_model, this finished run has kept no optimizer to go on with."
            way_out = "Load its model, and train that in another output_dir."
            raise Error("NoUsableStep", f"{why} {way_out}", path=str(self.steps.folder))
        return is_finished

    @property
    def is_finished(self) -> bool:
        return bool(self._trainer.state.global_step >= self._trainer.state.max_steps or self.stopped_early)

    @property
    def is_at_an_epochs_end(self) -> bool:
        return float(self._trainer.state.epoch or 0).is_integer()

    @property
    def stops_within_an_epoch(self) -> bool:
        return self.stopped_by_signal and not (self.is_at_an_epochs_end or self.is_finished)

    def begin(self) -> None:
        trainer, state, steps = self._trainer, self._trainer.state, self.steps
        trainer.callback_handler.train_dataloader = self._follower.loader
        if not self._extra:
            steps.start_over(trainer.model_wrapped)
        elif state.global_step != self._saved:
            raise Error("Unsupported", "this version of transformers has not taken up the saved trainer_state.json.")
        else:
            objects = self._objects(with_loader=self._knows_position)
            steps.resume(trainer.model_wrapped, trainer.optimizer, objects, elastic=trainer.args.ignore_data_skip)
            self._generators = global_generators()
            self.eval_loaders.load_state_dict(self._follower.notes.get("eval_loaders", {}))
            trainer.objective = self._extra.get("objective")
        self._until_begun.close()
        if state.global_step:
            self._take_up(state)

    def _take_up(self, state: Any) -> None:
        trainer, steps = self._trainer, self.steps
        state.compute_steps(trainer.args, state.max_steps)  # the script's intervals, not the saved ones
        restore_callbacks(trainer, with_arguments=self._restores_arguments)
        if self._best_step is not None:
            state.best_model_checkpoint = steps.path_of(self._best_step)
        if self._loader is not None and length(self._loader) is None:
            self._loader.epochs_uncounted = self._follower.epoch
        for line in state.log_history:
            steps.log(line["step"], line)
        if self._extra and trainer.args.save_only_model:
            if self._best_step == self._saved:
                self.log({SCORE: state.best_metric})
            steps.save_model(self._saved, trainer.model_wrapped, self._extra, frozen=self._keeps_frozen)

    def begin_epoch(self) -> None:
        """Callbacks see an epoch begin again if it is resumed, and must then draw what they drew before."""
        self.save_if_wanted()
        self.epoch_has_ended, notes = False, self._follower.notes
        if self._follower.is_waiting and "epoch_start" in notes:
            set_global_generators(notes["epoch_start"])
        notes["epoch_start"] = global_generators()

    def restore_generators(self) -> None:
        if self._generators:
            set_global_generators(self._generators)

    def _skip(self, loader: Any, batches: int = 0) -> Any:
        """In the place of Accelerate's skip_first_batches, whose loader would draw its order anew."""
        follower = self._follower
        if not self._knows_position:
            follower.skip(batches)
        elif length(loader) is not None and follower.batches != batches:
            why = f"the step was saved after {follower.batches} batches of its epoch, but the Trainer counts {batches}."
            raise Error("DataChanged", f"{why} Give ignore_data_skip=True to begin the epoch again.")
        if follower.is_waiting:
            self.restore_generators()
        return loader

    def note_step(self) -> None:
        self._until_first_step.close()
        if self.steps.run.stop_requested:
            self.stopped_by_signal = True

    def log(self, values: dict[str, Any]) -> None:
        self.steps.log(self._trainer.state.global_step, values)

    @property
    def _keeps_frozen(self) -> bool:
        """The base of a PEFT model is left out."""
        return not hasattr(self._trainer.accelerator.unwrap_model(self._trainer.model), "peft_config")

    def ask_for_save(self) -> None:
        state, self._asked = self._trainer.state, True
        if state.best_global_step == state.global_step:
            self._best_step = state.global_step
            state.best_model_checkpoint = self.steps.path_of(state.global_step)

    def save_if_wanted(self, *, at_the_end: bool = False) -> None:
        trainer, state = self._trainer, self._trainer.state
        finishes = at_the_end and self.is_finished and trainer.args.save_strategy != "no"
        if self._asked:
            self.ask_for_save()  # an evaluation may have come since
        asked, self._asked = self._asked, False
        if state.global_step <= self._saved or not (asked or finishes or self.stopped_by_signal):
            return
        self._saved = state.global_step
        if self.epoch_has_ended and (self.is_at_an_epochs_end or not at_the_end):
            self._follower.end_epoch()
        if self._best_step == self._saved or (asked and trainer.args.save_strategy == "best"):
            self.log({SCORE: state.best_metric})
        extra = self._settings | gather_files(trainer, self._save_as_usual) | {"best_step": self._best_step}
        self._follower.notes["eval_loaders"] = self.eval_loaders.state_dict()
        extra["loss_sum"] = self._mean_of_ranks(self.loss_sum)
        extra |= {"stopped_early": self.stopped_early and callback_settings(trainer), "finished": self.is_finished}
        extra |= {"objective": getattr(trainer, "objective", None)} if state.is_hyper_param_search else {}
        self.steps.save(
            self._saved, trainer.model_wrapped, trainer.optimizer, self._objects(), extra, frozen=self._keeps_frozen
        )

    def _mean_of_ranks(self, value: Any) -> float:
        accelerator = self._trainer.accelerator
        return float(accelerator.gather(torch.as_tensor(value, device=accelerator.device).reshape(-1)).mean())

    def sum_up(self, summary: dict[str, Any]) -> None:
        """The Trainer would average only this start's losses, and then remove every checkpoint but its best."""
        self.end()
        if "loss_sum" in self._extra:
            summary["train_loss"] = self._mean_of_ranks(self.loss_sum) / self._trainer.state.global_step
        if self._best_step is not None:
            self._after_summary.enter_context(mock.patch.object(self._trainer.args, "save_total_limit", None))

    def end(self) -> None:
        """On return the best step can be read."""
        self.save_if_wanted(at_the_end=True)
        self.steps.finish() if self.is_finished else self.steps.run.wait()
