"""The guard rolls a loop back in place, and the run then equals a plain loop that leaves the same steps out."""

import os
import signal
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import waypost
from tests.elastic.rollbacks import (
    after,
    assert_left_out,
    both,
    plain,
    poisoned,
    rollbacks_of,
    spoil_moment,
    spoil_weight,
    trainer,
)
from tests.elastic.training import events_of, is_first
from waypost import elastic
from waypost.recovery.guard import from_lineage
from waypost.universal_format.run_listing import locate, read_run
from waypost.universal_format.storage import open_storage

NOT_FINITE = "non-finite state"
LAYOUTS = {"plain": (None, {"workers": 2}), "sharded": (fully_shard, {"workers": 4, "replica_size": 2})}


def history_in(root):
    return from_lineage(locate(open_storage(root))[1].manifest.lineage)


def steps_in(root):
    return [found.step for found in read_run(open_storage(root)).current]


@pytest.mark.parametrize(
    ("layout", "save_every", "loads", "to"),
    [("plain", None, True, 0), ("plain", 2, False, 4), ("sharded", 1000, False, 0), ("sharded", 2, True, 4)],
)
def test_weights_that_turn_to_nan_are_rolled_back_past_the_step_that_did_it(
    forked, tmp_path, layout, save_every, loads, to
):
    shard, options = LAYOUTS[layout]
    saving = {"checkpoint": tmp_path / "root", "save_every": save_every} if save_every else {}
    result = elastic.run(trainer(10, after(4, spoil_weight), loads=loads, shard=shard), **options, **saving)
    assert rollbacks_of(result) == [(to, NOT_FINITE, [4, 5])]
    assert_left_out(result, 10, [4])
    assert len(events_of(result, "worker started")) == options["workers"]
    assert not events_of(result, "worker at fault") and not events_of(result, "replica broken")
    if save_every:
        history = history_in(tmp_path / "root")
        assert [(found.start, found.stop) for found in history.left_out] == [(4, 5)] and len(history.losses) == 9


@pytest.mark.parametrize(("layout", "save_every"), [("plain", None), ("plain", 3), ("sharded", None)])
def test_an_infinite_second_moment_is_traced_to_its_step(forked, tmp_path, layout, save_every):
    shard, options = LAYOUTS[layout]
    saving = {"checkpoint": tmp_path / "root", "save_every": save_every} if save_every else {}
    result = elastic.run(trainer(9, after(4, spoil_moment), shard=shard), **options, **saving)
    assert [left_out for _, _, left_out in rollbacks_of(result)] == [None, [4, 5]]
    assert_left_out(result, 9, [4])


@pytest.mark.parametrize(
    ("layout", "spoil", "at"), [("plain", spoil_weight, 3), ("plain", spoil_moment, 7), ("sharded", spoil_moment, 7)]
)
def test_a_replica_that_alone_is_not_finite_is_healed(forked, tmp_path, layout, spoil, at):
    def spoil_writer(job):
        if job.rank == 0 and is_first(tmp_path, "spoil"):
            job.log("spoilt")
            spoil(job)

    (shard, options), root = LAYOUTS[layout], tmp_path / "root"
    result = elastic.run(trainer(8, after(at, spoil_writer), shard=shard), **options, checkpoint=root, save_every=2)
    assert [e["worker"] for e in events_of(result, "worker at fault")] == [events_of(result, "user")[0]["worker"]]
    assert not events_of(result, "rolled back") and read_run(open_storage(root)).choose().step == 8
    assert_left_out(result, 8, [])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_last_steps_may_be_left_out(forked, tmp_path, layout):
    shard, options = LAYOUTS[layout]
    train = trainer(9, poisoned(range(4, 9)), shard=shard, loads=True)
    result = elastic.run(train, **options, checkpoint=tmp_path / "root", save_every=2)
    assert rollbacks_of(result) == [(4, "bad steps", [4, 9])]
    assert_left_out(result, 9, range(4, 9))
    assert steps_in(tmp_path / "root") == [2, 4, 9]


def test_a_loop_that_is_left_by_break_on_a_bad_state_goes_on_in_new_workers(forked):
    disturb = both(after(4, spoil_moment), lambda job, step, moment: moment == "applied" and step.number >= 6)
    assert_left_out(elastic.run(trainer(99, disturb), workers=2), 7, [4])


