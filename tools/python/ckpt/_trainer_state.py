"""What a step records of a Hugging Face Trainer: its settings, its callbacks, and the small files of its checkpoint."""

import contextlib
import dataclasses
import json
import pathlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import transformers
from transformers.trainer_callback import ExportableState

from ckpt._errors import Error, printable
from ckpt._loader_order import changes, checksum
from ckpt._settings import first_change, numbers_in
from ckpt._trainer_takeover import STATE_FILE

SUMMARY = "train_runtime"  # the key by which the last line of a training's log is known

_ORDER = ("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "seed", "data_seed")
_OPTIMIZER = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")  # a step overrides these
_RECIPE = (
    *("optim", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm"),
    *("label_smoothing_factor", "neftune_noise_alpha"),
)
_ROWS_COMPARED = 16


def _rows_checksum(rows: Any) -> int | None:
    """Of a few rows' tokens and labels, where reading them runs none of the user's code."""
    keys = ["input_ids", "labels", "label"]
    if type(rows).__module__.startswith("datasets.") and hasattr(rows, "num_rows"):
        keys = [key for key in keys if key in rows.column_names]
        rows = rows.with_format(None).select_columns(keys) if keys else []
    elif not isinstance(rows, list | tuple):
        return None
    some = [rows[place] for place in range(0, len(rows), len(rows) // _ROWS_COMPARED + 1)]
    return checksum([row.get(key) for row in some if isinstance(row, Mapping) for key in keys])


def _recipe(trainer: Any) -> dict[str, str]:
    """With the numbers in the model's config and in the arguments that a subclass has added."""
    args, usual = trainer.args, {one.name for one in dataclasses.fields(transformers.TrainingArguments)}
    added = {one.name: getattr(args, one.name) for one in dataclasses.fields(args) if one.name not in usual}
    config = getattr(trainer.accelerator.unwrap_model(trainer.model), "config", None)
    names = {name: str(getattr(args, name)) for name in _RECIPE if hasattr(args, name)}
    return names | numbers_in(added | {"config": getattr(config, "__dict__", {})})


def settings_of(trainer: Any) -> dict[str, Any]:
    """Those that a resume must share with its step."""
    order = {name: getattr(trainer.args, name) for name in _ORDER}
    order["the checksum of train_dataset"] = _rows_checksum(trainer.train_dataset)
    optimizer = {name: getattr(trainer.args, name) for name in _OPTIMIZER}
    return {"data_order": order, "optimizer": optimizer, "recipe": _recipe(trainer)}


def check_settings(
    then: dict[str, Any], now: dict[str, Any], folder: str, *, ignores_data: bool, is_asked: bool
) -> None:
    for key, is_waived, effect, way_out in (
        ("optimizer", False, "the saved value would silently stay", ""),
        ("data_order", ignores_data, "the wrong data would be skipped", "ignore_data_skip=True"),
        ("recipe", is_asked, "this may be another training", "resume_from_checkpoint=True"),
    ):
        if not is_waived and (change := first_change(then.get(key, {}), now[key])):
            way_out = f" To go on from this run's weights all the same, give {way_out}." if way_out else ""
            why = f"{change}, so {effect}. Give a new training another output_dir.{way_out}"
            raise Error("FlagChanged", printable(why), path=folder)


def trial_settings(trial: Any) -> dict[str, Any]:
    """A search that is run again may draw other values for the same trial."""
    params = trial if isinstance(trial, Mapping) else getattr(trial, "params", {})
    return {str(name): repr(value) for name, value in params.items()}


def is_same_trial(then: dict[str, Any], now: dict[str, Any]) -> bool:
    return not any(changes(then.get(key, {}), now[key]) for key in now)


def _exportable(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, ExportableState)]


def callback_settings(trainer: Any) -> str:
    return json.dumps([[type(one).__name__, one.state().get("args")] for one in _exportable(trainer)], sort_keys=True)


def refresh_callback_states(trainer: Any) -> None:
    """Of two callbacks of one class, the Trainer would keep the states that they began with."""
    callbacks: Any = [*_exportable(trainer), trainer.control]
    trainer.state.stateful_callbacks = transformers.TrainerState(stateful_callbacks=callbacks).stateful_callbacks


def restore_callbacks(trainer: Any, *, with_arguments: bool) -> None:
    """In place, where the Trainer would replace them, and so change their order."""
    saved = {name: one if isinstance(one, list) else [one] for name, one in trainer.state.stateful_callbacks.items()}
    for callback in _exportable(trainer):
        if states := saved.get(type(callback).__name__):
            state = states.pop(0)
            if with_arguments:
                vars(callback).update(vars(type(callback)(**state.get("args", {}))))
            for name, value in state.get("attributes", {}).items():
                setattr(callback, name, value)
    refresh_callback_states(trainer)


@contextlib.contextmanager
def saving_into(trainer: Any, folder: str) -> Iterator[None]:
    """Within, the usual Trainer's checkpoint goes into that folder."""
    best = trainer.state.best_model_checkpoint
    refresh_callback_states(trainer)
    with mock.patch.object(trainer, "_get_output_dir", lambda trial: folder):
        yield
    trainer.state.best_model_checkpoint = best


def gather_files(trainer: Any, save_as_usual: Callable[[], object]) -> dict[str, Any]:
    """All that the usual checkpoint has besides the tensors. A subclass may have added files of its own."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch, f"checkpoint-{trainer.state.global_step}")
        folder.mkdir()
        with (
            saving_into(trainer, scratch),
            mock.patch.multiple(trainer.args, save_only_model=True, push_to_hub=False),
            mock.patch.object(trainer, "save_model", lambda *_, **__: None),
        ):
            save_as_usual()
        trainer.state.save_to_json(str(folder / STATE_FILE))  # on every rank
        files = {
            str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()
        }
    state = json.loads(files.pop(STATE_FILE))
    state["log_history"] = [line for line in state["log_history"] if SUMMARY not in line]
    if str(state["best_model_checkpoint"]).endswith(".ckpt"):  # the step's number says which
        state["best_model_checkpoint"] = None
    return {"trainer_state": json.dumps(state), "files": files}


def write_files(extra: dict[str, Any], folder: str) -> None:
    for name, content in (extra.get("files", {}) | {STATE_FILE: extra["trainer_state"].encode()}).items():
        path = pathlib.Path(folder, name).resolve()
        if path.is_relative_to(pathlib.Path(folder).resolve()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
