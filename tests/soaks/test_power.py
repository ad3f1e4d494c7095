"""A loss of power costs nothing that was acknowledged, and the soak that says so can tell when it would."""

import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from scripts.soaks import power
from scripts.soaks.saving.job import Life, Setup
from scripts.soaks.saving.promises import BrokenPromiseError


@pytest.fixture
def setup(tmp_path):
    (tmp_path / "memory").mkdir()
    options = {"keep": 1, "keep_every": None, "staging_dir": tmp_path / "memory"}
    options |= {"local_dir": tmp_path / "drive/scratch/job", "local_every": 1}
    return Setup(str(tmp_path / "drive/runs/run"), tmp_path, 12, options)


def last_cut(setup, events):
    return list(power.cuts_of(setup, events, Random(0), subsets=0))[-1]


def test_a_short_soak(capsys):
    assert power.main(["--faults", "25"]) == 0
    assert "25 faults" in capsys.readouterr().out


def test_the_removal_of_any_kind_of_sync_is_noticed(setup):
    events = power.record(setup, [(Life(1, "a", ["save pinned wait", "snapshot wait"]), None)])
    # Closing gives the root the snapshot, after which the local disk is not needed.
    events = events[: [event["kind"] for event in events].index("ending")]
    assert power.restart_after(setup, last_cut(setup, events)) == "disk"
    kinds = {power.kind_of(event["path"]) for event in events if event.get("call") == "fsync"}
    assert {"runs/run/log", "runs/run/checkpoints/*/data-*.safetensors", "scratch/job"} < kinds
    unnoticed = set()
    for kind in kinds:
        with suppress(BrokenPromiseError):
            power.restart_after(setup, last_cut(setup, power.without_syncs(kind, events)))
            unnoticed.add(kind)
    # A pin's contents are read only if it has raced a commit, and a marker's are never read.
    assert unnoticed <= {"runs/run/pins/*.*.tmp", "runs/run/checkpoints/*/uncommitted"}


@pytest.mark.parametrize("fatal_sync", range(3))
def test_a_folder_whose_maker_was_killed_is_synced_by_the_next_life(setup, fatal_sync):
    del setup.options["local_dir"], setup.options["local_every"]
    events = power.record(setup, [(Life(1, "a", ["save"]), fatal_sync), (Life(2, "a", ["snapshot", "save"]), None)])
    assert power.restart_after(setup, last_cut(setup, events)) == "root"


def test_a_pin_that_was_taken_off_stays_off(setup):
    events = power.record(setup, [(Life(1, "a", ["save pinned wait unpin", "save"]), None)])
    assert "unpinned" in {event["kind"] for event in events}
    power.restart_after(setup, last_cut(setup, events))


def test_a_failure_keeps_its_files_and_says_how_to_play_it_again(monkeypatch, capsys):
    record = power.record
    monkeypatch.setattr(power, "record", lambda *run: power.without_syncs("runs/run/log", record(*run)))
    arguments = ["--seed", "3", "--faults", "20"]
    for _ in range(2):
        assert power.main(arguments) == 1
        *_, where, command = capsys.readouterr().err.splitlines()
        folder = Path(where.removeprefix("Its files are in ").removesuffix(". To play it again:"))
        assert {"journal", "left-by-the-cut"} < {path.name for path in folder.iterdir()}
        shutil.rmtree(folder)
        arguments = shlex.split(command.removeprefix("  scripts/soak power"))
