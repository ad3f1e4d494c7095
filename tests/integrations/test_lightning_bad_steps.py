"""Bad steps in a fit. The reference is stock Lightning with sound data and a module that passes over those steps."""

import math
import os
import signal
from functools import partial

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import waypost
from tests.integrations.frameworks import whole
from tests.integrations.lightning_fits import QUIET, SAMPLES, Model, fit, preempted
from tests.integrations.sharded_engines import set_up_deepspeed, zero_config
from tests.integrations.test_lightning_sharded import STRATEGIES, DeepSpeedOnCpu, Module, trainer_of
from tests.ranks import run_ranks, start_ranks
from waypost.checkpoint.engine import Engine
from waypost.checkpoint.guarding import verdict
from waypost.integrations.lightning import WaypostCheckpoint
from waypost.universal_format.run_listing import locate, read_run
from waypost.universal_format.storage import open_storage

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("preloaded_frameworks")]
# Enough bad steps in a row for a rollback. They span the end of an epoch, which has 6 batches.
STREAK = range(9, 14)


class Normed(Model):
    """The last rank's batches of the `poisoned` steps hold NaN. `skipped` and `left_out` make it a reference."""

    def __init__(self, poisoned=(), skipped=(), left_out=()):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(8))
        self.poisoned, self.skipped, self.left_out, self.first_step = poisoned, skipped, left_out, 0
        self.mean, self.all, self.epochs = torchmetrics.MeanMetric("disable"), torchmetrics.CatMetric("disable"), {}

    def loss_of(self, batch):
        step, samples = self.global_step, batch[0]
        self.is_passed_over = step in self.skipped or step in self.left_out
        if step in self.poisoned and self.global_rank == self.trainer.world_size - 1:
            samples = samples * math.nan
        # A skipped step has drawn its dropout, and one that is left out has not.
        self.net[1].train(not self.is_passed_over)
        self.net[2].train(step not in self.left_out)
        return (self.net(samples) - samples[:, :1] - 0.01 * self.calls).square().mean()

    def training_step(self, batch):
        loss = self.loss_of(batch)
        if not self.is_passed_over:
            self.log("loss", loss, on_epoch=True)
            self.mean.update(loss.detach())
            self.all.update(loss.detach())
        return {"loss": loss, "samples": len(batch[0])}

    def on_before_optimizer_step(self, optimizer):
        if self.is_passed_over:
            optimizer.zero_grad()

    def lr_scheduler_step(self, scheduler, metric):
        steps = self.left_out and range(self.first_step, self.global_step)
        is_left_out = steps and all(step in self.left_out for step in steps)
        if not (getattr(self, "is_passed_over", False) if metric is None else is_left_out):
            super().lr_scheduler_step(scheduler, metric)

    def configure_gradient_clipping(self, *arguments, **keywords):
        if not self.is_passed_over:
            super().configure_gradient_clipping(*arguments, **keywords)

    def on_train_epoch_start(self):
        self.calls, self.first_step = self.calls + 1, self.global_step

    def on_train_batch_end(self, *_):
        pass

    def on_train_epoch_end(self):
        self.calls += 1
        if self.mean.update_count:
            found = self.trainer.callback_metrics["loss_epoch"], self.mean.compute(), self.all.compute()
            self.epochs[self.current_epoch] = [value.tolist() for value in found]
        self.mean.reset()
        self.all.reset()


class Scaled(Normed):
    def on_train_end(self):
        self.scale = self.trainer.precision_plugin.scaler.get_scale()


class Fused(Scaled):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.05, fused=True)


class Closured(Normed):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)

    def optimizer_step(self, epoch, index, optimizer, closure):
        # This optimizer would move without gradients too.
        passes = self.global_step in self.skipped or self.global_step in self.left_out
        closure() if passes else optimizer.step(closure)


class Declining(Normed):
    def training_step(self, batch):
        return None if self.global_step in (1, 7) else super().training_step(batch)


