"""What a checkpoint of any origin holds for a module and for each optimizer. It looks at the manifest alone."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ckpt import _native
from ckpt._boxes import boxes_of_part, is_distributed
from ckpt._flattened import is_flattened_optimizer, unflattened
from ckpt._manifest import DATA, FIRST_MOMENT, OWN_MODULE_STATE, OWN_TENSORS, Member, Omitted, Optimizer, Ref, Storage
from ckpt._model import EXTRA_STATE, bare, match_names
from ckpt._native import MOMENTS
from ckpt._optimizer import NOT_OPTIONS
from ckpt._peers import Peers
from ckpt._tensors import Target
from ckpt._tree import (
    child_key,
    dict_parts,
    entries_of,
    parts_of,
    pickled_class,
    reference_in,
    references,
    references_by_path,
)
from ckpt._unpacking import Unpacker


@dataclass
class Other:
    """A value of a state dict that is no tensor."""

    tree: Any


@dataclass
class Joined(Storage):
    """A tensor that a file has in parts, as it has the experts that transformers joins. No file has this storage."""

    parts: list[tuple[Storage, int, list[int]]] = field(default_factory=list)  # each with its offset and strides here


Entry = Storage | Omitted | Other


@dataclass
class StoredModule:
    entries: dict[str, Entry]
    versions: dict[str, Any] | None  # the state dict's `_metadata`, or None if its writer could not keep it
    only_unusual: bool = False  # whether a module that `versions` leaves out had its usual version
    path: str = ""  # of an object or a submodule in the checkpoint
    kept: frozenset[str] = frozenset()  # the live names that it is not meant to have, such as an adapter's base
    base: frozenset[str] = frozenset()  # those of them that are an adapter's base, which the model must have
    passed_over: frozenset[str] = frozenset()  # the stored names that are not wanted

    def without(self, names: set[str]) -> "StoredModule":
        gone = {one.name for name, one in self.entries.items() if name in names and not isinstance(one, Other)}
        entries = {name: one for name, one in self.entries.items() if name not in names}
        return replace(self, entries=entries, passed_over=self.passed_over | gone)

    def below(self, prefix: str) -> "StoredModule":
        """The submodule whose names have this prefix, and no wrapper's before it."""

        def cut(named: dict[str, Any], end: str) -> dict[str, Any]:
            names = {name: one if (one := name + end).startswith(prefix) else bare(one) for name in named}
            return {
                new.removeprefix(prefix).removesuffix(end): named[old]
                for old, new in names.items()
                if new.startswith(prefix)
            }

        entries = cut(self.entries, "")
        inside = set(map(id, entries.values()))
        outside = frozenset(
            one.name for one in self.entries.values() if id(one) not in inside and not isinstance(one, Other)
        )
        versions = None if self.versions is None else cut(self.versions, ".")
        path = child_key(self.path, bare(prefix).removesuffix("."))
        return StoredModule(entries, versions, self.only_unusual, path, passed_over=self.passed_over | outside)


@dataclass
class Field:
    storage: int
    kind: int
    dtype: str


@dataclass
class StoredMember:
    name: str  # or nothing
    trained: bool  # whether it matters that an optimizer lists it
    step: Any = None
    fields: dict[str, Field] = field(default_factory=dict)
    values: dict[Any, Any] = field(default_factory=dict)


@dataclass
class StoredGroup:
    options: dict[Any, Any]
    members: list[StoredMember]
    param_names: list[str] = field(default_factory=list)  # as a state dict had them


@dataclass
class StoredOptimizer:
    name: str
    class_name: str
    groups: list[StoredGroup]
    rest: Any  # of its state dict; all of it, if that has a form of its own
    by_name: bool  # whether its members' names are known to be those of the stored weights
    own_form: bool = False


def find(tree: Any, wanted: Callable[[Any], bool]) -> Iterator[Any]:
    if wanted(tree):
        yield tree
    elif not isinstance(tree, Ref):
        for part in parts_of(tree):
            yield from find(part, wanted)


