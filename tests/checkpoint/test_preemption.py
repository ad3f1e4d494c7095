"""A signal to any rank stops all of them at one step, with a checkpoint that resumes exactly."""

import os
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import waypost
from tests.checkpoint.faults import LocalRoot, move_to, resume, state_at, step_of, steps_in, wait_until
from tests.ranks import run_ranks, start_ranks
from waypost.checkpoint.engine import session

STEPS = 8
TERM, USR1 = signal.SIGTERM, signal.SIGUSR1


@pytest.fixture
def root(tmp_path):
    return LocalRoot(tmp_path)


def opened(root, state, **options):
    return waypost.Checkpointer(root.url, state, staging_dir=Path(root.url).parent, **options)


def send(number):
    os.kill(os.getpid(), number)


def train(rank, root, moment=None, number=TERM, targets=(), snapshots=True):
    """The targets get the signal twice, at `moment` of the third step that this process runs."""

    def at(now, due=True):
        if now == moment and due and rank in targets:
            send(number)
            send(number)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = waypost.DataLoader(torch.randn(20, 4), global_batch=6, drop_last=True)
    torch.manual_seed(rank)
    meet = session.Coordinator
    with mock.patch.object(session, "Coordinator", lambda *args: at("start-up") or meet(*args)):
        ckpt = opened(root, {"model": model, "optimizer": optimizer, "data": loader})
    with ckpt:
        step = start = ckpt.restore().step
        for step, batch in zip(range(start + 1, STEPS + 1), loader.endless(), strict=False):
            due = step == start + 3
            loss = model(batch).square().mean()
            loss.register_hook(lambda _, due=due: at("backward", due))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if due:
                with root.before("write", "", lambda: at("save")):
                    ckpt.save(step).wait()
            elif snapshots:
                ckpt.snapshot(step)
            if ckpt.should_stop(None if snapshots else step):
                break
            with torch.no_grad():
                at("evaluation", due)
                model.module[0](batch)
    return step, ckpt.preemption, [parameter.tolist() for parameter in model.parameters()]


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    return run_ranks(2, train, LocalRoot(tmp_path_factory.mktemp("control")))


@pytest.mark.parametrize(
    ("moment", "number", "targets", "snapshots"),
    [
        ("backward", TERM, [1], True),
        ("backward", USR1, [0], False),
        ("save", USR1, [1], True),
        ("evaluation", TERM, [0, 1], False),
        ("start-up", TERM, [1], True),
    ],
)
def test_all_ranks_stop_at_one_step_and_resume_exactly(root, control, moment, number, targets, snapshots):
    for _ in range(2 if moment == "start-up" else 1):
        first, second = run_ranks(2, train, root, moment, number, targets, snapshots)
        step, report, _ = first
        assert first == second
        assert step < STEPS
        assert (report.cause, report.step, report.levels) == (number.name, step, ("memory", "root"))
        assert steps_in(root)[-1] == step
    assert run_ranks(2, train, root) == control


def skewed(rank, root):
    state = state_at(0)
    with opened(root, state) as ckpt:
        for step in range(1, STEPS):
            move_to(state, step)
            # Rank 0 is past its third boundary while the others are before theirs.
            if step == (4 if rank == 0 else 3):
                dist.barrier()
                if rank == 2:
                    send(TERM)
                wait_until(lambda: ckpt._engine._session.preemption.since)
            ckpt.snapshot(step)
            if ckpt.should_stop():
                return step


def test_ranks_a_step_apart_stop_after_the_furthest_and_keep_their_memory(root):
    assert run_ranks(3, skewed, root) == [4, 4, 4]
    assert run_ranks(3, restored, root) == [(4, "memory")] * 3
    assert resume(0, root.url).step == 4


def restored(rank, root):
    state = state_at(0)
    with opened(root, state) as ckpt:
        level = ckpt.restore().level
    return step_of(state), level


def signalled_at_the_end(rank, root, late):
    # Were the late rank to wait for the one that has finished, it would outlast the test.
    with (
        mock.patch("waypost.checkpoint.coordination.preemption._AGREEMENT_SECONDS", 600),
        opened(root, state_at(1)) as ckpt,
    ):
        ckpt.save(1).wait()
        if rank == late:
            dist.barrier()
            send(TERM)
        stopped = ckpt.should_stop(2)
    if rank != late:
        dist.barrier()
    return stopped, ckpt.preemption


@pytest.mark.parametrize("late", [0, 1])
def test_a_signal_after_another_rank_has_finished_changes_nothing(root, late):
    assert run_ranks(2, signalled_at_the_end, root, late) == [(False, None)] * 2
    assert steps_in(root) == [1]


