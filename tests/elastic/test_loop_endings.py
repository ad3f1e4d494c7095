"""However a loop ends, the root has its last whole step, and NaN is no success."""

import os
import resource
import signal
import sys
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice

import pytest
import torch
from torch import nn

import waypost
from tests.elastic.training import events_of, is_first, wait_until
from waypost import elastic

SIZES = {"samples": 4, "global_batch": 4, "microbatch": 1}


def counting(total, disturb=lambda job, step, moment: None, wrap=iter):
    """Each step adds 1 to the weight, and to a buffer for each microbatch. The loop ends where `disturb` says so."""

    def train(job):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        model.register_buffer("mask", torch.tensor([1, -torch.inf]))
        model.register_buffer("calls", torch.zeros(2))
        job.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 1)))
        for step in wrap(job.steps(total, **SIZES)):
            with step:
                for _ in step.microbatches():
                    model.calls += 1
                    loss = -model.weight.sum() * (disturb(job, step, "forward") or 1)
                    loss.backward()
                    step.record(loss=loss)
                step.commit()
                disturb(job, step, "committed")
                optimizer.step()
                disturb(job, step, "applied")
            if step.committed and disturb(job, step, "between"):
                break
        disturb(job, None, "after")
        return model.weight.item()

    return train


def at(number, when, action):
    return lambda job, step, moment: action(job) if (step and step.number, moment) == (number, when) else None


def saved(root):
    with waypost.open(root) as checkpoint:
        return checkpoint.step, checkpoint.load()["model"]["weight"].item()


def out_of_memory(job):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("failing", ["one", "all"])
def test_a_job_that_gives_up_saves_its_last_step(forked, tmp_path, failing):
    disturb = at(5, "forward", lambda job: (failing == "all" or job.rank) and out_of_memory(job))
    with pytest.raises(waypost.JobError, match=r"at step 5: OutOfMemoryError.*; step 5 is saved"):
        elastic.run(counting(9, disturb), workers=2, checkpoint=tmp_path / "root", max_failures=0)
    assert saved(tmp_path / "root") == (5, 5)
    assert waypost.load(tmp_path / "root")["model"]["calls"].tolist() == [10, 10]


def test_a_half_applied_step_is_not_saved_but_a_pending_save_is(forked, tmp_path):
    train = counting(9, at(4, "committed", out_of_memory))
    with pytest.raises(waypost.JobError, match="step 4 is saved"):
        elastic.run(train, checkpoint=tmp_path / "root", save_every=4, max_failures=0)
    assert saved(tmp_path / "root") == (4, 4)


@pytest.mark.parametrize(("moment", "step"), [("committed", 2), ("applied", 4)])
def test_an_error_that_is_caught_after_the_loop_saves_no_step_without_its_update(forked, tmp_path, moment, step):
    def train(job):
        with suppress(torch.OutOfMemoryError):
            counting(9, at(3, moment, out_of_memory))(job)

    with pytest.raises(waypost.JobError, match="caught outside") if moment == "committed" else nullcontext():
        elastic.run(train, checkpoint=tmp_path / "root", save_every=2)
    assert saved(tmp_path / "root") == (step, step)


def test_a_lone_worker_that_fails_hands_its_state_over(forked, tmp_path):
    result = elastic.run(counting(9, at(5, "forward", lambda job: None if job.worker else out_of_memory(job))))
    assert [event["step"] for event in events_of(result, "step")] == list(range(9)) and result.value == 9


@pytest.mark.parametrize("moment", ["applied", "between"])
def test_exiting_with_0_is_a_clean_end(forked, tmp_path, moment):
    result = elastic.run(counting(9, at(2, moment, lambda _: sys.exit(0))), workers=2, checkpoint=tmp_path / "root")
    assert result.step == 3 and saved(tmp_path / "root") == (3, 3)


class ProgressBar:
    """As `bar = tqdm(steps)`, it outlives the loop."""

    def __init__(self, steps):
        self.steps, self.itself = steps, self

    def __iter__(self):
        for step in self.steps:  # noqa: UP028
            yield step


