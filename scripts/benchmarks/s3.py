"""Saving to and restoring from an S3 server on loopback, beside DCP through fsspec and the server's raw rate."""

import http.client
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median
from time import process_time
from urllib.parse import urlsplit

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

import waypost
from scripts.benchmarks.measure import CORES, in_fresh_process, judge, show, timed
from scripts.benchmarks.restoring import fingerprint
from scripts.benchmarks.workloads import Workload
from tests.services.s3_server import S3Server, find_weed, running_server

_RAW_OBJECT_BYTES = 16 << 20
_RAW_THREADS = 8


def raw_transfer(server: S3Server, method: str, contents: memoryview) -> Callable[[], object]:
    """Plain HTTP between one buffer and URLs that are signed beforehand, with no checksum and no commit."""
    starts = range(0, len(contents), _RAW_OBJECT_BYTES)
    sign, operation = server.client.generate_presigned_url, f"{method.lower()}_object"
    urls = {start: urlsplit(sign(operation, {"Bucket": server.bucket, "Key": f"raw/{start}"})) for start in starts}

    def transfer(start: int) -> None:
        url, part = urls[start], contents[start : start + _RAW_OBJECT_BYTES]
        with closing(http.client.HTTPConnection(url.netloc)) as connection:
            connection.request(method, f"{url.path}?{url.query}", part if method == "PUT" else None)
            reply = connection.getresponse()
            if reply.status != 200 or (method == "GET" and reply.readinto(part) != len(part)):
                raise RuntimeError(f"a raw {method} failed with status {reply.status}")

    def run_all() -> None:
        with ThreadPoolExecutor(_RAW_THREADS) as pool:
            list(pool.map(transfer, starts))

    return run_all


def measure(name: str, server: S3Server) -> dict[tuple[str, str], tuple[float, float]]:
    """Seconds on the clock and of this process's CPU, for one save and one restore by each method."""
    environment = server.environment()
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(CORES)
    workload, root = Workload(name), f"s3://{server.bucket}"
    tensors = workload.tensors()
    expected = fingerprint(tensors)
    contents = np.concatenate([tensor.reshape(-1).view(torch.uint8).numpy() for tensor in tensors.values()]).data
    times = {}

    def record(verb: str, label: str, work: Callable[[], object]) -> None:
        os.sync()
        began = process_time()
        times[verb, label] = timed(work), process_time() - began

    with waypost.Checkpointer(f"{root}/waypost", workload.state) as checkpointer:
        # Untimed: the first save prepares the staging memory, and the first use of each client loads its modules.
        checkpointer.save().wait()
        dcp.save({"warm": torch.ones(1)}, storage_writer=FsspecWriter(f"{root}/warm", sync_files=False))
        record("save", "waypost", lambda: checkpointer.save().wait())
    record("save", "DCP", lambda: dcp.save(tensors, storage_writer=FsspecWriter(f"{root}/dcp", sync_files=False)))
    record("save", "raw", raw_transfer(server, "PUT", contents))
    for label, load in {
        "waypost": lambda: waypost.load(f"{root}/waypost", into=workload.state),
        "DCP": lambda: dcp.load(tensors, storage_reader=FsspecReader(f"{root}/dcp")),
    }.items():
        torch._foreach_zero_(list(tensors.values()))
        record("restore", label, load)
        if fingerprint(workload.tensors()) != expected:
            raise RuntimeError(f"{label} restored something else than was saved")
    record("restore", "raw", raw_transfer(server, "GET", contents))
    return times


def run(name: str, folder: Path, repeats: int) -> None:
    if find_weed() is None:
        print("  not measured: put SeaweedFS's weed on PATH or in WAYPOST_WEED")
        return
    rounds = []
    for _ in range(repeats):
        # A new server each time, because SeaweedFS is slow to give back the space of what is deleted.
        with running_server(folder) as server:
            rounds.append(in_fresh_process(measure, name, server))
    for verb in ("save", "restore"):
        seconds = {}
        for label in ("waypost", "DCP", "raw"):
            seconds[label], cpu = map(median, zip(*(times[verb, label] for times in rounds), strict=True))
            show(f"S3 {verb}, {label}", seconds[label], "s", f"{cpu:.2f} s of the client's CPU")
        over_dcp, of_raw = seconds["DCP"] / seconds["waypost"], seconds["waypost"] / seconds["raw"]
        # The target is either of the two, so the second is judged only if the first is missed.
        judge("DCP / waypost", over_dcp, "x", 1.5 if name == "gpt2" else None, at_least=True)
        judge(
            "waypost / raw (the other way to the target)",
            of_raw,
            "x",
            1.1 if name == "gpt2" and over_dcp < 1.5 else None,
        )
