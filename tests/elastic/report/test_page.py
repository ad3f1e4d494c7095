"""`waypost report` on logs that are odd, hostile, huge or missing."""

import os
import re

import pytest

from tests.cli.calling import failure, invoke, report
from tests.elastic.report.pages import Page, event, formed, reported, started, steps, write_log
from waypost.elastic.report import page as page_module
from waypost.elastic.report.log_files import jobs_folder, logged_root

MARKUP = "</text></svg></pre></title><script>alert(1)</script><img src=x onerror=y>&amp;"
ODD = "$\\x$\x1b\0中\udc80"
ODD_SHOWN = "$\\x$\\x1b\\x00中\\udc80"


def test_names_and_messages_stay_text_and_nothing_is_fetched(tmp_path):
    text, metric = MARKUP + ODD, "<b>$\\y$\x07"
    events = [
        started(0, job=text),
        *(event(0, "worker started", worker=n, host=host) for n, host in enumerate([ODD, MARKUP])),
        formed(1, 0, 1),
        *(event(2 + n, "step", step=n, metrics={metric: loss}) for n, loss in enumerate([1e308, "nan", -1e308, "inf"])),
        event(5, "user", name="<i>$_$", fields={metric: 1, "list": [float("nan")]}),
        event(5, "straggler", worker=1, ratio=2.5, message=text),
        event(6, "error", worker=0, message=text, traceback=f"{text}\nlast"),
        event(6, "layers lost", methods=[text]),
        event(6, MARKUP, message="of a later release"),
        event(7, "ended", outcome="failed", error=text),
    ]
    figures, page = reported(write_log(tmp_path / "log", events), tmp_path, "--metric", metric)
    assert (figures["unreadable_lines"], figures["metrics"]) == (0, {metric: "inf"})
    assert not page.tags & {"script", "img", "b", "i", "a", "iframe", "image"}
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert all(link.startswith(("#", "data:")) for link in links + re.findall(r"url\((.*?)\)", page.source))
    assert page.source.replace("\n", "").isprintable()
    assert f"Job {MARKUP}{ODD_SHOWN}" in page.texts
    assert {f"worker 0 on {ODD_SHOWN}", "<b>$\\y$\\x07", "from <i>$_$", "NaN or infinite"} <= {*page.labels}
    assert page.rows("Recoveries") == [["0:00:05.0", "4", "2 s, to the run's end", "0", *[MARKUP + ODD_SHOWN] * 2]]
    assert page.rows("Events")[1][-1] == f"{MARKUP}{ODD_SHOWN}" * 2 + "\nlast"
    assert page.rows("Events")[-1][-1] == "of a later release"


def test_a_job_is_found_by_name_folder_or_log_and_its_runs_are_told_apart(tmp_path, monkeypatch):
    first = [started(0), event(1, "worker started", worker=0, host="h"), formed(2, 0, 1), *steps(3, 0, 5)]
    first.insert(5, event(4, "straggler", step=2, worker=0, ratio=3.04))
    first.insert(8, event(6, "straggler recovered", step=4, worker=0))
    log = write_log(jobs_folder() / "a" / "events.jsonl", first)
    second = [started(100), event(101, "restored", step=3), formed(102, 0), *steps(103, 3, 4)]
    junk = ['{"time": 18', "[1]", '{"time": NaN, "event": "step"}', '{"time": 1, "event": "step", "step": "x"}', ""]
    log.write_text(log.read_text() + "\n".join([*junk, write_log(tmp_path / "more", second).read_text() + '{"ti']))

    figures, page = reported(log.parent, tmp_path)
    assert [figures[name] for name in ("runs", "step", "redone_steps", "unreadable_lines")] == [2, 7, 2, 5]
    assert [row[3:] for row in page.rows("Runs")] == [
        [*run, "no end is logged"] for run in (["7 s", "0 to 5"], ["6 s", "3 to 7"])
    ]
    assert page.rows("Stragglers") == [["run 1, worker 0", "h", "2", "3.0 times", "2 s", "recovered"]]
    assert {"run 1, worker 1", "run 2, worker 0", "straggling", "new run", "saved"} <= {*page.labels}

    monkeypatch.chdir(tmp_path)
    assert invoke("report", "a", "--run", 1).stdout.endswith(f"wrote {tmp_path}/waypost-report.html\n")
    assert Page((tmp_path / "waypost-report.html").read_text()).rows("Where the time went")[0][:2] == [
        "training",
        "5 s",
    ]


