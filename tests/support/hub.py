"""Real models from the Hugging Face hub, downloaded once."""

import functools
from pathlib import Path

import pytest
from support.cli import need, need_module

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def download(name):
    """The folder, or else why there is none."""
    hub = need_module("huggingface_hub")
    wanted = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": ["*/*"]}
    try:
        folder = Path(hub.snapshot_download(name, **wanted))
    except OSError as error:
        return error
    # Offline, the hub's client gives whatever part of the folder it has.
    return folder if (folder / "model.safetensors").exists() else "its weights are not in the cache"


def hub_model(name):
    """The model's folder, which is not to be changed. Skips if it cannot be had, but in CI GPT-2 must be there."""
    folder = download(name)
    if name != GPT2 and not isinstance(folder, Path):
        pytest.skip(f"{name} cannot be downloaded: {folder}")
    need(isinstance(folder, Path), f"{name} cannot be downloaded: {folder}")
    return folder
