"""What a rank of a Lightning Trainer has that Lightning's checkpoint leaves out, and the way back into its loops.

Lightning's own resume guesses, from its counters, which hooks a checkpoint has yet to see. A step of a run is saved
between two batches or two epochs, when nothing is half done. So the loops are told that they are not restarting.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric

from ckpt._buckets import bucket_orders, restore_buckets
from ckpt._errors import Error
from ckpt._following import Followed, LateLoaders, follower_of, is_stateful
from ckpt._objects import global_generators, set_global_generators

_SUMS = ("value", "cumulated_batch_size")  # of what is logged with on_epoch=True


def around(stack: contextlib.ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Until the stack is closed, the wrapper is called in the method's place, with the method first."""
    method = getattr(owner, name)
    stack.enter_context(mock.patch.object(owner, name, lambda *args, **options: wrapper(method, *args, **options)))


class _Loader(Followed):
    is_muted = False  # until its state is loaded

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if self.is_muted else super().__iter__()


class _StatefulLoader(_Loader):
    """Lightning's own files have the state of such a loader."""

    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.loader.load_state_dict(state)


def _follow(combined: Any, *, lenient: bool) -> list[_Loader]:
    """trainer.train_dataloader stays the user's own."""
    combined.flattened[:] = [
        one
        if isinstance(one, _Loader)
        else (_StatefulLoader if is_stateful(one) else _Loader)(follower_of(one, lenient=lenient))
        for one in combined.flattened
    ]
    return list(combined.flattened)


def _copied(tree: Any, device: Any = "cpu") -> Any:
    return apply_to_collection(tree, torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True))


