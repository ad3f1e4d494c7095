"""The callback in the real Lightning. The truth is always a fit that has no waypost in it and never stops."""

import os
import random
import signal
from unittest import mock

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost
from tests.integrations.frameworks import run_example, whole
from tests.ranks import run_ranks, start_ranks
from waypost.integrations.lightning import WaypostCheckpoint, arguments, callback

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("preloaded_frameworks")]

SAMPLES = torch.randn(48, 4, generator=torch.Generator().manual_seed(1))
DATASET = TensorDataset(SAMPLES)
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Stream(IterableDataset):
    def __iter__(self):
        return ((sample,) for sample in SAMPLES)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return (self.tensors[0][index] + torch.randn(4),)


class Shuffler(torch.utils.data.Sampler):
    """Its order depends on a generator and a count of its own."""

    def __init__(self):
        self.random, self.epoch = random.Random(3), 0

    def __len__(self):
        return 48

    def __iter__(self):
        self.epoch += 1
        return iter([(index + self.epoch) % 48 for index in self.random.sample(range(48), 48)])


class InPlace(Shuffler):
    """Each epoch's order depends on the last's."""

    def __init__(self):
        self.order = torch.arange(48).numpy()

    def __iter__(self):
        self.order[:] = self.order[torch.randperm(48)]
        return iter(self.order.tolist())


# In one process each has 6 batches.
LOADERS = {
    "torch": lambda: DataLoader(Noisy(SAMPLES), 8, shuffle=True),
    "generator": lambda: DataLoader(DATASET, 8, shuffle=True, generator=torch.Generator().manual_seed(2)),
    "own sampler": lambda: DataLoader(DATASET, 8, sampler=Shuffler()),
    "in place": lambda: DataLoader(DATASET, 8, sampler=InPlace()),
    "workers": lambda: DataLoader(Noisy(SAMPLES), 8, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(DATASET, 8, shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), 8),
    "stateful": lambda: StatefulDataLoader(DATASET, 8, shuffle=True),
    "stateful workers": lambda: StatefulDataLoader(DATASET, 8, shuffle=True, num_workers=1),
    "stateful stream": lambda: StatefulDataLoader(Stream(), 8),
    "waypost": lambda: waypost.DataLoader(DATASET, global_batch=8),
}


