"""The Trainer's skips and rollbacks, against loops that never see the bad batches."""

import math
import os
import random
import signal

import pytest
import torch
import transformers
from transformers import TrainerCallback, TrainingArguments

import waypost
from tests.integrations.frameworks import allow_fsdp, whole
from tests.integrations.test_transformers_trainer import EVALUATION, Crash, Still, Tally, Text
from tests.integrations.tiny_models import gpt2
from tests.ranks import run_ranks, start_ranks
from waypost.checkpoint.checkpointer import engine_of
from waypost.checkpoint.engine import Engine
from waypost.integrations.transformers import Trainer
from waypost.universal_format.run_listing import locate, read_run
from waypost.universal_format.storage.local import LocalStorage

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")

NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
ARGUMENTS = {
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.02,
    "lr_scheduler_type": "inverse_sqrt",
    "warmup_steps": 2,
    "max_steps": 14,
    "logging_steps": 1,
    "save_steps": 3,
    "disable_tqdm": True,
}
# Five bad steps in a row make a rollback. These cross the end of an epoch, which has 5 steps in one process.
STREAK = range(7, 12)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(ROWS[:20], 20))


class Poisoning:
    """Spoils the last rank's losses at the steps of `bad`, each time that it gets there."""

    bad, factor = (), math.nan

    def compute_loss(self, *others, **keywords):
        loss = super().compute_loss(*others, **keywords)
        is_last_rank = self.args.process_index == self.args.world_size - 1
        return (
            loss * self.factor if self.model.training and is_last_rank and self.state.global_step in self.bad else loss
        )


class Poisoned(Poisoning, Trainer):
    pass


class Watch(TrainerCallback):
    """Notes the steps that reach the optimizer with gradients, and calls `act` with their count at each step's end."""

    def __init__(self, act=lambda count: None):
        self.steps, self.ends, self.act = [], 0, act

    def on_pre_optimizer_step(self, args, state, control, **_):
        self.steps.append(state.global_step)

    def on_step_end(self, *_, **__):
        self.ends += 1
        self.act(self.ends)


def build(folder, bad=(), *, kind=Poisoned, data=Text, model=gpt2, callbacks=(), ours=(), options=(), **arguments):
    args = TrainingArguments(str(folder), **ARGUMENTS | arguments)
    if "fsdp" in arguments:
        allow_fsdp()
    parts = {"train_dataset": data(), "eval_dataset": EVALUATION, "callbacks": list(callbacks)}
    if issubclass(kind, Trainer):
        parts |= dict(ours, checkpoint_options={"staging_dir": folder / "staging", **dict(options)})
    else:
        args.save_strategy = "no"
    trainer = kind(model(), args, **parts)
    trainer.bad = bad
    return trainer


def trained(*others, **keywords):
    trainer = build(*others, **keywords)
    trainer.train()
    return trainer


def losses_of(trainer):
    return {line["step"] - 1: line["loss"] for line in trainer.state.log_history if "loss" in line}


def events_of(folder):
    events = locate(LocalStorage(str(folder / "waypost")))[1].manifest.lineage.events
    return [(event["guard"], event.get("left_out", event["step"])) for event in events]


def saved_steps(folder):
    return sorted(found.step for found in read_run(LocalStorage(str(folder / "waypost"))).finite)


def plain_loop(folder, left_out, **options):
    """The weights and losses of a loop with a `continue`. Of the stock Trainer it has only the parts."""
    parts = build(folder, kind=transformers.Trainer, **options)
    model, loader, total = parts.model.train(), parts.get_train_dataloader(), parts.args.max_steps
    optimizer, scheduler = parts.create_optimizer(), parts.create_scheduler(total)
    step, losses = 0, {}
    for epoch in range(total):
        loader.set_epoch(epoch)
        batches = iter(loader)
        # An epoch with a length is never asked for a batch beyond it.
        for count in [2, 2, 2, 2, 1] if hasattr(loader.dataset, "__len__") else [2] * 5:
            group = [batch for _, batch in zip(range(count), batches, strict=False)]
            if step not in left_out:
                tokens, losses[step] = parts._get_num_items_in_batch(group, "cpu"), 0.0
                for batch in group:
                    loss = model(**batch, num_items_in_batch=tokens).loss
                    parts.accelerator.backward(loss)
                    losses[step] += loss.item()
                torch.nn.utils.clip_grad_norm_(model.parameters(), parts.args.max_grad_norm or math.inf)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if (step := step + 1) == total:
                return whole(model), losses
    raise AssertionError


