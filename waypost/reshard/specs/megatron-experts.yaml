about: Megatron-core's GPT with experts, which the specs for Mixtral, Qwen3-MoE and DeepSeek-V3 include
include: megatron-rotary

parameters:
  experts: {from: [num_experts, n_routed_experts, num_local_experts], fixed: true}
  expert_ffn: {from: [moe_ffn_hidden_size, moe_intermediate_size], fixed: true}
  # The numbers of the layers that have no experts.
  dense_layers: {fixed: true}
  megatron_ffn: ffn_hidden_size
  hf_ffn: intermediate_size
  # With no dense layer this size is of no tensor, so a config.json that has another is not wrong.
  ffn:
    default: >-
      megatron_ffn if known(megatron_ffn) and (not known(hf_ffn) or known(dense_layers) and dense_layers != [])
      else hf_ffn if known(hf_ffn) else expert_ffn
  shared_ffn: {from: moe_shared_expert_intermediate_size, fixed: true}

  top_k: {from: [moe_router_topk, num_experts_per_tok], about: how many experts each token goes to}
  pre_softmax: {from: moe_router_pre_softmax, default: false}
  score_function: {from: moe_router_score_function, default: "'softmax'"}
  router_scale: {from: moe_router_topk_scaling_factor, default: 1}
  chosen_groups: moe_router_group_topk
  chosen_devices: moe_router_topk_limited_devices
  balancing: {from: moe_router_load_balancing_type, default: "'aux_loss'"}
  capacity: moe_expert_capacity_factor
  weighs_input: {from: moe_apply_probs_on_input, default: false}

require:
  - that: "'sinkhorn' not in balancing and not known(chosen_devices) and not known(capacity) and not weighs_input"
    otherwise: >-
      Mixtral, Qwen3-MoE and DeepSeek-V3 have no sinkhorn or device-limited routing, expert capacity or
      moe_apply_probs_on_input

numbers:
  expert: experts

config:
  stored:
    add_bias_linear: false
    num_experts: =experts
    moe_ffn_hidden_size: =expert_ffn
    dense_layers: =? dense_layers
    moe_router_topk: =top_k
    moe_router_pre_softmax: =pre_softmax
    moe_router_score_function: =score_function
  whole:
    num_experts_per_tok: =top_k

rules:
  - stored: decoder.layers.{layer}.mlp.router.weight
    name: model.layers.{layer}.mlp.gate.weight
    some_layers: true
  - stored: decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc1.weight
    name: model.layers.{layer}.mlp.experts.gate_up_proj
    stack: expert
    some_layers: true
  - stored: decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc2.weight
    name: model.layers.{layer}.mlp.experts.down_proj
    stack: expert
    some_layers: true
  - stored: decoder.layers.{layer}.{mlp:mlp|mlp.shared_experts}.linear_fc1.weight
    name:
      - model.layers.{layer}.{mlp}.gate_proj.weight
      - model.layers.{layer}.{mlp}.up_proj.weight
    some_layers: true
    optional: true
  - stored: decoder.layers.{layer}.{mlp:mlp|mlp.shared_experts}.linear_fc2.weight
    name: model.layers.{layer}.{mlp}.down_proj.weight
    some_layers: true
    optional: true
