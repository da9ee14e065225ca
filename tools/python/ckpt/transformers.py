"""For Hugging Face: `from ckpt.transformers import Trainer` in place of `from transformers import Trainer`."""

import contextlib
import json
import os
import pathlib
import signal
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
import transformers.trainer

from ckpt._accelerator import check_supported, follow
from ckpt._errors import Error, printable
from ckpt._file import check_local
from ckpt._io import load
from ckpt._loader_order import wrapper_names
from ckpt._meeting import all_ranks
from ckpt._settings import check_version
from ckpt._trainer_loop import Training
from ckpt._trainer_state import check_settings, is_same_trial, saving_into, settings_of, trial_settings
from ckpt._trainer_steps import TrainerSteps
from ckpt._trainer_takeover import damage_in, newest_whole, state_in

__all__ = ["Trainer"]

_PRIVATE = ("_inner_training_loop", "_get_output_dir", "_save_checkpoint", "_load_from_checkpoint", "_load_best_model")
_RUN_FILES: tuple[str, ...] = ("step_*.ckpt*", "DONE_*", "log.jsonl*", "events.jsonl", ".lock", "aside/*", "_resume/*")
_RUN_FILES += ("ROLLBACK*", "rollbacks.jsonl*")

_stopped_models: weakref.WeakSet[Any] = weakref.WeakSet()
_logger = transformers.logging.get_logger("transformers.trainer")


def _check_version() -> None:
    check_version("transformers", transformers.__version__, (4, 57), 6)
    missing = [name for name in _PRIVATE if not hasattr(transformers.Trainer, name)]
    missing += [name for name in ("skip_first_batches",) if not hasattr(transformers.trainer, name)]
    if missing:
        why = f"a resume could go wrong with transformers {transformers.__version__}: its Trainer has no {missing[0]}."
        raise Error("Unsupported", why)


@contextlib.contextmanager
def _uploads_without_the_run() -> Iterator[None]:
    """The Trainer uploads all of output_dir but its own checkpoints, and has no setting for that."""

    def upload_folder(upload: Any, **options: Any) -> Any:
        if options.get("ignore_patterns"):
            ours = [start + name for name in _RUN_FILES for start in ("", "*/")]
            options["ignore_patterns"] = [*options["ignore_patterns"], *ours]
        return upload(**options)

    class Api:
        def __init__(self, make: Any) -> None:
            self._api = make()
            self.upload_folder = partial(upload_folder, self._api.upload_folder)

        def __getattr__(self, name: str) -> Any:
            return getattr(self._api, name)

    module = vars(transformers.trainer)
    wrappers: dict[str, Any] = {"upload_folder": upload_folder, "hf_api": Api}
    if not (patches := {name: partial(wrap, module[name]) for name, wrap in wrappers.items() if name in module}):
        raise Error("Unsupported", f"transformers {transformers.__version__} would upload the run's own files.")
    with mock.patch.dict(module, patches):
        yield


