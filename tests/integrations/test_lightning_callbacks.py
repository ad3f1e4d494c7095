"""What callbacks, metrics and validation keep in a Lightning fit. The reference is a fit that never stops."""

import os
import signal
import subprocess
import sys
import textwrap

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

import waypost
from tests.integrations.frameworks import whole
from tests.integrations.lightning_fits import DATASET, QUIET, Configured, Model, Preempt, Strike, fit, preempted
from tests.ranks import run_ranks, start_ranks
from waypost.integrations.lightning import WaypostCheckpoint

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("preloaded_frameworks")]


class Backboned(L.LightningModule):
    """Has a batch norm, an average of its own, and a part that a hook puts in evaluation mode."""

    def __init__(self, dropout=0.2):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
        self.dropout, self.head, self.lr = nn.Dropout(dropout), nn.Linear(8, 1), 0.05
        self.average = AveragedModel(self.head).requires_grad_(False)

    def training_step(self, batch):
        return (self.head(self.dropout(self.backbone(batch[0]))) - batch[0][:, :1]).square().mean()

    def on_train_epoch_start(self):
        self.dropout.train(self.current_epoch != 1)

    def on_before_zero_grad(self, optimizer):
        self.average.update_parameters(self.head)

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.AdamW([it for it in self.parameters() if it.requires_grad], self.lr)


class Scheduled(Backboned):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


REBUILDING = {
    "BackboneFinetuning": (Backboned, lambda: callbacks.BackboneFinetuning(1, train_bn=False)),
    "StochasticWeightAveraging": (Scheduled, lambda: callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=2)),
    "WeightAveraging": (Scheduled, callbacks.WeightAveraging),
    "LearningRateFinder": (Backboned, lambda: callbacks.LearningRateFinder(max_lr=0.1, num_training_steps=20)),
}


@pytest.mark.parametrize("name", REBUILDING)
def test_a_callback_that_changes_the_optimizer_or_the_weights_resumes(tmp_path, name):
    model, make = REBUILDING[name]
    options = {"model": model, "default_root_dir": tmp_path}
    for step in (3, 7, 9, 13, 15):
        preempted(tmp_path / "run", "on_train_batch_end", step, extra=[make()], **options)
    truth = whole(fit(extra=[make()], **options))
    for _ in ("to the end", "when it has finished"):
        assert whole(fit(WaypostCheckpoint(tmp_path / "run"), extra=[make()], **options)) == truth


@pytest.mark.parametrize("name", list(REBUILDING)[:3])
def test_such_a_callback_goes_on_from_a_ckpt(tmp_path, name):
    model, make = REBUILDING[name]
    options = {"model": lambda: model(dropout=0), "loader": "generator"}
    own = callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    truth = whole(fit(extra=[make(), own], **options))
    for step in (4, 14):
        path = tmp_path / f"step={step}.ckpt"
        assert whole(fit(WaypostCheckpoint(tmp_path / str(step)), extra=[make()], ckpt_path=path, **options)) == truth


def test_a_callback_may_be_added_or_removed(tmp_path):
    def others():
        return [callbacks.EarlyStopping("worse", patience=9), callbacks.EMAWeightAveraging(decay=0), callbacks.Timer()]

    preempted(tmp_path, "on_train_batch_end", 2)
    preempted(tmp_path, "on_train_batch_end", 8, extra=others())
    model = fit(WaypostCheckpoint(tmp_path))
    assert (len(model.seen), whole(model)) == (10, whole(fit()))


def _forking(rank, root):
    trainer = L.Trainer(callbacks=[WaypostCheckpoint(root)], strategy="ddp_fork", devices=2, max_epochs=1, **QUIET)
    trainer.fit(Configured(), DataLoader(DATASET, 8), DataLoader(DATASET, 24))
    return trainer.validate(
        dataloaders=DataLoader(DATASET, 24), verbose=False
    ), trainer.checkpoint_callback.best_model_path


def test_a_fit_that_lightning_starts_the_ranks_of_can_be_evaluated(tmp_path):
    [(results, path)] = run_ranks(0, _forking, tmp_path, timeout=200)
    assert (len(results), path) == (1, waypost.open(tmp_path, step=3).url)


