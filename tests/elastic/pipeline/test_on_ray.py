"""Every stage is killed in turn, in one job on a real Ray."""

import pytest

import waypost
from tests.elastic.pipeline.formulas import assert_all_agree, assert_rebuilt
from tests.elastic.pipeline.model import Setup, assert_same, killing, recorded, recording, trainer
from tests.elastic.training import events_of
from waypost import elastic


@pytest.mark.timeout(900)  # eight workers start, on cores that other tests share
def test_each_stage_is_rebuilt_by_the_formula_and_no_other_changes(tmp_path):
    faults = (2, "forward", [0]), (4, "backward", [1]), (5, "between", [2]), (8, "start", [3])
    train = trainer(10, Setup(is_tied=True), recording(tmp_path, killing(tmp_path, *faults)), stages=4)
    # By default saves go by the clock, and one that fell just before a kill would give that stage back exactly.
    saving = {"checkpoint": tmp_path / "root", "save_every": 1000}
    result = elastic.run(train, workers=4, recovery="checkfree+", address="local", **saving)
    first, second, third, last = [1, 2], [3, 4], [5, 6], [7, 8]
    # The embedding and the head are among those that must not change.
    assert_rebuilt(tmp_path, 2, {1: [(3, second)], 2: [(4, second)]})
    assert_rebuilt(tmp_path, 4, {3: [(1, first), (5, third)], 4: [(2, first), (6, third)]})
    assert_rebuilt(tmp_path, 6, {5: [(3, second), (7, last)], 6: [(4, second), (8, last)]})
    assert_rebuilt(tmp_path, 8, {7: [(5, third)], 8: [(6, third)]})
    assert_all_agree(result, tmp_path, 10)
    assert [event["stages"] for event in events_of(result, "recovered")] == [[0], [1], [2], [3]]
    # With no spare it saved what it had rebuilt, and then waited.
    assert {event["step"] for event in events_of(result, "saved")} >= {2, 4, 6, 8}
    assert_same(waypost.load(tmp_path / "root")["model"], recorded(tmp_path, "between", 9))