def never_asks(rank, root, plan, handled=()):
    seen, state = [], state_at(0)
    for number in handled:
        signal.signal(number, lambda number, _: seen.append(number))
    with opened(root, state) as ckpt:
        for step in range(1, 13):
            dist.barrier()
            move_to(state, step)
            if rank == 1:
                for number in plan.get(step, ()):
                    send(number)
            dist.barrier()
            if step in plan:
                wait_until(lambda: ckpt._engine._session.preemption.since)
            ckpt.snapshot(step)
    return seen


@pytest.mark.parametrize(("number", "handled"), [(TERM, ()), (USR1, ()), (TERM, [USR1])])
def test_a_loop_that_never_asks_ends_after_its_save(root, number, handled):
    with start_ranks(2, never_asks, root, {2: [*handled, number]}, handled) as ranks:
        assert [outcome.exit_code for outcome in ranks.outcomes()] == [128 + number] * 2
    assert steps_in(root)[0] == 2


def test_a_loop_with_its_own_handler_carries_on_and_is_preempted_again(root):
    assert run_ranks(2, never_asks, root, {2: [USR1], 6: [USR1]}, [USR1]) == [[], [USR1, USR1]]
    assert steps_in(root) == [2, 6, 12]


def preempted_by_a_thread(rank, root):
    state = state_at(0)
    with opened(root, state, signals=()) as ckpt:
        for step in range(1, STEPS):
            dist.barrier()
            if (rank, step) == (1, 2):
                thread = threading.Thread(target=ckpt.preempt)
                thread.start()
                thread.join()
            if ckpt.should_stop(step):
                break
    return ckpt.preemption


def test_preempt_works_from_a_thread_and_without_signals(root):
    first, second = run_ranks(2, preempted_by_a_thread, root)
    assert first == second
    assert (first.cause, [first.step]) == ("preempt()", steps_in(root))


def stuck(rank, root, options):
    with (
        mock.patch("waypost.checkpoint.coordination.preemption._EXIT_MARGIN_SECONDS", 3),
        opened(root, state_at(0), **options),
    ):
        if rank == 0:
            # Late enough that this thread is in the collective, where Python runs no handler.
            threading.Timer(0.3, send, [TERM]).start()
            dist.barrier()
        time.sleep(600)


def test_ranks_that_reach_no_boundary_still_end(root):
    with start_ranks(2, stuck, root, {"grace": 0.5}) as ranks:
        codes = [outcome.exit_code for outcome in ranks.outcomes()]
    # Rank 0's collective fails if the other rank is the first to go.
    assert codes in ([128 + TERM] * 2, [1, 128 + TERM])


def asleep(rank, root):
    with opened(root, state_at(0), timeout=2):
        send(USR1)
        time.sleep(600)


def test_without_a_grace_time_the_timeout_ends_a_stuck_process(root):
    with start_ranks(0, asleep, root) as ranks:
        assert ranks.outcomes()[0].exit_code == 128 + USR1


def quiet_boundaries(rank, root):
    talkers = set()
    with opened(root, state_at(0)) as ckpt:
        coordinator = ckpt._engine._session.coordinator
        use_store = coordinator._use_store
        with mock.patch.object(
            coordinator, "_use_store", lambda work: talkers.add(threading.current_thread()) or use_store(work)
        ):
            stops = [ckpt.should_stop(step) for step in range(1000)]
    return any(stops), threading.current_thread() in talkers


def test_a_boundary_without_a_signal_needs_no_talk(root):
    assert run_ranks(2, quiet_boundaries, root) == [(False, False)] * 2


def outlives_the_store(rank, root):
    with opened(root, state_at(0)) as ckpt:
        ckpt.save(1).wait()
        if rank:
            wait_until(Path(root.url).with_name("gone").exists)
            time.sleep(0.2)
    if rank == 0:
        os._exit(0)


def test_the_watcher_is_silent_when_rank_0_takes_the_store_with_it(root, tmp_path):
    def logged(rank):
        return (tmp_path / f"stderr-{rank}").read_text()

    with start_ranks(2, with_stderr_in, tmp_path, outlives_the_store, root) as ranks:
        ranks.outcomes(ranks=[0])
        (tmp_path / "gone").touch()
        assert [outcome.exit_code for outcome in ranks.outcomes()] == [0, 0]
    assert logged(0) + logged(1) == ""


def with_stderr_in(rank, folder, fn, *args):
    os.dup2(os.open(folder / f"stderr-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    return fn(rank, *args)