@pytest.mark.parametrize(
    ("given", "asked"),
    [("link/../link/", "root"), ("nostore://me:secret@host/run/?key=secret", "nostore://me@host/run")],
)
def test_a_root_gathers_the_runs_of_all_jobs_that_saved_to_it(tmp_path, monkeypatch, given, asked):
    def run(time, job, root, first, count):
        begin = [started(time, job=job) | {"root": logged_root(root)}, event(time, "restored", step=first)]
        return [*begin, formed(time, 0), *steps(time + 1, first, count)]

    monkeypatch.chdir(tmp_path)
    (tmp_path / "root").mkdir()
    (tmp_path / "link").symlink_to("root")
    assert "no job has an event log" in failure("report", status=1)
    runs = [*run(0, "z", given, 0, 5), *run(20, "z", "another", 0, 99), *run(300, "z", given, 8, 2)]
    older = write_log(jobs_folder() / "z" / "events.jsonl", runs)
    write_log(jobs_folder() / "a" / "events.jsonl", run(200, "a", given, 4, 4))
    write_log(jobs_folder() / "b" / "events.jsonl", run(400, "b", None, 0, 1))
    assert "secret" not in older.read_text()

    figures, page = reported(asked, tmp_path)
    assert (figures["step"], figures["redone_steps"], figures["unreadable_lines"]) == (10, 1, 0)
    assert [(row[1], row[4]) for row in page.rows("Runs")] == [("z", "0 to 5"), ("a", "4 to 8"), ("z", "8 to 10")]
    assert reported(asked, tmp_path, "--run", 2)[0]["job"] == "a"

    for log in jobs_folder().glob("[az]/*"):
        os.utime(log, (0, 0))
    assert report("report")["job"] == "b"


def test_late_workers_and_replicas_are_shown(tmp_path):
    events = [started(0) | {"replica_size": 1}]
    events += [event(0, "replica formed", replica=n, workers=[n], purpose="train") for n in (1, 2)]
    events += [formed(1, 1, 2), *steps(2, 0, 3), event(4.5, "worker late", worker=2, message="it does not answer")]
    events += [event(4.5, "aborted", why="worker 2 is late"), formed(4.5, 1), *steps(5.5, 3, 3)]
    events += [event(8, "worker back", worker=2, seconds=3.5), formed(8, 1, 2), *steps(9, 6, 2)]
    events += [event(11, "error", worker=1), event(11, "replica broken", replica=1, why="it failed"), formed(12, 1, 2)]
    figures, page = reported(write_log(tmp_path / "log", events), tmp_path)
    assert (figures["late_workers"], sum(figures["failures"].values())) == (1, 1)
    assert "late" in page.labels
    assert [label for label in page.labels if "replica" in label] == ["worker 1, replica 1", "worker 2, replica 2"]
    told = {"replica 2 has workers 2", "it was away for 3.5 s", "replica 1: it failed"}
    assert told <= {row[-1] for row in page.rows("Events")}


def test_a_long_job_makes_a_small_page(tmp_path):
    events = [started(0), formed(0, *range(1000))]
    for n in range(400):
        events += steps(1 + 50 * n, 50 * n, 50)
        events += [event(50.5 + 50 * n, kind, step=50 * n, worker=999 - n) for kind in ("saved", "worker lost")]
    events[1234]["metrics"]["loss"] = 5000
    figures, page = reported(write_log(tmp_path / "log", events), tmp_path)
    assert {"0.1", "1000"} <= {*page.labels}  # one step's spike is seen, and so is the rest
    assert (figures["step"], figures["recoveries"]) == (20_000, 399)
    assert {"Workers (744 more are left out)", "worker 600", "running time (h)"} <= {*page.labels}
    assert {"The 100 longest of 400.", "The last 300 of 400."} <= {*page.texts}
    assert len(page.source) < 1_000_000


def test_a_job_that_has_only_just_started_has_a_page(tmp_path):
    figures, page = reported(write_log(tmp_path / "log", [started(0, "restart")]), tmp_path)
    assert (figures["step"], figures["goodput"], figures["outcome"]) == (0, None, None)
    assert "No loss was recorded. Give it to metrics= of save and snapshot." in page.texts


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["nightlt"], 1, "did you mean 'nightly'"),
        (["."], 1, "has no events.jsonl, and is the root of no job"),
        ([""], 2, "give a job's name"),
        (["runs/other"], 1, "the newest job is nightly"),
        (["memory://bucket/run"], 1, "the root of no job"),
        (["weights"], 1, "holds no event"),
        (["nightly", "--run", 2], 1, "holds 1 run(s)"),
        (["nightly", "--metric", "los"], 1, "it has loss"),
        (["nightly", "-o", "home/jobs/nightly/events.jsonl"], 2, "is the event log"),
        (["nightly", "-o", "weights/page.html"], 1, "cannot write"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    write_log(jobs_folder() / "nightly" / "events.jsonl", [started(0), *steps(1, 0, 2)])
    (tmp_path / "weights").write_bytes(bytes(range(256)) * 50)
    assert message in failure("report", *arguments, status=status)
    assert not list(tmp_path.rglob("*.html"))


def test_without_matplotlib_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(page_module, "find_spec", lambda _: None)
    assert "waypost[report]" in failure("report", "a", status=2)
