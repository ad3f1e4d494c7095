"""Rollbacks, fresh starts, and folders that users move: which checkpoint a restart takes, and which are kept."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import waypost
from tests.checkpoint.faults import also_on_s3, error_of, listed, resume, save_steps, state_at, steps_in
from tests.checkpoint.levels.test_memory import crash
from tests.checkpoint.node_stores import advance, restart
from waypost.universal_format import log_records, run_log
from waypost.universal_format.storage import open_storage
from waypost.universal_format.writer import ManifestWriter


def write_and_crash(url, steps, saves=(), begin=lambda checkpointer: None, **options):
    with pytest.raises(KeyError), waypost.Checkpointer(url, state_at(0), **options) as checkpointer:
        begin(checkpointer)
        advance(checkpointer, steps, saves)
        raise KeyError


def folder_of(root, step):
    return Path(root.url, next(found.path for found in listed(root) if found.step == step))


@also_on_s3
def test_a_rollback_lasts_from_its_first_snapshot_on_any_node(run_root, tmp_path):
    crash(run_root.url, [10, 20, 30, 31], [10, 20, 30])
    write_and_crash(run_root.url, [11], begin=lambda c: c.restore(step=10), staging_dir=tmp_path / "elsewhere")
    assert restart(0, run_root.url).step == waypost.open(run_root.url).step == 10
    assert resume(0, run_root.url, step=30).step == 30


def test_a_rollback_within_one_job_lasts_and_can_be_undone(run_root):
    with waypost.Checkpointer(run_root.url, state_at(0)) as checkpointer:
        advance(checkpointer, [10, 20, 30], [10, 20, 30])
        for step in (10, 30):
            checkpointer.restore(step=step)
            advance(checkpointer, [step + 1])
            assert resume(0, run_root.url).step == step
    assert resume(0, run_root.url).step == 31


def test_abandoned_checkpoints_go_before_the_one_returned_to(run_root):
    save_steps(0, run_root.url, [10, 20, 30])
    with waypost.Checkpointer(run_root.url, state_at(0), keep=3) as checkpointer:
        checkpointer.restore(step=10)
        advance(checkpointer, [11], [11])
        assert steps_in(run_root) == [10, 30, 11]
        advance(checkpointer, [12], [12])
        assert steps_in(run_root) == [10, 11, 12]


def test_a_run_that_restored_nothing_evicts_nothing_of_the_earlier_one(run_root, caplog):
    crash(run_root.url, [80, 90, 95], [80, 90])
    save_steps(0, run_root.url, [1, 2, 3, 100], keep=1)
    assert "begins a new one" in caplog.text
    assert steps_in(run_root) == [80, 90, 100]
    assert restart(0, run_root.url).step == 100
    with waypost.Checkpointer(run_root.url, state_at(0), keep=1) as checkpointer:
        assert checkpointer.restore(step=95).step == 95
        advance(checkpointer, [96], [96])
    assert steps_in(run_root) == [100, 96]


def test_another_model_is_another_run_whatever_its_step(run_root):
    save_steps(0, run_root.url, [1])
    for step in (2, 3, 3):
        waypost.save(run_root.url, {"model": torch.nn.Linear(2, 2)}, step, keep=1)
    assert steps_in(run_root) == [1, 3]


@pytest.mark.parametrize("deliberate", [False, True])
def test_a_fresh_start_lasts_from_its_first_step(run_root, tmp_path, deliberate):
    crash(run_root.url, [10, 11], [10])
    begin = (lambda checkpointer: checkpointer.claim(fresh=True)) if deliberate else (lambda _: None)
    write_and_crash(run_root.url, [] if deliberate else [1], begin=begin, staging_dir=tmp_path / "elsewhere")
    report = restart(0, run_root.url)
    assert not report.found and "restore(step=) returns to any of 10" in str(report)


def test_claiming_before_the_restore_is_no_fresh_start(run_root):
    save_steps(0, run_root.url, [10])
    with waypost.Checkpointer(run_root.url, state_at(0)) as checkpointer:
        checkpointer.claim()
        assert checkpointer.restore().step == 10


def test_deleting_a_fresh_starts_checkpoints_does_not_begin_at_zero(run_root):
    save_steps(0, run_root.url, [10])
    save_steps(0, run_root.url, [1])
    shutil.rmtree(folder_of(run_root, 1))
    with pytest.raises(waypost.NotFoundError, match="returns to any of 10"):
        resume(0, run_root.url)


@pytest.mark.parametrize("saves_since", [0, 12])
def test_a_folder_that_is_copied_back_is_listed_and_kept(run_root, tmp_path, saves_since):
    with waypost.Checkpointer(run_root.url, state_at(0), keep=1) as checkpointer:
        advance(checkpointer, [1], [1])
        shutil.copytree(folder := folder_of(run_root, 1), tmp_path / "archive")
        advance(checkpointer, later := range(2, 3 + saves_since), later)
        checkpointer.wait()
        # A save comes while the copy is half done.
        shutil.copytree(tmp_path / "archive", folder, ignore=shutil.ignore_patterns("manifest.json"))
        advance(checkpointer, [50], [50])
        checkpointer.wait()
        shutil.copy(tmp_path / "archive" / "manifest.json", folder)
        assert steps_in(run_root) == [1, 50]
        advance(checkpointer, [60], [60])
    assert steps_in(run_root) == [1, 60]
    assert resume(0, run_root.url, step=1).step == 1


def test_a_retired_folder_that_a_kill_left_is_not_taken_for_a_copy(run_root):
    with mock.patch.object(run_log, "sweep"):
        save_steps(0, run_root.url, [1, 2], keep=1)
    assert (steps_in(run_root), len(run_root.attempts())) == ([2], 2)
    save_steps(0, run_root.url, [3], keep=2)
    assert (steps_in(run_root), len(run_root.attempts())) == ([2, 3], 2)


@pytest.mark.parametrize("snapshots", [[], [21]])
def test_a_deleted_folder_is_not_listed_or_brought_back_from_the_nodes(run_root, tmp_path, snapshots):
    disk = {"local_dir": tmp_path / "disk"}
    crash(run_root.url, [5, 10, 20, *snapshots], [5, 10, 20], **disk)
    shutil.move(folder := folder_of(run_root, 20), tmp_path / "archive")
    assert steps_in(run_root) == [5, 10]
    report = restart(0, run_root.url, **disk)
    assert report.step == 10 and "its folder was deleted" in str(report)
    run_log.EpochWriter(open_storage(run_root.url))
    with pytest.raises(waypost.NotFoundError):
        restart(0, run_root.url, step=20, **disk)
    shutil.move(tmp_path / "archive", folder)
    assert resume(0, run_root.url).step == 20


def test_deleting_the_newest_folder_holds_for_the_snapshots_of_a_restart_too(run_root):
    crash(run_root.url, [10, 20, 21], [10, 20])
    crash(run_root.url, [22])
    shutil.rmtree(folder_of(run_root, 20))
    assert restart(0, run_root.url).step == 10
    crash(run_root.url, [11])
    assert restart(0, run_root.url).step == 11


@pytest.mark.parametrize("claimed_since", [False, True])
def test_a_folder_that_is_newer_than_the_log_is_listed_and_kept(run_root, tmp_path, claimed_since):
    with waypost.Checkpointer(run_root.url, state_at(0)) as checkpointer:
        advance(checkpointer, [10], [10])
        checkpointer.wait()
        shutil.copytree(run_root.url, copy := tmp_path / "copy")
        advance(checkpointer, [20], [20])
    if claimed_since:
        run_log.EpochWriter(open_storage(copy))
    shutil.copytree(folder := folder_of(run_root, 20), copy / "checkpoints" / folder.name)
    assert resume(0, copy).step == 20
    save_steps(0, copy, [30], keep=1)
    assert resume(0, copy, step=20).step == 20


def test_a_run_with_other_options_is_another_run_even_without_steps(run_root):
    for lr in (0.1, 0.2):
        model = torch.nn.Linear(2, 2)
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=lr)}
        with waypost.Checkpointer(run_root.url, state, keep=1) as checkpointer:
            checkpointer.save(), checkpointer.save()
    assert steps_in(run_root) == [None, None]


@pytest.mark.parametrize(("flagged", "opens"), [("model/mask", True), ("model/fc.weight", False)])
def test_a_mask_that_the_first_release_took_for_nan_does_not_close_the_root(tmp_path, flagged, opens):
    real = ManifestWriter.encode
    first_release = {"non_finite": [flagged], "never_finite": None}
    with mock.patch.object(ManifestWriter, "encode", lambda self, **fields: real(self, **fields | first_release)):
        waypost.save(tmp_path, {"w": torch.ones(1)}, 1)
    assert isinstance(error_of(waypost.load, tmp_path), type(None) if opens else waypost.CorruptError)


@pytest.mark.parametrize(("module", "dies_in"), [(log_records, "write_pin"), (run_log, "sweep")], ids=["pin", "sweep"])
def test_a_save_is_committed_pinned_or_not_at_all(run_root, module, dies_in):
    real = getattr(module, dies_in)

    def die(*args, **options):
        if dies_in == "write_pin":
            real(*args, **options)
        raise waypost.StorageError("the process has died")

    with mock.patch.object(module, dies_in, die):
        try:
            waypost.save(run_root.url, state_at(1), 1, pin=True)
        except waypost.StorageError:
            assert steps_in(run_root) == []
    with waypost.Checkpointer(run_root.url, state_at(0), keep=1) as checkpointer:
        checkpointer.restore()
        advance(checkpointer, [2], [2])
    kept = [1, 2] if dies_in == "sweep" else [2]
    assert (steps_in(run_root), len(run_root.attempts()), len(run_root.files("pins/*"))) == (
        kept,
        len(kept),
        len(kept) - 1,
    )
