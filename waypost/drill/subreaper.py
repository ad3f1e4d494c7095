"""Runs a command, and kills all that it started once it ends or standard input closes, as when the drill dies.

A process group is not enough, since torchrun gives each rank a session of its own. Orphans are handed to this process
instead, so killing its children until there are none reaches them all, each before its own children. This file is run
as a script, with the standard library alone.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

KILL_SECONDS = 60.0
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36


def main(name: str, _folder: str, *command: str) -> int:
    """Run `command`. A descendant that has lost its environment finds the drill by `name` and `_folder`."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # a scheduler signals the drill too, which then ends this
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    while (status := process.poll()) is None and not select.select([sys.stdin], [], [], 0.05)[0]:
        pass
    _kill_all()
    status = -signal.SIGKILL if status is None else status
    return 128 - status if status < 0 else status


def _kill_all() -> None:
    deadline = time.monotonic() + KILL_SECONDS
    with suppress(ChildProcessError):  # there is none left
        while time.monotonic() < deadline:
            for pid in _children():
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _children() -> list[int]:
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
