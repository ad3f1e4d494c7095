"""Slots are made while the program trains, so that its first saves find them ready."""

import os
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import waypost
from tests.checkpoint.faults import Gate, wait_until
from tests.ranks import run_ranks, start_ranks
from tests.simulated import device
from waypost.checkpoint import hooks
from waypost.checkpoint.device import streams
from waypost.checkpoint.save import capturer
from waypost.checkpoint.save.slots import slot
from waypost.universal_format.log_records import FencingToken
from waypost.universal_format.storage import open_storage

WEIGHT_BYTES = 8 << 20


def build(where="cpu"):
    model = nn.ParameterList(torch.zeros(WEIGHT_BYTES // 16, device=where) for _ in range(4))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=1.0)}


def train(state):
    for parameter in state["model"].parameters():
        parameter.grad = torch.ones_like(parameter)
    state["optimizer"].step()


def await_thread(name="waypost-slots"):
    wait_until(lambda: not any(thread.name == name for thread in threading.enumerate()))


def buffer_files(folder):
    return sorted(Path(folder).glob("**/buffer"))


def counting_buffers():
    return mock.patch.object(slot, "_map", side_effect=slot._map)


def train_and_take_snapshots(rank, url, staging, where):
    gpu = device.install() if where == "cuda" else None
    state = build(where)
    with counting_buffers() as made, waypost.Checkpointer(url, state, staging_dir=staging) as checkpointer:
        train(state)
        await_thread()
        ready = made.call_count, gpu and len(gpu.pinned)
        for step in range(3):
            assert not checkpointer.snapshot(step).wait().skipped
            train(state)
        return ready, made.call_count


@pytest.mark.parametrize(("ranks", "where"), [(1, "cpu"), (2, "cpu"), (1, "cuda")])
def test_the_first_snapshots_make_no_slot(tmp_path, ranks, where):
    ready = (2, 2 if where == "cuda" else None)
    assert run_ranks(ranks, train_and_take_snapshots, tmp_path / "run", tmp_path, where) == [(ready, 2)] * ranks
    assert buffer_files(tmp_path) == []


def save_one_stage(rank, url, staging):
    state = build()
    state["model"] = nn.ModuleDict({f"layer{rank}": state["model"]})
    with counting_buffers() as made, waypost.Checkpointer(url, state, staging_dir=staging) as checkpointer:
        train(state)
        await_thread()
        made.reset_mock()
        checkpointer.save(1).wait()
        return made.call_count


def test_the_stages_of_a_pipeline_are_not_taken_for_replicas(tmp_path):
    assert run_ranks(2, save_one_stage, tmp_path / "run", tmp_path) == [0, 0]


def test_a_slot_that_was_guessed_too_small_grows(tmp_path):
    state = build()
    with waypost.Checkpointer(tmp_path / "run", state, staging_dir=tmp_path) as checkpointer:
        train(state)
        await_thread()
        before = buffer_files(tmp_path)
        state["late"] = torch.arange(8 << 20)
        checkpointer.snapshot(1).wait()
        assert buffer_files(tmp_path) == before
    assert torch.equal(waypost.load(tmp_path / "run")["late"], state["late"])


def test_the_first_save_does_not_wait_for_a_remote_store_that_has_been_tried(s3_root, s3_proxy, monkeypatch):
    monkeypatch.setattr(capturer, "_CLAIM_SECONDS", 1e6)
    state = build()
    with waypost.Checkpointer(s3_root, state) as checkpointer:
        train(state)
        await_thread("waypost-probe")
        assert open_storage(s3_root).list("log") == []
        with s3_proxy.outage():
            handle = checkpointer.save(1)
        assert "root" in handle.wait().levels


def test_a_private_slot_is_made_ahead_if_shared_memory_is_too_small(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(slot, "loader_reserve", lambda _: 1 << 60)
    state = build()
    with (
        counting_buffers() as made,
        waypost.Checkpointer(tmp_path / "run", state, staging_dir=tmp_path) as checkpointer,
    ):
        train(state)
        await_thread()
        assert made.call_count == 1
        checkpointer.save(1).wait()
        assert made.call_count == 1
    assert "falls back to private memory" in caplog.text


def test_a_program_that_trains_nothing_is_given_no_slot(tmp_path, monkeypatch):
    monkeypatch.setattr(capturer, "_IDLE_SECONDS", 0)
    with waypost.Checkpointer(tmp_path / "run", {"model": build()["model"]}, staging_dir=tmp_path) as checkpointer:
        checkpointer.restore()
        await_thread()
        assert buffer_files(tmp_path) == []


@pytest.mark.parametrize(("is_trained", "slots"), [(True, 2), (False, 0)])
def test_a_model_without_its_optimizer_is_given_slots_only_if_it_is_trained(tmp_path, is_trained, slots):
    student = build()
    model = (student if is_trained else build())["model"]
    with waypost.Checkpointer(tmp_path / "run", {"model": model}, staging_dir=tmp_path):
        train(student)
        await_thread()
        assert len(buffer_files(tmp_path)) == slots


class AdapterOnly:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return self.model["adapter"].state_dict()

    def load_state_dict(self, state):
        self.model["adapter"].load_state_dict(state)


def test_a_frozen_base_behind_a_wrapper_takes_no_room_in_a_slot(tmp_path):
    state, base = build(), nn.ParameterList([torch.zeros(WEIGHT_BYTES)]).requires_grad_(False)
    wrapped = state | {"model": AdapterOnly(nn.ModuleDict({"base": base, "adapter": state["model"]}))}
    with waypost.Checkpointer(tmp_path / "run", wrapped, staging_dir=tmp_path):
        train(state)
        await_thread()
        assert [path.stat().st_size // WEIGHT_BYTES for path in buffer_files(tmp_path)] == [3, 3]


def test_a_lazy_module_may_have_its_optimizer_before_its_first_pass(tmp_path):
    model = nn.LazyLinear(4)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    with waypost.Checkpointer(tmp_path, state) as checkpointer:
        model(torch.ones(3))
        train(state)
        checkpointer.save(1)
    assert torch.equal(waypost.open(tmp_path).read("model/weight"), model.weight)


def restore_while_a_slot_is_being_pinned(rank, url, staging):
    gpu, real = device.install(), streams.pin
    slot.PINNED_BYTES, capturer._IDLE_SECONDS = 1 << 20, 0
    state = build("cuda")
    with Gate() as gate, mock.patch.object(streams, "pin", lambda *arguments: gate() or real(*arguments)):
        checkpointer = waypost.Checkpointer(url, state, staging_dir=staging)
        gate.await_arrival()
        with mock.patch.object(capturer.Preparer, "expect_training"):
            checkpointer.restore()
        await_thread()
    return unpinned_after_a_step(gpu, checkpointer, staging)


def move_to_the_device_late(rank, url, staging):
    gpu, capturer._IDLE_SECONDS = device.install(), 0
    checkpointer = waypost.Checkpointer(url, state := build(), staging_dir=staging)
    await_thread()
    state.update(build("cuda"))
    return unpinned_after_a_step(gpu, checkpointer, staging)


def unpinned_after_a_step(gpu, checkpointer, staging):
    with checkpointer:
        train(checkpointer.state)
        await_thread()
        sizes = [path.stat().st_size for path in buffer_files(staging)]
        return len(sizes), sum(sizes) - gpu.pinned_bytes


@pytest.mark.parametrize("program", [restore_while_a_slot_is_being_pinned, move_to_the_device_late])
def test_slots_that_were_left_unpinned_are_pinned_from_the_first_step(tmp_path, program):
    assert run_ranks(0, program, tmp_path / "run", tmp_path) == [(2, 0)]


def test_closing_while_a_slot_is_being_made_leaves_nothing(tmp_path):
    state, real = build(), slot._allocate
    with Gate() as gate, mock.patch.object(slot, "_allocate", lambda *arguments: gate() or real(*arguments)):
        checkpointer = waypost.Checkpointer(tmp_path / "run", state, staging_dir=tmp_path)
        train(state)
        gate.await_arrival()
        (closing := threading.Thread(target=checkpointer.close)).start()
    closing.join()
    assert buffer_files(tmp_path) == []


def take_snapshots_and_die(rank, url, staging):
    state = build()
    checkpointer = waypost.Checkpointer(url, state, staging_dir=staging)
    for step in (1, 2):
        train(state)
        checkpointer.snapshot(step).wait()
    os.kill(os.getpid(), signal.SIGKILL)


def test_training_without_saving_spoils_nothing_that_a_killed_run_left(tmp_path):
    with start_ranks(1, take_snapshots_and_die, tmp_path / "run", tmp_path) as ranks:
        ranks.outcomes()
    left = {path: path.read_bytes() for path in buffer_files(tmp_path)}
    state = build()
    with waypost.Checkpointer(tmp_path / "run", state, staging_dir=tmp_path) as checkpointer:
        assert checkpointer.restore(step=2).level == "memory"
        train(state)
        await_thread()
    assert {path: path.read_bytes() for path in buffer_files(tmp_path)} == left
    assert len(left) == 2


def run_generations(rank, url, staging, memory):
    gpu, hooks.registry.fencing_token, registered = device.install(), FencingToken("job"), []
    for generation in range(2):
        state = build("cuda")
        with (
            pytest.raises(ZeroDivisionError),
            waypost.Checkpointer(url, state, staging_dir=staging, memory=memory) as c,
        ):
            step = c.restore().step
            assert step == 2 * generation
            with counting_buffers() as made:
                train(state)
                await_thread()
                (c.snapshot if memory else c.save)(step + 1).wait()
            registered.append(made.call_count)
            train(state)
            (c.snapshot if memory else c.save)(step + 2).wait()
            raise ZeroDivisionError
    return registered, state["model"][0][0].item(), bool(gpu.pinned)


@pytest.mark.parametrize(("memory", "made"), [(True, [2, 1]), (False, [1, 0])])
def test_an_elastic_worker_keeps_its_pinned_slot_for_the_next_generation(tmp_path, memory, made):
    """With snapshots, the other slot holds what the generation resumed from, so one more is made beside it."""
    ((counts, weight, is_pinned),) = run_ranks(0, run_generations, tmp_path / "run", tmp_path, memory)
    assert (counts, is_pinned) == (made, True)
    assert weight == pytest.approx(-4, abs=1e-4)
