"""Bad steps in sharded replicas, whose ranks have mixed their gradients before the replicas are compared."""

import pytest
import torch

from tests.elastic.replicas.model import fsdp, tp, trainer
from tests.elastic.test_bad_steps import NAN, named, steps_of
from tests.elastic.training import assert_identical, events_of, is_first
from waypost import elastic

STEPS, OPTIONS = 6, {"replica_size": 2, "deterministic": True}


def spoiling(shard, is_bad, by=NAN):
    """A trainer whose backward pass goes wrong, so that no loss shows it. `is_bad` is asked for each microbatch."""
    now = {}

    def hooked(model, mesh):
        shard(model, mesh)

        def after(_module, _inputs, output):
            if output.requires_grad:
                output.register_hook(lambda gradient: gradient * by if now["bad"] else gradient)

        model[3].register_forward_hook(after)

    def disturb(job, step, moment):
        now["bad"] = moment == "forward" and is_bad(job, step)

    return trainer(STEPS, hooked, disturb)


@pytest.mark.parametrize("by", [NAN, 1e6])
def test_the_rank_that_a_bad_gradient_came_from_is_named_and_then_replaced(forked, tmp_path, by):
    train = spoiling(
        fsdp, lambda job, step: job.worker == 3 and step.number in (2, 4) and is_first(tmp_path, step.number), by
    )
    result = elastic.run(train, workers=4, **OPTIONS)
    assert_identical(result.value, elastic.run(trainer(STEPS), workers=2, guard=False, **OPTIONS).value)
    assert named(result) == [(2, 3, 1), (4, 3, 2)]
    assert [event["worker"] for event in events_of(result, "worker retired")] == [3]


def test_a_program_that_fails_on_one_rank_loses_no_batch_and_its_partner_is_never_named(forked):
    result = elastic.run(
        spoiling(fsdp, lambda job, step: job.rank == 3 and step.number in (2, 3)), workers=4, **OPTIONS
    )
    assert_identical(result.value, elastic.run(trainer(STEPS), workers=2, guard=False, **OPTIONS).value)
    assert [event["rank"] for event in events_of(result, "worker at fault")] == [3, 3]


def test_under_tensor_parallelism_the_replica_is_named(forked, tmp_path):
    train = spoiling(tp, lambda job, step: (job.rank, step.number) == (3, 2) and is_first(tmp_path, "fault"))
    result = elastic.run(train, workers=4, **OPTIONS)
    assert_identical(result.value, elastic.run(trainer(STEPS, tp), workers=2, guard=False, **OPTIONS).value)
    assert [event["rank"] for event in events_of(result, "worker at fault")] == [2, 3]
    assert all(len(event["among"]) == 2 for event in events_of(result, "worker at fault"))


@pytest.mark.parametrize("workers", [2, 4])
def test_a_bad_batch_is_skipped_also_as_the_last(forked, tmp_path, workers):
    root = tmp_path / "root"
    result = elastic.run(spoiling(fsdp, lambda _, step: step.number == 5), workers=workers, checkpoint=root, **OPTIONS)
    assert_identical(result.value, elastic.run(trainer(5), workers=2, guard=False, **OPTIONS).value)
    assert steps_of(result, "step skipped") == [5] and steps_of(result, "saved")[-1] == 6 and not named(result)


def test_a_bad_shard_is_healed(forked, tmp_path):
    def disturb(job, step, moment):
        if (job.rank, step.number, moment) == (1, 2, "between"):
            job.state["model"][1].up.weight.to_local().data.fill_(torch.nan)
            job.log("spoiled", worker=job.worker)

    result = elastic.run(trainer(STEPS, fsdp, disturb, evaluates=False), workers=4, **OPTIONS)
    assert_identical(result.value, elastic.run(trainer(STEPS), workers=2, guard=False, **OPTIONS).value)
    (spoiled,) = (event["fields"]["worker"] for event in events_of(result, "user") if event["name"] == "spoiled")
    assert named(result) == [(3, spoiled, 1)] and not events_of(result, "worker retired")
