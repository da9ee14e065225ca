"""A stored state dict into a live module, by one call of its load_state_dict.

Where nothing but PyTorch's copy would touch a tensor, it is filled in place and handed over as its own value. A module
whose hooks can see the state dict is a scope: it gets new tensors for itself and its children, which are read when the
call comes to it and dropped when the call leaves it. All happens in PyTorch's order, since hooks can tell.
"""

import collections
import contextlib
import copy
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ckpt._boxes import is_distributed, local_of, sharded_like
from ckpt._errors import Error, printable
from ckpt._manifest import Omitted, Storage
from ckpt._mismatches import Mismatches
from ckpt._model import EXTRA_STATE, ModelView, Weight, bare, match_names, own_tensors, usual_version
from ckpt._module_hooks import has_post_hooks, last_pre_hook, only_renames, overrides, readers, takes_strict, visiting
from ckpt._stored import Entry, Other, Stored, StoredModule
from ckpt._tensors import DTYPE_NAMES, TORCH_DTYPES, Target, allocate, fill, identity, is_lazy, oddity
from ckpt._tree import child_key
from ckpt._weights import can_cast, difference, shape_fits, suspects


@dataclass
class _Scope:
    tame: bool  # whether its hooks are known to do no more than rename
    tensors: dict[str, Storage] = field(default_factory=dict)  # by key
    missing: list[str] = field(default_factory=list)  # live names that are not stored
    unknown: dict[str, Entry] = field(default_factory=dict)  # stored names that are not live


def _above(key: str, paths: Container[str]) -> str | None:
    """The outermost of the paths that leads to the key."""
    parts = key.split(".") if paths else []
    return next((path for path in (".".join(parts[:i]) for i in range(len(parts))) if path in paths), None)


