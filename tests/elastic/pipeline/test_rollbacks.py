"""The guard's rollbacks in a pipeline, against a plain loop that leaves the same steps out."""

import pytest
import torch

import waypost
from tests.elastic.pipeline.faults import Poisoned, both, leaving_out, spoiling
from tests.elastic.pipeline.model import Setup, killing, starting_together, trainer
from tests.elastic.training import assert_identical, events_of, is_first, logged, wait_until
from waypost import elastic
from waypost.elastic.pipeline import layer_mover
from waypost.recovery.guard import from_lineage
from waypost.universal_format.run_listing import locate, read_run
from waypost.universal_format.storage import open_storage

SETUP = Setup(2, is_tied=True)


def rollbacks_of(result):
    return [(event["cause"], event.get("left_out")) for event in events_of(result, "rolled back") if "cause" in event]


def assert_left_out(result, steps, left_out, setup=SETUP):
    torch.testing.assert_close(result.value[0], leaving_out(steps, setup, left_out))


def guard_of(root):
    return from_lineage(locate(open_storage(str(root)))[1].manifest.lineage)


@pytest.mark.parametrize(
    ("at", "what", "options"),
    [
        (5, "weights", {"workers": 2}),
        # No loss shows these. One is found by a snapshot's check, and one at the end, with only the guard's own copy.
        (5, "moment", {"workers": 2}),
        (6, "moment", {"workers": 1}),
        (8, "weights", {"workers": 2, "recovery": "checkfree"}),
    ],
)
def test_a_state_that_is_not_finite_costs_only_the_step_that_made_it(forked, at, what, options):
    result = elastic.run(trainer(9, SETUP, spoiling(at, what=what), stages=2), **options)
    assert rollbacks_of(result)[-1] == ("non-finite state", [at, at + 1])
    assert_left_out(result, 9, {at})


def test_one_replica_that_is_not_finite_is_healed_and_named(forked, tmp_path):
    disturb = spoiling(2, layer=1, only_on=lambda job: job.rank == 0 and is_first(tmp_path, "fault"))
    train = starting_together(tmp_path, 3, trainer(6, SETUP, disturb, stages=1))
    result = elastic.run(train, workers=3)
    assert not events_of(result, "rolled back") and not events_of(result, "step skipped")
    assert [event["worker"] for event in events_of(result, "worker at fault")] == events_of(result, "layout")[0][
        "workers"
    ][0][:1]
    assert_left_out(result, 6, ())


def test_a_streak_of_bad_batches_is_left_out_and_stays_so_after_a_resume(forked, tmp_path):
    setup, root = Poisoned(2, is_tied=True, steps=(3, 4, 5, 6, 7)), tmp_path / "root"
    options = {"workers": 1, "checkpoint": root, "save_every": 2, "checkpoint_options": {"keep": 2}}
    result = elastic.run(trainer(10, setup), **options)
    assert rollbacks_of(result) == [("bad steps", [3, 8])]
    assert len(read_run(open_storage(str(root))).checkpoints) == 2, "what was held for the guard has gone"
    before = guard_of(root)
    result = elastic.run(trainer(12, setup, stages=2), **options | {"workers": 2})
    assert_left_out(result, 12, range(3, 8))
    after = guard_of(root)
    assert (after.left_out, after.events, after.losses[:-2]) == (before.left_out, before.events, before.losses)


def test_a_stage_that_is_lost_with_the_snapshots_rolls_back_from_the_root(forked, tmp_path):
    """Only the guard has snapshots here, and those of the lost worker go with it. Nothing is averaged from NaN."""
    setup = Setup(3)
    disturb = both(spoiling(5, layer=1), killing(tmp_path, (5, "between", [1])))
    options = {"checkpoint": tmp_path / "root", "save_every": 2, "recovery": "checkfree"}
    result = elastic.run(trainer(8, setup, disturb, stages=3), workers=3, **options)
    assert not events_of(result, "recovered")
    assert_left_out(result, 8, {5}, setup)


def test_a_loss_just_after_a_rollback_takes_no_copy_from_the_trouble(forked, tmp_path):
    setup = Poisoned(2, is_tied=True, steps=(3, 4, 5, 6, 7))
    train = trainer(11, setup, killing(tmp_path, (8, "forward", [1])), stages=2)
    assert_left_out(elastic.run(train, workers=2), 11, range(3, 8))