@pytest.mark.parametrize("wrap", [iter, lambda steps: (step for _, step in enumerate(steps)), ProgressBar])
def test_a_break_saves_before_the_code_after_the_loop_runs(forked, tmp_path, wrap):
    def disturb(job, step, moment):
        if moment == "after":
            job.state["model"].weight.data.fill_(-1)
            raise OSError("the export has failed")
        return moment == "between" and step.number == 2

    with pytest.raises(waypost.JobError, match="the export has failed; step 3 is saved"):
        elastic.run(counting(9, disturb, wrap), workers=2, checkpoint=tmp_path / "root")
    assert saved(tmp_path / "root") == (3, 3)


def test_an_error_between_steps_is_not_taken_for_a_break(forked, tmp_path):
    def evaluate_other_weights(job):
        job.state["model"].weight.data.fill_(-1)
        raise OSError

    train = counting(9, at(2, "between", evaluate_other_weights))
    with pytest.raises(waypost.JobError, match="step 2 is saved"):
        elastic.run(train, checkpoint=tmp_path / "root", save_every=2, max_failures=0)
    assert saved(tmp_path / "root") == (2, 2)


def test_a_loop_may_be_taken_in_slices_but_a_break_ends_it(forked):
    def train(job):
        job.track(model=nn.Linear(1, 1))
        steps = job.steps(9, **SIZES)
        for length in (2, 2, 2):
            for step in islice(steps, length):
                with step:
                    list(step.microbatches())
                    step.commit()
                if step.number == 3:
                    break

    with pytest.raises(waypost.JobError, match="at step 4: UsageError: `break` has ended the job's steps"):
        elastic.run(train)


def test_with_no_checkpoint_the_error_that_lost_the_state_is_the_one_raised(forked):
    with pytest.raises(waypost.JobError, match=r"(?s)OutOfMemoryError.*pass checkpoint=.*in out_of_memory"):
        elastic.run(counting(9, at(2, "between", out_of_memory)))


def test_without_the_guard_a_save_that_is_not_finite_ends_the_job_and_is_not_resumed_from(forked, tmp_path):
    options = {"checkpoint": tmp_path / "root", "save_every": 2, "guard": False}
    with pytest.raises(waypost.JobError, match="the save of step 4 holds NaN"):
        elastic.run(counting(10**6, at(2, "applied", lambda job: job.state["model"].calls.fill_(torch.nan))), **options)
    result = elastic.run(counting(12), **options)
    assert result.value == 12 and events_of(result, "step")[0]["step"] == 2 and saved(tmp_path / "root") == (12, 12)
    assert sum("step 2" in event["message"] for event in events_of(result, "resuming")) == 1


def test_a_root_that_has_only_nan_is_refused_at_once(forked, tmp_path):
    options = {"checkpoint": tmp_path / "root", "save_every": 2, "guard": False}
    with pytest.raises(waypost.JobError, match="diverged"):
        elastic.run(counting(10**6, at(0, "applied", lambda job: job.state["model"].calls.fill_(torch.nan))), **options)
    with pytest.raises(waypost.JobError, match=r"nothing to resume from.*NaN") as caught:
        elastic.run(counting(9), **options)
    assert len(events_of(caught.value, "worker started")) == 1


def test_a_job_that_fails_before_it_resumes_does_not_call_its_root_empty(forked, tmp_path):
    elastic.run(counting(2), checkpoint=tmp_path / "root")
    with pytest.raises(waypost.JobError, match="OutOfMemoryError") as caught:
        elastic.run(out_of_memory, checkpoint=tmp_path / "root", max_failures=0)
    assert "nothing is saved" not in str(caught.value) and saved(tmp_path / "root") == (2, 2)


