about: TorchTitan's Qwen3, dense or with experts, to and from transformers' Qwen3 and Qwen3-MoE
include: torchtitan-common

parameters:
  # The name of one of TorchTitan's own models, which stands for its settings.
  flavor: {layout: true}
  flavor_width:
    layout: true
    default: >-
      256 if flavor in ['debugmodel', 'debugmodel_moe'] else 1024 if flavor == '0.6B'
      else 2048 if flavor in ['1.7B', '30B-A3B'] else 2560 if flavor == '4B'
      else 4096 if flavor in ['8B', '235B-A22B'] else 5120 if flavor in ['14B', '32B'] else null
  moe: {default: known(experts_shape) or (known(hf_type) and hf_type == 'qwen3_moe')}
  head_dim: {fixed: true, default: q_norm_size}
  n_heads: {from: [n_heads, num_attention_heads], fixed: true, default: q_rows // q_norm_size}
  n_kv_heads: {from: [n_kv_heads, num_key_value_heads], fixed: true, default: kv_rows // q_norm_size}
  rope_theta:
    from: [rope_theta, rope_parameters.rope_theta]
    about: the base of the rotary frequencies, 1000000 in most of Qwen3
    # That flavor has 5000000 in 0.4 and 1000000 in 0.5, whose checkpoints look alike.
    default: 10000.0 if known(hf_type) else null if flavor == '235B-A22B' else 1000000.0
  norm_eps:
    from: [norm_eps, rms_norm_eps]
    about: the norms' epsilon; for one of TorchTitan's own models, --set flavor=8B or the like gives it all
    default: 1.0e-6 if known(hf_type) or known(flavor) else null
  top_k:
    from: [top_k, num_experts_per_tok]
    about: the number of experts for each token, 8 in Qwen3
    default: 8 if known(hf_type) or known(flavor) or not moe else null
  route_norm:
    from: [route_norm, norm_topk_prob]
    about: whether the chosen experts' scores are scaled to add up to 1, as in Qwen3
    default: false if known(hf_type) or not moe else true if known(flavor) else null
  max_seq_len: [max_seq_len, max_position_embeddings]
  use_sliding_window: {default: false}
  # Whether the bias that balances the experts' load is kept. One that is all zeros changes nothing.
  expert_bias: {default: not bias_is_zero, layout: true}
  experts: {default: "'grouped'", layout: true}

  # What the tensors show.
  embedding_shape: {layout: true}
  experts_shape: {layout: true}
  bias_is_zero: {default: false, layout: true}

require:
  - that: not known(hf_type) or hf_type == ('qwen3_moe' if moe else 'qwen3')
    otherwise: the config's model_type is not qwen3, or qwen3_moe for a model with experts
  - that: known(q_norm_size) or not known(q_rows)
    otherwise: the model does not norm its queries and keys, as every Qwen3 does; for a Llama give --spec torchtitan-llama
  - that: not known(q_rows) or (q_rows == n_heads * q_norm_size and kv_rows == n_kv_heads * q_norm_size)
    otherwise: the counts of heads do not fit the tensors; check --set and --config
  - that: not use_sliding_window
    otherwise: the config has a sliding window, which TorchTitan's Qwen3 lacks
  - that: experts in ['grouped', 'routed', 'fused']
    otherwise: experts is one of grouped, routed and fused
  - that: not known(flavor) or known(flavor_width)
    otherwise: flavor is one of debugmodel, debugmodel_moe, 0.6B, 1.7B, 4B, 8B, 14B, 32B, 30B-A3B and 235B-A22B
  - that: not known(flavor) or not known(embedding_shape) or embedding_shape[1] == flavor_width
    otherwise: the checkpoint is not as wide as that flavor

config:
  whole:
    model_type: = 'qwen3_moe' if moe else 'qwen3'
    architectures: = ['Qwen3MoeForCausalLM' if moe else 'Qwen3ForCausalLM']
    head_dim: = head_dim
    rms_norm_eps: = norm_eps
    rope_theta: = rope_theta * 1.0
    max_position_embeddings: =? max_seq_len
    # A dense model has none of these four.
    num_experts: =? experts_shape[0]
    moe_intermediate_size: =? experts_shape[2]
    num_experts_per_tok: = top_k if moe else null
    norm_topk_prob: = route_norm if moe else null

rules:
  - stored: layers.{layer}.attention.{norm:q_norm|k_norm}.weight
    name: model.layers.{layer}.self_attn.{norm}.weight

  - stored: layers.{layer}.moe.router.gate.weight
    name: model.layers.{layer}.mlp.gate.weight
    when: moe and experts != 'fused'
  - stored: layers.{layer}.feed_forward.router.gate.weight
    name: model.layers.{layer}.mlp.gate.weight
    when: moe and experts == 'fused'

  - stored: ["layers.{layer}.moe.experts.w1", "layers.{layer}.moe.experts.w3"]
    name: model.layers.{layer}.mlp.experts.gate_up_proj
    fuse: {axis: 1}
    when: moe and experts == 'grouped'
  - stored: layers.{layer}.moe.experts.w2
    name: model.layers.{layer}.mlp.experts.down_proj
    when: moe and experts == 'grouped'
  - stored:
      - layers.{layer}.moe.routed_experts.inner_experts.w1_EFD
      - layers.{layer}.moe.routed_experts.inner_experts.w3_EFD
    name: model.layers.{layer}.mlp.experts.gate_up_proj
    fuse: {axis: 1}
    when: moe and experts == 'routed'
  - stored: layers.{layer}.moe.routed_experts.inner_experts.w2_EDF
    name: model.layers.{layer}.mlp.experts.down_proj
    when: moe and experts == 'routed'
  - stored: layers.{layer}.feed_forward.routed_experts.w13.weight
    name: model.layers.{layer}.mlp.experts.gate_up_proj
    flatten: {axis: 1, size: 2}
    when: moe and experts == 'fused'
  - stored: layers.{layer}.feed_forward.routed_experts.w2.weight
    name: model.layers.{layer}.mlp.experts.down_proj
    when: moe and experts == 'fused'

  # transformers' Qwen3-MoE has no such bias, so it takes the name that the same bias has in DeepSeek-V3.
  - stored: layers.{layer}.moe.expert_bias
    name: model.layers.{layer}.mlp.gate.e_score_correction_bias
    when: expert_bias and experts == 'grouped'
    optional: true
  - stored: layers.{layer}.moe.expert_bias_E
    name: model.layers.{layer}.mlp.gate.e_score_correction_bias
    when: expert_bias and experts == 'routed'
    optional: true
  - stored: layers.{layer}.feed_forward.expert_bias_E
    name: model.layers.{layer}.mlp.gate.e_score_correction_bias
    when: expert_bias and experts == 'fused'
    optional: true
  - stored: layers.{layer}.{bias:moe.expert_bias|moe.expert_bias_E|feed_forward.expert_bias_E}
    name: model.layers.{layer}.mlp.gate.e_score_correction_bias
    when: not expert_bias
    drop: true
