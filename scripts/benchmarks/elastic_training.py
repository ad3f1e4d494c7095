"""The same training, written for each system. None of it ends by itself."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

import waypost
from scripts.benchmarks.elastic_trace import REPLICA_SIZE, SAVE_EVERY, Probe
from scripts.benchmarks.measure import timed
from waypost import elastic

SAMPLES, ENDLESS = 1200, 10**9
# The small model waits this long in each step, as for a device, so that workers which start have cores to do it on.
DEVICE_SECONDS = 0.01
MICROBATCH_SECONDS = 0.05


def _shard(model: nn.Module, blocks: Iterable[nn.Module], mesh: DeviceMesh | None) -> None:
    if mesh is not None:
        from torch.distributed.fsdp import fully_shard

        for module in [*blocks, model]:
            fully_shard(module, mesh=mesh)


class Small:
    """263,000 parameters, so that a recovery's time is the system's and not the model's."""

    global_batch, microbatch = 24, 8

    def __init__(self, mesh: DeviceMesh | None = None) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(4)))
        self.data = torch.randn(SAMPLES, 256)
        _shard(self.model, self.model, mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def prepare(self) -> None:
        time.sleep(DEVICE_SECONDS)
        self.optimizer.zero_grad()

    def loss(self, model: nn.Module, indices: list[int]) -> torch.Tensor:
        return (model(self.data[indices]) - self.data[indices].sin()).square().mean()


class Paced(Small):
    """Its device takes time for each sample, so that two workers get less done than three."""

    global_batch = 48

    def prepare(self) -> None:
        self.optimizer.zero_grad()

    def loss(self, model: nn.Module, indices: list[int]) -> torch.Tensor:
        time.sleep(MICROBATCH_SECONDS * len(indices) / self.microbatch)
        return super().loss(model, indices)


class Huge(Small):
    """92 million parameters, which with AdamW's moments are 1.1 GB. Its steps are as short as such a state allows."""

    global_batch, microbatch = 2, 1
    layers, width = 22, 2048
    nbytes = 3 * 4 * layers * width * (width + 1)

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(self.width, self.width) for _ in range(self.layers)))
        # At this scale no gradient vanishes into denormal numbers, which are slow.
        for layer in self.model:
            layer.weight.data.mul_(3**0.5)
        self.data = torch.randn(SAMPLES, self.width)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-6, fused=True)