def test_a_diverged_loss_goes_back_to_a_checkpoint_that_keep_would_have_deleted(forked, tmp_path):
    def blow_up(job):
        job.state["model"][2].bias.detach().add_(1000)

    options = {"checkpoint": tmp_path / "root", "save_every": 5, "checkpoint_options": {"keep": 1}}
    result = elastic.run(trainer(60, after(22, blow_up)), **options)
    ((to, cause, left_out),) = rollbacks_of(result)
    assert (cause, left_out[0]) == ("diverged", 22) and to > 0
    assert_left_out(result, 60, range(*left_out))
    assert steps_in(tmp_path / "root") == [60]


@pytest.mark.parametrize(("total", "error"), [(99, "even after 3 rollback"), (14, "no step since then has been good")])
def test_a_job_that_no_rollback_cures_saves_its_last_good_step_and_once_mended_has_all_steps(
    forked, tmp_path, total, error
):
    root = tmp_path / "root"
    options = {"checkpoint": root, "save_every": 4}
    with pytest.raises(waypost.JobError, match=rf"diverged at step .*{error}.*step 6 is saved"):
        elastic.run(trainer(total, poisoned(range(6, 99))), **options)
    saved = {name: tensor.numpy() for name, tensor in waypost.load(root)["model"].items()}
    torch.testing.assert_close(saved, plain(range(6)), atol=2e-5, rtol=0)
    assert history_in(root).place is None
    assert_left_out(elastic.run(trainer(14), **options), 14, ())


@pytest.mark.parametrize("total", [3, 5])
def test_a_short_run_without_a_good_step_is_no_success(forked, tmp_path, total):
    with pytest.raises(waypost.JobError, match="no step has been good"):
        elastic.run(trainer(total, poisoned(range(total))), checkpoint=tmp_path / "root", save_every=2)
    assert_left_out(elastic.run(trainer(total), checkpoint=tmp_path / "root"), total, ())


