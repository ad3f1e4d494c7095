"""The callback in the real Lightning. The reference is always a fit without waypost that never stops."""

import os
import signal
import time
from unittest import mock

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, TensorDataset

import waypost
from tests.integrations.frameworks import run_example, whole
from tests.integrations.lightning_fits import (
    LOADERS,
    QUIET,
    Configured,
    Model,
    Noisy,
    Sharded,
    Strike,
    crash,
    fit,
    restarted,
)
from tests.ranks import run_ranks, start_ranks
from waypost.checkpoint.save import stager
from waypost.integrations.lightning import WaypostCheckpoint, callback

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("preloaded_frameworks")]


class Drawn(Model):
    """The training data depends on the generators and the epoch at the time when the loader is built."""

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(48, 4) + self.current_epoch), 8, shuffle=True)


class Estimating(Drawn):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 18
        return super().configure_optimizers()


class Summing(Model):
    def training_step(self, batch):
        self.log("mean", loss := super().training_step(batch), on_epoch=True, on_step=False)
        return loss

    def on_train_epoch_end(self):
        self.net[0].bias.data += self.trainer.callback_metrics["mean"]


class Measuring(Model):
    def __init__(self):
        super().__init__()
        self.mean, self.all = torchmetrics.MeanMetric(), torchmetrics.CatMetric()

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log("mean", self.mean, on_epoch=True, on_step=False)
        self.mean.update(loss.detach())
        self.all.update(batch[0][: 1 + self.global_rank, 0])
        return loss

    def on_train_epoch_end(self):
        self.net[0].bias.data += self.trainer.callback_metrics["mean"] + self.all.compute().sum()
        self.all.reset()


def resumed_from(step, source, root, **options):
    """A new fit from an earlier step of another root."""
    return fit(WaypostCheckpoint(root, every_n_steps=100), ckpt_path=waypost.open(source, step=step).url, **options)


@pytest.mark.parametrize("loader", [name for name in LOADERS if name != "waypost"])
def test_a_fit_resumes_amid_and_after_any_epoch(tmp_path, loader):
    options = {"loader": loader} | ({} if "stream" in loader else {"val_check_interval": 3})
    truth = fit(**options)
    assert whole(fit(WaypostCheckpoint(tmp_path / "run", every_n_steps=1), **options)) == whole(truth)
    for step in (2, 6, 9, 17):
        model = resumed_from(step, tmp_path / "run", tmp_path / str(step), **options)
        assert (step, len(model.seen), whole(model)) == (step, 18 - step, whole(truth))


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
SET_UPS = {
    "a drawn dataset": {"model": Drawn, "loader": None},
    "a reloaded dataset": {"model": Drawn, "loader": None, "reload_dataloaders_every_n_epochs": 2},
    "a loader made early": {"model": Estimating, "loader": None},
    "an epoch's mean": {"model": Summing},
    "torchmetrics": {"model": Measuring},
    "persistent validation": {"validation": PERSISTENT, "num_sanity_val_steps": 0},
}


@pytest.mark.parametrize("name", SET_UPS)
def test_a_fit_resumes_time_after_time(tmp_path, name):
    for step in (3, 5, 7, 9, 13):
        with pytest.raises(InterruptedError):
            fit(WaypostCheckpoint(tmp_path, every_n_steps=1), extra=[Strike(step, crash)], **SET_UPS[name])
    model = fit(WaypostCheckpoint(tmp_path), **SET_UPS[name])
    assert (len(model.seen), whole(model)) == (6, whole(fit(**SET_UPS[name])))


class Tunable(Model):
    lr = 1.0

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def test_a_tuners_trial_is_neither_saved_nor_resumed(tmp_path):
    def tuned(steps, *extra):
        L.seed_everything(0, verbose=False)
        model, trainer = Tunable(), L.Trainer(max_steps=steps, callbacks=[*extra], default_root_dir=tmp_path, **QUIET)
        Tuner(trainer).lr_find(model, LOADERS["torch"](), max_lr=0.1, num_training=20, early_stop_threshold=None)
        model.seen.clear()
        trainer.fit(model, LOADERS["torch"]())
        return len(model.seen), whole(model)

    assert tuned(4, WaypostCheckpoint(tmp_path / "run"))[0] == 4
    assert tuned(9, WaypostCheckpoint(tmp_path / "run", resume=True)) == (5, tuned(9)[1])


def test_an_indexed_dataset_is_skipped_and_not_loaded(tmp_path, monkeypatch):
    fit(WaypostCheckpoint(tmp_path), max_steps=5)
    monkeypatch.setattr("waypost.integrations.lightning.position.fingerprint", lambda *_: "not read")
    with mock.patch.object(Noisy, "__getitem__", autospec=True, side_effect=Noisy.__getitem__) as loading:
        fit(WaypostCheckpoint(tmp_path, resume=True), max_steps=6)
    assert loading.call_count == 2 * 8


def _terminated(rank, root):
    strike = Strike(8, lambda: os.killpg(0, signal.SIGTERM))
    fit(WaypostCheckpoint(root), "workers", [strike], validation=PERSISTENT)


def test_sigterm_to_the_workers_too_saves(tmp_path):
    with start_ranks(0, _terminated, tmp_path) as running:
        assert running.outcomes()[0].exit_code == 75
    model = fit(WaypostCheckpoint(tmp_path), "workers", validation=PERSISTENT)
    assert len(model.seen) <= 10
    assert whole(model) == whole(fit(loader="workers", validation=PERSISTENT))