def still():
    return gpt2(**NO_DROPOUT)


ROLLBACKS = {
    "across an epoch's end": (STREAK, {}),
    "before the first save": (range(5), {"save_steps": 100}),
    "with no saves": (STREAK, {"save_strategy": "no"}),
    "with no memory": (STREAK, {"options": {"memory": False}, "save_total_limit": 1}),
    "to an epoch's end": (range(6, 11), {"save_strategy": "epoch"}),
    "snapshots": (STREAK, {"ours": {"snapshot_steps": 1}}),
    "iterable": (STREAK, {"data": Stream}),
    "workers": (STREAK, {"dataloader_num_workers": 1}),
    "persistent workers": (
        range(4, 9),
        {"data": Still, "dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    ),
    "at the end": (range(9, 14), {}),
}


@pytest.mark.parametrize("case", ROLLBACKS)
def test_a_rollback_ends_as_a_loop_that_leaves_the_steps_out(tmp_path, case):
    bad, options = ROLLBACKS[case]
    trainer = trained(tmp_path, bad, callbacks=[watch := Watch()], **options)
    weights, losses = plain_loop(tmp_path / "plain", bad, **options)
    assert whole(trainer.model) == weights
    assert losses_of(trainer) == pytest.approx(losses)
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(sum(losses.values()) / len(losses))
    assert [watch.steps.count(step) for step in bad] == [1] * 5 and watch.ends >= 19
    if case == "with no saves":
        assert saved_steps(tmp_path) == []
    else:
        assert events_of(tmp_path)[-1] == ("rollback", [bad.start, bad.stop])
        assert case != "with no memory" or saved_steps(tmp_path) == [14]


@pytest.mark.parametrize("options", [{}, {"logging_nan_inf_filter": False, "max_grad_norm": 0}], ids=str)
def test_a_bad_batch_is_skipped_and_stays_out_of_the_log(tmp_path, caplog, options):
    options = options | {"model": still, "logging_steps": 7}
    trainer = trained(tmp_path, [0, 5, 13], **options)
    weights, losses = plain_loop(tmp_path / "plain", [0, 5, 13], **options)
    assert whole(trainer.model) == weights
    means = {6: sum(list(losses.values())[:5]) / 5, 13: sum(list(losses.values())[5:]) / 6}
    assert losses_of(trainer) == pytest.approx(means)
    assert events_of(tmp_path) == [("skip", 0), ("skip", 5), ("skip", 13)]
    assert "epoch 1 batches 0:2" in caplog.text


def test_a_spike_is_trained_on_unless_the_user_asks(tmp_path):
    class Spiking(Poisoning, transformers.Trainer):
        factor = 1e4

    class Ours(Spiking, Trainer):
        pass

    stock = trained(tmp_path / "stock", [6], kind=Spiking, model=still)
    assert whole(trained(tmp_path / "kept", [6], kind=Ours, model=still).model) == whole(stock.model)
    skipping = {"guard": waypost.Guard(skip_spikes=True)}
    trainer = trained(tmp_path / "skipped", [6], kind=Ours, model=still, ours=skipping)
    assert whole(trainer.model) == plain_loop(tmp_path / "plain", [6], model=still)[0]


def test_the_guard_can_be_turned_off(tmp_path):
    trainer = trained(tmp_path, [1], max_steps=2, save_strategy="no", ours={"guard": False})
    assert trainer.model.lm_head.weight.isnan().all()
    with pytest.raises(waypost.UsageError, match="guard must be"):
        build(tmp_path, ours={"guard": None})
    with pytest.raises(waypost.UsageError, match="audit_every is for"):
        build(tmp_path, ours={"guard": waypost.Guard(audit_every=5)})


def test_the_guard_writes_nothing_to_the_root_while_memory_has_room(tmp_path):
    trainer = trained(tmp_path, max_steps=2, save_strategy="no")
    assert trainer.checkpointer.stats.saves == 0


def test_the_guards_own_copies_do_not_make_a_run_to_resume(tmp_path):
    def crash(count):
        trainer.checkpointer.wait()
        raise Crash

    trainer = build(tmp_path, callbacks=[Watch(crash)], learning_rate=0.5)
    with pytest.raises(Crash):
        trainer.train()
    # As after an error in the script, which is then edited.
    for rate in (0.01, 0.02):
        options = {"learning_rate": rate, "max_steps": 2, "save_strategy": "no"}
        assert whole(trained(tmp_path, **options).model) == plain_loop(tmp_path / "plain", (), **options)[0]


def test_a_run_that_asks_for_no_saves_begins_anew_after_an_error(tmp_path):
    def crash(count):
        if count == 3:
            engine_of(trainer.checkpointer).copy_to_memory(count).wait()  # as the guard does every 128 steps
            raise Crash

    trainer = build(tmp_path, callbacks=[Watch(crash)], save_strategy="no")
    with pytest.raises(Crash):
        trainer.train()
    trained(tmp_path, callbacks=[watch := Watch()], save_strategy="no", max_steps=1)
    assert watch.steps == [0]


def test_a_run_that_replaces_another_rolls_back_within_itself(tmp_path):
    trained(tmp_path, learning_rate=0.5, max_steps=6)
    trainer = build(tmp_path, STREAK, save_steps=100)
    trainer.train(False)
    weights, losses = plain_loop(tmp_path / "plain", STREAK)
    assert (whole(trainer.model), losses_of(trainer)) == (weights, pytest.approx(losses))


def test_a_rollback_keeps_the_place_of_an_epoch_that_was_begun_anew(tmp_path):
    options = {"model": still, "train_sampling_strategy": "sequential", "data": lambda: ROWS[:56]}
    trained(tmp_path, max_steps=3, **options)
    trainer = build(tmp_path, range(5, 10), max_steps=12, ignore_data_skip=True, save_steps=100, **options)
    trainer.train(True)
    options |= {"data": lambda: ROWS[:12] + ROWS[:8] + ROWS[28:36], "max_steps": 7}
    assert whole(trainer.model) == whole(trained(tmp_path / "stock", kind=transformers.Trainer, **options).model)


def test_a_scalers_overflow_is_no_bad_step(tmp_path):
    def run(folder, bad, **options):
        trainer = build(folder, bad, model=still, **options)
        accelerator = trainer.accelerator
        # Accelerate makes a scaler only on a GPU. This one overflows in the first steps.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-4)
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(trainer.optimizer.optimizer)
        trainer.model.lm_head.weight.register_hook(lambda gradient: gradient * 2.0**24 / 2.0**24)
        trainer.train()
        return whole(trainer.model), accelerator.scaler.get_scale()

    weights, scale = run(tmp_path / "stock", (), kind=transformers.Trainer, max_steps=13)
    assert scale <= 2.0**107
    assert run(tmp_path / "run", [13]) == (weights, scale)
    assert events_of(tmp_path / "run") == [("skip", 13)]


class Breaks(TrainerCallback):
    """Its update at step 6 ruins the weights, with a finite loss and gradient."""

    def on_optimizer_step(self, args, state, control, model, **_):
        if state.global_step == 6:
            model.lm_head.weight.data.fill_(torch.nan)


def test_an_update_that_leaves_nan_is_taken_back(tmp_path):
    trainer = trained(tmp_path, callbacks=[Breaks()], save_total_limit=1)
    kind, (start, stop) = events_of(tmp_path)[-1]
    assert (kind, start) == ("rollback", 6)
    assert whole(trainer.model) == plain_loop(tmp_path / "plain", range(start, stop))[0]
    assert saved_steps(tmp_path) == [14]


def test_a_run_that_cannot_be_cured_stops_with_its_last_good_state(tmp_path):
    options = {"max_steps": 60, "save_steps": 100, "ours": {"guard": waypost.Guard(max_rollbacks=1)}}
    with pytest.raises(waypost.DivergenceError, match="diverged at step"):
        trained(tmp_path, range(7, 60), **options)
    assert waypost.open(tmp_path / "waypost").step <= 7
    # With the data mended, the run goes on, and gets back the steps that were left out.
    assert whole(trained(tmp_path, **options).model) == plain_loop(tmp_path / "plain", (), max_steps=60)[0]


class Accuracy(TrainerCallback):
    """The best of all is found amid the trouble, and the next best before it."""

    def on_evaluate(self, args, state, control, metrics, model, **_):
        is_first_try = state.global_step == 9 and not hasattr(self, "has_peaked")
        metrics["eval_accuracy"] = 2 if is_first_try else float(state.global_step == 2)
        if is_first_try:
            self.has_peaked = True
        if state.global_step == 2:
            self.best = whole(model)


def test_the_best_model_and_early_stopping_know_nothing_of_the_trouble(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "accuracy"}
    callbacks = [accuracy := Accuracy(), transformers.EarlyStoppingCallback(8)]
    trainer = trained(tmp_path, STREAK, callbacks=callbacks, **options)
    evaluated = [line["step"] for line in trainer.state.log_history if "eval_loss" in line]
    assert evaluated == [1, 2, 3, 4, 5, 6, 7, 13, 14]
    assert (whole(trainer.model), trainer.state.best_global_step) == (accuracy.best, 2)
    assert saved_steps(tmp_path) == [2, 14]


def summary(folder, act=lambda trainer, count: None):
    callbacks = [tally := Tally(), Watch(lambda count: act(trainer, count))]
    evaluation = {"eval_strategy": "steps", "eval_steps": 4, "eval_on_start": True}
    trainer = build(folder, STREAK, callbacks=callbacks, save_steps=4, **evaluation)
    trainer.train()
    return whole(trainer.model), losses_of(trainer), tally.events, events_of(folder)


def interrupted(rank, folder, when):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def act(trainer, count):
        if count == when:
            die()

    if when == "restoring":
        Engine.restore = lambda self, restore=Engine.restore, **it: (restore(self, **it), it.get("step") and die())[0]
    summary(folder, act)


# The rollback comes at the 12th end of a step, and goes back to step 4.
KILLS, PREEMPTIONS = (10, "restoring", 13, 18), (9, 12, 17)


def resume_and_compare(rank, folder):
    straight = summary(folder / "straight")
    for when in PREEMPTIONS:
        with pytest.raises(SystemExit):
            summary(folder / str(when), lambda it, count, when=when: count == when and it.checkpointer.preempt())
    for when in (*KILLS, *PREEMPTIONS):
        assert summary(folder / str(when)) == straight, when


def test_a_kill_at_any_point_of_a_rollback_ends_on_the_same_bits(tmp_path):
    for when in KILLS:
        with start_ranks(0, interrupted, tmp_path / str(when), when) as job:
            assert job.outcomes()[0].exit_code == -signal.SIGKILL
    run_ranks(0, resume_and_compare, tmp_path, timeout=300)


def test_a_rollback_may_go_back_to_before_a_resume_with_other_arguments(tmp_path):
    def crash(count):
        if count == 10:
            trainer.checkpointer.wait()
            raise Crash

    trainer = build(tmp_path, STREAK, callbacks=[Watch(crash)], max_steps=11)
    with pytest.raises(Crash):
        trainer.train()
    trainer = build(tmp_path, STREAK, callbacks=[Watch(lambda count: count == 1 and trainer.checkpointer.preempt())])
    with pytest.raises(SystemExit):
        trainer.train(True)
    assert whole(trained(tmp_path, STREAK).model) == plain_loop(tmp_path / "plain", STREAK)[0]


ROWS = [dict.fromkeys(["input_ids", "labels"], (torch.arange(6) * index + index // 7) % 64) for index in range(96)]


def without_the_rows(folder, weights=lambda trainer: whole(trainer.model), bad=(1, *range(4, 9)), **options):
    """On two ranks, against the stock Trainer on data that lacks the bad steps' rows. Returns the guard's events."""
    options |= {"model": still, "train_sampling_strategy": "sequential"}
    kept = [row for index, row in enumerate(ROWS) if index // 8 not in bad]
    stock = trained(folder / "stock", kind=transformers.Trainer, data=lambda: kept, max_steps=len(kept) // 8, **options)
    expected = weights(stock), list(losses_of(stock).values())
    trainer = trained(folder, bad, data=lambda: ROWS, max_steps=12, **options)
    assert (weights(trainer), list(losses_of(trainer).values())) == expected, folder
    return events_of(folder)


def on_two_ranks(rank, folder, options):
    return without_the_rows(folder, **options)


@pytest.mark.parametrize("options", [{}, {"fsdp": True}], ids=["ddp", "fsdp"])
def test_all_ranks_follow_the_verdict_on_one_ranks_batch(tmp_path, options):
    for events in run_ranks(2, on_two_ranks, tmp_path, options):
        assert (events[0], events[-1]) == (("skip", 1), ("rollback", [4, 9]))


def test_a_streams_rows_are_left_out_with_their_steps(tmp_path, caplog):
    def run(folder, rows, bad, steps):
        import datasets  # the oldest releases are tested without it

        stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
        loader = waypost.DataLoader(stream.with_format("torch"), global_batch=2, shuffle=False)
        return whole(trained(folder, bad, data=lambda: loader, model=still, max_steps=steps).model)

    kept = [row for index, row in enumerate(ROWS[:20] * 3) if index // 4 not in STREAK]
    assert run(tmp_path / "run", ROWS[:20], STREAK, 14) == run(tmp_path / "kept", kept, (), 9)
    assert "positions 8:12" in caplog.text


class Shock(TrainerCallback):
    """The update of step 40 throws the weights off, and leaves them finite."""

    def on_optimizer_step(self, args, state, control, model, **_):
        if state.global_step == 40:
            model.lm_head.weight.data.mul_(-30)


def test_a_finite_divergence_is_rolled_back(tmp_path):
    options = {"max_steps": 64, "save_steps": 16, "save_total_limit": 1, "data": Still}
    trainer = trained(tmp_path, callbacks=[Shock()], **options)
    [(kind, (start, stop))] = events_of(tmp_path)
    assert kind == "rollback" and start <= 40 < stop
    assert whole(trainer.model) == plain_loop(tmp_path / "plain", range(start, stop), **options)[0]
    assert saved_steps(tmp_path) == [64]


def test_a_rollback_may_go_back_to_before_a_change_of_the_batch_size(tmp_path):
    options = {"model": still, "train_sampling_strategy": "sequential", "data": lambda: ROWS[:56]}
    options |= {"max_steps": -1, "num_train_epochs": 1, "lr_scheduler_type": "constant"}
    trainer = build(
        tmp_path, STREAK, callbacks=[Watch(lambda at: at == 9 and trainer.checkpointer.preempt())], **options
    )
    with pytest.raises(SystemExit):
        trainer.train()
    trainer = trained(tmp_path, STREAK, per_device_train_batch_size=4, gradient_accumulation_steps=1, **options)
    kept = [row for index, row in enumerate(ROWS[:56]) if index // 4 not in STREAK]
    stock = trained(tmp_path / "stock", kind=transformers.Trainer, **options | {"data": lambda: kept})
    assert events_of(tmp_path)[-1] == ("rollback", [7, 12])
    assert list(losses_of(trainer).values()) == pytest.approx(list(losses_of(stock).values()), rel=1e-3)
