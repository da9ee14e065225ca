"""Memory for a model that was built on the meta device. No tensor is left with whatever that memory held."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ckpt._boxes import is_distributed, local_of
from ckpt._errors import Error, printable
from ckpt._model import class_names
from ckpt._tensors import is_lazy
from ckpt._tree import child_key

_swap: Callable[[Tensor, Tensor], None] = torch.utils.swap_tensors


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Also those that no state dict has: buffers that are not persistent, and plain attributes."""
    for name, value in (*module._parameters.items(), *module._buffers.items(), *vars(module).items()):
        if isinstance(value, Tensor) and not is_lazy(value):
            yield name, value


def mesh_device(model: nn.Module) -> str | None:
    """Where a model belongs that was sharded on the meta device."""
    sharded: list[Any] = [one for one in model.parameters() if is_distributed(one) and one.is_meta]
    return sharded[0].device_mesh.device_type if sharded else None


class Materialised:
    """Within the block, the tensors of the meta device are on another, and after an exception they are back.

    They stay the objects that they were, so ties and optimizers still hold.
    """

    def __init__(self, model: nn.Module, device: torch.device | str) -> None:
        self._model, self._device = model, device
        self._new: set[int] = set()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Materialised":
        tensors = {id(one): one for module in self._model.modules() for _, one in _tensors(module) if one.is_meta}
        with contextlib.ExitStack() as undo:
            for tensor in tensors.values():
                empty = torch.empty_like(tensor, device=self._device)
                if is_distributed(tensor):
                    other = empty.detach().requires_grad_(tensor.requires_grad)
                else:
                    other = Tensor._make_subclass(type(tensor), empty, tensor.requires_grad)
                vars(other).update(vars(tensor))
                _swap(tensor, other)
                undo.callback(_swap_back, tensor, other)
            self._undo = undo.pop_all()
        self._new = set(tensors)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self._undo.close()

    def refuse_new(self, base: dict[str, Tensor]) -> None:
        if names := [name for name, tensor in base.items() if id(tensor) in self._new]:
            why = f"this is an adapter alone, and its base is on the meta device, as {printable(names[0])} is."
            raise Error("BadUsage", f"{why} Load the base first.", names[0])

    def initialise_all_but(self, loaded: set[int]) -> None:
        """Gives starting values to the new tensors that will not be loaded, by the model's own means, or refuses."""
        lacking: list[str] = []
        initialisers: dict[str, Any] = {}  # by path: the _init_weights of the nearest model of transformers
        for path, module in self._model.named_modules():
            is_pretrained = "PreTrainedModel" in class_names(module)
            initialisers[path] = module._init_weights if is_pretrained else initialisers.get(path.rpartition(".")[0])
            left = {name: one for name, one in _tensors(module) if id(one) in self._new and id(one) not in loaded}
            if left:
                lacking += [child_key(path, name) for name in self._initialise(module, left, initialisers[path])]
        if lacking:
            why = f"nothing loads {printable(', '.join(lacking[:8]))}, and no reset_parameters() gives it values."
            raise Error("BadUsage", f"{why} Make it on a real device, and not on the meta device.", lacking[0])

    def _initialise(self, module: nn.Module, left: dict[str, Tensor], initialiser: Any) -> list[str]:
        """Returns the names that still have no values."""
        if any(id(one) not in self._new for inner in module.modules() for _, one in _tensors(inner)):
            return list(left)  # its values would be lost
        with torch.no_grad():
            for tensor in left.values():
                tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
            versions = {name: tensor._version for name, tensor in left.items()}
            getattr(module, "reset_parameters", lambda: None)()
            if initialiser:
                initialiser(module)
        now = dict(_tensors(module))
        return [
            name
            for name, tensor in left.items()
            if now.get(name) is tensor
            and tensor.numel()
            and (local_of(tensor).isnan().any() if tensor.is_floating_point() else tensor._version == versions[name])
        ]


def _swap_back(tensor: Tensor, other: Tensor) -> None:
    with contextlib.suppress(RuntimeError):  # a hook still uses it
        _swap(tensor, other)
