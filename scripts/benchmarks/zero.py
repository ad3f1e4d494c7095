"""How long a save holds a DeepSpeed engine's loop, beside `engine.save_checkpoint`.

Ranks on the CPU train square layers in bf16 under AdamW, each on one thread. The stall of waypost is the call and the
next step's wait for the copy. Beside it is how much longer the save and that whole step take than a step alone, which
includes the copy's competition for the cores. Each figure is that of the slowest rank, and the first save is left out.
"""

import argparse
import os
import shutil
import sys
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import distributed, nn

import waypost
from scripts.benchmarks.measure import CORES, judge, show, timed

TARGET = 1 / 20


def _engine(stage: int, options: argparse.Namespace) -> Any:
    import deepspeed

    # Its shared-memory all-reduce would have to be compiled.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(options.width, options.width) for _ in range(options.layers)))
    config = {
        "train_micro_batch_size_per_gpu": options.batch,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000_000, "allgather_bucket_size": 10_000_000},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def _rank(rank: int, stage: int, options: argparse.Namespace, folder: Path) -> None:
    warnings.filterwarnings("ignore")
    ranks = str(options.ranks)
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=ranks, LOCAL_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GLOO_SOCKET_IFNAME="lo")
    distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=options.ranks)
    engine = _engine(stage, options)
    torch.set_num_threads(1)
    inputs = torch.randn(options.batch, options.width, dtype=torch.bfloat16)

    def step() -> None:
        engine.backward(engine(inputs).float().square().mean())
        engine.step()

    rows = []
    with waypost.Checkpointer(folder / "waypost", {"model": engine, "optimizer": engine.optimizer}) as ckpt:
        step()
        for _ in range(options.repeats + 1):
            distributed.barrier()
            plain = timed(step)
            stock = timed(lambda: engine.save_checkpoint(folder / "stock"))
            if rank == 0:
                shutil.rmtree(folder / "stock")
            distributed.barrier()
            handles: list[waypost.SaveHandle] = []
            call = timed(lambda: handles.append(ckpt.save(engine.global_steps)))  # noqa: B023
            longer = call + timed(step) - plain
            ckpt.wait()
            rows.append([stock, call, handles[0].stall_seconds, longer, plain])
    slowest = torch.tensor(rows[1:])
    distributed.all_reduce(slowest, distributed.ReduceOp.MAX)
    stock, call, stall, longer, plain = (1000 * median(column) for column in slowest.T.tolist())
    if rank == 0:
        show("engine.save_checkpoint", stock, "ms")
        show("waypost's stall", stall, "ms", f"the call {call:.1f} ms; a step of {plain:.0f} ms takes {longer:+.0f} ms")
        judge("stall / save_checkpoint", stall / stock, "", TARGET)
    distributed.destroy_process_group()


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark zero", description=__doc__)
    parser.add_argument("--stages", nargs="+", type=int, choices=(1, 2, 3), default=(1, 2, 3))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=96, help="96 of width 1024 make 1.4 GB of state")
    parser.add_argument("--batch", type=int, default=64, help="rows for each rank and step")
    parser.add_argument("--repeats", type=int, default=5, help="timed saves, of which the median is shown")
    parser.add_argument("--dir", type=Path, default=Path.cwd(), help="a folder on the disk to measure")
    options = parser.parse_args(arguments)
    if min(options.ranks, options.width, options.layers, options.batch, options.repeats) < 1:
        parser.error("the numbers must be at least 1")
    if not options.dir.is_dir():
        parser.error("--dir must be an existing folder")
    size = 14 * options.layers * options.width * (options.width + 1) / 1e6
    releases = f"torch {version('torch')}, DeepSpeed {version('deepspeed')}"
    print(f"{releases}, {CORES} cores, {options.ranks} ranks, {size:.0f} MB of state, median of {options.repeats}")
    for stage in options.stages:
        print(f"ZeRO-{stage}", flush=True)
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.dir.resolve()) as folder:
            torch.multiprocessing.start_processes(_rank, (stage, options, Path(folder)), options.ranks)
