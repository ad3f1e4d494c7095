"""`Checkpointer.steps` and `check` in one process, against a plain loop that leaves the bad steps out."""

import errno
import gc
import weakref
from contextlib import suppress

import pytest
import torch
from torch import nn

import waypost
from tests.checkpoint.faults import listed, steps_in
from tests.checkpoint.guarded import Faults, build, events, guarded, loss_of, plain, result, rows, train, update
from tests.checkpoint.node_stores import folders_of, steps_on
from tests.checkpoint.training import assert_same
from waypost.checkpoint.save.slots import pool

either_memory = pytest.mark.parametrize("memory", [True, False])
BAD = range(8, 13)


@either_memory
@pytest.mark.parametrize("guard", [True, False])
def test_a_healthy_run_trains_as_a_plain_loop_and_leaves_only_its_saves(run_root, memory, guard):
    commits = []
    found = guarded(run_root.url, 12, Faults(), memory=memory, guard=guard, on_commit=commits.append)
    assert_same(found, plain(12))
    assert steps_in(run_root) == [report.step for report in commits] == [5, 10, 12]


def test_a_poisoned_batch_is_skipped_with_its_batch_norm_statistics(run_root, caplog):
    assert_same(guarded(run_root.url, 9, Faults({0, 6}), dropout=0), plain(9, {0, 6}, dropout=0))
    assert [event["step"] for event in events(run_root.url, "skip")] == [0, 6]
    assert [message[:17] for message in caplog.messages] == ["step 0 is skipped", "step 6 is skipped"]


@either_memory
@pytest.mark.parametrize(("run_root", "bad"), [("local", range(5)), ("local", BAD), ("s3", BAD)], indirect=["run_root"])
def test_repeated_bad_steps_are_rolled_back_and_left_out(run_root, memory, bad):
    assert_same(guarded(run_root.url, 20, Faults(bad), memory=memory, keep=2), plain(20, bad))
    assert [event["left_out"] for event in events(run_root.url, "rollback")] == [[bad.start, bad.stop]]
    assert steps_in(run_root) == [15, 20]


@either_memory
@pytest.mark.parametrize("checks", [True, False])
@pytest.mark.parametrize("step", [0, 7, 19])
def test_the_step_that_spoils_the_optimizers_state_is_found_and_left_out(run_root, memory, checks, step):
    found = guarded(run_root.url, 20, Faults(spoilt={step}), checks=checks, memory=memory, keep=2)
    assert_same(found, plain(20, {step}))
    assert [(one.step, one.healthy) for one in listed(run_root)] == [(15, True), (20, True)]


def test_without_check_a_poisoned_batch_is_left_out_all_the_same(run_root):
    assert_same(guarded(run_root.url, 20, Faults({7}), checks=False), plain(20, {7}))


def test_a_fault_that_does_not_come_again_costs_no_step(run_root):
    class Once(Faults):
        def after_update(self, step, state):
            if self.seen.count(step) == 1:
                super().after_update(step, state)

    assert_same(guarded(run_root.url, 20, Once(spoilt={7})), plain(20))
    assert [event["cause"] for event in events(run_root.url, "rollback")] == ["non-finite state"]


@either_memory
def test_a_run_that_cannot_be_cured_stops_with_its_last_good_state_saved(run_root, memory):
    once = waypost.Guard(max_rollbacks=1)
    with pytest.raises(waypost.DivergenceError, match=r"after 1 rollback.*Step \d, the last good state"):
        guarded(run_root.url, 99, Faults(range(8, 99)), memory=memory, guard=once)
    saved = build()
    step = waypost.load(run_root.url, into=saved).step
    assert_same(result(saved), plain(step))
    with waypost.Checkpointer(run_root.url, build()) as ckpt:
        assert 0 < ckpt.restore().step == step <= 8
    # With the data mended it has every step and every rollback again.
    assert_same(guarded(run_root.url, 30, Faults(range(20, 25)), guard=once), plain(30, range(20, 25)))


