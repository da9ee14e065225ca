"""Saves GPT-2 124M with its moments to a bucket and loads it, once, with one library. Prints the figures as JSON."""

import argparse
import json
import os
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import boto3  # type: ignore[import-untyped]
import safetensors.torch
import torch
from resident import with_rise_mb
from torch import nn
from torch_io import flat_tensors, trained_gpt2
from torch_side import seconds_of

KEY = "state"


def measure(name: str, job: Callable[[], object]) -> dict[str, float]:
    os.sync()
    seconds, mb = with_rise_mb(lambda: seconds_of(job))
    return {f"{name}_s": seconds, f"{name}_mb": mb}


def with_ckpt(bucket: str, model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, float]:
    import ckpt  # only this side needs the package

    url = f"s3://{bucket}/{KEY}"
    figures = measure("save", lambda: ckpt.save(url, model, optimizer))
    ckpt.validate(url)  # warms the server's page cache
    figures |= measure("load", lambda: ckpt.load(url, model, optimizer, one_pass=True))
    return figures | measure("two_pass_load", lambda: ckpt.load(url, model, optimizer))


def with_safetensors(client: Any, bucket: str, tensors: dict[str, torch.Tensor], file: str) -> dict[str, float]:
    """Through a local file that is never synced, with boto3's usual settings."""

    def save() -> None:
        safetensors.torch.save_file(tensors, file)
        client.upload_file(file, bucket, KEY)
        os.remove(file)

    def load() -> None:
        client.download_file(bucket, KEY, file)
        for name, stored in safetensors.torch.load_file(file).items():
            tensors[name].copy_(stored)
        os.remove(file)

    figures = measure("save", save)
    load()
    return figures | measure("load", load)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["ckpt", "safetensors"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    model, optimizer = trained_gpt2()
    client, bucket = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"]), f"bench-{uuid.uuid4().hex}"
    client.create_bucket(Bucket=bucket)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        if args.library == "ckpt":
            figures = with_ckpt(bucket, model, optimizer)
        else:
            figures = with_safetensors(client, bucket, flat_tensors(model, optimizer), os.path.join(folder, KEY))
    client.delete_object(Bucket=bucket, Key=KEY)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
