"""A resume says what it did, and refuses what the user cannot have meant."""

import argparse
import contextlib
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp

import waypost
from tests.checkpoint.faults import run_script


def training(lr):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}


@contextlib.contextmanager
def crashing(url, state, **options):
    with pytest.raises(KeyError), waypost.Checkpointer(url, state, **options) as checkpointer:
        yield checkpointer
        raise KeyError


def train_a_step(state):
    state["optimizer"].step()
    state["scheduler"].step()


RESUME = """
import sys, waypost
from tests.checkpoint.test_surprises import training
with waypost.Checkpointer(sys.argv[1], training(0.5)) as checkpointer:
    checkpointer.restore()
"""


def test_a_resume_prints_one_line_with_the_options_that_differ(tmp_path):
    train_a_step(state := training(0.25))
    waypost.save(tmp_path, state, 7)
    (line,) = run_script(RESUME, str(tmp_path)).stderr.splitlines()
    assert re.fullmatch(
        r"restored step 7 from root, \d+ s old \(.*\); optimizer\[0\]\.lr is 0.25, not the script's 0.5", line
    )
    assert waypost.load(tmp_path, into=training(0.25)).changed_options == {}


def test_a_run_that_exists_only_in_memory_is_refused_with_other_options(tmp_path):
    for step in (1, 2):
        with crashing(tmp_path, state := training(10.0)) as checkpointer:
            assert checkpointer.restore().step == step - 1
            train_a_step(state)
            checkpointer.snapshot(step).wait()
    with crashing(tmp_path, state := training(0.001)) as checkpointer:
        with pytest.raises(waypost.MismatchError, match=r"lr was 10 and is now 0.001.*restore\(step=2\).*fresh=True"):
            checkpointer.restore()
        assert state["optimizer"].param_groups[0]["lr"] == 0.001
        assert checkpointer.restore(step=2).step == 2
    with waypost.Checkpointer(tmp_path, training(0.001)) as checkpointer:
        checkpointer.claim(fresh=True)
        assert not checkpointer.restore().found


@pytest.mark.parametrize("name", ["", "step-9000", "checkpoints/9000", "last.pt", "checkpoint-8/optimizer.pt"])
def test_a_root_with_another_frameworks_checkpoint_does_not_start_at_zero(tmp_path, name):
    state = {"model": torch.nn.Linear(2, 2)}
    if name.endswith(".pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save(state["model"].state_dict(), tmp_path / name)
    else:
        dcp.save({"model": state["model"].state_dict()}, checkpoint_id=tmp_path / name, no_dist=True)
    with waypost.Checkpointer(tmp_path, state) as checkpointer:
        with pytest.raises(waypost.NotFoundError, match=r"waypost\.load"):
            checkpointer.restore()
        checkpointer.claim(fresh=True)
        assert not checkpointer.restore().found


def test_other_files_in_a_root_are_no_checkpoints(tmp_path):
    for name in ("config.json", "train.bin", "notes.txt"):
        (tmp_path / name).write_text("{}")
    waypost.save(tmp_path / "best", {"w": torch.ones(1)}, 1)
    with waypost.Checkpointer(tmp_path, {"w": torch.ones(1)}) as checkpointer:
        assert not checkpointer.restore().found


@pytest.mark.parametrize("beside_a_tensor", [False, True])
def test_a_gained_key_is_kept_and_a_deleted_one_stays_deleted(tmp_path, beside_a_tensor):
    def start(**gained):
        tensors = {"w": torch.ones(1)} if beside_a_tensor else {}
        config = {"warmup": True, "deep": {"a": 1, **gained}, **tensors, **gained}
        return {"config": config, "args": argparse.Namespace(lr=0.1, **gained)}

    with waypost.Checkpointer(tmp_path, state := start()) as checkpointer:
        checkpointer.restore()
        del state["config"]["warmup"]
        checkpointer.save(1)
    with waypost.Checkpointer(tmp_path, state := start(clip=2.0)) as checkpointer:
        report = checkpointer.restore()
        config = state["config"]
        assert (config["clip"], config["deep"], state["args"].clip) == (2.0, {"a": 1, "clip": 2.0}, 2.0)
        assert "warmup" not in config and "config/clip" in str(report)
        del config["clip"]
        checkpointer.save(2).wait()
        config["added by training"] = 1
        waypost.load(tmp_path, into=state)
        assert "added by training" not in config
    with waypost.Checkpointer(tmp_path, state := start(clip=2.0)) as checkpointer:
        checkpointer.restore()
        assert not {"warmup", "clip"} & state["config"].keys()


def test_a_key_that_training_deleted_stays_deleted_without_a_restore(tmp_path):
    def start():
        return {"todo": {"a": 1, "b": 2, "c": 3}}

    waypost.save(tmp_path, state := start(), 1)
    del state["todo"]["a"]
    waypost.save(tmp_path, state, 2)
    for step, key in ((3, "b"), (4, "c")):
        waypost.load(tmp_path, into=(state := start()))
        del state["todo"][key]
        with waypost.Checkpointer(tmp_path, state) as checkpointer:
            checkpointer.save(step)
    waypost.load(tmp_path, into=(state := start()))
    assert state == {"todo": {}}


def test_the_same_holds_for_the_states_own_keys_but_a_new_tensor_is_missing(tmp_path):
    with waypost.Checkpointer(tmp_path, state := {"step": 1, "warmup": 5, "cache": {"w": torch.ones(2)}}) as ckpt:
        del state["warmup"], state["cache"]["w"]
        ckpt.save(1)
    with waypost.Checkpointer(tmp_path, state := {"step": 0, "warmup": 5, "cache": {"w": torch.ones(2)}}) as ckpt:
        state["best"] = 9.0
        assert "best: new in the program" in str(ckpt.restore())
    assert state == {"step": 1, "cache": {}, "best": 9.0}
    with waypost.Checkpointer(tmp_path, state | {"ema": torch.ones(2)}) as ckpt:
        with pytest.raises(waypost.MismatchError, match="missing from the checkpoint: ema"):
            ckpt.restore()
        assert ckpt.restore(strict=False).missing == ["ema"]


@pytest.mark.parametrize("call", ["save", "snapshot"])
def test_nan_is_passed_over_unless_its_step_is_named(tmp_path, call):
    model = torch.nn.Linear(2, 2)
    with crashing(tmp_path, {"model": model}) as checkpointer:
        checkpointer.save(1).wait()
        checkpointer.snapshot(2).wait()
        model.weight.data.fill_(torch.nan)
        assert not any(getattr(checkpointer, call)(step).wait().healthy for step in (3, 4, 5))
    with crashing(tmp_path, {"model": model}) as checkpointer:
        report = checkpointer.restore()
        assert report.step == 2 and "NaN" in report.skipped[0].why and model.weight.isfinite().all()
        assert checkpointer.restore(step=5).step == 5 and model.weight.isnan().all()
    assert waypost.load(tmp_path, into={"model": model}).step == 1
    with waypost.open(tmp_path) as opened:
        assert opened.step == 1 and len(opened.notes) == (3 if call == "save" else 0)
