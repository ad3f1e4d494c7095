"""Cut the power after each call by which a job changes its root or its local disk, and check the restart.

A run is recorded once, with some of its lives killed just before a sync. `disk` then says what each cut may leave:
nothing that was not synced, or a seeded part of it. The seed does not fix the order of different threads' calls.
"""

import logging
import re
import shutil
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from random import Random
from unittest import mock

import waypost
from scripts.soaks.power.disk import Disk, Image, lay_out
from scripts.soaks.power.recorder import SYNCS, Recorder
from scripts.soaks.saving.job import DEADLINE_SECONDS, Life, Setup, describe_restore, draw_actions, draw_options, live
from scripts.soaks.saving.journal import Event, Journal, read_events
from scripts.soaks.saving.promises import BrokenPromiseError, Promises, require
from scripts.soaks.saving.series import Tally, Trial, parser_of, play_series
from scripts.soaks.saving.truth import Mark, State
from tests.ranks import start_ranks

_NODE = "a"
_ROWS = 12


@dataclass(frozen=True)
class Cut:
    image: Image
    promises: Promises
    # The last call before the cut, and its place in the journal.
    call: Event
    line: int
    # The chance with which each change that was not synced has survived.
    kept: float


def main(arguments: list[str] | None = None) -> int:
    parser = parser_of("power", __doc__, faults=1000)
    parser.add_argument("--omit-syncs", action="store_true", help="remove each kind of sync from one run in turn")
    options = parser.parse_args(arguments)
    if options.omit_syncs:
        options.run = options.run or 0
        return play_series("scripts/soak power --omit-syncs", options, omit_each_sync)
    return play_series("scripts/soak power", options, play)


def play(trial: Trial, tally: Tally) -> None:
    setup, lives = draw_run(trial)
    cuts = list(cuts_of(setup, record(setup, lives), trial.random, subsets=2))
    # The cuts are shuffled, so that a run which ends early has not only tried its beginning.
    for cut in trial.random.sample(cuts, min(len(cuts), trial.faults_left)):
        tally.count("restarts checked, by level", restart_after(setup, cut) or "nothing yet")
        tally.count("of what was not synced", "part was kept" if cut.kept else "all was lost")
        tally.count("the last call was on", area_of(cut.call["path"]))
        tally.faults += 1
        if trial.is_late:
            break


def omit_each_sync(trial: Trial, tally: Tally) -> None:
    setup, lives = draw_run(trial)
    events = record(setup, lives)
    for kind in sorted({kind_of(event["path"]) for event in events if event.get("call") in SYNCS}):
        noticed = breaks_a_promise(setup, without_syncs(kind, events), trial.random)
        tally.count("noticed without the syncs of" if noticed else "no harm came without the syncs of", kind)
    tally.faults += 1


def draw_run(trial: Trial) -> tuple[Setup, list[tuple[Life, int | None]]]:
    """A random run: its setup, and its lives, each with the sync at which it is killed."""
    random, drive = trial.random, trial.folder / "drive"
    options = draw_options(random, random.choice([None, drive / "scratch/job", drive / "scratch/job"]))
    options |= {"staging_dir": trial.memory, "single_writer": random.random() < 0.2}
    # The first syncs of a run are those of its folders, so early kills matter most.
    kills = [int(2 ** random.uniform(0, 6)) - 1 for _ in range(random.randrange(3))]
    lives = [
        (Life(number, _NODE * random.choice([1, 1, 2]), draw_actions(random, random.randint(4, 8))), fatal_sync)
        for number, fatal_sync in enumerate([*kills, None], 1)
    ]
    return Setup(str(drive / "runs/run"), trial.folder, _ROWS, options), lives


def record(setup: Setup, lives: list[tuple[Life, int | None]]) -> list[Event]:
    (drive := _drive(setup)).mkdir()
    for life, fatal_sync in lives:
        journal, recorder = Journal(setup.journal, life.number), Recorder(drive, fatal_sync)
        journal.write("planned", plan=f"{setup} {life} {recorder}")
        with start_ranks(life.world_size, live, setup, life, recorder) as ranks:
            ranks.outcomes(2 * DEADLINE_SECONDS, ranks=range(len(life.nodes)) if fatal_sync is None else [0])
        recorder.look(journal, set(), "end", drive)
        events = [event for event in read_events(setup.journal) if event["life"] == life.number]
        ending = next((event for event in events if event["kind"] in ("killed", "closed", "raised")), {})
        require(ending.get("kind") in ("killed", "closed"), f"life {life.number} failed: {ending.get('error')}")
    return list(read_events(setup.journal))


