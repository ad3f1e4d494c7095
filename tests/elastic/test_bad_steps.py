"""A bad step is done again on other workers, and then committed or skipped. Real workers, against undisturbed runs."""

import os
import signal

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import waypost
from tests.elastic.replicas.model import whole
from tests.elastic.test_loaded_batches import streamed
from tests.elastic.training import assert_identical, build, data, events_of, is_first, logged
from waypost import elastic
from waypost.elastic.data_parallel.reducers import Reducer

STEPS, NAN = 8, float("nan")


def trainer(factor=lambda job, step, indices: 1, *, batch=30, records="loss", left_out=(), loader=False, steps=STEPS):
    """Each microbatch's input is multiplied by a `factor` that is NaN, which spoils BatchNorm, or else its loss."""

    def train(job):
        (model, optimizer, scheduler), (inputs, targets) = build(), data()
        job.track(model=model, optimizer=optimizer, scheduler=scheduler, begun=[])
        if loader:
            source = {"data": waypost.DataLoader(range(100), global_batch=batch)}
        else:
            source = {"samples": 100, "global_batch": batch, "shuffle": False}
        for step in job.steps(steps, microbatch=4, **source):
            job.state["begun"].append(step.number)
            with step:
                optimizer.zero_grad()
                for indices in step.microbatches():
                    by = factor(job, step, [*map(int, indices)])
                    model.train(step.number not in left_out)
                    loss = by * nn.functional.mse_loss(model(inputs[indices] * (1 + 0 * by)), targets[indices])
                    loss.backward()
                    step.record(**{records: loss}, accuracy=NAN if records == "other" else 1)
                step.commit()
                if step.number not in left_out:
                    optimizer.step()
                    scheduler.step()
        assert job.state["begun"] == [*range(steps)]
        return {name: tensor.numpy() for name, tensor in model.state_dict().items()}

    return train


def undisturbed(**options):
    return elastic.run(trainer(**options), deterministic=True, guard=False).value


def once(folder, *faults, by=NAN):
    """Each fault is a worker and a step."""

    def factor(job, step, _):
        return by if (job.worker, step.number) in faults and is_first(folder, (job.worker, step.number)) else 1

    return factor


def poisoned(sample, number):
    return lambda _, step, indices: NAN if step.number == number and indices[0] == sample else 1


def named(result):
    return [(event["step"], event["worker"], event["count"]) for event in events_of(result, "worker at fault")]


def steps_of(result, kind):
    return [event["step"] for event in events_of(result, kind)]


@pytest.fixture
def expected(forked):
    return undisturbed()


@pytest.mark.parametrize(("by", "records", "cause"), [(NAN, "loss", "non-finite"), (1e6, "other", "spike")])
def test_a_passing_fault_is_named_and_leaves_no_trace(expected, tmp_path, by, records, cause):
    train = trainer(once(tmp_path, (0, 2), (2, 7), by=by), records=records)
    result = elastic.run(train, workers=3, deterministic=True)
    assert_identical(result.value, expected)
    assert named(result) == [(2, 0, 1), (7, 2, 1)]
    assert [(event["step"], event["cause"]) for event in events_of(result, "step vetoed")] == [(2, cause), (7, cause)]
    assert steps_of(result, "step") == [*range(STEPS)] and len(events_of(result, "formed")) == 1


def test_a_repeat_replaces_the_worker_and_keeps_its_node_out(forked, expected, tmp_path):
    forked.nodes = {"node-a": 4, "node-b": 4}
    options = {"deterministic": True, "checkpoint": tmp_path / "root", "save_every": 100}
    result = elastic.run(trainer(once(tmp_path, (0, 2), (0, 5))), workers=2, **options)
    assert_identical(result.value, expected)
    assert named(result) == [(2, 0, 1), (5, 0, 2)]
    assert [event["node"] for event in events_of(result, "node excluded")] == ["node-a"]
    assert [event["node"] for event in events_of(result, "worker started") if event["worker"] == 2] == ["node-b"]
    assert 0 not in {event["worker"] for event in events_of(result, "saved")}


def test_two_workers_that_are_always_bad_are_replaced_on_the_only_node(expected):
    train = trainer(lambda job, step, _: NAN if job.worker < 2 and step.number >= 3 else 1)
    result = elastic.run(train, workers=3, deterministic=True)
    assert_identical(result.value, expected)
    assert {worker for _, worker, _ in named(result)} == {0, 1}
    assert not events_of(result, "step skipped") and not events_of(result, "node excluded")


@pytest.mark.parametrize(("workers", "batch"), [(1, 30), (3, 4)])
def test_a_fault_is_named_with_one_worker_or_one_microbatch(forked, tmp_path, workers, batch):
    result = elastic.run(trainer(once(tmp_path, (0, 2)), batch=batch), workers=workers, deterministic=True)
    assert_identical(result.value, undisturbed(batch=batch))
    assert named(result) == [(2, 0, 1)]