class Model(L.LightningModule):
    """Its weights depend on every hook's being called once, on the generators, and on what validation logs."""

    def __init__(self, dropout=0.2):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 1))
        self.calls, self.seen = 0, []

    def training_step(self, batch):
        self.seen.append(batch[0])
        return (self.net(batch[0]) - batch[0][:, :1] - 0.01 * self.calls).square().mean()

    def validation_step(self, batch):
        self.log("worse", float(self.global_step))

    def count(self, *_):
        self.calls += 1

    on_train_epoch_start = on_train_batch_end = on_train_epoch_end = count

    def on_save_checkpoint(self, checkpoint):
        checkpoint["calls"] = self.calls

    def on_load_checkpoint(self, checkpoint):
        self.calls = checkpoint["calls"]

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.AdamW(self.parameters(), 0.05), torch.optim.lr_scheduler
        by_step = {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"}
        plateau = {"scheduler": schedulers.ReduceLROnPlateau(optimizer, factor=0.7, patience=0), "monitor": "worse"}
        return [optimizer], [by_step, plateau]


class Sharded(Model):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class Drawn(Model):
    """What it trains on depends on the generators and the epoch at the time when it is asked for a loader."""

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


class Launched(LightningEnvironment):
    """The ranks of `tests.ranks` exist already."""

    def global_rank(self):
        return int(os.environ["RANK"])


class Strike(L.Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            self.act()


def fit(checkpoint=None, loader="torch", extra=(), ranks=1, model=Model, validation=None, **options):
    L.seed_everything(0, verbose=False)
    if ranks > 1:
        strategy = ModelParallelStrategy(ranks, 1) if model is Sharded else DDPStrategy()
        options |= {"devices": ranks, "strategy": strategy, "plugins": Launched()}
    options = {"max_epochs": 3, "enable_checkpointing": checkpoint is not None, **QUIET, **options}
    model = model()
    trainer = L.Trainer(callbacks=[*extra, *filter(None, [checkpoint])], **options)
    loader = LOADERS[loader]() if isinstance(loader, str) else loader
    trainer.fit(model, loader, DataLoader(DATASET, 48, **validation or {}))
    return model


def resumed_from(step, source, root, **options):
    """A new fit whose restore is of an earlier step of another root."""

    class Earlier(waypost.Checkpointer):
        def restore(self):
            return waypost.load(source, into=self.state, step=step, generators=True)

    with mock.patch.object(callback, "Checkpointer", Earlier):
        return fit(WaypostCheckpoint(root, every_n_steps=100), **options)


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
    def crash():
        raise InterruptedError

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
    monkeypatch.setattr(arguments, "fingerprint", lambda *_: "not read")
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


def _restarted(rank, root, options):
    checkpoint = WaypostCheckpoint(root, every_n_steps=3)
    model = fit(checkpoint, **options)
    return checkpoint.restored, whole(model), whole(fit(**options))


def end_by(number, root, ranks, **options):
    with start_ranks(ranks if ranks > 1 else 0, _killed, root, number, {"ranks": ranks, **options}) as running:
        outcomes = running.outcomes(200)
    assert [outcome.traceback for outcome in outcomes] == [""] * ranks
    return [outcome.exit_code for outcome in outcomes]


@pytest.mark.parametrize(("ranks", "model"), [(1, Model), (2, Measuring), (2, Sharded)])
def test_a_killed_fit_ends_with_the_same_weights(tmp_path, ranks, model):
    assert end_by(signal.SIGKILL, tmp_path, ranks, model=model) == [-signal.SIGKILL] * ranks
    options = {"ranks": ranks, "model": model}
    for restored, found, truth in run_ranks(ranks if ranks > 1 else 0, _restarted, tmp_path, options, timeout=200):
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


def test_what_would_resume_wrongly_is_refused(tmp_path):
    root = tmp_path / "run"
    trainer = fit(WaypostCheckpoint(root), max_steps=2).trainer
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    with pytest.raises(waypost.UsageError, match="ckpt_path"):
        trainer.fit(Model(), LOADERS["torch"](), ckpt_path=tmp_path / "own.ckpt")
    for options, error, message in [
        ({"loader": DataLoader(DATASET, 4)}, waypost.MismatchError, "epoch of 6 batches, which now has 12"),
        ({"loader": "waypost"}, waypost.MismatchError, "without a state_dict"),
        ({"loader": "generator"}, waypost.MismatchError, "0 generator"),
        ({"loader": [DataLoader(DATASET)] * 2}, waypost.UsageError, "several train loaders"),
        ({"loader": iter(DataLoader(DATASET))}, waypost.UsageError, "no torch DataLoader"),
        ({"loader": "stateful", "reload_dataloaders_every_n_epochs": 1}, waypost.UsageError, "reload_dataloaders"),
        ({"extra": [callbacks.StochasticWeightAveraging(0.1)]}, waypost.UsageError, "StochasticWeightAveraging"),
        ({"extra": [callbacks.LearningRateFinder()]}, waypost.UsageError, "LearningRateFinder.*Tuner"),
        ({"extra": [WaypostCheckpoint(tmp_path)]}, waypost.UsageError, "more than one"),
        ({"plugins": SLURMEnvironment()}, waypost.UsageError, "auto_requeue=False"),
    ]:
        with pytest.raises(error, match=message):
            fit(WaypostCheckpoint(root, resume=True), **options)
    with start_ranks(2, _restarted, root, {"ranks": 2}) as running:
        assert all("that of 1 rank(s)" in str(outcome.exception) for outcome in running.outcomes(200))
    assert waypost.open(root).step == 2
    for options in ({"every_n_steps": 0}, {"save_top_k": 1}, {"local": True}, {"resume": "last"}):
        with pytest.raises(waypost.UsageError, match=next(iter(options))):
            WaypostCheckpoint(root, **options)


class Configured(Model):
    def __init__(self, rate=0.05, decay=0.9, dropout=0.2, log_every=1, run_name="a", loss="mse"):
        super().__init__(dropout)
        self.save_hyperparameters("dropout", "log_every", "run_name", "loss")
        self.rate, self.decay = rate, decay

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.rate)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, self.decay)]


