"""Each mistake ends the job at once, and says what to change."""

import pytest
import torch
from torch import nn

import waypost
from tests.elastic.pipeline.model import Plain, Setup, held_out, trainer
from waypost import elastic
from waypost.elastic.pipeline.layers import PipelineSpec


def linear():
    return nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        (nn.Sequential(linear()), {}, "a list of functions"),
        ([linear()], {}, "layer 0 must be a function"),
        ([], {}, "at least one layer"),
        ([linear, int], {}, "the factory of layer 1 must return a module"),
        ([nn.ReLU], {}, "no parameter to train"),
        ([linear], {"stages": 2}, "1 layers cannot make 2 stages"),
        ([linear], {"memory": "8GB"}, "memory must be"),
        ([linear] * 2, {"names": lambda layer, name: name}, "gives 'weight' twice"),
        ([linear] * 2, {"tied": ["0.weight", "1.weight"]}, "groups of parameters' names"),
        ([linear] * 2, {"tied": [("0.weight", "1.wieght")]}, "did you mean '1.weight'"),
        ([linear] * 2, {"tied": [("0.weight", "1.bias")]}, "differ in shape"),
        ([linear], {"make_optimizer": lambda _: torch.optim.SGD(linear().parameters())}, "the very parameters"),
        ([linear], {"make_optimizer": torch.optim.SGD(linear().parameters())}, "a function from parameters"),
    ],
)
def test_a_pipeline_that_cannot_be(layers, options, message):
    usual = {"make_optimizer": torch.optim.SGD, "stages": None, "memory": None, "tied": (), "names": None, "seed": 0}
    with pytest.raises(waypost.UsageError, match=message):
        PipelineSpec(layers, **usual | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recovery": "checkfre"}, "did you mean 'checkfree'"),
        ({"max_rollback": -1}, "max_rollback must be"),
        ({"snapshot_every": 0}, "snapshot_every must be"),
        ({"recovery": "stale", "mode": "restart"}, r"are for job\.pipeline\(\)"),
    ],
)
def test_options_that_cannot_be(options, message):
    with pytest.raises(waypost.UsageError, match=message):
        elastic.run(print, **options)


def gradients(pipe):
    return [p.grad for layer in pipe.layers.values() for p in layer.parameters() if p.grad is not None]


def clip_each_stage(job, pipe, step):
    """No norm is that large, and it is refused all the same."""
    nn.utils.clip_grad_norm_([p for layer in pipe.layers.values() for p in layer.parameters()], 1e9)


def clip_each_stage_by_hand(job, pipe, step):
    norm = torch.cat([grad.flatten() for grad in gradients(pipe)]).norm()
    for grad in gradients(pipe):
        grad.data.mul_(min(1, 1e-3 / norm))


def add_a_penalty(job, pipe, step):
    sum(p.square().sum() for layer in pipe.layers.values() for p in layer.parameters()).backward()


def untie(job, pipe, step):
    gradients(pipe)[0].neg_()


@pytest.mark.parametrize(
    ("moment", "mistake", "message"),
    [
        ("between", lambda job, pipe, step: job.rank or pipe.evaluate(held_out()), "the same calls in the same order"),
        ("between", lambda job, pipe, step: pipe.evaluate(held_out()[: 1 + job.rank]), "evaluating 2 batches"),
        ("between", lambda job, pipe, step: pipe.state_dict(), "comes after the loop"),
        ("between", lambda job, pipe, step: pipe.layers[min(pipe.layers)].requires_grad_(False), "requires_grad of"),
        ("start", lambda job, pipe, step: step.microbatches(), "run by pipe.forward_backward"),
        ("start", lambda job, pipe, step: step.commit(), r"commit\(\) comes after pipe"),
        ("backward", lambda job, pipe, step: step.commit(count=3), r"return \(sum, count\)"),
        ("backward", lambda job, pipe, step: pipe.clip_grad_norm_(1), r"comes after step\.commit"),
        ("backward", lambda job, pipe, step: pipe.optimizer.step(), r"comes after step\.commit"),
        ("backward", clip_each_stage, "torch's clip_grad_norm_ sees only this stage's"),
        ("backward", clip_each_stage_by_hand, "the gradients were changed between"),
        ("backward", add_a_penalty, "the gradients were changed between"),
        ("committed", clip_each_stage, "torch's clip_grad_norm_ sees only this stage's"),
        ("committed", clip_each_stage_by_hand, "as by a clip that sees only this stage's norm"),
        ("committed", untie, "a tied parameter differs in layers 0, 3; clip with pipe.clip_grad_norm_"),
    ],
)
def test_a_mistake_in_the_loop(forked, moment, mistake, message):
    def disturb(job, pipe, step, now):
        if now == moment:
            mistake(job, pipe, step)

    with pytest.raises(waypost.JobError, match=message):
        elastic.run(trainer(3, Setup(2, is_tied=True), disturb, stages=2), workers=2)


def test_a_change_before_the_commit_is_refused_when_the_sums_are_deterministic(forked):
    def disturb(job, pipe, step, moment):
        for grad in gradients(pipe) if moment == "backward" else ():
            grad.clamp_(-1e9, 1e9)

    with pytest.raises(waypost.JobError, match="the gradients were changed between"):
        elastic.run(trainer(3, Setup(2), disturb, stages=2), workers=2, deterministic=True)


@pytest.mark.parametrize(("stages", "clip"), [(2, nn.utils.clip_grad_value_), (1, nn.utils.clip_grad_norm_)])
def test_clipping_that_is_the_same_on_any_layout_is_left_alone(forked, stages, clip):
    def disturb(job, pipe, step, moment):
        if moment == "committed":
            clip([p for layer in pipe.layers.values() for p in layer.parameters()], 0.01)

    plain = Plain(setup := Setup(2, max_norm=None))
    for step in range(3):
        plain.backward(step)
        clip(plain.model.parameters(), 0.01)
        plain.update()
    weights, _ = elastic.run(trainer(3, setup, disturb, stages=stages), workers=2).value
    found = {name: torch.from_numpy(array) for name, array in weights.items()}
    torch.testing.assert_close(found, dict(plain.model.state_dict()), atol=1e-4, rtol=1e-3)


def test_a_worker_that_leaves_the_loop_alone(forked):
    def train(job):
        pipe = job.pipeline([linear] * 2, loss=nn.MSELoss(), optimizer=torch.optim.SGD, stages=2)
        for step in job.steps(5, samples=4, global_batch=4, microbatch=2):
            with step:
                pipe.forward_backward(step, lambda _: (torch.ones(2, 2),) * 2)
                step.commit()
            if job.rank == 0:
                break

    with pytest.raises(waypost.JobError, match=r"leaving the loop.*the same calls in the same order"):
        elastic.run(train, workers=2)
