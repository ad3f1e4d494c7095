"""A framework that is too old is refused by name, and the oldest one's own ways do no harm."""

import importlib

import pytest
import torch

import waypost
from scripts.versions.environments import floor_of
from tests.integrations.stock_runs import DATA, assert_close, steady, train
from tests.ranks import run_ranks
from waypost.integrations.accelerate import ResumableLoader
from waypost.integrations.common import OLDEST
from waypost.integrations.lightning import WaypostCheckpoint
from waypost.integrations.ray_train import Checkpointer
from waypost.integrations.transformers import Trainer

USES = {
    "accelerate": ("1.9.0", lambda root: ResumableLoader(torch.utils.data.DataLoader([0]))),
    "lightning": ("2.5.6", WaypostCheckpoint),
    "ray": ("2.50.1", lambda root: Checkpointer(root, {})),
    "transformers": ("5.2.0.dev0", lambda root: Trainer(checkpoint=root)),
}


@pytest.mark.parametrize("package", OLDEST)
def test_a_release_below_the_extras_range_is_refused(tmp_path, monkeypatch, package):
    release, use = USES[package]
    monkeypatch.setattr(importlib.import_module(package), "__version__", release)
    with pytest.raises(waypost.UsageError, match=f"{package} {release} .* install {package}>={floor_of(package)}$"):
        use(tmp_path)


def at_another_accumulation(rank, folder):
    options = {"data": DATA[:16], "model": steady, "seed": 0}
    truth = train(folder / "stock", stock=True, save_strategy="no", **options).weights
    train(folder / "run", crash=4, **options)
    run = train(folder / "run", resume=True, per_device_train_batch_size=4, gradient_accumulation_steps=1, **options)
    assert run.began == 3
    assert_close(run.weights, truth)


@pytest.mark.usefixtures("preloaded_frameworks")
def test_the_gradients_keep_their_scale_at_another_accumulation(tmp_path):
    run_ranks(0, at_another_accumulation, tmp_path)