def test_a_slow_divergence_that_outlasts_keep_is_undone(run_root):
    def fit(steps, check, state):
        for step in steps:
            loss = loss_of(state, torch.cat([rows(8 * step + part) for part in range(8)]))
            (-loss if 40 <= step < 75 else loss).backward()
            if check(loss=loss):
                state["optimizer"].step()
            state["optimizer"].zero_grad()
        return result(state)

    with waypost.Checkpointer(run_root.url, build(), keep=1) as ckpt:
        found = fit(ckpt.steps(120, save_every=4), ckpt.check, ckpt.state)
    left_out = {step for event in events(run_root.url, "rollback") for step in range(*event["left_out"])}
    assert len(left_out) > 8
    assert_same(found, fit([step for step in range(120) if step not in left_out], lambda loss: True, build()))
    assert steps_in(run_root) == [120]


def test_with_too_little_memory_the_root_holds_the_first_state(run_root, monkeypatch):
    monkeypatch.setattr(pool.SlotPool, "has_room_for", lambda *_: False)
    assert_same(guarded(run_root.url, 20, Faults(BAD), save_every=None), plain(20, BAD))
    assert steps_in(run_root) == [20]


def test_when_memory_runs_short_a_held_state_makes_way_for_the_newest(run_root, monkeypatch, caplog):
    def check_room(nbytes, folder, *, in_memory):
        if len(folders_of(run_root.url)) >= 2:
            raise OSError(errno.ENOSPC, "no room")

    with waypost.Checkpointer(run_root.url, {"weight": torch.zeros(9)}) as ckpt:
        for step in ckpt.steps(9):
            monkeypatch.setattr(pool, "check_room", check_room)
            ckpt.wait()
            assert step in steps_on(run_root.url)
            assert len(folders_of(run_root.url)) <= 2
    assert "memory is short" in caplog.text


def test_a_partial_restore_may_have_another_level_of_loss(run_root):
    for total, loss, skip in ((40, 1.0, ()), (80, 50.0, "head")):
        with waypost.Checkpointer(run_root.url, {"body": torch.zeros(1), "head": torch.zeros(1)}) as ckpt:
            start = ckpt.restore(skip=skip).step
            assert [step for step in ckpt.steps(total) if ckpt.check(loss=loss)] == [*range(start, total)]


def test_a_preemption_ends_the_loop_and_the_next_start_goes_on(run_root):
    class Preempted(Faults):
        def after_update(self, step, state):
            ckpt.preempt() if step == 6 else None

    with waypost.Checkpointer(run_root.url, build()) as ckpt:
        train(ckpt, 20, faults := Preempted())
    assert ckpt.preemption.step == len(faults.seen) == 7
    with waypost.Checkpointer(run_root.url, build()) as ckpt:
        assert_same(train(ckpt, 20, Faults(BAD)), plain(20, BAD))
    assert ckpt.preemption is None


@pytest.mark.parametrize("total", [4, 6])
def test_a_resume_at_or_past_the_total_trains_and_writes_nothing(run_root, total):
    guarded(run_root.url, 6, Faults())
    assert_same(guarded(run_root.url, total, faults := Faults()), plain(6))
    assert (faults.seen, steps_in(run_root)) == ([], [5, 6])


@either_memory
def test_a_run_that_fails_in_its_first_step_leaves_nothing_to_resume(run_root, memory):
    with pytest.raises(ZeroDivisionError), waypost.Checkpointer(run_root.url, build(), memory=memory) as ckpt:
        next(ckpt.steps(5)) / 0
    with waypost.Checkpointer(run_root.url, {"model": nn.Linear(1, 1)}, memory=memory) as ckpt:
        assert not ckpt.restore().found
        assert list(ckpt.steps(2)) == [0, 1]
    assert steps_in(run_root) == [2]


def take_step(state, batch):
    loss_of(state, batch).backward()
    update(state)
    state["optimizer"].zero_grad()


