"""The program under test: it restores, checks what it got, and then saves, takes snapshots and pins as planned.

Each step takes a batch from forked loader workers, as a trainer does.
"""

import logging
import os
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import waypost
from scripts.soaks.loading import ones
from scripts.soaks.saving.journal import Journal
from scripts.soaks.saving.truth import Mark, State
from waypost.universal_format import run_log
from waypost.universal_format.log_records import CheckpointRecord
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import open_storage

DEADLINE_SECONDS = 60

# Entered by each rank around its Checkpointer, to bring about or record the faults.
Rig = Callable[[int, Journal], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Setup:
    """What all lives of a run share."""

    url: str
    folder: Path
    rows: int
    # The Checkpointer's keyword arguments.
    options: dict[str, Any]

    @property
    def journal(self) -> Path:
        return self.folder / "journal"

    def open(self, state: State, **options: Any) -> waypost.Checkpointer:
        return waypost.Checkpointer(self.url, state, timeout=DEADLINE_SECONDS, signals=(), **self.options | options)


@dataclass(frozen=True)
class Life:
    number: int
    # One letter for each rank: the name of its node.
    nodes: str
    # What the life does at each step.
    actions: list[str]

    @property
    def world_size(self) -> int:
        """As `tests.ranks` counts: 0 is one process with no group."""
        return len(self.nodes) if len(self.nodes) > 1 else 0


def draw_options(random: Random, local_dir: Path | None) -> dict[str, Any]:
    options = {"keep": random.choice([1, 1, 2]), "keep_every": random.choice([None, None, 16])}
    options |= {"slots": random.choice([1, 2]), "memory_keep": random.choice([1, 1, 2])}
    if local_dir is None:
        return options
    return options | {"local_dir": local_dir, "local_keep": random.choice([1, 2]), "local_every": random.choice([1, 2])}


def draw_actions(random: Random, count: int, *, snapshots: bool = True) -> list[str]:
    """Some lives let their saves pile up, and others wait for most."""
    weights = {"save": 6, "save pinned": 1, "snapshot": 5 * snapshots}
    patience = random.choice([0.1, 0.7])
    return [
        " ".join([action, *["wait"] * (random.random() < patience), *random.choice([[], [], ["pin"], ["unpin"]])])
        for action in random.choices(list(weights), list(weights.values()), k=count)
    ]


def live(rank: int, setup: Setup, life: Life, rig: Rig) -> None:
    journal, state = Journal(setup.journal, life.number, rank), State(setup.rows, rank, len(life.nodes))
    with (setup.folder / "warnings").open("a") as warnings:
        os.dup2(warnings.fileno(), 2)
    logging.basicConfig(format=f"life {life.number} rank {rank}: %(message)s")
    try:
        with rig(rank, journal), setup.open(state, node=life.nodes[rank]) as checkpointer:
            report = checkpointer.restore()
            journal.write("restored", **describe_restore(state, report))
            step, batches = report.step, ones(workers=2, epoch_length=3)
            for action in life.actions:
                step += int(next(batches))
                _take_step(checkpointer, state, Mark(life.number, step), action.split(), journal)
                if rank == 0:
                    _change_pins(setup.url, action.split(), journal)
            journal.write("ending", mark=state.mark)
    except Exception as error:
        journal.write("raised", on_purpose=isinstance(error, waypost.WaypostError), error=traceback.format_exc())
    else:
        journal.write("closed")


def describe_restore(state: State, report: waypost.RestoreReport) -> dict[str, Any]:
    wrong = state.wrong_parts(report.world_size or 0) + ["report"] * (report.step != state.mark.step)
    return {"mark": state.mark, "wrong": wrong, "level": report.level, "report": str(report)}


def mark_of(checkpoint: CheckpointRecord) -> Mark:
    return Mark(int(checkpoint.metrics.get("life", -1)), checkpoint.step or 0)


def _take_step(
    checkpointer: waypost.Checkpointer, state: State, mark: Mark, words: list[str], journal: Journal
) -> None:
    state.move_to(mark)
    metrics = {"life": mark.life}
    if "save" in words:
        journal.write("saving", mark=mark, pin="pinned" in words)
        handle = checkpointer.save(mark.step, metrics=metrics, pin="pinned" in words)
    else:
        handle = checkpointer.snapshot(mark.step, metrics=metrics, block=True)
    journal.watch(mark, handle)
    if "wait" in words:
        journal.write("waited", mark=mark, snapshot="snapshot" in words, levels=handle.wait().levels)


def _change_pins(url: str, words: list[str], journal: Journal) -> None:
    """As `waypost pin` does beside a running job. The oldest is chosen because retention is about to take it."""
    if "pin" not in words and "unpin" not in words:
        return
    storage = open_storage(url)
    run = read_run(storage)
    if "unpin" in words:
        for checkpoint in (found for found in run.checkpoints if found.folder in run.pinned):
            journal.write("unpinning", mark=mark_of(checkpoint))
            run_log.unpin(storage, checkpoint)
            journal.write("unpinned", mark=mark_of(checkpoint))
    elif run.checkpoints:
        journal.write("pinning", mark=mark_of(run.checkpoints[0]))
        with suppress(waypost.NotFoundError):
            run_log.pin(storage, run.checkpoints[0])
            journal.write("pinned", mark=mark_of(run.checkpoints[0]))
