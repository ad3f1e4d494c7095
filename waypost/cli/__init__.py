"""The `waypost` command (docs/commands.md). Only `demo` and `run` import torch, and only when they are run.

`commands` registers every command. It, `conversion`, `jobs` and `operating` parse arguments and set the exit status,
with what `common` shares. `reports` builds the objects that `--json` prints, and `display` prints them for people.
"""

import gc
import os
import sys


def main() -> None:
    # NumPy would start a spinning BLAS thread per core, which no command needs. The variable is set only during the
    # import, so that child processes do not inherit it.
    is_ours = "OPENBLAS_NUM_THREADS" not in os.environ
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    from waypost.cli.commands import app, run_plain_inspect

    if is_ours:
        del os.environ["OPENBLAS_NUM_THREADS"]
    gc.freeze()  # otherwise garbage collection over the imported modules takes much of a short command's time
    gc.enable()
    if not run_plain_inspect(sys.argv[1:]):
        app(prog_name="waypost")
