"""The demo's three jobs, and the comparison of their losses."""

import math
import os
import tempfile
from pathlib import Path

from waypost.demo.job import History, Job, run_job
from waypost.errors import UsageError

STEPS, SAVE_EVERY, KILL_AT = 60, 10, 40
# Sums over 3 ranks round differently from sums over 2.
TOLERANCE = 1e-4


def run_demo(root: Path | None = None) -> int:
    """Run the demo and return its exit status. The checkpoints stay in `root`, if given; it must be new or empty."""
    if root is None:
        with tempfile.TemporaryDirectory(prefix="waypost-demo-") as folder:
            return run_demo(Path(folder))
    _prepare(root)
    # A folder of its own, so that nothing stays in memory however the demo ends.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="waypost-demo-", dir=memory) as staging_dir:
        return _tell(root, staging_dir)


def _tell(root: Path, staging_dir: str) -> int:
    _say(f"Training a byte-level Llama on Python's reference manual for {STEPS} steps, under FSDP2.\n")
    _say("1. On 2 ranks, uninterrupted and without checkpoints.")
    control = run_job(Job(2, STEPS, SAVE_EVERY))

    _say(f"2. On 2 ranks again, saving to {root} every {SAVE_EVERY} steps, and to memory at the others.")
    killed = run_job(Job(2, STEPS, SAVE_EVERY, str(root), staging_dir, KILL_AT))
    if killed.killed_writing is None:
        _say(f"FAILED: the save of step {KILL_AT} was not interrupted.")
        return 1
    attempt = Path(killed.killed_writing)
    left = sorted(path.name for path in attempt.iterdir())
    _say(f"   Held the save of step {KILL_AT} short of its manifest, and sent SIGKILL to both ranks.")
    _say(f"   Left in {attempt.name}: {', '.join(left)}")

    _say("3. On 3 ranks, from the same root.")
    resumed = run_job(Job(3, STEPS, SAVE_EVERY, str(root), staging_dir))
    if resumed.restored is not None:
        _say("\n".join(f"   {line}" for line in resumed.restored.summary.splitlines()))
    if KILL_AT in resumed.committed:
        _say(f"   Finished the killed save, as {Path(resumed.committed[KILL_AT]).name}")

    _say(f"\n{_table(control, killed, resumed)}\n")
    if faults := find_faults(control, killed, resumed):
        _say("\n".join(f"FAILED: {fault}." for fault in faults))
        return 1
    worst = max(abs(loss - control.losses[step]) for step, loss in resumed.losses.items())
    _say(f"The resumed run matches the uninterrupted one: no loss differs by more than {worst:.1e}.")
    return 0


def find_faults(control: History, killed: History, resumed: History) -> list[str]:
    """Every way in which the three jobs fall short of what the demo claims."""
    faults = []
    restored = resumed.restored
    if restored is None or restored.step != KILL_AT:
        faults.append(f"the run did not resume from step {KILL_AT}")
    elif restored.level != "memory":
        faults.append(f"the state came from the {restored.level}, not from memory")
    if KILL_AT in killed.committed or KILL_AT not in resumed.committed:
        faults.append("the resumed run did not finish the killed save")
    for name, history, first, last in [("killed", killed, 1, KILL_AT), ("resumed", resumed, KILL_AT + 1, STEPS)]:
        for step in range(first, last + 1):
            loss, expected = history.losses.get(step, math.nan), control.losses.get(step, math.nan)
            if not abs(loss - expected) <= TOLERANCE:
                faults.append(f"at step {step} the {name} run's loss is {loss:.6f}, not {expected:.6f}")
                break
    return faults


def _prepare(root: Path) -> None:
    try:
        root.mkdir(parents=True, exist_ok=True)
        used = any(root.iterdir())
    except OSError as error:
        raise UsageError(f"the demo cannot use {root} ({error.strerror}); give it a new or empty folder") from error
    if used:
        raise UsageError(f"{root} is not empty; give the demo a new or empty folder")


def _table(control: History, killed: History, resumed: History) -> str:
    stalls = {
        step: f"{seconds * 1e3:.1f} ms" for run in (killed, resumed) for step, seconds in run.stall_seconds.items()
    }
    rows = [["step", "uninterrupted", "killed (2 ranks)", "resumed (3 ranks)", "save stall"]]
    for step in sorted({1, *range(5, STEPS + 1, 5), *sorted(resumed.losses)[:1]}):
        losses = [f"{run.losses[step]:.6f}" if step in run.losses else "" for run in (control, killed, resumed)]
        rows.append([str(step), *losses, stalls.get(step, "")])
    return "\n".join(
        "   ".join(cell.rjust(len(title)) for cell, title in zip(row, rows[0], strict=True)).rstrip() for row in rows
    )


def _say(text: str) -> None:
    print(text, flush=True)
