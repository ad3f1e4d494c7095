"""The real TorchTitan on CPU ranks under FSDP2: its models, optimizers, schedulers and checkpoint manager.

Only kernels are replaced: attention by SDPA, and the experts' matrix products run in float32. Each function here runs
in a new process, since it imports the release that it is given.
"""

import inspect
import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional

from tests.reshard import torchtitan_cases as cases
from tests.reshard.hf_cases import TOKENS, randomised


def _import_release(release):
    # These look for triton themselves, and must not find the stand-in.
    import_module("torch._dynamo")
    import_module("torch._inductor.compile_fx")
    import_module("torch.nn.attention.flex_attention")
    sys.path.insert(0, str(Path(os.environ.get("WAYPOST_TORCHTITAN", f"{sys.prefix}/torchtitan")) / release))
    # TorchTitan imports these for GPU kernels, metrics and pipelines, none of which runs here.
    unused = ["torch.utils.tensorboard", *(["triton", "triton.language"] if release < "0.4" else [])]
    sys.modules.update({name: MagicMock() for name in unused})
    if release >= "0.4":
        pipelining = import_module("torch.distributed.pipelining")
        pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = MagicMock
    if release == "0.5.0":
        sys.modules["torchtitan.models.common.attn_gym"] = MagicMock()  # the kernels of linear attention
        torch.optim.preserve_state_dtype_on_load = nullcontext  # of a later torch, and needless in float32
    for family in ("llama3", "qwen3"):
        _titan(f"models.{family}")
    if release == "0.3.0":
        _titan("overrides.fused_swiglu").silu_and_mul_op = lambda gate, up, *_: functional.silu(gate) * up
        _titan("overrides.fused_swiglu")._fused_silu_and_mul = lambda gate, up: functional.silu(gate) * up
    for name in unused:
        del sys.modules[name]
    torch.Tensor.bfloat16 = lambda tensor: tensor
    histc = torch.histc  # which counts integers only on a GPU
    torch.histc = lambda values, **options: histc(values.float(), **options).to(values.dtype)


def _titan(module):
    return import_module(f"torchtitan.{module}")


def _call(function, **offered):
    """Call a function with the arguments that it takes in this release."""
    return function(**{key: offered[key] for key in inspect.signature(function).parameters if key in offered})


def _sdpa(q, k, v, scale=None, **_):
    q, k, v = (tensor.transpose(-3, -2) for tensor in (q, k, v))
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return mixed.transpose(-3, -2)


def flavor_config(release, family, flavor):
    package = _titan(f"models.{family}")
    if release == "0.2.2":
        return getattr(package, f"{family}_args")[flavor]
    if release == "0.3.0":
        return package.model_registry(flavor).model
    flavors = _titan(f"models.{family}.flavors")
    return flavors.build_model_config(flavor, parallelism=flavors.ParallelismConfig(), attn_backend="flex")


def _tiny_config(release, name):
    """The config of TorchTitan's debug model, at our sizes."""
    family, is_moe = "llama3" if "llama" in name else "qwen3", "moe" in name
    config = flavor_config(release, family, "debugmodel_moe" if is_moe else "debugmodel")
    head = cases.WIDTH // cases.HEADS if family == "llama3" else cases.QWEN_HEAD_WIDTH
    sizes = {"dim": cases.WIDTH, "n_layers": cases.LAYERS, "n_heads": cases.HEADS, "n_kv_heads": cases.GROUPS}
    experts = {"num_experts": cases.EXPERTS, "top_k": cases.TOP_K}
    if release == "0.2.2":
        config = replace(config, **sizes, vocab_size=cases.VOCABULARY, rope_theta=cases.THETA)
        if family == "llama3":
            return replace(config, ffn_dim_multiplier=0.5, multiple_of=cases.HIDDEN)
        moe = replace(config.moe_args, **experts, use_grouped_mm=False)
        widths = {"head_dim": head, "hidden_dim": cases.HIDDEN, "moe_inter_dim": cases.EXPERT_HIDDEN}
        return replace(config, **widths, moe_args=moe, enable_weight_tying="tied" in name)
    builders = _titan(f"models.{family}" + ("" if release == "0.3.0" else ".flavors"))
    layers = _call(
        getattr(builders, f"_build_{family}{'_moe' * is_moe}_layers"),
        **sizes,
        **experts,
        head_dim=head,
        hidden_dim=cases.HIDDEN,
        moe_hidden_dim=cases.EXPERT_HIDDEN,
        rope=replace(config.layers[0].attention.rope, dim=head, theta=cases.THETA),
        attn_backend="flex",
        moe_comm_backend="standard",
        fuse_qkv="unfused" not in name,
        enable_sp=False,
        enable_ep=False,
    )
    for layer in layers:
        if is_moe and release >= "0.4":
            layer.feed_forward.router.aux_loss = None  # transformers' loss would have another
        if "balanced" in name:
            layer.moe.load_balance_coeff = 0.1  # so that two steps change which experts are chosen
        if "swiglu" in name and is_moe:
            routed = layer.moe.routed_experts
            fused = _titan("overrides.fused_swiglu").FusedGroupedExperts.Config
            routed.inner_experts = fused(dim=cases.WIDTH, hidden_dim=cases.EXPERT_HIDDEN, num_experts=cases.EXPERTS)
        elif "swiglu" in name:
            layer.feed_forward = _titan("overrides.fused_swiglu").fused_swiglu(layer.feed_forward)
    return replace(
        config,
        dim=cases.WIDTH,
        vocab_size=cases.VOCABULARY,
        layers=layers,
        enable_weight_tying="tied" in name,
        norm=replace(config.norm, normalized_shape=cases.WIDTH),
        tok_embeddings=replace(config.tok_embeddings, num_embeddings=cases.VOCABULARY, embedding_dim=cases.WIDTH),
        lm_head=replace(config.lm_head, in_features=cases.WIDTH, out_features=cases.VOCABULARY),
    )


