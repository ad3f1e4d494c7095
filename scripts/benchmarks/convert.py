"""`waypost convert` beside the frameworks' own converters and cp: whole processes, until the output is on the disk.

Inputs are in the page cache. DeepSpeed's part needs deepspeed; `scripts/test-frameworks` installs it.
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

from scripts.benchmarks.measure import CORES, judge, show, sync_tree

PARTS = ("zero2", "fsdp2", "one-tensor", "many-tensors")
REPOSITORY = Path(__file__).parents[2]
_MB = 1e6
WAYPOST = (sys.executable, "-m", "waypost.cli")
_ENVIRONMENT = os.environ | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(REPOSITORY)}


class Cost(NamedTuple):
    seconds: float
    # Of the largest process, where there are several.
    peak_bytes: float
    processor_seconds: float


def cost_of(*command: object, synced: Path | None = None) -> Cost:
    """This process imports nothing large, because a child's peak memory starts from its parent's."""
    with tempfile.TemporaryFile() as log:
        began = perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=_ENVIRONMENT)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()[-3000:].decode(errors='replace')}")
    if synced:
        sync_tree(synced)
    return Cost(perf_counter() - began, usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime)


def warmed_bytes(folder: Path) -> int:
    """Read it into the page cache."""
    buffer, total = bytearray(1 << 20), 0
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                total += count
    return total


def input_for(part: str, megabytes: float, folder: Path, python: str) -> Path:
    made = folder / f"{part}-{megabytes:g}MB"
    if not made.exists():
        shutil.rmtree(draft := folder / f"{part}-draft", ignore_errors=True)
        cost_of(python, "-m", "scripts.benchmarks.convert_inputs", part, draft, megabytes)
        draft.rename(made)
    return made


def peer_of(part: str, source: Path, out: Path, python: str) -> tuple[str, list[object]] | None:
    if part == "zero2":
        folders = ["--input_folder", source / (source / "latest").read_text(), "--output_folder", out / "universal"]
        program = [python, "-m", "deepspeed.checkpoint.ds_to_universal"]
        return "ds_to_universal", [*program, *folders, "--inject_missing_state"]
    if part == "fsdp2":
        program = [python, "-m", "torch.distributed.checkpoint.format_utils"]
        return "dcp_to_torch_save", [*program, "dcp_to_torch", source, out / "whole.pt"]
    return None


def measure(part: str, source: Path, scratch: Path, python: str, repeats: int) -> None:
    out, copy = scratch / "out", scratch / "copy"
    peer, costs = peer_of(part, source, out, python), {}
    targets = {"zero2": ["deepspeed", "zarr"], "fsdp2": ["torch"]}.get(part, ["safetensors"])

    def take(label: str, folder: Path, *command: object) -> None:
        folder.mkdir()
        os.sync()
        costs.setdefault(label, []).append(cost_of(*command, synced=folder))

    show("size of the input", warmed_bytes(source) / _MB, "MB")
    # In turn, because a disk's speed drifts.
    for _ in range(repeats):
        for to in targets:
            warmed_bytes(source)
            take(to, out, *WAYPOST, "convert", source, out / "target", "--to", to)
            if peer:
                warmed_bytes(out)
                take(f"cp {to}", copy, "cp", "-R", "--reflink=never", out / "target", copy)
                shutil.rmtree(copy)
            shutil.rmtree(out)
        if peer:
            take(peer[0], out, *peer[1])
            shutil.rmtree(out)
    seconds = {label: median(cost.seconds for cost in found) for label, found in costs.items()}
    peak = {label: max(cost.peak_bytes for cost in found) / _MB for label, found in costs.items()}
    if peer:
        show(peer[0], seconds[peer[0]], "s", f"{peak[peer[0]]:.0f} MB in its largest process")
    for to in targets:
        show(f"waypost convert --to {to}", seconds[to], "s")
        if peer:
            show("  cp and sync of its output", seconds[f"cp {to}"], "s")
            faster, slower = seconds[peer[0]] / seconds[to], seconds[to] / seconds[f"cp {to}"]
            show(f"  {peer[0]} / waypost", faster, "x")
            verdict = "met" if faster >= 2.5 or slower <= 1.2 else "MISSED"
            show("  waypost / cp", slower, "x", f"target <= 1.2, or >= 2.5 on the line above: {verdict}")
        judge("  peak memory", peak[to], "MB", 400)
    judge("waypost inspect", median(cost_of(*WAYPOST, "inspect", source).seconds for _ in range(repeats)), "s", 0.5)


def has_deepspeed(python: str) -> bool:
    program = "import importlib.util as util, sys; sys.exit(not util.find_spec('deepspeed'))"
    return subprocess.run([python, "-c", program], timeout=60).returncode == 0


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark convert", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--megabytes", type=float, default=1000, help="of each input; many-tensors has ten times that")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs, of which the median is shown")
    parser.add_argument("--dir", type=Path, default=Path.cwd(), help="a folder on the disk to measure")
    parser.add_argument("--inputs", type=Path, help="keep the inputs in this folder, and reuse those that it has")
    parser.add_argument("--deepspeed-python", help="by default that of .venv-frameworks, or else this one")
    options = parser.parse_args(arguments)
    if options.repeats < 1 or options.megabytes < 1 or not options.dir.is_dir():
        parser.error("--repeats and --megabytes must be at least 1, and --dir an existing folder")
    frameworks = REPOSITORY / ".venv-frameworks" / "bin" / "python"
    deepspeed_python = options.deepspeed_python or (str(frameworks) if frameworks.exists() else sys.executable)
    # As pip has done for the peers. Under PYTHONDONTWRITEBYTECODE a checkout would be compiled anew in every run.
    compileall.compile_dir(REPOSITORY / "waypost", quiet=1)
    print(f"{CORES} cores, median of {options.repeats}")
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.dir) as scratch:
        (inputs := (options.inputs or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        for part in options.parts:
            print(f"convert: {part}", flush=True)
            python = deepspeed_python if part == "zero2" else sys.executable
            if part == "zero2" and not has_deepspeed(python):
                print(f"  not measured: {python} has no deepspeed; name one that has with --deepspeed-python")
                continue
            source = input_for(part, options.megabytes * (10 if part == "many-tensors" else 1), inputs, python)
            measure(part, source, Path(scratch), python, options.repeats)
            if options.inputs is None:
                shutil.rmtree(source)
