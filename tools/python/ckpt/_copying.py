"""The bytes of a box, between its tensor and the native module.

A tensor that lies row-major in main memory is used in place. Any other there goes a piece at a time, and one on a
device goes through pinned buffers, in large copies on a stream of its own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ckpt import _native
from ckpt._boxes import Box

Provider = tuple[int | Callable[..., Any], int]
Wanted = tuple[int, int, Box, torch.dtype]  # a storage's number, a kind of field, where a box goes, the field's dtype

STAGE_BYTES = 16 << 20


def is_on_device(tensor: Tensor) -> bool:
    """One that has streams, unlike the meta device."""
    return not tensor.is_cpu and hasattr(getattr(torch, tensor.device.type, None), "Stream")


def _in_place(tensor: Tensor, dtype: torch.dtype) -> bool:
    lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and not (lazy or is_on_device(tensor)) and tensor.dtype == dtype and tensor.is_contiguous()


def _views(tensor: Tensor, begin: int, end: int) -> Iterator[Tensor]:
    """Views whose elements are those from `begin` to `end` of the tensor, in row-major order."""
    if tensor.is_contiguous():
        yield tensor.view(-1)[begin:end]
        return
    row = tensor.numel() // len(tensor)
    while begin < end:
        index, offset = divmod(begin, row)
        whole_rows = 0 if offset else (end - begin) // row
        count = whole_rows * row or min(row - offset, end - begin)
        if whole_rows:
            yield tensor[index : index + whole_rows]
        else:
            yield from _views(tensor[index], offset, offset + count)
        begin += count


def _pairs(tensor: Tensor, begin: int, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of the tensor from element `begin` on, each with its part of `flat`."""
    for view in _views(tensor, begin, begin + len(flat)):
        yield view, flat[: view.numel()].view(view.shape)
        flat = flat[view.numel() :]


@functools.cache
def _side_stream(device: torch.device) -> Any:
    module = torch.get_device_module(device)
    with module.device(device):
        return module.Stream()


@contextlib.contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """A new thread is on device 0, where leaving a stream's context would make every rank a context of its own."""
    module = torch.get_device_module(device)
    with module.device(device), module.stream(_side_stream(device)):
        yield


def _pinned(count: int, dtype: torch.dtype) -> Tensor:
    """PyTorch keeps pinned memory for use again, but not before the copies that it was given to have ended."""
    return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)


def _provide(tensor: Tensor, dtype: torch.dtype, start: int, out: memoryview) -> None:
    for view, part in _pairs(tensor, start // dtype.itemsize, torch.frombuffer(out, dtype=dtype)):
        part.copy_(view)


def _stage(tensor: Tensor, dtype: torch.dtype, start: int, size: int) -> Tensor:
    with _on_side_stream(tensor.device):
        flat = _pinned(size // dtype.itemsize, dtype)
        for view, part in _pairs(tensor, start // dtype.itemsize, flat):
            part.copy_(view, non_blocking=True)
        _side_stream(tensor.device).synchronize()
    return flat


def provider_of(tensor: Tensor, dtype: torch.dtype) -> Provider:
    """For the tensor's values in that dtype."""
    if _in_place(tensor, dtype):
        return tensor.data_ptr(), tensor.nbytes
    if is_on_device(tensor):
        return functools.partial(_stage, tensor, dtype), STAGE_BYTES
    return functools.partial(_provide, tensor, dtype), 0


@contextlib.contextmanager
def _filling(tensors: list[Tensor]) -> Iterator[None]:
    devices = wait_for_devices(tensors)
    try:
        yield
    finally:
        for device in devices:
            _side_stream(device).synchronize()


def wait_for_devices(tensors: list[Tensor]) -> set[torch.device]:
    """A side stream does not wait for the program's own, of which there may be many."""
    devices = {tensor.device for tensor in tensors if is_on_device(tensor)}
    for device in devices:
        torch.get_device_module(device).synchronize(device)
    return devices


def stretches(
    checkpoint: _native.Checkpoint,
    field: tuple[int, int],
    origin: tuple[int, ...],
    size: tuple[int, ...],
    dtype: torch.dtype,
    *,
    pinned: bool = False,
) -> Iterator[tuple[int, Tensor]]:
    """A box's elements, a bounded number at a time, each time with the index of the first.

    They come in one buffer, unless they are pinned: then the next can be read while those are on their way.
    """
    count, most = torch.Size(size).numel(), STAGE_BYTES // dtype.itemsize
    stage = torch.empty(0 if pinned else min(count, most), dtype=dtype, device="cpu")
    for begin in range(0, count, most):
        flat = _pinned(min(most, count - begin), dtype) if pinned else stage[: count - begin]
        checkpoint.read([(*field, origin, size, begin, flat.data_ptr(), flat.nbytes)])
        yield begin, flat


def read_boxes(checkpoint: _native.Checkpoint, wanted: list[Wanted]) -> None:
    """The values are cast to each tensor's dtype."""
    direct = []
    with _filling([box.tensor for _, _, box, _ in wanted]):
        for storage, kind, (origin, tensor), dtype in wanted:
            size, remote = tuple(tensor.shape), is_on_device(tensor)
            if _in_place(tensor, dtype):
                direct.append((storage, kind, origin, size, 0, tensor.data_ptr(), tensor.nbytes))
                continue
            with _on_side_stream(tensor.device) if remote else contextlib.nullcontext():
                for begin, flat in stretches(checkpoint, (storage, kind), origin, size, dtype, pinned=remote):
                    for view, part in _pairs(tensor, begin, flat):
                        view.copy_(part, non_blocking=remote)
        checkpoint.read(list(dict.fromkeys(direct)))
