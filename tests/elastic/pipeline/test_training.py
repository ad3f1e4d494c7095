"""With no faults, a pipeline trains as one process does."""

import gc
import time

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import waypost
from tests.elastic.pipeline.model import Plain, Setup, assert_same, held_out, recorded, recording, records, trainer
from tests.elastic.training import assert_identical, events_of, logged
from waypost import elastic


def tensors_of(result):
    return {name: torch.from_numpy(array) for name, array in result.value[0].items()}


def assert_trains_as(plain, result, folder, steps, order_of=lambda step, microbatch: None):
    for step in steps:
        loss = plain.backward(step, lambda microbatch, step=step: order_of(step, microbatch))
        grads = {name: p.grad for name, p in plain.model.named_parameters(remove_duplicate=False)}
        torch.testing.assert_close(recorded(folder, "committed", step, "grads"), grads, rtol=1e-3, atol=1e-5)
        norm = plain.update()
        for record in records(folder, "committed", step):
            assert (record["loss"], record["norm"]) == pytest.approx((loss, norm), rel=1e-4)
    torch.testing.assert_close(tensors_of(result), plain.model.state_dict(), rtol=1e-3, atol=1e-4)
    assert result.value[1] == pytest.approx(plain.evaluate(), rel=1e-4)


@pytest.mark.parametrize(
    ("setup", "workers", "stages", "deterministic"),
    [(Setup(5, is_tied=True), 5, 3, False), (Setup(2, is_counted=True), 4, 4, False), (Setup(2, True), 7, 1, True)],
)
def test_losses_gradients_and_weights_are_those_of_one_process(forked, tmp_path, setup, workers, stages, deterministic):
    def evaluate(job, pipe, step, moment):
        if (step.number, moment) == (0, "between"):
            job.log("held out", loss=pipe.evaluate(iter(held_out())))

    train = trainer(5, setup, recording(tmp_path, evaluate), stages=stages)
    result = elastic.run(train, workers=workers, deterministic=deterministic)
    assert_trains_as(Plain(setup), result, tmp_path, range(5))
    plain = Plain(setup)
    plain.backward(0), plain.update()
    assert [fields["loss"] for fields in logged(result, "held out")] == pytest.approx([plain.evaluate()] * workers)
    (layout,) = events_of(result, "layout")
    assert (len(layout["layers"]), sum(map(len, layout["workers"]))) == (stages, workers)
    assert not [event for event in result.events if "message" in event]


def test_checkfree_plus_swaps_the_end_stages_for_every_other_microbatch(forked, tmp_path, monkeypatch):
    # As in a large job, most workers get the others' addresses at second or third hand.
    monkeypatch.setattr("waypost.elastic.protocol.messages.FAN_OUT", 1)
    setup = Setup(is_tied=True)
    result = elastic.run(trainer(4, setup, recording(tmp_path), stages=4), workers=5, recovery="checkfree+")
    swapped = [3, 4, 1, 2, 7, 8, 5, 6]
    assert_trains_as(Plain(setup), result, tmp_path, range(4), lambda _, microbatch: microbatch % 2 and swapped)
    assert not [event for event in result.events if "message" in event]


def test_a_checkpoint_goes_to_other_stages_to_the_plain_model_and_back(forked, tmp_path):
    setup, root = Setup(4, is_tied=True), tmp_path / "root"
    whole = elastic.run(trainer(7, setup), deterministic=True)
    elastic.run(trainer(2, setup, stages=3), workers=4, deterministic=True, checkpoint=root)
    first = elastic.run(trainer(4, setup, stages=2), workers=2, deterministic=True, checkpoint=root)
    assert [event["step"] for event in events_of(first, "step")] == [2, 3]
    plain = Plain(setup)
    assert waypost.load(root, into=plain.state).step == 4
    assert_same(plain.model.state_dict(), tensors_of(first))
    waypost.convert(root, tmp_path / "model.safetensors", to="safetensors", only="model")
    exported = {
        name.removeprefix("model/"): tensor for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    assert_same(exported, tensors_of(first))
    waypost.save(tmp_path / "plain", plain.state, 4)
    last = elastic.run(trainer(7, setup, stages=4), workers=4, deterministic=True, checkpoint=tmp_path / "plain")
    assert_identical(last.value[0], whole.value[0])
    with pytest.raises(waypost.JobError, match=r"does not fit this pipeline: .*the pipeline lacks 4\.down\.bias"):
        elastic.run(trainer(7, Setup(3)), checkpoint=root)


def test_layers_that_share_a_parameter_work_in_place_or_have_no_state(forked):
    def build():
        torch.manual_seed(0)
        layers = [nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4), nn.Identity(), nn.Linear(4, 4)]
        layers[4].weight = layers[0].weight
        layers[2].requires_grad_(False)
        return nn.Sequential(*layers), torch.randn(8, 4)

    def train(job):
        model, inputs = build()
        factories = [lambda layer=layer: layer for layer in model]
        pipe = job.pipeline(factories, loss=nn.MSELoss(), optimizer=torch.optim.Adagrad, stages=5)
        for step in job.steps(100, samples=8, global_batch=8, microbatch=2):
            with step:
                pipe.forward_backward(step, lambda indices: (inputs[indices], inputs[indices]))
                step.commit()
                pipe.optimizer.step()
            if step.number == 2:
                break
        return {name: tensor.numpy() for name, tensor in pipe.state_dict().items()}, pipe.loss

    model, inputs = build()
    optimizer = torch.optim.Adagrad(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        nn.MSELoss()(model(inputs), inputs).backward()
        optimizer.step()
    torch.testing.assert_close(tensors_of(elastic.run(train, workers=5)), model.state_dict())


def test_no_activation_is_left_for_a_collector_that_the_trainer_has_turned_off(forked):
    def count(job, pipe, step, moment):
        gc.disable()
        if moment == "between":
            pipe.evaluate(held_out())
            gc.set_debug(gc.DEBUG_SAVEALL)
            gc.collect()
            job.log("dead", tensors=sum(isinstance(found, torch.Tensor) for found in gc.garbage))

    def train(job):
        gc.collect()
        return trainer(3, Setup(2, is_tied=True), count, stages=2)(job)

    result = elastic.run(train, workers=3)
    assert {fields["tensors"] for fields in logged(result, "dead")} == {0}


def test_the_slowest_stage_gets_the_extra_worker_and_a_slow_replica_fewer_microbatches(forked, start):
    def dawdle(job, pipe, step, moment):
        if moment == "forward" and pipe.stage == 1:
            time.sleep(0.1 if job.worker == 2 else 0.02)
        if moment == "between" and job.worker == 2 and step.number >= 4:
            job.log("share", microbatches=len(step._mine))

    forked.nodes = {"node-a": 2}
    job = start(trainer(14, Setup(2), dawdle, stages=2), workers=(2, 3), recovery="checkfree+")
    job.wait_for("step", step=3)
    forked.add_node("node-b", 1)
    assert job.wait_for("layout", 2)["workers"] == [[0], [1, 2]]
    assert job.status()["stages"] == [{"layers": [0, 1], "workers": [0]}, {"layers": [2, 3], "workers": [1, 2]}]
    shares = [fields["microbatches"] for fields in logged(job.result(), "share")]
    assert shares[0] == 3 and shares[-1] < 3
