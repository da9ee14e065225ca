"""The buckets in which DistributedDataParallel sums gradients.

After its first step it sorts the weights anew, as their gradients came. Among three ranks or more, the order of a sum
depends on its place in a bucket, so the first step after a resume must find the buckets as they were.
"""

import gc
import weakref
from typing import Any

import torch
from torch import nn

from ckpt._transport import place_in_job

BUCKETS = "gradient buckets"  # no keyword can be named so

_searched: weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def _all_wrappers() -> weakref.WeakSet[Any]:
    """Nothing leads from a module to its wrapper, and Accelerate, like many a script, gives us the module."""
    gc.collect()  # or a rank might find one that the others have lost
    kind = nn.parallel.DistributedDataParallel
    return weakref.WeakSet(one for one in gc.get_objects() if issubclass(type(one), kind))


def _wrappers(model: nn.Module, *, saving: bool) -> list[Any]:
    if place_in_job()[1] <= 2:
        return []
    modules = list(model.modules())
    if not saving or modules[-1] not in _searched:
        _searched[modules[-1]] = _all_wrappers()
    by_module = {id(getattr(one, "module", None)): one for one in _searched[modules[-1]]}
    found = (by_module[id(one)] for one in modules if id(one) in by_module)
    return [
        one
        for one in found
        if one.process_group.size() > 2
        and hasattr(one, "reducer")
        and not (one.static_graph or one.find_unused_parameters)
    ]


def _rebuild(wrapper: Any) -> None:
    """Collective, and what the next forward pass would do."""
    wrapper._has_rebuilt_buckets |= wrapper.reducer._rebuild_buckets()


def bucket_orders(model: nn.Module) -> list[list[int]]:
    """Collective. For each such module, its weights' numbers as their gradients came, or none before its first step."""
    orders = []
    for wrapper in _wrappers(model, saving=True):
        _rebuild(wrapper)
        numbers = {id(weight): number for number, weight in enumerate(wrapper.module.parameters())}
        if "_ckpt_order" not in vars(wrapper) and wrapper._has_rebuilt_buckets:  # it costs a copy of the gradients
            buckets = wrapper.reducer._get_zeros_like_grad_buckets()
            wrapper._ckpt_order = [numbers[id(weight)] for bucket in buckets for weight in bucket.parameters()]
        orders.append(vars(wrapper).get("_ckpt_order", []))
    return orders


def restore_buckets(model: nn.Module, orders: list[list[int]]) -> None:
    """Collective. The module sees gradients of zero come in that order."""
    for wrapper, order in zip(_wrappers(model, saving=False), orders, strict=False):
        weights = list(wrapper.module.parameters())
        summed, are_sparse = wrapper._build_params_for_reducer()
        is_whole = max(order, default=0) < len(weights) and {id(weights[one]) for one in order} == set(map(id, summed))
        if wrapper._has_rebuilt_buckets or any(are_sparse) or not is_whole:
            continue
        gradients = [weight.grad for weight in weights]
        wrapper.module.zero_grad()
        wrapper.reducer.prepare_for_forward()
        wrapper.reducer.prepare_for_backward([])
        for number in order:
            weights[number].backward(torch.zeros_like(weights[number]))
        _rebuild(wrapper)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
