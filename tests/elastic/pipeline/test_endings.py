"""What a pipeline keeps when it fails, and what it never hands on."""

import math
import sys
from functools import partial

import pytest
import torch

import waypost
from tests.elastic.pipeline.model import (
    SAMPLES,
    Block,
    Setup,
    data,
    killing,
    make_optimizer,
    trainer,
    without_replacements,
)
from tests.elastic.training import assert_identical, events_of, is_first
from waypost import elastic
from waypost.elastic.controller.events import Stop

SETUP = Setup(2)


def assert_saved(root, step):
    """The newest checkpoint is what an undisturbed run has at that step."""
    assert waypost.open(root).step == step
    expected = elastic.run(trainer(step, SETUP), deterministic=True).value[0]
    assert_identical({name: tensor.numpy() for name, tensor in waypost.load(root)["model"].items()}, expected)


@pytest.fixture
def options(tmp_path):
    return {"workers": 2, "deterministic": True, "checkpoint": tmp_path / "root", "save_every": 100}


@pytest.mark.parametrize(("moment", "stages", "saved"), [("forward", [1], 6), ("between", [0, 1], 4)])
def test_a_job_that_gives_up_saves_first(forked, options, moment, stages, saved):
    """After a commit nothing tells how much of the update is done, so it is the snapshot that is saved."""

    def run_out(job, pipe, step, now):
        if (step.number, now) == (6, moment) and pipe.stage in stages:
            raise torch.OutOfMemoryError("no room")

    with pytest.raises(waypost.JobError, match=f"no room.*step {saved} is saved"):
        elastic.run(trainer(9, SETUP, run_out, stages=2), max_failures=0, **options)
    assert_saved(options["checkpoint"], saved)


def test_an_error_that_passes_costs_no_step(forked, tmp_path, options):
    def fail_once(job, pipe, step, moment):
        if (step.number, moment, pipe.stage) == (3, "forward", 1) and is_first(tmp_path, "error"):
            raise OSError("a file could not be read")

    forked.nodes = {"node-a": 2}
    result = elastic.run(trainer(5, SETUP, fail_once, stages=2), **options)
    assert [event["step"] for event in events_of(result, "step")] == list(range(5))
    assert_saved(options["checkpoint"], 5)


@pytest.mark.parametrize("stage", [0, 1])
def test_an_error_after_the_last_commit_holds_up_no_save(forked, tmp_path, options, stage):
    def fail_once(job, pipe, step, moment):
        if (step.number, moment, pipe.stage) == (5, "between", stage) and is_first(tmp_path, "error"):
            raise OSError("the log is full")

    elastic.run(trainer(6, SETUP, fail_once, stages=2), **options | {"save_every": 6})
    assert_saved(options["checkpoint"], 6)


def test_a_snapshot_that_the_job_may_not_go_back_to_is_saved_all_the_same(forked, tmp_path, options):
    train = trainer(9, SETUP, killing(tmp_path, (6, "start", [1])), stages=2)
    with pytest.raises(waypost.JobError, match="max_rollback is 1; step 4 is saved"):
        elastic.run(train, recovery="exact", max_rollback=1, **options)
    assert_saved(options["checkpoint"], 4)


@pytest.mark.parametrize(("room", "is_saved_at_once"), [(5, True), (4, False)])
def test_a_worker_with_no_room_to_train_all_layers_still_saves(
    forked, start, tmp_path, options, room, is_saved_at_once
):
    """Six blocks take the room of 4.5 without their gradients. With less, it saves only once the job is stopped."""
    memory = room * 4 * sum(p.nbytes for p in Block(inner=16384).parameters())

    class Wide(Setup):
        def factories(self):
            embed, *blocks, head = super().factories()
            return [embed, *[partial(Block, inner=16384)] * len(blocks), head]

    without_replacements(forked, 2)
    job = start(trainer(9, Wide(6), killing(tmp_path, (4, "between", [1])), stages=2, memory=memory), **options)
    job.wait_for("saved" if is_saved_at_once else "worker lost")
    forked._post(Stop("a test"))
    with pytest.raises(waypost.JobStoppedError, match="step 4 is saved"):
        job.result()


