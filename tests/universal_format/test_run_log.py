"""The commit protocol."""

import multiprocessing
import os
import shutil

import numpy as np
import pytest

from tests.universal_format.saving import WEIGHT, Job, flip_bit, keep_all, keep_last, read
from waypost.errors import FencedError, NotFoundError, StateError, UsageError
from waypost.universal_format.reader import ShardedReader
from waypost.universal_format.run_listing import locate, read_run, unfinished_attempts
from waypost.universal_format.run_log import is_claimed, pin, sweep, unpin
from waypost.universal_format.storage import open_storage
from waypost.universal_format.verify import find_damage


def steps(job):
    return [checkpoint.step for checkpoint in read_run(job.storage).checkpoints]


def stored_steps(job):
    return sorted(int(folder.split("-")[1]) for folder in job.storage.list("checkpoints"))


def newest_record(root):
    return max((root / "log").glob("*.json"))


def before_next(monkeypatch, storage, method, interruption):
    """Let something else happen just before the next call of a method."""
    real = getattr(storage, method)

    def interrupted(*arguments):
        monkeypatch.setattr(storage, method, real)
        interruption()
        return real(*arguments)

    monkeypatch.setattr(storage, method, interrupted)


def test_a_reader_of_an_empty_root_finds_nothing_and_writes_nothing(root):
    storage = open_storage(root)
    with pytest.raises(NotFoundError, match="no checkpoint"):
        locate(storage)
    assert read_run(storage).damage == storage.list("") == []


def test_only_a_commit_makes_a_checkpoint_visible(root):
    job = Job(root)
    job.save(1)
    attempt = job.attempt(2)
    assert steps(job) == [1]
    assert unfinished_attempts(read_run(job.storage)) == [attempt.folder]
    for _ in range(2):
        job.writer.commit(attempt, keep_all)
        assert steps(job) == [1, 2]
    assert np.array_equal(read(locate(job.storage)[1], "w"), WEIGHT + 2)
    assert np.array_equal(read(locate(job.storage, step=1)[1], "w"), WEIGHT + 1)
    with pytest.raises(NotFoundError, match="no checkpoint of step 3; it has 2, 1"):
        locate(job.storage, step=3)


def test_a_checkpoint_folder_opens_alone_but_takes_no_saves(root):
    folder = f"{root}/{Job(root).save(5).path}"
    run, reader = locate(open_storage(folder))
    assert run is None and np.array_equal(read(reader, "w"), WEIGHT + 5)
    with pytest.raises(NotFoundError, match="not of step 6"):
        locate(open_storage(folder), step=6)
    with pytest.raises(UsageError, match="single checkpoint"):
        Job(folder)


def test_order_owes_nothing_to_file_times(tmp_path):
    job, rng = Job(tmp_path), np.random.default_rng(0)
    for step in (9, 10, 100, 1000):
        job.save(step, retain=keep_last(2))
        for path in tmp_path.rglob("*"):
            os.utime(path, (0, rng.integers(1 << 31)))
        sweep(job.storage)
    assert steps(job) == stored_steps(job) == [100, 1000]


def test_order_owes_nothing_to_step_numbers(root):
    first = Job(root)
    for step in (100, 200, 700):
        first.save(step)
    second = Job(root)
    newest = second.save(200, retain=keep_last(3))
    sweep(second.storage)
    run = read_run(second.storage)
    assert steps(second) == [200, 700, 200] and run.choose() == run.choose(200) == newest
    assert second.writer.run == first.writer.run and is_claimed(second.storage, newest.identity)


def test_a_claim_fences_the_earlier_writer_for_good(tmp_path):
    old = Job(tmp_path)
    old.save(1)
    late = old.attempt(2)
    assert not old.writer.is_fenced()
    Job(tmp_path)
    for _ in range(2):
        with pytest.raises(FencedError):
            old.writer.commit(late, keep_all)
        assert old.writer.is_fenced() and steps(old) == [1]
        if len(list((tmp_path / "log").iterdir())) == 3:
            newest_record(tmp_path).unlink()


@pytest.mark.parametrize("saves", [0, 1, 12])
def test_a_writer_that_stalls_in_its_commit_loses_even_if_its_slot_is_trimmed(root, monkeypatch, saves):
    def overtake():
        new = Job(root)
        for step in range(saves):
            new.save(step)
            sweep(new.storage)

    old = Job(root)
    before_next(monkeypatch, old.storage, "create", overtake)
    with pytest.raises(FencedError):
        old.save(99)
    assert steps(old) == list(range(saves))


def test_an_unreadable_claim_still_fences(tmp_path):
    old = Job(tmp_path)
    old.save(1)
    new = Job(tmp_path)
    newest_record(tmp_path).write_bytes(b"")
    with pytest.raises(FencedError):
        old.save(2)
    new.save(3)
    assert steps(new)[-1] == 3 and read_run(new.storage).damage == []


def test_a_writer_whose_root_was_deleted_does_not_begin_it_again(tmp_path):
    job = Job(tmp_path / "run")
    job.save(1)
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(FencedError, match="deleted"):
        job.save(2)


def test_an_attempt_that_a_later_commit_gave_up_on_cannot_commit(root):
    job = Job(root)
    late = job.attempt(1)
    job.save(2)
    with pytest.raises(UsageError, match="not the newest attempt"):
        job.writer.commit(late, keep_all)


def race(root, number, barrier, results):
    committed = []
    for turn in range(5):
        barrier.wait(120)
        try:
            job = Job(root)
            for save in range(2):
                committed.append(job.save(100 * number + 10 * turn + save).step)
        except FencedError:
            pass
    results.put(committed)