class Trainer(transformers.Trainer):
    """Keeps its checkpoints as a run folder in `output_dir`, and train() goes on from the newest that verifies.

    It is a mixin too, which comes first: `class Mine(ckpt.transformers.Trainer, SFTTrainer): pass`.
    """

    _training: Training | None = None
    _finished_calls = 0  # of train()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        """The run's newest step goes before `resume_from_checkpoint`, so that the same call resumes after a kill."""
        self._exit_if_stopped()
        _check_version()
        check_supported(self.accelerator)
        check_local(self.args.output_dir or "", "output_dir")
        if self.args.save_on_each_node and self.args.world_size > 1:
            raise Error("Unsupported", "save_on_each_node is not supported: the ranks write one file on a shared disk.")
        self._resume_from, self._is_retry = resume_from_checkpoint, False
        return super().train(None, *args, **options)

    def _run_folder(self, trial: Any) -> str:
        """A trainer that has finished trains anew when it is called again, so that gets a folder of its own."""
        earlier = 0 if trial is not None else self._finished_calls - bool(self._resume_from)
        return os.path.join(self._get_output_dir(trial), *([f"_train_{earlier + 1}"] if earlier > 0 else []))

    def _usual_checkpoint(self, steps: TrainerSteps, named: str | None) -> str | None:
        def find() -> str | None:
            if named and (why := damage_in(pathlib.Path(named))):
                raise Error("NoUsableStep", printable(why), path=named)
            return named or newest_whole(steps.folder)

        with all_ranks("Trainer.train") as ranks:
            return ranks.all_gather(ranks.agree(lambda: None if ranks.rank else find()))[0]

    def _choose_start(
        self, stack: contextlib.ExitStack, settings: dict[str, Any], trial: Any
    ) -> tuple[TrainerSteps, dict[str, Any] | None, str | None]:
        """The run, and either the `extra` of a step to resume or a checkpoint of the usual Trainer's."""
        named = os.fspath(self._resume_from) if isinstance(self._resume_from, str | os.PathLike) else None
        is_usual = named is not None and os.path.isdir(named) and not any(pathlib.Path(named).glob("step_*.ckpt"))
        start = None if is_usual or self._is_retry else named
        steps = TrainerSteps(self._run_folder(trial), self.args, stack, start)
        extra = steps.extra
        if extra is not None and "trainer_state" not in extra:
            raise Error("BadUsage", "this step was not saved by ckpt's Trainer.", path=named or str(steps.folder))
        is_cut_short = extra is not None and extra.get("model_only") and not extra["finished"]
        if extra is None or is_cut_short or self._is_retry:
            return steps, None, self._usual_checkpoint(steps, named if is_usual else None)
        if trial is not None and not is_same_trial(extra, settings):
            return steps, None, None
        check_settings(
            extra,
            settings,
            str(steps.folder),
            ignores_data=self.args.ignore_data_skip,
            is_asked=bool(self._resume_from),
        )
        return steps, extra, None

    def _inner_training_loop(self, batch_size: Any = None, *args: Any, **options: Any) -> Any:
        """With auto_find_batch_size, an error about memory calls it again with a smaller batch, to begin at step 0."""
        trial = options.get("trial")
        settings = settings_of(self) | {"trial": trial_settings(trial)}
        with contextlib.ExitStack() as stack:
            steps, extra, usual = self._choose_start(stack, settings, trial)
            state = json.loads(extra["trainer_state"]) if extra else state_in(usual) if usual else {}
            found = state.get("train_batch_size") if self.args.auto_find_batch_size else None
            if found is None or batch_size <= found or self._is_retry:
                self._is_retry = True  # from here on
                training = Training(self, steps, settings, extra, partial(self._save_as_usual, trial))
                stack.enter_context(mock.patch.object(self, "_training", training))
                options["resume_from_checkpoint"] = training.enter(stack, usual)
                if usual and not self.is_fsdp_enabled:
                    self._load_from_checkpoint(usual)
                steps.clear_staging()
                return self._ended(training, super()._inner_training_loop(batch_size, *args, **options), trial)
        # Only so does the search come down to the size that it had found, and go on from there if it must.
        raise torch.OutOfMemoryError(f"An earlier start ran out of memory. It found a batch size of {found}.")

    def _ended(self, training: Training, output: Any, trial: Any) -> Any:
        training.steps.clear_staging()
        self._finished_calls += training.is_finished and trial is None and not self._resume_from
        if training.stopped_by_signal and not training.is_finished:
            _logger.warning(f"SIGTERM has stopped the training at step {self.state.global_step}, which is saved.")
            _stopped_models.add(self.model)
        if trial is not None:
            self._exit_if_stopped()
        return output._replace(training_loss=output.metrics["train_loss"])

    @property
    def stop_requested(self) -> bool:
        """Whether SIGTERM has ended the training of this model before it had finished."""
        return any(module in _stopped_models for module in self.model.modules()) if self.model is not None else False

    def _exit_if_stopped(self) -> None:
        """What is built on a half-trained model, or uploaded of it, would outlast the next start."""
        if self.stop_requested:
            sys.exit(128 + signal.SIGTERM)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Workers that persist draw their seed only once."""
        loader = super().get_eval_dataloader(eval_dataset)
        if self._training and self.args.dataloader_persistent_workers and wrapper_names(loader):
            self._training.eval_loaders.add(eval_dataset if isinstance(eval_dataset, str) else "eval", follow(loader))
        return loader

    def set_initial_training_values(self, *args: Any, **options: Any) -> Any:
        epochs, *others, max_steps = super().set_initial_training_values(*args, **options)
        if self._training and self._training.has_nothing_to_do(max_steps):
            _logger.warning(printable(f"The run in {self.args.output_dir} has finished, so there is nothing to train."))
            epochs = 0
        return epochs, *others, max_steps

    def _save_as_usual(self, trial: Any) -> None:
        super()._save_checkpoint(self.model_wrapped, trial)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._training is None:
            super()._save_checkpoint(model, trial)
            return
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            self._push(self._training.steps, trial)
        self._training.ask_for_save()

    def _push(self, steps: TrainerSteps, trial: Any) -> None:
        """The Hub gets the files of the usual checkpoint, which stay for as long as an upload may need them."""
        under_way = getattr(self, "push_in_progress", None)
        if under_way is None or under_way.is_done():
            steps.clear_staging()
        self.accelerator.wait_for_everyone()
        with saving_into(self, str(steps.staging)), _uploads_without_the_run():
            self._save_as_usual(trial)

    def push_to_hub(self, *args: Any, **options: Any) -> Any:
        self._exit_if_stopped()
        with _uploads_without_the_run():
            return super().push_to_hub(*args, **options)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """A step's weights come later, with its optimizer. ckpt.load knows the names that save_pretrained changes."""
        if self._training and self._training.resumes_a_step:
            return
        if self.is_fsdp_enabled or hasattr(self.model, "peft_config") or self._training is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            load(resume_from_checkpoint, self.model)

    def _load_best_model(self) -> None:
        """Scripts give best_model_checkpoint to from_pretrained, so it then names a folder."""
        best, training = str(self.state.best_model_checkpoint), self._training
        if training:
            training.end()
        if not best.endswith(".ckpt"):
            super()._load_best_model()
            return
        load(best, self.model)
        if training and not training.stopped_by_signal:
            self.save_model(str(training.steps.best), _internal_call=True)
            self.accelerator.wait_for_everyone()
            if training.steps.best.is_dir():
                self.state.best_model_checkpoint = str(training.steps.best)
