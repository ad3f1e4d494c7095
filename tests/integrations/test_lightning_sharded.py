"""The callback under DeepSpeed, FSDP1 and FSDP2, on CPU ranks. The reference is the same fit without waypost."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
    _optim_utils,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader

import waypost
from tests.integrations.lightning_fits import DATASET, QUIET, SAMPLES, Launched, Preempt
from tests.integrations.sharded_engines import set_up_deepspeed, zero_config
from tests.ranks import run_ranks
from waypost.integrations.lightning import WaypostCheckpoint

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("preloaded_frameworks")]


class DeepSpeedOnCpu(DeepSpeedStrategy):
    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)

    def setup_distributed(self):
        self.set_world_ranks()


class FsdpOnCpu(FSDPStrategy):
    def _setup_model(self, model):
        policy = ModuleWrapPolicy([nn.Linear])
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=self.root_device, **self.kwargs)


UNIVERSAL = {"load_universal": True}
STRATEGIES = {
    **{f"ZeRO-{n}": lambda n=n: DeepSpeedOnCpu(config=zero_config(n, gradient_clipping=0)) for n in (1, 2, 3)},
    "ZeRO-2 universal": lambda: DeepSpeedOnCpu(config=zero_config(2, gradient_clipping=0, checkpoint=UNIVERSAL)),
    "FSDP1": FsdpOnCpu,
    "FSDP1 in folders": lambda: FsdpOnCpu(state_dict_type="sharded"),
    "FSDP2": lambda: ModelParallelStrategy(2, 1),
    "DDP": DDPStrategy,
}


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.losses, self.note = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), [], "new"

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        loss = (self.net(batch[0]) - batch[0][:, :2]).square().mean()
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("output", self.net(SAMPLES).mean(), batch_size=1)

    test_step = validation_step

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = "saved"

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]

    def configure_optimizers(self):
        biases, weights = ([it for name, it in self.named_parameters() if kind in name] for kind in ("bias", "weight"))
        optimizer = torch.optim.AdamW([{"params": biases, "weight_decay": 0}, {"params": weights}], 0.05)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def trainer_of(strategy, *callbacks, **options):
    L.seed_everything(0, verbose=False)
    options = {"max_epochs": 3, "enable_checkpointing": bool(callbacks), **QUIET, **options}
    return L.Trainer(strategy=STRATEGIES[strategy](), devices=2, plugins=Launched(), callbacks=[*callbacks], **options)


def fit(strategy, *callbacks, ckpt_path=None, size=4, **options):
    """The losses of this rank's batches, of which an epoch has 6."""
    trainer, module = trainer_of(strategy, *callbacks, **options), Module()
    trainer.fit(module, DataLoader(DATASET, size, shuffle=True), DataLoader(DATASET, 12), ckpt_path=ckpt_path)
    assert module.note == ("saved" if len(module.losses) < 18 else "new")
    return module.losses


def preempt(strategy, root, hook, step, **options):
    checkpoint = WaypostCheckpoint(root)
    with pytest.raises(SystemExit):
        fit(strategy, checkpoint, Preempt(checkpoint, hook, step), **options)


def _resumes_and_moves(rank, folder, strategy):
    root, own = folder / "run", ModelCheckpoint(folder / "own", "{step}", save_top_k=-1, every_n_train_steps=2)
    watching = LambdaCallback(on_train_end=lambda trainer, _: outputs.append(trainer.callback_metrics["output"].item()))
    outputs = []
    truth = fit(strategy, own, watching)
    preempt(strategy, root, "on_train_batch_end", 2)
    preempt(strategy, root, "on_validation_batch_end", 6)
    step = waypost.open(root).step
    assert 6 <= step < 18
    assert fit(strategy, WaypostCheckpoint(root)) == truth[step:]
    tester = trainer_of(strategy, WaypostCheckpoint(root))
    assert tester.test(Module(), DataLoader(DATASET, 24), ckpt_path="last", verbose=False) == [
        {"output": pytest.approx(outputs[0])}
    ]
    assert fit(strategy, WaypostCheckpoint(folder / "in"), ckpt_path=folder / "own/step=8.ckpt") == truth[8:]
    if rank == 0:
        waypost.convert(root, folder / "out.ckpt", to="lightning", step=12)
    torch.distributed.barrier()
    # Lightning's DeepSpeed strategy continues only its own folders.
    stock = "DDP" if "ZeRO" in strategy else strategy
    assert fit(stock, ckpt_path=folder / "out.ckpt") == pytest.approx(truth[12:], rel=1e-4)
    moved = fit(strategy, WaypostCheckpoint(folder / "moved"), ckpt_path=folder / "out.ckpt")
    assert moved == pytest.approx(truth[12:], rel=1e-4)


