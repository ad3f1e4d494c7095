"""Saving and restoring on the simulated device, whose streams run as late as CUDA's may."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
from torch import nn

import waypost
from tests.checkpoint.faults import error_of, held_stager
from tests.ranks import run_ranks
from tests.simulated import device
from tests.simulated.saving import build, replay_a_graph, run, train, values_of, warnings_from_now, wrong_in
from waypost.checkpoint.device import streams
from waypost.checkpoint.save import capturer
from waypost.checkpoint.save.tensors import guard


def step_on_another_thread(state):
    def step():
        torch.cuda.set_device(1)
        train(state)
        torch.cuda.synchronize()

    thread = threading.Thread(target=step)
    thread.start()
    return thread


def save_while_training(gpu, url, taken_out):
    state, twin = build(), build()
    if taken_out == "fence":
        capturer.Capturer.fence = lambda *_, **__: None
    if taken_out == "event":
        streams.wait_on_stream = lambda _: None
    torch.manual_seed(1)
    train(twin)
    torch.manual_seed(1)
    with waypost.Checkpointer(url, state) as checkpointer:
        train(state)  # its update is still queued at the call
        with held_stager() as gate:
            handle = checkpointer.save(1)
            gate.await_arrival()
            if taken_out == "fence":
                step_on_another_thread(state).join()
            elif taken_out is None:
                (stepping := step_on_another_thread(state)).join(0.5)
                assert stepping.is_alive()
        if error := error_of(handle.wait):
            return type(error)
        return wrong_in(url, values_of(twin), step=1)


def test_a_save_follows_queued_work_and_the_next_step_waits_for_it(tmp_path):
    assert run(save_while_training, tmp_path, None) == []


def test_without_the_fence_the_step_tears_the_checkpoint(tmp_path):
    assert run(save_while_training, tmp_path, "fence") is waypost.TornError


def test_without_the_event_the_copy_is_made_too_early(tmp_path):
    assert run(save_while_training, tmp_path, "event") != []


def swap_rows(weight):
    weight.data[[0, 1]] = weight.data[[1, 0]]


WRITES = {
    "in place": lambda _, weight: weight.detach().add_(1),
    "clamp through .data": lambda _, weight: weight.data.clamp_(-0.05, 0.05),
    "signs": lambda _, weight: weight.data.neg_(),
    "doubled": lambda _, weight: weight.data[:, 1::2].mul_(2),
    "rows swapped": lambda _, weight: swap_rows(weight),
    "one element in a graph": replay_a_graph,
    "offloaded": lambda _, weight: weight.untyped_storage().resize_(0),
}


def write_during_the_copy(gpu, url):
    outcomes = {}
    for number, (name, write) in enumerate(WRITES.items()):
        state = build()
        train(state)
        checkpointer = waypost.Checkpointer(url / str(number), state)
        with held_stager() as gate:
            handle = checkpointer.save(1)
            gate.await_arrival()
            write(gpu, state["model"][0].weight)
            torch.cuda.synchronize()
        outcomes[name] = error_of(handle.wait), error_of(lambda number=number: waypost.load(url / str(number)))
        checkpointer.close()
    return outcomes


def test_no_kind_of_write_tears_a_checkpoint_in_silence(tmp_path):
    for name, (error, loading) in run(write_during_the_copy, tmp_path).items():
        assert isinstance(error, waypost.TornError), name
        assert "model/0.weight was written outside optimizer.step()" in str(error)
        assert isinstance(loading, waypost.NotFoundError)


def write_and_undo(gpu, url):
    state, real = build(), guard.ChecksumGuard.fill
    train(state)
    weight = gpu.on_host(state["model"][0].weight)

    def fill(*arguments):
        gpu.launch(weight.neg_)
        checksums = real(*arguments)
        gpu.launch(weight.neg_)
        return checksums

    with mock.patch.object(guard.ChecksumGuard, "fill", fill), waypost.Checkpointer(url, state) as checkpointer:
        return error_of(checkpointer.save(1).wait)


def test_a_write_that_is_undone_after_the_copy_is_noticed_too(tmp_path):
    assert isinstance(run(write_and_undo, tmp_path), waypost.TornError)


def keep_writing_after_each_save(gpu, url):
    state, outcomes = build(), []
    with waypost.Checkpointer(url, state) as checkpointer:
        for step in range(3):
            train(state)
            expected = values_of(state)
            with held_stager() if step == 0 else contextlib.nullcontext():
                handle = checkpointer.save(step)
                if step or torch.distributed.get_rank() == 1:
                    for layer in (0, 2):
                        state["model"][layer].weight.data.neg_()
                    torch.cuda.synchronize()
            error = error_of(handle.wait)
            outcomes.append(type(error) if error else (handle.wait().blocked_by, wrong_in(url, expected, step)))
            if step == 0 and torch.distributed.get_rank() == 0:
                for layer in (0, 2):
                    state["model"][layer].weight.data.neg_()
    return outcomes


def test_after_one_torn_checkpoint_all_ranks_wait_for_their_copy_and_the_run_goes_on(tmp_path):
    for first, *later in run(keep_writing_after_each_save, tmp_path, ranks=2):
        assert first is waypost.TornError
        assert [wrong for _, wrong in later] == [[], []]
        assert all("an earlier checkpoint was torn" in reason for reason, _ in later)


def tear_the_last_save(gpu, url):
    state = build()
    train(state)
    checkpointer = waypost.Checkpointer(url, state)
    with held_stager():
        checkpointer.save(1)
        state["model"][0].weight.data.zero_()
        torch.cuda.synchronize()
    return error_of(checkpointer.close)


def test_a_torn_save_that_nothing_makes_good_fails_the_close(tmp_path):
    assert isinstance(run(tear_the_last_save, tmp_path), waypost.TornError)


def save_odd_tensors(gpu, url):
    torch.manual_seed(0)
    tensors = {
        "long": torch.randn(400_003).bfloat16(),
        "whole_blocks": torch.randn(2 * guard.BLOCK_BYTES // 4),
        "wide": torch.randn(2, 100_001),
        "transposed": torch.randn(310, 290).t(),
        "transposed_large": torch.randn(600, 500).t(),
        "channels_last": torch.randn(64, 32, 5, 5).contiguous(memory_format=torch.channels_last),
        "bytes": torch.randint(256, (701, 333), dtype=torch.uint8),
        "flags": torch.rand(200_001) > 0.5,
        "complex": torch.randn(100, 200, dtype=torch.complex128),
    }
    tensors = {name: tensor.cuda() for name, tensor in tensors.items()}
    tensors["unaligned"] = tensors["long"].clone()[1:]
    tensors["gaps"] = tensors["wide"].clone()[:, ::2]
    tensors["conjugate"] = torch.randn(100, 200, dtype=torch.complex64).cuda().conj()
    model = nn.ParameterDict({name: nn.Parameter(tensor, requires_grad=False) for name, tensor in tensors.items()})
    model["tied"] = model["wide"]
    state = {"model": model}
    expected = values_of(state)
    with waypost.Checkpointer(url, state) as checkpointer:
        for step in range(2):
            checkpointer.snapshot(step).wait()
        for parameter in model.values():
            parameter.zero_()
        checkpointer.restore()
        restored = {name: gpu.on_host(tensor).clone() for name, tensor in model.items() if name != "conjugate"}
    stale = [name for name, tensor in restored.items() if not torch.equal(tensor, expected[f"model/{name}"])]
    return wrong_in(url, expected), stale


@pytest.mark.parametrize("ranks", [1, 3])
def test_tensors_of_any_shape_dtype_and_strides_are_saved_and_restored(tmp_path, ranks):
    assert run(save_odd_tensors, tmp_path, ranks=ranks) == [([], [])] * ranks


def draw_on_two_devices(rank, url, first):
    """As a model that is spread over them does. `first` is the process's current device."""
    gpu = device.install(devices=4)
    torch.cuda.set_device(first)
    torch.manual_seed(first)
    torch.rand(first + 1, device=f"cuda:{first + 1}")
    with waypost.Checkpointer(url, {"weight": torch.ones(2, device="cuda")}) as checkpointer:
        if not checkpointer.restore().found:
            checkpointer.save(1)
        return [torch.rand(4, device=f"cuda:{index}").tolist() for index in (first, first + 1)], gpu.contexts


