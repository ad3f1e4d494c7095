"""Real FSDP ranks that save and load as verl's checkpoint manager does, with a model whose sizes divide unevenly."""

import json
import random
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

STEPS = 3


@dataclass(frozen=True)
class Setup:
    strategy: str = "fsdp2"
    fsdp_size: int = -1
    device_mesh: bool = True
    use_orig_params: bool = False
    tied: bool = True
    # What the names of the frozen parameters begin with.
    frozen: tuple = ()
    # What the names of the modules that FSDP1 wraps end with.
    wrap: tuple = ("layers.0", "layers.1")
    optimizer: object = partial(torch.optim.AdamW, foreach=False)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        # Two weights of one shape, which only their order tells apart, and a gate with fewer rows than there are ranks.
        self.up, self.down, self.gate = nn.Linear(7, 7), nn.Linear(7, 7, bias=False), nn.Linear(7, 1)
        self.register_buffer("scale", torch.rand(7))

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) * self.gate(x).sigmoid() * self.scale


class Model(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.embed, self.layers = nn.Embedding(13, 7), nn.ModuleList([Layer(), Layer()])
        self.norm, self.head = nn.LayerNorm(7), nn.Linear(7, 13, bias=False)
        if setup.tied:
            self.head.weight = self.embed.weight
        for name, parameter in self.named_parameters():
            parameter.requires_grad = not name.startswith(setup.frozen)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


class Job:
    def __init__(self, setup, seed):
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        self.setup, self.rank, self.size, model = setup, dist.get_rank(), dist.get_world_size(), Model(setup)
        is_hybrid = 0 < setup.fsdp_size < self.size
        shape = (self.size // setup.fsdp_size, setup.fsdp_size) if is_hybrid else (self.size,)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("ddp", "fsdp")[-len(shape) :])
        if setup.strategy == "fsdp2":
            for module in (*model.layers, model):
                fully_shard(module, mesh=mesh)
        else:
            wrapped = [module for name, module in model.named_modules() if name.endswith(setup.wrap)]
            sharding = torch.distributed.fsdp.ShardingStrategy["HYBRID_SHARD" if is_hybrid else "FULL_SHARD"]
            model = FSDP(
                model,
                auto_wrap_policy=partial(lambda_auto_wrap_policy, lambda_fn=wrapped.__contains__),
                device_id=torch.device("cpu"),
                device_mesh=mesh if setup.device_mesh else None,
                sharding_strategy=sharding,
                use_orig_params=setup.use_orig_params,
            )
        self.model, self.optimizer = model, setup.optimizer(model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (1 + step))
        torch.manual_seed(seed + 1 + self.rank)

    def step(self):
        """Every rank has the same batch, so the mean of the gradients does not depend on the world size."""
        tokens = torch.randint(13, (5, 6), generator=torch.Generator().manual_seed(self.scheduler.last_epoch))
        nn.functional.cross_entropy(self.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        with self._sharded():
            torch.save(self.model.state_dict(), self._file(folder, "model"))
        torch.save(self.optimizer.state_dict(), self._file(folder, "optim"))
        rng = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
        torch.save({"lr_scheduler": self.scheduler.state_dict(), "rng": rng}, self._file(folder, "extra_state"))
        if self.rank == 0:
            config = {"FSDP_version": 2 if self.setup.strategy == "fsdp2" else 1, "world_size": self.size}
            (folder / "fsdp_config.json").write_text(json.dumps(config))

    def load(self, folder):
        saved = {kind: torch.load(self._file(folder, kind), weights_only=False) for kind in ("model", "optim")}
        with self._sharded():
            self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optim"])
        extra = torch.load(self._file(folder, "extra_state"), weights_only=False)
        self.scheduler.load_state_dict(extra["lr_scheduler"])
        if "rng" in extra:
            torch.set_rng_state(extra["rng"]["cpu"])
            np.random.set_state(extra["rng"]["numpy"])
            random.setstate(extra["rng"]["random"])

    def go_on(self):
        """The state now, this rank's next random numbers, and the state after two more steps."""
        found = {"now": gathered(self.model, self.optimizer), "random": draws()}
        self.step()
        self.step()
        return found | {"later": gathered(self.model, self.optimizer), "rate": self.scheduler.get_last_lr()}

    def _file(self, folder, kind):
        return folder / f"{kind}_world_size_{self.size}_rank_{self.rank}.pt"

    def _sharded(self):
        is_first = isinstance(self.model, FSDP)
        return FSDP.state_dict_type(self.model, StateDictType.SHARDED_STATE_DICT) if is_first else nullcontext()


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


def gathered(model, optimizer):
    """The whole tensors as torch itself gathers and names them, under waypost's names."""
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    slots = {f"optimizer/{name}/{kind}": slot for name, held in state["state"].items() for kind, slot in held.items()}
    found = {f"model/{name}": weight for name, weight in weights.items()} | slots
    return {name: tensor.clone() for name, tensor in found.items()}


def train(_, setups):
    """For each run's root and setup: train, save, and go on as if nothing had happened."""
    found = {}
    for root, setup in setups.items():
        job = Job(setup, seed=0)
        for _ in range(STEPS):
            job.step()
        job.save(root / f"global_step_{STEPS}" / "actor")
        (root / "latest_checkpointed_iteration.txt").write_text(str(STEPS))
        found[root.name] = job.go_on()
    return found


def resume(_, setups):
    found = {}
    for root, setup in setups.items():
        job = Job(setup, seed=100)
        job.load(root / f"global_step_{(root / 'latest_checkpointed_iteration.txt').read_text()}" / "actor")
        found[root.name] = job.go_on()
    return found
