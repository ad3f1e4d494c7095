"""One rank of the first act's jobs: an ordinary FSDP2 training loop with a `Checkpointer`."""

import json
import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import waypost
from waypost.demo.llama import Llama
from waypost.demo.resume import SAVE_EVERY, STEPS
from waypost.demo.runner import EVENTS_FILE, SILENCE_SECONDS
from waypost.demo.text import passages


def train(root: str | None = None, staging_dir: str = "", kill_at: int | None = None) -> None:
    """Train to the last step. With no `root`, nothing is saved. The save of step `kill_at` is held for the kill."""
    state = build_state()
    if root is None:
        for step, loss in train_steps(state, 0):
            _report("trained", step, loss=loss)
        return
    if kill_at is not None:
        _hold_before_manifest(kill_at)

    def on_commit(saved: waypost.SaveReport) -> None:
        _report("committed", saved.step, url=saved.url)

    with waypost.Checkpointer(root, state, keep=3, staging_dir=staging_dir, on_commit=on_commit) as ckpt:
        restored = ckpt.restore()
        _report("restored", restored.step, level=restored.level, summary=str(restored))
        saving: deque[waypost.SaveHandle] = deque()
        for step, loss in train_steps(state, restored.step):
            _report("trained", step, loss=loss)
            # Just before the kill, wait for the earlier saves, so that their stalls are reported too.
            while saving and (saving[0].done() or step == kill_at):
                _report_stall(saving.popleft().wait())
            if step % SAVE_EVERY == 0:
                saving.append(ckpt.save(step))
            else:
                ckpt.snapshot(step)
            if step == kill_at:
                # Later snapshots would race the kill, and make the step that is restored a matter of chance.
                ckpt.wait()
        for handle in saving:
            _report_stall(handle.wait())


def build_state() -> dict[str, Any]:
    torch.manual_seed(0)
    model = Llama()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, STEPS, final_div_factor=1, cycle_momentum=False)
    loader = waypost.DataLoader(passages(64), global_batch=16)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader}


def train_steps(state: dict[str, Any], start: int) -> Iterator[tuple[int, float]]:
    """Train, giving the number of steps done and the global batch's loss after each."""
    model, optimizer, loader = state["model"], state["optimizer"], state["data"]
    for step, batch in zip(range(start, STEPS), loader.endless(), strict=False):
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


def _report(event: str, step: int | None, *, every_rank: bool = False, **fields: Any) -> None:
    """Append an event to the job's log, in one write, so that the ranks' lines do not mix."""
    if every_rank or dist.get_rank() == 0:
        with open(EVENTS_FILE, "ab", buffering=0) as log:
            log.write(json.dumps({"event": event, "time": time.time(), "step": step, **fields}).encode() + b"\n")


def _report_stall(saved: waypost.SaveReport) -> None:
    _report("saved", saved.step, every_rank=True, stall_seconds=saved.stall_seconds)


def _hold_before_manifest(step: int) -> None:
    """Act as a disk that hangs on the last file of one save. Otherwise a save this small could beat the kill."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str) and arguments[2] & os.O_CREAT:
            path = Path(arguments[0])
            if path.name.startswith("manifest.json") and path.parent.name.startswith(f"step-{step:08d}-"):
                _report("held", step, every_rank=True, folder=str(path.parent))
                threading.Event().wait()

    sys.addaudithook(hook)


def main(argument: str) -> None:
    given, timeout = json.loads(argument), timedelta(seconds=SILENCE_SECONDS)
    rank, world_size = given["rank"], given["world_size"]
    with socket.socket(fileno=given["listener_fd"]) as listener:
        host, port = listener.getsockname()
        fd = listener.detach() if rank == 0 else None
    store = dist.TCPStore(host, port, world_size, rank == 0, timeout, master_listen_fd=fd)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timeout)
    train(**given["options"])
    dist.barrier()  # the store ends when rank 0 exits
    # FSDP keeps gloo's threads alive, and one that frees a tensor while Python shuts down aborts the process.
    os._exit(0)
