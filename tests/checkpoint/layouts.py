"""One small tied-weight model, trained on each parallel layout to the same numbers.

Every rank sees the same batch, so a single process is the control for them all. Values are gathered by torch alone.
"""

import dataclasses
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

WORLD_SIZES = {"one": 0, "ddp": 2, "zero": 3, "fsdp": 3, "hsdp": 4, "tp": 2, "fsdp_tp": 4, "pipeline": 2, "experts": 2}
VOCABULARY, WIDTH, HIDDEN = 11, 5, 14
BATCH = (3, 4)


def indexed(*shape, dtype=torch.float32):
    """A tensor in which every element says where it belongs."""
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)


def full(tensor):
    if isinstance(tensor, DTensor) and hasattr(tensor.placements[0], "split_factor"):
        # FSDP2 over TP, whose uneven shards `full_tensor` of torch 2.9 joins wrongly. The last cut is undone first.
        whole, mesh = tensor.to_local().detach(), tensor.device_mesh
        for axis, placement in enumerate(tensor.placements):
            dist.all_gather_object(parts := [None] * mesh.size(axis), whole.clone(), mesh.get_group(axis))
            whole = torch.cat(parts, placement.dim)
        return whole
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH, bias=False)
        self.gain = nn.Parameter(torch.rand(1))  # leaves most ranks an empty shard
        self.register_buffer("shift", torch.rand(WIDTH))

    def forward(self, x):
        return x + self.gain * self.down(self.up(x + self.shift).tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({"0": Block(), "1": Block()})
        self.experts = nn.ModuleDict({key: nn.Linear(WIDTH, WIDTH, bias=False) for key in "01"})
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.experts_are_apart = False

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.blocks.values():
            x = block(x)
        if not self.head:
            return x
        if self.experts_are_apart:
            (expert,) = self.experts.values()
            return self.head(_AllReduce.apply(expert(_AllReduce.apply(x, False)), True))
        return self.head(sum(expert(x) for expert in self.experts.values()))


class _AllReduce(torch.autograd.Function):
    """Sums over the ranks either the value or its gradient."""

    @staticmethod
    def forward(ctx, x, of_value):
        ctx.of_value = of_value
        return _summed(x) if of_value else x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient if ctx.of_value else _summed(gradient), None


def _summed(tensor):
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(tensor)
    return tensor


def _loss(logits, tokens):
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1).flatten())


def _backward(model, tokens):
    _loss(model(tokens), tokens).backward()


def _backward_through_stages(stage, tokens):
    passed = torch.empty(*BATCH, WIDTH, dtype=torch.float64)
    if stage.embed:
        hidden = stage(tokens)
        dist.send(hidden.detach(), 1)
        dist.recv(passed, 1)
        hidden.backward(passed)
    else:
        dist.recv(passed, 0)
        _loss(stage(passed.requires_grad_()), tokens).backward()
        dist.send(passed.grad, 0)
    dist.all_reduce((stage.embed or stage.head).weight.grad)


@dataclasses.dataclass
class Trainer:
    bare: nn.Module
    model: nn.Module
    optimizer: torch.optim.Optimizer
    backward: Callable

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def train(self, *steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.backward(self.model, torch.randint(VOCABULARY, BATCH, generator=torch.Generator().manual_seed(step)))
            self.optimizer.step()
            for group in self.optimizer.param_groups:
                group["lr"] *= 0.9

    def gather(self, slots=True):
        """The whole of every tensor that this rank has a part of, and each parameter's learning rate."""
        found = {name: full(tensor) for name, tensor in self.bare.state_dict().items()}
        state = getattr(self.optimizer, "optim", self.optimizer).state if slots else {}
        rates = {id(tensor): group["lr"] for group in self.optimizer.param_groups for tensor in group["params"]}
        for name, parameter in self.bare.named_parameters(remove_duplicate=False):
            found[f"{name}/lr"] = torch.tensor(rates[id(parameter)], dtype=torch.float64)
            found |= {f"{name}/{key}": full(slot) for key, slot in state.get(parameter, {}).items()}
        return found


_meshes = {}


def mesh_of(**sizes):
    key = tuple(sizes.items())
    if key not in _meshes:
        _meshes[key] = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return _meshes[key]


def build(layout, seed, algorithm=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = bare = Model().double()
    size = dist.get_world_size() if dist.is_initialized() else 1
    if layout in ("tp", "fsdp_tp"):
        mesh = mesh_of(dp=size // 2, tp=2)
        for block in bare.blocks.values():
            parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if layout in ("fsdp", "hsdp", "fsdp_tp"):
        if layout == "fsdp_tp":
            mesh = mesh["dp"]
        else:
            mesh = mesh_of(dp=size) if layout == "fsdp" else mesh_of(replicate=2, shard=size // 2)
        for module in (*bare.blocks.values(), bare):
            fully_shard(module, mesh=mesh)
    elif layout in ("ddp", "zero"):
        model = DistributedDataParallel(bare)
    elif layout == "experts":
        del bare.experts[str(1 - dist.get_rank())]
        bare.experts_are_apart = True
    elif layout == "pipeline" and dist.get_rank() == 0:
        del bare.blocks["1"]
        bare.experts = bare.head = None
    elif layout == "pipeline":
        del bare.blocks["0"]
        bare.embed = None
    groups = [
        {"params": [parameter for parameter in bare.parameters() if parameter.ndim > 1], "lr": 0.02},
        {"params": [parameter for parameter in bare.parameters() if parameter.ndim == 1], "lr": 0.05},
    ]
    optimizer = ZeroRedundancyOptimizer(groups, algorithm) if layout == "zero" else algorithm(groups)
    return Trainer(bare, model, optimizer, _backward_through_stages if layout == "pipeline" else _backward)


def joined(ranks):
    """What several ranks gathered, as one dict. They must agree wherever they overlap."""
    everything = {}
    for gathered in ranks:
        for name, tensor in gathered.items():
            assert torch.equal(everything.setdefault(name, tensor), tensor), name
    return everything


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