def test_racing_processes_commit_exactly_what_they_are_told_they_did(tmp_path):
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(3), context.Queue()
    racers = [context.Process(target=race, args=(tmp_path, i, barrier, results), daemon=True) for i in range(3)]
    for racer in racers:
        racer.start()
    told = [step for _ in racers for step in results.get(timeout=200)]
    for racer in racers:
        racer.join()
    storage = open_storage(tmp_path)
    sweep(storage)
    listed = read_run(storage).checkpoints
    assert len(told) >= 10 and sorted(told) == sorted(found.step for found in listed)
    assert len({found.identity for found in listed}) == len(listed)
    assert len({found.identity.run for found in listed}) == 1
    assert not any(find_damage(ShardedReader(storage, found.path, found.manifest)) for found in listed)


def test_sweep_removes_only_what_is_settled(root):
    dead = Job(root)
    dead.save(1)
    dead.attempt(2)
    sweep(dead.storage)
    assert stored_steps(dead) == [1, 2]
    job = Job(root)
    job.attempt(3)
    job.save(4)
    job.attempt(5)
    strangers = ["step-00000006-e1-c1-00000000/x", "mine-7/x"]
    for path in strangers:
        job.storage.publish(f"checkpoints/{path}", b"1")
    sweep(job.storage)
    assert stored_steps(job) == [1, 4, 5, 6, 7]


def test_the_log_stays_short(root):
    job = Job(root)
    for step in range(12):
        job.save(step, retain=keep_last(1))
        sweep(job.storage)
    assert len(job.storage.list("log")) == 8 and stored_steps(job) == [11]
    assert Job(root).writer.epoch == 14


def test_a_reader_moves_on_when_its_choice_is_collected(root, monkeypatch):
    job, storage = Job(root), open_storage(root)
    old = job.save(1)
    real = storage.read

    def read_late(path, limit):
        if path.startswith(old.path):
            job.save(2, retain=keep_last(1))
            sweep(job.storage)
        return real(path, limit)

    monkeypatch.setattr(storage, "read", read_late)
    assert locate(storage)[1].manifest.step == 2


def test_a_pin_outlasts_retention_and_fences_nobody(root):
    job = Job(root)
    first = job.save(1)
    pin(open_storage(root), first)
    job.save(2, retain=keep_last(1))
    sweep(job.storage)
    assert steps(job) == stored_steps(job) == [1, 2]
    unpin(job.storage, first)
    job.save(3, retain=keep_last(1))
    sweep(job.storage)
    assert steps(job) == stored_steps(job) == [3]
    with pytest.raises(NotFoundError, match="removed before"):
        pin(job.storage, first)
    assert not read_run(job.storage).pinned


def test_a_pin_that_races_a_commit_holds_and_can_be_repeated(root, monkeypatch):
    job = Job(root)
    first = job.save(1)
    before_next(monkeypatch, job.storage, "create", lambda: pin(open_storage(root), first))
    job.save(2, retain=keep_last(1))
    pin(job.storage, first)
    sweep(job.storage)
    assert steps(job) == stored_steps(job) == [1, 2]


def test_a_late_pin_that_was_never_taken_back_holds_nothing(root):
    job = Job(root)
    first = job.save(1)
    pin(job.storage, first)
    left = job.storage.read(path := f"pins/{first.folder}", 1 << 20)
    unpin(job.storage, first)
    job.save(2, retain=keep_last(1))
    job.storage.remove_file(f"{first.path}/manifest.json")  # as far as a sweep got
    job.storage.publish(path, left)
    with pytest.raises(NotFoundError, match="removed before"):
        pin(job.storage, first)
    job.storage.publish(path, left)
    sweep(job.storage)
    assert steps(job) == stored_steps(job) == [2]
    assert not read_run(job.storage).pinned


@pytest.mark.parametrize("damage", ["newest", "all", "missing", "copied"])
def test_checkpoints_are_salvaged_from_a_damaged_log(tmp_path, damage):
    job = Job(tmp_path)
    for step in (1, 2, 3):
        newest = job.save(step, retain=keep_last(2))
        sweep(job.storage)
    records = sorted((tmp_path / "log").iterdir())
    if damage == "missing":
        shutil.rmtree(tmp_path / "log")
    elif damage == "copied":
        shutil.copy(records[0], records[-1])
    else:
        for record in records if damage == "all" else records[-1:]:
            flip_bit(record, 40)
    sweep(job.storage)
    pin(job.storage, newest)
    assert str(tmp_path / "log") in read_run(job.storage).damage[0]
    assert steps(job) == stored_steps(job) == [2, 3]
    resumed = Job(tmp_path)
    resumed.save(0)
    assert steps(resumed) == [2, 3, 0] and resumed.writer.run == job.writer.run
    assert read_run(job.storage).damage == []


def test_a_run_with_nothing_left_intact_does_not_look_new(tmp_path):
    job = Job(tmp_path)
    flip_bit(tmp_path / job.save(1).path / "manifest.json")
    shutil.rmtree(tmp_path / "log")
    assert [(found.step, found.damaged) for found in read_run(job.storage).checkpoints] == [(1, True)]


def test_a_diverged_metric_does_not_cost_the_checkpoint(root):
    job = Job(root)
    job.save(1, metrics={"loss": float("nan"), "norm": float("inf"), "accuracy": 0.5})
    run, reader = locate(job.storage)
    assert run.damage == [] and run.choose().metrics == reader.manifest.metrics == {"accuracy": 0.5}


@pytest.mark.parametrize(("step", "name"), [(-1, "w"), (1 << 62, "w"), (1, "/".join("a" * 65))])
def test_what_no_reader_would_accept_is_not_committed(tmp_path, step, name):
    job = Job(tmp_path)
    with pytest.raises(StateError, match="cannot be stored"):
        job.save(step, {name: WEIGHT})
    assert steps(job) == []
