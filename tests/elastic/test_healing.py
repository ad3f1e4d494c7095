"""Healing between real ranks, with no controller: shards, any sources, a heal that is cut short, and memory."""

import gc
import os
import resource
import signal
import weakref
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.elastic.training import wait_until
from tests.ranks import run_ranks
from waypost.checkpoint.state.start import start_of
from waypost.elastic.data_parallel import state_transfer
from waypost.elastic.data_parallel.healing import heal, keep, refill
from waypost.elastic.data_parallel.reserve import MemoryReserve, missing_slots
from waypost.elastic.worker.controller_client import Abort
from waypost.elastic.worker.group import AbortableGroup
from waypost.errors import MismatchError


class Group:
    """What `heal` uses of an `AbortableGroup`, over an ordinary gloo group."""

    def __init__(self, backend):
        self._backend, self.rank, self.size = backend, backend.rank(), backend.size()

    def send(self, tensor, peer, tag):
        return self._backend.send([tensor], peer, tag)

    def receive(self, tensor, peer, tag):
        return self._backend.recv([tensor], peer, tag)

    def finish(self, calls):
        for call in calls:
            call.wait()

    def barrier(self):
        self._backend.allreduce([torch.zeros(1)]).wait()


def no_checkpoints(start=None):
    return SimpleNamespace(start=start, fence=lambda: None)


def build(seed, fsdp=None, tp=None):
    """Its shards are uneven, and some of the last layer's are empty."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 70), nn.Tanh(), nn.Linear(70, 37), nn.Dropout(0), nn.Linear(37, 1))
    if tp is not None:
        parallelize_module(model, tp, {"2": ColwiseParallel(use_local_output=False), "4": RowwiseParallel()})
    if fsdp is not None:
        fully_shard(model, mesh=fsdp)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    return {"model": model, "optimizer": optimizer, "seen": [seed], "turned": torch.randn(40, 50).t()}


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def update(state):
    for parameter in state["model"].parameters():
        parameter.grad = parameter.detach().sin() if parameter.requires_grad else None
    state["optimizer"].step()


def trained(state):
    update(state)
    state["model"][0].bias.requires_grad_(False)
    state["model"][3].eval()
    state["optimizer"].param_groups[0]["lr"] = 0.25
    return state


def contents(state):
    parameters, slots = list(state["model"].parameters()), state["optimizer"].state
    tensors = [*parameters, *(slots[p][key] for p in parameters for key in sorted(slots[p])), state["turned"]]
    flags = [p.requires_grad for p in parameters] + [module.training for module in state["model"].modules()]
    return [(str(getattr(it, "placements", "")), local(it).tolist()) for it in tensors], flags, state["seen"]


def heal_and_refill_shards(rank):
    replica, shard = divmod(rank, 4)
    flat = dist.init_device_mesh("cpu", (2, 4), mesh_dim_names=("replica", "shard"))
    grid = dist.init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("replica", "fsdp", "tp"))
    group, found = Group(flat.get_group("replica")), []
    for meshes in ({"fsdp": flat["shard"]}, {"tp": flat["shard"]}, {"fsdp": grid["fsdp"], "tp": grid["tp"]}):
        expected, state = trained(build(1, **meshes)), trained(build(1, **meshes))
        fresh, rebuilt = build(2, **meshes), build(3, **meshes)
        state, start = state if replica else fresh, start_of(expected)
        checkpoints, later = no_checkpoints(start if replica else None), no_checkpoints()
        # One shard at a time, so a collective on a mesh or on the default group would meet the others' barrier.
        for turn in range(4):
            if turn == shard:
                nbytes = heal(state, group, [1], checkpoints)
                refill(rebuilt, keep(state, checkpoints), later)
            dist.barrier()
        for one in (expected, state, rebuilt):
            update(one)
        held = sum(local(p).nbytes for p in state["model"].parameters())
        assert nbytes == (0 if replica else 3 * held + 6 * 4 + state["turned"].nbytes)
        assert contents(state) == contents(expected) == contents(rebuilt) and later.start == start
        found.append(min(local(p).numel() for p in state["model"].parameters()))
    return found


def test_shards_are_healed_kept_and_refilled_without_the_rest_of_their_replica():
    fsdp, _, both = zip(*run_ranks(8, heal_and_refill_shards), strict=True)
    assert 0 in fsdp and 0 in both


def keep_and_let_go(rank):
    mesh = dist.init_device_mesh("cpu", (2,))
    state = trained(build(1, fsdp=mesh))
    kept, weight = keep(state, no_checkpoints()), local(state["model"][0].weight)
    assert kept.shards["model/0.weight"].local.data_ptr() == weight.data_ptr()
    references = [weakref.ref(it) for it in (state["model"], state["optimizer"], state["model"][0].weight)]
    del state, weight
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert {type(shard.local) for shard in kept.shards.values()} == {torch.Tensor}
    with pytest.raises(MismatchError, match=r"model/0.weight, and they hold .* shard every replica alike"):
        refill(build(1), kept, no_checkpoints())


def test_what_is_kept_is_no_copy_holds_no_module_and_fits_only_the_same_boxes():
    run_ranks(2, keep_and_let_go)


def heal_from_some(rank):
    state_transfer.CHUNK_BYTES, state_transfer._SHARED_CHUNK_BYTES, state_transfer._MAX_CALLS = 512, 1024, 6
    state = trained(build(1)) if rank in (1, 3) else build(2)
    heal(state, Group(dist.group.WORLD), {3, 1}, no_checkpoints())
    return contents(state)


def test_any_ranks_can_be_the_sources():
    assert run_ranks(5, heal_from_some) == [contents(trained(build(1)))] * 5


class Interrupted(Group):
    """Gives up once its source has frozen, and leaves its receives open, as an abandoned group does."""

    disconnect = AbortableGroup.disconnect

    def __init__(self, backend, source):
        super().__init__(backend)
        self._gloo, self._source, self._abandoned = backend, source, []

    def receive(self, tensor, peer, tag):
        call = super().receive(tensor, peer, tag)
        self._abandoned += [call] * (tag >= state_transfer._FIRST_CHUNK_TAG)
        return call

    def finish(self, calls):
        if self._abandoned:
            wait_until(lambda: self._source.status() == psutil.STATUS_STOPPED)
            raise Abort
        super().finish(calls)


class Freezing(Group):
    """Freezes in the middle of its first chunk. Once it is woken, it sends all that it still can."""

    has_frozen = False

    def send(self, tensor, peer, tag):
        call = super().send(tensor, peer, tag)
        if tag == state_transfer._FIRST_CHUNK_TAG:
            self.has_frozen = True
            os.kill(os.getpid(), signal.SIGSTOP)
        return call

    def finish(self, calls):
        super().finish(calls)
        if self.has_frozen:
            raise Abort


def heal_twice(rank):
    first, second, pids = dist.new_group([0, 1]), dist.new_group([0, 2]), [None] * 3
    dist.all_gather_object(pids, os.getpid())
    state, frozen = {"table": torch.full((10_000_000,), rank, dtype=torch.int32)}, psutil.Process(pids[1])
    if rank < 2:
        group = Freezing(first) if rank else Interrupted(first, frozen)
        with pytest.raises((Abort, RuntimeError)):
            heal(state, group, [1], no_checkpoints())
    if rank != 1:
        heal(state, Group(second), [1], no_checkpoints())
    if rank == 0:
        frozen.resume()
    dist.barrier()
    return state["table"].min().item(), state["table"].max().item()


def test_a_source_that_wakes_after_its_heal_was_given_up_changes_nothing():
    assert run_ranks(3, heal_twice) == [(2, 2), (1, 1), (2, 2)]


def peak_growth(rank):
    """How much the peak of resident memory exceeds what the whole state needs, as a part of the state's size."""
    model = nn.Sequential(nn.Linear(4096, 2048), *(nn.Linear(256, 256) for _ in range(20)))
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    weights = sum(parameter.nbytes for parameter in model.parameters())
    if rank == 0:
        update(state)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    needed = psutil.Process().memory_info().rss + 2 * weights * rank
    heal(state, Group(dist.group.WORLD), [0], no_checkpoints())
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    return (peak - needed) / (3 * weights), state["optimizer"].state[model[0].weight]["exp_avg"].sum().item()


