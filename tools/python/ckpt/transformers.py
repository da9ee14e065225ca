"""For Hugging Face: use `ckpt.transformers.Trainer` in place of `transformers.Trainer`."""

import pathlib
import tempfile
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from ckpt._errors import Error
from ckpt._objects import global_generators, set_global_generators
from ckpt._run import Run

_STATE_FILE = "trainer_state.json"


class _StopOnSigterm(transformers.TrainerCallback):
    def __init__(self, run: Run) -> None:
        self._run = run

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run.stop_requested:
            control.should_save = control.should_training_stop = True


class Trainer(transformers.Trainer):
    """Keeps its checkpoints as a run folder in `output_dir`, and train() goes on from the newest that verifies.

    A subclass of the usual Trainer gets the same from `class Mine(ckpt.transformers.Trainer, SFTTrainer)`.
    """

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        settings = self.args
        refused = [
            name
            for name in ("load_best_model_at_end", "save_only_model", "deepspeed", "fsdp")
            if getattr(settings, name)
        ]
        if refused or resume_from_checkpoint not in (None, True):
            what = refused[0] if refused else "resume_from_checkpoint other than True"
            raise Error("BadUsage", f"{what} is not supported: this Trainer always goes on from the run in output_dir.")
        with (
            Run(str(settings.output_dir), settings.save_total_limit or 0) as self._run,
            tempfile.TemporaryDirectory() as folder,
        ):
            # The Trainer learns from this file how far it was, and asks the methods below for all else.
            extra = self._run.peek()
            self._check_start(extra)
            self._saved_step: int | None = None
            if extra is not None:
                pathlib.Path(folder, _STATE_FILE).write_text(extra["trainer_state"], encoding="utf-8")
            stopper = _StopOnSigterm(self._run)
            self.callback_handler.callbacks.append(stopper)
            try:
                return super().train(None if extra is None else folder, *args, **options)
            finally:
                self.callback_handler.callbacks.remove(stopper)

    def _data_order(self) -> dict[str, Any]:
        names = ("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "seed", "data_seed")
        return {name: getattr(self.args, name) for name in names}

    def _check_start(self, extra: Any) -> None:
        folder = str(self.args.output_dir)
        if extra is None and any(pathlib.Path(folder).glob("checkpoint-*")):
            why = "this holds another Trainer's checkpoints. Finish that run as it began, or use another output_dir."
            raise Error("AlreadyExists", why, path=folder)
        for name, value in self._data_order().items() if extra else ():
            if extra["data_order"][name] != value:
                why = f"{name} was {extra['data_order'][name]} and is {value}, so the wrong data would be skipped."
                raise Error("FlagChanged", why, path=folder)

    def _objects(self) -> dict[str, Any]:
        return {"scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._saved_step == self.state.global_step:  # asked for at the end of a step, and of its epoch
            return
        self._saved_step = self.state.global_step
        self.store_flos()
        for callback in [*self.callback_handler.callbacks, self.control]:
            if isinstance(callback, ExportableState):
                known: Any = self.state.stateful_callbacks
                name, state = type(callback).__name__, callback.state()
                known[name] = [*known[name], state] if isinstance(known.get(name), list) else state
        with tempfile.TemporaryDirectory() as folder:
            self.state.save_to_json(str(pathlib.Path(folder, _STATE_FILE)))
            extra = {
                "trainer_state": pathlib.Path(folder, _STATE_FILE).read_text(encoding="utf-8"),
                "data_order": self._data_order(),
            }
        is_adapter = hasattr(self.model, "peft_config")
        self._run.save(
            self.state.global_step, model, self.optimizer, extra=extra, frozen=not is_adapter, **self._objects()
        )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights come later, with the optimizer."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._saved_step = self._run.resume(self.model_wrapped, self.optimizer, **self._objects())
        self._generators = global_generators()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        set_global_generators(self._generators)
