"""What the demo's acts share: starting a job's processes, following its event log, and narrating it."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from waypost.elastic.driver.event_log import parse_events
from waypost.errors import DeadlineError, JobError

Event = dict[str, Any]

SILENCE_SECONDS = 300
# These files are in the job's folder, which is its working directory.
EVENTS_FILE, _OUTPUT_FILE = "events.jsonl", "output.txt"

# By default Ray sends usage statistics, and both Ray and gloo listen on an outside interface.
_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}
# With -P, a `random.py` in the working directory shadows nothing.
_COMMAND = sys.executable, "-P", "-c", "from waypost.demo.runner import child_main; child_main()"


class Demo:
    """The folders and the narration of one run of the demo."""

    def __init__(self, root: Path, scratch: Path) -> None:
        # The user may keep `root`. `scratch` is in memory, and is deleted when the demo ends.
        self.root, self.scratch = root, scratch
        # The event log that the final report is drawn from, once its job has run.
        self.event_log: Path | None = None
        self._jobs, self._folders = count(1), count()

    def say(self, text: str) -> None:
        print(text, flush=True)

    def announce(self, job: str) -> None:
        """Introduce a job. Jobs are numbered through all acts."""
        self.say(f"{next(self._jobs)}. {job}")

    def new_folder(self) -> Path:
        """Make a scratch folder. Its name is short, because Ray's Unix sockets may go in it."""
        folder = self.scratch / str(next(self._folders))
        folder.mkdir()
        return folder

    def verdict(self, faults: Sequence[str], success: str) -> bool:
        """Print the faults, or `success` if there are none. Returns whether the act has passed."""
        self.say("\n".join(f"FAILED: {fault}." for fault in faults) or success)
        return not faults


class EventNarrator:
    """Collects the events of an elastic job, and puts those about its workers into words."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._lost_at: float | None = None

    def line_for(self, event: Event) -> str | None:
        self.events.append(event)
        match event:
            case {"event": "formed", "workers": workers}:
                return f"the group is worker{'s' * (len(workers) > 1)} {', '.join(map(str, workers))}"
            case {"event": "scaled", "most": most}:
                return f"asked for {most} workers"
            case {"event": "healed", "worker": worker, "nbytes": nbytes}:
                return f"worker {worker} got {nbytes:,} bytes of state from its peers"
            case {"event": "worker lost", "worker": worker, "pid": pid}:
                self._lost_at = event["time"]
                return f"worker {worker} (pid {pid}) is dead"
            case {"event": "step"} if self._lost_at is not None:
                seconds, self._lost_at = event["time"] - self._lost_at, None
                return f"committed {seconds:.2f} s after the loss was noticed"
        return None


@contextmanager
def start_job(folder: Path, module: str, *arguments: str, pass_fds: Sequence[int] = ()) -> Iterator[Iterator[Event]]:
    """For each of `arguments`, start a process in `folder` that calls `module.main(argument)`.

    Yields the events that the processes append to `EVENTS_FILE`, as they come, until all have exited. Leaving the block
    sends SIGKILL to the processes and to all that they have started.
    """
    ours = {"WAYPOST_HOME": str(folder), "RAY_TMPDIR": str(folder), "RAY_ADDRESS": "local", "OMP_NUM_THREADS": "1"}
    processes: list[subprocess.Popen[bytes]] = []
    with ExitStack() as stack:
        stack.callback(_kill_sessions, processes)
        output = stack.enter_context(open(folder / _OUTPUT_FILE, "ab"))
        for argument in arguments:
            process = subprocess.Popen(
                [*_COMMAND, module, argument],
                stdin=subprocess.PIPE,  # see `child_main`
                stdout=output,
                stderr=output,
                pass_fds=pass_fds,
                cwd=folder,  # Ray puts the working directory on its workers' path
                start_new_session=True,  # so that Ctrl-C reaches only the demo
                env=os.environ | _LOOPBACK | ours | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
            processes.append(process)
        yield _follow(folder, processes)


def child_main() -> None:
    """The entry point of a job's process. It exits when its stdin closes, so that it cannot outlive the demo."""

    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    import_module(sys.argv[1]).main(sys.argv[2])


def _follow(folder: Path, processes: list[subprocess.Popen[bytes]]) -> Iterator[Event]:
    log, seen, last_event_at = folder / EVENTS_FILE, 0, time.monotonic()
    while True:
        statuses = [process.poll() for process in processes]
        if new := parse_events(log.read_bytes())[seen:] if log.exists() else []:
            seen, last_event_at = seen + len(new), time.monotonic()
            yield from new
        if status := next(filter(None, statuses), None):
            output = (folder / _OUTPUT_FILE).read_text(errors="replace")[-4000:].strip()
            raise JobError(f"the demo's job ended with status {status}, after this output:\n{output}")
        if None not in statuses:
            return
        if time.monotonic() - last_event_at > SILENCE_SECONDS:
            raise DeadlineError(f"the demo's job was silent for {SILENCE_SECONDS} s; is the machine overloaded?")
        time.sleep(0.1)


def _kill_sessions(leaders: list[subprocess.Popen[bytes]]) -> None:
    """Kill whole sessions: Ray's processes would follow their driver, but might write to the folder as they exit."""
    sessions, deadline = {leader.pid for leader in leaders}, time.monotonic() + SILENCE_SECONDS
    while (alive := list(_processes_in(sessions))) and time.monotonic() < deadline:
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.02)
    for leader in leaders:
        leader.communicate()


def _processes_in(sessions: set[int]) -> Iterator[psutil.Process]:
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) in sessions and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                yield process