def test_accumulation_averaging_and_early_stopping_resume(tmp_path):
    def extra():
        stopping = callbacks.EarlyStopping("worse", patience=2)
        return [
            callbacks.GradientAccumulationScheduler({0: 4, 1: 2}),
            callbacks.EMAWeightAveraging(decay=0.5),
            stopping,
        ]

    truth = fit(extra=extra(), max_epochs=9)
    assert truth.trainer.global_step == 8
    fit(WaypostCheckpoint(tmp_path / "run", every_n_steps=1), extra=extra(), max_epochs=9)
    for step in (1, 2, 3, 8):
        model = resumed_from(step, tmp_path / "run", tmp_path / str(step), extra=extra(), max_epochs=9)
        assert (step, model.trainer.global_step, whole(model)) == (step, 8, whole(truth))


def test_weights_that_an_average_keeps_under_its_own_key_are_stored_once(tmp_path):
    fit(WaypostCheckpoint(tmp_path), extra=[callbacks.EMAWeightAveraging(decay=0.5)], max_epochs=1)
    entries = waypost.open(tmp_path)._reader.entries
    assert entries["trainer/checkpoint/current_model_state/net.0.weight"].alias_of == "model/net.0.weight"
    assert entries["trainer/checkpoint/state_dict/net.0.weight"].alias_of is None


@pytest.mark.parametrize(
    ("hook", "length"), [("on_train_end", {"max_epochs": 1}), ("on_train_epoch_end", {"max_steps": 2})]
)
def test_the_last_save_is_copied_before_a_hook_may_swap_in_other_weights(tmp_path, hook, length):
    """Write to the weights as WeightAveraging does, which on a GPU would tear a pending save."""
    events, real = [], stager.stage

    def stage(*arguments):
        time.sleep(1)
        real(*arguments)
        events.append("copied")

    with mock.patch.object(stager, "stage", stage):
        swapping = callbacks.LambdaCallback(**{hook: lambda *_: events.append("swapped")})
        fit(WaypostCheckpoint(tmp_path), extra=[swapping], **length)
    # The first copies are the guard's.
    assert events[-2:] == ["copied", "swapped"]


def test_a_fit_that_max_steps_ended_amid_an_epoch_can_be_extended(tmp_path):
    for steps in (4, 9, 9, 14):
        model = fit(
            WaypostCheckpoint(tmp_path, keep=1, resume=steps > 4 or None), max_steps=steps, val_check_interval=3
        )
        assert (waypost.open(tmp_path).step, model.calls) == (steps, steps + 2 * -(-steps // 6))
    assert (len(model.seen), whole(model)) == (5, whole(fit(max_steps=14, val_check_interval=3)))
    assert "optimizer/net.0.weight/exp_avg" in waypost.open(tmp_path).names()


def _killed(rank, root, number, options):
    opened = []

    class Watched(waypost.Checkpointer):
        def restore(self):
            opened.append(self)
            return super().restore()

    def act():
        # So that the test knows which step comes back.
        opened[0].wait()
        if number == signal.SIGKILL and options["ranks"] > 1:
            torch.distributed.barrier()
        if number == signal.SIGKILL or rank == 0:
            os.kill(os.getpid(), number)

    checkpoint = WaypostCheckpoint(root, every_n_steps=3, snapshot_every_n_steps=4)
    with mock.patch.object(callback, "Checkpointer", Watched):
        fit(checkpoint, extra=[Strike(5, act)], **options)


def end_by(number, root, ranks, **options):
    with start_ranks(ranks if ranks > 1 else 0, _killed, root, number, {"ranks": ranks, **options}) as running:
        outcomes = running.outcomes(200)
    assert [outcome.traceback for outcome in outcomes] == [""] * ranks
    return [outcome.exit_code for outcome in outcomes]


@pytest.mark.parametrize(("ranks", "model"), [(1, Model), (2, Measuring), (2, Sharded)])
def test_a_killed_fit_ends_with_the_same_weights(tmp_path, ranks, model):
    assert end_by(signal.SIGKILL, tmp_path, ranks, model=model) == [-signal.SIGKILL] * ranks
    options = {"ranks": ranks, "model": model}
    for restored, found, truth in run_ranks(ranks if ranks > 1 else 0, restarted, tmp_path, options, timeout=200):
        assert (restored.step, restored.level, found) == (4, "memory", truth)


def _without_dropout():
    return Model(0)


def test_sigterm_to_one_of_two_ranks_saves_and_one_rank_carries_on(tmp_path):
    options = {"loader": "waypost", "model": _without_dropout}
    assert end_by(signal.SIGTERM, tmp_path / "run", 2, max_epochs=10_000, **options) == [75, 75]
    step = waypost.open(tmp_path / "run").step
    model = fit(WaypostCheckpoint(tmp_path / "run", resume=True), max_epochs=-1, max_steps=step + 8, **options)
    # The loader by itself says which samples the steps have.
    batches = [batch for _, (batch,) in zip(range(step + 8), LOADERS["waypost"]().endless(), strict=False)]
    assert step >= 5
    assert torch.equal(torch.stack(model.seen), torch.stack(batches[step:]))
    assert model.current_epoch == -(-(step + 8) // 6)


def test_a_stop_amid_accumulation_loses_nothing(tmp_path):
    class TimeLimit(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            trainer.should_stop |= index == 2

    options = {"accumulate_grad_batches": 2, "max_epochs": 2, "limit_val_batches": 0, "model": Configured}
    fit(WaypostCheckpoint(tmp_path), extra=[TimeLimit()], **options)
    assert waypost.open(tmp_path).step == 2
    model = fit(WaypostCheckpoint(tmp_path), **options)
    assert (len(model.seen), whole(model)) == (8, whole(fit(**options)))


def test_the_example_resumes_in_its_first_epoch(tmp_path):
    straight, resumed = run_example("lightning_fit.py", tmp_path, "--epochs", "2", kill_at=60)
    assert (resumed.began, resumed.weights) == (50, straight.weights)
