"""`waypost convert` of an expert model's many tensors, beside safetensors and torch: whole processes, until synced.

Inputs are in the page cache. waypost's results are compared with the peer's, and with the input after each way back.
"""

import argparse
import compileall
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from scripts.benchmarks.convert import REPOSITORY, WAYPOST, Cost, cost_of, warmed_bytes
from scripts.benchmarks.measure import CORES, judge, show

_EXPERTS = 256
_PEER = (sys.executable, "-m", "scripts.benchmarks.experts_peer")
_RENAMING = """
rules:
  - stored: model.layers.{layer}.block_sparse_moe.experts.{expert}.{matrix}.weight
    name: blocks.{layer}.experts.{expert}.{matrix}
  - stored: "{other...}"
"""
_RANK_FILES = """
files: tp{tp}_ep{ep}.safetensors
parameters: {experts: num_local_experts}
numbers:
  expert: {count: experts, over: ep}
rules:
  - stored: model.layers.{layer}.block_sparse_moe.experts.{expert}.w2.weight
    tp: {split: 1}
  - stored: model.layers.{layer}.block_sparse_moe.experts.{expert}.{matrix:w1|w3}.weight
    tp: {split: 0}
  - stored: "{other...}"
"""


class Workload(NamedTuple):
    """A Mixtral in bfloat16, whose experts have three matrices of `hidden` by `inner` each."""

    layers: int
    hidden: int
    inner: int
    layouts: tuple[str, ...]
    # The target for each conversion's time, if there is one.
    seconds: float | None


WORKLOADS = {
    "50k-tiny": Workload(65, 16, 32, ("stacks", "renamed", "rank files", "megatron"), 5),
    "90k-tiny": Workload(117, 16, 32, ("stacks", "megatron"), None),
    "50k-32KiB": Workload(65, 64, 256, ("stacks",), None),
}


def commands_for(layout: str, model: Path, there: Path, back: Path, scratch: Path) -> list[list[object]]:
    """The arguments of `waypost convert` from the model's files to the layout, and back."""
    weights, spec, single = model / "model.safetensors", scratch / "spec.yaml", ("--to", "safetensors")
    if layout == "stacks":
        return [[model, there, *single], [there, back, "--to", "hf", "--config", model / "config.json"]]
    if layout == "megatron":
        return [[model, there, "--to", "megatron", "--tp", 2, "--ep", 4], [there, back, "--to", "hf"]]
    spec.write_text(_RENAMING if layout == "renamed" else _RANK_FILES)
    # Outside the model's folder the file is read with its own names.
    (alone := scratch / "alone" / "weights.safetensors").parent.mkdir(exist_ok=True)
    alone.unlink(missing_ok=True)
    alone.hardlink_to(weights)
    if layout == "renamed":
        return [[alone, there, *single, "--spec", spec], [there, back, *single, "--to-spec", spec]]
    cut = ("--tp", 2, "--ep", 2, "--set", f"experts={_EXPERTS}")
    return [[alone, there, *single, "--to-spec", spec, *cut], [there, back, *single, "--spec", spec]]


def report(label: str, costs: list[Cost], limit: float | None, *, is_peer: bool = False) -> None:
    seconds, peak = median(cost.seconds for cost in costs), max(cost.peak_bytes for cost in costs) / 1e6
    judge(label, seconds, "s", limit)
    show("  processor time", median(cost.processor_seconds for cost in costs), "s")
    judge("  peak memory", peak, "MB", None if is_peer else 400)


def measure(workload: Workload, scratch: Path, repeats: int) -> None:
    model, out = scratch / "model", scratch / "out"
    cost_of(*_PEER, "make", model, workload.layers, _EXPERTS, workload.hidden, workload.inner)
    show("size of the input", warmed_bytes(model) / 1e6, "MB", f"{3 + workload.layers * (7 + 3 * _EXPERTS)} tensors")

    def take(costs: list[Cost], *command: object) -> None:
        costs.append(cost_of(*command, synced=out))
        warmed_bytes(out)

    for layout in workload.layouts:
        ours, peers = ([], []), ([], [])
        for repeat in range(repeats):
            out.mkdir()
            there, back = out / "there", out / "back"
            for costs, arguments in zip(ours, commands_for(layout, model, there, back, scratch), strict=True):
                take(costs, *WAYPOST, "convert", *arguments)
            if not repeat:
                cost_of(*_PEER, "compare", model / "model.safetensors", back)
            if layout == "stacks":
                shutil.rmtree(back)
                take(peers[0], *_PEER, "stack", model / "model.safetensors", out / "stacked")
                take(peers[1], *_PEER, "unstack", out / "stacked", out / "unstacked")
                if not repeat:
                    cost_of(*_PEER, "compare", out / "stacked", there)
            shutil.rmtree(out)
        for way, costs, peer in zip(("to", "from"), ours, peers, strict=True):
            report(f"waypost convert {way} {layout}", costs, workload.seconds)
            if peer:
                report(f"safetensors and torch {way} {layout}", peer, None, is_peer=True)
    shutil.rmtree(model)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark experts", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=1, help="timed runs, of which the median is shown")
    parser.add_argument("--dir", type=Path, default=Path.cwd(), help="a folder on the disk to measure")
    options = parser.parse_args(arguments)
    if options.repeats < 1 or not options.dir.is_dir():
        parser.error("--repeats must be at least 1, and --dir an existing folder")
    compileall.compile_dir(REPOSITORY / "waypost", quiet=1)  # as pip has done for the peer
    print(f"{CORES} cores, median of {options.repeats}")
    for name in options.workloads:
        print(f"experts: {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.dir) as scratch:
            measure(WORKLOADS[name], Path(scratch), options.repeats)
