"""A Lightning run moves into waypost and out again, and `ckpt_path=` names any of its checkpoints."""

import os
import shutil
from argparse import Namespace
from dataclasses import dataclass

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost
from tests.integrations.frameworks import whole
from tests.integrations.lightning_fits import DATASET, LOADERS, QUIET, Configured, Model, Stream, Strike, crash, fit
from waypost.integrations.lightning import WaypostCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore")


class Steady(Model):
    """Draws no random numbers and counts no hooks, as Lightning's file has no generators and is written in a hook."""

    def __init__(self):
        super().__init__(dropout=0)

    def training_step(self, batch):
        self.calls = 0
        return super().training_step(batch)


def every(folder, **when):
    return callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **when)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


WRITTEN = {
    "after a batch": ({"every_n_train_steps": 1}, (2, 3, 6, 10)),
    "after a validation": ({"save_on_train_epoch_end": False}, (3, 6, 9)),
    "after an epoch": ({"save_on_train_epoch_end": True}, (6, 12, 18)),
}


@pytest.mark.parametrize(
    ("written", "loader"),
    [
        *((written, "generator") for written in WRITTEN),
        ("after a validation", "own sampler"),
        ("after a batch", "stateful"),
    ],
)
def test_a_ckpt_is_continued_as_if_the_run_had_never_stopped(tmp_path, written, loader):
    when, steps = WRITTEN[written]

    def run(*arguments, extra=(), **options):
        made = StatefulDataLoader(DATASET, 8) if loader == "stateful" else loader
        stopping = callbacks.EarlyStopping("worse", patience=100)
        model = fit(*arguments, loader=made, model=Steady, extra=[stopping, *extra], val_check_interval=3, **options)
        return len(model.seen), whole(model), stopping.wait_count

    _, *truth = run(extra=[every(tmp_path / "own", **when)])
    before = files_in(tmp_path / "own")
    for step in steps:
        root = tmp_path / str(step)
        assert run(WaypostCheckpoint(root), ckpt_path=tmp_path / f"own/{step}.ckpt") == (18 - step, *truth)
        assert waypost.open(root).step == 18
    assert files_in(tmp_path / "own") == before


def test_a_restart_of_the_same_command_goes_on_from_the_root_and_not_from_the_file(tmp_path):
    options = {"model": Steady, "loader": "generator", "accumulate_grad_batches": 2}
    truth = fit(extra=[every(tmp_path / "own", every_n_train_steps=1)], **options)
    options["ckpt_path"] = tmp_path / "own/4.ckpt"
    with pytest.raises(InterruptedError):
        fit(WaypostCheckpoint(tmp_path / "run", every_n_steps=1), extra=[Strike(6, crash)], **options)
    model = fit(WaypostCheckpoint(tmp_path / "run"), **options)
    assert (len(model.seen), whole(model)) == (8, whole(truth))


def test_a_ckpt_that_max_steps_or_an_exception_left_amid_an_epoch_is_continued_there(tmp_path, caplog):
    options = {"model": Steady, "loader": "generator"}
    fit(max_steps=8, **options).trainer.save_checkpoint(tmp_path / "cut.ckpt")
    model = fit(WaypostCheckpoint(tmp_path / "a"), ckpt_path=tmp_path / "cut.ckpt", **options)
    assert (len(model.seen), whole(model)) == (10, whole(fit(**options)))
    assert "shuffled" not in caplog.text
    fit(WaypostCheckpoint(tmp_path / "b"), ckpt_path=tmp_path / "cut.ckpt", model=Steady)
    assert "does not record how this epoch was shuffled" in caplog.text

    options["accumulate_grad_batches"] = 2
    with pytest.raises(InterruptedError):
        fit(extra=[callbacks.OnExceptionCheckpoint(tmp_path), Strike(5, crash)], **options)
    model = fit(WaypostCheckpoint(tmp_path / "c"), extra=[callbacks.OnExceptionCheckpoint(tmp_path)], **options)
    assert (len(model.seen), whole(model)) == (10, whole(fit(**options)))


SIZED = {
    "torch": lambda size: DataLoader(DATASET, size),
    "stream": lambda size: DataLoader(Stream(), size),
    "waypost": lambda size: waypost.DataLoader(DATASET, global_batch=size),
}


