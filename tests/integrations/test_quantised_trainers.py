"""Low-bit optimizers and the first step's refusal, under the adapters, whose frameworks wrap the optimizer."""

import accelerate
import lightning
import peft
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import waypost
from tests.checkpoint.test_first_step import Odd
from tests.integrations.test_quantised import OPTIMIZERS, WIDTH, build, eager, weights  # noqa: F401
from tests.integrations.tiny_models import llama
from waypost.integrations.accelerate import Checkpointer
from waypost.integrations.lightning import WaypostCheckpoint
from waypost.integrations.transformers import Trainer

INPUTS = torch.randn(24, WIDTH, generator=torch.Generator().manual_seed(0))


class Stop(Exception):
    pass


def begin(steps, step, stop):
    if step == stop:
        raise Stop
    steps.append(step)


def with_trainer(folder, steps, optimizer, *, stock=False, stop=None):
    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            begin(steps, state.global_step, stop)

    llama(hidden_size=128).save_pretrained(folder / "base")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    base = transformers.LlamaForCausalLM.from_pretrained(folder / "base", device_map="cpu", quantization_config=config)
    model = peft.get_peft_model(base, peft.LoraConfig(r=32, target_modules=["q_proj"]))
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder / "run", use_cpu=True, report_to=[], **settings)
    data = [{"input_ids": torch.arange(at, at + 8), "labels": torch.arange(at, at + 8)} for at in range(8)]
    optimizers = optimizer([parameter for parameter in model.parameters() if parameter.requires_grad]), None
    kind = transformers.Trainer if stock else Trainer
    kind(model, arguments, train_dataset=data, optimizers=optimizers, callbacks=[Watch()]).train()
    return weights({"model": model})


def with_accelerate(folder, steps, optimizer, *, stock=False, stop=None):
    accelerator, model = accelerate.Accelerator(cpu=True), build("int8")["model"]
    model, optimizer, loader = accelerator.prepare(model, optimizer(model[1].parameters()), DataLoader(INPUTS, 6))

    def train(step, batch):
        begin(steps, step, stop)
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()

    if stock:
        for step, batch in enumerate(loader):
            train(step, batch)
        return weights({"model": model})
    with Checkpointer(folder, accelerator, loader) as checkpointer:
        for step, batch in enumerate(checkpointer.loader, checkpointer.restore().step):
            train(step, batch)
            if step == 1:
                checkpointer.save(2)
    return weights({"model": model})


def with_lightning(folder, steps, optimizer, *, stock=False, stop=None):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            begin(steps, self.global_step, stop)
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return optimizer(self.model[1].parameters())

    module = Module()
    module.model = build("bnb int8")["model"]
    callbacks = [] if stock else [WaypostCheckpoint(folder, every_n_steps=2)]
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=callbacks, enable_checkpointing=not stock, **quiet
    ).fit(module, DataLoader(INPUTS, 6))
    return weights({"model": module})


@pytest.fixture(params=[with_trainer, with_accelerate, with_lightning])
def run(request):
    yield request.param
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("optimizer", ["8 bit", "bnb 8 bit"])
def test_a_quantised_run_ends_as_the_stock_one_never_stopped(tmp_path, run, optimizer):
    expected = run(tmp_path / "stock", [], OPTIMIZERS[optimizer], stock=True)
    with pytest.raises(Stop):
        run(tmp_path / "ours", [], OPTIMIZERS[optimizer], stop=3)
    assert run(tmp_path / "ours", steps := [], OPTIMIZERS[optimizer]) == expected
    assert steps[0] in (2, 3)


def test_what_cannot_be_saved_is_refused_in_the_first_step(tmp_path, run):
    with pytest.raises(waypost.StateError, match="odd cannot be stored"):
        run(tmp_path, steps := [], lambda parameters: Odd(parameters, len))
    assert steps == [0]
