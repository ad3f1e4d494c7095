"""One worker of Ray Train: `torch.save` and `report` in both upload modes, and waypost's Checkpointer."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from ray import train
from ray.train.torch import TorchTrainer

from scripts.benchmarks.adapters.job import Figures, Job
from scripts.benchmarks.ray_train_cluster import ray_for_train
from waypost.integrations.ray_train import Checkpointer
from waypost.runtime.patching import environment


def _new_job(config: dict[str, Any]) -> Job:
    job = Job(config["width"], config["repeats"])
    job.settle = train.get_all_reported_checkpoints
    return job


def _own(config: dict[str, Any], mode: Any) -> Figures:
    job = _new_job(config)

    def save(step: int) -> None:
        draft = tempfile.mkdtemp(dir=config["folder"])
        torch.save({"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}, f"{draft}/state.pt")
        train.report({"step": step}, train.Checkpoint.from_directory(draft), checkpoint_upload_mode=mode)

    return job.train(save)


def _work(config: dict[str, Any]) -> None:
    folder, modes = Path(config["folder"]), (train.CheckpointUploadMode.SYNC, train.CheckpointUploadMode.ASYNC)
    figures = {f"torch.save and report, {mode.name}": _own(config, mode) for mode in modes}
    job = _new_job(config)
    with Checkpointer(folder / "waypost", {"model": job.model, "optimizer": job.optimizer}) as ckpt:
        figures["waypost"] = job.train(ckpt.save)
    (folder / "figures.json").write_text(json.dumps(figures))


def run(folder: Path, width: int, repeats: int) -> dict[str, Figures]:
    # Ray takes one report each time it polls, and at its own 2 s the waits between saves would be most of the run.
    variables = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2", "PYTHONPATH": str(Path(__file__).parents[3])}
    with environment(variables), ray_for_train(log_to_driver=False):
        settings = {"folder": str(folder), "width": width, "repeats": repeats}
        TorchTrainer(_work, train_loop_config=settings, run_config=train.RunConfig("train", str(folder))).fit()
    return {label: Figures(*found) for label, found in json.loads((folder / "figures.json").read_text()).items()}
