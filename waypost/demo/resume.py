"""The demo's first act: a job is killed during a save and resumed on more ranks, and compared with one that is not."""

import json
import math
import socket
from dataclasses import dataclass, field
from pathlib import Path

from waypost.demo.runner import Demo, Event, start_job

STEPS, SAVE_EVERY, KILL_AT = 60, 10, 40
# Sums over 3 ranks round differently from sums over 2.
TOLERANCE = 1e-4


@dataclass
class JobOutcome:
    """What the ranks of one job have reported. The dicts are by step."""

    restored: Event | None = None
    losses: dict[int, float] = field(default_factory=dict)
    stall_seconds: dict[int, float] = field(default_factory=dict)  # of the slowest rank
    committed: dict[int, str] = field(default_factory=dict)
    killed_writing: str | None = None  # the folder of the save that the kill interrupted


def run_job(folder: Path, world_size: int, **options: object) -> JobOutcome:
    """Run the ranks until they finish, or kill them once a save is held. `options` are those of `resume_rank.train`."""
    outcome = JobOutcome()
    # Given only an address, torch's store would listen on every interface.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        common = {"world_size": world_size, "listener_fd": listener.fileno(), "options": options}
        ranks = [json.dumps(common | {"rank": rank}) for rank in range(world_size)]
        with start_job(folder, "waypost.demo.resume_rank", *ranks, pass_fds=[listener.fileno()]) as events:
            for event in events:
                match event:
                    case {"event": "restored"}:
                        outcome.restored = event
                    case {"event": "trained", "step": step, "loss": loss}:
                        outcome.losses[step] = loss
                    case {"event": "saved", "step": step, "stall_seconds": seconds}:
                        outcome.stall_seconds[step] = max(seconds, outcome.stall_seconds.get(step, 0.0))
                    case {"event": "committed", "step": step, "url": url}:
                        outcome.committed[step] = url
                    case {"event": "held", "folder": attempt}:
                        outcome.killed_writing = attempt
                        break
    return outcome


def run_act(demo: Demo) -> bool:
    saving = {"root": str(demo.root.absolute()), "staging_dir": str(demo.new_folder())}
    demo.say(f"Training a byte-level Llama on Python's reference manual for {STEPS} steps, under FSDP2.\n")
    demo.announce("On 2 ranks, uninterrupted and without checkpoints.")
    control = run_job(demo.new_folder(), 2)

    demo.announce(f"On 2 ranks again, saving to {demo.root} every {SAVE_EVERY} steps, and to memory at the others.")
    killed = run_job(demo.new_folder(), 2, **saving, kill_at=KILL_AT)
    if killed.killed_writing is None:
        demo.say(f"FAILED: the save of step {KILL_AT} was not interrupted.")
        return False
    attempt = Path(killed.killed_writing)
    left = sorted(path.name for path in attempt.iterdir())
    demo.say(f"   Held the save of step {KILL_AT} short of its manifest, and sent SIGKILL to both ranks.")
    demo.say(f"   Left in {attempt.name}: {', '.join(left)}")

    demo.announce("On 3 ranks, from the same root.")
    resumed = run_job(demo.new_folder(), 3, **saving)
    if resumed.restored is not None:
        demo.say("\n".join(f"   {line}" for line in resumed.restored["summary"].splitlines()))
    if KILL_AT in resumed.committed:
        demo.say(f"   Finished the killed save, as {Path(resumed.committed[KILL_AT]).name}")

    demo.say(f"\n{_table(control, killed, resumed)}\n")
    gaps = [abs(loss - control.losses.get(step, math.nan)) for step, loss in resumed.losses.items()]
    success = f"The resumed run matches the uninterrupted one: no loss differs by more than {max(gaps, default=0):.1e}."
    return demo.verdict(find_faults(control, killed, resumed), success)


def find_faults(control: JobOutcome, killed: JobOutcome, resumed: JobOutcome) -> list[str]:
    """Every way in which the three jobs fall short of what the demo claims."""
    faults = []
    restored = resumed.restored
    if restored is None or restored["step"] != KILL_AT:
        faults.append(f"the run did not resume from step {KILL_AT}")
    elif restored["level"] != "memory":
        faults.append(f"the state came from the {restored['level']}, not from memory")
    if KILL_AT in killed.committed or KILL_AT not in resumed.committed:
        faults.append("the resumed run did not finish the killed save")
    for name, history, first, last in [("killed", killed, 1, KILL_AT), ("resumed", resumed, KILL_AT + 1, STEPS)]:
        for step in range(first, last + 1):
            loss, expected = history.losses.get(step, math.nan), control.losses.get(step, math.nan)
            if not abs(loss - expected) <= TOLERANCE:
                faults.append(f"at step {step} the {name} run's loss is {loss:.6f}, not {expected:.6f}")
                break
    return faults


def _table(control: JobOutcome, killed: JobOutcome, resumed: JobOutcome) -> str:
    stalls = {step: f"{took * 1e3:.1f} ms" for step, took in (killed.stall_seconds | resumed.stall_seconds).items()}
    rows = [["step", "uninterrupted", "killed (2 ranks)", "resumed (3 ranks)", "save stall"]]
    for step in sorted({1, *range(5, STEPS + 1, 5), *sorted(resumed.losses)[:1]}):
        losses = [f"{run.losses[step]:.6f}" if step in run.losses else "" for run in (control, killed, resumed)]
        rows.append([str(step), *losses, stalls.get(step, "")])
    widths = [len(title) for title in rows[0]]
    return "\n".join("   ".join(map(str.rjust, row, widths)).rstrip() for row in rows)
