"""The event log's copy in the root."""

import shutil
import threading
from contextlib import closing

import pytest
import torch

import waypost
from tests.cli.calling import invoke, report, rows
from tests.elastic.clusters import eventually
from tests.elastic.training import trainer
from waypost import elastic
from waypost.elastic.driver import stored_log
from waypost.elastic.driver.event_log import EventLog, parse_events
from waypost.elastic.protocol.config import JobPolicy, WorkerConfig
from waypost.elastic.report import log_files


def stored(root):
    return parse_events(b"".join(line for run in log_files.find_log(str(root)) for line in run.lines()))


def copy_in(root, **policy):
    config = WorkerConfig(JobPolicy(1, 1, **policy), b"", ("", 0), b"", [], 1, 0, 0, False, str(root), {})
    return closing(stored_log.StoredLog(config))


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_log, "FLUSH_SECONDS", 0.02)
    monkeypatch.setattr(stored_log, "PART_BYTES", 1000)
    with closing(EventLog(tmp_path / "events.jsonl", {"TOKEN": "a long secret", "LEVEL": "1"})) as log:
        yield log


@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_root_has_the_logs_of_all_its_runs_for_any_machine(forked, tmp_path, request, store):
    root = request.getfixturevalue("s3_root") if store == "s3" else tmp_path / "root"
    with pytest.raises(waypost.JobError) as failed:
        elastic.run(lambda job: __import__("no_such_module"), checkpoint=root)
    runs = [elastic.run(trainer(steps), checkpoint=root, checkpoint_options={"keep": 1}) for steps in (2, 5)]
    shutil.rmtree(log_files.jobs_folder())
    assert stored(root) == [*failed.value.events, *runs[0].events, *runs[1].events]
    figures = report("report", root, "-o", tmp_path / "page.html")
    assert (figures["runs"], figures["step"], figures["unreadable_lines"]) == (3, 5, 0)

    listed = report("ls", root)
    assert [found["step"] for found in listed["checkpoints"]] == [5] and not listed["unfinished"]
    assert report("verify", root, "--all")["ok"] and not report("gc", root, "--force")["removed"]
    invoke("inspect", root)
    assert "left behind: events" not in " ".join(rows(invoke("convert", root, tmp_path / "out", "--to", "safetensors")))
    assert len(stored(root)) > len(runs[1].events)


def test_a_job_leaves_nothing_where_no_root_is(forked, tmp_path):
    (tmp_path / "theirs").mkdir()
    torch.save({}, tmp_path / "theirs" / "model.pt")
    waypost.save(tmp_path / "root", {"weight": torch.ones(1)}, step=1)
    for wrong in (tmp_path / "theirs", tmp_path / "root" / "checkpoints"):
        with pytest.raises(waypost.JobError):
            elastic.run(trainer(2), checkpoint=wrong)
        assert not (wrong / "events").exists()


def test_events_arrive_while_the_job_runs_and_without_its_variables(log, tmp_path):
    with copy_in(tmp_path / "root") as copy:
        log.copy = copy.add
        log.write("started", {"job": "a"})
        for step in range(100):
            log.write("step", {"step": step})
        log.write("error", {"error": "1 is wrong: a long secret"})
        eventually(lambda: any((tmp_path / "root").rglob("*.jsonl")) and stored(tmp_path / "root") == log.events())
    assert log.events()[-1]["error"] == "1 is wrong: $TOKEN"


def test_a_store_that_hangs_holds_nothing_up_and_later_gets_each_event_once(log, s3_proxy, s3_root, monkeypatch):
    monkeypatch.setattr(stored_log, "_CALL_SECONDS", 1.0)
    rule = s3_proxy.inject("delay", match="PUT .*000001", times=1, seconds=3)
    earlier = {*threading.enumerate()}
    with copy_in(s3_root) as copy:
        log.copy = copy.add
        log.write("started", {"job": "a"})
        log.write("step", {"step": 0})
        eventually(lambda: rule.hits)
        writing = [thread for thread in {*threading.enumerate()} - earlier if thread.name == "waypost-io"]
        for step in range(1, 50):
            log.write("step", {"step": step})
        # The write that was given up on arrives after those that follow it.
        eventually(lambda: not any(thread.is_alive() for thread in writing))
        eventually(lambda: stored(s3_root) == log.events())


def test_what_waits_for_a_store_is_bounded(log, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(stored_log, "MAX_WAITING_BYTES", 5000)
    (blocker := tmp_path / "root" / "events").parent.mkdir()
    blocker.touch()
    with copy_in(tmp_path / "root") as copy:
        log.copy = copy.add
        log.write("started", {"job": "a"})
        for step in range(1000):
            log.write("step", {"step": step})
        eventually(lambda: "cannot be kept in the root" in caplog.text)
        blocker.unlink()
    kept = stored(tmp_path / "root")
    assert len(kept) < 150 and (kept[0], kept[-1]) == (log.events()[0], log.events()[-1])
    assert "lacks some events" in caplog.text


def test_in_restart_mode_a_bucket_is_written_to_only_if_the_run_is_seen_there(log, s3_proxy, s3_root):
    with copy_in(s3_root, mode="restart") as copy:
        copy.add("step", b"{}\n")
    assert s3_proxy.requests and not any(line.startswith("PUT") for line in s3_proxy.requests)
