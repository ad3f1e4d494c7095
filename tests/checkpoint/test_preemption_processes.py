"""What preemption handling does to the rest of a program: its handlers and its children."""

import gc
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import waypost
from tests.checkpoint.faults import wait_until
from tests.ranks import run_ranks, start_ranks

TERM, USR1, USR2 = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2


def opened(folder, name="run", **options):
    return waypost.Checkpointer(folder / name, {"weight": torch.ones(3)}, staging_dir=folder, **options)


def in_a_process(fn, *args):
    return run_ranks(0, fn, *args)[0]


@pytest.mark.parametrize("signals", [TERM, ["TERM"], [0], [signal.SIGKILL], None])
def test_bad_signals_are_refused(tmp_path, signals):
    with pytest.raises(waypost.UsageError, match="signals"):
        opened(tmp_path, signals=signals)


def chosen(rank, folder, number):
    with opened(folder, signals=[number]) as ckpt:
        signal.raise_signal(number)
        return ckpt.should_stop(1), ckpt.preemption.cause, signal.getsignal(TERM)


@pytest.mark.parametrize("number", [USR2, signal.SIGINT])
def test_only_the_chosen_signals_are_handled(tmp_path, number):
    assert in_a_process(chosen, tmp_path, number) == (True, number.name, signal.SIG_DFL)


def nested(rank, folder, first_closed):
    seen = []

    def own(number, frame):
        seen.append(number)

    signal.signal(TERM, own)
    both = [opened(folder, "outer"), opened(folder, "inner")]
    both.pop(first_closed).close()
    signal.raise_signal(TERM)
    stopped = both[0].should_stop(1)
    both[0].close()
    return seen, stopped, signal.getsignal(TERM) is own, signal.getsignal(USR1), signal.set_wakeup_fd(-1)


@pytest.mark.parametrize("first_closed", [0, 1])
def test_earlier_handlers_run_and_are_put_back_in_any_order_of_closing(tmp_path, first_closed):
    assert in_a_process(nested, tmp_path, first_closed) == ([TERM], True, True, signal.SIG_DFL, -1)


def replaced(rank, folder):
    seen = []
    with opened(folder) as ckpt:
        signal.signal(TERM, lambda number, frame: seen.append(number))
        signal.raise_signal(TERM)
        wait_until(lambda: ckpt._engine._session.signals.pending)
        stopped = ckpt.should_stop(3)
    return seen, stopped, waypost.open(folder / "run").step


def test_a_handler_that_is_installed_later_does_not_cost_the_save(tmp_path):
    assert in_a_process(replaced, tmp_path) == ([TERM], True, 3)


def others_stay(rank, folder):
    _, writing = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writing)
    with opened(folder):
        signal.signal(TERM, signal.SIG_IGN)
    return signal.getsignal(TERM), signal.set_wakeup_fd(-1) == writing


def test_a_later_handler_and_an_event_loops_descriptor_are_left_alone(tmp_path):
    assert in_a_process(others_stay, tmp_path) == (signal.SIG_IGN, True)


def unprotected(rank, folder, how):
    with ThreadPoolExecutor() as pool:
        if how == "made on a thread":
            ckpt = pool.submit(opened, folder).result()
        else:
            ckpt = opened(folder, **({"signals": ()} if how == "no signals" else {}))
        if how == "closed on a thread":
            pool.submit(ckpt.close).result()
    if how == "dropped":
        del ckpt
        gc.collect()
    signal.raise_signal(TERM)


@pytest.mark.parametrize("how", ["no signals", "made on a thread", "closed on a thread", "dropped"])
def test_a_signal_that_no_checkpointer_takes_ends_the_process(tmp_path, how):
    with start_ranks(0, unprotected, tmp_path, how) as ranks:
        assert ranks.outcomes()[0].exit_code == -TERM


def terminates_children(rank, folder):
    codes = set()
    with opened(folder) as ckpt:
        for pause in (0, 0, 0, 0.1):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
            child.start()
            time.sleep(pause)
            child.terminate()
            child.join()
            codes.add(child.exitcode)
        time.sleep(0.1)
        return codes, ckpt.should_stop(1)


def test_forked_children_die_when_terminated_and_preempt_nobody(tmp_path):
    assert in_a_process(terminates_children, tmp_path) == ({-TERM}, False)
