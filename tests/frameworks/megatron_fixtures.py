"""Makes Megatron's part of tests/fixtures/more_foreign again: `python -m tests.frameworks.megatron_fixtures`.

The models, their state dicts, the torch_dist files and the logits are megatron-core's own. It has no per-rank writer
and no args, so those follow Megatron-LM's trainer. The case with Transformer Engine has stand-ins for its modules.
"""

import os
import shutil
from argparse import Namespace

from safetensors.torch import save_file

from tests.frameworks.megatron_ranks import load_and_run, make_and_save
from tests.ranks import run_ranks
from tests.reshard.cases import checkpoint_of
from tests.reshard.megatron_cases import MORE, TOKENS

_SHARED = {
    "num_layers": 2,
    "hidden_size": 8,
    "ffn_hidden_size": 6,
    "num_attention_heads": 4,
    "group_query_attention": True,
    "num_query_groups": 2,
    "kv_channels": 4,
    "vocab_size": 53,
    "padded_vocab_size": 56,
    "make_vocab_size_divisible_by": 4,
    "max_position_embeddings": 8,
    "normalization": "RMSNorm",
    "norm_epsilon": 0.01,
    "swiglu": True,
    "position_embedding_type": "rope",
    "rotary_base": 50,
    "untie_embeddings_and_output_weights": True,
    "tensor_model_parallel_size": 2,
    "pipeline_model_parallel_size": 2,
    "ckpt_format": "torch",
}
_EXPERTS = {"num_experts": 4, "moe_router_topk": 2, "expert_model_parallel_size": 2, "pipeline_model_parallel_size": 1}
_QWEN3_MOE = _EXPERTS | {"qk_layernorm": True, "moe_ffn_hidden_size": 2, "moe_layer_freq": [1, 0]}
_DEEPSEEK = _EXPERTS | {
    "norm_epsilon": 1e-6,
    "multi_latent_attention": True,
    "group_query_attention": False,
    "qk_layernorm": True,
    "q_lora_rank": 14,
    "kv_lora_rank": 10,
    "qk_head_dim": 2,
    "qk_pos_emb_head_dim": 6,
    "v_head_dim": 3,
    "kv_channels": 3,
    "rope_type": "yarn",
    "rotary_scaling_factor": 40,
    "original_max_position_embeddings": 64,
    "max_position_embeddings": 2560,
    "mscale": 0.7,
    "mscale_all_dim": 1.3,
    "moe_layer_freq": [0, 1],
    "num_experts": 6,
    "moe_ffn_hidden_size": 2,
    "moe_shared_expert_intermediate_size": 4,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_num_groups": 2,
    "moe_router_group_topk": 1,
    "moe_router_topk_scaling_factor": 2.5,
}
_ONE_EXPERT_RANK = {"expert_model_parallel_size": 1}
_DIFFERENCES = {
    "megatron_gpt2_interleaved": {
        "num_layers": 4,
        "virtual_pipeline_model_parallel_size": 2,
        "group_query_attention": False,
        "num_query_groups": 1,
        "kv_channels": 2,
        "normalization": "LayerNorm",
        "swiglu": False,
        "bias_gelu_fusion": True,
        "add_bias_linear": True,
        "position_embedding_type": "learned_absolute",
        "untie_embeddings_and_output_weights": False,
    },
    "megatron_qk_norm_uneven": {
        "num_layers": 3,
        "num_layers_in_first_pipeline_stage": 1,
        "qk_layernorm": True,
        "rotary_interleaved": True,
    },
    "megatron_experts": _EXPERTS,
    "megatron_experts_torch_dist": _EXPERTS | {"ckpt_format": "torch_dist"},
    "megatron_qwen3_moe": _QWEN3_MOE | _ONE_EXPERT_RANK | {"moe_router_pre_softmax": True},
    "megatron_deepseek": _DEEPSEEK,
    "megatron_deepseek_torch_dist": _DEEPSEEK | {"ckpt_format": "torch_dist", "q_lora_rank": None},
    "megatron_deepseek_engine": _DEEPSEEK | _ONE_EXPERT_RANK | {"transformer_impl": "transformer_engine"},
}
CASES = {case: Namespace(**_SHARED | own) for case, own in _DIFFERENCES.items()}


def make_all(rank, folder):
    fixture = checkpoint_of("megatron_tp_pp_per_rank")
    logits = {"megatron_tp_pp_per_rank": load_and_run(rank, [fixture], TOKENS)[str(fixture)]}
    return logits | make_and_save(rank, CASES, folder, TOKENS)


def main():
    from tests.frameworks.megatron_fixtures import make_all  # by a name that the ranks can import

    for case in CASES:
        shutil.rmtree(MORE / case, ignore_errors=True)
    logits = run_ranks(4, make_all, os.path.relpath(MORE), timeout=280)[-1]  # the files record the path
    save_file({case: found.contiguous() for case, found in logits.items()}, MORE / "megatron_logits.safetensors")


if __name__ == "__main__":
    main()