def test_a_resume_says_once_what_differs_from_the_script_whichever_worker_saved(forked, tmp_path, caplog):
    def train(job, total, lr, **settings):
        model = nn.Linear(1, 1)
        job.track(model=model, optimizer=torch.optim.SGD(model.parameters(), lr), settings=settings)
        for step in job.steps(total, **SIZES):
            with step:
                list(step.microbatches())
                if (job.worker, step.number) == (0, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
                step.commit()
            job.state["settings"].pop("warm_up", None)
        return job.state["settings"]

    options = {"checkpoint": tmp_path / "root", "workers": 2}
    elastic.run(partial(train, total=2, lr=0.5, warm_up=1), **options)
    elastic.run(partial(train, total=5, lr=0.25, warm_up=1), **options)
    caplog.clear()
    result = elastic.run(partial(train, total=5, lr=0.25, warm_up=1, gained=2), **options)
    (line,) = [message for message in caplog.messages if "restored step" in message]
    assert line.startswith("restored step 5 from root") and "lr is 0.5, not the script's 0.25" in line
    assert result.value == {"gained": 2}


def test_without_the_guard_a_nan_loss_ends_the_job_and_the_next_resumes_from_before_it(forked, tmp_path):
    options = {"checkpoint": tmp_path / "root", "save_every": 2, "guard": False}
    with pytest.raises(waypost.JobError, match=r"after 6 step.s., model/weight hold NaN.*step 4 is saved"):
        elastic.run(counting(99, at(5, "forward", lambda _: torch.nan)), workers=2, **options)
    result = elastic.run(counting(8), **options)
    assert result.value == 8 and events_of(result, "step")[0]["step"] == 4


def test_nan_that_no_metric_shows_is_no_success(forked):
    train = counting(3, at(1, "applied", lambda job: job.state["model"].calls.fill_(torch.nan)))
    with pytest.raises(waypost.JobError, match="model/calls hold NaN"):
        elastic.run(train, guard=False)
    assert elastic.run(train).value == 2


def test_what_training_froze_stays_frozen_after_a_resume(forked, tmp_path):
    def train(job, total):
        layers = nn.ModuleList(nn.Linear(1, 1) for _ in range(30))
        layers[0].requires_grad_(False)
        job.track(layers=layers)
        for step in job.steps(total, **SIZES):
            with step:
                if step.number == 1:
                    layers[0].bias.requires_grad_(True)
                    layers[27].requires_grad_(False)
                list(step.microbatches())
                step.commit()
        return [name for name, parameter in layers.named_parameters() if not parameter.requires_grad]

    for total in (2, 3, 4):
        result = elastic.run(partial(train, total=total), checkpoint=tmp_path / "root")
        assert result.value == ["0.weight", "27.weight", "27.bias"]


def test_what_only_rank_0_has_is_made_again_by_the_next_rank_0(forked, tmp_path):
    def train(job):
        def disturb(job, step, moment):
            if moment == "between" and job.rank == 0:
                print(job.worker, step.number, file=log())
            elif moment == "between":
                with pytest.raises(waypost.UsageError, match=r"check job\.rank == 0"):
                    log()
            if moment == "forward" and step.number == 2 and job.rank == 0 and is_first(tmp_path, "kill"):
                log().flush()
                os.kill(os.getpid(), signal.SIGKILL)

        log = job.on_rank_zero(lambda: open(tmp_path / "log", "a"))  # noqa: SIM115
        return counting(4, disturb)(job)

    elastic.run(train, workers=2)
    assert (tmp_path / "log").read_text().splitlines() == ["0 0", "0 1", "1 2", "1 3"]


def test_a_root_that_can_never_work_ends_the_job_at_its_start(forked, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(waypost.WaypostError, match="file/root") as caught:
        elastic.run(counting(10**6), checkpoint=tmp_path / "file" / "root", save_every=10**6)
    assert len(events_of(caught.value, "worker started")) == 1


def test_a_job_outlives_a_save_that_fails(forked, tmp_path):
    root, log = tmp_path / "root", tmp_path / "events"

    def disturb(job, step, moment):
        if (step and step.number, moment) == (0, "between"):
            # No file may grow, as on a full disk.
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        if (step and step.number, moment) == (2, "between"):
            wait_until(lambda: "save failed" in log.read_text())
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    result = elastic.run(counting(6, disturb), checkpoint=root, save_every=2, events=log)
    assert len(events_of(result, "save failed")) == 1 and saved(root) == (6, 6)
