"""A Lightning fit at another number of ranks, batch size or accumulation, against a stock fit never stopped."""

import contextlib
import os

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, WeightedRandomSampler

import waypost
from tests.elastic.forked import ForkedCluster
from tests.integrations.lightning_fits import QUIET, Launched
from tests.integrations.resizing import (
    SAMPLES,
    SHAPES,
    Numbers,
    Step,
    Stop,
    assert_each_sample_once,
    assert_falls_to_the_end,
    assert_same_rates,
    on,
    through_a_resize,
)
from waypost import elastic
from waypost.integrations.lightning import WaypostCheckpoint

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("preloaded_frameworks")]

DATA = list(range(SAMPLES))
LOADERS = {
    "shuffled": lambda size, _: DataLoader(DATA, size, shuffle=True),
    "in order": lambda size, _: DataLoader(DATA, size),
    "generator": lambda size, _: DataLoader(DATA, size, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "workers": lambda size, _: DataLoader(DATA, size, shuffle=True, num_workers=1, persistent_workers=True),
    "drop_last": lambda size, _: DataLoader(DATA, size, shuffle=True, drop_last=True),
    "weighted": lambda size, _: DataLoader(DATA, size, sampler=WeightedRandomSampler([1] * SAMPLES, SAMPLES, False)),
    "waypost": lambda size, ranks: waypost.DataLoader(DATA, global_batch=size * ranks),
    "stream": lambda size, _: DataLoader(Numbers(), size),
}
INDEXED = [kind for kind in LOADERS if kind != "stream"]


def linear(optimizer, steps):
    return lr_scheduler.LinearLR(optimizer, 1, 0, steps)


UNSIZED = {
    "restarts": lambda optimizer, _: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4, 2),
    "multiplied": lambda optimizer, _: lr_scheduler.MultiplicativeLR(optimizer, lambda _: 0.95),
}


class Model(L.LightningModule):
    def __init__(self, stop, note, shape):
        super().__init__()
        self.net, self.stop, self.note, self.shape = torch.nn.Linear(1, 1), stop, note, shape
        self.steps, self.samples, self.validated = [], [], []

    def on_train_start(self):
        self.first_epoch = self.current_epoch

    def training_step(self, batch):
        if self.global_step == self.stop:
            raise Stop
        self.samples += batch.tolist()
        return self.net(batch[:, None].float()).sum()

    def validation_step(self, batch):
        self.validated.append(self.current_epoch)

    def on_before_optimizer_step(self, optimizer):
        self.steps.append(Step(self.current_epoch, self.samples, optimizer.param_groups[0]["lr"]))
        self.samples = []
        if self.note:
            self.note(self.steps[-1])

    def configure_optimizers(self):
        optimizer, steps = torch.optim.SGD(self.parameters(), 0.01), self.trainer.estimated_stepping_batches
        schedule = (SHAPES | UNSIZED).get(self.shape, linear)(optimizer, steps if steps > 0 else 100)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(root, kind="shuffled", size=1, accumulation=1, stop=None, note=None, shape=None, files=None, ckpt_path=None):
    L.seed_everything(0, verbose=False)
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    options = {"devices": ranks, "strategy": DDPStrategy(), "plugins": Launched()} if ranks > 1 else {}
    callbacks = [WaypostCheckpoint(root, every_n_steps=stop or 100, memory=note is not None)] if root else []
    callbacks += [ModelCheckpoint(files, "{step}", save_top_k=-1, every_n_train_steps=5)] if files else []
    options |= {"callbacks": callbacks, "enable_checkpointing": bool(callbacks)}
    options |= {"accumulate_grad_batches": accumulation}
    model = Model(stop, note, shape)
    with contextlib.suppress(Stop):
        L.Trainer(max_epochs=2, num_sanity_val_steps=0, **QUIET | options).fit(
            model, LOADERS[kind](size, ranks), DataLoader([0] * ranks), ckpt_path=ckpt_path
        )
        assert model.validated == list(range(model.first_epoch, 2)), kind
    return model.steps


def runs(folder, kinds, **options):
    return {kind: {"root": folder and folder / kind, "kind": kind, **options} for kind in kinds}


def test_the_same_global_batch_goes_on_with_the_same_samples_and_rates(tmp_path):
    stock = {f"stock {kind}": run for kind, run in runs(None, INDEXED, size=2, accumulation=2).items()}
    # Only the callback ends an epoch of waypost's loader.
    stock["stock waypost"]["root"] = tmp_path / "never stopped"
    first = on(2, train, runs(tmp_path, INDEXED, size=2, accumulation=2, stop=2) | stock)
    second = on(1, train, runs(tmp_path, INDEXED, size=4, accumulation=2, stop=4))
    # The second of these resumes at an unchanged size, in an epoch that began at another.
    last = {f"last {kind}": run for kind, run in runs(tmp_path, INDEXED, size=2, accumulation=2).items()}
    later = on(2, train, runs(tmp_path, INDEXED, size=2, accumulation=2, stop=5) | last)
    for kind in INDEXED:
        ours, stock = first[kind] + second[kind] + later[kind] + later[f"last {kind}"], first[f"stock {kind}"]
        assert [step.rate for step in ours] == [step.rate for step in stock], kind
        # That sampler draws from the global generator, which the validation's loader moves by the number of ranks.
        assert ours[: 7 if kind == "weighted" else None] == stock[: 7 if kind == "weighted" else None], kind
        assert_each_sample_once(ours, dropped=2 if kind == "drop_last" else 0)


