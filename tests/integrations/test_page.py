"""Every Python block of integrations.md, accelerate.md and lightning.md runs, with a step in place of its `...`."""

import os
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from torch import nn

import waypost
from scripts.benchmarks.ray_train_cluster import ray_for_train
from tests.docs.pages import ROOT, SMALLER, blocks, run_example
from tests.ranks import run_ranks
from waypost.integrations.ray_train import url_of

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")

PAGE = "integrations.md"
ADAPTERS = ["ray_train", "dcp"]
DATA = [{"inputs": torch.arange(4.0).add(index).sin()} for index in range(8)]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = nn.Linear(4, 1), 0

    def forward(self, inputs):
        self.steps += 1
        return {"loss": self.layer(inputs).square().mean()}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def run(adapter, changes=(), **names):
    return run_example(PAGE, ADAPTERS.index(adapter), names, SMALLER | dict(changes))


def test_no_block_is_left_out():
    assert [block.split()[1] for block in blocks(PAGE, "python")] == [f"waypost.integrations.{a}" for a in ADAPTERS]


def with_accelerate(model, block=0):
    optimizer = model.configure_optimizers()
    names = {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}
    step = {"...": "accelerator.backward(model(**batch)['loss']); optimizer.step()"}
    loader = torch.utils.data.DataLoader(DATA, 2)
    names |= {"accelerator": Accelerator(cpu=True), "model": model, "loader": loader, "epochs": 1}
    assert len(blocks("accelerate.md", "python")) == 2
    run_example("accelerate.md", block, names, SMALLER | step)


def with_accelerate_steps(model):
    with_accelerate(model, 1)


def with_lightning(model):
    short = {"L.Trainer(": "L.Trainer(accelerator='cpu', logger=False, max_epochs=1, "}
    names = {"L": L, "model": model, "loader": torch.utils.data.DataLoader(DATA, 2)}
    assert len(blocks("lightning.md", "python")) == 1
    run_example("lightning.md", 0, names, SMALLER | short)


def twice(rank, folder, train):
    os.chdir(folder)
    models = [Model(), Model()]
    for model in models:
        train(model)
    return [(model.steps, model.layer.weight.tolist()) for model in models]


@pytest.mark.parametrize("train", [with_accelerate, with_accelerate_steps, with_lightning])
def test_a_second_run_finds_the_first_ones_work(tmp_path, train):
    [((steps, weights), again)] = run_ranks(0, twice, tmp_path, train)
    assert (steps, again) == (4, (0, weights))


def counting_with_dcp(rank, folder):
    os.chdir(folder)
    background = dist.new_group(backend="gloo")
    for step in (1, 2):
        state = {"count": torch.zeros(1)}
        names = run("dcp", {"...": "state['count'] += 1"}, dcp=dcp, state=state, step=step, background=background)
        names["pending"].result(60)
    return state["count"].item()


def test_dcp_loads_what_it_saved(tmp_path):
    assert run_ranks(2, counting_with_dcp, tmp_path) == [2, 2]


def test_the_driver_loads_what_rays_workers_saved(tmp_path):
    in_workers, on_driver = blocks(PAGE, "python")[ADAPTERS.index("ray_train")].rsplit("\n\n", 1)
    in_workers = in_workers.replace("s3://bucket/run", str(tmp_path / "run"))

    def work():
        exec(in_workers, {"state": {"weight": torch.ones(2)}, "step": 3, "loss": 0.5})

    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)), ray_for_train():
        config = {"scaling_config": ScalingConfig(num_workers=1), "run_config": RunConfig("train", str(tmp_path))}
        result = TorchTrainer(work, **config).fit()
    assert result.metrics == {"step": 3, "loss": 0.5}
    assert eval(on_driver, {"waypost": waypost, "url_of": url_of, "result": result})["weight"].tolist() == [1, 1]
