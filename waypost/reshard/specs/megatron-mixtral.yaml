about: Megatron-core's GPT with experts on one rank, to and from Hugging Face's Mixtral with its experts fused
include: megatron-rotary

parameters:
  ffn: [moe_ffn_hidden_size, ffn_hidden_size, intermediate_size]
  rope_base:
    from: [rotary_base, rope_parameters.rope_theta, rope_theta]
    default: 1000000 if is_hf else null
    about: the base of the rotary frequencies
  epsilon:
    from: [norm_epsilon, layernorm_epsilon, rms_norm_eps]
    default: 1e-5 if is_hf else null
    about: the norms' epsilon

  experts: {from: [num_experts, num_local_experts], fixed: true}
  top_k: {from: [moe_router_topk, num_experts_per_tok], about: how many experts each token goes to}
  pre_softmax: {from: moe_router_pre_softmax, default: false}
  score_function: {from: moe_router_score_function, default: "'softmax'"}
  balancing: {from: moe_router_load_balancing_type, default: "'aux_loss'"}
  router_scale: {from: moe_router_topk_scaling_factor, default: 1}
  router_groups: [moe_router_group_topk, moe_router_topk_limited_devices]
  capacity: moe_expert_capacity_factor
  weighs_input: {from: moe_apply_probs_on_input, default: false}

require:
  - that: not is_hf or model_type == 'mixtral'
    otherwise: the model_type is not mixtral, and the same names may hide other arithmetic
  - that: not pre_softmax and score_function == 'softmax' and router_scale == 1
    otherwise: >-
      Mixtral weighs the chosen experts by their softmax alone, and this router does not (moe_router_pre_softmax,
      moe_router_score_function, moe_router_topk_scaling_factor)
  - that: "'sinkhorn' not in balancing and not known(router_groups) and not known(capacity) and not weighs_input"
    otherwise: Mixtral has no sinkhorn or group-limited routing, expert capacity or moe_apply_probs_on_input

numbers:
  expert: experts

config:
  stored:
    add_bias_linear: false
    num_experts: =experts
    moe_ffn_hidden_size: =ffn
    moe_router_topk: =top_k
    moe_router_pre_softmax: false
  whole:
    model_type: mixtral
    architectures: [MixtralForCausalLM]
    num_local_experts: =experts
    num_experts_per_tok: =top_k

rules:
  - stored: decoder.layers.{layer}.mlp.router.weight
    name: model.layers.{layer}.mlp.gate.weight
  - stored: decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc1.weight
    name: model.layers.{layer}.mlp.experts.gate_up_proj
    stack: expert
  - stored: decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc2.weight
    name: model.layers.{layer}.mlp.experts.down_proj
    stack: expert
