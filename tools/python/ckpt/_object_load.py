"""A step's schedulers, loaders, generators and other objects into the live ones."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ckpt._boxes import is_distributed
from ckpt._buckets import BUCKETS
from ckpt._elastic import Elastic
from ckpt._errors import Error
from ckpt._held import GENERATOR_TYPES, same, within
from ckpt._loader import ResumableLoader
from ckpt._loading import Load
from ckpt._manifest import OWN_MODULE_STATE, OWN_TENSORS
from ckpt._meeting import has_dtensor
from ckpt._merging import is_same
from ckpt._model import view_model
from ckpt._objects import GENERATORS, accessors, set_global_generators
from ckpt._optimizer import OptimizerView
from ckpt._stored import StoredModule
from ckpt._transport import is_in_a_group
from ckpt._tree import State, references_by_path
from ckpt._without_module import tensors_by_path

_NOT_OBJECTS = (OWN_TENSORS, OWN_MODULE_STATE)


def bind_objects(
    loading: Load, objects: dict[str, Any], held: dict[str, Any], twins: dict[str, int | None] | None
) -> None:
    """`held` has what was not given, but lies in an attribute of something that was. `twins` makes it elastic."""
    elastic = None if twins is None else Elastic(loading, twins)
    if elastic and len(loading.source.ranks) != loading.source.peers.size:
        _bind_on_other_ranks(elastic, objects, held)
    else:
        _bind_on_same_ranks(loading, objects, held, _own_trees(loading), elastic)


def _own_trees(loading: Load) -> dict[str, Any]:
    """What all ranks had in common, and what was this rank's own."""
    source = loading.source
    trees, rank, size = dict(source.metadata.get("objects", {})), source.peers.rank, source.peers.size
    if len(source.ranks) == size:
        return {name: one for name, one in (trees | source.ranks[rank]).items() if name not in _NOT_OBJECTS}
    how = f"was saved by {len(source.ranks)} ranks" if len(source.ranks) > 1 else "was saved by one process"
    how += f", not {size}: give elastic=True to go on"
    loading.mismatches.differs("the job", how)
    return {name: tree for name, tree in trees.items() if name != GENERATORS}


def _note_surplus(loading: Load, trees: dict[str, Any], live: dict[str, Any]) -> None:
    for name in trees.keys() - live.keys() - {GENERATORS, BUCKETS}:
        # What was held by a wrapper that is now gone, such as Accelerate's around a scheduler, may be the object.
        owner, unpack = name.partition(".")[0], partial(loading.source.unpacker.unpack, lenient=True)
        if owner == name or not within(unpack(trees[name]), unpack(trees.get(owner))):
            loading.mismatches.surplus(name)


def _bind_given(loading: Load, name: str, value: Any, tree: Any) -> None:
    if isinstance(value, nn.Module):
        loading.bind_module(name, view_model(value), replace(loading.source.module_in(tree), path=name))
    else:
        bind_object(loading, name, value, tree)


def _bind_held(loading: Load, path: str, value: Any, trees: dict[str, Any]) -> None:
    if isinstance(value, OptimizerView):
        loading.bind_optimizer(value, loading.source.whole_optimizer(path, trees[path]) if path in trees else None)
    elif path in trees:
        bind_object(loading, path, value, trees[path], held=True)


def _bind_on_same_ranks(
    loading: Load, objects: dict[str, Any], held: dict[str, Any], trees: dict[str, Any], elastic: Elastic | None
) -> None:
    _note_surplus(loading, trees, objects | held)
    for name, value in objects.items():
        if elastic and isinstance(value, ResumableLoader) and not _fits_loader(loading, value, trees.get(name)):
            _bind_loader_anew(elastic, name, value)  # as many ranks may be arranged otherwise
        elif name in trees:
            _bind_given(loading, name, value, trees[name])
        else:
            loading.mismatches.lacks(name)
    for path, value in held.items():
        _bind_held(loading, path, value, trees)
    if GENERATORS in trees:
        loading.then(GENERATORS, partial(set_global_generators, loading.source.unpacker.unpack(trees[GENERATORS])))
    else:
        loading.mismatches.lacks(GENERATORS)


def _fits_loader(loading: Load, loader: ResumableLoader[Any], tree: Any) -> bool:
    return tree is not None and not loader.check_state_dict(loading.source.unpacker.unpack(tree))


