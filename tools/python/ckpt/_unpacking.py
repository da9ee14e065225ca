"""From a manifest's trees back to Python values, whether we stored them or torch.save did."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ckpt import _native, _pickled
from ckpt._errors import Error, printable
from ckpt._instances import find_class, instance_of
from ckpt._manifest import DATA, Manifest, Ref, Tagged
from ckpt._tensors import allocate, fill
from ckpt._tree import BUILDERS, child_key, entries_of, pickled_class, references

_CANNOT_MAKE = (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OverflowError)


class Unpacker:
    """The tensors are new ones on `device`, unless `tensors` has them by number, or `shards` a DTensor to be like."""

    def __init__(self, checkpoint: _native.Checkpoint, manifest: Manifest, index: dict[str, int]) -> None:
        self._checkpoint = checkpoint
        self._storages = manifest.storages
        self._index = index
        self._find_class = functools.cache(find_class)
        self._lenient = False
        self._open: list[Any] = []  # the containers that enclose the value being made, to which it may refer
        self.tensors: dict[int, Tensor] = {}
        self.shards: dict[int, Tensor] = {}
        self.device: torch.device | str = "cpu"

    def unpack(self, tree: Any, key: str = "", *, lenient: bool = False) -> Any:
        """What cannot be made as it was is Unsupported. With `lenient`, it becomes plain data or a Pickled."""
        if tree == {}:
            return {}
        wanted = {index for index in map(self._index.__getitem__, references(tree)) if index not in self.tensors}
        self.tensors |= {
            index: allocate(self._storages[index], device=self.device, like=self.shards.get(index)) for index in wanted
        }
        fill(self._checkpoint, [(index, DATA, self.tensors[index]) for index in wanted])
        for index in wanted:
            self.tensors[index].requires_grad_(bool(self._storages[index].requires_grad))
        self._lenient = lenient
        return self._value(tree, key)

    @contextlib.contextmanager
    def _inside(self, container: Any) -> Iterator[Any]:
        self._open.append(container)
        try:
            yield container
        finally:
            self._open.pop()

    def _value(self, tree: Any, key: str) -> Any:
        if isinstance(tree, Ref):
            return self.tensors[self._index[tree.name]]
        if isinstance(tree, dict | list):
            with self._inside(type(tree)()) as container:
                return self._filled(container, tree, key)
        if isinstance(tree, tuple):
            return tuple(self._filled([], tree, key))
        if not isinstance(tree, Tagged):
            return tree
        try:
            return self._tagged(tree, key)
        except _CANNOT_MAKE as error:
            kind = ".".join(map(str, tree.items[:2])) if tree.tag == "python.instance" else pickled_class(tree)
            why = f"{key or 'a value'} is a {kind or tree.tag}, which cannot be made: "
            why += "the program has no such class." if tree.tag == "python.instance" else "no pickled code is run."
            raise Error("Unsupported", printable(why), key or None, path=self._checkpoint.path) from error

    def _filled(self, container: Any, tree: Any, key: str) -> Any:
        if isinstance(tree, dict):
            container.update({name: self._value(item, child_key(key, name)) for name, item in tree.items()})
        elif isinstance(tree, Tagged):  # a dict whose keys are of any kind
            items = self._filled([], tree.items, key)
            container.update(zip(items[::2], items[1::2], strict=True))
        elif tree is not None:
            container.extend(self._value(item, child_key(key, place)) for place, item in enumerate(tree))
        return container

    def _tagged(self, tree: Tagged, key: str) -> Any:
        match tree:
            case Tagged("call" | "new", _):
                return (
                    self._config(tree, key) if pickled_class(tree).startswith("omegaconf.") else self._call(tree, key)
                )
            case Tagged("global", _):
                return self._global(pickled_class(tree))
            case Tagged("dict" | "python.dict", _):
                with self._inside({}) as container:
                    return self._filled(container, tree, key)
            case Tagged("ancestor", [int(levels)]):
                return self._open[-1 - levels]
            case Tagged("text", [bytes(text)]):
                return text.decode(errors="surrogatepass")
            case Tagged("storage", [storage, _]) if self._lenient:
                return self._value(storage, key)
            case Tagged("python.instance", [str(module), str(name), data]):
                kind, data = self._find_class(module, name), self._value(data, key)
                return data if kind is None and self._lenient else instance_of(kind, data)
        return BUILDERS[tree.tag]([self._value(item, key) for item in tree.items])

    def _global(self, name: str) -> Any:
        value = _pickled.constant(name)
        if value is None and not self._lenient and not _pickled.is_an_argument(name):
            raise LookupError(name)
        return _pickled.Pickled(name) if value is None else value

    def _call(self, tree: Tagged, key: str) -> Any:
        _, arguments, state, entries, items = [*tree.items, None, None, None][:5]
        with self._inside(_pickled.Pickled(pickled_class(tree))) as call:
            if not self._lenient and not _pickled.can_make(call.pickled_class):
                raise LookupError(call.pickled_class)
            call.pickled_args, call.pickled_state = self._value(arguments, key), self._value(state, key)
            entries, items = self._filled({}, entries, key), self._filled([], items, key)
        try:
            return _pickled.make(call, entries, items)
        except _CANNOT_MAKE:
            if not self._lenient:
                raise
        return _pickled.stand_in(call, entries, items)

    def _config(self, tree: Tagged, key: str) -> Any:
        """OmegaConf's containers and nodes as plain data. Only OmegaConf could resolve an interpolation."""
        state = entries_of(tree.items[2] if len(tree.items) > 2 else None)
        content = state.get("_content", state.get("_val"))
        if isinstance(content, str) and "${" in content and not self._lenient:
            raise ValueError(content)
        return self._value(content, key)