@either_memory
@pytest.mark.parametrize("then", ["nothing", "change", "raise"])
def test_the_step_that_ends_in_break_is_saved_unless_the_state_has_changed_since(run_root, caplog, memory, then):
    with suppress(KeyError), waypost.Checkpointer(run_root.url, state := build(), keep=1, memory=memory) as ckpt:
        for step in (_kept := ckpt.steps(20, save_every=6)):
            take_step(state, rows(step))
            if step == 6 and then == "raise":
                raise KeyError
            if step == 6:
                break
        state["model"][0].bias.data += then == "change"
    assert ("step 7, at which the loop was left" in caplog.text) == (then == "change")
    assert steps_in(run_root)[-1] == 6 + (then == "nothing")
    assert_same(guarded(run_root.url, 9, Faults()), plain(9))


@either_memory
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_loop_over_epochs_loses_no_step_at_their_ends_or_when_the_data_runs_out(run_root, memory, is_shared):
    with waypost.Checkpointer(run_root.url, state := build(), memory=memory) as ckpt:
        steps = ckpt.steps(99)
        for epoch in range(3):
            numbers = range(3 * epoch, 3 * epoch + 3)
            for step, number in zip(steps if is_shared else ckpt.steps(99), numbers, strict=False):
                assert step == number
                take_step(state, rows(number))
    saved = build()
    assert waypost.load(run_root.url, into=saved).step == 9
    assert_same(result(saved), plain(9))


def test_a_save_under_the_number_of_the_step_that_was_just_trained_is_refused(run_root):
    with waypost.Checkpointer(run_root.url, state := build()) as ckpt:
        for step in ckpt.steps(2):
            ckpt.save(step)
            take_step(state, rows(step))
            assert not ckpt.should_stop(step)
            with pytest.raises(waypost.UsageError, match=r"save\(step \+ 1\)"):
                ckpt.save(step)


@either_memory
def test_a_loop_that_follows_a_break_goes_on_from_the_live_state(run_root, memory):
    with waypost.Checkpointer(run_root.url, state := build(), memory=memory) as ckpt:
        for step in ckpt.steps(9, save_every=5):
            if step == 7:
                break
            take_step(state, rows(step))
        assert_same(train(ckpt, 9, Faults()), plain(9))


def test_the_programs_own_save_takes_the_place_of_the_loops(run_root):
    with waypost.Checkpointer(run_root.url, build(), keep=1, keep_best="val") as ckpt:
        steps = ckpt.steps(9, save_every=3)
        assert len(steps) == 9
        for step in steps:
            if step % 3 == 2:
                ckpt.save(step + 1, metrics={"val": step})
    assert [(one.step, one.metrics) for one in listed(run_root)] == [(3, {"val": 2}), (9, {"val": 8})]


def test_the_programs_own_restore_and_a_second_loop_say_where_it_goes_on(run_root):
    guarded(run_root.url, 12, Faults())
    with waypost.Checkpointer(run_root.url, build()) as ckpt:
        ckpt.restore(step=5)
        train(ckpt, 7, faults := Faults())
        assert_same(train(ckpt, 9, faults), plain(9))
    assert faults.seen == [5, 6, 7, 8]


def test_a_rollback_does_not_undo_what_the_program_changed_after_its_restore(run_root):
    with pytest.raises(KeyError), waypost.Checkpointer(run_root.url, build()) as ckpt:
        train(
            ckpt,
            20,
            Faults(),
            batch=lambda: rows({step: step for step in range(3)}[ckpt.state["scheduler"].last_epoch]),
        )
    with waypost.Checkpointer(run_root.url, state := build()) as ckpt:
        start = ckpt.restore().step
        state["optimizer"].param_groups[0]["weight_decay"] = 0.5
        train(ckpt, 30, Faults(range(start, start + 15)))
    assert len(events(run_root.url, "rollback")) == 2
    assert state["optimizer"].param_groups[0]["weight_decay"] == 0.5


def test_a_nan_gradient_under_a_finite_loss_is_vetoed_even_if_the_program_then_continues(run_root):
    with waypost.Checkpointer(run_root.url, state := build(dropout=0)) as ckpt:
        for step in ckpt.steps(6):
            (loss := loss_of(state, rows(step))).backward()
            state["model"][0].bias.grad[0] += torch.nan if step == 2 else 0
            if not ckpt.check(loss=loss):
                continue
            update(state)
            state["optimizer"].zero_grad()
    assert_same(result(state), plain(6, {2}, dropout=0))


