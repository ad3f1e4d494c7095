"""Write the checkpoint that later releases must go on loading: `python scripts/make_fixtures.py`.

Run it once for each release of waypost and each supported release of torch, and commit the folder. Every number is
exact in float32, so that tests/checkpoint/test_compatibility.py can work it out with neither library.
"""

import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import waypost

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "fixtures"


def trained_state() -> dict[str, Any]:
    model = nn.ModuleDict({"embed": nn.Embedding(3, 2), "norm": nn.BatchNorm1d(2), "head": nn.Linear(2, 3, bias=False)})
    model["head"].weight = model["embed"].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5, betas=(0.5, 0.75))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        for parameter in model.parameters():
            parameter.grad = torch.arange(1.0, parameter.numel() + 1).view_as(parameter)
        optimizer.step()
        scheduler.step()
    for tensor in model.state_dict().values():
        tensor.copy_(torch.arange(tensor.numel()).view_as(tensor) + 10)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": torch.amp.GradScaler("cpu", init_scale=8),
        "values": {"best": float("inf"), "shape": (1, 2), "by_step": {5: b"\0"}},
        "arrays": [torch.tensor([1.5, -2], dtype=torch.bfloat16), np.arange(3, dtype=np.int16), "plain"],
    }


def main() -> None:
    folder = FIXTURES / f"waypost-{waypost.__version__}-torch-{torch.__version__.partition('+')[0]}"
    if folder.exists():
        sys.exit(f"{folder} exists, and a fixture is never rewritten")
    state = trained_state()
    random.seed(1)
    np.random.seed(2)
    torch.manual_seed(3)
    with tempfile.TemporaryDirectory() as root:
        waypost.save(root, state, 2)
        shutil.copytree(root, folder)
    print(folder)


if __name__ == "__main__":
    main()
