"""All that an Accelerator has prepared or registered, as the model, the optimizers and the objects of a step."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ckpt._errors import Error
from ckpt._following import FollowedLoader, Follower, follower_of
from ckpt._loader_order import wrapper_names
from ckpt._model import class_names
from ckpt._optimizer import Optimizers, TorchOptimizer, unwrapped

Parts = tuple[nn.Module, Optimizers, dict[str, Any]]


@dataclass
class Following:
    """Of one of Accelerate's loaders. The script holds that and iterates over it, so it is followed in place."""

    follower: Follower
    goes_on: bool  # with a saved epoch unasked, rather than by skip_first_batches
    open_passes: int = 0
    is_fetching: bool = False  # so an iteration that begins now is the follower's own

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the loader is not followed."""
        return type(None), ()


def end_saved_epoch(loader: Any, follower: Follower) -> None:
    """Accelerate counts an epoch only if the loop has seen its end."""
    loader.iteration = follower.epoch + follower.is_exhausted
    follower.end_epoch()


def _begin(loader: Any, follower: Follower, *, goes_on: bool) -> Iterator[Any]:
    if follower.has_saved_epoch and loader.iteration != follower.epoch:  # set_epoch has begun another
        follower.end_epoch()
    if follower.is_waiting and not goes_on and (follower.is_exhausted or follower.notes.get("left")):
        end_saved_epoch(loader, follower)
    follower.notes = {}
    if follower.is_waiting and not goes_on and isinstance(follower, FollowedLoader):
        yield from follower.done_batches()
    yield from follower
    loader.iteration = follower.epoch + 1
    follower.end_epoch()


def _fetching(following: Following, batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        following.is_fetching = True
        try:
            batch = next(batches)
        except StopIteration:
            return
        finally:
            following.is_fetching = False
        yield batch


def _iterate(loader: Any, bare: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
    """A pass that is left early keeps its place if it has trained. One that only looks at a batch changes nothing."""
    following = following_of(loader)
    if following is None or following.is_fetching:
        yield from bare(loader)
        return
    outer = follower = following.follower
    shares_workers = getattr(loader, "persistent_workers", False)
    if following.open_passes and isinstance(outer, FollowedLoader) and not (outer.is_waiting or shares_workers):
        follower = following.follower = type(outer)(loader, lenient=True)
    has_trained = False

    def note_update(*_: object) -> None:
        nonlocal has_trained
        has_trained = True

    following.open_passes += 1
    try:
        with register_optimizer_step_post_hook(note_update):
            yield from _fetching(following, _begin(loader, follower, goes_on=following.goes_on))
    finally:
        following.open_passes -= 1
        if has_trained:
            follower.notes = {"left": bool(follower.batches)}
        elif follower is not outer:
            following.follower = outer
        elif not (follower.is_waiting or following.open_passes):
            follower.end_epoch()


@functools.cache
def _followed_class(kind: Any) -> type:
    return type(kind.__name__, (kind,), {"__iter__": lambda self: _iterate(self, kind.__iter__)})


def following_of(loader: Any) -> Following | None:
    following: Following | None = getattr(loader, "__dict__", {}).get("_ckpt_following")
    return following


def follow(loader: Any, *, goes_on: bool = True, kind: type[FollowedLoader] = FollowedLoader) -> Follower:
    if (following := following_of(loader)) is None:
        if not wrapper_names(loader):
            raise Error("Unsupported", f"a {type(loader).__name__} is not a loader that a resume can follow.")
        following = loader._ckpt_following = Following(follower_of(loader, lenient=True, kind=kind), goes_on)
        bare: Any = type(loader)
        vars(object)["__class__"].__set__(loader, _followed_class(bare))  # its own __class__ is a property
    return following.follower


class _Accumulation:
    """How far the accelerator is in accumulating gradients, and what it has of them."""

    def __init__(self, accelerator: Any, model: nn.Module) -> None:
        self._accelerator, self._weights = accelerator, model.parameters

    def state_dict(self) -> dict[str, Any]:
        accelerator = self._accelerator
        weights = [] if accelerator.sync_gradients else list(self._weights())
        if weights and accelerator.is_fsdp2:
            why = "under FSDP the gradients that are being accumulated cannot be saved."
            raise Error("BadUsage", f"{why} Save only `if accelerator.sync_gradients`.")
        gradients = {place: weight.grad for place, weight in enumerate(weights) if weight.grad is not None}
        return {"step": accelerator.step, "synced": accelerator.sync_gradients, "gradients": gradients}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._accelerator.step, self._accelerator.sync_gradients = state["step"], state["synced"]
        for place, weight in enumerate(self._weights()):
            weight.grad = state["gradients"][place].to(weight.device) if place in state["gradients"] else None


def check_supported(accelerator: Any) -> None:
    kind = accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise Error("Unsupported", f"the state of an accelerator of the type {kind} cannot be saved by ckpt.")
    if kind == "FSDP" and not accelerator.is_fsdp2:
        raise Error("Unsupported", "FSDP1 flattens the weights, so ckpt cannot save them. Set fsdp_version to 2.")


def _numbered(name: str, values: list[Any]) -> dict[str, Any]:
    """As Accelerate names its files."""
    return {f"{name}_{place}" if place else name: value for place, value in enumerate(values)}


def parts_of(accelerator: Any) -> Parts:
    check_supported(accelerator)
    given = [*accelerator._optimizers, *accelerator._custom_objects]
    optimizers = list(dict.fromkeys(unwrapped(one) for one in given if isinstance(one, TorchOptimizer)))
    trained = {id(weight) for one in optimizers for group in one.param_groups for weight in group["params"]}
    models, others = list(dict.fromkeys(accelerator._models)), []
    trained -= {id(weight) for model in models for weight in model.parameters()}
    for one in accelerator._custom_objects:
        if isinstance(one, nn.Module) and not trained.isdisjoint(map(id, one.parameters())):
            models.append(one)
        elif not isinstance(one, TorchOptimizer):
            others.append(one)
    model = models[0] if len(models) == 1 else nn.ModuleDict(_numbered("model", models))
    objects = _numbered("scheduler", accelerator._schedulers) | _numbered("registered", others)
    objects |= _numbered("loader", list(map(follow, accelerator._dataloaders)))
    return (
        model,
        optimizers,
        objects | {"scaler": accelerator.scaler, "accumulation": _Accumulation(accelerator, model)},
    )


def unpack(model: Any, optimizer: Optimizers, objects: dict[str, Any], *, saving: bool) -> Parts:
    """The arguments of a run's call, with an Accelerator in the place of the model spelled out."""
    if "Accelerator" not in class_names(model):
        return model, optimizer, objects
    if optimizer is not None:
        raise Error("BadUsage", "an Accelerator brings its optimizers with it, so give none beside it.")
    active = model.gradient_state.active_dataloader
    if saving and any(active is one and not following_of(one) for one in model._dataloaders):
        raise Error("BadUsage", "a loader has begun its epoch unseen. Call run.resume(accelerator) after prepare().")
    model, optimizer, own = parts_of(model)
    if taken := sorted(own.keys() & objects.keys()):
        raise Error("BadUsage", f"{taken[0]}= is the name of a part of the Accelerator. Leave it out, or rename it.")
    return model, optimizer, own | objects
