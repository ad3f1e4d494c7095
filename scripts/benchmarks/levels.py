"""Restoring a snapshot from this node's memory beside a memcpy, and from peers beside a raw loopback transfer."""

import ctypes
import logging
import multiprocessing
import os
import shutil
import socket
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

import waypost
from scripts.benchmarks.measure import CORES, in_fresh_process, judge, show, timed
from scripts.benchmarks.restoring import fingerprint
from scripts.benchmarks.workloads import Workload


class _Crash(Exception):
    """Leaving by an exception keeps the snapshots."""


def _crash_after_snapshot(root: Path, state: dict[str, object], **options: object) -> None:
    with suppress(_Crash), waypost.Checkpointer(root, state, **options) as checkpointer:
        checkpointer.snapshot(1).wait()
        raise _Crash


def _timed_restore(checkpointer: waypost.Checkpointer, workload: Workload, expected: object, level: str) -> float:
    report = checkpointer.restore()
    if list(report.bytes_by_level) != [level] or fingerprint(workload.tensors()) != expected:
        raise RuntimeError(f"the state did not come whole from {level}: {report}")
    return report.seconds


def from_memory(name: str, root: Path, repeats: int) -> tuple[dict[str, float], dict[str, int]]:
    torch.set_num_threads(CORES)
    workload = Workload(name)
    expected = fingerprint(workload.tensors())
    _crash_after_snapshot(root, workload.state)
    source, target = (torch.ones(workload.nbytes, dtype=torch.uint8) for _ in range(2))
    times: dict[str, list[float]] = {"waypost": [], "memcpy": [], "copy_": []}
    with suppress(_Crash), waypost.Checkpointer(root, workload.state) as checkpointer:
        for _ in range(repeats + 1):
            torch._foreach_zero_(list(workload.tensors().values()))
            times["waypost"].append(_timed_restore(checkpointer, workload, expected, "memory"))
            times["memcpy"].append(timed(lambda: ctypes.memmove(target.data_ptr(), source.data_ptr(), len(source))))
            times["copy_"].append(timed(lambda: target.copy_(source)))
        raise _Crash
    return {label: median(seconds[1:]) for label, seconds in times.items()}, expected


def fresh(name: str, root: Path, expected: dict[str, int]) -> float:
    torch.set_num_threads(CORES)
    workload = Workload(name, steps=0)
    with waypost.Checkpointer(root, workload.state) as checkpointer:
        return _timed_restore(checkpointer, workload, expected, "memory")


def from_peers(rank: int, name: str, folder: Path, k: int, repeats: int) -> dict[str, float]:
    """Rank 0 has the state and loses its node. Under parity, the others hold as much of their own to be read."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    logging.getLogger("waypost").setLevel(logging.ERROR)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store")), rank=rank, world_size=k + 1)
    workload = None if rank else Workload(name)
    shared = [workload.nbytes if workload else None]
    dist.broadcast_object_list(shared)
    raw = torch.ones(shared[0], dtype=torch.uint8)
    state = workload.state if workload else {f"other{rank}": raw if k > 1 else 0}
    options = {"redundancy": (k, 1)}
    _crash_after_snapshot(folder / "run", state, node=rank, **options)
    times: dict[str, list[float]] = {"waypost": [], "raw": []}
    expected = fingerprint(workload.tensors()) if workload else None
    with waypost.Checkpointer(folder / "run", state, node=rank or "new", **options) as checkpointer:
        for _ in range(repeats + 1):
            if workload:
                torch._foreach_zero_(list(workload.tensors().values()))
            dist.barrier()
            if workload:
                times["waypost"].append(_timed_restore(checkpointer, workload, expected, "peer"))
            else:
                checkpointer.restore(skip="other*")
            times["raw"].append(_raw_transfer(rank, memoryview(raw.numpy())))
    if workload:  # what the lost node held
        with waypost.Checkpointer(folder / "run", {}, node=0, local=True) as checkpointer:
            checkpointer.snapshot().wait()
    return {label: median(seconds[1:]) for label, seconds in times.items() if seconds}


def _raw_transfer(rank: int, buffer: memoryview) -> float:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        addresses = [listener.getsockname()]
        dist.broadcast_object_list(addresses)
        if rank == 1:
            with socket.create_connection(addresses[0]) as connection:
                connection.sendall(buffer)
        if rank:
            return 0.0
        with listener.accept()[0] as connection:
            return timed(lambda: _receive(connection, buffer))


def _receive(connection: socket.socket, buffer: memoryview) -> None:
    while buffer and (count := connection.recv_into(buffer)):
        buffer = buffer[count:]


def run(name: str, folder: Path, repeats: int) -> None:
    targets, folder = name == "gpt2", folder / "levels"
    seconds, expected = in_fresh_process(from_memory, name, folder / "memory", repeats)
    show("restore from node memory into touched tensors", seconds["waypost"], "s")
    show("one memcpy of as many bytes", seconds["memcpy"], "s")
    show(f"the same by torch's copy_ on {CORES} threads", seconds["copy_"], "s")
    judge("waypost / memcpy", seconds["waypost"] / seconds["memcpy"], "x", 1.5 if targets else None)
    show("restore from node memory in a fresh process", in_fresh_process(fresh, name, folder / "memory", expected), "s")
    for k, kind in ((1, "a peer's replica"), (2, "2+1 parity")):
        (place := folder / f"peers-{k}").mkdir()
        with ProcessPoolExecutor(k + 1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            ranks = [pool.submit(from_peers, rank, name, place, k, repeats) for rank in range(k + 1)]
            seconds, *_ = (rank.result(timeout=1800) for rank in ranks)
        show(f"restore from {kind}", seconds["waypost"], "s")
        show("raw loopback transfer of as many bytes", seconds["raw"], "s")
        judge("waypost / raw", seconds["waypost"] / seconds["raw"], "x", 1.5 if targets and k == 1 else None)
    shutil.rmtree(folder)
