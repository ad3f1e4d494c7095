"""A framework that is too old is refused by name."""

import importlib

import pytest
import torch

import waypost
from scripts.versions.environments import floor_of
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
