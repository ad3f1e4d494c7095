"""Rank programs that build, save and load with verl's own FSDP engine and checkpoint manager, on CPU."""

import sys
from contextlib import nullcontext

import torch
import transformers
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform

from tests.reshard.verl_ranks import draws, gathered


class Cpu(PlatformCUDA):
    """verl has no platform without an accelerator, but it can be given one."""

    device_name = "cpu"
    device_module = torch.cpu

    def current_device(self):
        return torch.device("cpu")


# Before the engine is imported, since that asks for the device's name.
set_platform(Cpu())
torch.cpu.empty_cache = lambda: None
# verl does without these, and asks for other releases of them.
sys.modules.update(trl=None, megatron=None)

import verl.utils.model  # noqa: E402
from verl.model_merger.base_model_merger import ModelMergerConfig  # noqa: E402
from verl.model_merger.fsdp_model_merger import FSDPModelMerger  # noqa: E402
from verl.trainer.config import CheckpointConfig  # noqa: E402
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig  # noqa: E402
from verl.workers.engine.fsdp import transformer_impl  # noqa: E402

# verl builds the model on the meta device on most ranks, in a way that newer releases of transformers refuse.
transformer_impl.get_init_weight_context_manager = lambda **_: nullcontext
# torch refuses to broadcast the first weights on CPU, though gloo can.
torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states = lambda _: None

STEPS = 3


def load_critic(local_path, torch_dtype, model_config, **_):
    """The class that verl loads, without the FlashAttention that it insists on."""
    return transformers.AutoModelForTokenClassification.from_pretrained(
        local_path, dtype=torch_dtype, config=model_config
    )


verl.utils.model.load_valuehead_model = load_critic


def engine_of(base, lora_rank=0, model_type="language_model", checkpoint=None, **fsdp):
    torch.manual_seed(0)
    model = HFModelConfig(
        path=str(base),
        model_type=model_type,
        lora_rank=lora_rank,
        lora_alpha=12,
        use_remove_padding=False,
        enable_gradient_checkpointing=False,
        override_config={"attn_implementation": "eager"},
    )
    settings = {"mixed_precision": {"param_dtype": "fp32"}, "use_torch_compile": False, "use_remove_padding": False}
    optimizer = FSDPOptimizerConfig(lr=1e-2, total_training_steps=10, lr_warmup_steps=2, lr_scheduler_type="cosine")
    engine = transformer_impl.FSDPEngine(
        model, FSDPEngineConfig(**settings | fsdp), optimizer, CheckpointConfig(**checkpoint or {})
    )
    engine.initialize()
    torch.manual_seed(1 + torch.distributed.get_rank())
    return engine


def step(engine):
    """Every rank has the same batch, so the mean of the gradients does not depend on the world size."""
    tokens = torch.randint(31, (3, 6), generator=torch.Generator().manual_seed(engine.lr_scheduler.last_epoch))
    (engine.module(input_ids=tokens, use_cache=False).logits.float() - 1).square().mean().backward()
    engine.optimizer.step()
    engine.optimizer.zero_grad()
    engine.lr_scheduler.step()


def go_on(engine):
    found = {"now": gathered(engine.module, engine.optimizer), "random": draws()}
    step(engine)
    step(engine)
    return found | {"later": gathered(engine.module, engine.optimizer), "rate": engine.lr_scheduler.get_last_lr()}


def train(_, base, folder, options):
    engine = engine_of(base, **options)
    for _ in range(STEPS):
        step(engine)
    engine.checkpoint_manager.save_checkpoint(str(folder), global_step=STEPS)
    return go_on(engine)


def resume(_, base, folder, options):
    engine = engine_of(base, **options)
    engine.checkpoint_manager.load_checkpoint(str(folder))
    return go_on(engine)


def merge(_, folder, target):
    paths = {"local_dir": str(folder), "target_dir": str(target), "hf_model_config_path": str(folder / "huggingface")}
    FSDPModelMerger(ModelMergerConfig(operation="merge", backend="fsdp", **paths)).merge_and_save()
