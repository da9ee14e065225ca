"""One pass of a Hugging Face Trainer through its training loop, from a step and to further ones.

The Trainer asks for a save before it has ended an epoch, and resumes after that end. So a save that falls on an epoch's
last step, or on the training's, waits until all that belongs to the step has happened.
"""

import contextlib
import json
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import transformers

from ckpt._errors import Error
from ckpt._following import Followed, Follower, LateLoaders, RestartedLoader, follower_of
from ckpt._loader_order import length
from ckpt._objects import global_generators, set_global_generators
from ckpt._trainer_state import SUMMARY, callback_settings, gather_files, restore_callbacks, write_files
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

    def enter(self, stack: contextlib.ExitStack, usual: str | None) -> str | None:
        """Returns the folder from which the Trainer is to resume. `usual` is a checkpoint of the usual Trainer's."""
        trainer, callbacks = self._trainer, self._trainer.callback_handler.callbacks
        # A save in the middle of a step could not be resumed, and SIGTERM is heeded here anyway.
        aside = [one for one in callbacks if type(one).__name__ == "JITCheckpointCallback"]
        first, last = _First(self), _Last(self)
        callbacks[:] = [first, *(one for one in callbacks if one not in aside), last]
        stack.callback(callbacks.extend, aside)
        stack.callback(lambda: [callbacks.remove(one) for one in (first, last)])
        stack.enter_context(self._until_begun)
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

    def follow(self, loader: Any) -> Any:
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

    def _objects(self, *, with_loaders: bool = True) -> dict[str, Any]:
        objects = {"scheduler": self._trainer.lr_scheduler, "scaler": self._trainer.accelerator.scaler}
        return objects | ({"loader": self._follower, "eval_loaders": self.eval_loaders} if with_loaders else {})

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

    def begin(self) -> None:
        trainer, state, steps = self._trainer, self._trainer.state, self.steps
        trainer.callback_handler.train_dataloader = self._follower.loader
        if not self._extra:
            steps.start_over(trainer.model_wrapped)
        elif state.global_step != self._saved:
            raise Error("Unsupported", "this version of transformers has not taken up the saved trainer_state.json.")
        else:
            objects = self._objects(with_loaders="files" in self._extra)
            steps.resume(trainer.model_wrapped, trainer.optimizer, objects, elastic=trainer.args.ignore_data_skip)
            self._generators = global_generators()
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

    def restore_generators(self) -> None:
        if self._generators:
            set_global_generators(self._generators)

    def _skip(self, loader: Any, batches: int = 0) -> Any:
        """In the place of Accelerate's skip_first_batches, whose loader would draw its order anew."""
        follower = self._follower
        if "files" not in self._extra:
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
        extra |= {"stopped_early": self.stopped_early and callback_settings(trainer), "finished": self.is_finished}
        extra |= {"objective": getattr(trainer, "objective", None)} if state.is_hyper_param_search else {}
        self.steps.save(
            self._saved, trainer.model_wrapped, trainer.optimizer, self._objects(), extra, frozen=self._keeps_frozen
        )

    def end(self) -> None:
        """On return the best step can be read."""
        self.save_if_wanted(at_the_end=True)
        self.steps.finish() if self.is_finished else self.steps.run.wait()


class _First(transformers.TrainerCallback):
    """Comes before the user's callbacks."""

    def __init__(self, training: Training) -> None:
        self._training = training

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.begin()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.save_if_wanted()
        self._training.epoch_has_ended = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        training = self._training
        if training.stopped_by_signal and not (training.is_at_an_epochs_end or training.is_finished):
            training.save_if_wanted()
        training.epoch_has_ended = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.was_stopping, control.should_training_stop = control.should_training_stop, False

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if SUMMARY in given["logs"]:
            self._training.end()


class _Last(transformers.TrainerCallback):
    """Comes after them."""

    def __init__(self, training: Training) -> None:
        self._training = training

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.restore_generators()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.note_step()
        control.should_training_stop |= self._training.stopped_by_signal

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        training = self._training
        if training.stopped_by_signal and not (training.is_at_an_epochs_end or training.is_finished):
            control.should_log = control.should_evaluate = control.should_save = False

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.stopped_early |= control.should_training_stop
        control.should_training_stop |= self._training.was_stopping

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        training = self._training
        if not (training.is_at_an_epochs_end or training.epoch_has_ended or training.is_finished):
            training.save_if_wanted()

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if SUMMARY not in given["logs"]:
            self._training.log(given["logs"])