def _bind_loader_anew(elastic: Elastic, name: str, loader: ResumableLoader[Any]) -> None:
    loading, trees = elastic.loading, elastic.trees(name)
    if not trees:
        loading.mismatches.lacks(name)
        return
    state, why = loader.state_for_other_ranks([loading.source.unpacker.unpack(tree, name) for tree in trees])
    if why:
        loading.mismatches.differs(name, why)
        return
    loading.then(name, partial(loader.load_state_dict, state))
    for path, generator in () if state["own"] else loader.generators().items():
        elastic.derive(f"{name}.{path}", generator)


def _bind_stages(loading: Load, name: str, module: nn.Module, trees: list[Any]) -> None:
    """Each of the old ranks may have had a part of the module, as each of the new may."""
    parts, view = [loading.source.module_in(tree) for tree in trees], view_model(module)
    entries = {key: one for part in reversed(parts) for key, one in part.entries.items() if key in view.keys}
    versions = {key: one for part in parts for key, one in (part.versions or {}).items()}
    loading.bind_module(name, view, StoredModule(entries, versions, path=name))


def _bind_on_other_ranks(elastic: Elastic, objects: dict[str, Any], held: dict[str, Any]) -> None:
    loading, live = elastic.loading, objects | held
    common = loading.source.metadata.get("objects", {})
    _note_surplus(loading, common, live)
    for name, value in live.items():
        trees = elastic.trees(name)
        if isinstance(value, GENERATOR_TYPES) and trees and not elastic.is_shared(name):
            elastic.derive(name, value)
        elif isinstance(value, ResumableLoader):
            _bind_loader_anew(elastic, name, value)
        elif isinstance(value, nn.Module) and trees and (name not in common or loading.source.peers.size > 1):
            _bind_stages(loading, name, value, trees)
        elif any(not is_same(tree, trees[0]) for tree in trees):
            loading.mismatches.differs(name, "had another state on each rank, and only it knows how to divide that")
        elif name in held:
            _bind_held(loading, name, value, {name: trees[0]} if trees else {})
        elif trees:
            _bind_given(loading, name, value, trees[0])
        else:
            loading.mismatches.lacks(name)
    elastic.derive_global()
    drawn = {name for name, value in live.items() if isinstance(value, (*GENERATOR_TYPES, ResumableLoader))}
    loading.then("the job", partial(elastic.tell, drawn | {GENERATORS}))


def _expect_shards(loading: Load, value: Any, tree: Any) -> None:
    """A tensor of its state that is a DTensor now comes back as one."""
    state = accessors("", value)[0]() if is_in_a_group() else None
    live = tensors_by_path(State(state)) if has_dtensor(state) else {}
    for path, name in references_by_path(tree).items() if live else ():
        if is_distributed(live.get(path)):
            loading.source.unpacker.shards[loading.source.index[name]] = live[path]


def bind_object(loading: Load, name: str, value: Any, tree: Any, *, held: bool = False) -> None:
    _expect_shards(loading, value, tree)
    try:
        state = loading.source.unpacker.unpack(tree, name)
    except Error as error:
        if error.code != "Unsupported":
            raise
        loading.mismatches.differs(name, f"cannot be read: {error.message}")
        return
    get_state, set_state = accessors(name, value)

    def load() -> None:
        if held and same(get_state(), state):  # its holder has seen to it
            return
        result = set_state(state)
        for key in getattr(result, "missing_keys", ()):
            loading.mismatches.lacks(f"{name}.{key}")
        for key in getattr(result, "unexpected_keys", ()):
            loading.mismatches.surplus(f"{name}.{key}")

    if loading.groups_moved and hasattr(value, "optimizer"):
        why = "knows the optimizer's groups by position, and they are in another order than when it was saved"
        loading.mismatches.differs(name, why)
    elif why := _misfit(value, state):
        loading.mismatches.differs(name, why)
    else:
        loading.then(name, load, optional=True)


def _misfit(value: Any, state: Any) -> str:
    """What can be known without giving the object its state."""
    if hasattr(value, "check_state_dict"):
        return str(value.check_state_dict(state))
    if isinstance(value, torch.amp.GradScaler) and value.is_enabled() and not state:
        return "was saved while it was disabled"
    if type(value) in GENERATOR_TYPES:
        spare = torch.Generator(value.device) if isinstance(value, torch.Generator) else copy.deepcopy(value)
        try:
            accessors("", spare)[1](state)
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            return f"was saved from another kind of generator: {error}"
    return ""
