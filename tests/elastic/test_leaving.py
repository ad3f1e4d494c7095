"""Telling a `break` from the other ways out of a loop, which depends on the version of Python."""

import inspect
from contextlib import nullcontext, suppress
from itertools import count, islice

import pytest

from waypost.elastic.worker.base_loop import is_left_on_purpose

# Enough for the interpreter to specialise the loop's instructions.
STEPS = 200


def by_break(steps):
    for number in steps():
        with nullcontext():
            if number == STEPS:
                break


def by_return(steps):
    for number in steps():
        if number == STEPS:
            return number


def by_error(steps):
    for number in steps():
        with nullcontext():
            1 / (number - STEPS)


def by_running_out_of_another(steps):
    for _ in zip(range(STEPS), steps(), strict=False):
        pass


@pytest.mark.parametrize("wrap", [iter, lambda steps: (step for step in steps), lambda steps: islice(steps, 2 * STEPS)])
@pytest.mark.parametrize("leave", [by_break, by_return, by_error, by_running_out_of_another])
def test_only_break_and_return_are_on_purpose(leave, wrap):
    verdicts = []

    def steps():
        try:
            yield from count()
        finally:
            verdicts.append(is_left_on_purpose(inspect.currentframe()))

    with suppress(ZeroDivisionError):
        leave(lambda: wrap(steps()))
    assert verdicts == [leave in (by_break, by_return)]
