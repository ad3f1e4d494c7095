"""Workers come and go with notice, and only what changes owner moves."""

import os
import signal
from functools import partial

import pytest
import torch
from torch import nn

import waypost
from tests.elastic.pipeline.model import (
    SAMPLES,
    Block,
    Setup,
    data,
    held_out,
    make_optimizer,
    starting_together,
    trainer,
)
from tests.elastic.training import assert_identical, events_of, is_first, wait_until
from waypost import elastic
from waypost.elastic.controller.events import Stop
from waypost.elastic.driver import registry
from waypost.elastic.protocol.questions import AskScale, AskStatus

NOISY = Setup(4, is_noisy=True)


class Wide(Setup):
    def factories(self):
        embed, *blocks, head = super().factories()
        return [embed, *[partial(Block, inner=4096)] * len(blocks), head]


def scaling(name, sizes):
    """`sizes` gives the number of workers to ask for at a step."""

    def disturb(job, pipe, step, moment):
        def count():
            return sum(w["state"] in ("member", "spare") for w in registry.ask(name, AskStatus(), 60)["workers"])

        if moment == "start" and job.rank == 0 and step.number in sizes:
            registry.ask(name, AskScale(sizes[step.number], 1), 60)
            wait_until(lambda: count() >= sizes[step.number])

    return disturb


def test_scaling_moves_only_the_layers_that_change_owner(forked, tmp_path):
    train = starting_together(tmp_path, 3, trainer(12, Wide(6), scaling("job", {2: 2, 5: 5, 8: 3}), stages=3))
    result = elastic.run(train, workers=(1, 3), name="job", recovery="checkfree", deterministic=True)
    assert_identical(result.value[0], elastic.run(trainer(12, Wide(6)), deterministic=True).value[0])
    layouts = events_of(result, "layout")
    assert [sum(map(len, event["workers"])) for event in layouts] == [3, 2, 5, 3]
    assert not events_of(result, "layers lost") and not events_of(result, "aborted")
    # Weights and Adam's two moments.
    sizes = [3 * sum(p.nbytes for p in make().parameters()) for make in Wide(6).factories()]
    owned = [
        {
            (worker, layer)
            for stage, held in zip(e["layers"], e["workers"], strict=True)
            for worker in held
            for layer in stage
        }
        for e in layouts
    ]
    for before, after, event in zip(owned, owned[1:], layouts[1:], strict=False):
        moved = sum(healed["nbytes"] for healed in events_of(result, "healed") if healed["step"] == event["step"])
        needed = sum(sizes[layer] for _, layer in after - before)
        assert needed * 0.99 <= moved <= needed * 1.1


def test_a_drained_stage_hands_over_and_a_stopped_job_is_saved(forked, start, tmp_path):
    def pause(job, pipe, step, moment):
        if moment == "start" and step.number in (3, 6):
            wait_until((tmp_path / f"go {step.number}").exists)

    forked.nodes = {"node-a": 1, "node-b": 1}
    job = start(trainer(9, NOISY, pause, stages=2), workers=2, deterministic=True, checkpoint=tmp_path / "root")
    job.wait_for("step", step=2)
    status = job.status()
    assert status["steps_lost_if_node_dies"] == {"node-a": 1, "node-b": 1}
    assert status["recovery_if_node_dies"] == {"node-a": "exact", "node-b": "exact"}
    forked.drain_node("node-b")
    job.wait_for("draining")
    (tmp_path / "go 3").touch()
    assert job.wait_for("waiting")["durable"] == job.wait_for("worker retired")["step"] == 4
    forked.add_node("node-c", 1)
    job.wait_for("step", step=5)
    forked._post(Stop("a test"))
    job.wait_for("stopping")
    (tmp_path / "go 6").touch()
    with pytest.raises(waypost.JobStoppedError, match="at step 7; step 7 is saved"):
        job.result()
    assert not job.events("layers lost")
    result = elastic.run(trainer(9, NOISY), deterministic=True, checkpoint=tmp_path / "root")
    assert_identical(result.value[0], elastic.run(trainer(9, NOISY), deterministic=True).value[0])


def test_memory_decides_the_stages(forked):
    block = 4 * sum(p.nbytes for p in Block(inner=4096).parameters())
    result = elastic.run(trainer(1, Wide(6), memory=int(3.4 * block)), workers=3)
    assert events_of(result, "layout")[0]["layers"] == [[0, 1, 2], [3, 4], [5, 6, 7]]
    with pytest.raises(waypost.JobError, match=r"do not fit on 1 worker\(s\) of memory="):
        elastic.run(trainer(1, Wide(6), memory=3 * block))


def test_a_replica_that_differs_is_replaced(forked, tmp_path):
    def spoil(job, pipe, step, moment):
        if (job.rank, step.number, moment) == (3, 1, "between") and is_first(tmp_path, "spoil"):
            with torch.no_grad():
                pipe.layers[4].up.bias += 1

    result = elastic.run(trainer(4, NOISY, spoil, stages=2), workers=4, deterministic=True, compare_every=2)
    assert [event["layers"] for event in events_of(result, "replica differs")] == [[4]]
    assert_identical(result.value[0], elastic.run(trainer(4, NOISY), deterministic=True).value[0])


def test_a_loss_during_an_evaluation_or_after_a_break_is_no_hang(forked, tmp_path):
    def train(job):
        (inputs, targets), setup = data(), Setup(2)
        pipe = job.pipeline(setup.factories(), loss=setup.loss, optimizer=make_optimizer, stages=2)

        def die_once(name):
            if pipe.stage == 1 and is_first(tmp_path, name):
                os.kill(os.getpid(), signal.SIGKILL)

        for step in job.steps(100, samples=SAMPLES, global_batch=8, microbatch=4):
            with step:
                pipe.forward_backward(step, lambda indices: (inputs[indices], targets[indices]))
                step.commit()
                pipe.optimizer.step()
            if step.committed and step.number == 2:
                hook = nn.modules.module.register_module_forward_hook(lambda *_: die_once("evaluating"))
                job.log("held out", is_known=pipe.evaluate(held_out()) > 0)
                hook.remove()
            if step.committed and step.number == 5:
                break
        die_once("after the loop")
        return step.number

    result = elastic.run(train, workers=2, deterministic=True, checkpoint=tmp_path / "root")
    assert [event["fields"]["is_known"] for event in events_of(result, "user")] == [False, True, True]
    assert (result.value, result.step, waypost.open(tmp_path / "root").step) == (5, 6, 6)
    assert [event["to"] for event in events_of(result, "rolled back")] == [2]


def test_another_ranks_value_does_not_pass_for_the_lost_state_dict(forked):
    def train(job):
        value = trainer(1, Setup(2), stages=2)(job)
        return value if job.rank else os.kill(os.getpid(), signal.SIGKILL)

    # If the other rank has yet to hear that the gathering is over, it is the one to say so.
    with pytest.raises(waypost.JobError, match=r"rank 0 was lost with what pipe|lost after the last step"):
        elastic.run(train, workers=2)
