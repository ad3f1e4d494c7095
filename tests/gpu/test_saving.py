"""Saving and restoring on a device, while the program goes on writing to it."""

import copy
import os
from unittest import mock

import pytest
import torch
from torch import nn

import waypost
from tests.checkpoint.faults import error_of, held_stager
from tests.gpu.training import backward, build, differing, train, values_of
from waypost.checkpoint.save.tensors import staging


def delay_the_copy(hardware):
    with staging._side_streams.on(torch.device("cuda", 0)):
        hardware.keep_busy()


def round_trip(hardware, root, level):
    def tensors(seed):
        torch.manual_seed(seed)
        floats = 50 * torch.rand(515, 1031, device=hardware.device)
        dtypes = torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn, torch.int64, torch.uint8
        made = {str(dtype): floats.to(dtype) for dtype in dtypes} | {"bool": floats > 25, "scalar": floats.sum()}
        made |= {"transposed": floats.clone().t(), "strided": floats.clone()[1:, ::3], "empty": floats.new_zeros(0, 3)}
        frozen = {f"frozen {name}": nn.Parameter(copy.deepcopy(one), requires_grad=False) for name, one in made.items()}
        return made | frozen | {"host": floats.to("cpu", copy=True)}

    def bytes_of(state):
        return {name: one.cpu().contiguous().view(-1).view(torch.uint8).clone() for name, one in state.items()}

    state = tensors(0)
    expected = bytes_of(state)
    with waypost.Checkpointer(root, state, memory=level == "memory") as checkpointer:
        checkpointer.save(1).wait()
        state.update(tensors(1))
        report = checkpointer.restore()
        # Another stream, so that only a restore that has waited for its copies passes.
        with torch.cuda.stream(torch.cuda.Stream() if hardware.count else None):
            return report.level, differing(expected, bytes_of(state).get)


@pytest.mark.parametrize("level", ["memory", "root"])
def test_every_dtype_and_stride_comes_back(hardware, root, level):
    assert hardware.run(0, round_trip, root, level) == [(level, [])]


def watch_the_copy(hardware, root):
    state, seen, real = build("cuda"), set(), staging.foreach_copy_
    train(state)

    def watched(targets, sources, non_blocking):
        on_the_side = torch.cuda.current_stream() != torch.cuda.default_stream()
        seen.update((target.is_pinned(), non_blocking, on_the_side) for target in targets)
        real(targets, sources, non_blocking=non_blocking)

    with mock.patch.object(staging, "foreach_copy_", watched), waypost.Checkpointer(root, state) as checkpointer:
        checkpointer.save(1).wait()
    return seen


def test_the_copy_goes_to_pinned_memory_on_a_side_stream(gpu, root):
    assert gpu.run(0, watch_the_copy, root) == [{(True, True, True)}]


def save_behind_queued_work(hardware, root, eager):
    with torch.cuda.stream(torch.cuda.Stream()):
        state = {"weight": torch.zeros(1 << 20, device="cuda")}
        with waypost.Checkpointer(root, state, eager=eager) as checkpointer:
            checkpointer.save(0).wait()
            hardware.keep_busy()
            state["weight"].fill_(1)
            checkpointer.save(1)
            state["weight"].fill_(2)
    return waypost.load(root)["weight"].unique().tolist()


@pytest.mark.parametrize("eager", [False, True], ids=["lazy", "eager"])
def test_the_copy_follows_the_work_queued_before_the_call(gpu, root, eager):
    assert gpu.run(0, save_behind_queued_work, root, eager) == [[1]]


def train_beside_a_slow_copy(hardware, root):
    state = build("cuda", fused=True)
    train(state)
    with waypost.Checkpointer(root, state) as checkpointer:
        checkpointer.save(0).wait()
        expected = values_of(state)
        delay_the_copy(hardware)
        checkpointer.save(1)
        train(state)
        moved = differing(expected, values_of(state).get)
    return differing(expected, waypost.open(root).read), moved


def test_a_forward_pass_and_a_step_do_not_reach_a_slow_copy(gpu, root):
    ((wrong, moved),) = gpu.run(0, train_beside_a_slow_copy, root)
    assert wrong == []
    assert {"model/1.running_mean", "model/0.weight"} <= set(moved)


