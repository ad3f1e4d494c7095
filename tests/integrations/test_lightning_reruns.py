"""Whether a Lightning fit resumes, starts afresh or is refused."""

import pytest
import torch
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader

import waypost
from tests.integrations.frameworks import whole
from tests.integrations.lightning_fits import (
    DATASET,
    SAMPLES,
    Configured,
    Noisy,
    Strike,
    crash,
    fit,
)
from waypost.integrations.lightning import WaypostCheckpoint

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("preloaded_frameworks")]


class EachEpochFinder(callbacks.LearningRateFinder):
    def on_train_epoch_start(self, trainer, module):
        self.lr_find(trainer, module)


def test_what_would_resume_wrongly_is_refused(tmp_path):
    root = tmp_path / "run"
    fit(WaypostCheckpoint(root), max_steps=2)
    for options, error, message in [
        ({"limit_train_batches": 4}, waypost.MismatchError, "epoch of 6 batches, which now has 4"),
        ({"loader": "waypost"}, waypost.MismatchError, "without a state_dict"),
        ({"loader": "generator"}, waypost.MismatchError, "0 generator"),
        ({"loader": [DataLoader(DATASET)] * 2}, waypost.UsageError, "several train loaders"),
        ({"loader": iter(DataLoader(DATASET))}, waypost.UsageError, "no torch DataLoader"),
        ({"loader": "stateful", "reload_dataloaders_every_n_epochs": 1}, waypost.UsageError, "reload_dataloaders"),
        ({"extra": [EachEpochFinder()]}, waypost.UsageError, "EachEpochFinder.*Tuner"),
        ({"extra": [WaypostCheckpoint(tmp_path)]}, waypost.UsageError, "more than one"),
    ]:
        with pytest.raises(error, match=message):
            fit(WaypostCheckpoint(root, resume=True), **options)
    assert waypost.open(root).step == 2
    for options in ({"every_n_steps": 0}, {"save_top_k": 1}, {"local": True}, {"resume": "last"}, {"skip": "trainer"}):
        with pytest.raises(waypost.UsageError, match=next(iter(options))):
            WaypostCheckpoint(root, **options)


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


def test_a_runs_own_ckpt_file_does_not_stop_its_restart(tmp_path):
    def run(*extra):
        own = callbacks.ModelCheckpoint(tmp_path / "own")
        return fit(WaypostCheckpoint(tmp_path / "run", every_n_steps=100), extra=[own, *extra])

    with pytest.raises(InterruptedError):
        run(Strike(8, crash))
    model = run()
    assert (len(model.seen), whole(model)) == (12, whole(fit()))


def test_a_fresh_start_lasts_from_its_first_step_and_keeps_the_earlier_run(tmp_path):
    earlier = fit(WaypostCheckpoint(tmp_path, keep=1))
    with pytest.raises(InterruptedError):
        fit(WaypostCheckpoint(tmp_path, keep=1, resume=False), extra=[Strike(2, crash)], max_epochs=2)
    # It goes on from the guard's copy of its first step.
    model = fit(WaypostCheckpoint(tmp_path, keep=1), max_epochs=2)
    assert (len(model.seen), whole(model)) == (11, whole(fit(max_epochs=2)))
    assert waypost.open(tmp_path).step == 12
    assert torch.equal(waypost.open(tmp_path, step=18).read("model/net.0.weight"), earlier.net[0].weight)
