"""`job.sum` and `job.gather` give every worker the whole result, whatever happens meanwhile."""

import os
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_gather_object
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import Subset

import waypost
from tests.elastic.faults import struck
from tests.elastic.test_loop_misuse import Program, refused
from tests.elastic.training import (
    GLOBAL_BATCH,
    MICROBATCH,
    SAMPLES,
    assert_identical,
    build,
    data,
    events_of,
    is_first,
    logged,
    wait_until,
)
from waypost import elastic
from waypost.elastic.protocol.questions import AskScale

ITEMS = range(0, SAMPLES, 4)


def evaluating(disturb=lambda job, step, item: None, *, ahead=False):
    """Evaluates at every step, and lets the result steer the learning rate, a best score and the end."""

    def train(job):
        (model, optimizer, _), (inputs, targets) = build(), data()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)
        job.track(model=model, optimizer=optimizer, plateau=plateau, losses=[])

        def loss_of(item):
            disturb(job, step.number, item)
            # Left in training mode, so that dropout draws and BatchNorm writes its statistics.
            return {"loss": (model(inputs[item : item + 4]) - targets[item : item + 4]).square().sum(), "samples": 4}

        def evaluate():
            totals = job.sum(loss_of, ITEMS)
            assert totals["samples"] == SAMPLES
            job.state["losses"].append(loss := float(totals["loss"]) / SAMPLES)
            plateau.step(loss)

        for step in job.steps(20, samples=SAMPLES, global_batch=GLOBAL_BATCH, microbatch=MICROBATCH):
            if ahead:
                evaluate()
            with step:
                for indices in step.microbatches():
                    nn.functional.mse_loss(model(inputs[indices]), targets[indices]).backward()
                step.commit()
                optimizer.step()
            if step.committed and not ahead:
                evaluate()
            if step.committed and len(job.state["losses"]) == 6:
                break
        job.log("losses", losses=job.state["losses"], lr=optimizer.param_groups[0]["lr"])
        return {name: tensor.numpy() for name, tensor in model.state_dict().items()}

    return train


def assert_as_alone(result, ahead=False):
    alone = elastic.run(evaluating(ahead=ahead), deterministic=True)
    assert_identical(result.value, alone.value)
    (expected,) = logged(alone, "losses")
    assert expected["lr"] < 1e-2 and all(found == expected for found in logged(result, "losses"))
    assert [event["step"] for event in events_of(result, "step")] == [*range(6)]
    assert not events_of(result, "replica differs") and not events_of(result, "error")


@pytest.mark.parametrize("ahead", [False, True])
def test_workers_that_are_killed_or_frozen_in_an_evaluation_change_nothing(forked, tmp_path, ahead):
    def disturb(job, step, item):
        if (step, item) in ((1, 40), (3, 0), (5, 96)) and is_first(tmp_path, step):
            os.kill(os.getpid(), signal.SIGSTOP if step == 3 else signal.SIGKILL)

    options = {"checkpoint": tmp_path / "root", "save_every": 2, "compare_every": 1, "heartbeat_timeout": 4}
    result = elastic.run(evaluating(disturb, ahead=ahead), workers=3, spares=1, deterministic=True, **options)
    assert struck(tmp_path) == 3 and len(events_of(result, "healed")) >= 3
    assert_as_alone(result, ahead)
    saved = waypost.load(tmp_path / "root")
    assert saved["losses"] == logged(result, "losses")[0]["losses"]


def test_a_loss_after_a_commit_that_ordered_a_regroup(forked, start, tmp_path):
    def disturb(job, step, item):
        if step == 1:
            wait_until((tmp_path / "scaled").exists)
        if (step, item) == (2, 48) and is_first(tmp_path, "kill"):
            os.kill(os.getpid(), signal.SIGKILL)

    job = start(evaluating(disturb), workers=3, deterministic=True)
    job.wait_for("step", step=1)
    job.ask(AskScale(2, 2))
    job.wait_for("scaled")
    (tmp_path / "scaled").touch()
    assert_as_alone(result := job.result())
    assert len(events_of(result, "worker lost")) == 1 and not events_of(result, "aborted")


def test_the_items_are_shared_out_and_a_long_one_is_no_hang(forked, tmp_path):
    def train(job):
        def slow(item):
            (tmp_path / f"worker {job.worker}").touch()
            wait_until(lambda: len([*tmp_path.glob("worker *")]) == 3)
            if item == 0:
                time.sleep(4)
            return job.worker

        program = Program(job)
        for step in program.steps(2):
            with step:
                program.whole(step)
            if step.committed and step.number == 1:
                job.log("by", workers=job.gather(slow, range(12)))

    result = elastic.run(train, workers=3, hang_timeout=3)
    first, *others = logged(result, "by")
    assert {*first["workers"]} == {0, 1, 2} and others == [first, first]
    assert not events_of(result, "hung") and not events_of(result, "group stuck")


