"""The run folder of a Hugging Face Trainer."""

import contextlib
import os
import pathlib
import shutil
from typing import Any

from torch import nn

from ckpt._run import Run
from ckpt._steps import step_name

SCORE = "best_metric"  # logged only for a step that the Trainer takes for its best, so the run keeps the same one

# The Trainer uploads no name that starts with an underscore.
_RESUME, _STAGING, _BEST = "_resume", "_staging", "_best"
_TIMES = ("_runtime", "_per_second")  # which say nothing of a step


class TrainerSteps:
    """With save_only_model the run's steps are weights alone, and a second run inside it has the newest whole state.

    Both save in the background, so after a kill either may be a step ahead of the other.
    """

    def __init__(self, folder: str, args: Any, stack: contextlib.ExitStack, start: str | None) -> None:
        self.folder = pathlib.Path(os.path.abspath(folder))
        self.staging, self.best = self.folder / _STAGING, self.folder / _BEST
        self._model_only, self._leads = args.save_only_model, args.process_index == 0
        best = {"best": SCORE, "best_mode": "max" if args.greater_is_better else "min"}
        options: dict[str, Any] = best if args.metric_for_best_model else {}
        keep = max(args.save_total_limit or 0, 0)
        self.run = stack.enter_context(Run(self.folder, keep, continue_from=start, **options))
        self._newest = -1  # of the run's own steps
        main = self.run.peek()
        self._whole: Run | None = None
        if self._model_only or (main and main.get("model_only") and (self.folder / _RESUME).is_dir()):
            self._whole = stack.enter_context(Run(self.folder / _RESUME, 1))
        whole = self._whole.peek() if self._whole and not (main and not main.get("model_only")) else None
        self._source = self._whole if self._whole and whole else self.run
        self.extra: dict[str, Any] | None = whole or main  # of the step that a resume would take

    def path_of(self, step: int) -> str:
        return str(self.folder / step_name(step))

    def start_over(self, model: nn.Module) -> None:
        """Any steps move to aside/."""
        for run in filter(None, (self._whole, self.run)):
            run.resume(model, step=0)

    def resume(self, model: nn.Module, optimizer: Any, objects: dict[str, Any], *, elastic: bool) -> None:
        if self._source is not self.run:
            self._newest = self.run.resume(model, elastic=elastic) or -1
            self._source.resume(model, optimizer, elastic=elastic, **objects)
            return
        if self._whole:
            self._whole.resume(model, step=0)
        if self.extra and self.extra.get("model_only"):
            optimizer, objects = None, {}
        self._newest = self.run.resume(model, optimizer, elastic=elastic, **objects)

    def lacks(self, step: int) -> bool:
        return step > self._newest

    def log(self, step: int, values: dict[str, Any]) -> None:
        if self.lacks(step):
            plain = {key: value for key, value in values.items() if isinstance(value, int | float | str)}
            names = [key for key in plain if key not in ("step", "self") and not str(key).endswith(_TIMES)]
            self.run.log(step, **{str(key): plain[key] for key in names})

    def save_model(self, step: int, model: nn.Module, extra: dict[str, Any], *, frozen: bool) -> None:
        if self.lacks(step):
            self.run.save(step, model, extra=extra | {"model_only": True}, frozen=frozen)

    def save(
        self, step: int, model: nn.Module, optimizer: Any, objects: dict[str, Any], extra: Any, *, frozen: bool
    ) -> None:
        if self._model_only and self._whole:
            self._whole.save(step, model, optimizer, extra=extra, frozen=frozen, **objects)
            self.save_model(step, model, extra, frozen=frozen)
        elif self.lacks(step):
            self.run.save(step, model, optimizer, extra=extra, frozen=frozen, **objects)

    def clear_staging(self) -> None:
        if self._leads and self.staging.exists():
            shutil.rmtree(self.staging)

    def finish(self) -> None:
        """Training is over, so the whole state has served its purpose. It goes out of sight before it goes."""
        self.run.wait()
        if self._whole:
            self._whole.wait()
            self._whole.close()
            if self._leads:
                self.staging.mkdir(exist_ok=True)
                (self.folder / _RESUME).rename(self.staging / _RESUME)
            self._whole = None
