"""Sharded replicas train as one plain process does."""

import functools

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

import waypost
from tests.elastic.replicas import model as small
from tests.elastic.replicas.model import assert_close, fsdp, fsdp_and_tp, plain, tp, trainer
from tests.elastic.training import assert_identical, events_of
from waypost import elastic

STEPS = 6


@pytest.mark.parametrize(
    ("shard", "workers", "size", "counts"),
    [(fsdp, 4, 2, False), (fsdp, 4, 2, True), (fsdp, 2, 1, False), (tp, 4, 2, True), (fsdp_and_tp, 4, 4, True)],
)
def test_weights_and_losses_are_those_of_one_process(forked, shard, workers, size, counts):
    result = elastic.run(trainer(STEPS, shard, counts=counts), workers=workers, replica_size=size, compare_every=2)
    weights, losses = plain(STEPS)
    assert_close(result.value, weights)
    assert [event["metrics"]["loss"] for event in events_of(result, "step")] == pytest.approx(losses, rel=1e-4)
    assert not events_of(result, "replica differs")


def test_dropout_is_that_of_the_loop_without_shards(forked):
    sharded = elastic.run(trainer(STEPS, dropout=0.3, batch=24), workers=4, replica_size=2)
    assert_close(sharded.value, elastic.run(trainer(STEPS, None, dropout=0.3, batch=24)).value)


def test_mixed_precision_has_the_same_bits_at_any_number_of_replicas_and_through_a_resume(forked, tmp_path):
    shard = functools.partial(fsdp, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    options = {"replica_size": 2, "deterministic": True}
    alone = elastic.run(trainer(STEPS, shard, dropout=0.2), workers=2, **options).value
    elastic.run(trainer(3, shard, dropout=0.2), workers=6, checkpoint=tmp_path / "root", **options)
    resumed = elastic.run(trainer(STEPS, shard, dropout=0.2), workers=4, checkpoint=tmp_path / "root", **options)
    assert [event["step"] for event in events_of(resumed, "step")] == [3, 4, 5]
    assert_identical(resumed.value, alone)


def test_a_checkpoint_resumes_in_any_layout(forked, tmp_path, memory_left):
    root = tmp_path / "root"
    elastic.run(trainer(2), workers=2, replica_size=2, checkpoint=root)
    elastic.run(trainer(4, None), checkpoint=root)
    result = elastic.run(trainer(STEPS, tp), workers=2, replica_size=2, checkpoint=root)
    assert len(events_of(result, "step")) == 2
    loaded = small.build()
    waypost.load(root, into={"model": loaded}, strict=False)
    assert_identical(small.weights_of(loaded), result.value)
    assert_close(result.value, plain(STEPS)[0])
    assert not memory_left()


def test_the_programs_own_checkpoints_are_no_part_of_the_jobs(forked, tmp_path):
    def save(job, step, moment):
        if (step.number, moment, job.replica) == (1, "between", 0):
            with waypost.Checkpointer(tmp_path / "own", job.state) as own:
                own.snapshot(100, block=True).wait()
        if (step.number, moment, job.replica) == (STEPS - 1, "between", 1):
            waypost.save(job.checkpoint, {"export": job.state["model"]}, step=100)

    root = tmp_path / "root"
    result = elastic.run(trainer(STEPS, fsdp, save), workers=4, replica_size=2, checkpoint=root, save_every=2)
    assert not events_of(result, "save failed") and 100 not in [e["step"] for e in events_of(result, "snapshot")]
    for name, step in (("model", None), ("export", 100)):
        assert_identical({key: t.numpy() for key, t in waypost.load(root, step=step)[name].items()}, result.value)
