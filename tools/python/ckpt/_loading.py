"""From a checkpoint into live objects, in two halves: all that can be refused, and then all that changes them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ckpt import _native
from ckpt._errors import Error, PartialLoadWarning, printable
from ckpt._manifest import DATA, FIRST_MOMENT, Member, Omitted, Optimizer, Storage
from ckpt._model import ModelView, Weight, match_names
from ckpt._optimizer import MOMENTS, NOT_OPTIONS, OptimizerView
from ckpt._tensors import DTYPE_NAMES, TORCH_DTYPES, allocate, digest_of, fill
from ckpt._tree import Unpacker, references


@dataclass
class Mismatches:
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    reshaped: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def lacks(self, name: str) -> None:
        self._note(self.missing, name, "is missing from the checkpoint")

    def surplus(self, name: str) -> None:
        self._note(self.unexpected, name, "is extra in the checkpoint")

    def differs(self, name: str, how: str) -> None:
        self._note(self.reshaped, name, how)

    def _note(self, names: list[str], name: str, how: str) -> None:
        names.append(name)
        self.lines.append("\n  " + printable(f"{name} {how}"))

    def settle(self, path: str, *, strict: bool) -> None:
        if not self.lines:
            return
        report: Error | PartialLoadWarning
        if strict:
            head = "the checkpoint does not fit, and nothing was changed (strict=False loads what does):"
            report = Error("PlanMismatch", head + "".join(self.lines), path=path)
        else:
            report = PartialLoadWarning(f"{printable(path)}: these were left out:" + "".join(self.lines))
        report.missing, report.unexpected, report.reshaped = self.missing, self.unexpected, self.reshaped
        if isinstance(report, Error):
            raise report
        warnings.warn(report, stacklevel=3)


class Load:
    """The bind_ methods only look. Once the mismatches are settled, apply() makes the changes that they planned."""

    def __init__(self, checkpoint: _native.Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.manifest = checkpoint.manifest()
        self.metadata: dict[Any, Any] = self.manifest.metadata if isinstance(self.manifest.metadata, dict) else {}
        self.unpacker = Unpacker(checkpoint, self.manifest)
        self.mismatches = Mismatches()
        self.fills: list[tuple[int, int, Tensor]] = []
        self.finishers: list[Callable[[], object]] = []
        self.groups_moved = False  # whether some optimizer's groups are in another order than they were saved in
        self._index = self.manifest.index()
        self._tensors: dict[str, Storage | Omitted] = {}
        self._bound: dict[str, str] = {}  # for each live weight that fits, the first name of what is stored for it
        self._slots: dict[tuple[int, str], dict[str, int]] = {}
        tensors: list[Storage | Omitted] = [*self.manifest.storages, *self.manifest.omitted]
        for stored in tensors:
            self._tensors |= dict.fromkeys((stored.name, *stored.aliases), stored)
        for number, storage in enumerate(self.manifest.storages):
            if slot := storage.slot:
                self._slots.setdefault((slot.optimizer, self._tensors[slot.owner].name), {})[slot.name] = number

    def apply(self) -> None:
        fill(self.checkpoint, self.fills)
        for finish in self.finishers:
            finish()

    def weight_names(self) -> list[str]:
        """The names of all that is stored for the model itself."""
        tensors: list[Storage | Omitted] = [self.manifest.storages[i] for i in self.checkpoint.model_storages()]
        names = [name for stored in (*tensors, *self.manifest.omitted) for name in (stored.name, *stored.aliases)]
        of_other_modules = set(references([self.metadata.get("objects"), self.metadata.get("ranks")]))
        return [name for name in names if name not in of_other_modules]

    def bind_weights(self, weights: list[Weight], stored_names: list[str]) -> None:
        matches = match_names((name for weight in weights for name in weight.names), stored_names)
        for weight in weights:
            found = [self._tensors[matches[name]] for name in weight.names if name in matches]
            if not found:
                for name in weight.names:
                    self.mismatches.lacks(name)
            elif why := self._difference(weight, found):
                self.mismatches.differs(weight.names[0], why)
            else:
                self._bound[weight.names[0]] = found[0].name
                if isinstance(found[0], Storage):
                    self.fills.append((self._index[found[0].name], DATA, weight.tensor))
        used = set(matches.values())
        for name in stored_names:
            if name not in used:
                self.mismatches.surplus(name)

    def _difference(self, weight: Weight, found: list[Storage | Omitted]) -> str:
        stored, tensor = found[0], weight.tensor
        live = (DTYPE_NAMES[tensor.dtype], list(tensor.shape))
        if (stored.dtype, stored.shape) != live:
            return f"is stored as {stored.dtype} {stored.shape}, not {live[0]} {live[1]}"
        if len({one.name for one in found}) > 1 and len({self._digest(one) for one in found}) > 1:
            return f"is tied to {', '.join(weight.names[1:])} here, but they are stored with different values"
        if isinstance(stored, Omitted) and digest_of(stored.name, tensor) != stored.digest:
            return "was left out of the checkpoint, and is not the base weight that it was saved with"
        if any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)):
            return "is an expanded view, which cannot be written to" if tensor.numel() else ""
        return ""

    def _digest(self, stored: Storage | Omitted) -> str:
        return stored.digest if isinstance(stored, Omitted) else self.checkpoint.digest(self._index[stored.name])

    def bind_model(self, view: ModelView) -> None:
        self.bind_weights(view.weights, self.weight_names())
        others = self.unpacker.unpack(self.metadata.get("module_state", {}))
        for name in view.others.keys() - others.keys():
            self.mismatches.lacks(name)
        for name in others.keys() - view.others.keys():
            self.mismatches.surplus(name)
        view.state_dict.update({view.keys[name]: value for name, value in others.items() if name in view.others})
        # The model's own hooks still run. Copying a tensor to itself costs nothing.
        self.finishers.append(lambda: view.model.load_state_dict(view.state_dict, strict=False))

    def bind_optimizers(self, views: list[OptimizerView]) -> None:
        if not views:
            return
        self.checkpoint.check_paired()
        stored = self.manifest.optimizers
        numbers = {optimizer.name: number for number, optimizer in enumerate(stored)}
        if len(stored) == len(views) and not any(view.name in numbers for view in views):
            numbers = {view.name: number for number, view in enumerate(views)}
        for view in views:
            number = numbers.pop(view.name, None)
            if number is None:
                self.mismatches.lacks(view.name)
            elif stored[number].class_name not in ("", view.class_name):
                self.mismatches.differs(view.name, f"was saved from {stored[number].class_name}, not {view.class_name}")
            else:
                self._bind_optimizer(view, number, stored[number])
        for name in numbers:
            self.mismatches.surplus(name)

    def _bind_optimizer(self, view: OptimizerView, number: int, stored: Optimizer) -> None:
        places = {
            self._tensors[member.name].name: (place, member)
            for place, group in enumerate(stored.groups)
            for member in group.members
        }
        owned = places.keys() - {
            self._tensors[member.name].name
            for earlier in self.manifest.optimizers[:number]
            for group in earlier.groups
            for member in group.members
        }
        whole = view.optimizer.state_dict()
        whole |= {"state": {}} | self.unpacker.unpack(self.metadata.get("optimizer_state", {}).get(stored.name, {}))
        states: dict[Tensor, dict[str, Any]] = {}
        for place, (group, weights) in enumerate(zip(whole["param_groups"], view.groups, strict=True)):
            origins = set()
            for position, weight in zip(group["params"], weights, strict=True):
                name = self._bound.get(weight.names[0], "")
                state = view.optimizer.state.get(weight.tensor, {})
                if name in places:
                    origin, member = places.pop(name)
                    origins.add(origin)
                    state = self._state(weight, state, number, member, name in owned)
                elif name and weight.tensor.requires_grad:
                    self.mismatches.lacks(f"{view.name}.{weight.names[0]}")
                if state:
                    whole["state"][position] = states[weight.tensor] = state
            self._bind_options(view, stored, place, origins, group)
        for name in places.keys() & self._bound.values():
            # Whether a frozen weight without any state is listed makes no difference.
            stored_weight = self._tensors[name]
            if (
                getattr(stored_weight, "requires_grad", False)
                or getattr(stored_weight, "step", None) is not None
                or (number, name) in self._slots
            ):
                self.mismatches.surplus(f"{view.name}.{name}")
        self.finishers.append(lambda: _restore(view.optimizer, whole, states))

    def _bind_options(
        self, view: OptimizerView, stored: Optimizer, place: int, origins: set[int], group: dict[str, Any]
    ) -> None:
        if len(origins) > 1:
            self.mismatches.differs(
                f"{view.name}.param_groups.{place}", "joins parameters that were in different groups"
            )
            return
        origin = min(origins, default=place)
        self.groups_moved |= origin != place
        if origin < len(stored.groups) and (origins or not stored.groups[origin].members):
            options = self.unpacker.unpack(stored.groups[origin].options)
            group.update({key: value for key, value in options.items() if key not in NOT_OPTIONS})

    def _state(self, weight: Weight, old: dict[str, Any], number: int, member: Member, owns: bool) -> dict[str, Any]:
        """What the optimizer will keep for the weight. Its tensors, reused if they fit, are still to be filled."""
        stored = self._tensors[member.name]
        state: dict[str, Any] = {}

        def place(key: str, index: int, kind: int, dtype: str) -> None:
            storage, parameter, tensor = self.manifest.storages[index], weight.tensor, old.get(key)
            wanted = (TORCH_DTYPES[dtype], storage.shape)
            if not isinstance(tensor, Tensor) or (tensor.dtype, list(tensor.shape)) != wanted:
                # A fused optimizer walks raw memory, so what has the weight's shape must have its strides.
                like = storage.shape == list(parameter.shape) and key != "step"
                tensor = torch.empty_like(parameter, dtype=wanted[0]) if like else allocate(storage, dtype)
            state[key] = tensor
            self.fills.append((index, kind, tensor))

        if owns and isinstance(stored, Storage):
            if stored.step is not None:
                state["step"] = torch.tensor(float(stored.step), dtype=torch.float32, device="cpu")
            for kind, key in enumerate(MOMENTS if stored.role == "trainable" else (), FIRST_MOMENT):
                place(key, self._index[stored.name], kind, stored.moment_dtype or "f32")
        for key, index in self._slots.get((number, stored.name), {}).items():
            place(key, index, DATA, self.manifest.storages[index].dtype)
        return state | dict(self.unpacker.unpack(member.state))


def _restore(optimizer: torch.optim.Optimizer, whole: dict[str, Any], states: dict[Tensor, dict[str, Any]]) -> None:
    optimizer.load_state_dict(whole)
    # That has cast every tensor to its parameter's dtype, and taken strings apart.
    for parameter, state in states.items():
        live = optimizer.state[parameter]
        for key, value in state.items():
            if isinstance(value, Tensor) and isinstance(live.get(key), Tensor):
                # NAdam keeps this scalar where it keeps the step, which is usually not on the device.
                live[key] = value.to(live["step" if key == "mu_product" else key].device)
            elif isinstance(value, str | bytes):
                live[key] = value
