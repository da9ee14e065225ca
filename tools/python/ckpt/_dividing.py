"""The rest of an epoch, divided among other ranks than began it.

A DistributedSampler gives rank r of n the samples r, r + n, r + 2n, ... of an order that does not depend on n. So after
any number of batches the ranks have, between them, seen just the start of that order.
"""

import copy
from typing import Any

from torch.utils import data

from ckpt._loader_order import changes

_Shape = dict[str, Any]  # what a ResumableLoader's order depends on
# What only decides how the one order is handed out.
_DIVISION = ("batch_size", "length", "drop_last", "num_samples", "num_replicas", "rank")


def _setting(shape: _Shape, name: str) -> Any:
    return next((value for key, value in shape.items() if key.rpartition(".")[2] == name and value is not None), None)


def _sampler_of(loader: Any) -> Any:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def is_divided(shape: _Shape) -> bool:
    return (_setting(shape, "num_replicas") or _setting(shape, "num_processes") or 1) > 1


def why_not_divisible(loader: Any, then: _Shape, now: _Shape) -> str:
    batcher = getattr(loader, "batch_sampler", None)
    plain = [(loader, data.DataLoader), (_sampler_of(loader), data.DistributedSampler)]
    plain += [] if batcher is None else [(batcher, data.BatchSampler)]
    if any(getattr(type(part), "__iter__", None) is not kind.__iter__ for part, kind in plain):  # type: ignore[attr-defined]
        return "only a DataLoader with a DistributedSampler can divide the rest of it anew"
    then, now = ({key: one[key] for key in one if key.rpartition(".")[2] not in _DIVISION} for one in (then, now))
    return f"would give another order: it was saved with {changed}" if (changed := changes(then, now)) else ""


def samples_done(state: dict[str, Any]) -> int:
    per_batch = (_setting(state["shape"], "batch_size") or 1) * _setting(state["shape"], "num_replicas")
    return int(state.get("skipped", 0) + state["batches"] * per_batch)


def rest_of_epoch(loader: Any, done: int) -> Any:
    """A copy of the loader, with this rank's part of the samples after the first `done`.

    Every rank needs as many batches, so the last samples are dropped or some come twice, as drop_last says.
    """
    sampler = _sampler_of(loader)
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(sampler.dataset)
    rest, ranks = list(whole)[done:], sampler.num_replicas
    count = len(rest) // ranks if sampler.drop_last else -(-len(rest) // ranks)
    mine = [rest[place % len(rest)] for place in range(sampler.rank, count * ranks, ranks)]
    loader = copy.copy(loader)
    if loader.batch_sampler is None:
        vars(loader)["sampler"] = mine
    else:
        vars(loader)["batch_sampler"] = data.BatchSampler(
            mine, loader.batch_sampler.batch_size, loader.batch_sampler.drop_last
        )
    return loader