def test_the_shards_on_one_node_share_the_room_for_copies(forked):
    def train(job):
        from waypost.elastic.data_parallel import copies

        limits = []
        copies.headroom, copies.copy_of = lambda: (2400, ""), lambda _, __, limit: limits.append(limit)
        trainer(1, shard=fully_shard)(job)
        return limits

    assert {*elastic.run(train, workers=2, replica_size=2).value} == {2400 // 12 // 2}


def test_with_no_room_for_a_copy_and_no_root_the_job_stops(forked):
    def train(job):
        from waypost.elastic.data_parallel import copies

        copies.headroom = lambda: (100, "the machine's memory")
        trainer(9, after(4, spoil_weight))(job)

    with pytest.raises(waypost.JobError, match=r"diverged at step 4: .*no earlier state") as caught:
        elastic.run(train)
    assert len(events_of(caught.value, "no room for a copy")) == 1


@pytest.mark.parametrize(("layout", "call"), [("plain", "_survey"), ("plain", "_restore"), ("sharded", "_restore")])
def test_a_worker_may_be_lost_in_a_rollback(forked, tmp_path, layout, call):
    def doom(job):
        if job.rank == 0 and is_first(tmp_path, "kill"):
            setattr(job._context.loop, call, lambda *_: os.kill(os.getpid(), signal.SIGKILL))

    shard, options = LAYOUTS[layout]
    result = elastic.run(trainer(8, both(after(2, doom), after(4, spoil_weight)), shard=shard), **options)
    assert len(events_of(result, "worker lost")) == 1 and len(rollbacks_of(result)) == 1
    assert_left_out(result, 8, [4])


def test_a_run_whose_first_checkpoint_is_in_the_trouble_resumes_as_if_it_had_not_stopped(forked, tmp_path):
    options = {"checkpoint": tmp_path / "root", "save_every": 1000}
    elastic.run(trainer(7, poisoned(range(4, 9))), **options)
    result = elastic.run(trainer(12, poisoned(range(4, 9))), **options)
    assert rollbacks_of(result) == [(0, "bad steps", [4, 9])]
    assert_left_out(result, 12, range(4, 9))
    assert 7 not in steps_in(tmp_path / "root")


def test_resume_step_is_not_carried_out_again_after_a_rollback(forked, tmp_path):
    options = {"checkpoint": tmp_path / "root", "save_every": 2}
    elastic.run(trainer(6), **options)
    assert_left_out(elastic.run(trainer(8, after(4, spoil_weight)), resume_step=2, **options), 8, [4])
    result = elastic.run(trainer(9), resume_step=2, **options)
    assert [event["step"] for event in events_of(result, "step")] == [8]
    assert_left_out(result, 9, [4])


def test_a_long_run_goes_back_to_a_recent_copy_and_keeps_only_two(forked, monkeypatch):
    def count_copies(job, step, moment):
        assert len(job._context.loop.copies._copies) <= 2

    monkeypatch.setattr("waypost.elastic.controller.copies._TIMES_THE_COPY", 0)
    result = elastic.run(trainer(272, both(count_copies, after(270, spoil_weight))))
    assert rollbacks_of(result) == [(256, NOT_FINITE, [270, 271])]
    assert_left_out(result, 272, [270])


def test_harder_data_is_trained_on_after_all(forked, tmp_path):
    train = trainer(60, loads=True, offset=lambda number: 30 * (number >= 30))
    result = elastic.run(train, checkpoint=tmp_path / "root", save_every=7)
    assert [cause for _, cause, _ in rollbacks_of(result)] == ["diverged", "harder data"]
    assert_left_out(result, 60, [])


def test_a_rollback_on_s3_with_sums_between_the_steps(forked, s3_root):
    def evaluate(job, step, moment):
        if moment == "applied":
            assert job.sum(lambda item: item * step.number, range(5)) == 10 * step.number

    result = elastic.run(
        trainer(11, both(poisoned(range(3, 8)), evaluate)), workers=2, checkpoint=s3_root, save_every=2
    )
    assert rollbacks_of(result) == [(2, "bad steps", [3, 8])]
    assert_left_out(result, 11, range(3, 8))
    assert 4 not in steps_in(s3_root) and history_in(s3_root).totals["rollback"] == 1


def read_numbers(shard):
    return (torch.tensor([int(shard) + row / 20]) for row in range(15))


@pytest.mark.parametrize("has_root", [False, True])
def test_every_kind_of_state_goes_back_to_the_bit_and_a_stream_goes_past_the_step(forked, tmp_path, has_root):
    """The truth is a run in which that step is skipped, and nothing is restored."""

    def train(job, is_spoilt):
        model = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
        model[3].bias.requires_grad_(False)
        optimizer, average = torch.optim.Adam(model.parameters(), 1e-2), torch.optim.swa_utils.AveragedModel(model)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
        job.track(model=model, optimizer=optimizer, average=average, scaler=scaler, plateau=plateau, seen={})
        loader = waypost.DataLoader(waypost.Shards(["0", "1"], read_numbers), global_batch=8, num_workers=1)
        for step in job.steps(12, microbatch=2, data=loader):
            with step:
                for batch in step.microbatches():
                    loss = model(batch).square().mean() * (torch.nan if step.number == 6 and not is_spoilt else 1)
                    scaler.scale(loss).backward()
                    step.record(loss=loss, mean=batch.mean())
                step.commit()
                scaler.step(optimizer)
                scaler.update()
                average.update_parameters(model)
                plateau.step(step.metrics["loss"])
                job.state["seen"][f"step {step.number}"] = step.metrics["mean"]
                if step.number == 5:
                    model[3].bias.requires_grad_(True)
                if step.number == 6:
                    spoil_weight(job)
        return model.state_dict() | average.state_dict() | job.state["seen"] | {"scale": scaler.get_scale()}

    saving = {"checkpoint": tmp_path / "root", "save_every": 4} if has_root else {}
    result = elastic.run(partial(train, is_spoilt=True), workers=2, deterministic=True, **saving)
    assert rollbacks_of(result) == [(4 * has_root, NOT_FINITE, [6, 7])]
    truth = elastic.run(partial(train, is_spoilt=False), deterministic=True)
    torch.testing.assert_close(result.value, truth.value, atol=0, rtol=0)
