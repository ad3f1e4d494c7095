"""The simulated device's own manners, on which the other tests here rely."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from tests.ranks import run_ranks
from tests.simulated import device

FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


def with_a_device(rank, manner):
    manner(device.install(devices=2))


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(60)


def tensors_know_their_device(gpu):
    assert not torch.cuda.is_initialized()
    ones = torch.ones(4, device="cuda:1")
    with torch.device(SECOND):
        by_default = [torch.zeros(2), torch.tensor([1.0])]
    made = [ones + 1, ones[1:], ones.new_zeros(2), ones.half(), torch.rand_like(ones), copy.deepcopy(ones), *by_default]
    made += [
        torch.tensor([1], device=1),
        torch.ones(2).to(ones),
        torch.ones(2).cuda(1),
        in_a_thread(ones.cumsum(0).exp),
    ]
    with torch.inference_mode():
        made.append(ones.view(2, 2).t().reshape(4).to(torch.int8))
    assert [(type(one), one.device, one.is_cuda) for one in made] == [(torch.Tensor, SECOND, True)] * len(made)
    on_host = [ones.cpu(), torch.zeros_like(ones, device="cpu"), ones.new_ones(1, device="cpu"), gpu.on_host(ones)]
    assert all(one.is_cpu for one in on_host)
    assert "device='cuda:1'" in repr(ones)
    assert gpu.contexts == {1}
    with pytest.raises(TypeError, match="to numpy"):
        ones.numpy()
    for other in (torch.ones(4), torch.ones(4, device=FIRST)):
        with pytest.raises(RuntimeError, match="same device"):
            ones + other


def a_new_thread_starts_on_the_first_device(gpu):
    torch.cuda.set_device(1)
    assert torch.empty(1, device="cuda").device == SECOND
    assert in_a_thread(lambda: torch.empty(1, device="cuda").device) == FIRST


def trained(where, mesh=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 9)).to(where)
    if mesh:
        fully_shard(model[1], mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer, tokens = torch.optim.AdamW(model.parameters(), **options), torch.arange(8).to(where)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens)[:, :8], tokens).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    found = [one for weight in model.parameters() for one in (weight, weight.grad, optimizer.state[weight]["exp_avg"])]
    assert {one.device.type for one in found} == {where}
    return [(one.full_tensor() if mesh else one).tolist() for one in found]


def training_gives_what_it_does_on_the_cpu(gpu):
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        assert trained("cuda", **options) == trained("cpu", **options)
    leaf = torch.ones(2, requires_grad=True)
    leaf.cuda().square().sum().backward()
    assert (leaf.grad.is_cpu, leaf.grad.tolist()) == (True, [2, 2])


def a_fused_step_reads_its_scaler_on_the_device(gpu):
    weight, scaler = nn.Parameter(torch.ones(4, device="cuda")), torch.amp.GradScaler()
    optimizer = torch.optim.AdamW([weight], fused=True)
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    assert gpu.copies == []
    assert optimizer.state[weight]["step"].item() == 1


def a_device_has_its_own_generator(gpu):
    on_cpu, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    drawn = nn.functional.dropout(torch.randn(64, device="cuda")).tolist()
    assert torch.equal(on_cpu, torch.get_rng_state())
    torch.cuda.set_rng_state(on_device)
    assert nn.functional.dropout(torch.randn(64, device="cuda")).tolist() == drawn


def only_a_declared_dependency_runs_another_stream(gpu):
    value, side = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    value.add_(1)
    event = torch.cuda.current_stream().record_event()
    value.add_(1)
    with torch.cuda.stream(side):
        assert value.item() == 0
        side.wait_event(event)
        assert value.item() == 1
    assert (value.item(), value._version) == (2, 2)


def only_pinned_copies_are_late(gpu):
    value, pinned, pageable = torch.ones(4, device="cuda"), torch.zeros(4, pin_memory=True), torch.zeros(4)
    torch._foreach_copy_([pinned], [value], non_blocking=True)
    assert (pinned.sum(), gpu.synchronizations) == (0, 0)
    pageable.copy_(value, non_blocking=True)
    assert (pinned.sum(), pageable.sum(), gpu.synchronizations) == (4, 4, 1)
    value.copy_(pinned, non_blocking=True)
    pinned.fill_(7)
    assert value.tolist() == [7] * 4
    assert [one[:3] for one in gpu.copies] == [("to_host", 16, True), ("to_host", 16, False), ("to_device", 16, True)]


def registering_has_edges_and_a_limit(gpu):
    host, value = torch.zeros(8192, dtype=torch.uint8), torch.ones(4096, dtype=torch.uint8, device="cuda")
    gpu.pin_limit = 6000
    assert torch.cuda.cudart().cudaHostRegister(host.data_ptr(), 4096, 1) == 0
    with pytest.raises(RuntimeError, match="invalid argument"):
        host[1:4097].copy_(value)
    assert torch.cuda.cudart().cudaHostRegister(host.data_ptr() + 4096, 4096, 1) != 0
    in_a_thread(value.neg)
    with pytest.raises(RuntimeError, match="out of memory"):
        value.neg()
    value.neg()


def memory_is_counted_and_limited(gpu):
    gpu.memory_limit = 1000
    view = torch.zeros(150, device="cuda")[:1]
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(150, device="cuda")
    assert torch.cuda.mem_get_info() == (400, 1000)
    del view
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 600)


def a_blocked_kernel_holds_only_its_stream(gpu):
    value, gate = torch.zeros(1, device="cuda"), threading.Event()
    with torch.cuda.stream(torch.cuda.Stream()):
        gpu.launch(gate.wait)
        value.fill_(1)
        event = torch.cuda.current_stream().record_event()
    assert (event.query(), value.item(), event.query()) == (False, 0, False)
    gate.set()
    while not event.query():
        time.sleep(0.001)
    assert value.item() == 1


def a_dead_device_releases_its_waiters_and_stays_dead(gpu):
    value = torch.zeros(1, device="cuda")
    gpu.launch(lambda: (gpu.die(), threading.Event().wait()))
    for call in (torch.cuda.synchronize, value.neg, value.cpu, torch.cuda.Stream):
        with pytest.raises(RuntimeError, match="CUDA error"):
            call()


@pytest.mark.parametrize(
    "manner",
    [
        tensors_know_their_device,
        a_new_thread_starts_on_the_first_device,
        training_gives_what_it_does_on_the_cpu,
        a_fused_step_reads_its_scaler_on_the_device,
        a_device_has_its_own_generator,
        only_a_declared_dependency_runs_another_stream,
        only_pinned_copies_are_late,
        registering_has_edges_and_a_limit,
        memory_is_counted_and_limited,
        a_blocked_kernel_holds_only_its_stream,
        a_dead_device_releases_its_waiters_and_stays_dead,
    ],
)
def test_that(manner):
    run_ranks(0, with_a_device, manner)


def sharded(rank, where):
    if where == "cuda":
        device.install()
    return trained(where, DeviceMesh.from_group(torch.distributed.group.WORLD, where), foreach=True)


def test_fsdp2_gives_what_it_does_on_the_cpu():
    assert run_ranks(2, sharded, "cuda") == run_ranks(2, sharded, "cpu")
