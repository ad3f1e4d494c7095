"""Restoring from files in the page cache, with as many threads as there are cores for everyone."""

import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from xxhash import xxh3_64_intdigest

import waypost
from scripts.benchmarks.measure import CORES, in_fresh_process, judge, show, timed
from scripts.benchmarks.workloads import Workload


def loaders(workload: Workload, folder: Path, tensors: dict[str, torch.Tensor]) -> dict[str, Callable[[], object]]:
    def from_safetensors() -> None:
        for key, tensor in load_file(folder / "state.safetensors").items():
            tensors[key].copy_(tensor)

    load = waypost.load  # imported now, as the peers are
    return {
        "waypost": lambda: load(folder / "waypost", into=workload.state),
        "safetensors": from_safetensors,
        "DCP": lambda: dcp.load(tensors, checkpoint_id=folder / "dcp"),
    }


def fingerprint(tensors: dict[str, torch.Tensor]) -> dict[str, int]:
    return {key: xxh3_64_intdigest(tensor.clone().reshape(-1).numpy()) for key, tensor in tensors.items()}


def warm(name: str, folder: Path, repeats: int) -> tuple[dict[str, float], dict[str, int]]:
    torch.set_num_threads(CORES)
    workload = Workload(name)
    tensors = workload.tensors()
    expected = fingerprint(tensors)
    waypost.save(folder / "waypost", workload.state)
    save_file(tensors, folder / "state.safetensors")
    dcp.save(tensors, checkpoint_id=folder / "dcp")
    times: dict[str, list[float]] = {}
    for _ in range(repeats + 1):
        for label, load in loaders(workload, folder, tensors).items():
            torch._foreach_zero_(list(tensors.values()))
            times.setdefault(label, []).append(timed(load))
            if fingerprint(workload.tensors()) != expected:
                raise RuntimeError(f"{label} restored something else than was saved")
    return {label: median(seconds[1:]) for label, seconds in times.items()}, expected


def untouched_slots(workload: Workload) -> dict[str, torch.Tensor]:
    """What a peer needs beside the model's tensors, since only waypost makes an optimizer's slots by itself."""
    slots = {}
    for name, parameter in workload.model.named_parameters():
        slots |= {f"optimizer.{name}.{slot}": torch.empty_like(parameter) for slot in ("exp_avg", "exp_avg_sq")}
        slots[f"optimizer.{name}.step"] = torch.empty(())
    return slots


def fresh(name: str, folder: Path, label: str, expected: dict[str, int]) -> float:
    torch.set_num_threads(CORES)
    workload = Workload(name, steps=0)
    tensors = workload.tensors() | untouched_slots(workload)
    seconds = timed(loaders(workload, folder, tensors)[label])
    if fingerprint(tensors | workload.tensors()) != expected:
        raise RuntimeError(f"{label} restored something else than was saved")
    return seconds


def run(name: str, folder: Path, repeats: int) -> None:
    folder /= "restore"
    folder.mkdir()
    seconds, expected = in_fresh_process(warm, name, folder, repeats)
    for label, took in seconds.items():
        show(f"warm restore into touched tensors, {label}", took, "s")
    targets = name == "gpt2"
    judge("waypost / safetensors", seconds["waypost"] / seconds["safetensors"], "x", 1.1 if targets else None)
    judge("DCP / waypost", seconds["DCP"] / seconds["waypost"], "x", 3 if targets else None, at_least=True)
    for label in seconds:
        took = median(in_fresh_process(fresh, name, folder, label, expected) for _ in range(3))
        show(f"warm restore in a fresh process, {label}", took, "s")
    shutil.rmtree(folder)