def test_one_bad_microbatch_vetoes_its_whole_step(run_root):
    def fit(steps, check, state):
        for step in steps:
            verdicts = []
            for part in range(3):
                (loss := loss_of(state, Faults({7}).batch(3 * step + part))).backward()
                verdicts.append(check(loss=loss))
            assert verdicts == ([True, False, False] if step == 2 else [True] * 3)
            update(state) if verdicts[-1] else None
            state["optimizer"].zero_grad()
        return result(state)

    with waypost.Checkpointer(run_root.url, build(dropout=0)) as ckpt:
        found = fit(ckpt.steps(5), ckpt.check, ckpt.state)
    assert_same(found, fit([0, 1, 3, 4], lambda loss: True, build(dropout=0)))


def test_no_checkpoint_falls_between_steps_that_accumulate_gradients(run_root):
    def fit(steps, state, preempt=lambda: None):
        for step in steps:
            loss_of(state, rows(step)).backward()
            preempt() if step == 5 else None
            if step % 4 == 3:
                update(state)
                state["optimizer"].zero_grad()
        return result(state)

    with waypost.Checkpointer(run_root.url, build()) as ckpt:
        fit(ckpt.steps(12, save_every=3), ckpt.state, ckpt.preempt)
    assert steps_in(run_root) == [4, 8]
    with waypost.Checkpointer(run_root.url, build()) as ckpt:
        assert_same(fit(ckpt.steps(12), ckpt.state), fit(range(12), build()))


@pytest.mark.parametrize("unscales", ["before", "after", "never"])
@pytest.mark.parametrize(("always_updates", "is_saved"), [(True, True), (False, True), (True, False)])
def test_a_scalers_overflow_is_no_bad_step_and_a_veto_leaves_it_alone(run_root, unscales, always_updates, is_saved):
    def fit(steps, check, state):
        scaler, optimizer = state["scaler"], state["optimizer"]
        for step in steps:
            scaler.scale(loss := loss_of(state, Faults({9}).batch(step))).backward()
            state["model"][0].bias.grad[0] += torch.inf if step < 6 else 0
            scaler.unscale_(optimizer) if unscales == "before" else None
            is_good = check(loss=loss)
            scaler.unscale_(optimizer) if unscales == "after" else None
            scaler.step(optimizer) if is_good else None
            scaler.update() if is_good or always_updates else None
            optimizer.zero_grad()
        return result(state), scaler.state_dict()

    def scaled():
        return build(dropout=0) | {"scaler": torch.amp.GradScaler("cpu", growth_interval=4)}

    state = scaled()
    with waypost.Checkpointer(run_root.url, state if is_saved else state | {"scaler": None}) as ckpt:
        found = fit(ckpt.steps(12), ckpt.check, state)
    assert_same(found, fit([step for step in range(12) if step != 9], lambda loss: True, scaled()))
    assert [event["step"] for event in events(run_root.url, "skip")] == [9]


@pytest.mark.parametrize("skip_spikes", [True, False])
def test_a_spike_is_skipped_only_on_request(run_root, skip_spikes):
    with waypost.Checkpointer(run_root.url, {}) as ckpt:
        steps = ckpt.steps(9, guard=waypost.Guard(skip_spikes=skip_spikes))
        vetoed = [step for step in steps if not ckpt.check(loss=1.0, grad_norm=1e6 if step == 7 else 1.0)]
    assert vetoed == [7] * skip_spikes


def test_a_veto_puts_back_large_and_replaced_buffers_and_a_lazy_module_can_start(run_root):
    model = nn.LazyLinear(1)
    model.register_buffer("queue", torch.zeros(1 << 16))
    model.register_buffer("mean", torch.zeros(()))
    with waypost.Checkpointer(run_root.url, {"model": model}) as ckpt:
        for step in ckpt.steps(6):
            loss = model(torch.ones(1)).sum() * 0 + (torch.nan if step in (1, 4) else 1)
            model.queue.data += loss.detach()
            model.mean = model.mean + loss.detach()
            ckpt.check(loss=loss)
    assert {*model.queue.tolist(), model.mean.item()} == {4}


