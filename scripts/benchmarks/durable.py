"""The time from the call until a checkpoint is durable, beside a raw write of as many bytes."""

import mmap
import os
import shutil
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

import waypost
from scripts.benchmarks.measure import CORES, in_fresh_process, judge, show, sync_tree, timed
from scripts.benchmarks.workloads import Workload

_CHUNK_BYTES = 16 << 20


def raw_write(path: Path, contents: memoryview, flags: int) -> None:
    file = os.open(path, os.O_WRONLY | os.O_CREAT | flags)
    done = 0
    while done < len(contents):
        done += os.write(file, contents[done : done + _CHUNK_BYTES])
    os.fsync(file)
    os.close(file)


def measure(name: str, folder: Path, repeats: int) -> dict[str, float]:
    torch.set_num_threads(CORES)
    workload = Workload(name)
    tensors = workload.tensors()
    mapping = mmap.mmap(-1, workload.nbytes + -workload.nbytes % 4096, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a disk takes huge pages faster, and waypost stages in them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    contents = memoryview(mapping)
    parts = [tensor.clone().reshape(-1).view(torch.uint8).numpy() for tensor in tensors.values()]
    np.concatenate(parts, out=np.frombuffer(contents, np.uint8, workload.nbytes))
    del parts
    checkpointer = waypost.Checkpointer(folder / "waypost", workload.state, keep=1)
    methods = {
        "waypost": lambda: checkpointer.save().wait(),
        "direct": lambda: raw_write(folder / "other" / "raw", contents, os.O_DIRECT),
        "buffered": lambda: raw_write(folder / "other" / "raw", contents, 0),
        "dcp": lambda: (dcp.save(tensors, checkpoint_id=folder / "other"), sync_tree(folder / "other")),
    }
    times: dict[str, list[float]] = {label: [] for label in methods}
    # In turn, because a disk's speed drifts. The first round warms everything up.
    for _ in range(repeats + 1):
        for label, method in methods.items():
            (folder / "other").mkdir(parents=True)
            workload.change()
            os.sync()
            with suppress(*[OSError] * (label == "direct")):  # not every file system has direct writes
                times[label].append(timed(method))
            checkpointer.wait()
            shutil.rmtree(folder / "other")
    checkpointer.close()
    shutil.rmtree(folder)
    return {label: median(seconds[1:]) for label, seconds in times.items() if seconds}


def run(name: str, folder: Path, repeats: int) -> None:
    seconds = in_fresh_process(measure, name, folder / "durable", repeats)
    raw = {kind: seconds[kind] for kind in ("direct", "buffered") if kind in seconds}
    show("time to durable, waypost", seconds["waypost"], "s")
    show("time to durable, DCP save", seconds["dcp"], "s")
    for kind, took in raw.items():
        show(f"raw write and fsync, {kind}", took, "s")
    ratio = seconds["waypost"] / min(raw.values())
    judge("waypost / the faster raw write", ratio, "x", 1.05 if name == "gpt2" else None)
