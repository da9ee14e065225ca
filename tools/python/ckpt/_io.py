"""Saving and loading one file."""

from collections.abc import MutableMapping
from typing import Any

from torch import Tensor, nn

from ckpt._errors import Error
from ckpt._file import Path, open_checkpoint
from ckpt._loading import Load
from ckpt._manifest import DATA, Ref
from ckpt._model import Weight, view_model
from ckpt._optimizer import Optimizers, view_optimizers
from ckpt._saving import draft_model, draft_tree
from ckpt._tree import references


def _check_no_optimizer(model: Any, optimizer: Optimizers) -> None:
    if optimizer is not None:
        why = f"an optimizer's state is bound by the names in a module, but the model is a {type(model).__name__}."
        raise Error("BadUsage", why + " Several modules go in a ModuleDict.")


def save(path: Path, model: Any, optimizer: Optimizers = None, *, extra: Any = None, frozen: bool = True) -> None:
    """Saves a module with its optimizers (one, a list or a dict of them), or any nested tensors and plain values.

    On return the file is durable; it replaces an older one whole, or not at all. `extra` is what load() returns.
    With frozen=False, parameters that need no gradient are left out, and only their digests are kept.
    """
    if isinstance(model, nn.Module):
        draft = draft_model(model, optimizer, {"extra": extra}, frozen=frozen)
    else:
        _check_no_optimizer(model, optimizer)
        draft = draft_tree(model, extra)
    draft.checkpoint().save(path)


def _whole_tree(loading: Load) -> Any:
    if "tree" in loading.metadata:
        return loading.unpacker.unpack(loading.metadata["tree"])
    index = loading.manifest.index()
    return loading.unpacker.unpack({name: Ref(name) for name in loading.weight_names() if name in index})


def _bind_tree(loading: Load, target: MutableMapping[Any, Any]) -> None:
    draft = draft_tree(dict(target))
    pairs = zip(draft.manifest.storages, draft.tensors, strict=True)
    weights = [Weight([storage.name, *storage.aliases], tensors[DATA]) for storage, tensors in pairs]
    in_tree = "tree" in loading.metadata
    loading.bind_weights(weights, list(references(loading.metadata["tree"])) if in_tree else loading.weight_names())
    loading.unpacker.tensors |= {index: tensor for index, _, tensor in loading.fills}


def load(path: Path, model: Any = None, optimizer: Optimizers = None, *, strict: bool = True) -> Any:
    """Fills a module and its optimizers by name, and returns the `extra` that was saved with them.

    A first pass verifies and a second copies, so damage or a mismatch raises ckpt.Error and changes nothing. With
    strict=False what fits is loaded, and a PartialLoadWarning lists the rest.

    Without a model it returns what was saved: the nested values or, of a module, its state dict. A dict as the model
    has its tensors filled in place and its other values replaced.
    """
    loading = Load(open_checkpoint(path))
    if not isinstance(model, nn.Module):
        _check_no_optimizer(model, optimizer)
    loading.checkpoint.verify()
    if model is None:
        return _whole_tree(loading)
    if isinstance(model, MutableMapping):
        _bind_tree(loading, model)
    else:
        view = view_model(model)
        loading.bind_model(view)
        loading.bind_optimizers(view_optimizers(optimizer, view))
    extra = loading.unpacker.unpack(loading.metadata.get("extra"))
    loading.mismatches.settle(loading.checkpoint.path, strict=strict)
    if isinstance(model, MutableMapping):
        tree = _whole_tree(loading)
        loading.finishers.append(lambda: _replace_values(model, tree))
    loading.apply()
    return extra


def _replace_values(target: MutableMapping[Any, Any], tree: Any) -> None:
    """The tensors have been filled in place, and stay the objects that they were."""
    for key, value in tree.items():
        if isinstance(target.get(key), MutableMapping) and isinstance(value, MutableMapping):
            _replace_values(target[key], value)
        elif not isinstance(value, Tensor) and not isinstance(target.get(key), Tensor):
            target[key] = value
