"""For Accelerate: `from ckpt.accelerate import Accelerator` in place of `from accelerate import Accelerator`."""

import os
import pathlib
import shutil
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import accelerate  # type: ignore[import-untyped]

from ckpt import _native
from ckpt._accelerator import Following, check_supported, end_saved_epoch, follow, following_of, parts_of
from ckpt._errors import CheckpointWarning, Error, printable
from ckpt._file import check_local, open_checkpoint, sync_folder, validate
from ckpt._following import Followed, RestartedLoader
from ckpt._meeting import all_ranks, has_dtensor, others_join_rank_0
from ckpt._ranks import Ranks
from ckpt._resuming import draft_step, plan_resume
from ckpt._sharing import shard_of
from ckpt._steps import numbered
from ckpt._stored import Stored

__all__ = ["Accelerator", "skip_first_batches"]

_FILE = "state.ckpt"


class _Rest(Followed):
    """What is left of an epoch."""

    def __init__(self, following: Following, batches: int) -> None:
        super().__init__(following.follower)
        self._following, self._batches = following, batches

    def __len__(self) -> int:
        return max(len(self.loader) - self._batches, 0)

    def __iter__(self) -> Iterator[Any]:
        follower = self._following.follower
        is_over = follower.is_exhausted or follower.notes.get("left")
        if follower.is_waiting and is_over and self._batches < follower.batches:
            end_saved_epoch(self.loader, follower)
        if not follower.is_waiting:
            follower.skip(self._batches)
        self._following.goes_on = True
        yield from self.loader


