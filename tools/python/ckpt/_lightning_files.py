"""Lightning's checkpoints as verified files."""

import contextlib
import functools
import importlib
import os
import pathlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.fabric.plugins.io import torch_io
from lightning.pytorch import plugins
from lightning.pytorch.core import saving
from lightning_utilities.core.apply_func import apply_to_collection

from ckpt._errors import CheckpointWarning, Error, printable
from ckpt._file import Path, check_local, open_checkpoint, validate
from ckpt._instances import class_name, classes_in, find_class, holds_data, with_classes
from ckpt._io import load
from ckpt._native import MAGIC
from ckpt._ranks import Ranks
from ckpt._saving import draft_tree
from ckpt._sharing import shard_of
from ckpt._stored import Stored
from ckpt._tensors import Draft
from ckpt._tree import Packer, State, entries_of

_RECORD = "ckpt"  # the key that we add to Lightning's dict
# Those of the module and of the data module, each with the key for their class.
_HYPERPARAMETERS = {"hyper_parameters": "hparams_type", "datamodule_hyper_parameters": "datamodule_hparams_type"}


def _storable(values: Mapping[Any, Any]) -> tuple[Any, dict[str, Any]]:
    """With their classes, and the names of those that are left out, such as a module or a function."""

    def can_store(get: Callable[[], Any]) -> bool:
        with contextlib.suppress(Exception):  # a config raises its own for a value that it cannot resolve
            Packer(Draft()).pack(get(), "")
            return True
        return False

    if can_store(lambda: values):
        return values, {"classes": list(classes_in(values)), "left_out": []}
    kept = {key: values[key] for key in values if can_store(functools.partial(values.__getitem__, key))}
    own = [((), *class_name(type(values)))] if holds_data(type(values)) else []
    return kept, {"classes": [*own, *classes_in(kept)], "left_out": [str(key) for key in values if key not in kept]}


def draft_of(checkpoint: Mapping[str, Any], record: Mapping[str, Any] | None = None) -> Draft:
    """Hyperparameters are plain data, which a program without their classes can read too."""
    tree: dict[str, Any] = {key: State(one) for key, one in checkpoint.items() if key not in _HYPERPARAMETERS.values()}
    record = dict(record or {})
    for key in (key for key in _HYPERPARAMETERS if isinstance(checkpoint.get(key), Mapping)):
        tree[key], note = _storable(checkpoint[key])
        record |= {key: note} if any(note.values()) else {}
        if note["left_out"]:
            why = f"the hyperparameters {', '.join(note['left_out'])} are not saved, since nothing is pickled."
            warnings.warn(printable(f"{why} Give them to load_from_checkpoint."), CheckpointWarning, stacklevel=1)
    return draft_tree(tree | ({_RECORD: State(record)} if record else {}))


def record_of(path: Path) -> dict[str, Any]:
    source = Stored(open_checkpoint(path))
    return dict(source.unpacker.unpack(entries_of(source.metadata.get("tree")).get(_RECORD, {})))


def _is_ours(path: Any) -> bool:
    if not (isinstance(path, str | os.PathLike) and os.path.isfile(path)):
        return False
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read(path: Path) -> Any:
    """The tensors come in main memory. Nothing in the file is run."""
    if not _is_ours(path):
        return load(path, tree=not os.path.isdir(path))
    checkpoint = load(path, one_pass=True)
    record = checkpoint.pop(_RECORD, {}) if "pytorch-lightning_version" in checkpoint else {}
    with contextlib.suppress(ImportError):
        importlib.import_module("omegaconf")  # whose classes a config needs
    for key in _HYPERPARAMETERS.keys() & record.keys():
        classes = {place: find_class(module, name) for place, module, name in record[key]["classes"]}
        checkpoint[key] = with_classes(checkpoint[key], classes)
        checkpoint |= {_HYPERPARAMETERS[key]: classes[()]} if classes.get(()) else {}
    return checkpoint


def write(checkpoint: Mapping[str, Any], path: Path) -> str | None:
    """Returns why the state is unhealthy, if it is."""
    check_local(path, "the folder of Lightning's checkpoints")
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    alone = Ranks()
    return alone.native.save(shard_of(alone, draft_of(checkpoint), path), path, False)


class CheckpointIO(plugins.CheckpointIO):
    """Writes the checkpoints of a Trainer or of Fabric as verified files on a local or mounted disk."""

    _last_was_unhealthy = False

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None) -> None:
        if storage_options is not None or "://" in str(path):
            raise Error("BadUsage", "checkpoints go to a local or mounted folder, and take no storage options.")
        unhealthy = write(checkpoint, path)
        self._last_was_unhealthy = bool(unhealthy)
        if unhealthy:
            warnings.warn(f"{printable(str(path))}: {unhealthy}", CheckpointWarning, stacklevel=2)

    def load_checkpoint(self, path: Path, map_location: Any = None, weights_only: bool | None = None) -> Any:
        """It reads a file of torch.save too, and runs that file's code only with weights_only=False."""
        if weights_only is False and not _is_ours(path):
            return plugins.TorchCheckpointIO().load_checkpoint(str(path), weights_only=False)
        return read(path)

    def remove_checkpoint(self, path: Path) -> None:
        """Lightning drops a file once it has saved a newer one, but an unhealthy file takes no healthy one's place."""
        if self._last_was_unhealthy and os.path.exists(path) and validate(path)["ok"]:
            return
        pathlib.Path(path).unlink(missing_ok=True)


def _teach_to_read(module: Any, *, rebuilds: bool) -> None:
    """load_from_checkpoint asks no plugin. Other files than ours are read as before."""
    usual = module.pl_load

    @functools.wraps(usual)
    def pl_load(path: Any, map_location: Any = None, *args: Any, **options: Any) -> Any:
        if not _is_ours(path):
            return usual(path, map_location, *args, **options)
        record = record_of(path) if rebuilds else {}
        if left_out := [name for key in _HYPERPARAMETERS for name in record.get(key, {}).get("left_out", ())]:
            why = f"{path}: it could not hold {', '.join(left_out)}, which load_from_checkpoint must be given."
            warnings.warn(printable(why), CheckpointWarning, stacklevel=4)
        device = map_location.get("cpu") if isinstance(map_location, dict) else map_location
        if device is None or callable(device):
            return read(path)
        return apply_to_collection(read(path), torch.Tensor, lambda tensor: tensor.to(device))

    module.pl_load = pl_load


_teach_to_read(saving, rebuilds=True)
_teach_to_read(torch_io, rebuilds=False)
