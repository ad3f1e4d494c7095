"""Each mistake in a loop is named: by an error that stops the job at once, or by one warning."""

import contextlib
import copy
import os
import pickle
import signal

import pytest
import torch
from torch import nn

import waypost
from tests.elastic.training import events_of
from waypost import elastic
from waypost.elastic.data_parallel.reducers import GradientGuard

SIZES = {"samples": 8, "global_batch": 4, "microbatch": 2}


class Program:
    """A correct loop, in pieces that a test puts together wrongly."""

    def __init__(self, job):
        self.job, self.model = job, nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        job.track(model=self.model, optimizer=self.optimizer)

    def steps(self, total=3, **sizes):
        return self.job.steps(total, **SIZES | sizes)

    def loss(self):
        return self.model(torch.randn(2, 2)).square().mean()

    def backward(self, step):
        for _ in step.microbatches():
            self.loss().backward()

    def whole(self, step):
        self.backward(step)
        step.commit()
        self.optimizer.step()

    def run(self, *pieces, **sizes):
        for step in self.steps(**sizes):
            with step:
                for piece in pieces or [self.whole]:
                    piece(step)


def commit(step):
    step.commit()


@contextlib.contextmanager
def refused(message, kind=waypost.UsageError):
    with pytest.raises(kind, match=message):
        yield


def test_calls_that_are_refused_and_change_nothing(forked):
    def train(job):
        with refused("nothing is tracked"):
            job.steps(1, **SIZES)
        program = Program(job)
        for name in ("rank", "world_size"):
            with refused("job.rank and job.world_size are not known before the loop"):
                getattr(job, name)
        for sizes in ({"total": -1}, {"total": 1.0}, {"samples": 0}, {"global_batch": "4"}, {"microbatch": None}):
            with refused(f"{next(iter(sizes)).replace('total', 'steps')} must be"):
                program.steps(**sizes)
        for value, message in (
            (nn.LazyLinear(2), "lazy module"),
            (waypost.PerRank(1), "extra belongs to one rank"),
            (object(), "extra cannot be stored"),
            (torch.optim.SGD([nn.Parameter(torch.zeros(3))]), r"not tracked, the first of shape \[3\]"),
        ):
            job.track(extra=value)
            with refused(message, waypost.StateError):
                program.steps()
        del job.state["extra"]
        for value in (object(), torch.zeros(2)):
            with refused("takes numbers, text and containers"):
                job.log("event", value=value)
        with refused("logged or recorded at once may take"):
            job.log("event", value="x" * 5_000_000)
        job.log("event", tensor=torch.tensor(1.5), large=1 << 70, odd=float("nan"), nested={"a": [1, None]})
        for step in program.steps(1):
            with refused("comes before job.steps"):
                job.track(late=1)
            with refused("is called once"):
                program.steps()
            with refused("microbatches.. belongs inside `with step:`"):
                step.microbatches()
            with step:
                with refused("entered once"), step:
                    pass
                with refused("comes after the loop over step.microbatches"):
                    step.commit()
                microbatches = step.microbatches()
                with refused("gone through once"):
                    step.microbatches()
                for _ in microbatches:
                    program.loss().backward()
                    with refused("must run to its end"):
                        step.commit()
                for value in ("1", torch.zeros(2)):
                    with refused("takes one number"):
                        step.record(loss=value)
                for count in (-1, float("nan"), "3", True, torch.ones(2)):
                    with refused("count must be a number"):
                        step.commit(count)
                with refused("optimizer.step.. comes after step.commit"):
                    program.optimizer.step()
                step.commit()
                with refused("before the step is committed"):
                    step.commit()
                with refused("before the step is committed"):
                    step.record(norm=1)
                program.optimizer.step()

    result = elastic.run(train)
    (event,) = events_of(result, "user")
    assert result.step == 1 and event["fields"]["tensor"] == 1.5 and event["fields"]["nested"] == {"a": [1, None]}


def no_commit(program):
    program.run(program.backward)


def passed_over(program):
    list(program.steps())


def error_caught_outside(program):
    for step in program.steps():
        with contextlib.suppress(ZeroDivisionError), step:
            raise ZeroDivisionError


def new_name(program):
    program.run(program.whole, lambda _: program.job.state.update(best=1))


def untracked_optimizer(program):
    del program.job.state["optimizer"]
    program.run()


