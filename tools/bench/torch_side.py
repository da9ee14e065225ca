"""PyTorch's side of the comparison. Each command prints JSON: the milliseconds of each step, or GFLOP/s by product."""

import argparse
import ctypes
import ctypes.util
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Products = dict[str, Callable[[], object]]


class Block(nn.Module):
    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 3 * channels))
        self.from_heads = nn.Linear(channels, channels)
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, 4 * channels),
            nn.GELU(approximate="tanh"),
            nn.Linear(4 * channels, channels),
        )

    def forward(self, stream: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.to_qkv(stream).chunk(3, dim=2))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        stream = stream + self.from_heads(attended.transpose(1, 2).reshape(stream.shape))
        return torch.add(stream, self.mlp(stream))


class Gpt2(nn.Module):
    def __init__(self, sizes: argparse.Namespace) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.vocab, sizes.channels)
        self.positions = nn.Embedding(sizes.context, sizes.channels)
        blocks = (Block(sizes.channels, sizes.heads) for _ in range(sizes.layers))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(sizes.channels))
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        stream = self.body(self.tokens(inputs) + self.positions(torch.arange(inputs.size(1))))
        return functional.cross_entropy(stream.flatten(end_dim=1) @ self.tokens.weight.T, targets.flatten())


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def train(sizes: argparse.Namespace) -> list[float]:
    model = Gpt2(sizes)
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.0, fused=True)
    loss_of: Callable[..., Any] = torch.compile(model) if sizes.compile else model

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=sizes.precision == "bf16"):
            loss = loss_of(*torch.randint(sizes.vocab, (2, sizes.batch, sizes.seq)))
        loss.backward()
        adamw.step()
        adamw.zero_grad()

    return [1000 * seconds_of(step) for _ in range(sizes.steps)]


def plain_products(x: Tensor, weight: Tensor, bias: Tensor, d_out: Tensor) -> Products:
    """Through PyTorch's BLAS, or in bf16 its oneDNN, into existing memory as ours are."""
    out, d_x, d_weight = torch.empty_like(d_out), torch.empty_like(x), torch.empty_like(weight)
    return {
        "forward": lambda: torch.addmm(bias, x, weight.T, out=out),
        "backward_input": lambda: torch.mm(d_out, weight, out=d_x),
        "backward_weight": lambda: torch.mm(d_out.T, x, out=d_weight),
    }


def onednn_products(x: Tensor, weight: Tensor, bias: Tensor, d_out: Tensor) -> Products:
    """In f32 through the system's oneDNN, or none if it has none."""
    path = ctypes.util.find_library("dnnl")
    if path is None or x.dtype != torch.float32:
        return {}
    sgemm = ctypes.CDLL(path).dnnl_sgemm
    size = ctypes.c_int64
    matrix: list[Any] = [ctypes.c_void_p, size]
    sgemm.argtypes = [*[ctypes.c_char] * 2, *[size] * 3, ctypes.c_float, *matrix, *matrix, ctypes.c_float, *matrix]

    def product(a: Tensor, b: Tensor) -> Callable[[], None]:
        out = torch.empty(a.size(0), b.size(1))
        forms = [b"N" if factor.is_contiguous() else b"T" for factor in (a, b)]

        def multiply() -> None:
            factors = [word for factor in (a, b) for word in (factor.data_ptr(), max(factor.stride()))]
            if sgemm(*forms, *out.shape, a.size(1), 1, *factors, 0, out.data_ptr(), out.size(1)) != 0:
                raise RuntimeError("dnnl_sgemm failed")

        multiply()
        torch.testing.assert_close(out[-1], a[-1] @ b, rtol=1e-3, atol=1e-2)
        return multiply

    del bias  # its product takes none, which is to its advantage
    return {
        "forward": product(x, weight.T),
        "backward_input": product(d_out, weight),
        "backward_weight": product(d_out.T, x),
    }


def gflops(products: Products, sizes: argparse.Namespace) -> dict[str, float]:
    gflop = 2e-9 * sizes.rows * sizes.inputs * sizes.outputs
    repeats = 6 if gflop > 1 else 200
    times = {name: [seconds_of(product) for _ in range(repeats)] for name, product in products.items()}
    return {name: gflop / statistics.median(seconds[1:]) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    matrix_sizes = "rows inputs outputs"
    training_sizes = "layers heads channels context vocab batch seq steps"
    for name, flags in (("train", training_sizes), ("products", matrix_sizes), ("onednn-products", matrix_sizes)):
        command = commands.add_parser(name)
        command.add_argument("--precision", choices=["f32", "bf16"], default="f32")
        for flag in flags.split():
            command.add_argument(f"--{flag}", type=int, required=True)
    commands.choices["train"].add_argument("--compile", action="store_true")
    sizes = parser.parse_args()
    if sizes.command == "train":
        print(json.dumps(train(sizes)))
        return
    shapes = (sizes.rows, sizes.inputs), (sizes.outputs, sizes.inputs), (sizes.outputs,), (sizes.rows, sizes.outputs)
    make = plain_products if sizes.command == "products" else onednn_products
    dtype = torch.bfloat16 if sizes.precision == "bf16" else torch.float32
    print(json.dumps(gflops(make(*(torch.randn(shape, dtype=dtype) for shape in shapes)), sizes)))


if __name__ == "__main__":
    main()