def cuts_of(setup: Setup, events: list[Event], random: Random, subsets: int) -> Iterator[Cut]:
    """Each cut comes as late as it can, just before the next call. Those that would repeat a check are left out."""
    disk, promises, seen = Disk(), Promises(setup), set()
    call, told = None, 0
    for line, event in enumerate([*events, {"kind": "call"}]):
        if event["kind"] != "call":
            promises.follow([event])
            told += event["kind"] in ("pinned", "unpinned") or _is_durable(event)
            continue
        if call is not None:
            disk.follow(call)
            for kept in [0.0, *(random.choice([0.2, 0.5, 0.8]) for _ in range(subsets))]:
                if (key := (disk.after_power_loss(kept, random), told)) not in seen:
                    seen.add(key)
                    (after := deepcopy(promises)).lose_memory()
                    yield Cut(key[0], after, call, line, kept)
        call = event


def _is_durable(event: Event) -> bool:
    return event["kind"] == "reached" and not {"disk", "root"}.isdisjoint(event["levels"])


def restart_after(setup: Setup, cut: Cut) -> str | None:
    """Check the root, then restore and save again in this process. Returns the level that the restore needed."""
    for folder in (_drive(setup), setup.options["staging_dir"]):
        shutil.rmtree(folder)
        folder.mkdir()
    lay_out(cut.image, _drive(setup))
    promises, state = deepcopy(cut.promises), State(setup.rows)
    try:
        with mock.patch("os.fsync"), mock.patch.object(logging.getLogger("waypost"), "disabled", True):
            promises.check_root()
            with setup.open(state, node=_NODE, local=True) as checkpointer:
                report = checkpointer.restore()
                promises.check_restore(describe_restore(state, report))
                state.move_to(mark := Mark(99, report.step + 1))
                checkpointer.save(mark.step, metrics={"life": mark.life})
            promises.follow(
                [{"kind": "saving", "mark": mark, "pin": False}, {"kind": "reached", "mark": mark, "levels": ["root"]}]
            )
            promises.check_root()
    except (BrokenPromiseError, waypost.WaypostError) as error:
        shutil.rmtree(left := setup.folder / "left-by-the-cut", ignore_errors=True)
        left.mkdir()
        lay_out(cut.image, left)
        raise BrokenPromiseError(
            f"with the power cut after {cut.call['call']} of {cut.call['path']}, before event {cut.line} of the "
            f"journal, and {cut.kept:.0%} of what was not synced kept: {error}"
        ) from error
    return report.level


def without_syncs(kind: str, events: list[Event]) -> list[Event]:
    """A sync changes nothing that a running job can see, so leaving it out of the record is removing it."""
    return [e | {"synced": None} if e["kind"] == "call" and kind_of(e["path"]) == kind else e for e in events]


def breaks_a_promise(setup: Setup, events: list[Event], random: Random) -> bool:
    try:
        for subsets in (0, 1):
            for cut in reversed(list(cuts_of(setup, events, random, subsets))):
                restart_after(setup, cut)
    except BrokenPromiseError:
        return True
    return False


def kind_of(path: str) -> str:
    """The path with * for all that differs between two saves."""
    return re.sub(r"step-[^/]*?-[0-9a-f]{8}|(?<=shared-)[^/.]+|[0-9a-f]{16,}(-[0-9a-f]+)?|[0-9]+", "*", path)


def area_of(path: str) -> str:
    areas = {"scratch": "the local disk", "/pins": "pins", "/log": "the log", "/checkpoints": "the root's checkpoints"}
    areas["/shared"] = "the root's shared files"
    return next((name for part, name in areas.items() if part in path), "the root's folders")


def _drive(setup: Setup) -> Path:
    return setup.folder / "drive"
