"""Which of the writers of elastic jobs may claim a root."""

import pytest

from tests.universal_format.saving import Job
from waypost.errors import ErrorCode, FencedError
from waypost.universal_format.log_records import FencingToken
from waypost.universal_format.run_log import EpochWriter, is_taken_over, sweep
from waypost.universal_format.storage import open_storage


def test_a_writer_that_was_replaced_cannot_fence_its_successor(root):
    storage = open_storage(root)
    first, third = EpochWriter(storage, FencingToken("a", 1)), EpochWriter(storage, FencingToken("a", 3))
    with pytest.raises(FencedError, match="another of its workers") as refusal:
        EpochWriter(storage, FencingToken("a", 2))
    assert first.is_fenced() and not third.is_fenced() and refusal.value.code is None

    EpochWriter(storage, FencingToken("a"))  # the program's own, which leaves the term as it is
    with pytest.raises(FencedError):
        EpochWriter(storage, FencingToken("a", 2))
    assert not EpochWriter(storage, FencingToken("a", 3)).is_fenced() and not is_taken_over(storage, "a")


def test_a_job_never_gets_back_a_root_that_was_taken_from_it(root):
    storage = open_storage(root)
    for job in "ab":
        EpochWriter(storage, FencingToken(job, 5))
    assert is_taken_over(storage, "a") and not is_taken_over(storage, "b")
    plain = Job(root)
    for step in range(10):  # until the claims are trimmed from the log
        plain.save(step)
    sweep(storage)
    for late in (FencingToken("a", 6), FencingToken("b", 6), FencingToken("b")):
        with pytest.raises(FencedError) as refusal:
            EpochWriter(storage, late)
        assert refusal.value.code is ErrorCode.TAKEN_OVER
    assert not plain.writer.is_fenced()
    EpochWriter(storage, FencingToken("c", 1))
    assert plain.writer.is_fenced() and not Job(root).writer.is_fenced()