class Loops:
    """`state` is this rank's, from the step that is resumed."""

    def __init__(self, trainer: Any, stack: contextlib.ExitStack, state: dict[str, Any] | None) -> None:
        self._trainer, self._stack, self._state = trainer, stack, state
        self._fit, self._epoch, self._val = (
            trainer.fit_loop,
            trainer.fit_loop.epoch_loop,
            trainer.fit_loop.epoch_loop.val_loop,
        )
        self._loaders: list[_Loader] = []
        self._val_loaders = LateLoaders()
        self._earlier: dict[str, Any] = dict(state["earlier"]) if state else {}  # the generators, earlier on
        self._sums: dict[str, Any] = {}  # of the resumed epoch, until each is logged again
        around(stack, self._fit, "_load_combined_loader_states", self._follow_training)
        around(stack, self._fit, "setup_data", self._set_up_training)
        around(stack, self._val, "setup_data", self._follow_validation)
        stack.callback(self._close)

    def _close(self) -> None:
        self._val_loaders.close()
        for loader in self._loaders:
            loader.follower.close()

    def _set_up_training(self, setup_data: Callable[[], None]) -> None:
        """It comes before each epoch's hooks. What these and train_dataloader() draw, a resume must draw again."""
        progress = self._fit.epoch_progress.current
        if self._state and self._fit._combined_loader is None:
            epoch, generators = self._earlier["loaders"]
            set_global_generators(generators)
            with mock.patch.multiple(progress, processed=epoch, completed=epoch):
                setup_data()
            return
        if self._fit._combined_loader is None or self._fit._should_reload_train_dl:
            self._earlier["loaders"] = [progress.processed, global_generators()]
        setup_data()
        if self._state:
            set_global_generators(self._earlier["epoch"])
        self._earlier["epoch"] = global_generators()

    def _follow_training(self, load_states: Callable[[], None]) -> None:
        if self._state is None:
            load_states()
        self._fit._combined_loader_states_to_load = []
        self._loaders = _follow(self._fit._combined_loader, lenient=False)
        for loader in self._loaders:
            loader.is_muted = self._state is not None

    def _follow_validation(self, setup_data: Callable[[], None]) -> None:
        before = self._val._combined_loader
        setup_data()
        if self._val._combined_loader is not before:
            for place, loader in enumerate(_follow(self._val._combined_loader, lenient=True)):
                self._val_loaders.add(str(place), loader.follower)

    def _metrics(self) -> dict[str, Metric]:
        return {name: one for name, one in self._trainer.lightning_module.named_modules() if isinstance(one, Metric)}

    def state(self, *, in_epoch: bool) -> dict[str, Any]:
        self._sums = self._sums if in_epoch else {}
        module, followers = self._trainer.lightning_module, [loader.follower for loader in self._loaders]
        for follower in followers:
            if not in_epoch:
                follower.end_epoch()
            follower.ahead = len(getattr(self._fit._data_fetcher, "batches", ())) if in_epoch else 0
        sums = {
            key: [(name, getattr(one, name)) for name in _SUMS if hasattr(one, name)]
            for key, one in self._epoch._results.items()
            if one.is_tensor and one.meta.on_epoch
        }
        # As pairs, since a dict of tensors would be judged as a module's state.
        numbers = {
            "logged": list(self._trainer._logger_connector._callback_metrics.items()),
            "sums": sums | self._sums if in_epoch else {},
            "metrics": {name: [one.update_count, [*one.metric_state.items()]] for name, one in self._metrics().items()},
        }
        return {
            "in_epoch": in_epoch,
            "generators": global_generators(),
            "loaders": [follower.state_dict() for follower in followers],
            "cycled": list(getattr(self._fit._combined_loader._iterator, "_consumed", ())),
            "val_loaders": self._val_loaders.state_dict(),
            "earlier": dict(self._earlier),
            "val_reloaded": self._val._last_val_dl_reload_epoch,
            "buckets": bucket_orders(self._trainer.strategy.model),
            "frozen": [name for name, weight in module.named_parameters() if not weight.requires_grad],
            "evaluating": [name for name, one in module.named_modules() if not one.training],
            **_copied(numbers),
        }

    def check(self) -> None:
        """Once the loaders are there."""
        state = self._state or {}
        pairs = zip(self._loaders, state["loaders"], strict=False)
        reasons = [why for loader, one in pairs if (why := loader.follower.check_state_dict(one))]
        if reasons or len(self._loaders) != len(state["loaders"]):
            why = f"the training loader {reasons[0]}" if reasons else "there is another number of training loaders"
            raise Error("DataChanged", f"{why}. Give a new training another folder, and ckpt_path= to begin from.")

    def _stop_restarting(self) -> None:
        epoch = self._epoch
        for loop in (self._fit, epoch, self._val, epoch.automatic_optimization, epoch.manual_optimization):
            loop.on_iteration_done()

    def go_on(self, restore_again: Callable[[], None]) -> None:
        """Before the first epoch. One that was under way begins as any other, hooks and all, and is then restored."""
        state = self._state or {}
        self._stop_restarting()
        if not state["in_epoch"]:
            self._restore()
            return

        def on_run_start(method: Callable[[Any], None], fetcher: Any) -> None:
            if self._state is None:
                method(fetcher)
                return
            restore_again()
            self._restore(fetcher)
            method(fetcher)  # which begins no other epoch while the loops are resuming
            self._stop_restarting()

        around(self._stack, self._epoch, "on_run_start", on_run_start)

    def _restore(self, fetcher: Any = None) -> None:
        state, self._state = self._state or {}, None
        self._restore_module(state)
        restore_buckets(self._trainer.strategy.model, state["buckets"])
        self._val._last_val_dl_reload_epoch = state["val_reloaded"]
        self._val_loaders.load_state_dict(state["val_loaders"])
        for loader, one in zip(self._loaders, state["loaders"], strict=True):
            loader.follower.load_state_dict(one)
            loader.is_muted = False
        if fetcher is not None:
            iter(fetcher)
            if state["cycled"]:
                self._fit._combined_loader._iterator._consumed = list(state["cycled"])
        set_global_generators(state["generators"])

    def _restore_module(self, state: dict[str, Any]) -> None:
        module = self._trainer.lightning_module
        frozen, evaluating = set(state["frozen"]), set(state["evaluating"])
        for name, weight in module.named_parameters():
            weight.requires_grad_(name not in frozen)
        for name, one in module.named_modules():
            one.training = name not in evaluating
        numbers = _copied({key: state[key] for key in ("logged", "sums", "metrics")}, module.device)
        self._trainer._logger_connector._callback_metrics.update(numbers["logged"])
        for name, metric in self._metrics().items():
            if name in numbers["metrics"]:
                metric._update_count, values = numbers["metrics"][name]
                vars(metric).update(values)
        self._sums = numbers["sums"]
        if self._sums:
            around(self._stack, self._epoch._results, "update_metrics", self._add_to_sum)

    def _add_to_sum(self, update: Callable[..., None], key: str, *args: Any) -> None:
        for name, value in self._sums.pop(key, ()):
            setattr(self._epoch._results[key], name, value)
        update(key, *args)
