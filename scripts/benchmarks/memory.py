"""The memory that 100 saves take, issued as fast as they are accepted so that every slot is in use."""

import gc
import logging
import shutil
from pathlib import Path

import torch

import waypost
from scripts.benchmarks.measure import CORES, PeakMemory, in_fresh_process, judge, resident_bytes, show
from scripts.benchmarks.workloads import Workload

SLOTS = 2
_MB = 1e6


def measure(name: str, root: Path) -> dict[str, int]:
    torch.set_num_threads(CORES)
    logging.getLogger("waypost").setLevel(logging.ERROR)
    workload = Workload(name, steps=2)
    gc.collect()
    gc.disable()
    before, settled = resident_bytes(), {}
    with PeakMemory() as memory, waypost.Checkpointer(root, workload.state, keep=1, slots=SLOTS) as checkpointer:
        for step in range(1, 101):
            checkpointer.save(step)
            workload.optimizer.step()
            if step in (10, 100):
                checkpointer.wait()
                settled[step] = resident_bytes()
    shutil.rmtree(root)
    return {"state": workload.nbytes, "peak": memory.peak - before, "growth": settled[100] - settled[10]}


def run(name: str, folder: Path, repeats: int) -> None:
    used = in_fresh_process(measure, name, folder / "memory")
    show("size of the state", used["state"] / _MB, "MB")
    judge(f"peak extra memory, less {SLOTS} states", (used["peak"] - SLOTS * used["state"]) / _MB, "MB", 128)
    show("growth from save 10 to save 100, collector off", used["growth"] / _MB, "MB")
