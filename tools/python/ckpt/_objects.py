"""The state of whatever else a training loop depends on: schedulers, scalers, loaders and generators."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ckpt._errors import Error
from ckpt._model import class_names, view_model
from ckpt._tensors import identity
from ckpt._tree import Weights

GENERATORS = "global generators"  # no keyword can be named so, nor like the path of something that is held
Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def _module_state(module: torch.nn.Module) -> Weights:
    view = view_model(module)
    buffers = (tensor for tensor in view.own.values() if not isinstance(tensor, torch.nn.Parameter))
    return Weights(view.named_state_dict(), frozenset(map(identity, buffers)))


def load_stateful_loader(loader: Any, state: Any) -> None:
    """torchdata's loader draws a seed as it takes up its state. state_dict() makes it do so now, not in the loop."""
    loader.load_state_dict(state)
    loader.state_dict()


def accessors(name: str, value: Any) -> Accessors:
    """How to get its state, and how to set it."""
    if isinstance(value, torch.optim.Optimizer):
        way_out = "Give all optimizers as a list or a dict, and all that they train as the model, in a ModuleDict."
        raise Error("BadUsage", f"{name} is an optimizer, whose state would be bound by position here. {way_out}")
    if isinstance(value, torch.nn.Module):
        return lambda: _module_state(value), value.load_state_dict
    if "StatefulDataLoader" in class_names(value):
        return value.state_dict, partial(load_stateful_loader, value)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value.state_dict, value.load_state_dict
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    ways_out = {"DataLoader": "Wrap it in ckpt.ResumableLoader.", "Accelerator": "Give it in the place of the model."}
    way_out = next((way for kind, way in ways_out.items() if kind in class_names(value)), "Plain values go in extra=.")
    raise Error("BadUsage", f"{name} is a {type(value).__name__}, which has no state_dict(). {way_out}")


def global_generators(*, devices: bool = True) -> dict[str, Any]:
    version, words, spare = random.getstate()
    return {
        "python": (version, np.array(words, np.uint32), spare),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if devices and torch.cuda.is_initialized() else [],  # type: ignore[no-untyped-call]
    }


def set_global_generators(states: dict[str, Any]) -> None:
    version, words, spare = states["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(states["numpy"])
    torch.set_rng_state(torch.as_tensor(states["torch"]))
    if states["cuda"]:
        torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])


def reseed(generator: Any, seed: int) -> None:
    """For a generator of any kind, and a seed of 64 bits."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(list(divmod(seed, 2**32)) if isinstance(generator, np.random.RandomState) else seed)
