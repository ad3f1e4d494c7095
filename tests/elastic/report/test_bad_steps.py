"""The guard's events in the figures and on the page, from logs whose totals were worked out by hand."""

import pytest

from tests.cli.calling import invoke
from tests.elastic.report.pages import event, formed, reported, started, steps, write_log
from tests.elastic.report.test_figures import folded, spent

SAMPLES = "epoch 0 positions 8:12 (indices 5, 70, 2, 31)"


def vetoed(time, step):
    return event(time, "step vetoed", step=step, cause="non-finite", loss="nan", grad_norm="inf", message="a veto")


def skipped(time, step):
    return event(time, "step skipped", step=step, cause="non-finite", samples=SAMPLES, message="a skip")


def rolled_back(time, step, to, left_out, cause="diverged"):
    return event(time, "rolled back", step=step, to=to, left_out=left_out, cause=cause, message=f"back to {to}")


def counts(figures, *names):
    return [figures.record()[name] for name in names]


def troubled_job():
    """Each try at a step takes a second."""
    return [
        started(0),
        *(event(0, "worker started", worker=number, host=f"node-{number}") for number in (0, 1)),
        formed(2, 0, 1),
        *steps(3, 0, 4),
        vetoed(7, 4),
        event(8, "worker at fault", step=4, worker=1, cause="non-finite", count=1, message="it was worker 1"),
        *steps(8, 4, 3),
        event(10, "audit", step=6, exact=2),
        event(10, "audit", step=6, unchecked=2),
        vetoed(11, 7),
        event(12, "step vetoed", step=7, cause="non-finite", tries=2),
        skipped(12, 7),
        *steps(13, 8, 2),
        event(14, "audit failed", step=9, message="they differ"),
        rolled_back(15, 10, 4, [6, 10]),
        formed(16, 0, 1),
        *steps(17, 4, 2),
        *steps(19, 10, 2),
        event(20, "ended", step=12, outcome="finished"),
    ]


def test_only_the_steps_that_the_weights_have_count_as_training():
    figures = folded(*troubled_job())
    # Steps 0 to 5, 10 and 11 stay. Three tries were thrown away, and steps 6, 8 and 9 were left out afterwards.
    assert spent(figures) == {"start-up": 2, "training": 8, "bad steps": 6, "recovery": 2, "redone": 2}
    assert counts(figures, "step", "redone_steps", "left_out_steps", "goodput") == [12, 2, 4, pytest.approx(8 / 18)]
    assert counts(figures, "vetoed_steps", "skipped_steps", "rollbacks") == [2, 1, 1]
    assert counts(figures, "worker_faults", "audits", "failed_audits", "step_seconds") == [1, 1, 1, 1]


def test_steps_that_are_left_out_twice_count_once_and_may_end_the_job():
    first = [started(0), formed(0, 0), *steps(1, 0, 6), rolled_back(6, 6, 4, [4, 6]), *steps(7, 6, 2)]
    figures = folded(*first, rolled_back(8, 8, 3, [3, 8]), event(8, "ended", step=8, outcome="finished"))
    assert spent(figures) == {"training": 3, "bad steps": 5}
    assert counts(figures, "step", "left_out_steps", "redone_steps", "rollbacks") == [8, 5, 0, 2]


def test_steps_that_are_trained_on_after_all_are_no_longer_left_out():
    first = [started(0), formed(0, 0), *steps(1, 0, 6), rolled_back(6, 6, 2, [3, 6]), *steps(7, 2, 1), *steps(8, 6, 1)]
    figures = folded(*first, rolled_back(8, 7, 2, None, "harder data"), *steps(9, 2, 6))
    assert spent(figures) == {"training": 8, "bad steps": 3, "redone": 3}
    assert counts(figures, "step", "left_out_steps", "redone_steps") == [8, 0, 3]


def test_going_back_for_lost_workers_is_not_the_guards_rollback():
    figures = folded(started(0), formed(0, 0), *steps(1, 0, 3), event(4, "rolled back", step=3, to=1, message="lost"))
    assert counts(figures, "step", "rollbacks") == [1, 0]


def test_the_page_and_the_summary_show_every_finding(tmp_path):
    log = write_log(tmp_path / "log", troubled_job())
    figures, page = reported(log, tmp_path)
    assert figures["workers_at_fault"] == [{"run": 1, "worker": 1, "host": "node-1", "faults": 1}]
    kinds = "step vetoed", "step skipped", "rolled back", "worker at fault", "audit failed"
    assert {"Bad steps", "at fault", *kinds} <= {*page.labels}
    assert [row[1:] for row in page.rows("Bad steps")] == [
        ["4", "step vetoed", "", "a veto"],
        ["4", "worker at fault", "1", "it was worker 1"],
        ["7", "step vetoed", "", "a veto"],
        ["7", "step skipped", "", f"a skip; its samples: {SAMPLES}"],
        ["9", "audit failed", "", "they differ"],
        ["10", "rolled back", "", "back to 4"],
    ]
    assert [(row[3], row[5]) for row in page.rows("Recoveries")] == [("6", "back to 4")]
    assert "Wrong results came from worker 1 on node-1 (1 time(s)). Check that hardware." in page.texts
    assert invoke("report", log, "-o", tmp_path).stdout.splitlines()[1:3] == [
        "bad steps: 2 vetoed, 1 skipped, 1 rollback(s), 4 step(s) left out, 1 fault(s) of workers, 1 failed audit(s)",
        "wrong results came from worker 1 on node-1",
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("losses", [["nan"] * 3, [2.0, 3e38, "inf"]])
def test_a_flood_of_skips_and_a_loss_without_numbers_hide_nothing(tmp_path, losses):
    events = [started(0), formed(0, 0), *(event(n, "step", step=n, metrics={"loss": x}) for n, x in enumerate(losses))]
    events += [rolled_back(3, 3, 0, [0, 1 << 60]), event(3, "save failed", message="the disk is full")]
    figures, page = reported(write_log(tmp_path / "log", events + [skipped(4 + n, n) for n in range(400)]), tmp_path)
    assert (figures["skipped_steps"], figures["unreadable_lines"]) == (400, 0)
    assert [row[2] for row in page.rows("Bad steps")] == ["rolled back"] + ["step skipped"] * 50
    assert page.rows("Events")[0][-1] == "the disk is full"
    assert "NaN or infinite" in page.labels