class Large:
    """The demo's Llama at 3 million parameters, in two microbatches on each of two workers. It trains in rounds."""

    global_batch, microbatch = 16, 4

    def __init__(self, mesh: DeviceMesh | None = None) -> None:
        from waypost.demo.llama import Llama
        from waypost.demo.text import passages

        torch.manual_seed(0)
        self.model, self.data = Llama(width=256), passages(64)
        _shard(self.model, self.model.blocks, mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def prepare(self) -> None:
        self.optimizer.zero_grad()

    def loss(self, model: nn.Module, indices: list[int]) -> torch.Tensor:
        batch = self.data[indices]
        return nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def loop(folder: Path, kind: type[Small | Large], job: elastic.Job, *, sharded: bool = False) -> None:
    task, probe = kind(job.mesh) if sharded else kind(), Probe(folder)
    job.track(model=task.model, optimizer=task.optimizer)
    for step in job.steps(ENDLESS, samples=SAMPLES, global_batch=task.global_batch, microbatch=task.microbatch):
        probe.begin(step.number, job.rank, job.world_size)
        with step:
            task.prepare()
            for indices in step.microbatches():
                loss = task.loss(task.model, indices)
                probe.midway()
                loss.backward()
                step.record(loss=loss)
            step.commit()
            task.optimizer.step()
        if step.committed:
            probe.applied(step.number + 1, job.world_size)
            probe.between()
            if kind is Large:
                probe.await_turn()


def _share(task: Small | Large, done: int, rank: int, world_size: int) -> list[int]:
    start = done * task.global_batch % SAMPLES
    return list(range(start + rank, start + task.global_batch, world_size))


def _step(task: Small | Large, model: nn.Module, probe: Probe, done: int) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    probe.begin(done, rank, world_size)
    task.prepare()
    loss = task.loss(model, _share(task, done, rank, world_size))
    probe.midway()
    loss.backward()
    task.optimizer.step()
    probe.applied(done + 1, world_size)


def _state_of(task: Small, done: int) -> dict[str, object]:
    return {"model": task.model.state_dict(), "optimizer": task.optimizer.state_dict(), "done": done}


def _load(task: Small, state: dict) -> int:
    task.model.load_state_dict(state["model"])
    task.optimizer.load_state_dict(state["optimizer"])
    return state["done"]


def fsdp(folder: Path, job: elastic.Job | None = None) -> None:
    """Under torchrun and in restart mode alike."""
    task, probe = Small(dist.init_device_mesh("cpu", (dist.get_world_size(),))), Probe(folder)
    state = {"model": task.model, "optimizer": task.optimizer}
    with waypost.Checkpointer(folder / "run", state, staging_dir=os.environ["BENCHMARK_MEMORY"]) as checkpointer:
        for done in count(checkpointer.restore().step):
            _step(task, task.model, probe, done)
            checkpointer.snapshot(done + 1)
            probe.between()


def ddp_with_torch_save(folder: Path) -> None:
    task, probe, path = Small(), Probe(folder), folder / "state.pt"
    start = _load(task, torch.load(path)) if path.exists() else 0
    model = DistributedDataParallel(task.model)
    for done in count(start):
        _step(task, model, probe, done)
        if (done + 1) % SAVE_EVERY == 0 and dist.get_rank() == 0:
            torch.save(_state_of(task, done + 1), folder / "draft.pt")
            (folder / "draft.pt").replace(path)
        probe.between()


def ddp_with_dcp(folder: Path) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    task, probe, start = Paced(), Probe(folder), 0
    # The background save needs a group of its own, or its collectives would cross the trainer's.
    group, stager, saving = dist.new_group(), DefaultStager(StagingOptions(False, False, False, False)), None

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(task.model, task.optimizer), strict=True))

    if whole := [int(path.parent.name) for path in folder.glob("steps/*/.metadata")]:
        start, loaded = max(whole), state()
        dcp.load(loaded, checkpoint_id=folder / f"steps/{start}")
        set_state_dict(
            task.model, task.optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    model = DistributedDataParallel(task.model)
    for done in count(start):
        _step(task, model, probe, done)
        if (done + 1) % SAVE_EVERY == 0:
            if saving is not None:
                saving.result()
                if dist.get_rank() == 0:
                    shutil.rmtree(folder / f"steps/{done + 1 - 2 * SAVE_EVERY}", ignore_errors=True)
            path = folder / f"steps/{done + 1}"
            saving = dcp.async_save(state(), checkpoint_id=path, process_group=group, async_stager=stager)


def ddp_in_rounds(folder: Path) -> None:
    task, probe, rank, world_size = Large(), Probe(folder), dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(task.model, gradient_as_bucket_view=True)
    for done in count():
        probe.begin(done, rank, world_size)
        task.prepare()
        share = _share(task, done, rank, world_size)
        for start in range(0, len(share), task.microbatch):
            with model.no_sync() if start + task.microbatch < len(share) else nullcontext():
                (task.loss(model, share[start : start + task.microbatch]) * task.microbatch / len(share)).backward()
        task.optimizer.step()
        probe.applied(done + 1, world_size)
        probe.await_turn()


def hsdp_in_rounds(folder: Path) -> None:
    shape = dist.get_world_size() // REPLICA_SIZE, REPLICA_SIZE
    task, probe = Large(dist.init_device_mesh("cpu", shape, mesh_dim_names=("replica", "shard"))), Probe(folder)
    for done in count():
        _step(task, task.model, probe, done)
        probe.await_turn()


def ray_train_worker(folder: Path, kind: type[Small]) -> None:
    from ray import train

    task, probe, start = kind(), Probe(folder), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as saved:
            start = _load(task, torch.load(Path(saved, "state.pt")))
    model = DistributedDataParallel(task.model)
    for done in count(start):
        _step(task, model, probe, done)
        if (done + 1) % SAVE_EVERY == 0:
            with tempfile.TemporaryDirectory(dir=folder) as draft:
                if is_saver := dist.get_rank() == 0:
                    torch.save(_state_of(task, done + 1), Path(draft, "state.pt"))
                train.report({}, train.Checkpoint.from_directory(draft) if is_saver else None)
        probe.between()


class Seat(NamedTuple):
    """Where a process of torchft's belongs."""

    lighthouse: str
    replicas: int
    replica: int
    replica_size: int
    shard: int
    port: int  # of the replica's store

    @property
    def rank(self) -> int:
        return self.replica * self.replica_size + self.shard


def _manager(task: Small, seat: Seat) -> Any:
    from torchft import Manager, ProcessGroupGloo

    return Manager(
        # A source waits in its reduce for as long as a newcomer heals.
        pg=ProcessGroupGloo(timeout=timedelta(seconds=60 if isinstance(task, Huge) else 10)),
        load_state_dict=lambda state: _load(task, state),
        state_dict=lambda: _state_of(task, 0),
        min_replica_size=seat.replicas - 1,
        rank=seat.shard,
        world_size=seat.replica_size,
        store_addr="127.0.0.1",
        store_port=seat.port,
        lighthouse_addr=seat.lighthouse,
        replica_id=f"replica{seat.replica}",
    )


def torchft_replica(folder: Path, kind: type[Small], seat: Seat, is_spare: bool) -> None:
    """It reduces through the manager, because torchft's DDP wrapper does not survive a fault in mid-step."""
    task, probe, rank = kind(), Probe(folder), seat.rank
    if is_spare:
        probe.await_call()
    manager = _manager(task, seat)
    parameters = list(task.model.parameters())
    while True:
        probe.begin(manager.current_step(), rank, seat.replicas)
        manager.start_quorum()
        task.prepare()
        loss = task.loss(task.model, _share(task, manager.current_step(), rank, seat.replicas))
        probe.midway()
        loss.backward()
        flat = torch.cat([parameter.grad.flatten() for parameter in parameters])
        manager.allreduce(flat).wait()
        if manager.should_commit():
            for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
                parameter.grad = part.view_as(parameter)
            task.optimizer.step()
            probe.applied(manager.current_step(), manager.num_participants())
            probe.between()


def torchft_shard(folder: Path, kind: type[Small], seat: Seat, is_spare: bool) -> None:
    """HSDP as torchft has it: FSDP2 within the replica, with a hook that reduces each shard through the manager."""
    store, world_size = dist.TCPStore("127.0.0.1", seat.port), seat.replicas * seat.replica_size
    dist.init_process_group("gloo", store=store, rank=seat.shard, world_size=seat.replica_size)
    task, probe = kind(dist.init_device_mesh("cpu", (seat.replica_size,))), Probe(folder)
    manager = _manager(task, seat)
    for block in task.model:
        block.set_all_reduce_hook(lambda gradients: manager.allreduce(gradients).wait())
    while True:
        probe.begin(manager.current_step(), seat.rank, world_size)
        manager.start_quorum()
        task.prepare()
        loss = task.loss(task.model, _share(task, manager.current_step(), seat.rank, world_size))
        probe.midway()
        loss.backward()
        if manager.should_commit():
            task.optimizer.step()
            probe.applied(manager.current_step(), manager.num_participants() * seat.replica_size)
            probe.between()


def raw_transfers(nbytes: int, repeats: int) -> list[float]:
    """The seconds of one gloo send of that many bytes, from memory that is in use into memory that is in use."""
    store = dist.HashStore()

    def take_part(rank: int) -> list[float]:
        group, data = dist.ProcessGroupGloo(store, rank, 2), torch.ones(nbytes, dtype=torch.uint8)
        times = []
        for _ in range(repeats):
            group.barrier().wait()
            times.append(timed(lambda: (group.recv if rank else group.send)([data], 1 - rank, 0).wait()))
        group.barrier().wait()
        return times

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(take_part, range(2)))[1]