def _under_fsdp(rank, folder, strategy):
    def not_offloading(module, world_size, rank0_only=True):
        # Offloading to the CPU frees the tensors that are there already.
        configs = (config(rank0_only=rank0_only) for config in (FullStateDictConfig, FullOptimStateDictConfig))
        return FullyShardedDataParallel.state_dict_type(module, StateDictType.FULL_STATE_DICT, *configs)

    def copying(info, states, name, *arguments, unflatten=_optim_utils._unflatten_orig_param_states):
        # FSDP gathers each kind of slot into one buffer, and counts on a copy from the GPU.
        for state in states.values():
            state[name] = state[name].clone()
        unflatten(info, states, name, *arguments)

    _optim_utils._unflatten_orig_param_states = copying
    for package in (L.pytorch, L.fabric):
        package.strategies.fsdp._get_full_state_dict_context = not_offloading
    _resumes_and_moves(rank, folder, strategy)


def _under_deepspeed(rank, folder):
    set_up_deepspeed()
    for stage in (1, 2, 3):
        _resumes_and_moves(rank, folder / str(stage), f"ZeRO-{stage}")
    if rank == 0:
        waypost.convert(
            folder / "3/run", folder / "out.ckpt", to="lightning", step=12, settings={"layout": "deepspeed"}
        )
    torch.distributed.barrier()
    truth = pytest.approx(fit("ZeRO-2")[12:], rel=1e-4)
    assert fit("ZeRO-2 universal", ckpt_path=folder / "out.ckpt") == truth
    assert fit("ZeRO-1", WaypostCheckpoint(folder / "back"), ckpt_path=folder / "out.ckpt") == truth
    # DeepSpeed steps after batches 4, 8, 12 and 16, whatever the epochs' ends.
    truth = fit("ZeRO-2", accumulate_grad_batches=4)
    preempt("ZeRO-2", folder / "ragged", "on_train_epoch_end", 1, accumulate_grad_batches=4)
    assert fit("ZeRO-2", WaypostCheckpoint(folder / "ragged"), accumulate_grad_batches=4) == truth[8:]
    assert not fit("ZeRO-2", WaypostCheckpoint(folder / "ragged"), accumulate_grad_batches=4)
    # DeepSpeed's gradients are smaller by the accumulation than Lightning's own.
    own = ModelCheckpoint(folder / "halves", "{step}", save_top_k=-1)
    truth = torch.tensor(fit("ZeRO-2", own, WaypostCheckpoint(folder / "whole"), accumulate_grad_batches=2))
    sources = {"ZeRO-1": waypost.open(folder / "whole", step=3).url, "DDP": folder / "halves/step=3.ckpt"}
    for strategy, path in sources.items():
        own = ModelCheckpoint(folder / f"{strategy} files", "{step}", save_top_k=-1)
        losses = fit(strategy, own, WaypostCheckpoint(folder / strategy), ckpt_path=path, size=8)
        assert losses == pytest.approx(truth.view(-1, 2).mean(1)[3:].tolist(), rel=1e-4)
        path = folder / f"{strategy} files/step=6.ckpt"
        again = fit(strategy, WaypostCheckpoint(folder / f"{strategy} again"), ckpt_path=path, size=8)
        assert again == pytest.approx(losses[3:], rel=1e-4)
    if rank == 0:
        for layout, is_told in (("plain", True), ("deepspeed", False)):
            report = waypost.convert(folder / "whole", folder / layout, to="lightning", settings={"layout": layout})
            assert any("multiply the loss by 0.5" in note for note in report.notes) == is_told


def test_a_fit_under_deepspeed_resumes_and_moves_in_and_out(tmp_path):
    run_ranks(2, _under_deepspeed, tmp_path, timeout=280)


@pytest.mark.parametrize("strategy", ["FSDP1", "FSDP1 in folders", "FSDP2"])
def test_a_fit_under_fsdp_resumes_and_moves_in_and_out(tmp_path, strategy):
    run_ranks(2, _under_fsdp, tmp_path, strategy, timeout=280)