@pytest.mark.parametrize(("way", "message", "saved"), [("break", "export failed", 6), ("exit", "were changed", 4)])
def test_the_code_after_the_loop_spoils_no_checkpoint(forked, options, way, message, saved):
    def train(job):
        inputs, targets = data()
        pipe = job.pipeline(SETUP.factories(), loss=SETUP.loss, optimizer=make_optimizer, stages=2)
        try:
            for step in job.steps(100, samples=SAMPLES, global_batch=8, microbatch=4):
                with step:
                    pipe.forward_backward(step, lambda indices: (inputs[indices], targets[indices]))
                    step.commit()
                    pipe.optimizer.step()
                if step.number == 5:
                    if way == "exit":
                        sys.exit(0)
                    break
        finally:
            for layer in pipe.layers.values():
                layer.half()
        raise OSError("the export failed")

    with pytest.raises(waypost.JobError, match=f"{message}.*step {saved} is saved"):
        elastic.run(train, **options)
    assert {tensor.dtype for tensor in waypost.load(options["checkpoint"])["model"].values()} == {torch.float32}


def spoiling(at):
    def disturb(job, pipe, step, moment):
        if (step.number, moment) == (at, "committed") and 2 in pipe.layers:
            pipe.layers[2].up.weight.grad[0, 0] = math.nan

    return disturb


@pytest.mark.parametrize("steps", [4, 50])
def test_nan_weights_end_a_job_with_no_guard(forked, steps):
    """At the last step no loss shows them. Earlier, the job does not run on to its end."""
    with pytest.raises(waypost.JobError, match=r"diverged: after [45] step\(s\), model/.* hold NaN"):
        elastic.run(trainer(steps, SETUP, spoiling(3), stages=2), workers=2, guard=False)


def test_a_resume_passes_over_a_checkpoint_that_is_not_finite(forked, options):
    def spoil(job, pipe, step, moment):
        if (step.number, moment) == (4, "start"):
            job._context.loop._checkpoints._engine.wait()
        spoiling(3)(job, pipe, step, moment)

    options |= {"save_every": 2, "guard": False}
    with pytest.raises(waypost.JobError, match="diverged"):
        elastic.run(trainer(9, SETUP, spoil, stages=2), **options)
    result = elastic.run(trainer(5, SETUP, stages=2), **options)
    assert "step 4, which holds NaN" in events_of(result, "checkpoint not finite")[-1]["message"]
    assert [event["step"] for event in events_of(result, "step")] == [2, 3, 4]
    assert_saved(options["checkpoint"], 5)


def test_a_resume_tells_of_changed_options_and_keeps_a_gained_key(forked, options):
    def train(job, steps, lr, **tracked):
        inputs, targets = data()
        pipe = job.pipeline(SETUP.factories(), loss=SETUP.loss, optimizer=partial(torch.optim.SGD, lr=lr), stages=2)
        job.track(**tracked)
        for step in job.steps(steps, samples=SAMPLES, global_batch=8, microbatch=4):
            with step:
                pipe.forward_backward(step, lambda indices: (inputs[indices], targets[indices]))
                step.commit()
                pipe.optimizer.step()
        return job.state

    elastic.run(partial(train, steps=2, lr=0.5, notes={"old": 1}), **options)
    result = elastic.run(partial(train, steps=3, lr=0.25, notes={"old": 0, "new": 2}, best=3), **options)
    (line,) = (event["message"] for event in events_of(result, "resuming"))
    assert line.startswith("restored step 2 from root") and "lr is 0.5, not the script's 0.25" in line
    assert result.value == {"notes": {"old": 1, "new": 2}, "best": 3}


def test_a_root_with_another_frameworks_checkpoint_does_not_start_at_step_0(forked, options):
    options["checkpoint"].mkdir()
    torch.save({"weight": torch.ones(2)}, options["checkpoint"] / "checkpoint-500.pt")
    with pytest.raises(waypost.JobError, match=r"holds checkpoint-500\.pt"):
        elastic.run(trainer(2, SETUP, stages=2), **options)


def test_a_mask_that_was_never_finite_is_no_divergence(forked, options):
    class Masked(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.full((3, 3), -math.inf).triu(1))

    class WithMasks(Setup):
        def factories(self):
            embed, *blocks, head = super().factories()
            return [embed, *[Masked] * len(blocks), head]

    for steps in (2, 4):
        result = elastic.run(trainer(steps, WithMasks(2), stages=2), **options)
        assert [event["step"] for event in events_of(result, "step")] == [steps - 2, steps - 1]