def write_during_a_save(hardware, root, way):
    state = build("cuda", fused=True)
    train(state)
    weight = state["model"][0].weight
    alias = weight.detach() if way == "in place" else weight.data
    write = hardware.graph(lambda: alias.add_(1)) if way == "in a graph" else lambda: alias.add_(1)
    with waypost.Checkpointer(root, state) as checkpointer:
        with held_stager() as gate:
            handle = checkpointer.save(1)
            gate.await_arrival()
            write()
            torch.cuda.current_stream().synchronize()
        error, expected = error_of(handle.wait), values_of(state)
        delay_the_copy(hardware)
        checkpointer.save(2)
        write()
        torch.cuda.current_stream().synchronize()
    return error, differing(expected, waypost.open(root).read)


@pytest.mark.parametrize("way", ["in place", "through data", "in a graph"])
def test_a_racing_write_fails_one_save_and_reaches_none(gpu, root, way):
    ((error, wrong),) = gpu.run(0, write_during_a_save, root, way)
    assert isinstance(error, waypost.StateError)
    assert "model/0.weight was written" in str(error)
    assert wrong == []


def step_in_a_graph(hardware, root):
    state = build("cuda", fused=True, capturable=True)
    optimizer = state["optimizer"]
    train(state, 2)
    with waypost.Checkpointer(root, state) as checkpointer:
        step = hardware.graph(optimizer.step, replayed=lambda: type(optimizer).step.__wrapped__(optimizer))
        checkpointer.save(0).wait()
        expected = values_of(state)
        delay_the_copy(hardware)
        checkpointer.save(1)
        step()
        moved = differing(expected, values_of(state).get)
    return differing(expected, waypost.open(root).read), "model/0.weight" in moved


def test_an_optimizer_step_in_a_graph_does_not_reach_a_save(gpu, root):
    assert gpu.run(0, step_in_a_graph, root) == [([], True)]


def save_with_a_base_and_an_average(hardware, root):
    state = build("cuda", fused=True)
    state["base"] = nn.Linear(4200, 4096, device="cuda").requires_grad_(False)
    state["average"] = average = torch.zeros(4200, 4096, device="cuda")
    with waypost.Checkpointer(root, state) as checkpointer:
        for _ in range(3):
            train(state)
            average.data.add_(1)
        handle = checkpointer.save(3)
        backward(state)
        state["optimizer"].step()
        average.data.add_(1)
        torch.cuda.current_stream().synchronize()
        return handle.wait().blocked_by, waypost.open(root).read("average").eq(3).all().item()


def test_a_frozen_base_and_an_ema_do_not_block_a_save(gpu, root):
    assert gpu.run(0, save_with_a_base_and_an_average, root) == [(None, True)]


def save_a_base_four_times(hardware, root):
    state, truths, files = build("cuda", fused=True), [], []
    base = state["base"] = nn.Linear(4200, 4096, device="cuda").requires_grad_(False)
    with waypost.Checkpointer(root, state) as checkpointer:
        for step in range(4):
            train(state)
            if step == 2:
                base.weight.data[7, 7] += 1
            truths.append(base.weight.cpu())
            checkpointer.save(step).wait()
            files.append(len(os.listdir(f"{root}/shared")))
    return files, [waypost.open(root, step=at).read("base/weight").equal(truth) for at, truth in enumerate(truths)]


def test_a_frozen_base_is_written_again_only_once_it_has_changed(gpu, root):
    assert gpu.run(0, save_a_base_four_times, root) == [([1, 1, 2, 2], [True] * 4)]


def save_on_a_full_device(hardware, root):
    state = {"weight": nn.Parameter(torch.ones(12 << 20, device="cuda")), "loose": torch.ones(12 << 20, device="cuda")}
    state["optimizer"] = torch.optim.SGD([state["weight"]])
    allowed = torch.cuda.memory_reserved() + (24 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    with waypost.Checkpointer(root, state) as checkpointer:
        checkpointer.save(1)
        state["loose"].zero_()
        checkpointer.restore()
    return state["loose"].cpu().min().item()


def test_a_nearly_full_device_can_save_and_restore(gpu, root):
    assert gpu.run(0, save_on_a_full_device, root) == [1]


def save_on_the_last_device(hardware, root):
    state = build(f"cuda:{hardware.count - 1}", fused=True)
    train(state)
    expected = values_of(state)
    with waypost.Checkpointer(root, state) as checkpointer:
        checkpointer.save(1)
        train(state)
        checkpointer.restore()
    return differing(expected, values_of(state).get)


def test_the_state_need_not_be_on_the_current_device(gpu, root):
    if gpu.count < 2:
        pytest.skip("needs 2 GPUs")
    assert gpu.run(0, save_on_the_last_device, root) == [[]]
