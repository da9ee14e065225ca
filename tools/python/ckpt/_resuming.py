"""What a step of a run holds besides the model and its optimizers, and the way back from a step into all of them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from ckpt import _native
from ckpt._buckets import BUCKETS, bucket_orders, restore_buckets
from ckpt._elastic import find_twins
from ckpt._held import GENERATOR_TYPES, held_by
from ckpt._loader import ResumableLoader
from ckpt._loading import Load
from ckpt._model import view_model
from ckpt._object_load import bind_objects
from ckpt._objects import GENERATORS, accessors, global_generators
from ckpt._optimizer import Optimizers, OptimizerView, TorchOptimizer, unwrapped, view_optimizer, view_optimizers
from ckpt._peers import Peers, consult
from ckpt._ranks import Ranks
from ckpt._saving import draft_model
from ckpt._stored import Stored
from ckpt._tensors import Draft
from ckpt._tree import entries_of


def _held(model: nn.Module, optimizers: list[OptimizerView], objects: dict[str, Any]) -> dict[str, Any]:
    """By path, what was not given, but lies in an attribute of something that was. An optimizer comes as its view."""
    owners = {"model": model} | {view.name: view.optimizer for view in optimizers} | objects
    seen, found = {id(one) for one in (*owners.values(), *(view.local for view in optimizers))}, {}
    for name, owner in owners.items():
        for path, value in () if isinstance(owner, ResumableLoader) else held_by(name, owner, seen):
            if not isinstance(value, TorchOptimizer):
                found[path] = value
            elif unwrapped(value) is value:
                found[path] = view_optimizer(path, value, view_model(model), owner)
    return found


def _gather_states(model: nn.Module, optimizer: Optimizers, objects: dict[str, Any]) -> dict[str, Any]:
    """This rank's state of each object by its keyword, and that of the global generators under GENERATORS.

    What the model, an optimizer or an object holds in its attributes is there too, by its path.
    """
    objects = {name: value for name, value in objects.items() if value is not None}
    states = {name: accessors(name, value)[0]() for name, value in objects.items()}
    optimizers = view_optimizers(optimizer, None)
    held = _held(model, optimizers, objects)
    saved = list(states.values())
    for path, value in held.items():
        if not isinstance(value, OptimizerView):
            # It is small, and an equal state in its holder's may be its twin's.
            states[path] = accessors(path, value)[0]()
        elif not value.is_saved_in([view_model(model).others, *saved, *(one.state_dict for one in optimizers)]):
            states[path] = value.whole_state()
    return states | {GENERATORS: global_generators()}


def draft_step(
    step: int | None,
    model: nn.Module,
    optimizer: Optimizers,
    objects: dict[str, Any],
    *,
    extra: Any,
    frozen: bool,
    alone: bool = False,
) -> Draft:
    """Collective, unless one rank of a job saves `alone`."""
    orders = [] if alone else bucket_orders(model)
    states = _gather_states(model, optimizer, objects) | ({BUCKETS: orders} if orders else {})
    values = {"extra": extra, "objects": states}
    draft = draft_model(model, optimizer, values, frozen=frozen, objects=objects)
    draft.manifest.step = step
    return draft


def _generators_among(model: nn.Module, optimizer: Optimizers, objects: dict[str, Any]) -> dict[str, Any]:
    """By keyword or by path, those of loaders included."""
    found = objects | _held(model, view_optimizers(optimizer, None), objects)
    for name, value in objects.items():
        if isinstance(value, ResumableLoader):
            found |= {f"{name}.{path}": one for path, one in value.generators().items()}
    return {name: value for name, value in found.items() if isinstance(value, GENERATOR_TYPES)}


def is_a_step(checkpoint: _native.Checkpoint) -> bool:
    """Whether a Run has saved it."""
    metadata = entries_of(checkpoint.manifest().metadata)
    return {"objects", "ranks"} <= metadata.keys() or GENERATORS in entries_of(metadata.get("objects"))


@dataclass
class Resume:
    """A step that fits the live objects, none of which has changed yet."""

    step: int
    extra: Any
    _loading: Load

    def apply(self) -> None:
        """Restores them. A mismatch that only an object's load_state_dict can find is raised here."""
        self._loading.apply()


def check_storable(model: nn.Module, optimizer: Optimizers, objects: dict[str, Any]) -> None:
    """Refuses, before any training, what no step could hold."""
    view = view_model(model)
    view_optimizers(optimizer, view)
    view.check_storable(once_run=True)
    for name, value in objects.items():
        if value is not None:
            accessors(name, value)


def peers_of(ranks: Ranks, checkpoint: _native.Checkpoint, model: nn.Module) -> Peers:
    return consult(ranks, checkpoint, lambda: view_model(model).named_state_dict())


def plan_resume(
    ranks: Ranks,
    step: _native.Checkpoint,
    model: nn.Module,
    optimizer: Optimizers,
    objects: dict[str, Any],
    *,
    strict: bool,
    elastic: bool,
    takes_part: bool = False,
) -> Resume:
    """Collective. Refuses what does not fit the verified step, and changes nothing.

    With `takes_part` the step may have optimizers and objects that are not given.
    """
    objects = {name: value for name, value in objects.items() if value is not None}
    peers = peers_of(ranks, step, model)
    twins = find_twins(ranks, lambda: _generators_among(model, optimizer, objects)) if elastic else None

    def plan() -> Resume:
        view = view_model(model)
        optimizers = view_optimizers(optimizer, view)
        for name, value in objects.items():
            accessors(name, value)
        loading = Load(Stored(step, peers), strict=strict)
        if orders := loading.source.metadata.get("objects", {}).get(BUCKETS):
            loading.then(BUCKETS, partial(restore_buckets, model, orders))
        loading.bind_model(view, loading.source.model(view.keys))
        loading.mismatches.allows_surplus = takes_part
        loading.bind_optimizers(optimizers)
        bind_objects(loading, objects, _held(model, optimizers, objects), twins)
        loading.mismatches.allows_surplus = False
        extra = loading.source.extra()
        loading.mismatches.settle()
        return Resume(loading.source.manifest.step or 0, extra, loading)

    return ranks.agree(plan)