def test_workers_that_leave_during_the_trouble_pass_their_snapshots_on(forked, start, tmp_path):
    def wait_for_the_drain(job, pipe, step, moment):
        if (step.number, moment) == (6, "start"):
            wait_until((tmp_path / "drained").exists)

    setup, forked.nodes = Poisoned(2, is_tied=True, steps=(4, 5, 6, 7, 8)), {"node-a": 2}
    job = start(trainer(11, setup, wait_for_the_drain, stages=2), workers=2)
    job.wait_for("step skipped", step=5)
    forked.drain_node("node-a")
    job.wait_for("draining")
    forked.add_node("node-b", 2)
    (tmp_path / "drained").touch()
    result = job.result()
    (rollback,) = events_of(result, "rolled back")
    assert (rollback["to"], rollback["left_out"]) == (4, [4, 9]) and len(events_of(result, "worker retired")) == 2
    assert_left_out(result, 11, range(4, 9))


def test_a_job_that_is_cut_off_in_a_rollback_resumes_to_the_same_bits(forked, tmp_path):
    def die_before_any_save(job, pipe, step, moment):
        if moment == "start" and (tmp_path / "spoilt").exists() and step.number < 6:
            raise waypost.UsageError("cut off")
        if (step.number, moment) == (6, "start"):
            (tmp_path / "spoilt").touch()

    options = {"workers": 2, "deterministic": True, "checkpoint": tmp_path / "root", "save_every": 3}
    with pytest.raises(waypost.JobError, match="cut off"):
        elastic.run(trainer(9, SETUP, both(spoiling(5), die_before_any_save), stages=2), **options)
    result = elastic.run(trainer(9, SETUP, spoiling(5), stages=2), **options)
    whole = elastic.run(trainer(9, SETUP, spoiling(5)), deterministic=True)
    assert_identical(result.value[0], whole.value[0])
    assert [(one.start, one.stop) for one in guard_of(tmp_path / "root").left_out] == [(5, 6)]


def test_a_run_that_no_rollback_cures_stops_with_its_last_good_step_saved(forked, tmp_path):
    disturb, root = both(*map(spoiling, range(4, 20))), tmp_path / "root"
    with pytest.raises(waypost.JobError, match=r"has diverged at step \d+.*after 1 rollback"):
        elastic.run(
            trainer(20, SETUP, disturb, stages=2), workers=2, checkpoint=root, guard=waypost.Guard(max_rollbacks=1)
        )
    saved = {name: tensor.numpy() for name, tensor in waypost.load(root)["model"].items()}
    torch.testing.assert_close(saved, leaving_out(4, SETUP, ()))


def test_a_slow_divergence_goes_back_to_a_snapshot_that_newer_ones_have_not_displaced(forked):
    """One update scrambles the weights. The loss must stay high for 16 steps, in which a snapshot is taken at each."""

    def scramble(job, pipe, step, moment):
        if (step.number, moment) == (40, "between"):
            for weight in (weight for layer in pipe.layers.values() for weight in layer.parameters()):
                weight.data.mul_(-3)

    result = elastic.run(trainer(62, SETUP, scramble, stages=2), workers=2, snapshot_every=1)
    ((cause, (start, stop)),) = rollbacks_of(result)
    assert (cause, start) == ("diverged", 40)
    torch.testing.assert_close(result.value[0], leaving_out(62, SETUP, range(start, stop)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("recovery", ["exact", "checkfree"])
def test_with_little_memory_the_guard_holds_no_snapshot_of_its_own(forked, recovery):
    def count(job, pipe, step, moment):
        if (step.number, moment) == (5, "start"):
            job.log("held", steps=sorted({step for _, (step, _) in job._context.loop.stage.mover._snapshots}))

    def train(job):
        """There would be room for any one of the node's three workers, but not for all."""

        def headroom():
            layers = job._context.loop.layers
            return 5 * sum(map(layers.nbytes, layers.own)), "a test"

        layer_mover.headroom = headroom
        return trainer(6, SETUP, count, stages=3)(job)

    result = elastic.run(train, workers=3, recovery=recovery)
    assert events_of(result, "no room for a copy")
    assert [seen["steps"] for seen in logged(result, "held")] == [[4] if recovery == "exact" else []] * 3