def test_a_rerun_with_other_arguments_is_refused_unless_a_resume_is_asked_for(tmp_path, caplog):
    def rerun(resume=None, loader="torch", max_epochs=1, **settings):
        checkpoint = WaypostCheckpoint(tmp_path, resume=resume)
        return fit(checkpoint, loader, model=lambda: Configured(**settings), max_epochs=max_epochs)

    with pytest.raises(waypost.NotFoundError, match="resume=True, but"):
        rerun(resume=True)
    first = whole(rerun())
    for change, both_values in [
        ({"rate": 0.5}, "the optimizer's lr was 0.05 and is now 0.5"),
        ({"decay": 0.5}, "the scheduler's gamma was 0.9 and is now 0.5"),
        ({"dropout": 0}, "hparams.dropout was 0.2 and is now 0"),
        ({"loss": "l1"}, "hparams.loss was 'mse' and is now 'l1'"),
        ({"max_epochs": 2}, "max_epochs was 1 and is now 2"),
        ({"loader": DataLoader(Noisy(SAMPLES), 4)}, "the batch size was 8 and is now 4"),
        ({"loader": DataLoader(Noisy(-SAMPLES), 8)}, "the training data was 48 samples with digest"),
    ]:
        with pytest.raises(waypost.MismatchError, match=f"{both_values}.*resume=True.*resume=False"):
            rerun(**change)
    assert whole(rerun(log_every=5, run_name="b")) == first
    assert "has finished; resume=False begins another" in caplog.text
    assert len(rerun(resume=True, max_epochs=2).seen) == 6
    assert "resuming with other arguments: max_epochs was 1 and is now 2" in caplog.text


def test_lightnings_own_checkpoints_are_not_ignored(tmp_path):
    def own():
        return [callbacks.ModelCheckpoint(tmp_path / "own", save_last=True)]

    fit(extra=own(), max_epochs=1, enable_checkpointing=True)
    with pytest.raises(waypost.NotFoundError, match=r"step 0 although .*\.ckpt exists.*resume=False"):
        fit(WaypostCheckpoint(tmp_path / "run"), extra=own(), max_epochs=1)
    assert len(fit(WaypostCheckpoint(tmp_path / "run", resume=False), extra=own(), max_epochs=1).seen) == 6
    assert not fit(WaypostCheckpoint(tmp_path / "run"), extra=own(), max_epochs=1).seen


def test_a_runs_own_ckpt_file_does_not_stop_its_restart(tmp_path):
    def crash():
        raise InterruptedError

    def run(*extra):
        own = callbacks.ModelCheckpoint(tmp_path / "own")
        return fit(WaypostCheckpoint(tmp_path / "run", every_n_steps=100), extra=[own, *extra])

    with pytest.raises(InterruptedError):
        run(Strike(8, crash))
    model = run()
    assert (len(model.seen), whole(model)) == (12, whole(fit()))


def test_a_fresh_start_lasts_from_its_first_step_and_keeps_the_earlier_run(tmp_path):
    def crash():
        raise InterruptedError

    earlier = fit(WaypostCheckpoint(tmp_path, keep=1))
    with pytest.raises(InterruptedError):
        fit(WaypostCheckpoint(tmp_path, keep=1, resume=False), extra=[Strike(2, crash)], max_epochs=2)
    assert len(fit(WaypostCheckpoint(tmp_path, keep=1), max_epochs=2).seen) == 12
    assert waypost.open(tmp_path).step == 12
    assert torch.equal(waypost.open(tmp_path, step=18).read("model/net.0.weight"), earlier.net[0].weight)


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