@pytest.mark.parametrize("loader", SIZED)
@pytest.mark.parametrize(("then", "now"), [(8, 4), (2, 8)])
def test_a_ckpt_is_continued_with_the_unread_samples_at_another_batch_size(tmp_path, loader, then, now):
    def run(size, checkpoint=None, **options):
        return fit(checkpoint, SIZED[loader](size), model=Steady, accumulate_grad_batches=8 // size, **options)

    truth = run(then, extra=[every(tmp_path, every_n_train_steps=1)])
    assert len(torch.cat(truth.seen)) == 3 * 48
    for step in (2, 6, 9):
        model = run(now, WaypostCheckpoint(tmp_path / str(step)), ckpt_path=tmp_path / f"{step}.ckpt")
        assert torch.equal(torch.cat(model.seen), torch.cat(truth.seen)[8 * step :])
        torch.testing.assert_close(model.state_dict(), truth.state_dict())


def test_another_global_batch_amid_the_first_epoch_is_refused_if_the_ckpt_shows_it(tmp_path):
    def run(size, checkpoint=None, **options):
        def model():
            (made := Steady()).save_hyperparameters({"batch_size": size})
            return made

        return fit(checkpoint, DataLoader(DATASET, size), model=model, **options)

    run(8, extra=[every(tmp_path, every_n_train_steps=2)], max_epochs=1)
    with pytest.raises(waypost.MismatchError, match=r"batch_size=8.*until waypost has saved once"):
        run(4, WaypostCheckpoint(tmp_path / "run"), ckpt_path=tmp_path / "2.ckpt")
    model = run(4, WaypostCheckpoint(tmp_path / "run"), ckpt_path=tmp_path / "2.ckpt", accumulate_grad_batches=2)
    assert len(torch.cat(model.seen)) == 3 * 48 - 16


def test_the_first_epochs_shuffle_follows_from_the_seed(tmp_path):
    options = {"model": Steady, "max_epochs": 1}
    truth = fit(None, DataLoader(DATASET, 8, shuffle=True), [every(tmp_path, every_n_train_steps=1)], **options)
    model = fit(
        WaypostCheckpoint(tmp_path / "run"),
        DataLoader(DATASET, 8, shuffle=True),
        ckpt_path=tmp_path / "2.ckpt",
        **options,
    )
    assert whole(model) == whole(truth)


def test_an_empty_root_goes_on_from_the_model_checkpoints_folder(tmp_path):
    def run(root=None, *extra, resume=None, loss="mse", **options):
        own = callbacks.ModelCheckpoint(tmp_path / "own", every_n_train_steps=2)
        checkpoint = root and WaypostCheckpoint(tmp_path / root, resume=resume)
        return fit(checkpoint, "generator", [own, *extra], model=lambda: Configured(dropout=0, loss=loss), **options)

    with pytest.raises(InterruptedError):
        run(None, Strike(10, crash))
    before = files_in(tmp_path / "own")
    with pytest.raises(
        waypost.MismatchError, match=r"hparams\.loss was 'mse' and is now 'l1'.*ckpt_path=.*resume=False"
    ):
        run("run", loss="l1")
    assert len(run("run").seen) == 10
    assert before.items() <= files_in(tmp_path / "own").items()
    assert not run("run").seen
    assert len(run("anew", resume=False).seen) == 18


def test_files_of_two_runs_or_with_only_weights_are_not_guessed_at(tmp_path):
    def run(root, **options):
        return fit(WaypostCheckpoint(tmp_path / root), extra=[callbacks.ModelCheckpoint(tmp_path / "own")], **options)

    trainer = fit(extra=[every(tmp_path / "all")], max_epochs=2).trainer
    trainer.save_checkpoint(tmp_path / "own/weights.ckpt", weights_only=True)
    with pytest.raises(waypost.NotFoundError, match=r"step 0 although .*weights\.ckpt.*resume=False"):
        run("a")
    with pytest.raises(waypost.UsageError, match=r"only weights.*load_from_checkpoint"):
        run("a", ckpt_path=tmp_path / "own/weights.ckpt")
    with pytest.raises(waypost.NotFoundError, match="no checkpoint"):
        run("a", ckpt_path=tmp_path / "missing.ckpt")
    os.utime(shutil.copy(tmp_path / "all/12.ckpt", tmp_path / "own/last.ckpt"), (1, 1))
    shutil.copy(tmp_path / "all/6.ckpt", tmp_path / "own/last-v1.ckpt")
    with pytest.raises(waypost.UsageError, match=r"different runs; name one as ckpt_path="):
        run("a")


class Marker:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Tally:
    count = 0


def test_no_code_in_a_ckpt_is_run(tmp_path):
    truth = fit(extra=[every(tmp_path)], model=Steady, loader="generator")
    saved = torch.load(tmp_path / "6.ckpt")

    def run(root, **entries):
        torch.save(saved | entries, tmp_path / "odd.ckpt")
        return fit(WaypostCheckpoint(tmp_path / root), "generator", model=Steady, ckpt_path=tmp_path / "odd.ckpt")

    marker = Marker(tmp_path / "ran")
    assert whole(run("a", hyper_parameters={"config": marker})) == whole(truth)
    with pytest.raises(waypost.UnsupportedError, match=r"mkdir at mine.*add_safe_globals"):
        run("b", mine=marker)
    assert not (tmp_path / "ran").exists()
    with torch.serialization.safe_globals([Tally]):
        assert whole(run("b", mine=Tally())) == whole(truth)


def test_ckpt_path_rolls_back_to_a_step_or_a_folder_and_takes_last_and_best(tmp_path):
    def run(**options):
        model = fit(WaypostCheckpoint(tmp_path, keep=9, keep_best="worse"), **options)
        return len(model.seen), whole(model)

    _, truth = run(ckpt_path="last")
    assert run(ckpt_path=12) == (6, truth)
    assert run(ckpt_path=waypost.open(tmp_path, step=6).url) == (12, truth)
    assert run(ckpt_path="best") == (12, truth)
    assert run(ckpt_path="last", max_epochs=4) == (6, whole(fit(max_epochs=4)))
    with pytest.raises(waypost.NotFoundError, match="no checkpoint of step 5"):
        run(ckpt_path=5)


class Judged(Steady):
    def validation_step(self, batch):
        self.log("worse", abs(self.global_step - 12.0))
        self.log("output", self.net(batch[0]).mean())

    def test_step(self, batch):
        self.log("output", self.net(batch[0]).mean())

    def predict_step(self, batch):
        return self.net(batch[0]).mean()


@pytest.mark.parametrize("averages", [False, True])
def test_validate_test_and_predict_load_what_lightning_would(tmp_path, averages):
    def extra():
        return [callbacks.EMAWeightAveraging(decay=0.5)] * averages

    def outputs(trainer, model=None, **options):
        loader = DataLoader(DATASET, 48)
        logged = [
            call(model, loader, verbose=False, **options)[0]["output"] for call in (trainer.validate, trainer.test)
        ]
        return [*logged, trainer.predict(model, loader, **options)[0].item()]

    def new(*callback):
        return L.Trainer(callbacks=[*extra(), *callback], **QUIET), Judged()

    stock = fit(extra=[*extra(), every(tmp_path / "own", monitor="worse")], model=Judged).trainer
    best, last = outputs(stock), outputs(stock, ckpt_path=tmp_path / "own/18.ckpt")
    truth = {step: outputs(*new(), ckpt_path=tmp_path / f"own/{step}.ckpt") for step in (6, 12, 18)}
    assert truth[6] != truth[12] != truth[18]
    options = {"keep": 3, "keep_best": "worse"}
    trainer = fit(WaypostCheckpoint(tmp_path / "run", **options), extra=extra(), model=Judged).trainer
    assert outputs(trainer) == best
    assert trainer.checkpoint_callback.best_model_path == waypost.open(tmp_path / "run", step=12).url
    folder = waypost.open(tmp_path / "run", step=6).url
    for path, step in (("best", 12), ("last", 18), (6, 6), (folder, 6), (tmp_path / "own/6.ckpt", 6)):
        assert outputs(*new(WaypostCheckpoint(tmp_path / "run", **options)), ckpt_path=path) == truth[step]
    # With nothing to rank by the best is the newest, unless a ModelCheckpoint ranks.
    assert outputs(fit(WaypostCheckpoint(tmp_path / "a"), extra=extra(), model=Judged).trainer) == last
    both = [*extra(), WaypostCheckpoint(tmp_path / "b"), callbacks.ModelCheckpoint(tmp_path / "c", monitor="worse")]
    assert outputs(fit(extra=both, model=Judged).trainer) == best
    for path in ("best", "last"):
        with pytest.raises(waypost.NotFoundError, match="has no checkpoint"):
            outputs(*new(WaypostCheckpoint(tmp_path / "empty")), ckpt_path=path)


@dataclass
class Row:
    step: int


class Recording(Judged):
    rows = None

    def on_save_checkpoint(self, checkpoint):
        checkpoint["rows"] = [Row(self.global_step)]

    def on_load_checkpoint(self, checkpoint):
        self.rows = checkpoint["rows"]


def test_a_hook_gets_its_dataclasses_back(tmp_path):
    fit(WaypostCheckpoint(tmp_path), model=Recording, max_epochs=1)
    trainer = L.Trainer(callbacks=[WaypostCheckpoint(tmp_path)], **QUIET)
    trainer.test(tested := Recording(), DataLoader(DATASET, 48), ckpt_path="last", verbose=False)
    resumed = fit(WaypostCheckpoint(tmp_path, resume=True), model=Recording, max_epochs=2)
    assert tested.rows == resumed.rows == [Row(6)]


class Built(L.LightningModule):
    def __init__(self, width, sizes=(1, 2), loss=None, compiles=False):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.head = nn.Linear(4, width), nn.Linear(width, 1)
        if compiles:
            self.net = torch.compile(self.net, backend="eager")

    def training_step(self, batch):
        return self.head(self.net(batch[0])).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(
            [{"params": self.head.parameters(), "lr": 0.1}, {"params": self.net.parameters()}]
        )
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_epochs": -1, "max_steps": 18}])
@pytest.mark.parametrize(("loader", "steps"), [(DataLoader, [6, 12]), (StatefulDataLoader, [6, 8])])
def test_stock_lightning_continues_a_converted_checkpoint(tmp_path, length, loader, steps):
    def run(checkpoint=None, **options):
        averaging = callbacks.EMAWeightAveraging(decay=0.5)
        model = fit(checkpoint, loader(DATASET, 8), [averaging], model=lambda: Built(3), **length, **options)
        return model.trainer.global_step, model.trainer.current_epoch, whole(model)

    truth = run()
    run(WaypostCheckpoint(tmp_path / "run", every_n_steps=2))
    for step in steps:
        waypost.convert(tmp_path / "run", tmp_path / f"{step}.ckpt", to="lightning", step=step)
        assert run(ckpt_path=tmp_path / f"{step}.ckpt") == truth
        assert run(WaypostCheckpoint(tmp_path / str(step)), ckpt_path=tmp_path / f"{step}.ckpt") == truth


def test_load_from_checkpoint_loads_a_converted_checkpoint(tmp_path):
    with torch.compiler.set_stance("force_eager"):
        model = fit(
            WaypostCheckpoint(tmp_path / "run"), model=lambda: Built(3, (4, 5), nn.MSELoss(), True), max_epochs=1
        )
    report = waypost.convert(tmp_path / "run", tmp_path / "out.ckpt", to="lightning")
    assert "hyper_parameters/loss" in [name for name, _ in report.left_behind]
    loaded = Built.load_from_checkpoint(tmp_path / "out.ckpt", weights_only=True)
    assert (dict(loaded.hparams), whole(loaded)) == (
        {"width": 3, "sizes": (4, 5), "loss": None, "compiles": True},
        whole(model),
    )


def test_a_run_that_lightning_never_saw_converts_too(tmp_path):
    model = Built(3)
    [optimizer], [config] = model.configure_optimizers()
    state = {"model": model, "optimizer": optimizer, "scheduler": config["scheduler"], "args": Namespace(a=1)}
    waypost.save(tmp_path / "run", state, step=7)
    waypost.convert(tmp_path / "run", tmp_path / "out.ckpt", to="lightning")
    assert whole(Built.load_from_checkpoint(tmp_path / "out.ckpt", width=3)) == whole(model)
    continued = fit(None, LOADERS["torch"](), model=lambda: Built(3), ckpt_path=tmp_path / "out.ckpt", max_epochs=1)
    assert continued.trainer.global_step == 7 + 6
    options = {"model": lambda: Built(3), "max_epochs": 1}
    assert (
        fit(WaypostCheckpoint(tmp_path / "new"), ckpt_path=tmp_path / "out.ckpt", **options).trainer.global_step
        == 7 + 6
    )
    with pytest.raises(waypost.MismatchError, match=r"not saved by WaypostCheckpoint.*--to lightning"):
        fit(WaypostCheckpoint(tmp_path / "run", strict=False), **options)