@pytest.mark.parametrize("first", [0, 2])
def test_the_generators_of_all_devices_are_restored(tmp_path, first):
    ((drawn, contexts),) = run_ranks(0, draw_on_two_devices, tmp_path, 1)
    assert contexts == {1, 2}
    assert run_ranks(0, draw_on_two_devices, tmp_path, first) == [(drawn, {first, first + 1})]


def save_replicas_that_differ(gpu, url):
    state = build()
    with torch.no_grad():
        state["model"][0].weight[5, 5] += torch.distributed.get_rank()
    with waypost.Checkpointer(url, state) as checkpointer:
        error = error_of(checkpointer.save(1).wait)
    staged = sum(copy.bytes for copy in gpu.copies if copy.direction == "to_host")
    return str(error), staged / sum(parameter.nbytes for parameter in state["model"].parameters())


def test_replicas_are_compared_without_crossing_to_the_host(tmp_path):
    for message, share in run(save_replicas_that_differ, tmp_path, ranks=2):
        assert "model/0.weight should be a replica but differs" in message
        assert share < 0.7


def watch_the_copies(gpu, url):
    state = build()
    train(state)
    with waypost.Checkpointer(url, state) as checkpointer:
        gpu.copies.clear()
        checkpointer.save(1).wait()
        expected, trainers = values_of(state), torch.cuda.current_stream()
        saving = [copy for copy in gpu.copies if copy.thread != threading.current_thread().name]
    fresh = build(seed=1)
    with waypost.Checkpointer(url, fresh) as checkpointer:
        gpu.copies.clear()
        fresh["model"][0].weight.data.add_(1)  # still queued
        checkpointer.restore()
    restoring, restored = list(gpu.copies), values_of(fresh)
    large = [copy for copy in saving + restoring if copy.bytes > 50_000]
    assert {copy.direction for copy in large} == {"to_host", "to_device"}
    slow = [copy._replace(stream=None) for copy in large if not copy.pinned or copy.stream == trainers]
    return slow, [name for name in expected if not torch.equal(expected[name], restored[name])]


