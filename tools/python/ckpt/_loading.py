"""From a checkpoint into live objects, in two halves: all that can be refused, and then all that changes them."""

import collections
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ckpt import _native
from ckpt._errors import CheckpointWarning, Error, printable
from ckpt._mismatches import Mismatches
from ckpt._model import ModelView
from ckpt._module_load import ModuleLoad
from ckpt._optimizer import OptimizerView, TorchOptimizer
from ckpt._optimizer_load import OptimizerLoad
from ckpt._pretrained_load import other_scales
from ckpt._stored import Stored, StoredModule, StoredOptimizer
from ckpt._tensors import is_lazy
from ckpt._tree import child_key


class Load:
    """The bind_ methods only look. Once the mismatches are settled, apply() makes the changes that they planned."""

    def __init__(self, source: Stored, *, strict: bool) -> None:
        self.source = source
        self.mismatches = Mismatches(source.checkpoint.path, strict)
        self.groups_moved = False  # whether some optimizer's groups are in another order than they were saved in
        self._model: ModuleLoad | None = None
        self._steps: list[tuple[str, Callable[[], object], bool]] = []

    def then(self, name: str, step: Callable[[], object], *, optional: bool = False) -> None:
        """Adds a step to apply(). If an optional one raises, a load that is not strict goes on without it."""
        self._steps.append((name, step, optional))

    def apply(self) -> None:
        mismatches = self.mismatches
        mismatches.changed = True
        for name, step, optional in self._steps:
            try:
                step()
            except (MemoryError, torch.OutOfMemoryError, Warning):
                raise
            except Exception as error:
                if isinstance(error, Error) and error.path:  # about the file, and not about the object
                    raise
                mismatches.differs(
                    name, f"refuses its saved state: {type(error).__name__}: {' '.join(str(error).split())}"
                )
                if mismatches.strict or not optional:
                    raise mismatches.refusal() from error
            if mismatches.strict:
                mismatches.settle()
        mismatches.settle()

    def bind_model(self, view: ModelView, stored: StoredModule, *, cast: bool = False) -> ModuleLoad:
        stored = stored.without(self.source.peers.elsewhere(list(view.keys), list(stored.entries)))
        self._model = self.bind_module("", view, stored, cast=cast)
        return self._model

    def bind_module(self, name: str, view: ModelView, stored: StoredModule, *, cast: bool = False) -> ModuleLoad:
        plan = ModuleLoad(self.source, view, stored, self.mismatches, name, cast=cast)
        for adapter, why in other_scales(self.source, stored, view):
            self.mismatches.differs(child_key(name, adapter), why)
        self.then(name or "the model", plan.apply)
        return plan

    def bind_some_optimizers(self, views: list[OptimizerView], *, by_key: bool) -> None:
        """For a part of a checkpoint. Each takes the stored optimizer of its key, or else the only one that fits it."""
        stored = {one.name: one for one in self.source.optimizers()}
        bound = set(self._model.bound.values()) if self._model else set()
        owners: dict[str, str] = {}
        for view in views:
            if view.holder is not None:
                owner = max((name for name in owners if view.name.startswith(f"{name}.")), key=len, default="")
                self.bind_optimizer(view, stored.get(owners.get(owner, "") + view.name.removeprefix(owner)))
                continue
            fitting = [name for name, one in stored.items() if _fits(one, view, bound, self.source)]
            if by_key and stored and view.name not in stored:
                self.mismatches.differs(view.name, f"is none of the stored optimizers, {', '.join(stored)}")
                continue
            if by_key or (len(stored) == 1 and not fitting):
                fitting = [view.name] if by_key else list(stored)
            elif len(fitting) == 1 and not stored[fitting[0]].by_name and _has_twin(view, bound, self.source):
                how = f"fits {fitting[0]}, which may be another module's of the same shapes"
                self.mismatches.differs(view.name, f"{how}: if it is this one's, give it in a dict under that key")
                continue
            if len(fitting) == 1 or not stored:
                owners[view.name] = next(iter(fitting), "")
                self.bind_optimizer(view, stored.pop(owners[view.name], None))
                continue
            how = f"fits {len(fitting)} of the stored optimizers, {', '.join(stored)}"
            self.mismatches.differs(view.name, f"{how}: give it in a dict, under the key of its own")

    def bind_optimizers(self, views: list[OptimizerView]) -> None:
        stored = {one.name: one for one in self.source.optimizers()}
        pairs = {view.name: stored.pop(view.name) for view in views if view.name in stored}
        given = [view for view in views if view.holder is None]
        if not any(view.name in pairs for view in given) and _order_tells(list(stored.values()), self.source):
            for left in (given, [view for view in views if view.name not in pairs]):
                if len(left) == len(stored):
                    pairs |= {view.name: stored.pop(name) for view, name in zip(left, list(stored), strict=True)}
        for view in views:
            self.bind_optimizer(view, pairs.get(view.name))
        for name, one in stored.items():
            if not self._is_for_other_ranks(one):
                self.mismatches.surplus(name)

    def _is_for_other_ranks(self, stored: StoredOptimizer) -> bool:
        names = {member.name for group in stored.groups for member in group.members}
        return bool(self.source.peers.size > 1 and self._model and names and names <= self._model.passed_over)

    def bind_optimizer(self, view: OptimizerView, stored: StoredOptimizer | None) -> None:
        if stored is None and view.holder is None:
            self.mismatches.lacks(view.name)
            return
        if stored and stored.by_name and self._model is None:
            raise Error("BadUsage", f"the state of {printable(view.name)} is stored by name: give the model too.")
        plan = stored and OptimizerLoad(self.source, view, stored, self._model, self.mismatches)
        if plan and not plan.fits:
            return
        self.groups_moved |= bool(plan and plan.groups_moved)
        if plan and view.holder is None:
            self.then(view.name, plan.apply)
            return
        state_before, relink = getattr(view.optimizer, "state", None), _relinker(view.holder, view.optimizer)

        def load_held() -> None:
            # If its holder has just loaded it, it has a new `state`.
            if plan and getattr(view.optimizer, "state", None) is state_before:
                plan.apply()
            relink()
            if getattr(view.optimizer, "state", None) is state_before and not plan and not state_before:
                why = f"it has no state for {view.name} ({view.class_name}), which starts afresh."
                warnings.warn(printable(f"{self.source.checkpoint.path}: {why}"), CheckpointWarning, stacklevel=2)

        self.then(view.name, load_held)