def test_check_works_in_a_loop_of_the_programs_own(run_root):
    with waypost.Checkpointer(run_root.url, state := build(dropout=0)) as ckpt:
        for step in range(5):
            (loss := loss_of(state, Faults({2}).batch(step))).backward()
            update(state) if ckpt.check(loss=loss) else None
            state["optimizer"].zero_grad()
    assert_same(result(state), plain(5, {2}, dropout=0))


class Position:
    def __init__(self):
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Batches(Position):
    def __next__(self):
        self.at += 1
        return Faults(BAD).batch(self.at - 1)


class Iterable(Position):
    """Its iterators take no notice of a later `load_state_dict`."""

    def __iter__(self):
        for number in range(self.at, 999):
            self.at = number + 1
            yield Faults(BAD).batch(number)


def waypost_loader():
    return waypost.DataLoader(torch.cat([Faults(BAD).batch(n) for n in range(30)]), global_batch=8, shuffle=False)


@pytest.mark.parametrize("make", [Batches, waypost_loader])
def test_tracked_data_moves_past_the_steps_that_are_left_out(run_root, make):
    data = make()
    with waypost.Checkpointer(run_root.url, build() | {"data": data}) as ckpt:
        found = train(ckpt, 20, Faults(), batch=(data if make is Batches else data.endless()).__next__)
    assert_same(found, plain(20, BAD))


def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader([Faults(BAD).batch(n) for n in range(99)], batch_size=None)


@pytest.mark.parametrize("make", [Iterable, stateful_loader])
def test_data_that_cannot_be_rewound_goes_on_and_its_saved_position_is_true(run_root, make, caplog):
    with waypost.Checkpointer(run_root.url, state := build() | {"data": make()}, memory=False) as ckpt:
        train(ckpt, 20, faults := Faults(), batch=iter(state["data"]).__next__, save_every=5)
    assert "data cannot be rewound" in caplog.text
    waypost.load(run_root.url, into=(again := build() | {"data": make()}))
    assert torch.equal(next(iter(again["data"])), rows(len(faults.seen)))


def test_torchdatas_loader_resumes_after_any_number_of_batches(run_root):
    for total in (1, 3):
        with waypost.Checkpointer(run_root.url, state := build() | {"data": stateful_loader()}) as ckpt:
            for step, batch in zip(ckpt.steps(total), state["data"], strict=False):
                assert torch.equal(batch, rows(step))


@pytest.mark.parametrize("make", [waypost_loader, stateful_loader])
def test_a_batch_that_is_fetched_before_its_step_is_refused(run_root, make):
    loader = make()
    with waypost.Checkpointer(run_root.url, {"data": loader}) as ckpt, pytest.raises(waypost.UsageError, match="first"):
        next(zip(loader, ckpt.steps(5), strict=False))


@pytest.mark.parametrize(
    "options",
    [{"total": -1}, {"total": 1e3}, {"save_every": 0}, {"guard": "on"}, {"guard": waypost.Guard(audit_every=5)}],
)
def test_bad_options_are_refused_at_the_call(run_root, options):
    with waypost.Checkpointer(run_root.url, {}) as ckpt, pytest.raises(waypost.UsageError, match=r"total|every|guard"):
        ckpt.steps(**{"total": 5} | options)


def test_a_checkpointer_that_is_dropped_after_its_loop_is_freed_at_once(run_root):
    ckpt = waypost.Checkpointer(run_root.url, build())
    gc.disable()
    try:
        next(ckpt.steps(5))
        ckpt.wait()
        dropped = weakref.ref(ckpt)
        del ckpt
        assert dropped() is None
    finally:
        gc.enable()


def test_a_short_run_with_no_good_step_is_not_saved_as_finished(tmp_path):
    model = torch.nn.Linear(2, 1)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    for _ in range(2):
        seen = []
        with pytest.raises(waypost.DivergenceError, match="no step"), waypost.Checkpointer(tmp_path, state) as ckpt:
            for step in ckpt.steps(3):
                seen.append((step, ckpt.check(loss=float("nan"))))
        assert seen == [(0, False), (1, False), (2, False)]