def test_bad_batches_are_skipped_and_saved_past_also_at_the_end(forked, tmp_path):
    def factor(job, step, indices):
        return poisoned(72, 2)(job, step, indices) * poisoned(10, 7)(job, step, indices)

    options = {"deterministic": True, "checkpoint": tmp_path / "root", "save_every": 3}
    result, expected = elastic.run(trainer(factor), workers=3, **options), undisturbed(left_out={2, 7})
    assert_identical(result.value, expected)
    first, last = events_of(result, "step skipped")
    assert (first["step"], first["microbatches"], last["step"]) == (2, [3, 4, 5], 7)
    assert "positions 60:90" in first["samples"] and not named(result)
    assert {3, 8} <= {*steps_of(result, "saved")}
    assert_identical(elastic.run(trainer(), **options).value, expected)


def test_a_loader_moves_on_past_a_bad_batch_at_the_turn_of_an_epoch_despite_a_bad_worker(forked):
    def factor(job, step, indices):
        return NAN if step.number == 4 and (job.worker == 1 or 50 in indices or 51 in indices) else 1

    def whole(job, step, indices):
        return NAN if step.number == 2 else factor(job, step, indices)

    options = {"loader": True, "batch": 100}
    result = elastic.run(trainer(whole, **options), workers=2, deterministic=True)
    assert_identical(result.value, undisturbed(left_out={2, 4}, **options))
    assert steps_of(result, "step skipped") == [2, 4] and "epoch 2" in events_of(result, "step skipped")[0]["samples"]
    assert {worker for _, worker, _ in named(result)} <= {1}


@pytest.mark.parametrize("skips", [False, True])
def test_a_spike_that_repeats_is_committed_with_its_usual_bits_unless_spikes_are_skipped(forked, skips):
    def factor(_, step, indices):
        return 1e4 if (step.number, indices[0]) == (4, 24) else 1

    options = {"workers": 3, "balance": False}
    result = elastic.run(trainer(factor), guard=waypost.Guard(skip_spikes=skips), **options)
    assert_identical(
        result.value, elastic.run(trainer(factor, left_out={4} if skips else ()), guard=False, **options).value
    )
    assert {*steps_of(result, "step vetoed")} == {4} and not named(result)
    assert steps_of(result, "step skipped") == [4] * skips


def test_a_program_with_randomness_of_its_own_gets_no_worker_named(forked, tmp_path):
    def factor(job, step, indices):
        return (1 + os.urandom(1)[0] / 256) * once(tmp_path, (1, 2), (1, 4), (1, 6))(job, step, indices)

    result = elastic.run(trainer(factor), workers=3)
    assert {*steps_of(result, "step vetoed")} == {2, 4, 6}
    assert not named(result) and len(events_of(result, "formed")) == 1


@pytest.mark.parametrize(("workers", "rank"), [(2, 0), (3, 1)])
def test_a_program_that_fails_on_one_rank_loses_no_batch_and_has_few_workers_replaced(expected, workers, rank):
    train = trainer(lambda job, step, _: NAN if step.number >= 3 and job.rank == rank else 1)
    result = elastic.run(train, workers=workers, deterministic=True)
    assert_identical(result.value, expected)
    assert len(events_of(result, "worker retired")) == 2 and steps_of(result, "replacing has not helped") == [3]


def test_a_large_fault_in_the_first_step_is_named(expected, tmp_path):
    result = elastic.run(trainer(once(tmp_path, (1, 0), by=1e9)), workers=2, deterministic=True)
    assert_identical(result.value, expected)
    assert named(result) == [(0, 1, 1)]


