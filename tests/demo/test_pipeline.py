import re

import pytest

import waypost.demo
from waypost.demo import run_demo
from waypost.demo.pipeline import KILL_AT, STEPS, find_faults, run_act


@pytest.mark.timeout(900)  # a Ray and its workers, on cores that other tests share
def test_a_stage_is_killed_and_the_training_carries_on(capfd, monkeypatch):
    assert run_act in waypost.demo.ACTS
    monkeypatch.setattr(waypost.demo, "ACTS", [run_act])
    status = run_demo()
    printed = capfd.readouterr()
    assert status == 0, printed.out + printed.err
    assert re.search(rf"step {KILL_AT}: worker \d \(pid \d+\) is dead", printed.out)
    assert re.search(r"layer 3 is now 0\.\d\d x layer 1 \+ 0\.\d\d x layer 5", printed.out)
    assert re.search(rf"step {KILL_AT}: worker \d runs layers 0-7, worker \d runs layers 0-7, since", printed.out)


def test_a_run_that_falls_short_is_found_out():
    losses = [{"event": "user", "fields": {"after": step, "loss": 2.0}} for step in (KILL_AT - 1, STEPS - 1)]
    redone, unrepaired, no_better = find_faults([{"event": "step", "step": 0}, *losses])
    assert "exactly once" in redone and "not rebuilt" in unrepaired and "from 2.0 to 2.0" in no_better