def test_copies_in_both_directions_are_pinned_and_on_side_streams(tmp_path):
    assert run(watch_the_copies, tmp_path) == ([], [])


def save_with_a_limit(gpu, url, limit):
    state, warnings = build(), warnings_from_now()
    train(state)
    expected = values_of(state)
    with waypost.Checkpointer(url, state) as checkpointer:
        setattr(gpu, limit, 600_000 if limit == "pin_limit" else torch.cuda.memory_allocated() + 10_000)
        report = checkpointer.save(1).wait()
    return report.blocked_by, warnings, wrong_in(url, expected), gpu.pinned_bytes


def test_memory_that_cannot_be_pinned_still_serves(tmp_path):
    blocked_by, (warning,), wrong, left_pinned = run(save_with_a_limit, tmp_path, "pin_limit")
    assert "CUDA cannot pin" in warning
    assert (blocked_by, wrong, left_pinned) == (None, [], 0)


def test_a_full_device_makes_the_save_block_and_say_so(tmp_path):
    blocked_by, _, wrong, _ = run(save_with_a_limit, tmp_path, "memory_limit")
    assert "no memory to spare" in blocked_by
    assert wrong == []


def close_on_a_hung_device(gpu, url):
    with waypost.Checkpointer(url, build()) as checkpointer:
        checkpointer.save(1).wait()
        ranges, streams._PIN_SECONDS = len(gpu.pinned), 0.2
        gpu.die(hang=True)
    return ranges > 1, sum(thread.name == "waypost-pin" for thread in threading.enumerate())


def test_a_hung_device_is_waited_for_once_for_a_slot_and_not_for_each_range(tmp_path):
    assert run(close_on_a_hung_device, tmp_path) == (True, 1)


def end_on_a_skipped_snapshot(gpu, url):
    state = build()
    with waypost.Checkpointer(url, state) as checkpointer:
        train(state)
        expected = values_of(state)
        with held_stager():
            handles = [checkpointer.snapshot(step) for step in range(3)]
    return handles[-1].wait().skipped, waypost.open(url).step, wrong_in(url, expected)


def test_a_last_snapshot_that_was_skipped_is_taken_at_the_close(tmp_path):
    assert run(end_on_a_skipped_snapshot, tmp_path) == (True, 2, [])