class ModuleLoad:
    """Making it only looks, and notes the mismatches that can be known. apply() notes the others."""

    def __init__(
        self,
        source: Stored,
        view: ModelView,
        stored: StoredModule,
        mismatches: Mismatches,
        label: str = "",
        *,
        cast: bool = False,
    ) -> None:
        self.bound: dict[str, str] = {}  # for each live weight that fits, the first name of what is stored for it
        self.undecided: set[str] = set()  # the live names that are not stored, and that hooks may see to
        self.resizable: set[str] = set()  # the live names whose shapes are left to hooks
        self.misfits: set[str] = set()  # the live names that are stored in another form
        self.reported: set[str] = set()  # these, and the live and stored names that are missing or extra
        self.cast: set[str] = set()  # the first names of the live weights whose dtypes are not the stored ones
        self.passed_over, self.base = stored.passed_over, stored.base
        self._may_cast = cast
        self._source, self._view, self._stored, self._mismatches, self._label = source, view, stored, mismatches, label
        self._matches = match_names(view.keys, stored.entries)
        self._state: collections.OrderedDict[str, Any] = collections.OrderedDict()
        self._scopes: dict[str, _Scope] = {}
        self._forgiving: set[str] = set()  # the paths of modules whose post hooks can take back a missing or extra key
        self._batch_of: dict[str, str] = {}  # for each module outside the scopes, the path at which it is filled
        self._batches: dict[str, dict[int, list[Target]]] = {}
        self._unchecked: set[torch.dtype] = set()  # the dtypes of stored tensors whose places only hooks know
        self._verdict: tuple[list[str], list[str]] = ([], [])  # PyTorch's own lists of missing and extra keys
        self._overridden = overrides(view.model, nn.Module, "load_state_dict")
        self._versions = vars(self._state)["_metadata"] = self._find_versions()
        self._divide()
        self._bind()

    def _find_versions(self) -> dict[str, Any]:
        view, versions = self._view, self._stored.versions
        if versions is None:
            return dict(getattr(view.state_dict, "_metadata", {}))
        spell: Callable[[str], str] = str
        if any(ours != theirs for ours, theirs in self._matches.items()):
            spell = lambda name: bare(name + ".")  # noqa: E731
        # Those of modules that hooks have yet to make, too.
        found = collections.OrderedDict((view.key_of(name), one) for name, one in versions.items() if name)
        known = {spell(name): one for name, one in versions.items()}
        for path, module in view.modules.items():
            absent = usual_version(module) if self._stored.only_unusual else {}
            found[path] = copy.copy(known.get(spell(view.name_of(path)), absent))
        return found

    def _divide(self) -> None:
        """Finds the scopes, and batches of the other modules between which no hook runs."""
        view = self._view
        made = {key.rpartition(".")[0] for weight in view.weights for key in self._indirect_keys(weight)}
        batch: str | None = None
        open_hooks: list[str] = []  # the prefixes of the enclosing modules that have post hooks
        for path, module in view.modules.items():
            hooks = readers(module)
            has_extra = overrides(module, nn.Module, "set_extra_state")
            wild = not all(map(only_renames, hooks)) or (self._overridden and not path)
            wild = wild or (has_extra and self._may_rebuild(path, module))
            while open_hooks and not path.startswith(open_hooks[-1]):
                batch = None
                open_hooks.pop()
            if path and (outer := _above(path, self._scopes)) is not None:
                self._scopes[outer].tame &= not (wild or has_post_hooks(module))
                continue
            if has_post_hooks(module):
                self._forgiving.add(path)
                open_hooks.append(child_key(path, ""))
            if wild or hooks or path in made:
                self._scopes[path], batch = _Scope(tame=not wild), None
                continue
            self._batch_of[path] = batch = path if batch is None else batch
            batch = None if has_extra else batch

    def _indirect_keys(self, weight: Weight) -> list[str]:
        """Its keys at which PyTorch copies into memory that is not the weight's, or not ours to fill."""
        own = self._view.own
        keys = [key for key in map(self._view.keys.__getitem__, weight.names) if key in own]
        if type(local_of(weight.tensor)) not in (Tensor, nn.Parameter) or oddity(weight.tensor):
            return keys
        return [key for key in keys if own[key] is not weight.tensor and identity(own[key]) != identity(weight.tensor)]

    def _may_rebuild(self, path: str, module: nn.Module) -> bool:
        """set_extra_state() runs before the children are loaded, and may be what makes them fit."""
        view = self._view

        def of_children(items: Any) -> dict[str, Any]:
            prefix = child_key(path, "")
            return {
                key: None if is_lazy(value) or key.endswith(EXTRA_STATE) else list(getattr(value, "shape", ()))
                for key, value in items
                if key.startswith(prefix) and "." in key[len(prefix) :]
            }

        prefix = bare(view.name_of(child_key(path, "x")))[:-1]
        stored = (
            (view.key_of(name), one) for name, one in self._stored.entries.items() if bare(name).startswith(prefix)
        )
        return of_children(view.state_dict.items()) != of_children(stored)

    def _scope_of(self, key: str) -> _Scope | None:
        path = _above(key, self._scopes)
        return None if path is None else self._scopes[path]

    def _bind(self) -> None:
        view, entries, matches = self._view, self._stored.entries, self._matches
        found = [[entries[matches[name]] for name in weight.names if name in matches] for weight in view.weights]
        doubts = suspects(view, found)
        kept = self._stored.kept
        for weight, stored in zip(view.weights, found, strict=True):
            if not stored and not kept.isdisjoint(weight.names):
                self._keep(weight.names)
                continue
            self._bind_weight(
                weight, [view.keys[name] for name in weight.names], stored, doubts.get(weight.names[0], "")
            )
        for name in view.others:
            key = view.keys[name]
            if name in kept:
                self._keep([name])
            elif name not in matches:
                self._lacks(name, key)
            elif key.rpartition(".")[2] == EXTRA_STATE or self._scope_of(key):
                self._give(name, key, entries[matches[name]])
            else:
                self._unknown(name, key, entries[matches[name]])
        used = set(matches.values())
        for name, entry in entries.items():
            if name in used:
                continue
            key = view.key_of(name)
            if key in view.own and key not in view.state_dict and not self._scope_of(key):
                self._bind_weight(Weight([name], view.own[key]), [key], [entry], "")
            else:
                self._unknown(name, key, entry)
        for scope in self._scopes.values():
            self._close(scope)

    def _keep(self, names: list[str]) -> None:
        """Leaves a value as it is. Code that sees the state dict finds it there, as if it had been saved so."""
        self.misfits.update(names)
        self.reported.update(names)
        for key in map(self._view.keys.__getitem__, names):
            if self._scope_of(key) and not is_lazy(self._view.state_dict[key]):
                self._state[key] = self._view.state_dict[key]

    def _bind_weight(self, weight: Weight, keys: list[str], found: list[Entry], doubt: str) -> None:
        view, first, tensor = self._view, weight.names[0], weight.tensor
        scopes = [self._scope_of(key) for key in keys]
        free = any(scope and not scope.tame for scope in scopes) or is_lazy(tensor)
        if free:
            self.resizable.add(first)
        if not found:
            for name, key in zip(weight.names, keys, strict=True):
                self._lacks(name, key)
            return
        if tensor.is_meta and not any(scope and not scope.tame for scope in scopes):
            why = 'is on the meta device, which has no memory. Give ckpt.load device="cpu", or call to_empty() first.'
            raise Error("BadUsage", f"{printable(child_key(self._label, first))} {why}", first)
        stored = found[0]
        if isinstance(stored, Other) and not free:
            doubt = "is stored as another kind of value than a dense tensor"
        if why := doubt or difference(self._source, weight, found, any_shape=free, cast=self._may_cast):
            self._differs(first, why)
            self.misfits.update(weight.names)
            self.reported.update(weight.names, (one.name for one in found if not isinstance(one, Other)))
        elif not isinstance(stored, Other):
            self.bound[first] = stored.name
            self.cast.update([first] if can_cast(stored, tensor) else ())
        for name, key, scope in zip(weight.names, keys, scopes, strict=True):
            if why or isinstance(stored, Omitted):
                if scope and not is_lazy(tensor):
                    self._state[key] = view.state_dict[key]
                elif not why and key in view.own:
                    self._state[key] = tensor
            elif scope or isinstance(stored, Other):
                self._give(name, key, stored)
            elif key in view.own or any(tensor is own for own in view.own.values()):
                batch = self._batches.setdefault(self._batch_of.get(key.rpartition(".")[0], ""), {})
                batch[id(tensor)] = self._source.targets(stored, tensor)
                if key in view.own:
                    self._state[key] = tensor
            else:
                self._unknown(name, key, stored)

    def _give(self, name: str, key: str, entry: Entry) -> None:
        if isinstance(entry, Other):
            try:
                self._state[key] = self._source.unpacker.unpack(entry.tree, name)
            except Error as error:
                if error.code != "Unsupported":
                    raise
                self._differs(name, f"cannot be read: {error.message}")
        elif isinstance(entry, Omitted):
            self._differs(name, "was left out of the checkpoint, and the model has no base weight of that name")
        elif scope := self._scope_of(key):
            scope.tensors[key], self._state[key] = entry, None
        else:
            self._state[key] = self._read({key: entry})[key]

    def _lacks(self, name: str, key: str) -> None:
        path, _, last = key.rpartition(".")
        is_counter = last == "num_batches_tracked" and isinstance(
            self._view.modules.get(path), nn.modules.batchnorm._NormBase
        )
        if is_counter and (self._versions.get(path, {}).get("version") or 0) < 2:
            return
        if scope := self._scope_of(key):
            scope.missing.append(name)
            self.undecided.add(name)
        elif _above(key, self._forgiving) is None:
            self._report(self._mismatches.lacks, name)

    def _unknown(self, name: str, key: str, entry: Entry) -> None:
        if scope := self._scope_of(key):
            scope.unknown[name] = entry
        elif _above(key, self._forgiving) is None:
            self._report(self._mismatches.surplus, name)
        else:
            self._state[key] = None

    def _close(self, scope: _Scope) -> None:
        """A hook that only renames can mend nothing but a name that is missing together with one that is extra."""
        view = self._view
        keys = [view.keys[name] for name in scope.missing] + [view.key_of(name) for name in scope.unknown]
        if (
            scope.tame
            and not (scope.missing and scope.unknown)
            and all(_above(key, self._forgiving) is None for key in keys)
        ):
            for name in scope.missing:
                self._report(self._mismatches.lacks, name)
            for name in scope.unknown:
                self._report(self._mismatches.surplus, name)
            return
        for name, entry in scope.unknown.items():
            self._give(name, view.key_of(name), entry)
            if isinstance(entry, Storage):
                self._unchecked.add(TORCH_DTYPES[entry.dtype])

    def _report(self, note: Callable[[str], None], name: str) -> None:
        if name not in self.reported:
            self.reported.add(name)
            note(child_key(self._label, name))

    def _differs(self, name: str, how: str) -> None:
        self._report(partial(self._mismatches.differs, how=how), name)

    def apply(self) -> None:
        model, state = self._view.model, self._state
        watched = bool(self._scopes or self._batches.keys() - {""})
        self._state = collections.OrderedDict()
        self._arrive("", state)
        # An override may keep the result to itself, so it is left to raise.
        options = {"strict": self._overridden and self._mismatches.strict} if takes_strict(model) else {}
        try:
            with visiting(model, self._visit) if watched else contextlib.nullcontext():
                result = model.load_state_dict(state, **options)
        except RuntimeError:
            self._heed(*self._verdict)
            raise
        if hasattr(result, "missing_keys"):
            self._heed(result.missing_keys, result.unexpected_keys)
        elif not self._mismatches.strict:
            self._heed(*self._verdict)
        for path in [*self._batches, *(path for path, scope in self._scopes.items() if scope.tensors)]:
            self._differs(self._view.name_of(path), "was replaced by another module's hook before it could be loaded")

    def _fill(self, lists: Iterable[list[Target]]) -> None:
        fill(self._source.checkpoint, [target for one in lists for target in one], self._source.manifest.storages)

    def _read(self, storages: dict[str, Storage]) -> dict[str, Tensor]:
        unique = {one.name: one for one in storages.values()}
        live = {one.name: self._view.state_dict.get(key) for key, one in storages.items()}
        tensors = {name: allocate(one, like=live[name]) for name, one in unique.items()}
        self._fill(self._source.targets(one, tensors[name]) for name, one in unique.items())
        return {key: tensors[one.name].detach() for key, one in storages.items()}

    def _arrive(self, path: str, state: dict[str, Any]) -> None:
        self._fill(self._batches.pop(path, {}).values())
        if scope := self._scopes.get(path):
            state.update(self._read(scope.tensors))
            scope.tensors = {}

    def _visit(
        self, module: nn.Module, load: Callable[..., None], state: dict[str, Any], prefix: str, *rest: Any
    ) -> None:
        self._verdict = (rest[2], rest[3])
        self._arrive(prefix[:-1], state)
        guard = partial(self._guard, module)
        with last_pre_hook(module, guard) if self._scope_of(prefix) else contextlib.nullcontext():
            load(state, prefix, *rest)

    def _guard(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
        """Between the hooks and PyTorch's copy, which would cast, skip the meta device, or fail on a shape."""
        for key, tensor in own_tensors(module):
            name, value = self._view.name_of(prefix + key), state.get(prefix + key)
            if not isinstance(value, Tensor) or is_lazy(tensor):
                continue
            cast = value.dtype != tensor.dtype and value.dtype in self._unchecked
            cast = cast and not (self._may_cast and value.is_floating_point() and tensor.is_floating_point())
            if cast or not shape_fits(list(value.shape), tensor):
                forms = [f"{DTYPE_NAMES.get(one.dtype, one.dtype)} {list(one.shape)}" for one in (value, tensor)]
                self._differs(name, f"comes as {forms[0]}, not {forms[1]}")
            elif tensor.is_meta and not metadata.get("assign_to_params_buffers"):
                self._differs(name, "is on the meta device, which has no memory to load into")
            elif name not in self.misfits:
                if is_distributed(tensor) and not is_distributed(value):
                    state[prefix + key] = sharded_like(value, tensor)
                continue
            self.misfits.add(name)
            state[prefix + key] = tensor.detach()

    def _heed(self, missing: list[str], unexpected: list[str]) -> None:
        for key in missing:
            if not self._is_excused(key):
                self._report(self._mismatches.lacks, self._view.name_of(key))
        for key in unexpected:
            self._report(self._mismatches.surplus, self._view.name_of(key))

    def _is_excused(self, key: str) -> bool:
        """Whether the module keeps the tensor out of its own state dict, or it was filled under another key."""
        view = self._view
        if key not in view.own or key in view.state_dict:
            return False
        if weight := view.by_identity.get(identity(view.own[key])):
            return weight.names[0] in self.bound and not self._scope_of(key)
        return not view.derived