def is_optimizer(tree: Any) -> bool:
    """Whether it has the form of Optimizer.state_dict()."""
    entries = entries_of(tree)
    groups, states = entries.get("param_groups"), dict_parts(entries.get("state", {}))
    if states is None or not isinstance(groups, list | tuple) or not groups:
        return False
    lists = [entries_of(group).get("params") for group in groups]
    return all(
        isinstance(keys, list | tuple)
        and all(type(key) in (int, str) and dict_parts(states[0].get(key, {})) for key in keys)
        for keys in lists
    )


class Stored:
    def __init__(self, checkpoint: _native.Checkpoint, peers: Peers | None = None) -> None:
        self.checkpoint = checkpoint
        self.peers = peers or Peers()
        self.manifest = checkpoint.manifest()
        self.metadata: dict[Any, Any] = self.manifest.metadata if isinstance(self.manifest.metadata, dict) else {}
        self.index = self.manifest.index()
        self.unpacker = Unpacker(checkpoint, self.manifest, self.index)
        tensors: list[Storage | Omitted] = [*self.manifest.storages, *self.manifest.omitted]
        self.tensors = {name: one for one in tensors for name in (one.name, *one.aliases)}
        self.origin = checkpoint.origin
        self.is_foreign = self.origin in ("tree", "torch", "hf")  # somebody else has composed its state dicts
        self._tree = self.metadata[self.origin] if self.is_foreign or self.origin == "safetensors" else None
        # What was each rank's own. A process that has saved alone has one entry.
        ranks = self.metadata.get("ranks") if "module_versions" in self.metadata else None
        self.ranks: list[dict[str, Any]] = ranks or [{}]
        if len(self.ranks) == self.peers.size > 1:
            self._take_own(self.ranks[self.peers.rank])

    def _take_own(self, own: dict[str, Any]) -> None:
        """From now on a name means the tensor or the value that this rank had under it."""
        for name, reference in own.get(OWN_TENSORS, {}).items():
            self.index[name] = self.index[reference.name]
            self.tensors[name] = self.tensors[reference.name]
        if OWN_MODULE_STATE in own:
            self.metadata["module_state"] |= own[OWN_MODULE_STATE]

    def extra(self) -> Any:
        return self.unpacker.unpack(self.metadata.get("extra"), "extra")

    def targets(self, stored: Storage, tensor: Tensor) -> list[Target]:
        """What fills the tensor with the storage's values."""
        if not isinstance(stored, Joined):
            return [(self.index[stored.name], DATA, tensor)]
        if is_distributed(tensor):
            boxes = (
                (part, boxes_of_part(tensor, part.name, part.shape, offset, strides))
                for part, offset, strides in stored.parts
            )
            return [(self.index[part.name], DATA, box) for part, some in boxes for box in some]
        start = int(tensor.storage_offset())
        return [
            (self.index[part.name], DATA, tensor.detach().as_strided(part.shape, strides, start + offset))
            for part, offset, strides in stored.parts
        ]

    def text(self, name: str) -> bytes | None:
        """The bytes of a side file."""
        if not getattr(self.tensors.get(name), "attachment", False):
            return None
        return bytes(self.unpacker.unpack(Ref(name)).cpu().numpy())

    def module(self, name: str) -> StoredModule:
        """A module that was saved beside the model, or a submodule."""
        path, state_dict, prefix = self.checkpoint.module(name)
        module = self.module_in(state_dict)
        module.path = path if path in self.checkpoint.object_names() else ""
        module.only_unusual = not path and "module_versions" in self.metadata
        if dict_parts(state_dict) == (state_dict, {}) and not self.is_foreign:
            module.versions = None
        return module.below(prefix) if prefix else module

    def by_paths(self) -> StoredModule:
        """All the weights of a tree, each under the keys that lead to it."""
        weights = set(self.weight_names())
        paths = references_by_path(entries_of(self._tree if self.origin in ("tree", "torch") else None))
        return StoredModule({path: self.tensors[name] for path, name in paths.items() if name in weights}, {})

    def weight_names(self) -> list[str]:
        """The names of all tensors that are stored for the model itself."""
        tensors: list[Storage | Omitted] = [self.manifest.storages[i] for i in self.checkpoint.model_storages()]
        return [name for stored in (*tensors, *self.manifest.omitted) for name in (stored.name, *stored.aliases)]

    def module_in(self, state_dict: Any) -> StoredModule:
        values, attributes = dict_parts(state_dict) or ({}, {})
        entries: dict[str, Entry] = {}
        for key, value in values.items():
            name = reference_in(value)
            entries[str(key)] = Other(value) if name is None else self.tensors[name]
        return StoredModule(entries, dict(self.unpacker.unpack(attributes.get("_metadata")) or {}))

    def model(self, live_names: Collection[str] = ()) -> StoredModule:
        tree, names = entries_of(self._tree if self.is_foreign and live_names else None), self.weight_names()
        for key in _native.MODEL_KEYS:
            inner = [str(name) for name in entries_of(tree.get(key))]
            if inner and len(match_names(live_names, inner)) >= len(match_names(live_names, names)):
                return self.module_in(tree[key])
        # A dict of the state dicts of a module's parts.
        parts = self.by_paths() if tree else StoredModule({}, {})
        if len(match_names(live_names, parts.entries)) > len(match_names(live_names, names)):
            return parts
        entries: dict[str, Entry] = {name: self.tensors[name] for name in names}
        if self.is_foreign or self.origin == "safetensors":
            return self._with_state_dict(entries, live_names)
        entries |= {name: Other(value) for name, value in entries_of(self.metadata.get("module_state")).items()}
        return StoredModule(entries, self.unpacker.unpack(self.metadata.get("module_versions")), only_unusual=True)

    def _with_state_dict(self, weights: dict[str, Entry], live_names: Collection[str]) -> StoredModule:
        """Adds what the weights' state dict has besides them."""
        first = next(iter(weights), None)

        def holds_weights(tree: Any) -> bool:
            return (
                first is not None
                and entries_of(tree).get(first) is not None
                and reference_in(entries_of(tree)[first]) == first
            )

        module = self.module_in(next(find(self._tree, holds_weights), self._tree if self.origin == "tree" else None))
        for key, entry in module.entries.items():
            is_tensor = isinstance(entry, Other) and "._rebuild_" in pickled_class(entry.tree)
            # A dict without versions may be a whole checkpoint, with the epoch beside the weights.
            if module.versions or is_tensor or key in live_names or key.rpartition(".")[2] == EXTRA_STATE:
                for name in references(entry.tree) if isinstance(entry, Other) else ():
                    if name not in module.entries:
                        weights.pop(name, None)
                weights[key] = entry
        return StoredModule(weights, module.versions)

    def optimizers(self) -> list[StoredOptimizer]:
        marks, trees = {}, []
        for tree in find(self._tree, lambda one: getattr(one, "tag", "") == "optimizer" or is_optimizer(one)):
            if is_optimizer(tree):
                trees.append(tree)
            else:
                marks[tree.items[0]] = tree.items
        slots: dict[tuple[int, str], dict[str, Field]] = {}
        for number, storage in enumerate(self.manifest.storages):
            if slot := storage.slot:
                owner = (slot.optimizer, self.tensors[slot.owner].name)
                slots.setdefault(owner, {})[slot.name] = Field(number, DATA, storage.dtype)
        found: list[StoredOptimizer] = []
        owned: set[str] = set()
        pairings = self.checkpoint.optimizer_pairings()
        for number, one in enumerate(self.manifest.optimizers):
            paired = number in marks or any(group.members for group in one.groups)
            if whole := entries_of(self.metadata.get("whole_optimizers")).get(one.name):
                found.append(self.whole_optimizer(one.name, whole))
            elif trees and not paired:
                found.append(self._optimizer_in(one.name, one.class_name, trees.pop(0)))
            elif paired or one.class_name:
                own = {name: fields for (optimizer, name), fields in slots.items() if optimizer == number}
                found.append(
                    self._paired_optimizer(
                        one, marks.get(number), own, owned, by_name=pairings[number] == "named" or number not in marks
                    )
                )
        return found + list(filter(None, map(self._flattened_optimizer, find(self._tree, is_flattened_optimizer))))

    def _flattened_optimizer(self, tree: Any) -> StoredOptimizer | None:
        """Its keys have the weights' names in the model, which may lie under a key of its own."""
        stored = self._optimizer_in("optimizer", "", unflattened(tree))
        members = [member for group in stored.groups for member in group.members]
        ending = members[0].name
        prefixes = [name.removesuffix(ending) for name in self.weight_names() if f".{name}".endswith(f".{ending}")]
        prefixes = [one for one in prefixes if all(one + member.name in self.tensors for member in members)]
        if not prefixes:
            return None
        for member in members:
            member.name = self.tensors[prefixes[0] + member.name].name
        stored.by_name = True
        return stored

    def whole_optimizer(self, name: str, whole: dict[str, Any]) -> StoredOptimizer:
        """From what _optimizer.whole_state() gave."""
        names, tree = whole["names"], whole["state_dict"]
        sizes = (
            [len(entries_of(group)["params"]) for group in entries_of(tree)["param_groups"]]
            if is_optimizer(tree)
            else None
        )
        if sizes != [len(group) for group in names]:
            groups = [StoredGroup({}, [StoredMember(one, True) for one in group]) for group in names]
            return StoredOptimizer(name, whole["class"], groups, tree, by_name=False, own_form=True)
        stored = self._optimizer_in(name, whole["class"], tree)
        for group, group_names in zip(stored.groups, names, strict=True):
            for member, one in zip(group.members, group_names, strict=True):
                member.name = one
        flat = [one for group in names for one in group]
        stored.by_name = all(flat) and len(set(flat)) == len(flat)
        return stored

    def _optimizer_in(self, name: str, class_name: str, tree: Any) -> StoredOptimizer:
        rest = dict(entries_of(tree))
        states, groups = dict(entries_of(rest.pop("state", None))), []
        for group in map(entries_of, rest.pop("param_groups")):
            members, names = [], dict(enumerate(group.get("param_names") or ()))
            for place, key in enumerate(group["params"]):
                given = names.get(place, key)
                member = StoredMember(given if isinstance(given, str) else "", key in states)
                for slot, value in entries_of(states.pop(key, None)).items():
                    if isinstance(value, Ref):
                        member.fields[slot] = Field(self.index[value.name], DATA, self.tensors[value.name].dtype)
                    else:
                        member.values[slot] = value
                members.append(member)
            groups.append(
                StoredGroup(
                    {key: value for key, value in group.items() if key not in NOT_OPTIONS},
                    members,
                    list(names.values()),
                )
            )
        return StoredOptimizer(name, class_name, groups, rest | {"state": states}, by_name=False)

    def _paired_optimizer(
        self,
        optimizer: Optimizer,
        mark: list[Any] | None,
        slots: dict[str, dict[str, Field]],
        owned: set[str],
        *,
        by_name: bool,
    ) -> StoredOptimizer:
        """`mark` stands for it in a torch.save file's tree. `owned` has the weights that earlier optimizers list."""
        style, rest = mark[1:3] if mark else ({}, entries_of(self.metadata.get("optimizer_state")).get(optimizer.name))

        def member_of(member: Member) -> StoredMember:
            weight = self.tensors[member.name]
            found = StoredMember(weight.name if by_name else "", trained=False)
            if isinstance(weight, Storage) and weight.name not in owned:
                if weight.step is not None:
                    dtype = torch.float64 if style.get("step") == "f64" else torch.float32
                    as_tensor = torch.tensor(float(weight.step), dtype=dtype, device="cpu")
                    found.step = weight.step if style.get("step") == "int" else as_tensor
                for kind, key in enumerate(MOMENTS if weight.role == "trainable" else (), FIRST_MOMENT):
                    found.fields[key] = Field(self.index[weight.name], kind, weight.moment_dtype or "f32")
            found.fields |= slots.get(weight.name, {})
            found.values = member.state
            found.trained = bool(getattr(weight, "requires_grad", False) or found.fields) or found.step is not None
            return found

        groups = [StoredGroup(group.options, list(map(member_of, group.members))) for group in optimizer.groups]
        for group, theirs in zip(groups, optimizer.groups, strict=True) if style.get("param_names") else ():
            group.param_names = [style.get("names", {}).get(member.name, member.name) for member in theirs.members]
        owned.update(self.tensors[member.name].name for group in optimizer.groups for member in group.members)
        return StoredOptimizer(optimizer.name, optimizer.class_name, groups, rest or {}, by_name)
