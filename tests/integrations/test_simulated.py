"""The adapters in their real frameworks on the simulated device, where every copy in the background comes late."""

import contextlib
import functools
import threading
from typing import NamedTuple

import lightning as L
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader

from tests.integrations.frameworks import whole
from tests.integrations.lightning_fits import QUIET, Strike, crash
from tests.ranks import run_ranks
from tests.simulated import device
from tests.simulated.saving import warnings_from_now
from waypost.checkpoint.save import stager
from waypost.checkpoint.save.capturer import Capturer
from waypost.checkpoint.save.tensors import freeze
from waypost.integrations.accelerate import Checkpointer
from waypost.integrations.dcp import Store
from waypost.integrations.lightning import WaypostCheckpoint
from waypost.integrations.transformers import Trainer

WIDTH = 140  # a square weight is just large enough to be copied in the background
SAMPLES = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(1))
# Each run is stopped after this many steps, and then resumed.
STOP, STEPS = 4, 6

_held = []


def copy_now():
    """Let the copies that are held run, after all that the program has queued."""
    torch.cuda.synchronize()
    while _held:
        frozen = _held.pop(0)
        frozen.may_start.set()
        assert frozen.has_ended.wait(60)


def hold_copies():
    """Hold the copies until the program waits for them, so that any earlier write tears the checkpoint."""
    real_hold, real_stage = freeze.FrozenTensors.hold, stager.stage

    def hold(frozen, *arguments):
        real_hold(frozen, *arguments)
        frozen.may_start, frozen.has_ended = threading.Event(), threading.Event()
        if frozen.blocked_by:
            frozen.may_start.set()
        else:
            _held.append(frozen)

    def stage(frozen, *arguments):
        frozen.may_start.wait()
        try:
            real_stage(frozen, *arguments)
        finally:
            frozen.has_ended.set()

    def after_the_copies(real):
        return lambda *arguments, **options: (copy_now(), real(*arguments, **options))[1]

    def copy(capturer, *arguments, is_probe, real=Capturer.copy):
        """The guard waits for a probe."""
        copy_now()
        handle = real(capturer, *arguments, is_probe=is_probe)
        if is_probe:
            copy_now()
        return handle

    Capturer.copy = copy
    freeze.FrozenTensors.hold, stager.stage = hold, stage
    Capturer.fence, Capturer.save = after_the_copies(Capturer.fence), after_the_copies(Capturer.save)


class Net(L.LightningModule):
    """A model whose dropout draws from the device's generator. Under Lightning the batch `skipped` returns no loss."""

    def __init__(self, skipped=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.skipped = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2)), skipped

    def forward(self, inputs, labels=None):
        assert inputs.is_cuda
        return {"loss": self.net(inputs).float().square().mean()}

    def training_step(self, batch, number):
        return None if number == self.skipped else self(batch)["loss"]

    def validation_step(self, batch):
        copy_now()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Shrinking(Net):
    def on_train_epoch_start(self):
        self.trainer.checkpoint_callback.fence()
        self.net[0].weight.data.mul_(0.9)


def lightning(root, stops, *, model=Net, averages=True, **options):
    checkpoint = WaypostCheckpoint(root, every_n_steps=2)
    callbacks = [checkpoint, *[EMAWeightAveraging(decay=0.5)] * averages, *[Strike(STOP + 1, crash)] * stops]
    trainer = L.Trainer(callbacks=callbacks, max_steps=STEPS, **QUIET | {"accelerator": "cuda"}, devices=[0], **options)
    trainer.fit(model := model(), DataLoader(SAMPLES, 2, shuffle=True), DataLoader(SAMPLES, 8))
    return checkpoint.restored.step, whole(model)


class Stopping(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == STOP:
            crash()


def trainer(root, stops):
    best = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    args = transformers.TrainingArguments(
        str(root), max_steps=STEPS, per_device_train_batch_size=2, fp16=True, disable_tqdm=True, **best
    )
    data = [{"inputs": sample, "labels": 0} for sample in SAMPLES]
    running = Trainer(model := Net(), args, train_dataset=data, eval_dataset=data[:2], callbacks=[Stopping] * stops)
    running.train()
    return running.checkpointer.stats.last_restore.step, (whole(model), running.accelerator.scaler.state_dict())


def accelerate(root, stops):
    accelerator, model = Accelerator(mixed_precision="fp16"), Net()
    loader = DataLoader(SAMPLES[:STEPS], shuffle=True, pin_memory=True)
    model, optimizer, loader = accelerator.prepare(model, model.configure_optimizers(), loader)
    with Checkpointer(root, accelerator, loader) as checkpointer:
        began = checkpointer.restore().step
        for step, batch in enumerate(checkpointer.loader, began + 1):
            optimizer.zero_grad()
            accelerator.backward(model(batch)["loss"] * (1e6 if step == 3 else 1))
            optimizer.step()
            if step % 2 == 0:
                checkpointer.save(step)
            if stops and step == STOP:
                crash()
    return began, (whole(model), accelerator.scaler.state_dict())


def distributed_checkpoint(root, stops):
    model = Net().cuda().eval()
    optimizer = model.configure_optimizers()
    with Store(root) as store:
        if began := max(store.steps(), default=0):
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.load(state, storage_reader=store.reader())
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        for step in range(began + 1, (STOP if stops else STEPS) + 1):
            model(SAMPLES[step].cuda())["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            pending = dcp.async_save(state, storage_writer=store.writer(step))
            model.net[0].weight.data.mul_(0.9 if step == 2 else 1)
            copy_now()
            pending.result()
    return began, whole(model)


RUNS = {
    "Accelerate": accelerate,
    "Trainer": trainer,
    "DCP": distributed_checkpoint,
    "Lightning validates an average amid accumulation": functools.partial(
        lightning, accumulate_grad_batches=2, val_check_interval=1
    ),
    "Lightning updates an average after a skipped step": functools.partial(
        lightning, model=functools.partial(Net, skipped=2), precision="16-mixed"
    ),
    "Lightning's hook fences and writes": functools.partial(lightning, model=Shrinking, averages=False),
}


class Outcome(NamedTuple):
    began: int
    is_identical: bool
    complaints: list


def run_all(rank, folder):
    """Run all adapters in one process, because importing the frameworks takes longer than the runs."""
    device.install()
    hold_copies()
    freeze._MAX_CLONED_BYTES = 0
    outcomes, warnings = {}, warnings_from_now()
    for number, (name, run) in enumerate(RUNS.items()):
        warnings.clear()
        _, truth = run(folder / f"straight-{number}", False)
        with contextlib.suppress(InterruptedError):
            run(folder / f"stopped-{number}", True)
        began, result = run(folder / f"stopped-{number}", False)
        complaints = [text for text in warnings if "a save failed" in text or "holds up training" in text]
        outcomes[name] = Outcome(began, result == truth, complaints)
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_ranks(0, run_all, tmp_path_factory.mktemp("simulated"), timeout=300)[0]


@pytest.mark.parametrize("name", RUNS)
def test_no_save_tears_or_blocks_and_a_resumed_run_is_identical(outcomes, name):
    assert outcomes[name] == Outcome(STOP, True, [])
