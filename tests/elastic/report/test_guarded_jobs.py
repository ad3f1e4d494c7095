"""What the commands show of real jobs with bad steps, against what was done to those."""

import re
from math import nan

import pytest
import torch

import waypost
from tests.cli.calling import invoke, report, rows
from tests.elastic.pipeline import model as layers
from tests.elastic.pipeline.faults import Poisoned
from tests.elastic.report.pages import reported
from tests.elastic.test_audits import faulty
from tests.elastic.training import events_of, is_first, trainer, wait_until
from waypost import elastic

POISONED, STREAK, TOTAL = 4, range(7, 12), 13


def loader_of():
    """The last sample of each of the steps above is NaN."""
    clean = waypost.DataLoader(range(200), global_batch=4, rank=0, world_size=1)
    batches = list(clean)
    samples = torch.arange(200.0).unsqueeze(1) / 200
    samples[[int(batches[step][-1]) for step in (POISONED, *STREAK)]] = nan
    return waypost.DataLoader(samples, global_batch=4)


def check_skipped_samples(page, step):
    """Follow the page's text to the samples, as a user would."""
    message = next(row[-1] for row in page.rows("Bad steps") if row[1:3] == [str(step), "step skipped"])
    found = re.search(r"epoch (\d+) positions (\d+):(\d+)", message)
    assert torch.cat(loader_of().samples(*map(int, found.groups()))).isnan().tolist() == [False, False, False, True]


def check_inspected(root):
    shown = rows(invoke("inspect", root))
    assert "left out step(s) 7 to 11" in shown and not any(row.startswith("recovery") for row in shown)
    assert any(re.fullmatch(r"rollback step 12, bad steps, to \d+, left out 7 to 11", row) for row in shown)
    found = report("inspect", root)["bad_steps"]
    assert (found["rollbacks"], found["left_out"]) == (1, [[7, 12]])
    return found


def test_a_loop(forked, start, tmp_path):
    def train(job):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        job.track(model=model, optimizer=optimizer)
        for step in job.steps(TOTAL, data=loader_of(), microbatch=2):
            with step:
                optimizer.zero_grad()
                for batch in step.microbatches():
                    loss = (model(batch) - 3).square().mean()
                    is_faulty = (job.worker, step.number) == (1, 3) and is_first(tmp_path, "fault")
                    (loss * (nan if is_faulty else 1)).backward()
                    step.record(loss=loss)
                step.commit()
                optimizer.step()
            if step.number == TOTAL - 1:
                wait_until((tmp_path / "go on").exists)

    job = start(train, workers=2, checkpoint=tmp_path / "root", save_every=5)
    job.wait_for("step", step=TOTAL - 1)
    status, shown = report("status")["bad_steps"], rows(invoke("status"))
    (tmp_path / "go on").touch()
    events = job.result().events
    figures, page = reported(job.log, tmp_path)

    back_to = job.events("rolled back")[0]["to"]
    skips = 1 + len(STREAK) + (back_to <= POISONED)
    expected = {"vetoed_steps": skips + 1, "skipped_steps": skips, "rollbacks": 1, "left_out_steps": 5}
    assert expected.items() <= figures.items() and expected.items() <= status.items()
    assert (figures["step"], figures["unreadable_lines"], sum(figures["failures"].values())) == (TOTAL, 0, 0)
    assert figures["redone_steps"] == len({*range(back_to, STREAK[0])} - {POISONED})
    assert sum(figures["seconds"].values()) == pytest.approx(events[-1]["time"] - events[0]["time"])
    assert [row[3:5] for row in page.rows("Recoveries")] == [[str(STREAK.stop - back_to), "live workers, root"]]
    assert [one["worker"] for one in figures["workers_at_fault"] + status["workers_at_fault"]] == [1, 1]
    assert "at fault worker 1 (1 time(s))" in shown
    assert [row[0] for row in shown if row.endswith("at fault")] == ["1"]
    assert {"step vetoed", "step skipped", "rolled back", "worker at fault"} <= {*page.labels}
    check_skipped_samples(page, POISONED)
    assert check_inspected(tmp_path / "root")["skipped_steps"] == skips


