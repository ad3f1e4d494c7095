"""Damaged or hostile bytes never load as weights, and never pass for a new run."""

import pytest

import waypost
from tests.checkpoint.faults import (
    also_on_s3,
    error_of,
    file_of,
    flip_last_bit,
    resume,
    save_steps,
    state_at,
    step_of,
    steps_in,
)
from tests.ranks import run_ranks
from tests.universal_format.saving import reseal
from tests.universal_format.test_hostile import DEEP, put

FIRST, SECOND = "data-00000.safetensors", "data-00001.safetensors"


def truncate(root, path):
    root.write(path, root.read(path)[:-100])


def swap(root, path):
    other = path.replace(SECOND, FIRST)
    mine, theirs = root.read(path), root.read(other)
    root.write(path, theirs)
    root.write(other, mine)


def remove(root, path):
    root.remove(path)


def try_to_resume(rank, url):
    state = state_at(0)
    with waypost.Checkpointer(url, state) as checkpointer:
        return error_of(checkpointer.restore), step_of(state)


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        *[(damage, SECOND) for damage in (flip_last_bit, truncate, swap, remove)],
        *[(truncate, name) for name in ("manifest.json", "index-00001.json", "tilings.bin")],
    ],
)
@also_on_s3
def test_all_ranks_fall_back_together_and_say_so(run_root, damage, name):
    run_ranks(2, save_steps, run_root.url, [1, 2])
    path = file_of(run_root, 2, name)
    damage(run_root, path)
    for report in run_ranks(2, resume, run_root.url):
        ((what, why),) = report.skipped
        assert report.step == 1
        assert "step-00000002" in what
        assert (path.replace(SECOND, FIRST) if damage is swap else path) in why


@pytest.mark.parametrize(
    ("name", "outcome"), [(SECOND, "partly overwritten"), ("manifest.json", "Nothing was changed")]
)
@also_on_s3
def test_with_none_good_every_rank_raises_and_says_what_became_of_the_state(run_root, name, outcome):
    run_ranks(2, save_steps, run_root.url, [1, 2])
    for step in (1, 2):
        flip_last_bit(run_root, file_of(run_root, step, name))
    for error, step in run_ranks(2, try_to_resume, run_root.url):
        assert isinstance(error, waypost.CorruptError)
        assert outcome in str(error)
        assert name in str(error)
        assert step == (None if name == SECOND else 0)


def test_falling_back_is_logged_and_never_done_for_a_chosen_step_or_by_load(run_root, caplog):
    save_steps(0, run_root.url, [1, 2])
    flip_last_bit(run_root, file_of(run_root, 2, FIRST))
    assert resume(0, run_root.url).step == 1
    assert [record.levelname for record in caplog.records if FIRST in record.getMessage()] == ["WARNING"]
    with pytest.raises(waypost.CorruptError, match=FIRST):
        resume(0, run_root.url, step=2)
    for into in (None, state_at(0)):
        with pytest.raises(waypost.CorruptError, match=FIRST):
            waypost.load(run_root.url, into=into)


@also_on_s3
def test_an_unreadable_root_is_not_a_new_run(run_root):
    save_steps(0, run_root.url, [1])
    run_root.make_unreadable()
    for error, step in run_ranks(2, try_to_resume, run_root.url):
        assert isinstance(error, waypost.StorageError)
        assert step == 0


@pytest.mark.parametrize("damage", [truncate, remove])
@also_on_s3
def test_a_run_outlives_its_log(run_root, damage):
    save_steps(0, run_root.url, [1, 2])
    for path in run_root.files("log/*"):
        damage(run_root, path)
    report = resume(0, run_root.url)
    assert report.step == 2
    assert "log" in str(report.skipped)
    save_steps(0, run_root.url, [3], keep=2)
    assert steps_in(run_root) == [2, 3]


@also_on_s3
def test_a_damaged_checkpoint_does_not_count_for_keep(run_root):
    save_steps(0, run_root.url, [1, 2], keep=2)
    flip_last_bit(run_root, file_of(run_root, 2, FIRST))
    with waypost.Checkpointer(run_root.url, state_at(0), keep=2) as checkpointer:
        assert checkpointer.restore().step == 1
        checkpointer.save(3)
    assert steps_in(run_root) == [1, 2, 3]
    save_steps(0, run_root.url, [4], keep=2)
    assert steps_in(run_root) == [3, 4]


@pytest.mark.parametrize(
    ("where", "value", "kind"),
    [
        ("entries.0.shape", [1 << 40, 1 << 40], waypost.CorruptError),
        ("entries.0.shape", [1 << 25, 1 << 25], (waypost.CorruptError, waypost.MismatchError)),
        ("entries.0.path", ["a"] * 1000, waypost.CorruptError),
        ("values.step", DEEP, waypost.CorruptError),
        ("indexes.0", "../../elsewhere", waypost.CorruptError),
        ("tilings.0.1", 1 << 60, waypost.CorruptError),
        ("version", 2, waypost.FormatVersionError),
    ],
    ids=["absurd", "vast", "long", "deep", "outside", "table", "future"],
)
def test_a_hostile_manifest_is_refused_by_every_way_in(tmp_path, where, value, kind):
    folder = waypost.save(tmp_path, state_at(1), 1).url
    reseal(f"{folder}/manifest.json", put(where, value))
    state = state_at(0)
    with waypost.Checkpointer(folder, state) as checkpointer:
        for call in (
            checkpointer.restore,
            lambda: waypost.load(folder),
            lambda: waypost.load(folder, into=state),
            lambda: waypost.open(folder).read("weight"),
        ):
            with pytest.raises(kind) as caught:
                call()
            assert len(str(caught.value)) < 1000
    assert step_of(state) == 0
