"""Logs whose totals were worked out by hand."""

import tracemalloc

import msgspec
import pytest

from tests.elastic.report.pages import EPOCH, event, formed, started, steps
from waypost.elastic.report.entries import Entry, entry_of
from waypost.elastic.report.figures import Figures


def folded(*events):
    figures = Figures()
    for one in events:
        figures.add(entry_of(one))
    return figures


def spent(figures, wall=None):
    return {use: round(seconds, 5) for use, seconds in figures.record(wall)["seconds"].items() if seconds}


def test_every_second_of_a_loop_goes_to_one_use():
    figures = folded(
        started(0),
        formed(5, 0, 1),
        *steps(6, 0, 4),
        event(9.5, "saved", step=2, seconds=2, stall_seconds=0.25),
        # It froze at 9, and is found out at 19.
        event(19, "frozen", step=4, worker=1),
        event(19, "aborted", step=4),
        formed(20, 0),
        *steps(22, 4, 2),
        formed(24, 0, 2),
        event(25, "healed", step=6, worker=2),
        *steps(26, 6, 2),
        event(27.5, "worker lost", step=8, worker=3),  # a spare
        *steps(28, 8, 1),
        event(28, "left the loop", step=9),
        event(30, "saved", step=9, seconds=2, stall_seconds=0.5),
        event(31, "ended", step=9, outcome="finished"),
    )
    expected = {"start-up": 5, "training": 8.75, "stall": 0.75, "recovery": 12, "rescaling": 2, "ending": 2.5}
    assert spent(figures) == expected and sum(expected.values()) == 31
    record = figures.record()
    assert record["goodput"] == pytest.approx(8.75 / 23.5)
    assert {kind: n for kind, n in record["failures"].items() if n} == {"frozen": 1, "worker lost": 1}
    assert [record[name] for name in ("recoveries", "rescales", "redone_steps", "saved_step")] == [1, 2, 0, 9]
    assert (record["checkpoints"]["root"], record["restores"]["live"]) == (2, 1)


def test_a_restart_that_names_every_tenth_step_redoes_part_of_a_stretch():
    figures = folded(
        started(0, "restart"),
        formed(2, 0, 1),
        event(3, "restored", step=0, rank=0),
        *(event(3 + step, "step", step=step - 1) for step in (10, 20)),
        event(23, "snapshot", step=20, levels=[]),
        event(25, "error", step=20, worker=1),
        formed(26, 0, 1),
        *(event(30, "restored", step=16, rank=rank, level=level) for rank, level in enumerate(["memory", "peer"])),
        event(30, "rolled back", step=20, to=16),
        event(40, "step", step=25),
        event(41, "snapshot", step=26, levels=["memory", "peer"], metrics={"loss": "nan"}),
    )
    assert spent(figures) == {"start-up": 3, "training": 26, "recovery": 7, "redone": 4}
    record = figures.record()
    assert [record[name] for name in ("redone_steps", "workers", "snapshots", "skipped_snapshots")] == [4, 2, 1, 1]
    assert record["restores"] == {"live": 0, "memory": 1, "peer": 1, "disk": 0, "root": 0}
    assert str(record["metrics"]) == "{'loss': nan}"


def test_a_killed_run_is_resumed_and_a_finished_one_begun_anew():
    def run(time, first, *end):
        return [
            started(time),
            event(time + 1, "restored", step=first),
            formed(time + 2, 0),
            *steps(time + 3, first, 5),
            *end,
        ]

    finished = event(1008, "ended", step=8, outcome="finished")
    # The last run's clock has been set back.
    figures = folded(*run(0, 0), *run(1000, 3, finished), *run(500, 0))
    assert spent(figures) == {"start-up": 6, "training": 13, "redone": 2, "ending": 1}
    assert (figures.runs, figures.redone_steps, figures.rescales) == (3, 2, 0)


def test_an_outage_counts_while_it_lasts():
    figures = folded(started(0), formed(1, 0), *steps(2, 0, 2))
    assert spent(figures, EPOCH + 50) == {"start-up": 1, "training": 2}
    figures.add(entry_of(event(4, "worker lost", step=2, worker=0)))
    assert spent(figures, EPOCH + 50) == {"start-up": 1, "training": 2, "recovery": 47}
    assert (figures.record()["workers"], figures.recoveries) == (0, 0)


def test_the_totals_do_not_grow_with_the_job():
    figures = folded(started(0))
    tracemalloc.start()
    try:
        for n in range(2000):
            step = Entry(EPOCH + n, "step", n, metrics={f"loss {n}": 1.0})
            figures.add(msgspec.structs.replace(step, event="formed", workers=[n], purpose="train"))
            figures.add(step)
            figures.add(msgspec.structs.replace(step, event="worker lost", worker=n))
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/elastic/report/*")])
    finally:
        tracemalloc.stop()
    assert figures.recoveries == 1999
    assert sum(trace.size for trace in held.traces) < 20_000
