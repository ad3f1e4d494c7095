"""Following a run from another process. Every weight is a known function of its step, so a mix cannot hide."""

import itertools
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import waypost
from tests.ranks import run_ranks, start_ranks
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import open_storage
from waypost.universal_format.storage.local import LocalStorage

SHAPE, LAYERS = (129, 130), 4


def weight(layer, step):
    return torch.arange(SHAPE[0] * SHAPE[1], dtype=torch.float32).view(SHAPE) + 100 * step + layer


def make_model(axis=None, dtype=torch.float32):
    tensors = [torch.zeros(SHAPE, dtype=dtype) for _ in range(LAYERS)]
    if axis is not None:
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        tensors = [distribute_tensor(tensor, mesh, [Shard(axis)]) for tensor in tensors]
    return nn.ParameterList(tensors).requires_grad_(False)


def part_of(parameter, whole):
    if not isinstance(parameter, DTensor):
        return parameter, whole
    return parameter.to_local(), whole.chunk(dist.get_world_size(), parameter.placements[0].dim)[dist.get_rank()]


def set_step(model, step):
    for layer, parameter in enumerate(model):
        torch.Tensor.copy_(*part_of(parameter, weight(layer, step)))


def is_at(model, step):
    return all(torch.equal(*part_of(found, weight(layer, step).to(found.dtype))) for layer, found in enumerate(model))


def train(rank, root, **options):
    model = make_model(axis=0)
    with waypost.Checkpointer(root, {"model": model, "other": torch.ones(9)}, node=f"n{rank}", **options) as ckpt:
        for step in itertools.count(1):
            set_step(model, step)
            ckpt.snapshot(step).wait()


def follow(rank, root, **options):
    model, seen = make_model(axis=1), []
    with waypost.Follower(root, {"model": model}, node=f"n{rank}", **options) as follower:
        for _ in range(8):
            report = follower.update(wait=100)
            seen.append((report.step, report.level, is_at(model, report.step)))
    return seen


def test_ranks_on_two_nodes_follow_a_trainer_that_never_waits_for_them(tmp_path):
    root, options = tmp_path / "run", {"staging_dir": tmp_path / "shm"}
    # A few kept slots bound how often the follower loses, and all are still reused at full speed.
    with (
        start_ranks(2, follow, root, **options) as followers,
        start_ranks(2, train, root, memory_keep=4, redundancy=None, **options) as trainers,
    ):
        first, second = followers.values()
        trainers.kill(1)
        assert trainers.outcomes(ranks=[1])[0].exit_code == -signal.SIGKILL
    steps = [step for step, *_ in first]
    assert first == second == [(step, "peer", True) for step in sorted(set(steps))]
    run = read_run(open_storage(root))
    assert (run.slot, run.checkpoints) == (1, [])
    with waypost.Follower(root, {"model": make_model()}, node="n0", **options) as alone:
        assert alone.update() is None


@pytest.fixture
def run(tmp_path):
    """A trainer in this process, with real slots, and a follower that has to cast."""
    options, model = {"staging_dir": tmp_path / "shm"}, make_model()
    state = {"model": model, "optimizer": torch.ones(1 << 18)}
    with (
        waypost.Checkpointer(tmp_path / "run", state, signals=(), **options) as ckpt,
        waypost.Follower(tmp_path / "run", {"model": make_model(dtype=torch.float64)}, cast=True, **options) as other,
    ):
        steps = itertools.count(1)

        def advance(how=ckpt.snapshot):
            set_step(model, step := next(steps))
            how(step).wait()
            ckpt.wait()

        yield ckpt, advance, other


def overtake(monkeypatch, follower, action, times):
    """Run `action` once in each try, when the follower has read part of a slot and has yet to read the rest."""
    read_into, tries = LocalStorage.read_into, set(range(follower.lost, follower.lost + times))

    def read_late(self, path, start, buffers):
        if path.endswith("/buffer") and follower.lost in tries:
            tries.remove(follower.lost)
            read_into(self, path, start, buffers[:1])
            action()
            start, buffers = start + len(buffers[0]), buffers[1:]
        read_into(self, path, start, buffers)

    monkeypatch.setattr(LocalStorage, "read_into", read_late)


