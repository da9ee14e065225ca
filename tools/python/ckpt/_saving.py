"""From a model and its optimizers to a draft of their checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ckpt._boxes import is_distributed
from ckpt._errors import unstorable
from ckpt._manifest import Group, Member, Omitted, Optimizer, Ref, Slot, Storage
from ckpt._model import ModelView, Weight, usual_version, view_model
from ckpt._native import MOMENTS
from ckpt._optimizer import NOT_OPTIONS, Optimizers, OptimizerView, view_optimizers, whole_step
from ckpt._pretrained import Folder, folders_of
from ckpt._tensors import DTYPE_NAMES, EXTRA, OPTIMIZERS, REST, WEIGHTS, Draft, check_tensor, digest_of, storage_of
from ckpt._tree import Packer, Weights, child_key, references


def _take_moments(state: dict[str, Any], weight: Weight) -> list[Tensor]:
    """Removes and returns the two moments, if f32 holds them without loss."""
    moments = [state.get(key) for key in MOMENTS]
    tensors = [moment for moment in moments if isinstance(moment, Tensor) and moment.shape == weight.tensor.shape]
    dtypes = {tensor.dtype for tensor in tensors}
    if len(tensors) != 2 or len(dtypes) != 1 or not dtypes <= {torch.float32, torch.float16, torch.bfloat16}:
        return []
    for key in MOMENTS:
        check_tensor(f"{key} of {weight.names[0]}", state.pop(key))
    return tensors


class _Builder:
    def __init__(self, draft: Draft, model: ModelView) -> None:
        self.draft = draft
        self.packer = Packer(draft)
        self.packer.keeps_classes = True
        self.numbers: dict[str, int] = {}  # of each weight's storage, by its first name
        self.owned: set[str] = set()  # the weights that an optimizer has listed
        self.members = 0  # that the optimizers have listed so far
        self.rests: dict[str, Any] = {}  # what optimizers keep besides their state and groups
        self.wholes: dict[str, Any] = {}  # the optimizers whose state cannot lie beside the weights
        for name in model.keys:
            draft.claim(name)

    def add_weight(self, weight: Weight, keep_frozen: bool, has_state: bool) -> None:
        name, tensor = weight.names[0], weight.tensor
        is_parameter = isinstance(tensor, nn.Parameter)
        storage = storage_of(name, tensor, "frozen" if is_parameter or has_state else "state")
        storage.aliases = weight.names[1:]
        storage.requires_grad = tensor.requires_grad if is_parameter else None
        if keep_frozen or has_state or storage.requires_grad is not False:
            self.numbers[name] = len(self.draft.tensors)
            self.draft.add(storage, tensor)
        else:
            digest = "" if is_distributed(tensor) else digest_of(name, tensor)
            self.draft.undigested |= {} if digest else {name: tensor}
            self.draft.manifest.omitted.append(Omitted(name, storage.dtype, storage.shape, storage.aliases, digest))

    def pack_value(self, value: Any, key: str) -> Any:
        """The caller gets `extra` back as plain data. All else goes to live objects."""
        self.packer.keeps_classes = key != "extra"
        self.draft.place = (EXTRA if key == "extra" else REST,)
        packed = self.packer.pack(value, key)
        self.packer.keeps_classes, self.draft.place = True, (REST,)
        return packed

    def add_folder(self, path: str, folder: Folder) -> dict[str, Any]:
        files = {}
        for name, text in folder.files.items():
            data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
            storage = storage_of(self.draft.claim(f"{path}/{name}".removeprefix("/")), data, "state")
            storage.attachment = True
            self.draft.add(storage, data)
            files[name] = Ref(storage.name)
        weights = Packer(self.draft).pack(folder.weights, path)
        return {"files": files, "weights": weights} | ({"trained": folder.trained} if folder.trained else {})

    def _advance(self) -> None:
        """The next storages have their place whether or not this rank has any for the members before."""
        self.members += 1
        self.draft.place = (OPTIMIZERS, self.members)

    def add_whole_optimizer(self, view: OptimizerView) -> None:
        optimizers = self.draft.manifest.optimizers
        first = len(optimizers)
        self._advance()
        self.wholes[view.name] = self.packer.pack(Weights(view.whole_state()), view.name)
        optimizers[first:] = [Optimizer(view.name, view.class_name, []), *optimizers[first + 1 :]]

    def add_optimizer(self, view: OptimizerView) -> None:
        whole = dict(view.state_dict)
        states, groups = dict(whole.pop("state")), []
        for number, (group, weights) in enumerate(zip(whole.pop("param_groups"), view.groups, strict=True)):
            options = {key: value for key, value in group.items() if key not in NOT_OPTIONS}
            pairs = zip(group["params"], weights, strict=True)
            members = [self._member(view, weight, dict(states.pop(position, {}))) for position, weight in pairs]
            self._advance()
            groups.append(Group(self.packer.pack(options, f"{view.name}.param_groups.{number}"), members))
        self.draft.manifest.optimizers.append(Optimizer(view.name, view.class_name, groups))
        if states:  # kept under keys of the optimizer's own
            whole["state"] = states
        if whole:
            self.rests[view.name] = self.packer.pack(whole, view.name)

    def _member(self, view: OptimizerView, weight: Weight, state: dict[str, Any]) -> Member:
        name = weight.names[0]
        self._advance()
        if state and name not in self.owned and name in self.numbers:
            self._take_own_fields(weight, state)
        self.owned.add(name)
        for key in [key for key, value in state.items() if isinstance(value, Tensor) and isinstance(key, str)]:
            slot = storage_of(self.draft.claim(f"{view.name}.{name}.{key}"), state[key], "state")
            slot.slot = Slot(name, key, len(self.draft.manifest.optimizers))
            self.draft.add(slot, state.pop(key))
        return Member(name, self.packer.pack(state, f"{view.name}.{name}"))

    def _take_own_fields(self, weight: Weight, state: dict[str, Any]) -> None:
        """A step in any but PyTorch's usual form, a float32 scalar, stays in the state too, to come back as it was."""
        number = self.numbers[weight.names[0]]
        storage: Storage = self.draft.manifest.storages[number]
        step = state.get("step")
        storage.step = whole_step(step)
        if storage.step is not None and isinstance(step, Tensor) and step.dtype == torch.float32:
            del state["step"]
        if moments := _take_moments(state, weight):
            storage.role = "trainable"
            storage.moment_dtype = None if moments[0].dtype == torch.float32 else DTYPE_NAMES[moments[0].dtype]
            self.draft.tensors[number] += moments


