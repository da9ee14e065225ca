"""The start of a new run from a checkpoint that no run wrote, such as a file of torch.save."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from ckpt import _native
from ckpt._choice import Choice
from ckpt._errors import CheckpointWarning, Error, printable
from ckpt._io import bind
from ckpt._loading import Load
from ckpt._manifest import Ref
from ckpt._model import view_model
from ckpt._object_load import bind_object
from ckpt._objects import accessors
from ckpt._optimizer import Optimizers, whole_step
from ckpt._peers import Peers
from ckpt._resuming import Resume
from ckpt._stored import Stored, find, is_optimizer
from ckpt._tree import entries_of, references


def _tree(source: Stored) -> Any:
    return source.metadata.get(source.origin if source.origin in ("torch", "tree") else "extra")


def extra_of(source: Stored) -> Any:
    """The `extra` of ckpt.save, or else all that a saved dict has besides its modules and optimizers."""
    if source.origin not in ("torch", "tree") or "extra" in source.metadata:
        return source.extra()
    weights = set(source.weight_names())

    def is_small(tree: Any) -> bool:
        optimizers = find(tree, lambda one: getattr(one, "tag", "") == "optimizer" or is_optimizer(one))
        return next(optimizers, None) is None and weights.isdisjoint(references(tree))

    rest = {key: tree for key, tree in entries_of(_tree(source)).items() if is_small(tree)}
    return source.unpacker.unpack(rest, lenient=True)


def _updates(source: Stored) -> int | None:
    """The most that any parameter has had, also where the state has no names."""
    steps = [Ref(one.name) for one in source.manifest.storages if one.slot and one.slot.name == "step"]
    counts = [count for count in map(whole_step, source.unpacker.unpack(steps)) if count is not None]
    return max(counts, default=None)


def _step(source: Stored, extra: Any, given: int | str | None) -> int:
    values = extra if isinstance(extra, Mapping) else {}
    counts = {
        key: whole_step(value.item() if getattr(value, "shape", None) == () else value) for key, value in values.items()
    }
    counts = {key: count for key, count in counts.items() if count is not None and not isinstance(values[key], bool)}
    step = counts.get(given) if isinstance(given, str) else given
    if given is None:
        step = source.manifest.step
        step = next((counts[key] for key in ("global_step", "iter_num", "iteration", "step") if key in counts), step)
        step = _updates(source) if step is None else step
        step = 0 if step is None and not source.manifest.optimizers and "epoch" not in counts else step
    if step is not None:
        return step
    why = f"it has no count under {given}." if given else "it does not say which step it is of."
    keys = f" or as one of its keys, {', '.join(map(str, counts))}" if counts else ""
    raise Error("BadUsage", printable(f"{why} Give continue_at= as a number{keys}."), path=source.checkpoint.path)


def _under_keyword(source: Stored, name: str) -> Any:
    entries = entries_of(_tree(source))
    entries = entries_of(entries_of(entries.get("metadata")).get("objects")) | entries  # as a run's export has them
    return next((entries[key] for key in (name, f"{name}_state_dict", f"{name}_state") if entries.get(key)), None)


def _find_states(source: Stored, states: dict[str, Any]) -> dict[str, Any]:
    """Each under its keyword, or else the only dict that has its keys, if no other object may be meant by that."""
    found = {name: tree for name in states if (tree := _under_keyword(source, name)) is not None}
    claimed = set(map(id, found.values()))
    left = {name: state.keys() for name, state in states.items() if name not in found and isinstance(state, Mapping)}
    for name, keys in left.items():
        alike = find(_tree(source), lambda tree, keys=keys: entries_of(tree).keys() == keys)  # type: ignore[misc]
        free = [tree for tree in alike if id(tree) not in claimed] if keys else []
        if len(free) == 1 and list(left.values()).count(keys) == 1:
            found[name] = free[0]
    return found


def _bind(loading: Load, name: str, value: Any, state: Any, tree: Any) -> None:
    source = loading.source
    if isinstance(value, nn.Module):
        known = source.checkpoint.object_names()
        keys = (name, f"{name}_state_dict", f"extra.{name}", f"metadata.objects.{name}")
        if key := next((key for key in keys if key in known), None):
            loading.bind_module(name, view_model(value), source.module(key))
            return
    elif isinstance(state, Mapping) and not state:
        return
    elif tree is not None:
        bind_object(loading, name, value, tree)
        return
    # Scripts rarely save their loaders and generators. A schedule or an average that starts again is another training.
    if isinstance(value, nn.Module) or hasattr(value, "optimizer"):
        loading.mismatches.lacks(name)
    else:
        why = f"{source.checkpoint.path}: it has no state for {name}, which starts afresh."
        warnings.warn(printable(why), CheckpointWarning, stacklevel=2)


def plan_start(
    checkpoint: _native.Checkpoint,
    model: nn.Module,
    optimizer: Optimizers,
    objects: dict[str, Any],
    *,
    strict: bool,
    step: int | str | None,
    peers: Peers,
) -> Resume:
    """Refuses what does not fit the verified checkpoint. It changes nothing."""
    view = view_model(model)
    view.check_storable(once_run=True)
    loading, _ = bind(checkpoint, view, optimizer, Choice(), strict=strict, peers=peers)
    loading.mismatches.advise = list  # a resume has none of the arguments that it would name
    states = {name: accessors(name, value)[0]() for name, value in objects.items() if value is not None}
    trees = _find_states(loading.source, states)
    for name, state in states.items():
        _bind(loading, name, objects[name], state, trees.get(name))
    extra = extra_of(loading.source)
    loading.mismatches.settle()
    return Resume(_step(loading.source, extra, step), extra, loading)
