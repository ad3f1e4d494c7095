"""What a snapshot at every step adds to the step, with one training thread and the other cores spare."""

import shutil
from pathlib import Path
from statistics import median

import torch

import waypost
from scripts.benchmarks.measure import in_fresh_process, judge, show, timed
from scripts.benchmarks.training import STEPS_PER_SAVE, AsyncDcp
from scripts.benchmarks.workloads import Workload


def measure(name: str, folder: Path, repeats: int) -> dict[str, float]:
    torch.set_num_threads(1)
    workload = Workload(name)

    def step() -> None:
        workload.backward()
        workload.optimizer.step()

    def with_snapshot() -> None:
        snapshot = checkpointer.snapshot()
        step()
        # Whatever has not finished by now would have slowed the next step, so it counts.
        if snapshot.wait().skipped:
            raise RuntimeError("a snapshot was skipped")

    with waypost.Checkpointer(folder / "waypost", workload.state) as checkpointer:
        for _ in range(2):
            with_snapshot()
        # In pairs, because a machine's speed drifts by more than the difference.
        pairs = [(timed(step), timed(with_snapshot)) for _ in range(3 * repeats)]
    dcp = AsyncDcp(workload, folder / "dcp")
    steps = [timed(lambda n=number: (dcp.save(n * STEPS_PER_SAVE), step())) for number in range(repeats + 2)]
    dcp.wait()
    shutil.rmtree(folder)
    plain = median(first for first, _ in pairs)
    return {
        "step": plain,
        "waypost": median(second / first for first, second in pairs) - 1,
        "DCP": median(steps[2:]) / plain - 1,
    }


def run(name: str, folder: Path, repeats: int) -> None:
    result = in_fresh_process(measure, name, folder / "snapshots", repeats)
    show("a step, on one thread", result["step"], "s")
    judge("added by a snapshot at every step", 100 * result["waypost"], "%", 3 if result["step"] >= 1 else None)
    show("added by DCP async_save at every step", 100 * result["DCP"], "%")
