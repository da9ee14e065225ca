"""A stored optimizer into a live one, by one call of its load_state_dict: by name where the names are facts, and
otherwise by position."""

import contextlib
from typing import Any, TypeGuard

import torch
from torch import Tensor

from ckpt import _native
from ckpt._boxes import is_distributed, local_of
from ckpt._held import held_by, same
from ckpt._merging import is_same
from ckpt._mismatches import Mismatches
from ckpt._model import Weight, class_names, match_names
from ckpt._module_hooks import overrides
from ckpt._module_load import ModuleLoad
from ckpt._optimizer import OptimizerView, TorchOptimizer
from ckpt._stored import Stored, StoredGroup, StoredMember, StoredOptimizer
from ckpt._tensors import TORCH_DTYPES, Target, allocate, fill, is_lazy, oddity

_Members = list[StoredMember | None]  # for each parameter of a group; None keeps the state that it has


class OptimizerLoad:
    """Making it only looks, and notes the mismatches. apply() comes after the model's, which may size the weights."""

    def __init__(
        self,
        source: Stored,
        view: OptimizerView,
        stored: StoredOptimizer,
        model: ModuleLoad | None,
        mismatches: Mismatches,
    ) -> None:
        self.view = view
        self.groups_moved = False  # whether its groups are in another order than they were saved in
        self._source, self._stored, self._model, self._mismatches = source, stored, model, mismatches
        optimizer = view.local
        self._hooked = overrides(optimizer, TorchOptimizer, "load_state_dict") or bool(
            getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)
        )
        self._stock = type(optimizer).__module__.startswith("torch.optim.") and not self._hooked
        self._groups: list[tuple[dict[Any, Any], _Members]] = []
        self._last_origin = -1
        self._as_stored = False  # whether only its hooks can make the stored groups fit
        self._rest = source.unpacker.unpack(stored.rest, view.name)
        why = self._other_class() or self._bind()
        self.fits = not why
        if why:
            mismatches.differs(view.name, why)

    def _other_class(self) -> str:
        view, stored = self.view, self._stored
        options = [group.options for group in stored.groups]
        if not stored.by_name and self._stock:
            # Later versions of PyTorch add only options that are off by default.
            needed = [key for key, value in view.local.defaults.items() if value and not isinstance(value, bool)]
            if absent := [key for key in needed if any(key not in group for group in options)]:
                return f"was saved from another class than {view.class_name}: it has no {', '.join(absent)}"
        if stored.class_name in ("", view.class_name) or (self._source.is_foreign and not self._stock):
            return ""
        kinds = class_names(view.local)
        if stored.class_name in ("Adam", "AdamW") and view.is_adam:
            # AdamW is Adam with decoupled decay: Adam takes that option from the state, and AdamW insists on it.
            stated = bool(options) and all(group.get("decoupled_weight_decay") for group in options)
            decoupled = "AdamW" in kinds or view.local.defaults.get("decoupled_weight_decay")
            if stated or (bool(decoupled) if stored.class_name == "AdamW" else "AdamW" not in kinds):
                return ""
        elif stored.class_name in kinds:
            return ""
        return f"was saved from {stored.class_name}, not {view.class_name}"

    def _bind(self) -> str:
        view, stored = self.view, self._stored
        names = [[member.name for member in group.members] for group in stored.groups]
        if stored.own_form:
            return (
                "" if names == view.names else "has a state dict of its own form, and was saved with other parameters"
            )
        weights = [weight for group in view.groups for weight in group]
        flat = [name for group in names for name in group]
        matches = match_names((name for weight in weights for name in weight.names if name), flat)
        found = {weight.names[0]: matches[name] for weight in weights for name in weight.names if name in matches}
        # PyTorch ignores the names in a state dict, which may be relative to anything. They count if all are ours.
        all_ours = flat and sorted(flat) == sorted(found.get(weight.names[0], "?") for weight in weights)
        if (stored.by_name or all_ours) and all(weight.names[0] for weight in weights):
            self._bind_by_name(found | (self._model.bound if self._model and stored.by_name else {}))
            return ""
        sizes = [[len(group) for group in groups] for groups in (names, view.groups)]
        if sizes[0] != sizes[1]:
            self._as_stored = self._hooked
            return "" if self._hooked else f"is stored by position, in groups of {sizes[0]} parameters, not {sizes[1]}"
        for place, (group, live) in enumerate(zip(stored.groups, view.groups, strict=True)):
            pairs = enumerate(zip(group.members, live, strict=True))
            members = [self._checked(member, weight, f"param_groups.{place}.{i}") for i, (member, weight) in pairs]
            self._groups.append(
                (self._source.unpacker.unpack(group.options, f"{view.name}.param_groups.{place}"), members)
            )
        return ""

    def _checked(self, member: StoredMember, weight: Weight, place: str) -> StoredMember | None:
        """PyTorch would take state of any shape, and fail at the next update or, if fused, write out of bounds."""
        name, shape = weight.names[0], weight.tensor.shape if not is_lazy(weight.tensor) else None
        if self._model and name in self._model.misfits:
            return None
        unknown = shape is None or self._hooked or (self._model and name in self._model.resizable)
        for key, field in () if unknown else member.fields.items():
            stored = self._source.manifest.storages[field.storage].shape
            known = _native.has_weights_shape(key) if self._stock else key in _native.MOMENTS and self.view.is_adam
            if known and stored != list(shape or ()):
                how = f"has its {key} stored as {stored}, not {list(shape or ())}"
                self._mismatches.differs(f"{self.view.name}.{name or place}", how)
                return None
        return member

    def _bind_by_name(self, stored_names: dict[str, str]) -> None:
        view, groups = self.view, self._stored.groups
        reported, undecided = (self._model.reported, self._model.undecided) if self._model else (set(), set())
        passed_over = self._model.passed_over if self._model else frozenset()
        places: dict[str, tuple[int, StoredMember]] = {}
        for origin, group in enumerate(groups):
            for member in group.members:
                places.setdefault(member.name, (origin, member))
        left = places.keys() - {stored_names.get(name) for group in view.names for name in group}
        for place, weights in enumerate(view.groups):
            origins = set()
            members: _Members = [None] * len(weights)
            for position, weight in enumerate(weights):
                live = weight.names[0]
                name = stored_names.get(live, "")
                if not name and (live in undecided or not view.listed) and place < len(groups):
                    # A hook gives the weight its values from under another name, and PyTorch goes by position.
                    same_place = (
                        groups[place].members[position].name if len(groups[place].members) == len(weights) else ""
                    )
                    name = same_place if same_place in left - reported else ""
                    left.discard(name)
                if name in places:
                    origins.add(places[name][0])
                    members[position] = self._checked(places[name][1], weight, "")
                elif weight.tensor.requires_grad and live not in reported:
                    self._mismatches.lacks(f"{view.name}.{live}")
            self._groups.append((self._options(place, origins), members))
        for name, (_, member) in places.items():
            if name in left and member.trained and name not in reported and name not in passed_over:
                self._mismatches.surplus(f"{view.name}.{name}")

    def _options(self, place: int, origins: set[int]) -> dict[Any, Any]:
        """What is not stored, as of a file of the trainer, stays as it is."""
        groups, live = self._stored.groups, self.view.optimizer.param_groups[place]
        options = {key: value for key, value in live.items() if key != "params"}
        origin = min(origins, default=place)
        self.groups_moved |= len(origins) > 1
        if not all(is_same(groups[one].options, groups[origin].options) for one in origins):
            name = f"{self.view.name}.param_groups.{place}"
            self._mismatches.differs(name, "joins parameters that were in different groups")
        elif origin < len(groups) and (origins or not groups[origin].members):
            # A pipeline's stage has only some of the groups.
            self.groups_moved |= origin <= self._last_origin if self._source.peers.size > 1 else origin != place
            self._last_origin = origin
            options |= self._source.unpacker.unpack(groups[origin].options, f"{self.view.name}.param_groups.{origin}")
        return options

    def apply(self) -> None:
        optimizer = self.view.optimizer
        if self._stored.own_form:
            optimizer.load_state_dict(self._rest)
            return
        whole, states = self._state_dict()
        inner = [one for _, one in held_by("", optimizer, set()) if isinstance(one, TorchOptimizer)]

        names = self._model.cast if self._model else set()
        cast = {id(weight.tensor) for group in self.view.groups for weight in group if weight.names[0] in names}

        def keep_forms(loaded: TorchOptimizer) -> None:
            for parameter, state in states.items():
                if isinstance(loaded.state.get(parameter), dict) and id(parameter) not in cast:
                    _uncast(loaded.state[parameter], state)

        with contextlib.ExitStack() as hooks:
            # A file without weights does not tell whether its dtypes go with these, so there the cast stands.
            keeps_forms = self._model is not None and bool(self._model.bound)
            # Newer PyTorch warns of the cast that is undone here, and means to drop it, though cast weights need it.
            if keeps_forms and (dtype_policy := getattr(torch.optim, "preserve_state_dtype_on_load", None)):
                hooks.enter_context(dtype_policy(False))
            for one in [optimizer, *inner] if keeps_forms else ():
                if hasattr(one, "_optimizer_load_state_dict_post_hooks"):
                    hooks.enter_context(one.register_load_state_dict_post_hook(keep_forms, prepend=True))
            if self.view.local is not optimizer:  # ZeRO only adds to what it has
                self.view.local.state.clear()
            optimizer.load_state_dict(whole)

    def _state_dict(self) -> tuple[dict[str, Any], dict[Tensor, dict[Any, Any]]]:
        """As the live optimizer would have given it; and its states again, by parameter."""
        optimizer, unpack = self.view.optimizer, self._source.unpacker.unpack
        whole = {**self._rest, "state": dict(self._rest.get("state", {})), "param_groups": []}
        states: dict[Tensor, dict[Any, Any]] = {}
        targets: dict[int, Target] = {}
        groups, parameters = self._groups, [group["params"] for group in optimizer.param_groups]
        if self._as_stored:
            groups = [(unpack(group.options), list(group.members)) for group in self._stored.groups]
            parameters = [[None] * len(members) for _, members in groups]
        misfits = self._model.misfits if self._model else set()  # some have shown only as the model was loaded
        left_out = {id(weight.tensor) for group in self.view.groups for weight in group if weight.names[0] in misfits}
        local = self.view.local
        held = {id(parameter) for group in local.param_groups for parameter in group["params"]}
        first = 0
        for place, ((options, members), live) in enumerate(zip(groups, parameters, strict=True)):
            group = options | {"params": list(range(first, first + len(members)))}
            if "param_names" not in group and (names := self._param_names(place, members)):
                group["param_names"] = names
            whole["param_groups"].append(group)
            for position, member, parameter in zip(group["params"], members, live, strict=True):
                if parameter in states or (local is not optimizer and id(parameter) not in held):
                    continue
                if member is None or id(parameter) in left_out:
                    state = local.state.get(parameter, {})
                else:
                    state = self._state(member, parameter, targets)
                if state:
                    whole["state"][position] = state
                    if parameter is not None:
                        states[parameter] = dict(state)
            first += len(members)
        fill(self._source.checkpoint, list(targets.values()))
        return whole, states

    def _param_names(self, place: int, members: _Members) -> list[str]:
        groups: list[StoredGroup] = self._stored.groups
        in_order = place < len(groups) and list(map(id, groups[place].members)) == list(map(id, members))
        return groups[place].param_names if in_order else []

    def _state(self, member: StoredMember, parameter: Tensor | None, targets: dict[int, Target]) -> dict[Any, Any]:
        """Its tensors are still to be filled. Unless hooks could tell, they are those that the optimizer has."""
        old = {} if self._hooked else self.view.local.state.get(parameter, {})  # type: ignore[arg-type]
        state = {} if member.step is None else {"step": member.step}
        for key, field in member.fields.items():
            storage, dtype = self._source.manifest.storages[field.storage], TORCH_DTYPES[field.dtype]
            tensor = old.get(key)
            if _has_shape(tensor, storage.shape) and tensor.dtype == dtype and _place(tensor) not in targets:
                state[key] = tensor
            elif _has_shape(parameter, storage.shape) and key != "step":
                # A fused optimizer walks raw memory, so what has the weight's shape must have its strides.
                state[key] = torch.empty_like(parameter, dtype=dtype)
            elif parameter is not None and is_distributed(parameter) and storage.shape:
                state[key] = parameter.detach().new_empty(storage.shape, dtype=dtype)  # as Adafactor makes its factors
            else:
                state[key] = allocate(storage, field.dtype)
            targets[_place(state[key])] = (field.storage, field.kind, state[key])
        return state | dict(self._source.unpacker.unpack(member.values))