def _unusual_versions(view: ModelView) -> dict[str, Any]:
    """The entries of `_metadata` that are not what torch.nn gives."""
    usual = {view.name_of(path): usual_version(module) for path, module in view.modules.items()}
    return {name: one for name, one in view.versions().items() if one != usual.get(name)}


def _mark_shadows(draft: Draft, names: Iterable[str], view: ModelView) -> None:
    """An object's tensor in the shape of a matrix of the model, such as its moving average, is judged as a buffer."""
    shapes = {tuple(weight.tensor.shape) for weight in view.weights if weight.tensor.dim() > 1}
    wanted = set(names)
    for storage in draft.manifest.storages:
        if storage.name in wanted and storage.role == "state" and tuple(storage.shape) in shapes:
            storage.requires_grad = bool(storage.requires_grad)


def draft_model(
    model: nn.Module,
    optimizers: Optimizers,
    values: dict[str, Any],
    *,
    frozen: bool,
    objects: Mapping[str, Any] | None = None,
) -> Draft:
    """The metadata is `values`, less those that are None, and what the model, the optimizers and the objects add."""
    view = view_model(model)
    view.check_storable()
    if frozen and view.quantised:
        way_out = "Give frozen=False, which keeps only its digest."
        raise unstorable(view.name_of(min(view.quantised)), f"it is quantised by bitsandbytes. {way_out}")
    views = view_optimizers(optimizers, view)
    given = [one.state_dict for one in views if one.holder is None]
    views = [one for one in views if one.holder is None or not one.is_saved_in(given)]
    stateful = {
        weight.names[0]
        for one in views
        for group in one.groups
        for weight in group
        if getattr(one.local, "state", {}).get(weight.tensor)
    }
    draft = Draft(place=(WEIGHTS,))
    builder = _Builder(draft, view)
    own_folders = dict(folders_of(view))
    adapters = {child_key(path, name) for path, folder in own_folders.items() for name in folder.adapted}
    for weight in view.weights:
        builder.add_weight(weight, frozen or not adapters.isdisjoint(weight.names), weight.names[0] in stateful)
    draft.trains = bool(stateful) or any(one.requires_grad for one in view.own.values())
    for one in views:
        if one.listed and one.has_usual_form():
            builder.add_optimizer(one)
        else:
            builder.add_whole_optimizer(one)
    draft.place = (REST,)
    values = values | {"module_state": view.others or None}
    metadata = {key: builder.pack_value(value, key) for key, value in values.items() if value is not None}
    _mark_shadows(draft, references(metadata.get("objects")), view)
    folders = {name: builder.add_folder(name, folder) for name, folder in own_folders.items()}
    for owner, value in (objects or {}).items():
        for name, folder in folders_of(view_model(value)) if isinstance(value, nn.Module) else ():
            path = f"{owner}.{name}".removesuffix(".")
            folders[path] = builder.add_folder(path, folder)
    records = {"optimizer_state": builder.rests, "whole_optimizers": builder.wholes, "hf_folders": folders}
    metadata |= {key: one for key, one in records.items() if one}
    draft.manifest.metadata = metadata | {"module_versions": builder.packer.pack(_unusual_versions(view), "_metadata")}
    return draft


def draft_tree(tree: Any, extra: Any = None) -> Draft:
    """Its tensors are plain storages, named by their paths."""
    draft = Draft(place=(WEIGHTS,))
    draft.manifest.metadata = {"tree": Packer(draft).pack(tree, "")}
    if extra is not None:
        draft.place = (EXTRA,)
        draft.manifest.metadata["extra"] = Packer(draft).pack(extra, "extra")
    return draft