@pytest.mark.parametrize("options", [{"workers": 3}, {"workers": 4, "replica_size": 2}])
def test_the_nan_loss_of_a_masked_microbatch_is_no_bad_step_but_any_other_is(forked, options):
    def train(job):
        torch.manual_seed(0)
        model, inputs, labels = nn.Linear(4, 3), torch.randn(72, 4), torch.randint(3, (72,))
        labels[12:16] = labels[32:36] = labels[48:60] = -100
        if "replica_size" in options:
            fully_shard(model, mesh=job.mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        job.track(model=model, optimizer=optimizer)
        for step in job.steps(6, samples=72, global_batch=12, microbatch=4, shuffle=False):
            with step:
                for indices in step.microbatches():
                    loss = nn.functional.cross_entropy(model(inputs[indices]), labels[indices])
                    loss.backward()
                    step.record(loss=loss + (NAN if step.number == 5 else 0))
                step.commit()
                if step.number < 5:
                    optimizer.step()
        return {name: whole(tensor).numpy() for name, tensor in model.state_dict().items()}

    result = elastic.run(train, **options)
    assert_identical(result.value, elastic.run(train, guard=False, **options).value)
    assert steps_of(result, "step skipped") == [5] and {*steps_of(result, "step vetoed")} == {1, 5}
    assert not named(result)


@pytest.mark.parametrize("value", [NAN, 1e9])
def test_bad_weights_on_the_first_of_two_replicas_are_healed(expected, tmp_path, value):
    def factor(job, step, _):
        if (job.worker, step.number) == (0, 3) and is_first(tmp_path, "weights"):
            job.state["model"][4].bias.data.fill_(value)
        return 1

    result = elastic.run(trainer(factor), workers=2, deterministic=True)
    assert_identical(result.value, expected)
    assert named(result) == [(3, 0, 1)] and not events_of(result, "worker retired")


def test_a_bad_value_from_the_reduction_is_not_committed(expected, tmp_path):
    def factor(job, step, _):
        if (
            step.number in (2, 5)
            and (job.worker == 1 or step.number == 5)
            and is_first(tmp_path, (job.worker, step.number))
        ):
            norms = Reducer.norms

            def spoiled(reducer):
                Reducer.norms = norms
                reducer._flats[0][0] = NAN
                return norms(reducer)

            Reducer.norms = spoiled
        return 1

    result = elastic.run(trainer(factor), workers=3, deterministic=True)
    assert_identical(result.value, expected)
    assert [event["cause"] for event in events_of(result, "step vetoed")] == ["reduction", "non-finite"]
    assert named(result) == [(2, 1, 1)]


def test_a_worker_that_is_lost_between_the_tries_costs_nothing(expected, tmp_path):
    def factor(job, step, indices):
        if (job.worker, step.number, indices[0]) == (2, 3, 90):  # which it has only in the second try
            os.kill(os.getpid(), signal.SIGKILL)
        return once(tmp_path, (1, 3))(job, step, indices)

    result = elastic.run(trainer(factor), workers=3, deterministic=True)
    assert_identical(result.value, expected)
    assert len(events_of(result, "worker lost")) == 1 and named(result) == [(3, 1, 1)]


def test_sums_around_a_step_work_in_each_try_and_the_norm_is_that_of_the_mean(forked):
    def train(job):
        model = nn.Linear(3, 1, bias=False)
        job.track(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.0), scaler=torch.amp.GradScaler("cpu"))
        for step in job.steps(4, samples=8, global_batch=8, microbatch=2):
            before = job.sum(float, range(5))
            with step:
                count = 0
                for indices in step.microbatches():
                    loss = model(torch.full((len(indices), 3), (1.0, 1e3, NAN, 1.0)[step.number])).sum()
                    job.state["scaler"].scale(loss).backward()
                    step.record(train_loss=loss * 0)
                    count += len(indices)
                step.commit(count)
                model.zero_grad()
            if job.sum(float, range(5)) == before == 10 and job.rank == 0:
                job.log("after", number=step.number, committed=step.committed)

    result = elastic.run(train, workers=2)
    tries = [(fields["number"], fields["committed"]) for fields in logged(result, "after")]
    assert tries == [(0, True), (1, False), (1, True), (2, False), (2, False), (3, True)]
    assert events_of(result, "step vetoed")[0]["grad_norm"] == pytest.approx(1e3 * 3**0.5)


def test_guard_is_checked():
    with pytest.raises(waypost.UsageError, match="guard must be"):
        elastic.run(print, guard="on")
    with pytest.raises(waypost.UsageError, match="in restart mode give it to"):
        elastic.run(print, mode="restart", guard=waypost.Guard())


def test_a_stream_gives_other_shares_for_a_second_try_and_goes_on_after_a_skip(forked, tmp_path):
    def train(factor, left_out=()):
        def run(job):
            job.track(
                model=(model := nn.Linear(8, 1)), optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1))
            )
            for step in job.steps(STEPS, data=streamed(), microbatch=3):
                with step:
                    optimizer.zero_grad()
                    for batch in step.microbatches():
                        loss = nn.functional.mse_loss(model(batch["inputs"]), batch["target"])
                        (loss * factor(job, step, None)).backward()
                    step.commit()
                    if step.number not in left_out:
                        optimizer.step()
            return {name: tensor.numpy() for name, tensor in model.state_dict().items()}

        return run

    def factor(job, step, _):
        return NAN if step.number in (3, 4) else once(tmp_path, (1, 1))(job, step, _)

    result = elastic.run(train(factor), workers=3, deterministic=True)
    assert_identical(result.value, elastic.run(train(lambda *_: 1, (3, 4)), deterministic=True, guard=False).value)
    assert steps_of(result, "step skipped") == [3, 4] and named(result) == [(1, 1, 1)]


@pytest.mark.parametrize("is_fault", [False, True])
def test_overflows_that_keep_coming_from_one_worker_are_checked_before_they_ruin_the_scale(forked, is_fault):
    def train(job):
        model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu", init_scale=1024)
        job.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1)), scaler=scaler)
        for step in job.steps(STEPS, samples=3, global_batch=3, microbatch=1, shuffle=False):
            with step:
                optimizer.zero_grad()
                for (index,) in step.microbatches():
                    step.record(loss=(loss := model(torch.ones(1)).square().sum()))
                    overflows = job.worker == 1 if is_fault else index == 1 and step.number < 4
                    scaler.scale(loss * (torch.inf if overflows else 1)).backward()
                step.commit()
                scaler.step(optimizer)
                scaler.update()
        return scaler.get_scale()

    result = elastic.run(train, workers=3)
    assert result.value == (256 if is_fault else 64) and steps_of(result, "step") == [*range(STEPS)]
    assert named(result) == [(2, 1, 2)] * is_fault
