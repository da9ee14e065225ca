"""What the order of a loader's batches depends on, besides the generators."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ckpt._tensors import digest_of, oddity

_PARTS = ("batch_sampler", "sampler", "dataset")
# What decides the order in the samplers of PyTorch and Accelerate.
_SETTINGS = (
    *("batch_size", "drop_last", "shuffle", "seed", "initial_seed", "replacement", "num_samples"),
    *("num_replicas", "rank", "num_processes", "process_index", "split_batches", "even_batches"),
)
# Accelerate's loaders and Fabric's: the attribute with the DataLoader, and the one that counts epochs.
_WRAPPERS = (("base_dataloader", "iteration"), ("_dataloader", "_num_iter_calls"))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, np.ndarray | np.generic):
        value = torch.tensor(value.copy()) if value.dtype.kind in "bif" and value.dtype.isnative else value.tolist()
    if isinstance(value, list | tuple) and set(map(type, value)) != {int}:
        for item in value:
            yield from _leaves(item)
    elif (
        isinstance(value, torch.Tensor)
        and not oddity(value)
        or isinstance(value, int | float | str | bytes | range | list | tuple)
    ):
        yield value


def checksum(value: Any) -> int:
    """Of a batch or a list of rows. Floats count only if there is nothing else, since machines round them otherwise."""
    leaves = list(_leaves(value))
    exact = [
        one
        for one in leaves
        if not (one.is_floating_point() if isinstance(one, torch.Tensor) else isinstance(one, float))
    ]
    words = [digest_of("value", one) if isinstance(one, torch.Tensor) else one for one in exact or leaves]
    return zlib.crc32(ascii(words).encode())


def length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def wrapper_names(loader: Any) -> tuple[str, str] | None:
    own = getattr(loader, "__dict__", {})
    return next((names for names in _WRAPPERS if all(name in own for name in names)), None)


def inner_loader(loader: Any) -> Any:
    return getattr(loader, names[0]) if (names := wrapper_names(loader)) else loader


def is_stream(loader: Any) -> bool:
    inner = inner_loader(loader)
    return not isinstance(inner, data.DataLoader) or isinstance(inner.dataset, data.IterableDataset)


def near_parts(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
    return [loader, batch_sampler, *samplers, getattr(loader, "dataset", None)]


def parts_of(loader: Any) -> dict[str, Any]:
    """The loader, its samplers and its dataset, and those that they wrap, by their paths."""
    parts: dict[str, Any] = {}
    pending: list[tuple[str, Any]] = [("loader", loader)]
    for path, part in pending:
        if part is not None and all(part is not other for other in parts.values()):
            parts[path] = part
            names = [name for name in _PARTS if part is loader or name in getattr(part, "__dict__", ())]
            pending += [(f"{path}.{name}", getattr(part, name, None)) for name in names]
    return parts


def contents_of(loader: Any) -> dict[str, int]:
    """What the samplers draw from. A script may change that between epochs, so it is compared only within one."""
    found = {}
    for path, part in parts_of(loader).items():
        if isinstance(part, data.WeightedRandomSampler | data.SubsetRandomSampler):
            found[path] = checksum(part.indices if isinstance(part, data.SubsetRandomSampler) else part.weights)
        elif path.endswith("sampler") and isinstance(part, list | tuple | range | np.ndarray | torch.Tensor):
            found[path] = checksum(part)
    return found


def shape_of(loader: Any) -> dict[str, Any]:
    """The settings that must stay as they are."""
    sampler = getattr(loader, "sampler", None)
    shape = {"batch_size": getattr(loader, "batch_size", None), "length": length(loader)}
    shape |= {key: value for key in ("shuffle", "seed") if type(value := getattr(sampler, key, None)) in (bool, int)}
    shape["sampler"] = type(sampler).__name__
    if is_stream(loader):
        shape["workers"] = max(getattr(loader, "num_workers", 0), 1)
    for path, part in parts_of(loader).items():
        own = getattr(part, "__dict__", {})
        if path.endswith("sampler"):
            shape[path] = type(part).__name__
        if path.endswith("sampler") or part is loader:
            shape |= {f"{path}.{key}": own[key] for key in _SETTINGS if type(own.get(key)) in (bool, int)}
        if type(part).__module__.startswith("torch.") and "generator" in own:
            shape[f"{path} has a generator"] = own["generator"] is not None
        if path.endswith("dataset"):
            shape[f"len({path})"] = length(part)
        if isinstance(part, data.Subset):
            shape[f"the checksum of {path}.indices"] = checksum(part.indices)
    return shape


def changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """As in "it was saved with ..."."""
    return "; ".join(
        f"{key} {then.get(key)}, not {now.get(key)}" for key in {**then, **now} if then.get(key) != now.get(key)
    )


def draws_order_at_once(loader: Any) -> bool:
    """Whether its samplers are known to draw from the global generators only as an epoch begins."""
    modules = (type(part).__module__ for path, part in parts_of(loader).items() if path.endswith("sampler"))
    return all(module.partition(".")[0] in ("torch", "accelerate", "builtins") for module in modules)
