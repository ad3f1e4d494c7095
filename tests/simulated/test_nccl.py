"""The stand-in for NCCL has the manners that other tests count on, and the device layer copes with them."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.ranks import run_ranks
from tests.simulated import device
from tests.simulated import nccl as stand_in
from waypost.checkpoint.device import health, nccl


def on_gpu(index):
    stand_in.install(gpu := device.install(devices=2))
    torch.cuda.set_device(index)
    return gpu, torch.device("cuda", index)


def communicator(rank, where):
    return nccl.create(dist.PrefixStore("nccl", dist.distributed_c10d._get_default_store()), rank, 2, where)


def program(rank):
    gpu, where = on_gpu(rank)
    store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = DistributedDataParallel(nn.Linear(2, 1, device=where), device_ids=[rank])
    for _ in range(3):
        model.zero_grad()
        model(torch.full((1, 2), rank + 1.0, device=where)).sum().backward()
    ranks, total = [None, None], torch.ones(1, device=where)
    dist.all_gather_object(ranks, rank)
    dist.all_reduce(total, group=dist.new_group([0, 1]))
    dist.barrier()
    found = model.module.weight.grad.tolist(), ranks, total.item(), gpu.contexts
    dist.destroy_process_group()
    return found, model.module.weight.tolist(), [one.holds_memory for one in stand_in.communicators]


def test_it_serves_a_program_that_is_written_for_nccl():
    results = run_ranks(2, program)
    assert [found for found, *_ in results] == [([[1.5, 1.5]], [0, 1], 2, {rank}) for rank in range(2)]
    assert results[0][1:] == results[1][1:] and results[0][2] == [False, False]


def abort_alone(rank):
    _, where = on_gpu(rank)
    nccl.warm_up(made := communicator(rank, where), where, lambda work: work._event.synchronize(), all_to_all=True)
    dist.barrier()
    if rank == 0:
        work = made.allreduce([total := torch.ones(1, device=where)])
        work.wait()
        before = work.is_completed(), made.queued - made.completed
        nccl.abort([made], where)
        assert nccl.free_memory(60) and not made.holds_memory
        with pytest.raises(dist.DistBackendError, match="aborted"):
            made.allreduce([total])
    dist.barrier()
    if rank == 1:
        made.allreduce([total := torch.ones(1, device=where)]).wait()
        before = False, 1
    found = before, total.item()
    dist.barrier()
    return found


def test_an_abort_leaves_garbage_here_and_on_a_peer_that_has_not_aborted():
    assert run_ranks(2, abort_alone) == [((False, 1), 77)] * 2


def connect_as_in_torch_2_16(rank):
    gpu, where = on_gpu(1 - rank)
    dist.ProcessGroupNCCL = dist.ProcessGroupNCCL2
    nccl.warm_up(made := communicator(rank, where), where, lambda work: work._event.synchronize(), all_to_all=True)
    made.allreduce([total := torch.full((1,), rank + 1.0, device=where)]).wait()
    found = total.item(), gpu.contexts
    dist.barrier()
    return found


def test_a_backend_that_connects_when_it_is_made_does_so_on_the_workers_own_device():
    assert run_ranks(2, connect_as_in_torch_2_16) == [(3, {1}), (3, {0})]


class SlowToAbort:
    def __init__(self):
        self.calls = []

    def abort(self):
        self.calls.append("begin")
        time.sleep(0.2)
        self.calls.append("end")


def test_two_aborts_of_one_communicator_never_overlap():
    made = SlowToAbort()
    for _ in range(2):
        nccl.abort([made], torch.device("cpu"))
    assert nccl.free_memory(60) and made.calls == ["begin", "end"] * 2


def share_a_device(rank):
    _, where = on_gpu(0)
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        nccl.warm_up(communicator(rank, where), where, lambda work: work.wait(), all_to_all=False)
    dist.barrier()


def test_two_ranks_on_one_device_are_refused():
    run_ranks(2, share_a_device)


def connect_alone(rank, switch):
    os.environ[nccl.NONBLOCKING] = switch
    _, where = on_gpu(rank)
    nccl.set_environment(connect_seconds=1)
    made, errors = communicator(rank, where), []

    def connect():
        torch.cuda.set_device(where)
        try:
            nccl.warm_up(made, where, lambda work: work.wait(), all_to_all=False)
        except dist.DistBackendError as error:
            errors.append(error)

    (thread := threading.Thread(target=connect, daemon=True)).start()
    while not made.holds_memory or (switch == "1" and made._id is None):
        time.sleep(0.01)
    nccl.abort([made], where)
    nccl.free_memory(60)
    thread.join(60 if switch == "1" else 0.5)
    return len(errors), made.holds_memory


@pytest.mark.parametrize(("switch", "expected"), [("1", (1, False)), ("0", (0, True))])
def test_only_a_nonblocking_communicator_can_be_given_up_while_it_connects(switch, expected):
    assert run_ranks(1, connect_alone, switch) == [expected]


def environment(rank, version, given):
    _, where = on_gpu(0)
    stand_in.VERSION = version
    os.environ.update(given)
    nccl.set_environment()
    names = nccl.NONBLOCKING, "TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_NVLS_ENABLE"
    return [os.environ[name] for name in names], communicator(rank, where).options.config.blocking


@pytest.mark.parametrize(
    ("version", "given", "is_nonblocking"),
    [
        ((2, 28, 9), {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "NCCL_NVLS_ENABLE": "1"}, 1),
        ((2, 26, 2), {}, 0),
        ((2, 26, 2), {nccl.NONBLOCKING: "1"}, 1),
        ((2, 28, 9), {nccl.NONBLOCKING: "0"}, 0),
    ],
)
def test_the_environment_overrides_an_image_and_keeps_the_switch(version, given, is_nonblocking):
    assert run_ranks(1, environment, version, given) == [([str(is_nonblocking), "0", "0"], 1 - is_nonblocking)]


def dump_wait(rank):
    on_gpu(0)
    os.environ.update(TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="60000", TORCH_NCCL_DESYNC_DEBUG="1")
    nccl.set_environment()
    return 4 * int(os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"]), os.environ["TORCH_NCCL_DESYNC_DEBUG"]


def test_torchs_watchdog_neither_ends_a_survivor_nor_holds_it_for_more_than_a_second():
    """After a network error it sleeps for four times that wait, with the lock that every collective needs."""
    assert run_ranks(1, dump_wait) == [(1000, "0")]


def make_a_probe(rank):
    stand_in.install(device.install(devices=2))
    real, current = torch.cuda.stream, set()
    torch.cuda.stream = lambda stream: (current.add(torch.cuda.current_device()), real(stream))[1]
    health.Probe(torch.device("cuda", 1))
    return current


def test_a_probe_makes_no_context_on_another_workers_device():
    """On leaving a stream, torch sets the device that was current before, and CUDA then makes a context there."""
    assert run_ranks(1, make_a_probe) == [{1}]


def check_health(rank, hang):
    gpu, where = on_gpu(1)
    gpu.launch(threading.Event().wait, start=True)
    busy = health.fault_of(where, 60)
    gpu.die(hang=hang)
    return busy, health.fault_of(where, 0.2 if hang else 60), gpu.contexts


@pytest.mark.parametrize(("hang", "told"), [(False, "cuda:1 has failed: CUDA error"), (True, "cuda:1 has run no kern")])
def test_a_dead_device_is_told_from_one_with_a_blocked_stream(hang, told):
    ((busy, dead, contexts),) = run_ranks(1, check_health, hang)
    assert not busy and dead.startswith(told) and contexts == {1}