def _place(tensor: Tensor) -> int:
    return local_of(tensor).data_ptr() or id(tensor)


def _has_shape(value: object, shape: list[int]) -> TypeGuard[Tensor]:
    """And memory of its own for each element."""
    return isinstance(value, Tensor) and not oddity(value) and list(value.shape) == shape and 0 not in value.stride()


def _uncast(loaded: Any, given: Any) -> None:
    """load_state_dict casts each tensor to its parameter's dtype and takes strings apart, so an optimizer that keeps
    other dtypes would not go on as it was. This undoes that, and nothing that a hook did."""
    for key, value in given.items() if isinstance(given, dict) else enumerate(given):
        if key not in (loaded if isinstance(loaded, dict) else range(len(loaded))):
            continue
        now = loaded[key]
        if isinstance(value, Tensor) and isinstance(now, Tensor) and now is not value:
            # NAdam keeps this scalar where it keeps the step, which is usually not on the device.
            device = (
                loaded["step"].device if key == "mu_product" and isinstance(loaded.get("step"), Tensor) else now.device
            )
            moved = now.dtype != value.dtype or now.device != device
            if moved and key != "step" and same(now, value.to(now.device, now.dtype)):
                loaded[key] = value.to(device)
        elif isinstance(value, str) and isinstance(now, str) and now.startswith("<generator object"):
            loaded[key] = value
        elif type(value) in (dict, list) and type(now) is type(value):
            _uncast(now, value)