class Manual(Normed):
    """Two steps for each batch."""

    def __init__(self, **steps):
        super().__init__(**steps)
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
            with optimizer.toggle_model():
                self.manual_backward(self.loss_of(batch))
                self.clip_gradients(optimizer, 0.5)
                optimizer.step()
                optimizer.zero_grad()
            if not self.is_passed_over:
                scheduler.step()

    def configure_optimizers(self):
        optimizers = [torch.optim.AdamW(part.parameters(), 0.05) for part in (self.net[:2], self.net[2:])]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in optimizers]


class FullySharded(Normed):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def events(root):
    found = locate(open_storage(root), None)[1].manifest.lineage.events
    return [(it["guard"], it.get("left_out", it["step"])) for it in found if "guard" in it]


def rollbacks(root):
    return [range(*steps) for kind, steps in events(root) if kind == "rollback" and isinstance(steps, list)]


def outcome(model):
    return whole(model), model.epochs, model.global_step, model.current_epoch


def compared(root, model=Normed, saves=None, poisoned=(2, *STREAK), options=dict, skipped=(2,), left_out=STREAK):
    """The outcomes of a guarded fit and of its reference. `options` makes the arguments of each."""
    guarded = fit(WaypostCheckpoint(root, **saves or {}), model=partial(model, poisoned=poisoned), **options())
    reference = fit(model=partial(model, skipped=skipped, left_out=left_out), **options())
    assert rollbacks(root) == [left_out] * bool(left_out)
    return outcome(guarded), outcome(reference)


def mixed(scale=256.0):
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))}


# With 99, a rollback goes back to the start of the fit.
SAVE_STEPS = dict.fromkeys(["generator", "in place", "workers", "persistent", "stateful", "stateful stream"], 99)
SAVE_STEPS |= {"own sampler": 6, "stream": 4}
SET_UPS = {
    "saves by epoch": {},
    "no save before the end": {"saves": {"every_n_steps": 1000}},
    "frequent saves": {"saves": {"every_n_steps": 2, "keep": 1}},
    "snapshots": {"saves": {"every_n_steps": 1000, "snapshot_every_n_steps": 1}},
    "no memory": {"saves": {"every_n_steps": 1000, "memory": False}},
    "accumulation": {"options": lambda: {"accumulate_grad_batches": 2, "max_epochs": 6, "num_sanity_val_steps": 0}},
    "clipping": {"options": lambda: {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}},
    "max_steps": {"options": lambda: {"max_steps": 16}},
    "a scaler": {"model": Scaled, "options": lambda: mixed() | {"gradient_clip_val": 0.5}},
    "closures": {"model": Closured},
    "None for a loss": {"model": Declining},
    **{
        loader: {"options": lambda loader=loader: {"loader": loader}, "saves": {"every_n_steps": steps}}
        for loader, steps in SAVE_STEPS.items()
    },
}


@pytest.mark.parametrize("name", SET_UPS)
def test_a_bad_step_is_skipped_and_a_run_of_them_is_left_out(tmp_path, name):
    ours, reference = compared(tmp_path, **SET_UPS[name])
    assert ours == reference
    assert events(tmp_path)[0] == ("skip", 2)


def test_a_loader_of_waypost_goes_past_the_trouble_and_names_the_samples(tmp_path, caplog):
    ours, reference = compared(
        tmp_path, options=lambda: {"loader": "waypost", "max_epochs": 1}, left_out=(), poisoned=[2]
    )
    assert ours == reference
    assert "epoch 0 positions 16:24" in caplog.text

    class Recording(Normed):
        def on_fit_start(self):
            self.trained = {}

        def on_train_batch_end(self, outputs, batch, _):
            if self.global_step - 1 not in STREAK:
                self.trained[self.global_step - 1] = batch[0].tolist()

    healthy = fit(WaypostCheckpoint(tmp_path / "healthy", guard=False), "waypost", model=Recording).trained
    guarded = fit(WaypostCheckpoint(tmp_path / "again"), "waypost", model=partial(Recording, STREAK))
    assert (guarded.trained, rollbacks(tmp_path / "again")) == (healthy, [STREAK])


