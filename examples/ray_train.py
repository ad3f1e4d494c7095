"""Ray Train with waypost. Kill a worker: Ray starts them again, and they resume from the newest snapshot.

pip install ".[ray-train]"
python examples/ray_train.py runs/ray [--workers 2]
"""

import argparse
from pathlib import Path

import torch
from ray import train
from ray.train.torch import TorchTrainer, get_device, prepare_model
from torch import nn
from torch.utils.data import TensorDataset

import waypost
from waypost.integrations.ray_train import Checkpointer, url_of


def work(config):
    torch.manual_seed(0)
    inputs = torch.randn(1024, 16)
    loader = waypost.DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), global_batch=32)
    model = prepare_model(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)))
    optimizer = torch.optim.AdamW(model.parameters())

    with Checkpointer(config["root"], {"model": model, "optimizer": optimizer, "data": loader}, keep=2) as ckpt:
        for _, (inputs, targets) in zip(ckpt.steps(config["steps"], save_every=500), loader.endless(), strict=False):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs.to(get_device())), targets.to(get_device()))
            loss.backward()
            if ckpt.check(loss=loss):
                optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda path: Path(path).resolve(), help="one that all nodes share")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()

    result = TorchTrainer(
        work,
        train_loop_config={"root": str(options.folder / "checkpoints"), "steps": options.steps},
        scaling_config=train.ScalingConfig(num_workers=options.workers),
        run_config=train.RunConfig(
            name="train",
            storage_path=str(options.folder),
            failure_config=train.FailureConfig(max_failures=3),
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()
    print(result.metrics, list(waypost.load(url_of(result.checkpoint))["model"]))


if __name__ == "__main__":
    main()
