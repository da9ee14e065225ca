"""What code a module runs while it is loaded, and how to be there when load_state_dict comes to it."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

_LOAD = "_load_from_state_dict"
_FSDP = ("torch.distributed.fsdp._fully_shard.", "torch.distributed._composable.fsdp.")

# The overrides of the norms only see to counters and statistics that an old state dict lacks or has.
_ONLY_COPY = {getattr(kind, _LOAD) for kind in (nn.Module, nn.BatchNorm1d, nn.InstanceNorm1d)}


def overrides(value: object, base: type, method: str) -> bool:
    return method in vars(value) or getattr(type(value), method) is not getattr(base, method)


def _is_fsdps(hook: object) -> bool:
    """Its hooks only put a module's shards back, and take note of new ones. They never look at the state dict."""
    return str(getattr(hook, "__module__", "")).startswith(_FSDP)


def has_post_hooks(module: nn.Module) -> bool:
    return not all(map(_is_fsdps, module._load_state_dict_post_hooks.values()))


def readers(module: nn.Module) -> list[object]:
    """The hooks and the override that see its part of a state dict, its children's included, and may change it."""
    method = vars(module).get(_LOAD, getattr(type(module), _LOAD))
    hooks = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    hooks = [hook for hook in hooks if not _is_fsdps(hook)]
    return hooks if method in _ONLY_COPY else [method, *hooks]


def only_renames(reader: object) -> bool:
    """Whether it is known never to resize a tensor that has a shape, nor to make up or drop a key."""
    return str(getattr(reader, "__module__", "")).startswith(("torch.nn.", "torch.distributed.algorithms."))


def takes_strict(model: nn.Module) -> bool:
    parameters = inspect.signature(model.load_state_dict).parameters.values()
    return any(one.name == "strict" or one.kind is one.VAR_KEYWORD for one in parameters)


@contextmanager
def last_pre_hook(module: nn.Module, hook: Callable[..., None]) -> Iterator[None]:
    # In a copy of the hooks, since the last of them is free to remove itself as it runs.
    hooks = module._load_state_dict_pre_hooks
    before, extended = set(hooks), copy.copy(hooks)
    extended[-1] = hook
    vars(module)["_load_state_dict_pre_hooks"] = extended
    try:
        yield
    finally:
        hooks.update({key: added for key, added in extended.items() if key != -1 and key not in before})
        vars(module)["_load_state_dict_pre_hooks"] = hooks


@contextmanager
def visiting(model: nn.Module, visit: Callable[..., None]) -> Iterator[None]:
    """Within the block, load_state_dict calls visit(module, load, *arguments) for each module's load(*arguments).

    A module is intercepted only from its parent's visit until its own, since hooks may replace modules or copy them.
    """
    waiting: dict[int, tuple[nn.Module, Any, int]] = {}  # each module, its attribute before, and the visits to come
    ours: list[object] = []  # the missing keys of the call that is watched

    def release(module: nn.Module) -> None:
        before = waiting.pop(id(module))[1]
        del vars(module)[_LOAD]
        if before is not None:
            vars(module)[_LOAD] = before

    def expect(module: nn.Module, visits: int = 1) -> None:
        _, before, earlier = waiting.get(id(module), (module, vars(module).get(_LOAD), 0))
        waiting[id(module)] = (module, before, earlier + visits)
        vars(module)[_LOAD] = partial(arrive, module)

    def arrive(module: nn.Module, *arguments: Any, **options: Any) -> None:
        # Each call of load_state_dict has its own list of missing keys, and a hook may make a call of its own.
        ours[:] = ours or arguments[4:5]
        if options or len(arguments) != 7 or arguments[4] is not ours[0]:
            (waiting[id(module)][1] or partial(getattr(type(module), _LOAD), module))(*arguments, **options)
            return
        more = waiting[id(module)][2] - 1
        release(module)
        visit(module, getattr(module, _LOAD), *arguments)
        if more:
            expect(module, more)
        for _, child in module._modules.items():
            if child is not None:
                expect(child)

    expect(model)
    try:
        yield
    finally:
        for module, _, _ in list(waiting.values()):
            release(module)
