"""`waypost demo`: train a small Llama through a kill during a save, through lost workers, and through a lost stage.

The demo has three acts: `resume` (whose ranks run `resume_rank`), `data_parallel` and `pipeline`. Each starts and
narrates its jobs with `runner`, and trains `llama` on `text`. Only the ranks and workers import torch.
"""

import os
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from waypost.demo import data_parallel, pipeline, resume
from waypost.demo.runner import Demo
from waypost.elastic.report.log_files import Stretch, read_log
from waypost.elastic.report.page import write_page
from waypost.errors import UsageError

__all__ = ["run_demo"]


def write_report(demo: Demo) -> bool:
    """Write the HTML report on the data-parallel job, to a file that outlasts the demo."""
    if demo.event_log is None or find_spec("matplotlib") is None:
        demo.say("The page that shows what happened to a job needs waypost[ray,report].")
        return True
    descriptor, page = tempfile.mkstemp(prefix="waypost-demo-", suffix=".html")
    os.close(descriptor)
    write_page(read_log([Stretch(demo.event_log)]), Path(page))
    demo.say(f"`waypost report` has drawn the job that gained and lost workers. Open it in a browser:\n{page}")
    return True


# Each act returns whether its checks have passed. Only the report depends on an earlier act.
ACTS: tuple[Callable[[Demo], bool], ...] = (resume.run_act, data_parallel.run_act, pipeline.run_act, write_report)


def run_demo(root: Path | None = None) -> int:
    """Run the demo and return its exit status. The checkpoints stay in `root`, if given; it must be new or empty."""
    if root is None:
        with tempfile.TemporaryDirectory(prefix="waypost-demo-") as folder:
            return run_demo(Path(folder))
    try:
        root.mkdir(parents=True, exist_ok=True)
        if any(root.iterdir()):
            raise UsageError(f"{root} is not empty; give the demo a new or empty folder")
    except OSError as error:
        raise UsageError(f"the demo cannot use {root} ({error.strerror}); give it a new or empty folder") from error
    # Snapshots go to a temporary folder, so that none stays in memory however the demo ends.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="waypost-demo-", dir=memory) as scratch:
        demo = Demo(root, Path(scratch))
        for number, act in enumerate(ACTS):
            if number:
                demo.say("")
            if not act(demo):
                return 1
    return 0