class _Values:
    """The trainer's own state, and from 0.4 on the data loader's, under the keys that TorchTitan gives them."""

    def __init__(self, **values):
        self.values = values

    def state_dict(self):
        return dict(self.values)

    def load_state_dict(self, values):
        self.values = dict(values)


class Run:
    def __init__(self, release, name, folder, **checkpoint):
        self.release, self.config = release, _tiny_config(release, name)
        self.family = "llama3" if "llama" in name else "qwen3"
        self.model = self._model()
        self.optimizers, self.schedulers = self._optimizers()
        if "balanced" in name:
            no_meshes = SimpleNamespace(get_optional_mesh=lambda _: None, ep_enabled=False, tp=1)
            _titan("components.optimizer").register_moe_load_balancing_hook(self.optimizers, [self.model], no_meshes)
        self.train_state = _Values(step=0, ntokens_seen=0)
        self.manager = self._manager(name, {"enable": True, "folder": str(folder), "interval": 1} | checkpoint)

    def _model(self):
        if self.release == "0.2.2":
            model = _titan(f"models.{self.family}").get_train_spec().model_cls(self.config)
        else:
            model = self.config.build()
        randomised(model).train()
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for layer in model.layers.values():
            if self.release != "0.2.2":
                layer.attention.inner_attention.forward = _sdpa
            fully_shard(layer, mesh=mesh, shard_placement_fn=lambda weight: Shard(int(weight.ndim == 3)))
        return fully_shard(model, mesh=mesh)

    def _optimizers(self):
        schedule = {"warmup_steps": 0, "decay_ratio": 0.0}
        if self.release == "0.2.2":
            jobs, options = _titan("config.job_config"), dict(cases.ADAMW)
            options["beta1"], options["beta2"] = options.pop("betas")
            optimizers = _titan("components.optimizer").build_optimizers([self.model], jobs.Optimizer(**options), None)
            build = _titan("components.lr_scheduler").build_lr_schedulers
            return optimizers, build(optimizers, jobs.LRScheduler(**schedule), cases.TOTAL_STEPS)
        if self.release == "0.3.0":
            optim = _titan("components.optimizer")
            config = optim.default_adamw(**cases.ADAMW)
        else:
            optim = _titan("components.optim")
            config = optim.OptimizersContainer.Config(optimizers=[optim.AdamW.Config(pattern=".*", **cases.ADAMW)])
        optimizers = config.build(model_parts=[self.model])
        schedulers = optim.LRSchedulersContainer.Config(**schedule)
        return optimizers, schedulers.build(optimizers=optimizers, training_steps=cases.TOTAL_STEPS)

    def _manager(self, name, options):
        rank, ranks, ema = dist.get_rank(), dist.get_world_size(), None
        if self.release < "0.4":
            loader = _titan("components.dataloader").ParallelAwareDataloader(range(8), rank, ranks)
        else:
            loader = _Values(version=1, dp_world_size=ranks, **{f"dp_rank_{rank}": {"next_index": 0}})
        if "ema" in name:
            module = _titan("components.optim.ema")
            ema = module.EMA.Config(decays=[0.5]).build(model_parts=[self.model])
        module = _titan("components.checkpoint" if self.release == "0.2.2" else "components.checkpointer.dcp")
        kind = _titan("config.job_config").Checkpoint if self.release == "0.2.2" else module.CheckpointManager.Config
        config = _call(kind, **options, keep_latest_k=0)
        return _call(
            module.CheckpointManager,
            config=config,
            checkpoint_config=config,
            model_parts=[self.model],
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            dataloader=loader,
            ema=ema,
            states={"train_state": self.train_state},
            extra_states={"train_state": self.train_state, "dataloader": loader},
            sd_adapter=None,
        )

    def _forward(self):
        positions = torch.arange(TOKENS.shape[1])
        if self.release >= "0.4":
            return self.model(TOKENS[0], positions=positions)[None]
        return self.model(TOKENS, positions=positions[None])

    @torch.no_grad()
    def logits(self):
        logits = self._forward().clone()
        self.model.reshard()
        return logits

    def logits_without_bias(self):
        biases = {layer.moe: layer.moe.expert_bias_E for layer in self.model.layers.values()}
        for moe, bias in biases.items():
            moe.expert_bias_E = torch.zeros_like(bias)
        logits = self.logits()
        for moe, bias in biases.items():
            moe.expert_bias_E = bias
        return logits

    def step(self):
        """Every rank has the same batch, so the mean of their gradients is that of one."""
        cases.train(self.optimizers, self._forward())
        self.schedulers.step()
        self.train_state.values["step"] += 1

    def exported(self):
        """The weights under the names of a Hugging Face folder, by TorchTitan's own adapter."""
        inner = ".model" if self.release == "0.2.2" else ""
        module = _titan(f"models.{self.family}{inner}.state_dict_adapter")
        adapter = getattr(module, f"{self.family.capitalize()}StateDictAdapter")(self.config, None)
        state = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in self.model.state_dict().items()}
        return {name: tensor.detach().contiguous().clone() for name, tensor in adapter.to_hf(state).items()}


