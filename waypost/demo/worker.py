"""One rank of a demo job: an ordinary FSDP2 training loop with a `Checkpointer`."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import waypost
from waypost.demo.job import SILENCE_SECONDS, Committed, Event, Held, Job, Launch, Restored, Saved, Trained
from waypost.demo.llama import Llama
from waypost.demo.text import passages

Report = Callable[[Event], object]


def train(job: Job, report: Report) -> None:
    state = build(job)
    if job.root is None:
        for step, loss in steps(state, 0, job.steps):
            report(Trained(step, loss))
        return

    def on_commit(saved: waypost.SaveReport) -> None:
        report(Committed(saved.step or 0, saved.url or ""))

    with waypost.Checkpointer(job.root, state, keep=3, staging_dir=job.staging_dir, on_commit=on_commit) as ckpt:
        restored = ckpt.restore()
        report(Restored(restored.step, restored.level, str(restored)))
        saving: deque[waypost.SaveHandle] = deque()
        for step, loss in steps(state, restored.step, job.steps):
            report(Trained(step, loss))
            # A job about to be killed reports what it still can.
            while saving and (saving[0].done() or step == job.kill_at):
                report(_saved(saving.popleft()))
            if step % job.save_every == 0:
                saving.append(ckpt.save(step))
            else:
                ckpt.snapshot(step)
            if step == job.kill_at:
                # Later snapshots would race the kill, and make the step that is restored a matter of chance.
                ckpt.wait()
        for handle in saving:
            report(_saved(handle))


def build(job: Job) -> dict[str, Any]:
    torch.manual_seed(0)
    model = Llama()
    mesh = init_device_mesh("cpu", (job.world_size,))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, job.steps, final_div_factor=1, cycle_momentum=False
    )
    loader = waypost.DataLoader(passages(64), global_batch=16)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader}


def steps(state: dict[str, Any], start: int, stop: int) -> Iterator[tuple[int, float]]:
    """Train, giving the number of steps done and the global batch's loss after each."""
    model, optimizer, loader = state["model"], state["optimizer"], state["data"]
    for step, batch in zip(range(start, stop), loader.endless(), strict=False):
        inputs, targets = batch[:, :-1], batch[:, 1:]
        # 16 samples do not divide among 3 ranks, so a mean of each rank's mean would be off.
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
        loss = loss / (loader.current_global_batch * targets.shape[1])
        (loss * dist.get_world_size()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        state["scheduler"].step()
        total = loss.detach()
        dist.all_reduce(total)
        yield step + 1, total.item()


def _saved(handle: waypost.SaveHandle) -> Saved:
    saved = handle.wait()
    assert saved.step is not None
    return Saved(saved.step, saved.stall_seconds)


def _hold_before_manifest(step: int, report: Report) -> None:
    """Act as a disk that hangs on the last file of one save. Unheld, a save this small could outrun the kill."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str) and arguments[2] & os.O_CREAT:
            path = Path(arguments[0])
            if path.name.startswith("manifest.json") and path.parent.name.startswith(f"step-{step:08d}-"):
                report(Held(str(path.parent)))
                threading.Event().wait()

    sys.addaudithook(hook)


def _leave_with_the_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    launch = msgspec.json.decode(sys.argv[1], type=Launch)
    job, rank, timeout = launch.job, launch.rank, timedelta(seconds=SILENCE_SECONDS)
    threading.Thread(target=_leave_with_the_launcher, daemon=True).start()

    def report(event: Event) -> None:
        # One short write, so that the ranks' lines do not mix.
        if rank == 0 or isinstance(event, Saved | Held):
            os.write(launch.events_fd, msgspec.json.encode(event) + b"\n")

    # The launcher prints the restore's report itself.
    logging.getLogger("waypost").addFilter(lambda record: not record.getMessage().startswith("restored step"))
    if job.kill_at is not None:
        _hold_before_manifest(job.kill_at, report)
    store = dist.TCPStore(  # type: ignore[attr-defined]
        "127.0.0.1", launch.port, job.world_size, rank == 0, timeout, master_listen_fd=launch.listener_fd
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=job.world_size, timeout=timeout)
    train(job, report)
    dist.barrier()  # rank 0 takes the store with it
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
