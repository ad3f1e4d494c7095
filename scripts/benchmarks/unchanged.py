"""Saving a frozen model with a small trained adapter, beside saving the adapter alone and saving all with DCP."""

import os
import shutil
from pathlib import Path
from statistics import median

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import waypost
from scripts.benchmarks.measure import CORES, in_fresh_process, judge, show, sync_tree, timed
from scripts.benchmarks.workloads import WORKLOADS

_MB = 1e6


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def measure(name: str, folder: Path, repeats: int) -> dict[str, float]:
    torch.set_num_threads(CORES)
    base = WORKLOADS[name]()[0].requires_grad_(False)
    # As large as LoRA of rank 8 on GPT-2's attention.
    adapter = nn.ParameterList(nn.Parameter(torch.randn(8, 1536)) for _ in range(24))
    optimizer = torch.optim.AdamW(adapter.parameters())
    state = {"model": nn.ModuleDict({"base": base, "adapter": adapter}), "optimizer": optimizer}
    root, other = folder / "waypost", folder / "other"

    def train() -> None:
        sum(weight.square().sum() for weight in adapter).backward()
        optimizer.step()

    def save_adapter() -> None:
        torch.save({"adapter": adapter.state_dict(), "optimizer": optimizer.state_dict()}, other / "adapter.pt")

    peers = {"adapter": save_adapter, "dcp": lambda: dcp.save(state["model"].state_dict(), checkpoint_id=other)}
    found: dict[str, list[float]] = {}
    # Each round is a restart, whose second save is a steady one.
    for _ in range(repeats + 1):
        with waypost.Checkpointer(root, state) as checkpointer:
            measured = {"restore": timed(checkpointer.restore)}
            for save in ("first", "steady"):
                train()
                before, handle = _size_of(root), checkpointer.save()
                train()
                report = handle.wait()
                measured |= {f"{save} bytes": _size_of(root) - before, f"{save} durable": report.durable_seconds}
            measured["stall"] = handle.stall_seconds
        for label, save_with in peers.items():
            other.mkdir()
            os.sync()
            measured[label] = timed(lambda save_with=save_with: (save_with(), sync_tree(other)))
            measured[f"{label} bytes"] = _size_of(other)
            shutil.rmtree(other)
        for label, value in measured.items():
            found.setdefault(label, []).append(value)
    shutil.rmtree(folder)
    changed = 3 * sum(weight.nbytes for weight in adapter)
    return {label: median(values[1:]) for label, values in found.items()} | {"changed": changed}


def run(name: str, folder: Path, repeats: int) -> None:
    result = in_fresh_process(measure, name, folder / "unchanged", repeats)
    limit = 1.05 * result["changed"] / _MB + 1
    show("changed between two saves", result["changed"] / _MB, "MB")
    judge("written by a later save", result["steady bytes"] / _MB, "MB", limit)
    judge("written by the first save after a restart", result["first bytes"] / _MB, "MB", limit)
    show("written by torch.save of the adapter alone", result["adapter bytes"] / _MB, "MB")
    show("written by DCP, of the model", result["dcp bytes"] / _MB, "MB")
    show("stall, waypost", 1000 * result["stall"], "ms")
    show("time to durable, waypost", result["steady durable"], "s")
    show("time to durable, the first after a restart", result["first durable"], "s")
    show("torch.save of the adapter alone, and fsync", result["adapter"], "s")
    show("DCP save and fsync", result["dcp"], "s")
    show("restore, waypost", result["restore"], "s")
