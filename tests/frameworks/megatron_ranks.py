"""Megatron-core on CPU: a GPT built from a checkpoint's args, as Megatron-LM's trainer builds it."""

import contextlib
import dataclasses
import functools
import os
import zlib
from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional


@functools.cache
def core():
    """Imported once what it asks of CUDA is answered by the CPU."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    import megatron.core.models.gpt.gpt_layer_specs

    from tests.frameworks import megatron_engine

    megatron_engine.install()
    ones = torch.ones
    torch.ones = lambda *sizes, device=None, **options: ones(*sizes, **options)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    type(megatron.core.tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_, **__: contextlib.nullcontext()
    megatron.core.transformer.moe.moe_utils.te_general_gemm = None  # left undefined without Transformer Engine
    # Each layout makes some twenty groups and never frees them, and every gloo group has a thread that polls.
    group_of = functools.cache(dist.new_group)
    megatron.core.parallel_state.create_group = lambda ranks, *_, **__: group_of(tuple(ranks))
    # Latent attention passes its sizes as only Transformer Engine's attention takes them. The local one needs neither.
    attention = megatron.core.transformer.dot_product_attention.DotProductAttention
    init = attention.__init__
    attention.__init__ = lambda *args, k_channels=None, v_channels=None, **options: init(*args, **options)
    return megatron.core


def build(args):
    """This rank's chunks of the model, and its folder's name."""
    mpu, gpt, given = core().parallel_state, core().models.gpt, vars(args)
    tp, pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    ep = given.get("expert_model_parallel_size", 1)
    vp, swiglu = given.get("virtual_pipeline_model_parallel_size"), given.get("swiglu", False)
    mpu.destroy_model_parallel()
    experts = {
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": given.get("expert_tensor_parallel_size"),
    }
    mpu.initialize_model_parallel(tp, pp, vp, **experts, create_gloo_process_groups=False)
    is_latent = given.get("multi_latent_attention", False)
    kind = core().transformer.MLATransformerConfig if is_latent else core().transformer.TransformerConfig
    options = {field.name: given[field.name] for field in dataclasses.fields(kind) if field.name in given}
    options |= {
        "num_query_groups": args.num_query_groups if given.get("group_query_attention", True) else None,
        "num_moe_experts": given.get("num_experts"),
        "layernorm_epsilon": given.get("norm_epsilon", 1e-5),
        "add_bias_linear": given.get("add_bias_linear", False),
        "gated_linear_unit": swiglu,
        "activation_func": functional.silu if swiglu else functional.gelu,
        "bias_activation_fusion": not swiglu and given.get("bias_gelu_fusion", True),
        "params_dtype": torch.float32,
        "pipeline_dtype": torch.float32,
        "bf16": False,
        "use_cpu_initialization": True,
        "perform_initialization": False,
    }
    config = kind(**options)
    has_engine = given.get("transformer_impl") == "transformer_engine"
    block_spec = gpt.gpt_layer_specs.get_gpt_decoder_block_spec
    chunks = [
        gpt.GPTModel(
            config,
            layers := block_spec(config, has_engine, config.normalization, vp_stage=chunk if vp else None),
            args.padded_vocab_size,
            given.get("max_position_embeddings", 8),
            pre_process=mpu.get_pipeline_model_parallel_rank() == 0 and not chunk,
            post_process=mpu.get_pipeline_model_parallel_rank() == pp - 1 and chunk == (vp or 1) - 1,
            parallel_output=False,
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=given.get("position_embedding_type", "rope"),
            rotary_base=given.get("rotary_base", 10000),
            rope_scaling=given.get("use_rope_scaling", False),
            rope_scaling_factor=given.get("rope_scaling_factor", 8.0),
            seq_len_interpolation_factor=given.get("rotary_seq_len_interpolation_factor"),
            vp_stage=chunk if vp else None,
            mtp_block_spec=config.mtp_num_layers and gpt.gpt_layer_specs.get_gpt_mtp_block_spec(config, layers, False),
        ).eval()
        for chunk in range(vp or 1)
    ]
    name = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02d}"
    name += f"_{mpu.get_pipeline_model_parallel_rank():03d}" if pp > 1 else ""
    name += f"_{mpu.get_expert_model_parallel_rank():03d}" if ep > 1 else ""
    return dict(zip([f"model{chunk}" for chunk in range(vp)] if vp else ["model"], chunks, strict=True)), name


@torch.no_grad()
def forward(chunks, tokens):
    """The logits, on the last stage."""
    mpu, (rows, length) = core().parallel_state, tokens.shape
    for chunk in chunks.values():
        if not chunk.pre_process:
            dist.recv(
                hidden := torch.empty(length, rows, chunk.config.hidden_size),
                mpu.get_pipeline_model_parallel_prev_rank(),
            )
            chunk.set_input_tensor(hidden)
        chunk.mtp_process, chunk.config.mtp_num_layers = False, None  # those layers only add a loss
        out = chunk(tokens, torch.arange(length).expand(rows, length), torch.ones(1, 1, length, length).triu(1).bool())
        if chunk.post_process:
            return out
        dist.send(out.contiguous(), mpu.get_pipeline_model_parallel_next_rank())
    return None


def load_and_run(rank, roots, tokens):
    """For each checkpoint, its logits after a strict load. A torch_dist one may be followed by args to load it at."""
    logits = {}
    for key in roots:
        root, changes = (Path(key[0]), dict(key[1:])) if isinstance(key, tuple) else (Path(key), {})
        latest = (root / "latest_checkpointed_iteration.txt").read_text().strip()
        folder = root / (latest if latest == "release" else f"iter_{int(latest):07d}")
        chunks = _load_torch_dist(folder, changes) if (folder / "common.pt").exists() else _load_rank_file(folder)
        logits[key if changes else str(root)] = forward(chunks, tokens)
    return logits


def _load_rank_file(folder):
    first = min(folder.glob("*/model_optim_rng.pt"))
    chunks, name = build(torch.load(first, weights_only=False, mmap=True)["args"])
    saved = torch.load(folder / name / "model_optim_rng.pt", weights_only=False)
    for key, chunk in chunks.items():
        assert saved[key].keys() == chunk.state_dict().keys()
        chunk.load_state_dict(saved[key], strict=True)
    return chunks


def _load_torch_dist(folder, changes):
    checkpointing = core().dist_checkpointing
    common = checkpointing.load_common_state_dict(folder)
    chunks, _ = build(Namespace(**vars(common["args"]) | changes))
    wanted = {key: chunk.sharded_state_dict(metadata=common.get("content_metadata")) for key, chunk in chunks.items()}
    # Nothing asks for an optimizer's moments here, as with --no-load-optim.
    strict = "raise_unexpected" if "named_optimizers" in common else "raise_all"
    saved = checkpointing.load(wanted, str(folder), strict=strict)
    for key, chunk in chunks.items():
        # megatron-core leaves this one out of what it saves and loads.
        unasked = dict.fromkeys(name for name in chunk.state_dict() if name.endswith("core_attention._extra_state"))
        chunk.load_state_dict(saved[key] | unasked, strict=True)
    return chunks


def make_and_save(rank, cases, folder, tokens):
    """For each of the args, the logits of a random model that Megatron lays out and saves."""
    logits = {}
    for case, args in cases.items():
        chunks, name = build(args)
        _randomise(chunks)
        root, state = Path(folder, case), {"args": args, "checkpoint_version": 3.0, "iteration": 7}
        if args.ckpt_format == "torch_dist":
            (root / "iter_0000007").mkdir(parents=True, exist_ok=True)
            dist.barrier()
            metadata = {"dp_cp_group": core().parallel_state.get_data_parallel_group(with_context_parallel=True)}
            state |= {key: chunk.sharded_state_dict(metadata=metadata) for key, chunk in chunks.items()}
            core().dist_checkpointing.save(state, str(root / "iter_0000007"))
        else:
            (root / "iter_0000007" / name).mkdir(parents=True, exist_ok=True)
            state |= {key: chunk.state_dict_for_save_checkpoint() for key, chunk in chunks.items()}
            if core().parallel_state.get_expert_data_parallel_rank() == 0:
                torch.save(state, root / "iter_0000007" / name / "model_optim_rng.pt")
        (root / "latest_checkpointed_iteration.txt").write_text("7")
        logits[case] = forward(chunks, tokens)
    return logits


def _randomise(chunks):
    """Replicas get the same values, and nothing else does."""
    mpu = core().parallel_state
    for key, chunk in chunks.items():
        biases = [(name, buffer) for name, buffer in chunk.named_buffers() if name.endswith("expert_bias")]
        for name, parameter in [*chunk.named_parameters(), *biases]:
            is_tied = chunk.share_embeddings_and_output_weights and ("word_emb" in name or "output_layer" in name)
            is_cut = any(
                part in name for part in ("word_emb", "output_layer", "qkv", "fc1", "fc2.weight", "proj.weight")
            )
            is_cut = is_cut and "layer_norm" not in name and not getattr(parameter, "is_duplicated", False)
            place = (
                "tie" if is_tied else (name, key, mpu.get_pipeline_model_parallel_rank()),
                is_cut and mpu.get_tensor_model_parallel_rank(),
                "local_experts" in name and mpu.get_expert_model_parallel_rank(),
            )
            generator = torch.Generator().manual_seed(zlib.crc32(repr(place).encode()))
            is_gain = name.endswith(("norm.weight", "norm_weight"))
            parameter.data = torch.randn(parameter.shape, generator=generator) * 0.3 + is_gain
