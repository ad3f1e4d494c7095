"""Each mistake is made on purpose, so where it must first show is known."""

import pytest
import torch

import waypost
from waypost.checkpoint.levels.node_store import node_stores_here
from waypost.checkpoint.options import DEFAULT_FOLDER
from waypost.universal_format.storage import open_storage

BRIEF, BRIEFEST = ("--checkpoints", 3, "--kill-after", 2), ("--checkpoints", 2)


def names(found):
    return [one["name"] for one in found]


def test_a_sound_script_resumes_and_its_real_root_and_snapshots_are_untouched(drill, tmp_path):
    def everything():
        folders = [*tmp_path.glob("run*"), *(tmp_path / node_store.path for node_store in node_stores)]
        files = [path for folder in folders for path in (folder, *folder.rglob("*"))]
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in files}

    with pytest.raises(KeyboardInterrupt), waypost.Checkpointer(tmp_path / "run", {"w": torch.ones(3)}) as real:
        real.save(500).wait()
        real.snapshot(501).wait()
        raise KeyboardInterrupt
    node_stores = node_stores_here(DEFAULT_FOLDER, None, open_storage(tmp_path / "run"))
    before = everything()
    found = drill(status=0)
    assert everything() == before and node_stores
    assert (found["verdict"], found["steps"], found["killed_after"]) == ("resumes", [1, 2, 3, 4, 5, 6], 3)
    assert found["restored_from"] == "memory" and found["compared"]["checkpoints"] == 3
    assert found["compared"]["names"] > 30 and found["compared"]["variables"] == 1  # the batch
    assert found["notes"] == ["not compared, since they differ even without a restart: scratch"]
    with waypost.Checkpointer(tmp_path / "run", {"w": torch.zeros(3)}) as real:
        assert real.restore().step == 501


def test_a_script_that_saves_through_dcp_is_followed(drill, tmp_path):
    found = drill("dcp", options=BRIEFEST, ranks=1, status=0)
    assert (found["verdict"], found["steps"], found["restored_from"]) == ("resumes", [1, 2], "root")
    assert not (tmp_path / "run").exists()


def test_a_forgotten_scheduler_shows_in_the_learning_rate(drill):
    printed = [" ".join(line.split()) for line in drill("scheduler", options=BRIEF, text=True).splitlines()]
    assert printed[0].startswith("differs: ") and printed[0].endswith("at step 3, first in optimizer/param_groups/0/lr")
    assert "optimizer/param_groups/0/lr 0.0025 and 0.005" in printed
    assert "scheduler LambdaLR script.py, main() starts over" in printed
    assert any(line.startswith("Put scheduler in the state.") for line in printed)


def test_what_is_forgotten_is_found_though_it_changes_no_checkpoint(drill):
    found = drill("ema", "late scheduler", "trainer", "no steps", "remote", options=BRIEFEST)
    assert (found["verdict"], found["steps"], found["differences"]) == ("differs", [None, None], [])
    assert names(found["variables"]) == ["ema", "scheduler", "state/trainer/average"]
    assert found["summary"].endswith("at checkpoint 2, first in ema, which no checkpoint holds")


def test_a_forgotten_data_position_shows_in_the_weights_and_the_batch(drill):
    found = drill("data", options=BRIEFEST)
    assert (found["verdict"], found["step"], names(found["differences"])[0]) == ("differs", 2, "model/0.weight")
    assert [(one["name"], one["starts_over"]) for one in found["variables"]] == [("batch", True)]
    assert "No data position is saved for loader" in found["advice"][1]


def test_one_ranks_own_value_is_compared_under_ddp(drill):
    found = drill("rank's own", options=BRIEFEST, ranks=2)
    assert (found["verdict"], found["step"], found["ranks"], found["variables"]) == ("differs", 2, 2, [])
    assert found["differences"] == [{"name": "seen", "rank": 1, "what": "10 and 5"}]


def test_nondeterminism_is_not_blamed_on_the_restart(drill):
    found = drill("unseeded", "ema", options=BRIEFEST)
    assert (found["verdict"], found["step"]) == ("nondeterministic", 1) and "torch.manual_seed" in found["advice"][0]
    # This begins only after the step of the kill.
    found = drill("late clock", options=BRIEFEST)
    assert (found["verdict"], found["step"], names(found["differences"])) == ("nondeterministic", 2, ["clock"])


def test_a_tolerance_and_ignored_names_excuse_only_themselves(drill):
    options = (*BRIEF, "--atol", 1e-4, "--ignore", "model/0.bias", "--ignore", "model/1.running_mean")
    found = drill("rounding", "ema", "attribute", "begun", options=options)
    assert (found["verdict"], found["differences"]) == ("differs", [])
    assert names(found["variables"]) == ["ema", "begun", "model.3.average"]
    assert [one["name"] for one in found["variables"] if one["is_missing"]] == ["begun"]
    found = drill("rounding", "ema", "save at start", "asks", options=(*options, "--ignore", "ema"), status=0)
    assert found["steps"] == [0, 1, 2] and "within the tolerance" in found["summary"]


@pytest.mark.parametrize(
    ("mistake", "verdict", "words"),
    [
        ("no restore", "fails", "never called restore()"),
        ("dated root", "fails", "another root"),
        ("clears", "fails", "at its second start the script deletes"),
        ("crash", "fails", "RuntimeError: cannot resume"),
        ("off by one", "differs", "trained step 1 again"),
        ("diverges", "inconclusive", "NaN or infinity at step 1"),
        ("short", "inconclusive", "ended after 1 checkpoint(s)"),
    ],
)
def test_a_script_that_does_not_carry_on(drill, mistake, verdict, words):
    # Killed at its first checkpoint, one that starts over makes the very checkpoints that are due.
    printed = drill(mistake, options=BRIEF if mistake == "dated root" else BRIEFEST, text=True)
    assert f"\n{verdict}: " in f"\n{printed}" and words in printed


def test_comparing_nothing_is_no_success(drill):
    found = drill(options=(*BRIEFEST, "--ignore", "*"))
    assert (found["verdict"], found["compared"]["names"]) == ("inconclusive", 0)


def test_a_script_that_reads_its_root_before_it_writes_there_still_starts_afresh(drill, tmp_path):
    for root in ("run", "run-base"):
        waypost.save(tmp_path / root, {"other": 1}, 500)
    found = drill("load first", options=(*BRIEFEST, "--keep-files", "--scratch", tmp_path), status=0)
    assert found["steps"] == [1, 2] and waypost.open(f"{found['folder']}/resumed/copies").step == 2