def _fits(stored: StoredOptimizer, view: OptimizerView, bound: set[str], source: Stored) -> bool:
    """Whether it trains some of these stored weights or, if that is not known, has the shapes of the live ones."""
    if stored.by_name:
        return any(member.name in bound for group in stored.groups for member in group.members)
    if [len(group.members) for group in stored.groups] != list(map(len, view.groups)):
        return False
    return all(
        source.manifest.storages[field.storage].shape == list(weight.tensor.shape)
        for group, weights in zip(stored.groups, view.groups, strict=True)
        for member, weight in zip(group.members, weights, strict=True)
        for key, field in member.fields.items()
        if _native.has_weights_shape(key) and not is_lazy(weight.tensor)
    )


def _has_twin(view: OptimizerView, bound: set[str], source: Stored) -> bool:
    """Whether the stored weights that are not loaded have all the shapes that it trains."""
    others = [one for one in source.manifest.storages if one.role != "state" and one.name not in bound]
    shapes = collections.Counter(
        tuple(one.tensor.shape) for group in view.groups for one in group if not is_lazy(one.tensor)
    )
    return shapes <= collections.Counter(tuple(one.shape) for one in others)


def _order_tells(stored: list[StoredOptimizer], source: Stored) -> bool:
    """Whether optimizers of other names may be taken in order: they were a list, or a swap would be noticed."""
    storages = source.manifest.storages
    forms = [
        [
            [[storages[field.storage].shape for field in member.fields.values()] for member in group.members]
            for group in one.groups
        ]
        for one in stored
        if not one.by_name and not one.name.rpartition(".")[2].isdigit()
    ]
    return all(forms.count(form) == 1 for form in forms)


def _relinker(outer: Any, inner: TorchOptimizer) -> Callable[[], None]:
    """load_state_dict gives an optimizer a new state and new groups. Those that a wrapper shared, it shares again."""

    def parts(optimizer: Any, name: str) -> list[int]:
        value = getattr(optimizer, name, None)
        return list(map(id, value)) if isinstance(value, list) else [id(value)]

    names = {"state", "param_groups"} & getattr(outer, "__dict__", {}).keys() & vars(inner).keys()
    shared = {name: getattr(outer, name) for name in names if parts(outer, name) == parts(inner, name)}

    def relink() -> None:
        for name, before in shared.items():
            source, target = (inner, outer) if getattr(outer, name) is before else (outer, inner)
            if parts(source, name) != parts(target, name):
                setattr(target, name, getattr(source, name))

    return relink