def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    """Its first pass goes on where the loaded state has left the epoch. Any other skips so many batches."""
    following = following_of(dataloader)
    return _Rest(following, num_batches) if following else accelerate.skip_first_batches(dataloader, num_batches)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Its save_state() writes one verified file into a folder that appears only once it is whole.

    That file also has what Accelerate leaves out: the order and the position of each loader, and the gradients that are
    being accumulated.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        check_supported(self)
        if self.project_configuration.save_on_each_node and self.num_processes > 1:
            raise Error("Unsupported", "save_on_each_node is not supported: the ranks write one file on a shared disk.")

    def prepare_data_loader(self, *args: Any, **options: Any) -> Any:
        loader = super().prepare_data_loader(*args, **options)
        follow(loader, goes_on=False, kind=RestartedLoader)
        return loader

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return skip_first_batches(dataloader, num_batches)

    def backward(self, loss: Any, **options: Any) -> None:
        active = self.gradient_state.active_dataloader
        if active is not None and not following_of(active):
            for loader in self._dataloaders:
                if follow(loader).is_waiting and loader.dataset is active.dataset:
                    why = "accelerate.skip_first_batches cannot go on with the saved epoch."
                    raise Error("BadUsage", f"{why} Import it from ckpt.accelerate.")
        super().backward(loss, **options)

    def _automatic_folder(self) -> pathlib.Path | None:
        is_automatic = self.project_configuration.automatic_checkpoint_naming
        return pathlib.Path(self.project_dir, "checkpoints") if is_automatic else None

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **_: Any) -> pathlib.Path:
        """Every process calls it, or the main one alone. On return the checkpoint is durable."""
        series = self._automatic_folder()
        if series is None and output_dir is None:
            raise Error("BadUsage", "save_state needs a folder, unless checkpoints are named automatically.")
        folder = series / f"checkpoint_{self.save_iteration}" if series else pathlib.Path(output_dir)
        check_local(folder, "the folder of save_state")
        if series and (folder / _FILE).exists() and validate(folder / _FILE)["ok"]:
            why = "this checkpoint exists already. Call load_state() first, or set project_configuration.iteration."
            raise Error("AlreadyExists", why, path=str(folder))
        if self.is_fsdp2 or has_dtensor(self._models) or others_join_rank_0("save_state", folder):
            with all_ranks("save_state") as ranks:
                self._write(ranks, folder)
        elif self.is_main_process:
            self._write(Ranks(), folder)
        self.project_configuration.iteration += 1
        return folder

    def _write(self, ranks: Ranks, folder: pathlib.Path) -> None:
        """A script takes the newest folder for its checkpoint, so a new one is filled under a hidden name."""
        is_new = ranks.all_gather(not folder.exists())[0]
        place = folder.with_name(f".{folder.name}.partial") if is_new else folder
        file = folder.with_name(f".{folder.name}.ckpt") if is_new else folder / _FILE
        ranks.agree(lambda: os.makedirs(file.parent, exist_ok=True))
        draft = ranks.agree(lambda: draft_step(None, *parts_of(self), extra=None, frozen=True, alone=ranks.size == 1))
        unhealthy = ranks.native.save(shard_of(ranks, draft, file, check_replicas=True), file, is_new)

        def call_hooks() -> None:
            os.makedirs(place, exist_ok=True)
            for hook in self._save_model_state_pre_hook.values():
                hook(self._models, [model.state_dict() for model in self._models], str(place))

        def publish() -> None:
            if is_new:
                os.replace(file, place / _FILE)
                sync_folder(place)
                os.rename(place, folder)
                sync_folder(folder.parent)
            if not unhealthy:
                self._prune()

        ranks.agree(call_hooks)
        ranks.agree(lambda: None if ranks.rank else publish())
        if unhealthy:
            warnings.warn(f"{printable(str(folder))}: {unhealthy}", CheckpointWarning, stacklevel=3)

    def _prune(self) -> None:
        """Unlike Accelerate, after the save. A folder goes out of sight before it goes."""
        series, limit = self._automatic_folder(), self.project_configuration.total_limit
        if series and limit is not None:
            ours = [
                path
                for number, path in numbered(series, "checkpoint_")
                if number <= self.save_iteration and (path / _FILE).exists()
            ]
            for path in ours[: -max(limit, 1)]:
                path.rename(path.with_name(f".{path.name}.removed"))
            for path in series.glob(".checkpoint_*.removed"):
                shutil.rmtree(path)

    def _newest(self) -> pathlib.Path:
        """Of those that verify and are healthy."""
        if (series := self._automatic_folder()) is None:
            raise Error("BadUsage", "load_state needs a folder, unless checkpoints are named automatically.")
        for _, folder in reversed(numbered(series, "checkpoint_")):
            report = validate(folder / _FILE if (folder / _FILE).exists() else folder)
            if report["ok"]:
                return folder
            why = f"Skipped {folder}: {report['problems'][0]['message']}"
            warnings.warn(printable(why), CheckpointWarning, stacklevel=2)
        raise Error("NoUsableStep", "the folder has no checkpoint that verifies.", path=str(series))

    def load_state(self, input_dir: Any = None, *args: Any, **options: Any) -> None:
        """Damage or a mismatch raises ckpt.Error before anything changes. Accelerate's own folders load as ever."""
        with all_ranks("load_state") as ranks:
            if input_dir is None:
                input_dir = ranks.all_gather(ranks.agree(lambda: None if ranks.rank else self._newest()))[0]
            folder = pathlib.Path(input_dir).expanduser()
            if (folder / _FILE).exists():
                self._restore(ranks, open_checkpoint(folder / _FILE, verify=True, ranks=ranks.native), folder)
            else:
                super().load_state(str(folder), *args, **options)
        if (series := self._automatic_folder()) and folder.parent.resolve() == series.resolve():
            numbers = [number for number, path in numbered(series, "checkpoint_") if path.name == folder.name]
            self.project_configuration.iteration = numbers[0] + 1 if numbers else self.save_iteration

    def _restore(self, ranks: Ranks, checkpoint: _native.Checkpoint, folder: pathlib.Path) -> None:
        """As with Accelerate, a script may have prepared less than was saved, or further loaders."""
        model, optimizers, objects = parts_of(self)
        source = Stored(checkpoint)
        saved = {*source.metadata.get("objects", {}), *source.ranks[0]}
        objects = {name: one for name, one in objects.items() if name in saved or not name.startswith("loader")}
        plan = plan_resume(ranks, checkpoint, model, optimizers, objects, strict=True, elastic=True, takes_part=True)
        for hook in self._load_model_state_pre_hook.values():
            ranks.agree(partial(hook, list(self._models), str(folder)))
        ranks.agree(plan.apply)
        for following in filter(None, map(following_of, self._dataloaders)):
            following.goes_on = False
