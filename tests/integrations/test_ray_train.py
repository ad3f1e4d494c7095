"""The Checkpointer in the real Ray Train, whose workers are killed and which starts them again."""

import json
import os
import runpy
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import ray
import torch
from ray import train
from ray.train.torch import TorchTrainer

import waypost
from scripts.benchmarks.ray_train_cluster import ray_for_train
from waypost.drill.agent.roots import RootRedirect
from waypost.integrations.ray_train import Checkpointer, url_of
from waypost.universal_format.storage import redirect
from waypost.universal_format.storage.local import LocalStorage

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def cluster():
    with mock.patch.dict(os.environ, PYTHONPATH=str(REPOSITORY)), ray_for_train():
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        yield


def build(rank):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    model = train.torch.prepare_model(net)
    torch.manual_seed(rank + 1)
    return net, model, torch.optim.AdamW(model.parameters(), 0.05)


def learn(model, optimizer):
    optimizer.zero_grad()
    loss = (model(torch.randn(8, 4)) - 1).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def work(config):
    folder, context = Path(config["folder"]), train.get_context()
    rank, last = context.get_world_rank(), context.get_world_size() - 1
    net, model, optimizer = build(rank)
    state = {"model": model, "optimizer": optimizer}
    if last:
        with pytest.raises(waypost.UsageError, match="all of its 2 workers"):
            Checkpointer(folder / "run", state, local=True)
    with Checkpointer(folder / "run", state, keep=2) as ckpt:
        restored = ckpt.restore()
        for step in range(restored.step + 1, 10):
            loss = learn(model, optimizer)
            if step % 3:
                ckpt.snapshot(step, block=True)
            else:
                ckpt.save(step, metrics={"loss": loss})
                train.report({"the program's own": step})
            if step == 5 and not restored.found:
                ckpt.wait()
                if rank == last:
                    os.kill(os.getpid(), signal.SIGKILL)
    truth, model, optimizer = build(rank)
    for _ in range(9):
        learn(model, optimizer)
    same = all(map(torch.equal, net.parameters(), truth.parameters()))
    (folder / f"{rank}.json").write_text(json.dumps([restored.step, restored.level, same]))
    if rank == 0:
        torch.save(truth.state_dict(), folder / "truth.pt")


def fit(function, folder, workers, failures=0):
    config = train.RunConfig("train", str(folder), failure_config=train.FailureConfig(max_failures=failures))
    scaling = train.ScalingConfig(num_workers=workers)
    settings = {"folder": str(folder)}
    return TorchTrainer(function, train_loop_config=settings, scaling_config=scaling, run_config=config).fit()


@pytest.mark.timeout(900)  # Ray Train starts its workers twice, on cores that other tests share
@pytest.mark.parametrize("workers", [1, 2])
def test_restarted_workers_end_with_the_same_weights(cluster, tmp_path, workers):
    result = fit(work, tmp_path, workers, failures=1)
    for rank in range(workers):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == [5, "memory", True]
    steps = [metrics["step"] for _, metrics in result.best_checkpoints]
    # Even if the kill came before Ray had polled the report of step 3.
    assert steps == [3, 6, 9]
    assert [waypost.open(url_of(found)).step for found, _ in result.best_checkpoints[-2:]] == [6, 9]
    assert result.metrics["loss"] == waypost.open(tmp_path / "run").metrics["loss"]
    saved, truth = waypost.load(url_of(result.checkpoint))["model"], torch.load(tmp_path / "truth.pt")
    torch.testing.assert_close(dict(saved), dict(truth), rtol=0, atol=0)


def _catch_up(config):
    root, state = Path(config["folder"], "run"), {"weight": torch.zeros(2)}
    with Checkpointer(root, state) as ckpt:
        ckpt.restore()
    train.get_all_reported_checkpoints()
    with Checkpointer(root, state, mtbf=1e6) as ckpt:
        ckpt.restore()
        ckpt.snapshot(8, block=True)
    train.get_all_reported_checkpoints()
    # Workers that died with a commit unreported, and a snapshot after it.
    with suppress(KeyError), waypost.Checkpointer(root, state) as ckpt:
        ckpt.save(9).wait()
        ckpt.snapshot(10).wait()
        raise KeyError
    with Checkpointer(root, state) as ckpt:
        assert ckpt.restore().step == 10
    # And ones whose last save got no further than memory.
    failing = mock.patch.object(LocalStorage, "write", side_effect=waypost.StorageError("full"))
    with pytest.raises(waypost.StorageError), waypost.Checkpointer(root, state) as ckpt, failing:
        ckpt.save(11).wait()
    train.get_all_reported_checkpoints()
    with Checkpointer(root, state) as ckpt:
        assert "is being finished" in str(ckpt.restore())
    train.get_all_reported_checkpoints()
    with pytest.raises(waypost.UsageError, match="'run' is relative"):
        Checkpointer("run", state)
    shutil.rmtree(root)
    with Checkpointer(root, state) as ckpt, pytest.raises(waypost.NotFoundError, match="step 11 of this run"):
        ckpt.restore()


def test_commits_that_ray_missed_are_reported_once_and_a_lost_root_is_no_new_run(cluster, tmp_path):
    waypost.save(tmp_path / "run", {"weight": torch.ones(2)}, 7)
    assert [metrics["step"] for _, metrics in fit(_catch_up, tmp_path, 1).best_checkpoints] == [7, 8, 9, 10, 11]


def _bad_saves(config):
    root, model = Path(config["folder"], "run"), torch.nn.Linear(2, 2)
    with Checkpointer(root, {"model": model}) as ckpt:
        ckpt.restore()
        ckpt.save(1).wait()
        failing = mock.patch.object(LocalStorage, "write", side_effect=waypost.StorageError("full"))
        with failing, pytest.raises(waypost.StorageError):
            ckpt.save(2).wait()
        ckpt.save(3)
        with torch.no_grad():
            model.weight.fill_(torch.nan)
        ckpt.save(4)
    train.get_all_reported_checkpoints()
    with Checkpointer(root.with_name("other"), {}) as ckpt, pytest.raises(waypost.NotFoundError, match="step 0"):
        ckpt.restore()


def test_ray_gets_neither_a_failed_save_nor_nan_and_its_run_is_not_begun_again(cluster, tmp_path):
    result = fit(_bad_saves, tmp_path, 1)
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [1, 3]
    assert waypost.load(url_of(result.checkpoint))["model"]["weight"].isfinite().all()


def test_the_example(cluster, tmp_path, capsys):
    with mock.patch.object(sys, "argv", ["", str(tmp_path), "--steps", "3", "--workers", "1"]):
        runpy.run_path(str(REPOSITORY / "examples/ray_train.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "{'step': 3, 'loss': " in printed
    assert "['0.weight', '0.bias', '2.weight', '2.bias']" in printed


def test_use_outside_a_worker_is_refused(tmp_path):
    with pytest.raises(waypost.UsageError, match="in a worker of Ray Train"):
        Checkpointer(tmp_path, {})
    with pytest.raises(waypost.UsageError, match="not a checkpoint that waypost has reported"):
        url_of(train.Checkpoint.from_directory(tmp_path))


def test_a_drill_is_refused_before_ray_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(redirect, "active", RootRedirect(tmp_path))
    with pytest.raises(waypost.UsageError, match="drill cannot follow Ray Train"):
        runpy.run_path(sys.modules[Checkpointer.__module__].__file__)
