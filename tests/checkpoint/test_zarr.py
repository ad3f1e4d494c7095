"""Restoring, loading, opening, inspecting and verifying the consolidated form."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from typer.testing import CliRunner

import waypost
from tests.checkpoint import test_compatibility
from tests.checkpoint.layouts import full, indexed, mesh_of
from tests.checkpoint.training import adamw_state, assert_same, copy_of, draws, seed_all, train
from tests.ranks import run_ranks
from tests.universal_format.consolidating import consolidate
from tests.universal_format.saving import flip_bit
from waypost.cli.commands import app
from waypost.universal_format import zarr_writer

# `consolidate` made it of the sharded fixture of the same release. It is never rewritten.
FIXTURE = Path(__file__).parents[1] / "fixtures" / "zarr-0.1.0"


@pytest.fixture
def saved(tmp_path):
    """The folder, and the state that it holds."""
    seed_all(0)
    state = adamw_state() | {"notes": {"best": float("inf"), "none": torch.zeros(0, 2)}}
    train(state, 2)
    waypost.save(tmp_path / "run", state, 2, metrics={"loss": 0.5})
    return consolidate(tmp_path / "run", tmp_path / "z"), state


def restore(folder, state):
    with waypost.Checkpointer(folder, state) as checkpointer:
        return checkpointer.restore()


def command(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("resume", [restore, lambda folder, state: waypost.load(folder, into=state)])
def test_training_goes_on_exactly(saved, resume):
    folder, control = saved
    train(control, 2)
    expected = copy_of(control), draws()
    seed_all(1)
    state = adamw_state() | {"notes": {}}
    report = resume(folder, state)
    assert (report.step, report.metrics, report.url, report.notes) == (2, {"loss": 0.5}, str(folder), [])
    train(state, 2)
    assert_same((copy_of(state), draws()), expected)


def test_load_and_open(saved, tmp_path):
    folder, state = saved
    loaded = waypost.load(folder)
    assert_same(loaded, waypost.load(tmp_path / "run"))
    assert loaded["model"]["last.weight"] is loaded["model"]["first.weight"]
    with waypost.open(folder, step=2) as opened:
        assert torch.equal(opened.read("model/last.weight", ((1, 2), (2, 2))), state["model"].first.weight[1:3, 2:])


def test_it_is_one_checkpoint_and_no_root(saved):
    folder, state = saved
    with pytest.raises(waypost.NotFoundError, match="of step 2, not of step 3"):
        waypost.load(folder, into=state, step=3)
    with pytest.raises(waypost.UsageError, match="single checkpoint"):
        waypost.save(folder, state)


def test_a_missing_chunk_changes_nothing(saved):
    folder, _ = saved
    (folder / "optimizer/norm.bias/exp_avg/c.0").unlink()
    state = adamw_state() | {"notes": {}}
    before = copy_of(state)
    with pytest.raises(waypost.CorruptError, match=r"exp_avg/c\.0 is missing.*Nothing was changed"):
        restore(folder, state)
    assert_same(copy_of(state), before)


def test_inspect_and_verify(saved, tmp_path):
    folder, _ = saved
    found, sharded = command("inspect", folder), command("inspect", tmp_path / "run")
    assert [key for key in found if found[key] != sharded[key] and key != "created"] == ["url", "format", "identity"]
    assert command("verify", folder)["ok"]
    flip_bit(folder / "model/first.weight/c.0.0", 0)
    ((damage,),) = (checked["damage"] for checked in command("verify", folder, status=1)["checkpoints"])
    assert damage.startswith(f"{folder}/model/first.weight/c.0.0 is damaged")


def linear_state():
    model = nn.Sequential(nn.Linear(16, 7), nn.Linear(7, 2))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def tensors_of(state):
    slots = state["optimizer"].state
    return [
        [full(tensor) for tensor in (p, slots[p]["exp_avg"], slots[p]["step"])] for p in state["model"].parameters()
    ]


def load_sharded(rank, folder):
    mesh = mesh_of(dp=3)
    model = fully_shard(linear_state()["model"], mesh=mesh)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    state["columns"] = distribute_tensor(torch.zeros(9, 16), mesh, [Shard(1)])
    report = restore(folder, state)
    return tensors_of(state), state["columns"].to_local(), report.bytes_read - report.excess_bytes


def test_fsdp_and_column_shards(tmp_path, monkeypatch):
    state = linear_state() | {"columns": indexed(9, 16)}
    state["model"](torch.randn(3, 16)).sum().backward()
    state["optimizer"].step()
    waypost.save(tmp_path / "run", state)
    for name, value in {"_BAND_BYTES": 256, "_MIN_CHUNK_BYTES": 32, "_MIN_COLUMN_BYTES": 1}.items():
        monkeypatch.setattr(zarr_writer, name, value)
    folder = consolidate(tmp_path / "run", tmp_path / "z")
    assert (folder / "columns/c.2.3").exists()
    for rank, (tensors, columns, nbytes) in enumerate(run_ranks(3, load_sharded, folder)):
        assert_same(tensors, tensors_of(state))
        assert_same(columns, state["columns"].chunk(3, dim=1)[rank])
        assert nbytes < command("inspect", folder)["nbytes"] / 2


def test_the_fixture_is_whole_and_restores():
    assert command("verify", FIXTURE)["ok"]
    test_compatibility.test_a_fixture_restores_and_trains_on(FIXTURE)