def test_values_of_every_kind_after_the_loop_and_with_a_loss_there(forked, tmp_path):
    def value_of(item):
        return {
            "tensors": (torch.full((2, 3), item, dtype=torch.bfloat16).T, torch.tensor(item % 2 == 0), torch.ones(0)),
            "array": np.full(2, 200, np.uint8),
            "numbers": [np.float32(item), True, 1 << 70],
            "words": Counter({(item % 2, "a"): 1}),
        }

    def large(item):
        if item == 2 and is_first(tmp_path, "kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.arange(400_000) * item

    def train(job):
        Program(job).run(total=1)
        assert torch.equal(job.sum(large, range(5)), torch.arange(400_000) * 10)
        assert torch.equal(torch.stack(job.gather(large, [3, 1]))[:, -1], torch.tensor([3, 1]) * 399_999)
        assert (job.sum(abs, []), job.gather(abs, [])) == (0, [])
        return job.sum(value_of, range(300)), job.gather(lambda item: (value_of(item), "é", b"\0", None), range(3))

    total, listed = elastic.run(train, workers=3).value
    torch.testing.assert_close(
        total["tensors"], (torch.full((3, 2), 44850.0), torch.tensor(150), torch.ones(0)), rtol=1e-3, atol=0
    )
    assert total["array"].tolist() == [60_000] * 2 and total["numbers"] == [44850.0, 300, 300 << 70]
    assert total["words"] == Counter({(0, "a"): 150, (1, "a"): 150}) and type(total["words"]) is Counter
    assert [row[1:] for row in listed] == [("é", b"\0", None)] * 3
    torch.testing.assert_close([row[0]["tensors"] for row in listed], [value_of(item)["tensors"] for item in range(3)])
    assert listed[2][0]["array"].dtype == np.uint8


@pytest.mark.parametrize(("where", "saved"), [("ahead", None), ("between", None), ("last", 4), ("after", 4)])
def test_a_call_by_one_worker_stops_the_job_and_loses_no_step(forked, tmp_path, where, saved):
    def train(job):
        def reach(place):
            if place == where and job.rank == 0:
                job.sum(abs, range(9))

        program = Program(job)
        for step in program.steps(4):
            reach("ahead" * (step.number == 1))
            with step:
                program.whole(step)
            reach({1: "between", 3: "last"}.get(step.number))
        reach("after")

    with pytest.raises(waypost.JobError, match=r"did not call job.sum\(abs, range\(0, 9\)\) as others did") as caught:
        elastic.run(train, workers=2, checkpoint=tmp_path / "root")
    steps = sum(event["event"] == "step" for event in caught.value.events)
    assert f"step {saved or steps} is saved" in str(caught.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda job, model: job.sum(abs, [1, 2, 3, 4][job.rank :: 2]), "makes the same call with all the items"),
        (lambda job, model: job.sum(abs, Subset(range(4), range(job.rank, 4, 2))), "makes the same call"),
        (lambda job, model: job.sum(len, [{"file": Path(str(job.rank)), "other": model}]), "makes the same call"),
        (lambda job, model: job.sum(torch.ones, [1, 2]), r"cannot add a Tensor of shape \[1\] and a Tensor of shape"),
        (lambda job, model: job.gather(lambda _: model, [1]), "returned a Sequential; it must return numbers, text"),
        (lambda job, model: job.sum(lambda _: model[0].bias.add_(1), [1]), "wrote to a parameter"),
        (lambda job, model: job.sum(lambda _: job.sum(abs, [1]), [1]), "cannot be called by the function"),
    ],
)
def test_calls_that_cannot_be_right_stop_the_job(forked, call, message):
    def train(job):
        program = Program(job)
        for step in program.steps():
            with step:
                program.whole(step)
            call(job, program.model)

    with pytest.raises(waypost.JobError, match=message):
        elastic.run(train, workers=2)


def test_items_that_differ_fail_the_job_even_if_the_program_catches_the_error(forked):
    def train(job):
        Program(job).run(total=1)
        with suppress(waypost.UsageError):
            return job.sum(abs, [job.rank])

    with pytest.raises(waypost.JobError, match="makes the same call with all the items"):
        elastic.run(train, workers=2)


def test_an_item_that_always_fails_ahead_of_a_step_costs_no_step(forked, tmp_path):
    train = evaluating(lambda job, step, item: 1 / ((step, item) != (3, 40)), ahead=True)
    with pytest.raises(waypost.JobError, match=r"ZeroDivisionError.*step 3 is saved"):
        elastic.run(train, workers=2, checkpoint=tmp_path / "root")
    assert len(waypost.load(tmp_path / "root")["losses"]) == 3


def test_calls_that_are_refused_and_change_nothing(forked):
    def train(job):
        program, tensor = Program(job), torch.ones(1)
        with refused("belongs in the loop or after it"):
            job.sum(abs, [1])
        for step in program.steps(1):
            with step:
                with refused("belongs between steps"):
                    job.gather(abs, [1])
                program.whole(step)
            with refused("cannot take this worker's own Tensor"):
                job.sum(tensor, [1])
            with refused("not a DataLoader"):
                job.sum(abs, torch.utils.data.DataLoader([1]))
            assert not dist.is_initialized()
            for name, call in {
                "all_reduce": lambda: dist.all_reduce(tensor),
                "broadcast": lambda: dist.broadcast(tensor, 0),
                "barrier": dist.barrier,
                "get_rank": dist.get_rank,
                "get_world_size": dist.get_world_size,
                "new_group": dist.new_group,
                "all_gather_object": lambda: all_gather_object([None], 1),
                "init_process_group": lambda: init_device_mesh("cpu", (1,)),
            }.items():
                with refused(rf"dist.{name}\(\) cannot work in a loop.*job.sum\(\)"):
                    call()
        return job.sum(abs, [-1, 2])

    assert elastic.run(train).value == 3
