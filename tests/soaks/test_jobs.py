"""Short runs of the soaks of elastic jobs, and that their checks can fail."""

import subprocess
import sys
from pathlib import Path

import pytest

from scripts.soaks import elastic, pipeline
from scripts.soaks.jobs import BrokenPromiseError, journal, network
from scripts.soaks.jobs.gauges import Gauge
from scripts.soaks.jobs.processes import Usage
from tests.ranks import _context


@pytest.mark.parametrize(
    ("soak", "more", "faults"), [(elastic, [], 5), (elastic, ["--mode", "sharded"], 3), (pipeline, [], 3)]
)
def test_a_short_soak(capsys, soak, more, faults):
    _context()  # a process has one fork server, and later tests need theirs
    assert soak.main(["--seed", "0", "--faults", str(faults), "--sparing", "0", *more]) == 0
    assert f"{faults} faults" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["--faults", "0"], ["--seconds", "0"], ["--sparing", "-1"]])
def test_a_bound_that_leaves_nothing_to_try_is_refused_and_does_not_pass(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        elastic.main(arguments)
    assert f"argument {arguments[0]}: must be at least" in capsys.readouterr().err


def test_a_short_soak_of_partitions():
    if why := network.why_impossible():
        pytest.skip(f"no network namespace can be made here: {why}")
    command = [sys.executable, "-m", "scripts.soaks", "partition", "--seed", "0", "--faults", "2"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "1 second job, 1 controller in the minority" in done.stdout


def test_a_state_that_an_undisturbed_run_lacks_is_noticed():
    truth = [journal.Entry(step, "model", f"digest-{step}", 0, "a") for step in range(2)]
    journal.compare([truth[1]._replace(worker=3)], truth)
    for wrong in (truth[0]._replace(step=1), truth[1]._replace(step=2)):
        with pytest.raises(BrokenPromiseError, match="an undisturbed run has no"):
            journal.compare([wrong], truth)


@pytest.mark.parametrize("leaking", Usage._fields)
def test_a_leak_is_told_from_warming_up_and_from_peaks(leaking):
    gauge = Gauge("a worker", None)
    gauge.samples = [(at, Usage(*[min(10 * at, 100) + 50 * (at % 3 == 0)] * 3)) for at in range(100)]
    assert "100 to 100 threads" in gauge.verdict()
    gauge.samples = [(at, usage._replace(**{leaking: 100 + at // 4})) for at, usage in gauge.samples]
    with pytest.raises(BrokenPromiseError, match="a leak in a worker"):
        gauge.verdict()