def unfrozen_too_late(program):
    program.model[0].requires_grad_(False)
    for step in program.steps():
        with step:
            for _ in step.microbatches():
                program.model.requires_grad_(True)
                program.loss().backward()
            step.commit()


def unscaled_too_soon(program):
    program.job.track(scaler=(scaler := torch.amp.GradScaler("cpu")))
    scaler.scale(torch.ones(()))
    program.run(program.backward, lambda _: scaler.unscale_(program.optimizer), commit)


def buffer_resized(program):
    program.model.register_buffer("cache", torch.zeros(1))
    program.run(program.backward, lambda _: program.model.register_buffer("cache", torch.zeros(2)), commit)


def sparse_gradients(program):
    program.job.track(table=(table := nn.Embedding(2, 2, sparse=True)))
    program.optimizer.add_param_group({"params": table.weight})
    program.run(lambda step: [table(torch.tensor(0)).sum().backward() for _ in step.microbatches()], commit)


def backward_put_off(program):
    program.run(lambda step: sum(program.loss() for _ in step.microbatches()).backward(), commit)


def backward_too_soon(program):
    program.run(lambda _: program.loss().backward(), program.whole)


def clip(program):
    nn.utils.clip_grad_norm_(program.model.parameters(), 1e9)


def clipped_before_the_commit(program):
    program.run(program.backward, lambda _: clip(program), commit)


def clipped_after_backward(program):
    program.run(lambda step: [(program.loss().backward(), clip(program)) for _ in step.microbatches()], commit)


def cleared_for_each_microbatch(program):
    program.run(lambda step: [(program.model.zero_grad(), program.loss().backward()) for _ in step.microbatches()])


def accumulated_over_steps(program):
    program.run(program.backward, commit, lambda step: step.number % 2 and program.optimizer.step())


def untracked_scheduler(program):
    torch.optim.lr_scheduler.StepLR(program.optimizer, 1)
    program.run()


def untracked_plateau(program):
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(program.optimizer)
    program.run(program.whole, lambda _: scheduler.step(1))


def written_before_the_commit(program):
    program.run(lambda _: nn.init.ones_(program.model[0].bias), program.whole)


def frozen_on_one_rank(program):
    def freeze(step):
        program.model[0].requires_grad_((step.number, program.job.rank) != (1, 1))

    program.run(freeze, program.whole)


def other_sizes(program):
    program.run(samples=8 + program.job.worker)


def other_model(program):
    program.model.append(nn.Linear(2, 2 + program.job.worker))
    program.run()


def count_on_one_rank(program):
    program.run(program.backward, lambda step: step.commit(program.job.rank or None))


def one_rank_breaks(program):
    for step in program.steps():
        with step:
            program.whole(step)
        if program.job.rank == 1:
            break


PAIR = {"workers": 2}


