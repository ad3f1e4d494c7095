import re
import tempfile
from pathlib import Path

import pytest

import waypost.demo
from waypost.demo import data_parallel, run_demo, write_report
from waypost.demo.data_parallel import ADD_AT, KILL_BETWEEN, KILL_MIDWAY, STEPS, find_faults, run_act


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink().is_relative_to(folder):
                found.append((process / "cmdline").read_bytes())
        except OSError:
            continue
    return found


@pytest.mark.timeout(900)  # two Rays and their workers, on cores that other tests share
def test_workers_come_and_go_and_the_weights_are_the_undisturbed_ones(capfd, monkeypatch, tmp_path):
    demos = []
    assert run_act in waypost.demo.ACTS and waypost.demo.ACTS[-1] is write_report
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(waypost.demo, "ACTS", [lambda demo: demos.append(demo) or run_act(demo), write_report])
    status = run_demo()
    printed = capfd.readouterr()
    assert status == 0, printed.out + printed.err

    deaths = re.findall(r"step +(\d+): worker (\d) \(pid \d+\) is dead", printed.out)
    assert deaths == [(str(KILL_MIDWAY), "1"), (str(KILL_BETWEEN), "0")]
    assert f"step {ADD_AT + 1:2}: the group is workers 0, 1, 2" in printed.out
    assert re.search(r"worker 2 got [\d,]+ bytes of state", printed.out)
    rows = {int(row[0]): row[1:] for row in map(str.split, printed.out.splitlines()) if row and row[0].isdigit()}
    assert float(rows[STEPS - 1][0]) < float(rows[0][0]) - 1.5
    assert all(float(calm) == pytest.approx(float(rough), abs=2e-6) for calm, rough, _ in rows.values())
    assert "bit for bit.\n" in printed.out
    page = Path(printed.out.splitlines()[-1]).read_text()
    assert "<dt>Failures</dt><dd>2</dd>" in page and f"finished at step {STEPS}" in page
    assert not demos[0].scratch.exists()
    assert processes_in(demos[0].scratch) == []


def test_without_ray_the_act_says_what_it_needs(capsys, monkeypatch):
    monkeypatch.setattr(waypost.demo, "ACTS", [run_act, write_report])
    monkeypatch.setattr(data_parallel, "find_spec", lambda _: None)
    assert run_demo() == 0
    act, _, page = capsys.readouterr().out.splitlines()
    assert "waypost[ray]" in act and "waypost[ray,report]" in page


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": [*range(5), *range(4, STEPS)]}, "exactly once"),
        ({"steps": range(STEPS - 1)}, "exactly once"),
        ({"workers": 2}, "no worker was added"),
        ({"lost": [1]}, "not both killed"),
        ({"weights": {"head": b"\x01"}}, "differ from the undisturbed run's in"),
        ({"weights": {}}, "head"),
    ],
)
def test_a_run_that_falls_short_fails_the_demo(change, message, capsys, monkeypatch):
    def faults_with(steps=range(STEPS), workers=3, lost=(1, 0), weights=None):
        events = [{"event": "step", "step": step, "workers": workers} for step in steps]
        events += [{"event": "worker lost", "worker": worker} for worker in lost]
        return find_faults(events, {"head": b"\x00"} if weights is None else weights, {"head": b"\x00"})

    def act_with(**change):
        return lambda demo: demo.verdict(faults_with(**change), "fine")

    monkeypatch.setattr(waypost.demo, "ACTS", [act_with(), act_with(**change), act_with()])
    assert run_demo() == 1
    first, _, last = capsys.readouterr().out.splitlines()
    assert first == "fine"
    assert last.startswith("FAILED: ") and message in last
