"""The two callbacks through which a Training hears of the Trainer's loop, around the user's own."""

from typing import TYPE_CHECKING, Any

import transformers

from ckpt._trainer_state import SUMMARY

if TYPE_CHECKING:
    from ckpt._trainer_loop import Training


class _Callback(transformers.TrainerCallback):
    def __init__(self, training: "Training") -> None:
        self._training = training


class First(_Callback):
    """Comes before the user's callbacks."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.begin()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.begin_epoch()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._training.stops_within_an_epoch:
            self._training.save_if_wanted()
        self._training.epoch_has_ended = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.was_stopping, control.should_training_stop = control.should_training_stop, False

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if SUMMARY in given["logs"]:
            self._training.sum_up(given["logs"])

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A callback may put files of its own into the usual checkpoint's folder."""
        if args.should_save:
            self._training.usual_folder.mkdir(exist_ok=True)


class Last(_Callback):
    """Comes after them."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.restore_generators()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.note_step()
        control.should_training_stop |= self._training.stopped_by_signal

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._training.stops_within_an_epoch:
            control.should_log = control.should_evaluate = control.should_save = False

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training.stopped_early |= control.should_training_stop
        control.should_training_stop |= self._training.was_stopping

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        training = self._training
        if args.should_save and training.usual_folder.is_dir() and not any(training.usual_folder.iterdir()):
            training.usual_folder.rmdir()
        if not (training.is_at_an_epochs_end or training.epoch_has_ended or training.is_finished):
            training.save_if_wanted()

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if SUMMARY not in given["logs"]:
            self._training.log(given["logs"])
