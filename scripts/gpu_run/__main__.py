"""Check and measure waypost on this machine's GPUs in under 8 minutes, and print a table to send to its developers."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic
from typing import Any

from scripts.benchmarks.measure import CORES
from scripts.gpu_run import table, wheels
from scripts.gpu_run.parts import Parts

# Seconds from the start by which each stage is ended. A stage gets what those before it have left.
PROBED_BY, CHECKED_BY, MEASURED_BY = 120, 250, 460
CHECKS = {
    "saving": ["tests/gpu/test_saving.py"],
    "resuming": ["tests/gpu/test_resuming.py"],
    "loop": ["tests/gpu/test_elastic.py::test_a_loop_goes_on"],
    "restart": ["tests/gpu/test_elastic.py::test_a_program_restarts"],
    "pipeline": ["tests/gpu/test_elastic.py::test_a_pipeline_recovers"],
}
# In this order, each with its share of the time. `restore` reads what `snapshots` has left in memory.
MEASUREMENTS = {"dcp": 3, "saves": 3, "snapshots": 5, "restore": 2}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/test-gpu", description=__doc__)
    add, names = parser.add_argument, [*CHECKS, "speed"]
    add("--wheels", type=Path, metavar="DIR", help="take the packages that waypost needs from this folder")
    add("--download", type=Path, metavar="DIR", help="only make such a folder; this needs pip and a network")
    add("--python", default="3.12", metavar="VERSION", help="with --download: the GPU machine's Python (3.12)")
    add("--arch", default="x86_64", choices=["x86_64", "aarch64"], help="with --download: its processor (x86_64)")
    add("--device", default="cuda", choices=["cuda", "cpu", "simulated"], help="the last two rehearse without a GPU")
    add("--parts", nargs="+", choices=names, default=names, help="run only these")
    add("--logs", type=Path, metavar="DIR", help="where the table and the logs go (a new temporary folder)")
    return parser.parse_args()


def check(parts: Parts, names: list[str], deadline: float) -> list[table.Row]:
    """Side by side, as far as the cores allow. Those that must take turns share the time."""
    lanes = max(1, min(len(names), CORES // 2))

    def run(number: int) -> list[table.Row]:
        name, turns_left = names[number], -((number - len(names)) // lanes)
        options = ["-p", "scripts.gpu_run.recording", "-p", "no:cacheprovider", "--confcutdir=tests/gpu", "-v"]
        options += ["--disable-warnings", f"--basetemp={parts.scratch / name}"]
        outcome = parts.run(name, ["pytest", *options, *CHECKS[name]], (deadline - monotonic()) / turns_left)
        return table.checks(name, outcome)

    with ThreadPoolExecutor(lanes) as pool:
        try:
            return [row for rows in pool.map(run, range(len(names))) for row in rows]
        except BaseException:
            parts.stop()
            raise


def measure(parts: Parts, machine: dict[str, Any], deadline: float) -> tuple[list[str], list[table.Row]]:
    figures: dict[str, float] = {}
    notes, shares = list(machine["notes"]), dict(MEASUREMENTS)
    if machine["blocks"]:
        with tempfile.TemporaryDirectory(prefix="waypost-test-gpu-", dir="/dev/shm") as memory:
            for name in MEASUREMENTS:
                seconds = (deadline - monotonic()) * shares[name] / sum(shares.values())
                del shares[name]
                arguments = [name, machine["kind"], str(machine["blocks"]), str(parts.scratch / "roots"), memory]
                outcome = parts.run(name, ["scripts.benchmarks.gpu", *arguments], seconds)
                figures |= outcome.merged()
                notes += [f"Measuring {name} {outcome.problem}"] if outcome.problem else []
                if name == "saves":  # what it has left would take the room of the next part
                    for left in [*Path(memory).iterdir(), parts.scratch / "roots"]:
                        shutil.rmtree(left, ignore_errors=True)
    return notes, table.figures(figures, judged=machine["is_full_size"])


def run(options: argparse.Namespace, scratch: Path) -> int:
    began, paths = monotonic(), os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if options.wheels:
        paths.insert(1, str(wheels.unpack(options.wheels, scratch / "packages")))
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="waypost-test-gpu-logs-"))).resolve()
    logs.mkdir(parents=True, exist_ok=True)
    parts = Parts(logs, scratch, paths, options.device)
    probe = parts.run("machine", ["scripts.gpu_run.machine", options.device], began + PROBED_BY - monotonic())
    machine = probe.merged()
    if "refusal" in machine or probe.problem:
        sys.exit(f"test-gpu: {machine.get('refusal') or f'looking at this machine {probe.problem}'}")
    names = [name for name in CHECKS if name in options.parts]
    rows = check(parts, names, began + (CHECKED_BY if "speed" in options.parts else MEASURED_BY))
    notes, figures = measure(parts, machine, began + MEASURED_BY) if "speed" in options.parts else ([], [])
    text = table.render(machine, rows, figures, notes, monotonic() - began)
    (logs / "table.txt").write_text(f"{text}\n")
    print(f"The logs and this table are in {logs}\n\n{text}")
    return int(any(row.is_bad for row in rows + figures))


def main() -> int:
    options = parse()
    if options.download:
        wheels.download(options.download, options.python, options.arch)
        return 0
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the parts are ended and their memory is freed
    with tempfile.TemporaryDirectory(prefix="waypost-test-gpu-", ignore_cleanup_errors=True) as scratch:
        return run(options, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