def test_a_mismatch_names_options_that_the_callback_takes(tmp_path):
    class Headed(Configured):
        def __init__(self):
            super().__init__()
            self.register_buffer("added", torch.ones(1))

    preempted(tmp_path, "on_train_batch_end", 2, model=Configured)
    with pytest.raises(waypost.MismatchError, match=r"model/added.*strict=False.*skip="):
        fit(WaypostCheckpoint(tmp_path), model=Headed)
    assert len(fit(WaypostCheckpoint(tmp_path, skip="model/added"), model=Headed).seen) == 16


class Measured(Model):
    """Keeps each epoch's metrics, which do not depend on the weights."""

    def __init__(self):
        super().__init__()
        scores = {"precision": torchmetrics.Precision("binary"), "recall": torchmetrics.Recall("binary")}
        self.scores, self.ranking = torchmetrics.MetricCollection(scores), torchmetrics.AUROC("binary")
        self.mean, self.validated = torchmetrics.MeanMetric(), torchmetrics.SumMetric()
        self.epochs, self.validations = [], 0

    def training_step(self, batch):
        guess, label = batch[0][:, 0].sigmoid(), (batch[0][:, 1] > 0).long()
        self.scores.update(guess, label)
        self.ranking.update(guess, label)
        self.mean(guess)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        for reduction in ("sum", "max"):
            value = getattr(guess, reduction)()
            self.log(reduction, value, on_step=True, on_epoch=True, reduce_fx=reduction, sync_dist=True)
        return super().training_step(batch)

    def validation_step(self, batch):
        super().validation_step(batch)
        self.validations += not self.trainer.sanity_checking
        self.validated.update(len(batch[0]) + 0 * torch.rand(()))

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        logged = [self.trainer.callback_metrics[name] for name in ("mean", "sum_epoch", "max_epoch")]
        values = (*logged, *self.scores.compute().values(), self.ranking.compute(), self.validated.compute())
        self.epochs.append([float(value) for value in values])
        for metric in (self.scores, self.ranking):
            metric.reset()


BY_EPOCHS, BY_STEPS = {"max_epochs": 3}, {"max_steps": 18, "enable_progress_bar": True}