def test_neither_side_holds_a_second_copy_of_the_state():
    (on_source, sent), (on_newcomer, received) = run_ranks(2, peak_growth)
    assert on_source < 0.25 and on_newcomer < 0.25 and sent == received != 0


def heal_into_a_reserve(rank):
    mesh, states = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replica", "shard"))["shard"], []
    for seed in (0, rank):
        torch.manual_seed(seed)
        model = fully_shard(nn.Linear(3072, 3072), mesh=mesh)
        states.append({"model": model, "optimizer": torch.optim.Adam(model.parameters())})
    expected, state = states
    update(expected)
    reserve = MemoryReserve()
    reserve.touch(missing_slots([state["optimizer"]]))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    heal(state if rank else expected, Group(dist.group.WORLD), [0], no_checkpoints(), reserve)
    if rank:
        touched = (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) * resource.getpagesize()
        assert touched < local(model.weight).nbytes
        update(expected), update(state)
        assert torch.equal(local(model.weight), local(expected["model"].weight))


def test_a_newcomer_receives_its_optimizers_state_into_memory_that_it_has_touched():
    run_ranks(2, heal_into_a_reserve)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "Rprop", "ASGD", "Adagrad", "SGD")),
        ("Adam", {"amsgrad": True}),
        ("SGD", {"momentum": 0.9}),
        ("RMSprop", {"momentum": 0.9, "centered": True}),
        ("Adafactor", {}),
    ],
)
def test_the_reserve_is_what_the_optimizer_will_make(kind, options):
    model = nn.Linear(7, 5, bias=False)
    optimizer = getattr(torch.optim, kind)(model.parameters(), **options)
    had, forecast = {*optimizer.state.get(model.weight, ())}, list(missing_slots([optimizer]))
    update({"model": model, "optimizer": optimizer})
    made = [slot for key, slot in optimizer.state[model.weight].items() if key not in had]
    assert forecast == [slot.nbytes for slot in made if slot.shape == model.weight.shape]
