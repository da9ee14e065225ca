"""An optimizer's state by the weights that it belongs to, and not by their positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ckpt._boxes import check_boxes
from ckpt._errors import Error, printable
from ckpt._held import held_by, within
from ckpt._model import ModelView, Weight, class_names
from ckpt._tensors import identity
from ckpt._zero import check_zero, is_zero, state_dict_of_zero

TorchOptimizer = torch.optim.Optimizer
Optimizers = TorchOptimizer | Sequence[TorchOptimizer] | Mapping[str, TorchOptimizer] | None

NOT_OPTIONS = ("params", "param_names")

_INTO_THE_MODEL = "Give all that is trained as the model, in a ModuleDict if need be."


@dataclass
class OptimizerView:
    name: str
    optimizer: TorchOptimizer
    groups: list[list[Weight]]  # the name of a parameter that is not the model's is empty
    listed: bool  # whether each parameter is a weight of its own in the model's state dict
    holder: Any = None  # of one that was not given, but found in an attribute

    @property
    def local(self) -> TorchOptimizer:
        """The one that has this rank's state."""
        local: TorchOptimizer = vars(self.optimizer)["optim"] if is_zero(self.optimizer) else self.optimizer
        return local

    @property
    def class_name(self) -> str:
        return type(self.local).__name__

    @property
    def is_adam(self) -> bool:
        return bool(class_names(self.local) & {"Adam", "AdamW"})

    @property
    def names(self) -> list[list[str]]:
        return [[weight.names[0] for weight in group] for group in self.groups]

    @cached_property
    def state_dict(self) -> Any:
        return state_dict_of_zero(self.optimizer) if is_zero(self.optimizer) else self.optimizer.state_dict()

    def has_usual_form(self) -> bool:
        try:
            groups, states = self.state_dict["param_groups"], self.state_dict["state"]
            lists = [group["params"] for group in groups]
            is_plain = all(isinstance(states.get(key, {}), Mapping) for keys in lists for key in keys)
            return is_plain and list(map(len, lists)) == list(map(len, self.groups))
        except (LookupError, TypeError, AttributeError):
            return False

    def whole_state(self) -> dict[str, Any]:
        """For one whose state cannot lie beside the weights."""
        return {"class": self.class_name, "names": self.names, "state_dict": self.state_dict}

    def is_saved_in(self, states: Any) -> bool:
        """Of one that is held, whether these states have its own. If not, they must have what it trains."""
        if not self.has_usual_form():
            return within(self.state_dict, states)
        if self.state_dict["state"] and all(within(self.state_dict[key], states) for key in ("state", "param_groups")):
            return True
        strangers = [weight.tensor for group in self.groups for weight in group if not weight.names[0]]
        if self.state_dict["state"] and not all(within(tensor, states) for tensor in strangers):
            why = f"{self.name} ({self.class_name}) trains tensors that are in no state dict, so they would be lost."
            raise Error("BadUsage", f"{printable(why)} {_INTO_THE_MODEL}", self.name)
        return False


def unwrapped(optimizer: Any) -> Any:
    """Accelerate's and Lightning's wrappers keep no state of their own."""
    while class_names(optimizer) & {"AcceleratedOptimizer", "LightningOptimizer"}:
        optimizer = optimizer.optimizer
    return optimizer


def view_optimizer(name: str, optimizer: Any, model: ModelView | None, holder: Any = None) -> OptimizerView:
    optimizer = unwrapped(optimizer)
    check_zero(name, optimizer)
    if not isinstance(optimizer, TorchOptimizer):
        raise Error("BadUsage", f"{printable(name)} is a {type(optimizer).__name__}, not an optimizer.")
    view = OptimizerView(name, optimizer, [], listed=True, holder=holder)
    owners = {id(weight.tensor): weight for weight in model.weights} if model else {}
    keys = {id(tensor): key for key, tensor in reversed(model.own.items())} if model else {}
    parameters: dict[int, Tensor] = {}
    for number, group in enumerate(optimizer.param_groups):
        view.groups.append([])
        for position, parameter in enumerate(group["params"]):
            weight = owners.get(id(parameter)) or (model.by_identity.get(identity(parameter)) if model else None)
            if weight is None:
                weight = Weight([model.name_of(keys.get(id(parameter), "")) if model else ""], parameter)
                view.listed = False
                if model and holder is None:
                    _check_unlisted(f"parameter {position} of group {number} of {printable(name)}", weight, model)
            view.listed &= parameters.setdefault(id(weight), parameter) is parameter
            view.groups[-1].append(weight)
    return view


def _check_unlisted(place: str, weight: Weight, model: ModelView) -> None:
    """A parameter that the state dict does not show is saved only if hooks show it in another form."""
    check_boxes(place, weight.tensor)
    if not weight.names[0]:
        raise Error("BadUsage", f"{place} is not in the model, so it has no name. {_INTO_THE_MODEL}")
    if weight.tensor.requires_grad and not model.derived:
        why = f"{place}, {printable(weight.names[0])}, is trained but is not in the model's state dict."
        raise Error("BadUsage", f"{why} Let state_dict() give it, or freeze it.")


def by_name(optimizers: Optimizers) -> dict[str, Any]:
    if isinstance(optimizers, Mapping):
        return {str(name): one for name, one in optimizers.items()}
    listed = optimizers if isinstance(optimizers, Sequence) else [] if optimizers is None else [optimizers]
    return {f"optimizer.{i}" if i else "optimizer": one for i, one in enumerate(listed)}


def view_optimizers(optimizers: Optimizers, model: ModelView | None) -> list[OptimizerView]:
    """Those that are given, and then those that they hold."""
    views = [view_optimizer(name, one, model) for name, one in by_name(optimizers).items()]
    seen = {id(one) for view in views for one in (view.optimizer, view.local)} | {id(model and model.model)}
    for outer in list(views):
        for path, inner in held_by(outer.name, outer.optimizer, seen):
            if isinstance(inner, TorchOptimizer) and unwrapped(inner) is inner:
                views.append(view_optimizer(path, inner, model, outer.optimizer))
    return views


def whole_step(step: object) -> int | None:
    """The count in an optimizer's "step", if it is one."""
    if isinstance(step, Tensor) and step.dim() == 0 and not step.is_complex():
        step = step.item()
    return int(step) if isinstance(step, int | float) and 0 <= step < 2**63 and step == int(step) else None