@pytest.mark.parametrize("streak", [range(5), range(13, 18)])
@pytest.mark.parametrize("resume", [None, False])
def test_the_first_steps_and_the_last_can_be_left_out(tmp_path, streak, resume):
    ours, reference = compared(tmp_path, saves={"resume": resume}, poisoned=streak, skipped=(), left_out=streak)
    assert ours == reference


def test_each_optimizer_of_a_manual_step_has_its_verdict(tmp_path):
    steps = {"poisoned": (2, 3, 6, *STREAK), "skipped": (2, 3, 6)}
    ours, reference = compared(tmp_path, Manual, options=lambda: {"max_epochs": 2}, **steps)
    assert ours == reference


class TwoOptimizers(Manual):
    """One backward pass for both."""

    def training_step(self, batch):
        self.manual_backward(self.loss_of(batch))
        for optimizer in self.optimizers():
            optimizer.step()
        self.zero_grad()


def test_optimizers_that_share_a_backward_pass_are_skipped_together(tmp_path):
    ours, reference = compared(tmp_path, TwoOptimizers, poisoned=[4], skipped=[4], left_out=())
    assert (ours, events(tmp_path)) == (reference, [("skip", 4), ("skip", 5)])


class Opposed(Manual):
    def loss_of(self, batch):
        return super().loss_of(batch) + 50 * (self.global_step > 40)


def test_a_loss_that_rises_against_another_is_no_divergence(tmp_path):
    ours, reference = compared(
        tmp_path, Opposed, options=lambda: {"max_epochs": 6}, poisoned=(), skipped=(), left_out=()
    )
    assert (ours, events(tmp_path)) == (reference, [])


@pytest.mark.parametrize("model", [Scaled, Fused])
def test_an_overflow_is_left_to_the_scaler(tmp_path, model):
    ours, reference = fit(WaypostCheckpoint(tmp_path), model=model, **mixed(2**24)), fit(model=model, **mixed(2**24))
    assert ours.scale == reference.scale < 2**20
    assert (outcome(ours), events(tmp_path)) == (outcome(reference), [])
    assert fit(WaypostCheckpoint(tmp_path / "bad"), model=partial(model, [2]), **mixed()).scale == 256


class Clipped(Normed):
    """Lightning itself clips, which gives the guard the norm. Step 2 has a finite loss and no finite gradients."""

    configure_gradient_clipping = L.LightningModule.configure_gradient_clipping

    def on_after_backward(self):
        if self.global_step == 2:
            self.net[0].bias.grad[0] = math.inf


def test_the_norm_of_lightnings_clipping_is_not_measured_twice(tmp_path, monkeypatch):
    monkeypatch.delattr(verdict, "squared_norm")
    ours, reference = compared(tmp_path, Clipped, poisoned=STREAK, options=lambda: {"gradient_clip_val": 0.1})
    assert (ours, events(tmp_path)[0]) == (reference, ("skip", 2))


class Spiking(Normed):
    def loss_of(self, batch):
        return super().loss_of(batch) * (1e6 if self.global_step == 9 else 1)


@pytest.mark.parametrize("skips", [False, True])
def test_a_spike_is_skipped_only_on_request(tmp_path, skips):
    saves = {"guard": waypost.Guard(skip_spikes=skips)}
    ours, reference = compared(tmp_path, Spiking, saves, poisoned=(), skipped=[9] * skips, left_out=())
    assert ours == reference


def test_without_the_guard_a_bad_step_is_applied(tmp_path):
    assert fit(WaypostCheckpoint(tmp_path, guard=False), model=partial(Normed, [17])).net[0].weight.isnan().all()
    with pytest.raises(waypost.UsageError, match="guard must be"):
        WaypostCheckpoint(tmp_path, guard="off")


