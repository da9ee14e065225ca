"""Loads that return values or fill a dict, in place of filling a module."""

import collections
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

from ckpt._errors import Error
from ckpt._loading import Load
from ckpt._manifest import DATA, Omitted, Ref, Storage
from ckpt._model import Weight, match_names
from ckpt._saving import draft_tree
from ckpt._stored import Other, Stored, StoredModule
from ckpt._tensors import fill
from ckpt._tree import references_by_path
from ckpt._weights import difference


def saved_value(loading: Load) -> Any:
    """What was saved or, of a module, its state dict."""
    source = loading.source
    if source.origin == "tree":
        return source.unpacker.unpack(source.metadata["tree"], lenient=True)
    return state_dict_of(loading, source.model())


def state_dict_of(loading: Load, module: StoredModule) -> dict[str, Any]:
    source = loading.source
    source.unpacker.unpack([Ref(one.name) for one in module.entries.values() if isinstance(one, Storage)])
    state: dict[str, Any] = {}
    for name, entry in module.entries.items():
        try:
            if not isinstance(entry, Omitted):
                state[name] = source.unpacker.unpack(entry.tree if isinstance(entry, Other) else Ref(entry.name), name)
        except Error as error:
            if error.code != "Unsupported":
                raise
            loading.mismatches.differs(name, f"cannot be read: {error.message}")
    if module.versions is None or not (module.versions or module.only_unusual):
        return state
    state = collections.OrderedDict(state)
    paths = {".".join(name.split(".")[:i]) for name in state for i in range(name.count(".") + 1)}
    vars(state)["_metadata"] = {path: {"version": 1} for path in paths if module.only_unusual} | module.versions
    return state


def tensors_by_path(tree: Any) -> dict[str, Any]:
    draft = draft_tree(tree)
    index = draft.manifest.index()
    paths = references_by_path(draft.manifest.metadata["tree"])
    return {path: draft.tensors[index[name]][DATA] for path, name in paths.items()}


def stored_by_path(source: Stored) -> dict[str, str]:
    """The name of each tensor that a dict can take."""
    if source.origin == "tree":
        return references_by_path(source.metadata["tree"])
    return {name: name for name in source.weight_names()}


def bind_dict(loading: Load, target: MutableMapping[Any, Any]) -> None:
    source, draft = loading.source, draft_tree(dict(target))
    stored = stored_by_path(source)
    paths = {name: path for path, name in references_by_path(draft.manifest.metadata["tree"]).items()}
    matches = match_names(paths.values(), stored)
    targets: list[tuple[int, int, Tensor]] = []
    for storage, tensors in zip(draft.manifest.storages, draft.tensors, strict=True):
        weight = Weight([paths[name] for name in (storage.name, *storage.aliases) if name in paths], tensors[DATA])
        found = [source.tensors[stored[matches[name]]] for name in weight.names if name in matches]
        if not found:
            for name in weight.names:
                loading.mismatches.lacks(name)
        elif why := difference(source, weight, found):
            loading.mismatches.differs(storage.name, why)
        elif isinstance(found[0], Storage):
            targets.append((source.index[found[0].name], DATA, weight.tensor))
    elsewhere = source.peers.elsewhere(list(paths.values()), list(stored))
    used = set(matches.values()) | elsewhere
    for name in stored:
        if name not in used:
            loading.mismatches.surplus(name)
    source.unpacker.tensors |= {source.index[stored[name]]: torch.empty(0, device="meta") for name in elsewhere}
    source.unpacker.tensors |= {index: tensor for index, _, tensor in targets}
    tree = saved_value(loading)
    loading.then("the dict", lambda: fill(source.checkpoint, list(targets)))
    loading.then("the dict", lambda: _replace_values(target, tree, adds=not elsewhere))


def _replace_values(target: MutableMapping[Any, Any], tree: Any, *, adds: bool) -> None:
    """The tensors have been filled in place, and stay the objects that they were. A stage gets no other's keys."""
    for key, value in tree.items():
        if isinstance(target.get(key), MutableMapping) and isinstance(value, MutableMapping):
            _replace_values(target[key], value, adds=adds)
        elif (adds or key in target) and not isinstance(value, Tensor) and not isinstance(target.get(key), Tensor):
            target[key] = value
