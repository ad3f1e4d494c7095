about: Megatron-core's GPT with experts on one rank, to and from Hugging Face's Qwen3-MoE with its experts fused
include: megatron-experts

parameters:
  # A softmax over the chosen experts is the softmax over all of them, normalised afterwards.
  norm_topk_prob: {default: false}
  pre_softmax: {from: moe_router_pre_softmax, default: is_hf and not has_args and not norm_topk_prob}
  has_window: {default: false}
  use_sliding_window: {default: false}
  attention_bias: {default: false}

require:
  - that: not is_hf or model_type == 'qwen3_moe'
    otherwise: the model_type is not qwen3_moe, and the same names may hide other arithmetic
  - that: score_function == 'softmax' and router_scale == 1 and not known(chosen_groups)
    otherwise: >-
      Qwen3-MoE weighs the best experts by a softmax alone, and this router does not (moe_router_score_function,
      moe_router_topk_scaling_factor, moe_router_group_topk)
  - that: not known(shared_ffn)
    otherwise: Qwen3-MoE has no shared experts
  - that: not attention_bias
    otherwise: Megatron has biases in all linear layers or in none, and attention_bias gives the MLP none
  - that: not use_sliding_window and not known(window)
    otherwise: a sliding window is converted only for mistral, which has it in every layer

config:
  stored:
    qk_layernorm: true
    moe_shared_expert_intermediate_size: null
  whole:
    model_type: qwen3_moe
    architectures: [Qwen3MoeForCausalLM]
    num_experts: =experts
    moe_intermediate_size: =expert_ffn
    mlp_only_layers: =dense_layers
    norm_topk_prob: =not pre_softmax

rules:
  - stored: decoder.layers.{layer}.self_attention.{part:q|k}_layernorm.weight
    name: model.layers.{layer}.self_attn.{part}_norm.weight
    rotary: 1 if interleaved else null
