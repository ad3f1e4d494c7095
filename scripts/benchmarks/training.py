"""What checkpointing costs a real training loop: the stall at each save, and the time of the whole run."""

import shutil
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import waypost
from scripts.benchmarks.measure import CORES, in_fresh_process, judge, show, timed
from scripts.benchmarks.workloads import Workload

STEPS_PER_SAVE = 4


class NoCheckpoints:
    def __init__(self, workload: Workload, root: Path) -> None:
        self.workload, self.root = workload, root

    def save(self, step: int) -> float:
        """Returns the stall, leaving out any wait for the save before."""
        return 0.0

    def fence(self) -> None:
        """Called before each optimizer step."""

    def wait(self) -> None:
        """Returns once everything is durable."""


class Waypost(NoCheckpoints):
    def __init__(self, workload: Workload, root: Path) -> None:
        self.checkpointer = waypost.Checkpointer(root, workload.state, keep=1)

    def save(self, step: int) -> float:
        return timed(lambda: self.checkpointer.save(step))

    def fence(self) -> None:
        self.checkpointer.fence()

    def wait(self) -> None:
        self.checkpointer.wait()


class AsyncDcp(NoCheckpoints):
    """At its best: a reused stager, and a flat dict of tensors that is built outside the timing."""

    def __init__(self, workload: Workload, root: Path) -> None:
        super().__init__(workload, root)
        options = StagingOptions(
            use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
        )
        self._stager, self._tensors = DefaultStager(options), workload.tensors()
        self._pending: Any = None

    def save(self, step: int) -> float:
        self.wait()
        began = perf_counter()
        # Two folders in turn, so that it keeps a whole checkpoint at all times without paying for deletes.
        folder = self.root / str(step // STEPS_PER_SAVE % 2)
        self._pending = dcp.async_save(self._tensors, checkpoint_id=folder, async_stager=self._stager)
        return perf_counter() - began

    def wait(self) -> None:
        if self._pending is not None:
            self._pending.result()


def train(name: str, method: type[NoCheckpoints], root: Path, saves: int) -> dict[str, float]:
    torch.set_num_threads(CORES)
    workload = Workload(name)
    saver, stalls, began = method(workload, root), [], 0.0
    for _ in range(STEPS_PER_SAVE):
        workload.backward()
        workload.optimizer.step()
    # The first save also claims the root and plans the layout, and is reported apart.
    for number in range(saves + 1):
        if number == 1:
            saver.wait()
            began = perf_counter()
        stall = saver.save(number * STEPS_PER_SAVE)
        for _ in range(STEPS_PER_SAVE):
            workload.backward()
            stall += timed(saver.fence)
            workload.optimizer.step()
        stalls.append(stall)
    saver.wait()
    seconds = perf_counter() - began
    shutil.rmtree(root, ignore_errors=True)
    return {"first": stalls[0], "stall": median(stalls[1:]), "worst": max(stalls[1:]), "run": seconds}


def run(name: str, folder: Path, repeats: int) -> None:
    plain, ours, theirs = (
        in_fresh_process(train, name, method, folder / "training", repeats)
        for method in (NoCheckpoints, Waypost, AsyncDcp)
    )
    targets = name == "gpt2"
    judge("stall, waypost (call and fence)", 1000 * ours["stall"], "ms", 10 if targets else None)
    show("stall, waypost, worst", 1000 * ours["worst"], "ms")
    show("stall, DCP async_save with a reused stager", 1000 * theirs["stall"], "ms")
    judge("DCP / waypost", theirs["stall"] / ours["stall"], "x", 50 if targets else None, at_least=True)
    judge("stall of the first save, waypost", 1000 * ours["first"], "ms", round(1000 * theirs["stall"]))
    show("stall of the first save, DCP", 1000 * theirs["first"], "ms")
    show(f"{repeats * STEPS_PER_SAVE} steps, no checkpoints", plain["run"], "s")
    for label, result in (("waypost", ours), ("DCP", theirs)):
        remark = f"{result['run'] / plain['run'] - 1:+.1%}"
        show(f"the same with a save every {STEPS_PER_SAVE} steps, {label}", result["run"], "s", remark)
