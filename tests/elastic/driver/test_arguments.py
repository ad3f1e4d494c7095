import os

import pytest

import waypost
from waypost import elastic, recovery
from waypost.elastic.driver.arguments import bounds_of, policy_of

_NAN = float("nan")
_WRONG = {
    "workers": [0, -1, 2.0, True, None, (), (3, 2), (1, 2, 3), (1, "2"), "", "2:", "1:2:3", "9" * 5000, 10**6, {1, 2}],
    "spares": [-1, 1.5, True, None, "1"],
    "mode": ["Loop", None, []],
    "sizes": [[], [2], [0], ["1"], "1", 1, lambda size: False],
    "save_every": [0, 1.5, 5],
    "checkpoint": ["", 5],
    "checkpoint_options": [5, "keep", ["keep"], {"kept": 1}, {1: 1}, {"keep": 1}],
    "seed": [-1, 1.0, None, 1 << 53],
    "cpus": [-1, _NAN, float("inf"), "1", None, True, 10**400],
    "gpus": [-1, 1.5],
    "resources": [["disk"], {"CPU": 1}, {1: 1}, {"": 1}, {"disk": -1}],
    "placement": ["PACK", True, []],
    "address": [6379, "", ("127.0.0.1", 6379)],
    "name": ["", "..", "a/b", "a b", "a\n", "x" * 101, 7],
    "events": [5, "", "memory://log", "a\0"],
    "compare_every": [0, "1"],
    "max_failures": [-1, None],
    "heartbeat_timeout": [0, _NAN, None],
    "hang_timeout": [-1],
    "idle_timeout": [float("inf")],
    "wait_timeout": ["1"],
    "unblock_timeout": [True],
}


@pytest.mark.parametrize("name", _WRONG)
def test_a_wrong_argument_is_refused_before_anything_starts(forked, tmp_path, name):
    for value in _WRONG[name]:
        with pytest.raises(waypost.UsageError, match=r"\A[^\n]+\Z"):
            elastic.run(lambda job: None, **{name: value})
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("options", [{"deterministic": True}, {"save_every": 5}, {"checkpoint_options": {"keep": 1}}])
def test_the_options_of_a_loop_are_refused_in_restart_mode(forked, options):
    with pytest.raises(waypost.UsageError, match="is for mode='loop'"):
        elastic.run(lambda job: None, mode="restart", checkpoint="run", **options)


def test_what_is_no_function_is_refused(forked):
    with pytest.raises(waypost.UsageError, match="train must be a function"):
        elastic.run("train.py")


def test_the_forms_of_workers_and_sizes():
    assert [bounds_of(form) for form in (3, "3", (2, 8), [2, 8], " 2 : 8 ")] == [(3, 3)] * 2 + [(2, 8)] * 3
    rest = {"spares": 0, "max_failures": 0, "save_every": None, "compare_every": None}
    rest |= {"snapshot_every": None, "recovery": recovery.Policy()}
    for sizes in ([8, 2, 4, 2], iter([2, 4, 8]), lambda size: size in (2, 4, 8)):
        assert policy_of((2, 6), sizes, "loop", {}, False, **rest).sizes == (2, 4, 8)
