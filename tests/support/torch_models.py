"""Small models, and comparing what PyTorch holds bit by bit."""

import copy

import numpy as np
import torch
from torch import nn


class Net(nn.Module):
    """Two layers of one shape, which only their names tell apart; a tie; a buffer; a weight without a gradient."""

    def __init__(self, seed=0, order=("a", "b"), width=6):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(9, width)
        for name in order:
            self.add_module(name, nn.Linear(width, width))
        self.norm = nn.BatchNorm1d(width)
        self.unused = nn.Parameter(torch.randn(2))
        self.head = nn.Linear(width, 9, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.b(self.a(self.embed(tokens)).relu())))


def update(model, *optimizers, times=2):
    tokens = torch.arange(8, device=next(model.parameters()).device)

    def closure():
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens), tokens + 1)
        loss.backward()
        return loss

    for _ in range(times):
        for optimizer in optimizers:
            optimizer.step(closure)


def state_of(model, *optimizers):
    """A copy of everything, by name."""
    state = {"model": dict(model.state_dict())}
    for number, optimizer in enumerate(optimizers):
        options = {
            id(p): {k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups for p in g["params"]
        }
        state[number] = {
            name: (options.get(id(weight)), dict(optimizer.state.get(weight, {})))
            for name, weight in model.named_parameters()
        }
    return copy.deepcopy(state)


def assert_same(got, expected, key=""):
    assert type(got) is type(expected), key
    if isinstance(got, torch.Tensor):
        assert (got.dtype, got.shape, got.device) == (expected.dtype, expected.shape, expected.device), key
        bits = [
            t.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format) for t in (got, expected)
        ]
        assert got.numel() == 0 or torch.equal(*(t.view(torch.uint8) for t in bits)), key
    elif isinstance(got, dict):
        assert got.keys() == expected.keys(), key
        for name in got:
            assert_same(got[name], expected[name], f"{key}/{name}")
    elif isinstance(got, list | tuple):
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{key}/{index}")
    elif isinstance(got, np.ndarray):
        assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes()), key
    else:
        assert got == expected or repr(got) == repr(expected), key