class Wrecked(Normed):
    """The update of step `at` multiplies the last layer by `factor`, although its loss and gradients were sound."""

    def __init__(self, at=None, factor=math.nan, **steps):
        super().__init__(**steps)
        self.at, self.factor = at, factor

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        if self.global_step == self.at:
            self.net[3].weight.data *= self.factor


@pytest.mark.parametrize("at", [8, 11, 17])
def test_an_update_that_leaves_nan_is_undone_before_it_can_end_the_run(tmp_path, at):
    class Watched(Wrecked):
        def validation_step(self, batch):
            super().validation_step(batch)
            self.log("output", self.net(batch[0]).mean())

    stopper = callbacks.EarlyStopping("output", patience=9)
    model = fit(WaypostCheckpoint(tmp_path), model=partial(Watched, at), extra=[stopper])
    assert rollbacks(tmp_path) == [range(at, at + 1)]
    assert outcome(model) == outcome(fit(model=partial(Watched, left_out=[at])))


class Summing(Wrecked):
    """It sums each epoch up as Lightning's manual shows, which fails for one that has no outputs."""

    def on_train_start(self):
        self.starts = getattr(self, "starts", 0) + 1

    def on_train_epoch_start(self):
        self.outputs = []

    def on_train_batch_end(self, outputs, *_):
        self.outputs.append(outputs["loss"])

    def on_train_epoch_end(self):
        torch.stack(self.outputs)

    def validation_step(self, batch):
        self.log("error", (self.net(batch[0]) - batch[0][:, :1]).square().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    lr_scheduler_step = L.LightningModule.lr_scheduler_step


def test_a_divergence_is_rolled_back_over_several_epochs(tmp_path):
    root, stopper = tmp_path / "run", callbacks.EarlyStopping("error", patience=4)
    writer = callbacks.ModelCheckpoint(tmp_path / "files", "{step}", "error", save_top_k=2, save_last=True)
    options = {"max_epochs": 9, "model": partial(Summing, 19, 300)}
    model = fit(WaypostCheckpoint(root, keep=2), extra=[stopper, writer], **options)
    (left_out,) = rollbacks(root)
    assert left_out.start == 19 and len(left_out) >= 16
    assert (model.global_step, model.starts) == (54, 1)
    assert whole(model) == whole(fit(model=partial(Summing, left_out=left_out), max_epochs=9))
    assert [it.step for it in read_run(open_storage(root)).finite] == [48, 54]
    assert sorted(map(str, (tmp_path / "files").iterdir())) == sorted([*writer.best_k_models, writer.last_model_path])
    last = torch.load(writer.last_model_path)
    assert last["global_step"] > left_out.stop and last["state_dict"]["net.3.weight"].abs().max() < 10


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Unscheduled(Normed):
    def configure_optimizers(self):
        return torch.optim.AdamW([it for it in self.parameters() if it.requires_grad], 0.05)

    lr_scheduler_step = L.LightningModule.lr_scheduler_step


@pytest.mark.parametrize("make", [Thawing, partial(callbacks.StochasticWeightAveraging, 0.01, 3)])
def test_what_a_callback_has_changed_since_is_undone(tmp_path, make):
    options = lambda: {"extra": [make()], "max_epochs": 4}  # noqa: E731
    ours, reference = compared(tmp_path, Unscheduled, {"every_n_steps": 7}, options=options)
    assert ours == reference


def test_an_average_of_the_weights_has_only_the_steps_that_were_trained(tmp_path):
    class Choosy(callbacks.EMAWeightAveraging):
        def should_update(self, step_idx=None, epoch_idx=None):
            return step_idx not in (None, 2, *STREAK)

    options = {"accumulate_grad_batches": 2, "max_epochs": 6}
    average = callbacks.EMAWeightAveraging(decay=0.5)
    ours = fit(WaypostCheckpoint(tmp_path), extra=[average], model=partial(Normed, [2, *STREAK]), **options)
    reference = fit(extra=[Choosy(decay=0.5)], model=partial(Normed, (), [2], STREAK), **options)
    assert whole(ours) == whole(reference)


def test_a_run_that_no_rollback_cures_stops_with_its_last_good_state_saved(tmp_path):
    checkpoint = WaypostCheckpoint(tmp_path, guard=waypost.Guard(max_rollbacks=1))
    with pytest.raises(waypost.DivergenceError, match=r"after 1 rollback.*Step \d+.* is saved"):
        fit(checkpoint, model=partial(Normed, range(8, 99)), max_epochs=9)
    # With the data mended, the run goes on, and gets back the steps that were left out.
    assert whole(fit(checkpoint, model=Normed, max_epochs=9)) == whole(fit(model=Normed, max_epochs=9))


@pytest.mark.parametrize(("hook", "step"), [("on_train_batch_end", 3), ("on_validation_start", 12)])
def test_a_preemption_between_bad_steps_changes_nothing(tmp_path, hook, step):
    options = {"model": partial(Normed, [2, *STREAK]), "val_check_interval": 3}
    preempted(tmp_path, hook, step, **options)
    reference = fit(model=partial(Normed, (), [2], STREAK), val_check_interval=3)
    assert whole(fit(WaypostCheckpoint(tmp_path), **options)) == whole(reference)


def test_a_preemption_among_the_left_out_steps_keeps_them_out(tmp_path):
    preempted(tmp_path, "on_train_epoch_start", 12, skipped=1, model=partial(Normed, [2, *STREAK]))
    model = fit(checkpoint := WaypostCheckpoint(tmp_path), model=Normed)
    assert checkpoint.restored.step in STREAK
    assert whole(model) == whole(fit(model=partial(Normed, (), [2], STREAK)))


def _restarted(rank, root, saves):
    model = fit(WaypostCheckpoint(root, **saves), model=partial(Normed, [2, *STREAK]))
    return whole(model), whole(fit(model=partial(Normed, (), [2], STREAK)))


def _killed(rank, root, place, saves):
    def kill(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def roll_back(engine, step, revise, restore, original=Engine.roll_back):
        original(engine, step, kill if place == "after the restore" else revise, restore)
        if place == "after the record":
            kill()
        engine.drain()
        rolled_back.append(step)

    def strike(trainer, *_):
        if rolled_back and trainer.global_step == place:
            checkpoint._checkpointer.wait()
            kill()

    rolled_back, Engine.roll_back, checkpoint = [], roll_back, WaypostCheckpoint(root, **saves)
    striker = callbacks.LambdaCallback(on_train_batch_start=strike, on_train_epoch_start=strike)
    fit(checkpoint, extra=[striker], model=partial(Normed, [2, *STREAK]))


@pytest.mark.parametrize(
    ("place", "steps"), [("after the restore", 4), ("after the record", 4), (5, 99), (12, 1), (15, 4)]
)
def test_a_kill_at_any_point_of_a_rollback_ends_on_the_same_bits(tmp_path, place, steps):
    with start_ranks(0, _killed, tmp_path, place, {"every_n_steps": steps}) as job:
        assert job.outcomes()[0].exit_code == -signal.SIGKILL
    ours, reference = run_ranks(0, _restarted, tmp_path, {"every_n_steps": steps})[0]
    assert (ours, rollbacks(tmp_path)) == (reference, [STREAK])


def _on_two_ranks(rank, folder):
    def options(strategy, accumulation):
        # Each rank has 3 batches in an epoch.
        sizes = {"max_epochs": 6 if accumulation == 1 else 9, "accumulate_grad_batches": accumulation}
        return {"ranks": 2, "strategy": STRATEGIES[strategy](), **sizes}

    return [
        compared(folder / name, model, options=partial(options, name, accumulation))
        for name, model, accumulation in [("DDP", Normed, 2), ("FSDP2", FullySharded, 1)]
    ]


def test_one_ranks_bad_batch_is_a_bad_step_on_all(tmp_path):
    for outcomes in run_ranks(2, _on_two_ranks, tmp_path, timeout=300):
        for ours, reference in outcomes:
            assert ours == reference


class WithoutBatches(Module):
    """Its loader has these batches as NaN, or not at all."""

    def __init__(self, bad, is_poisoned):
        super().__init__()
        self.bad, self.is_poisoned = bad, is_poisoned

    def train_dataloader(self):
        batches = list(torch.randn(20, 2, 4, 4, generator=torch.Generator().manual_seed(3))[:, self.global_rank])
        if self.is_poisoned and self.global_rank == 1:
            batches = [batch * math.nan if step in self.bad else batch for step, batch in enumerate(batches)]
        kept = [batch for step, batch in enumerate(batches) if self.is_poisoned or step not in self.bad]
        return DataLoader(TensorDataset(torch.cat(kept)), 4)


def _under_other_engines(rank, folder):
    def losses(strategy, *checkpoint, bad=(2, *STREAK)):
        trainer = trainer_of(strategy, *checkpoint, use_distributed_sampler=False, max_epochs=1, limit_val_batches=0)
        trainer.fit(module := WithoutBatches(bad, bool(checkpoint)))
        return module.losses[-6:]

    set_up_deepspeed()
    for strategy in ("FSDP1", "ZeRO-2", "ZeRO-3"):
        assert losses(strategy, WaypostCheckpoint(folder / strategy)) == losses(strategy), strategy
        assert rollbacks(folder / strategy) == [STREAK]
    # Without ZeRO, DeepSpeed applies an update that is not finite.
    STRATEGIES["plain"] = lambda: DeepSpeedOnCpu(config=zero_config(0, gradient_clipping=0))
    assert losses("plain", WaypostCheckpoint(folder / "plain"), bad=[3]) == losses("plain", bad=[3])
    assert events(folder / "plain") == [("rollback", [3, 4])]


def test_deepspeed_and_fsdp1_train_as_if_the_bad_batches_were_not_there(tmp_path):
    run_ranks(2, _under_other_engines, tmp_path, timeout=300)


def test_pytorch_lightning_is_guarded_too(tmp_path):
    import pytorch_lightning as pl

    class Linear(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 1)

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.05)

    def trained(samples, *checkpoint):
        pl.seed_everything(0, verbose=False)
        trainer = pl.Trainer(max_epochs=1, callbacks=[*checkpoint], enable_checkpointing=bool(checkpoint), **QUIET)
        trainer.fit(module := Linear(), DataLoader(samples))
        return whole(module)

    is_bad = torch.tensor([step in (2, *STREAK) for step in range(20)])
    poisoned = SAMPLES[:20].masked_fill(is_bad[:, None], math.inf)
    assert trained(poisoned, WaypostCheckpoint(tmp_path)) == trained(SAMPLES[:20][~is_bad])
    assert rollbacks(tmp_path) == [STREAK]


def test_a_fit_that_began_from_a_ckpt_can_roll_back_to_that_point(tmp_path):
    writer = callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=9)
    fit(extra=[writer], model=Normed, loader="generator")
    options = {"loader": "generator", "ckpt_path": tmp_path / "step=9.ckpt"}
    ours = fit(WaypostCheckpoint(tmp_path / "run"), model=partial(Normed, STREAK), **options)
    unguarded = WaypostCheckpoint(tmp_path / "reference", guard=False)
    reference = fit(unguarded, model=partial(Normed, left_out=STREAK), **options)
    assert (whole(ours), rollbacks(tmp_path / "run")) == (whole(reference), [STREAK])