def test_a_program_in_restart_mode(forked, tmp_path):
    def train(job):
        model, loader = torch.nn.Linear(1, 1), loader_of()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        with waypost.Checkpointer(tmp_path / "root", {"model": model, "optimizer": optimizer, "data": loader}) as ckpt:
            for _, batch in zip(ckpt.steps(TOTAL), loader.endless(), strict=False):
                loss = (wrapped(batch) - 3).square().mean()
                loss.backward()
                if ckpt.check(loss=loss):
                    optimizer.step()
                optimizer.zero_grad()

    result = elastic.run(train, mode="restart", workers=2)
    figures, page = reported(result.event_log, tmp_path)
    [rollback] = events_of(result, "rolled back")
    skips = 1 + len(STREAK) + (rollback["to"] <= POISONED)
    assert {"step": TOTAL, "skipped_steps": skips, "rollbacks": 1, "left_out_steps": 5}.items() <= figures.items()
    assert figures["redone_steps"] == len({*range(rollback["to"], STREAK[0])} - {POISONED})
    assert [row[3] for row in page.rows("Recoveries")] == [str(STREAK.stop - rollback["to"])]
    check_skipped_samples(page, POISONED)
    assert check_inspected(tmp_path / "root")["skipped_steps"] == skips


def test_a_failed_audit(forked, tmp_path):
    forked.nodes = {"a": 2, "b": 2, "c": 2}
    train, root = faulty(trainer(5), {1}, since=2), tmp_path / "root"
    result = elastic.run(train, workers=3, guard=waypost.Guard(audit_every=3), checkpoint=root)
    shown, host = rows(invoke("inspect", root)), events_of(result, "worker started")[0]["host"]
    assert {"bad steps 1 fault(s) of workers, 1 failed audit(s)", f"fault step 3, audit, worker 1, host {host}"} <= {
        *shown
    }
    figures, page = reported(result.event_log, tmp_path)
    assert {"step": 5, "failed_audits": 1, "worker_faults": 1, "unreadable_lines": 0}.items() <= figures.items()
    assert figures["audits"] == len(events_of(result, "audit")) > 0
    assert [row[1:4] for row in page.rows("Bad steps")] == [["3", "audit failed", "1"], ["3", "worker at fault", "1"]]


def test_a_pipeline(forked, tmp_path):
    train = layers.trainer(TOTAL, Poisoned(2, steps=(POISONED, *STREAK)), stages=2)
    result = elastic.run(train, workers=2, checkpoint=tmp_path / "root", save_every=5)
    figures, page = reported(result.event_log, tmp_path)
    [rollback] = events_of(result, "rolled back")
    expected = {"step": TOTAL, "rollbacks": 1, "left_out_steps": 5, "inexact_recoveries": 0, "unreadable_lines": 0}
    assert expected.items() <= figures.items()
    assert [row[3] for row in page.rows("Recoveries")] == [str(STREAK.stop - rollback["to"])]
    assert check_inspected(tmp_path / "root")["skipped_steps"] == figures["skipped_steps"]


def test_a_checkpoint_shows_the_rollback_that_went_back_to_it(tmp_path):
    model, loader, done = torch.nn.Linear(1, 1), loader_of(), set()
    with (
        pytest.raises(InterruptedError),
        waypost.Checkpointer(tmp_path, {"model": model, "data": loader}, memory=False) as ckpt,
    ):
        for step, batch in zip(ckpt.steps(TOTAL, save_every=5), loader.endless(), strict=False):
            if step in done:
                raise InterruptedError
            done.add(step)
            ckpt.check(loss=model(batch).sum(), grad_norm=1.0)
    assert report("inspect", tmp_path)["step"] == 5
    assert check_inspected(tmp_path)["skipped_steps"] == 1 + len(STREAK)
