"""Measure waypost beside its peers. gpt2 is 1.5 GB of GPT-2 and AdamW state, and small is 5,000 small tensors."""

import argparse
import sys
import tempfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from scripts.benchmarks.measure import CORES

PARTS = ("training", "durable", "restoring", "memory", "snapshots", "levels", "s3", "unchanged")
COMMANDS = ("adapters", "convert", "elastic", "experts", "guard", "pipeline", "scale", "zero")
WORKLOADS = ("gpt2", "small")


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in COMMANDS:
        import_module(f"scripts.benchmarks.{sys.argv[1]}").main(sys.argv[2:])
        return
    epilog = f"The commands {', '.join(COMMANDS)} have their own options."
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__, epilog=epilog)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=7, help="timed runs, of which the median is shown")
    parser.add_argument("--dir", type=Path, default=Path.cwd(), help="a folder on the disk to measure")
    options = parser.parse_args()
    if options.repeats < 1 or not options.dir.is_dir():
        parser.error("--repeats must be at least 1, and --dir an existing folder")
    print(f"torch {version('torch')}, {CORES} cores, median of {options.repeats}")
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.dir) as folder:
        for workload in options.workloads:
            for part in options.parts:
                print(f"{workload}: {part}", flush=True)
                import_module(f"scripts.benchmarks.{part}").run(workload, Path(folder), options.repeats)


if __name__ == "__main__":
    main()