def test_another_global_batch_goes_on_from_the_same_place(tmp_path):
    first = {kind: train(**options) for kind, options in runs(tmp_path, INDEXED, size=7, stop=2).items()}
    second = on(2, train, runs(tmp_path, INDEXED, size=2, accumulation=2, stop=6))
    for kind, options in runs(tmp_path, INDEXED, size=9).items():
        ours = first[kind] + second[kind] + train(**options)
        assert_each_sample_once(ours, dropped=8 if kind == "drop_last" else 0)
        assert_falls_to_the_end(ours)


@pytest.mark.parametrize("shape", ["linear", *SHAPES])
def test_a_schedule_follows_the_data_from_a_file_of_another_global_batch(tmp_path, shape):
    options = {"kind": "in order", "shape": shape}
    train(None, size=2, files=tmp_path / "first", **options)
    truth = train(None, size=5, **options)
    for step, done in ((25, 10), (30, 12)):
        path, files = tmp_path / f"first/step={step}.ckpt", tmp_path / f"from {step}"
        assert_same_rates(train(tmp_path / str(step), size=5, ckpt_path=path, files=files, **options), truth[done:])
    # In these files the schedule has been moved already, and the first epoch had another length than the second.
    train(tmp_path / "own", size=5, stop=30, ckpt_path=tmp_path / "first/step=25.ckpt", **options)
    waypost.convert(tmp_path / "own", tmp_path / "out.ckpt", to="lightning")
    for path in (tmp_path / "from 25/step=30.ckpt", tmp_path / "out.ckpt"):
        again = train(tmp_path / f"again {path.stem}", size=5, ckpt_path=path, **options)
        assert [step.samples for step in again] == [step.samples for step in truth[15:]]
        assert_same_rates(again, truth[15:])


@pytest.mark.parametrize("shape", UNSIZED)
def test_a_schedule_that_has_no_length_goes_on_from_its_step(tmp_path, shape):
    truth = train(None, "in order", 2, shape=shape, files=tmp_path)
    ours = train(tmp_path / "root", "in order", 5, shape=shape, ckpt_path=tmp_path / "step=25.ckpt")
    assert_same_rates(ours, truth[25:35])


def test_an_epoch_that_once_ended_early_is_no_change_of_size(tmp_path):
    def fit(*callbacks, ckpt_path=None):
        model = Model(None, None, "flat, then falling")
        trainer = L.Trainer(**QUIET | {"max_epochs": 5, "callbacks": [*callbacks], "enable_checkpointing": True})
        trainer.fit(model, DataLoader(DATA, 5), ckpt_path=ckpt_path)
        return model.steps

    def files():
        return ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)

    fit(files(), LambdaCallback(on_train_batch_end=lambda it, *_: setattr(it, "should_stop", it.global_step == 13)))
    truth = fit(files(), ckpt_path=tmp_path / "step=13.ckpt")
    assert fit(WaypostCheckpoint(tmp_path / "root", memory=False), ckpt_path=tmp_path / "step=23.ckpt") == truth[10:]


def test_epochs_that_a_hook_ends_are_no_change_of_size(tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "on_train_batch_start", lambda _, __, number: -1 if number == 7 else None, raising=False)
    options = QUIET | {"max_epochs": 7, "enable_checkpointing": True}
    stock, ours = (Model(None, None, "stairs") for _ in range(2))
    files, root = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1), WaypostCheckpoint(tmp_path / "root", memory=False)
    L.Trainer(callbacks=files, **options).fit(stock, DataLoader(DATA, 5))
    L.Trainer(callbacks=root, **options).fit(ours, DataLoader(DATA, 5), ckpt_path=tmp_path / "step=14.ckpt")
    assert ours.steps == stock.steps[14:]


def test_a_stream_goes_on_with_another_batch_but_not_on_other_ranks(tmp_path):
    ours = train(tmp_path, "stream", 4, stop=3) + train(tmp_path, "stream", 3, 2, stop=5)
    with pytest.raises(pytest.fail.Exception, match=r"MismatchError.*each rank reads data of its own"):
        on(2, train, {"": {"root": tmp_path, "kind": "stream", "size": 3}})
    ours += train(tmp_path, "stream", 5)
    assert [sample for step in ours for sample in step.samples] == DATA * 2


def test_an_elastic_job_keeps_the_global_batch_or_refuses_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_HOME", os.fspath(tmp_path / "home"))
    ForkedCluster(monkeypatch)
    ours = through_a_resize(train, tmp_path, 2, 1, size=5)
    stock = on(2, train, runs(None, ["shuffled"], size=5))["shuffled"]
    # On one device, Lightning shuffles the second epoch in another way.
    assert (ours[:5], [step.rate for step in ours]) == (stock[:5], [step.rate for step in stock])
    assert_each_sample_once(ours)
    with pytest.raises(waypost.JobError, match="could not go on with another number of workers"):
        elastic.run(
            lambda job: train(job.checkpoint, "stream"), mode="restart", workers=(1, 2), checkpoint=tmp_path / "other"
        )


def test_an_epoch_whose_rest_is_dropped_at_the_new_size_still_ends(tmp_path):
    train(tmp_path, "drop_last", 8, stop=5)
    assert [(step.epoch, step.rate) for step in train(tmp_path, "drop_last", 12)] == [
        (1, pytest.approx(0.01 * left / 8)) for left in (4, 3, 2, 1)
    ]