def train_and_save(_, release, names, folder):
    """Train each model, and save it in `folder/MODEL/step-2`. Returns its logits then and after one more step."""
    _import_release(release)
    logits = {}
    for name in names:
        run = Run(release, name, Path(folder) / name)
        for _ in range(cases.STEP):
            run.step()
        run.manager.save(cases.STEP)
        logits[name] = run.logits()
        if "balanced" in name:
            logits[f"{name}/unbiased"] = run.logits_without_bias()
        run.step()
        logits[f"{name}/next"] = run.logits()
    return logits


def load_and_train(_, release, jobs):
    """Load each job's folder with its checkpoint options, and take one step."""
    _import_release(release)
    results = {}
    for job, (name, folder, options) in jobs.items():
        run = Run(release, name, folder, **options)
        for parameter in run.model.parameters():
            parameter.data.zero_()
        assert run.manager.load()
        found = {"logits": run.logits(), "step": run.train_state.values["step"]}
        found["last_epoch"] = run.schedulers.schedulers[0].last_epoch
        run.step()
        results[job] = found | {"next": run.exported(), "next_logits": run.logits()}
    return results


def describe_flavors(_, release):
    """For each of the release's models: the sizes that its tensors would show, and its settings."""
    _import_release(release)
    llamas = ["debugmodel", "8B", "70B", "405B", *(["1B", "3B"] if release > "0.2.2" else [])]
    qwens = ["debugmodel", "debugmodel_moe", "0.6B", "1.7B", "4B", "8B", "14B", "32B", "30B-A3B", "235B-A22B"]
    found = {("llama", flavor): _described(release, "llama3", flavor) for flavor in llamas}
    return found | {("qwen3", flavor): _described(release, "qwen3", flavor) for flavor in qwens}


def _described(release, family, flavor):
    config = flavor_config(release, family, flavor)
    if release == "0.2.2":
        heads, theta, eps = config, config.rope_theta, config.norm_eps
        router = config.moe_args if getattr(config, "moe_enabled", False) else None
        scaling = getattr(config, "rope_scaling_args", None)
    else:
        heads, layer = config.layers[0].attention, config.layers[0]
        theta, eps = heads.rope.theta, layer.attention_norm.eps
        router = getattr(getattr(layer, "moe", None) or layer.feed_forward, "router", None)
        scaling = heads.rope.scaling if release >= "0.5" else heads.rope
    head, groups = getattr(heads, "head_dim", None) or config.dim // heads.n_heads, heads.n_kv_heads or heads.n_heads
    shown = {"q_rows": heads.n_heads * head, "kv_rows": groups * head}
    settings = {"n_heads": heads.n_heads, "n_kv_heads": groups, "rope_theta": theta, "norm_eps": eps}
    if family == "llama3":
        settings["scaling_factor"] = scaling.factor if release >= "0.5" else scaling.scaling_factor
        constants = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        return shown, settings | {name: getattr(scaling, name) for name in constants}
    shown |= {"q_norm_size": head, "embedding_shape": [config.vocab_size, config.dim]}
    if router is not None:
        shown["experts_shape"] = [router.num_experts, config.dim, 1]
        settings |= {"top_k": router.top_k, "route_norm": router.route_norm}
    return shown, settings
