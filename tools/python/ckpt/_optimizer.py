"""An optimizer's state by the weights that it belongs to, and not by their positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ckpt._errors import Error, printable
from ckpt._model import ModelView, Weight, class_names
from ckpt._tensors import check_tensor, identity, sharded

TorchOptimizer = torch.optim.Optimizer
Optimizers = TorchOptimizer | Sequence[TorchOptimizer] | Mapping[str, TorchOptimizer] | None

MOMENTS = ("exp_avg", "exp_avg_sq")
NOT_OPTIONS = ("params", "param_names")


@dataclass
class OptimizerView:
    name: str
    optimizer: TorchOptimizer
    groups: list[list[Weight]]

    @property
    def class_name(self) -> str:
        return type(self.optimizer).__name__

    @property
    def has_moments(self) -> bool:
        return bool(class_names(self.optimizer) & {"Adam", "AdamW"})


def _view(name: str, optimizer: Any, model: ModelView) -> OptimizerView:
    # Accelerate's and Lightning's wrappers keep no state of their own.
    while class_names(optimizer) & {"AcceleratedOptimizer", "LightningOptimizer"}:
        optimizer = optimizer.optimizer
    if any(kind.startswith(("ZeroRedundancy", "DeepSpeedZero")) for kind in class_names(optimizer)):
        raise sharded(name, "ZeRO")
    if not isinstance(optimizer, TorchOptimizer):
        raise Error("BadUsage", f"{printable(name)} is a {type(optimizer).__name__}, not an optimizer.")
    groups: list[list[Weight]] = []
    for number, group in enumerate(optimizer.param_groups):
        groups.append([])
        for position, parameter in enumerate(group["params"]):
            place = f"parameter {position} of group {number} of {printable(name)}"
            check_tensor(place, parameter)
            if identity(parameter) not in model.by_identity:
                way_out = "Give all that is trained as the model, in a ModuleDict if need be."
                raise Error("BadUsage", f"{place} is not in the model, so it has no name. {way_out}")
            groups[-1].append(model.by_identity[identity(parameter)])
    return OptimizerView(name, optimizer, groups)


def view_optimizers(optimizers: Optimizers, model: ModelView) -> list[OptimizerView]:
    if optimizers is None:
        return []
    if isinstance(optimizers, Mapping):
        return [_view(str(name), one, model) for name, one in optimizers.items()]
    if isinstance(optimizers, Sequence):
        return [_view(f"optimizer.{i}" if i else "optimizer", one, model) for i, one in enumerate(optimizers)]
    return [_view("optimizer", optimizers, model)]


def whole_step(step: object) -> int | None:
    """The count in an optimizer's "step", if it is one."""
    if isinstance(step, Tensor) and step.dim() == 0 and not step.is_complex():
        step = step.item()
    return int(step) if isinstance(step, int | float) and 0 <= step < 2**63 and step == int(step) else None