def test_a_slot_that_is_reused_during_the_read_never_reaches_the_model(run, monkeypatch, caplog):
    ckpt, advance, follower = run
    model, generator = follower.state["model"], torch.get_rng_state()
    assert (follower.update(0.02), follower.step) == (None, None)
    torch.rand(1)
    advance()
    torch.set_rng_state(generator)
    report = follower.update()
    assert (report.step, report.level, report.bytes_read) == (1, "memory", LAYERS * weight(0, 0).nbytes)
    assert is_at(model, 1) and follower.update() is None
    assert torch.equal(torch.get_rng_state(), generator)

    intact = []

    def reuse_every_slot():
        for _ in range(3):
            advance()
        intact.append(is_at(model, follower.step))

    advance()
    with monkeypatch.context() as patch:
        overtake(patch, follower, reuse_every_slot, times=2)
        assert (follower.update().step, follower.lost) == (8, 2)
    assert is_at(model, 8)

    # A trainer that always wins leaves the model as it was, or at the newest save.
    advance()
    with monkeypatch.context() as patch:
        overtake(patch, follower, reuse_every_slot, times=100)
        assert follower.update() is None
        assert is_at(model, 8) and "raise the trainer's memory_keep" in caplog.text
        advance(ckpt.save)
        advance()
        report = follower.update()
    assert (report.step, report.level) == (34, "root") and is_at(model, 34)
    assert intact == [True] * 18

    # The snapshots go with the trainer, and the save is older than what the follower has.
    assert follower.update().step == 59
    ckpt.close()
    assert follower.update() is None and is_at(model, 59)


def die_with_a_save_staged(rank, root, **options):
    LocalStorage.write = lambda *_: time.sleep(300)
    set_step(model := make_model(), 5)
    ckpt = waypost.Checkpointer(root, {"model": model}, **options)
    handle = ckpt.save(5)
    while "memory" not in handle.levels:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_dead_trainers_save_is_read_and_left_for_its_restart_to_finish(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    root, options, model = tmp_path / "run", {"staging_dir": tmp_path / "shm"}, make_model()
    with start_ranks(0, die_with_a_save_staged, root, **options) as trainer:
        assert trainer.outcomes()[0].exit_code == -signal.SIGKILL
    before = files()
    with waypost.Follower(root, {"model": model}, **options) as follower:
        assert follower.update().level == "memory" and is_at(model, 5)
        assert files() == before
        with waypost.Checkpointer(root, {"model": make_model()}, signals=(), **options) as restarted:
            assert restarted.restore().step == 5
        assert waypost.open(root).step == 5 and follower.update() is None


def make_network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Linear(5, 3))


def evaluate(rank, root):
    model, inputs, same = make_network(0), torch.linspace(0, 1, 8).view(2, 4), []
    if dist.is_initialized():
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    with waypost.Follower(root, {"model": model}) as follower, torch.autocast("cpu"), torch.no_grad():
        for step in (1, 2):
            waypost.save(root, {"model": (truth := make_network(step))}, step)
            follower.update()
            same.append(torch.equal(model(inputs), truth(inputs)))
    return same


@pytest.mark.parametrize("ranks", [0, 2])
def test_copies_that_autocast_and_fsdp_made_of_the_last_weights_are_not_used_again(tmp_path, ranks):
    assert run_ranks(ranks, evaluate, tmp_path) == [[True, True]] * max(ranks, 1)


def test_a_model_that_was_made_in_inference_mode_is_updated_outside_it(tmp_path):
    truth = make_network(1).append(nn.BatchNorm1d(3))
    truth(torch.randn(8, 4))
    waypost.save(tmp_path, {"model": truth})
    with torch.inference_mode():
        model = make_network(0).append(nn.BatchNorm1d(3))
    with waypost.Follower(tmp_path, {"model": model}) as follower:
        follower.update()
    torch.testing.assert_close(model.state_dict(), truth.state_dict(), rtol=0, atol=0)


def test_scalars_and_tensors_that_are_not_contiguous_are_delivered_too(tmp_path):
    dtypes = [torch.bool, torch.bfloat16, torch.int64, torch.complex128]
    saved = [torch.tensor(3), torch.zeros(0), *(torch.randn(3, 4).mul(9).relu().to(dtype) for dtype in dtypes)]
    mine = [torch.tensor(0), torch.zeros(0), *(torch.zeros(4, 3, dtype=dtype).t() for dtype in dtypes)]
    waypost.save(tmp_path, {"tensors": saved})
    waypost.Follower(tmp_path, {"tensors": list(mine)}).update()
    assert all(map(torch.equal, mine, saved))


def test_what_cannot_be_followed_is_refused_and_changes_nothing(tmp_path):
    root, model = tmp_path / "run", make_model()
    set_step(model, 1)
    folder = waypost.save(root, {"model": model}, 1).url
    mine = make_model()
    set_step(mine, 7)
    with pytest.raises(waypost.UsageError, match="one checkpoint"):
        waypost.Follower(folder, {"model": mine}).update()
    with pytest.raises(waypost.MismatchError, match="missing from the checkpoint: policy"):
        waypost.Follower(root, {"model": mine, "policy": make_model()}).update()
    with pytest.raises(waypost.UsageError, match="finite"):
        waypost.Follower(root, {"model": mine}).update(float("inf"))
    with open(next(Path(root).rglob("*.safetensors")), "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"oops")
    with pytest.raises(waypost.CorruptError, match="does not match its checksum"):
        waypost.Follower(root, {"model": mine}).update()
    assert is_at(mine, 7)
