"""Each part is a process with a time budget. It records as it goes, so what it found before a hang is kept."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from time import monotonic, sleep
from typing import Any

REPOSITORY = Path(__file__).parents[2]
_RECORDS = "WAYPOST_TEST_RECORDS"


def record(**fields: Any) -> None:
    """For a part to call."""
    with open(os.environ[_RECORDS], "a") as file:
        file.write(json.dumps(fields) + "\n")


@dataclass
class Outcome:
    records: list[dict[str, Any]]
    # How it ended, if not well.
    problem: str | None

    def merged(self) -> dict[str, Any]:
        return {name: value for fields in self.records for name, value in fields.items()}


class Parts:
    def __init__(self, logs: Path, scratch: Path, paths: list[str], device: str) -> None:
        self.logs, self.scratch = logs, scratch
        self._is_stopped = False
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in paths if path),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "OMP_WAIT_POLICY": "PASSIVE",
            "WAYPOST_TEST_DEVICE": device,
            "WAYPOST_TEST_PRELOADER": "tests.gpu.preload",
        }
        # Where torch was installed without bytecode, every part would spend most of its time compiling it.
        if (torch := find_spec("torch")) and not os.path.exists(torch.cached or ""):
            self._environment |= {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}

    def stop(self) -> None:
        self._is_stopped = True

    def run(self, name: str, module_and_arguments: list[str], seconds: float) -> Outcome:
        print(f"{name}: up to {seconds:.0f} s", file=sys.stderr, flush=True)
        deadline, records, log = monotonic() + seconds, self.scratch / f"{name}.jsonl", self.logs / f"{name}.log"
        records.write_text("")
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", *module_and_arguments],
                cwd=REPOSITORY,
                env=self._environment | {_RECORDS: str(records)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            while (status := process.poll()) is None and monotonic() < deadline and not self._is_stopped:
                sleep(0.05)
            if status is None:
                process.send_signal(signal.SIGABRT)  # faulthandler writes each thread's stack to the log
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
        finally:
            _kill_session(process.pid)
        problem = None
        if status is None:
            problem = f"was stopped after {seconds:.0f} s; see {log.name}"
        elif status:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2][:200]
            problem = f"ended with status {status}: {last}; see {log.name}"
        return Outcome([json.loads(line) for line in records.read_text().split("\n")[:-1]], problem)


def _kill_session(leader: int) -> None:
    """Ranks have process groups of their own, but stay in the part's session."""
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if os.getsid(int(entry)) == leader:
                os.kill(int(entry), signal.SIGKILL)
