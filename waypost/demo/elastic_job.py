"""An elastic job in a process of its own, which starts a Ray and takes it along when it ends."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from waypost.demo.job import SILENCE_SECONDS
from waypost.elastic.driver.event_log import parse_events
from waypost.errors import DeadlineError, JobError

# In the job's folder, which is its working directory.
EVENTS_FILE, _OUTPUT_FILE = "events.jsonl", "output.txt"

Event = dict[str, Any]

# Left alone, Ray reports its use and listens on an outside interface, and so does gloo.
_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}


@contextmanager
def started(folder: Path, module: str, *arguments: str) -> Iterator[Iterator[Event]]:
    """Run a module that logs to `EVENTS_FILE`. Yields its events as they come, and they end when it has."""
    ours = {"WAYPOST_HOME": str(folder), "RAY_TMPDIR": str(folder), "RAY_ADDRESS": "local", "OMP_NUM_THREADS": "1"}
    with open(folder / _OUTPUT_FILE, "wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.PIPE,  # see `leave_with_the_launcher`
            stdout=output,
            stderr=output,
            cwd=folder,  # Ray puts it on its workers' path
            start_new_session=True,  # Ctrl-C is for us alone
            env=os.environ | _LOOPBACK | ours | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    try:
        yield _follow(folder, process)
    finally:
        _end_session(process.pid)
        process.communicate()


def leave_with_the_launcher() -> None:
    """The module calls this first, so that it cannot outlive the demo."""

    def wait() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _follow(folder: Path, process: subprocess.Popen[bytes]) -> Iterator[Event]:
    log, told, heard = folder / EVENTS_FILE, 0, time.monotonic()
    while True:
        status = process.poll()
        if news := parse_events(log.read_bytes())[told:] if log.exists() else []:
            told, heard = told + len(news), time.monotonic()
            yield from news
        if status == 0:
            return
        if status is not None:
            output = (folder / _OUTPUT_FILE).read_text(errors="replace")[-4000:].strip()
            raise JobError(f"the demo's elastic job ended with status {status}, after this output:\n{output}")
        if time.monotonic() - heard > SILENCE_SECONDS:
            raise DeadlineError(f"the demo's job was silent for {SILENCE_SECONDS} s; is the machine overloaded?")
        time.sleep(0.1)


def _end_session(session: int) -> None:
    """Ray's processes would follow their driver, but might write to the folder on their way out."""
    deadline = time.monotonic() + SILENCE_SECONDS
    while (alive := list(_members(session))) and time.monotonic() < deadline:
        for pid in alive:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def _members(session: int) -> Iterator[int]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            state, _, _, its_session, *_ = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
            if int(its_session) == session and state != b"Z":
                yield int(pid)
