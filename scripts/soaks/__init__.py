"""The soaks in docs/faults.md: long runs of seeded faults, each checked against an independent truth.

Each of `KINDS` is a module or package here with a `main(arguments)` that returns the exit status. They may use the
tests' helpers.
"""

import argparse
from collections.abc import Callable

KINDS = ("kills", "power", "elastic", "pipeline", "partition", "guard")


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return whole_number