@pytest.mark.parametrize(
    ("hook", "step", "validations", "length"),
    [
        ("on_train_batch_end", 2, 24, BY_EPOCHS),
        ("on_train_batch_end", 3, 24, BY_STEPS),
        ("on_train_batch_end", 6, 20, BY_STEPS),
        ("on_validation_batch_end", 9, 16, BY_EPOCHS),
        ("on_validation_end", 9, 12, BY_EPOCHS),
        ("on_validation_batch_end", 18, 4, BY_EPOCHS),
        ("on_validation_batch_end", 18, 4, BY_STEPS),
    ],
)
def test_a_preemption_does_not_wait_for_a_validation(tmp_path, hook, step, validations, length):
    def options():
        extra = [callbacks.EMAWeightAveraging(decay=0.5), callbacks.EarlyStopping("worse", patience=9)]
        return {"extra": extra, "model": Measured, "val_check_interval": 3, "validation": {"batch_size": 12}, **length}

    preempted(tmp_path, hook, step, **options())
    assert waypost.open(tmp_path).step == step
    model, truth = fit(WaypostCheckpoint(tmp_path), **options()), fit(**options())
    assert (model.validations, len(model.seen), whole(model)) == (validations, 18 - step, whole(truth))
    assert model.epochs == truth.epochs[(step - 1) // 6 :]
    assert model.trainer.early_stopping_callback.wait_count == truth.trainer.early_stopping_callback.wait_count
    assert not fit(WaypostCheckpoint(tmp_path), **options()).validations


def test_a_validation_that_may_swap_weights_is_not_left_midway(tmp_path):
    class Negating(L.Callback):
        def on_validation_start(self, trainer, module):
            module.net[0].weight.data.neg_()

        on_validation_end = on_validation_start

    options = {"extra": [Negating()], "validation": {"batch_size": 12}}
    preempted(tmp_path, "on_validation_batch_end", 6, **options)
    assert whole(fit(WaypostCheckpoint(tmp_path), **options)) == whole(fit(**options))


def _measured(rank, root, ranks, step, hook="on_train_batch_end"):
    options = {"model": Measured, "loader": "waypost", "ranks": ranks, "max_epochs": 1, "num_sanity_val_steps": 0}
    options["validation"] = {"batch_size": 6}
    checkpoint = WaypostCheckpoint(root, snapshot_every_n_steps=1)
    if hook == "crash":

        def settle_and_crash():
            checkpoint._checkpointer.wait()
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

        return fit(checkpoint, extra=[Strike(step + 1, settle_and_crash)], **options)
    try:
        return fit(checkpoint, extra=[Preempt(checkpoint, hook, step)], **options).epochs
    except SystemExit:
        return None


def test_running_metrics_count_each_sample_once_at_another_world_size(tmp_path):
    [truth] = fit(model=Measured, loader="waypost", max_epochs=1, num_sanity_val_steps=0).epochs
    assert _measured(0, tmp_path, 1, 2) is None
    with start_ranks(2, _measured, tmp_path, 2, 4, "crash") as running:
        assert [outcome.exit_code for outcome in running.outcomes(200)] == [-signal.SIGKILL] * 2
    assert _measured(0, tmp_path, 1, 5) is None
    assert run_ranks(2, _measured, tmp_path, 2, 6, "on_validation_batch_end", timeout=200) == [None, None]
    assert _measured(0, tmp_path, 1, None) == [pytest.approx(truth)]


def _under_slurm(rank, folder):
    os.environ.update(PATH=f"{folder}:{os.environ['PATH']}", SLURM_JOB_ID="77")
    strike = Strike(2, lambda: os.kill(os.getpid(), signal.SIGHUP))
    fit(WaypostCheckpoint(folder / "run"), extra=[strike], plugins=SLURMEnvironment(requeue_signal=signal.SIGHUP))


def test_slurms_signal_saves_and_requeues(tmp_path):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" $(ls {tmp_path}/run/checkpoints) > {tmp_path}/called\n')
    (tmp_path / "scontrol").chmod(0o755)
    with start_ranks(0, _under_slurm, tmp_path) as running:
        assert running.outcomes()[0].exit_code == 75
    assert (tmp_path / "called").read_text().startswith("requeue 77 step-")
    assert whole(fit(WaypostCheckpoint(tmp_path / "run"), plugins=SLURMEnvironment())) == whole(fit())


ONLY_PYTORCH_LIGHTNING = """
    import sys

    sys.modules["lightning"] = None
    from waypost.integrations.lightning import WaypostCheckpoint
    import pytorch_lightning as pl, torch

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        test_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def fit(steps, *callbacks, **options):
        pl.seed_everything(0)
        trainer = pl.Trainer(max_steps=steps, callbacks=[*callbacks], logger=False, accelerator="cpu")
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.arange(6.0)[:, None], shuffle=True), **options)
        return trainer

    fit(2).save_checkpoint("old.ckpt")
    fit(4, WaypostCheckpoint("run"), ckpt_path="old.ckpt")
    trainer = fit(9, WaypostCheckpoint("run", resume=True))
    trainer.test(dataloaders=torch.ones(1, 1, 1))
    assert trainer.checkpoint_callback.restored.step == 4 and len(trainer.checkpoint_callbacks) == 1
    assert torch.equal(trainer.model.net.weight, fit(9).model.net.weight)
"""


def test_pytorch_lightning_works_when_it_is_the_only_package(tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(ONLY_PYTORCH_LIGHTNING)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr[-3000:]


def test_pytorch_lightning_works_beside_lightning(tmp_path):
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        training_step, configure_optimizers = Backboned.training_step, Backboned.configure_optimizers

        def __init__(self):
            super().__init__()
            self.backbone, self.dropout, self.head, self.lr = nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1), 0.1

    def run(steps, *extra):
        pl.seed_everything(0, verbose=False)
        trainer = pl.Trainer(max_steps=steps, callbacks=[*extra], default_root_dir=tmp_path, accelerator="cpu")
        trainer.fit(Module(), DataLoader(DATASET, 8, shuffle=True))
        return len(trainer.checkpoint_callbacks), whole(trainer.model)

    run(4, WaypostCheckpoint(tmp_path / "run"))
    assert run(9, WaypostCheckpoint(tmp_path / "run", resume=True)) == run(9)
