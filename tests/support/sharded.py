"""One small model under each way of sharding it, and its whole state as PyTorch itself gathers it."""

import functools
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

TOKENS = 45_001  # the table has two pieces, and no number of ranks divides it
TOPOLOGIES = {
    2: ["fsdp", "tp", "zero", "pipeline", "strided"],
    3: ["fsdp", "tp", "zero", "pipeline", "strided"],
    4: ["fsdp", "tp", "zero", "pipeline", "strided", "hsdp", "fsdp_tp", "pipeline_fsdp"],
}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(7, 13), nn.Linear(13, 7)
        self.scale = nn.Parameter(torch.rand(1, 7))  # some ranks have none of it
        self.register_buffer("shift", torch.rand(7))

    def forward(self, x):
        return self.narrow(self.wide(x).relu()) * self.scale + self.shift


def whole_model(tied=True, seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = OrderedDict(table=nn.Embedding(TOKENS, 7), a=Layer(), b=Layer(), out=nn.Linear(7, TOKENS, bias=False))
    if tied:
        layers["out"].weight = layers["table"].weight
    return nn.Sequential(layers).to(dtype)


@functools.cache
def mesh_of(*shape):
    return dist.init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


def with_fsdp(model, mesh=None):
    mesh = mesh or mesh_of(dist.get_world_size())
    for module in [*(one for one in model.modules() if isinstance(one, Layer)), model]:
        fully_shard(module, mesh=mesh)
    return model


def with_tp(model, mesh):
    for layer in (model.a, model.b):
        parallelize_module(layer, mesh, {"wide": ColwiseParallel(use_local_output=False), "narrow": RowwiseParallel()})
    return model


def with_strides(model, mesh):
    """Each rank has several boxes of the rows or of the columns."""
    made = {}
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        placement = _StridedShard(weight.dim() - 1 if "a." in name else 0, split_factor=3)
        placement = Replicate() if "scale" in name else Shard(1) if name == "b.wide.weight" else placement
        if id(weight) not in made:
            made[id(weight)] = nn.Parameter(distribute_tensor(weight.detach(), mesh, [placement], src_data_rank=None))
        path, _, last = name.rpartition(".")
        setattr(model.get_submodule(path), last, made[id(weight)])
    return model


def stage_of(model, stage, stages):
    layers = list(model.named_children())
    return nn.Sequential(OrderedDict(layers[len(layers) * stage // stages : len(layers) * (stage + 1) // stages]))


def shard(model, topology):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return {
        "whole": lambda: model,
        "fsdp": lambda: with_fsdp(model),
        "hsdp": lambda: with_fsdp(model, mesh_of(2, 2)),
        "tp": lambda: with_tp(model, mesh_of(size)),
        "fsdp_tp": lambda: with_fsdp(with_tp(model, mesh_of(2, 2)["inner"]), mesh_of(2, 2)["outer"]),
        "strided": lambda: with_strides(model, mesh_of(size)),
        "zero": lambda: nn.parallel.DistributedDataParallel(model),
        "ddp": lambda: nn.parallel.DistributedDataParallel(model),
        "pipeline": lambda: stage_of(model, rank, size),
        "pipeline_fsdp": lambda: with_fsdp(stage_of(model, rank // 2, 2), mesh_of(2, 2)["inner"]),
    }[topology]()


def optimizer_of(model, topology, kind=torch.optim.AdamW, **options):
    matrices, vectors = ([one for one in model.parameters() if (one.dim() == 2) == flag] for flag in (True, False))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    options = {"weight_decay": 0.1, "lr": 0.01} | options
    return ZeroRedundancyOptimizer(groups, kind, **options) if topology == "zero" else kind(groups, **options)


def build(topology, tied=True, seed=0, dtype=torch.float32, kind=torch.optim.AdamW, **options):
    model = shard(whole_model(tied, seed, dtype), topology)
    return model, optimizer_of(model, topology, kind, **options)


def like(whole, tensor):
    """This rank's shard. FSDP over tensor parallelism cuts the rows that the latter has left."""
    if not isinstance(tensor, DTensor):
        return whole
    mesh, placements = tensor.device_mesh, tensor.placements
    if mesh.ndim == 1 or not isinstance(placements[0], _StridedShard):
        return distribute_tensor(whole, mesh, placements, src_data_rank=None)
    outer, inner = mesh.get_coordinate()
    local = whole.chunk(2)[inner].chunk(2)[outer]
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def update(model, optimizer, step):
    """With gradients that depend on the step and the name alone, so that every topology comes to the same bits."""
    for name, weight in model.named_parameters():
        generator = torch.Generator().manual_seed(step * 1000 + sum(name.removeprefix("module.").encode()))
        weight.grad = like(torch.randn(weight.shape, generator=generator).to(weight.dtype), weight)
    optimizer.step()
    optimizer.zero_grad()


def trained(topology, **options):
    model, optimizer = build(topology, **options)
    for step in range(2):
        update(model, optimizer, step)
    return model, optimizer


def gathered(model, optimizer=None):
    """Every weight, buffer and optimizer state by name, whole and on every rank."""
    states = getattr(optimizer, "optim", optimizer).state if optimizer else {}
    mine = {name.removeprefix("module."): one for name, one in model.state_dict().items()}
    for name, weight in model.named_parameters():
        mine |= {f"{name.removeprefix('module.')}/{key}": one for key, one in states.get(weight, {}).items()}
    mine = {name: (one.full_tensor() if isinstance(one, DTensor) else one).clone() for name, one in mine.items()}
    if not dist.is_initialized():
        return mine
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)
    return {name: one for part in everyones for name, one in part.items()}


def differences(ours, theirs):
    same = lambda a, b: a.dtype == b.dtype and torch.equal(a, b)  # noqa: E731
    return sorted(
        name for name in ours | theirs if name not in ours or name not in theirs or not same(ours[name], theirs[name])
    )


def set_whole(model, optimizer, state):
    """Gives an unsharded model and its optimizer what gathered() has returned."""
    model.load_state_dict({name: one for name, one in state.items() if "/" not in name})
    names = {weight: name for name, weight in model.named_parameters()}
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        name = names[weight]
        optimizer.state[weight] = {
            key.partition("/")[2]: one for key, one in state.items() if key.startswith(f"{name}/")
        }


def flip_a_bit(tensor):
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    local.detach().view(-1)[-1:].view(torch.uint8)[0] ^= 1
