"""Tensors on a device go through pinned buffers in large copies. Without a GPU, the CPU stands in for the device."""

import contextlib
import importlib

import pytest
from support.cli import need_module
from support.package import ckpt

torch = need_module("torch")
pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_device_is_copied_from_and_to_in_large_stages(tmp_path, monkeypatch, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    torch.manual_seed(0)
    state = {"large": torch.rand(2500, 4001), "turned": torch.rand(3000, 1500).T, "small": torch.rand(3).bfloat16()}
    ckpt.save(tmp_path / "host.ckpt", state)

    copying, stages = importlib.import_module("ckpt._copying"), []
    pinned = copying._pinned if device == "cuda" else lambda count, dtype: torch.empty(count, dtype=dtype)
    monkeypatch.setattr(copying, "_pinned", lambda count, dtype: stages.append(count) or pinned(count, dtype))
    if device == "cpu":
        monkeypatch.setattr(copying, "is_on_device", lambda tensor: True)
        monkeypatch.setattr(copying, "_side_stream", lambda device: torch.cpu)
        monkeypatch.setattr(copying, "_on_side_stream", lambda device: contextlib.nullcontext())
    live = {name: one.to(device, copy=True) for name, one in state.items()}
    ckpt.save(tmp_path / "device.ckpt", live)
    assert (tmp_path / "device.ckpt").read_bytes() == (tmp_path / "host.ckpt").read_bytes()
    assert len(stages) == 6 and sum(stages) == sum(one.numel() for one in state.values())  # for 58 pieces

    for one in live.values():
        one.zero_()
    ckpt.load(tmp_path / "device.ckpt", live)
    assert len(stages) == 12 and all(torch.equal(live[name].cpu(), state[name]) for name in state)


def test_a_device_without_streams_needs_none(tmp_path):
    ckpt.save(tmp_path / "a.ckpt", {"w": torch.ones(3)})
    assert ckpt.load(tmp_path / "a.ckpt", device="meta")["w"].is_meta