@pytest.mark.parametrize(
    ("mistake", "options", "message"),
    [
        (no_commit, {}, "step 0 ended without step.commit"),
        (passed_over, {}, "step 0 was passed over"),
        (error_caught_outside, {}, "an error in step 0 was caught outside"),
        (new_name, {}, "job.state has gained or lost best"),
        (untracked_optimizer, {}, "this Adam steps tracked parameters but is not tracked"),
        (unfrozen_too_late, {}, "unfrozen inside the loop"),
        (unscaled_too_soon, {}, "unscale_.. comes after step.commit"),
        (buffer_resized, {}, "the buffer cache of a Sequential has changed its shape"),
        (sparse_gradients, {}, "sparse gradients cannot be reduced"),
        (backward_put_off, {}, "run each backward inside that loop"),
        (backward_too_soon, {}, "gradients were made or changed before step.microbatches"),
        (clipped_before_the_commit, {}, "gradients were changed before step.commit"),
        (clipped_after_backward, {}, "gradients were changed before step.commit"),
        (clipped_after_backward, {"deterministic": True}, "gradients were changed before step.commit"),
        (cleared_for_each_microbatch, {}, "gradients were changed before step.commit"),
        (accumulated_over_steps, {}, "the gradients of step 0 were neither applied nor cleared"),
        (untracked_scheduler, {}, "a scheduler that is not tracked"),
        (untracked_plateau, {}, "a scheduler that is not tracked"),
        (written_before_the_commit, {}, "written to before the commit of step 0"),
        (frozen_on_one_rank, PAIR, "at step 1 the workers differ in their trained parameters"),
        (other_sizes, PAIR, "at step 0 the workers differ .* arguments of job.steps"),
        (other_model, PAIR, "does not fit the other workers'.*model/2"),
        (count_on_one_rank, PAIR, "only some ranks gave commit.. a count"),
        (one_rank_breaks, PAIR, "at step 1, worker 1 .* left the loop and worker 0 .* did not"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_mistake_stops_the_job_at_once(forked, mistake, options, message):
    with pytest.raises(waypost.JobError) as caught:
        elastic.run(lambda job: mistake(Program(job)), **options)
    caught.match(f"^[^\n]*{message}")
    assert len(events_of(caught.value, "worker started")) == options.get("workers", 1)


CHANGES = {
    "in place": lambda p: p.grad.mul_(0.5),
    "through data": lambda p: p.grad.data.clamp_(-1, 1),
    "new data": lambda p: setattr(p.grad, "data", p.grad / 2),
    "replaced": lambda p: setattr(p, "grad", p.grad / 2),
    "cleared": lambda p: setattr(p, "grad", None),
    "by value": lambda p: nn.utils.clip_grad_value_([p], 1, foreach=True),
    "in a hook": lambda p: setattr(p, "clips", True),
    "read": lambda p: (p.grad.data.norm(), copy.deepcopy(p.grad), pickle.dumps(p.grad), repr(p.grad)),
    "differentiated": lambda p: torch.autograd.grad(p.sum(), p),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_guard_sees_a_change_between_two_backward_passes(change):
    parameter = nn.Parameter(torch.ones(2))
    parameter.register_post_accumulate_grad_hook(lambda p: (hasattr(p, "clips") and p.grad.clamp_(-1, 1), None)[1])
    guard = GradientGuard([parameter])
    guard.accept()
    parameter.square().sum().backward()
    CHANGES[change](parameter)
    parameter.square().sum().backward()
    assert guard.saw_other_change() == (change not in ("read", "differentiated"))


def test_a_step_that_a_scaler_passes_over_is_not_taken_for_accumulation(forked):
    def train(job):
        program, scaler = Program(job), torch.amp.GradScaler("cpu", init_scale=8)
        job.track(scaler=scaler)
        for step in program.steps():
            with step:
                for _ in step.microbatches():
                    scaler.scale(program.model[0].bias.sum() * (torch.inf if step.number == 1 else 1)).backward()
                step.commit()
                scaler.unscale_(program.optimizer)
                nn.utils.clip_grad_value_(program.model.parameters(), 1)
                scaler.step(program.optimizer)
                scaler.update()
        return scaler.get_scale()

    assert elastic.run(train).value == 4


def test_a_compiled_optimizer_is_not_compiled_again_at_each_step(forked):
    def train(job):
        program = Program(job)
        update = torch.compile(lambda: program.optimizer.step(), backend="eager")
        for step in program.steps(4):
            with step, torch.compiler.set_stance("fail_on_recompile" if step.number > 1 else "default"):
                program.backward(step)
                step.commit()
                update()

    assert elastic.run(train).step == 4


def warnings_of(result):
    return sorted(event["event"] for event in result.events if "message" in event)


def test_what_may_be_meant_gets_one_warning(forked, tmp_path):
    def careless(job):
        program, teacher = Program(job), nn.Linear(2, 2)
        job.track(teacher=teacher)
        for step in program.steps(9):
            with torch.no_grad():
                teacher.bias.add_(1)
            with step:
                for _ in step.microbatches():
                    (program.loss() + teacher(torch.ones(2)).sum()).backward()
                if (job.worker, step.number) == (1, 2):
                    os.kill(os.getpid(), signal.SIGKILL)
                step.commit()
                program.optimizer.step()
            if step.number == 2:
                break

    first = elastic.run(careless, workers=2, checkpoint=tmp_path / "root")
    assert first.step == 2 and warnings_of(first) == [
        "gradients dropped",
        "left after an abort",
        "not rolled back",
        "worker lost",
    ]

    def changed(job):
        job.track(teacher=nn.Linear(2, 2))
        Program(job).run(samples=12)

    second = elastic.run(changed, checkpoint=tmp_path / "root")
    assert "samples was 8" in events_of(second, "order changed")[0]["message"]
