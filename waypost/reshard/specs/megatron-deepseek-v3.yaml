about: Megatron-core's GPT with latent attention on one rank, to and from Hugging Face's DeepSeek-V3 with fused experts
include: megatron-experts

parameters:
  from_megatron: {default: known(query_width)}
  # Accept the two differences in arithmetic that `require` names.
  inexact: {default: false}

  latent: {default: true}
  q_rank: {from: q_lora_rank, fixed: true}
  kv_rank: {from: kv_lora_rank, fixed: true}
  head_dim: {from: v_head_dim, fixed: true}
  rope_dim: {from: [qk_pos_emb_head_dim, qk_rope_head_dim], fixed: true}
  # In Megatron qk_head_dim leaves the rotary part out, and in a config.json it does not.
  qk_head_dim: {fixed: true}
  qk_nope_head_dim:
  plain_dim: {default: qk_head_dim if from_megatron else qk_nope_head_dim}
  latent_norms: {from: qk_layernorm, fixed: true, default: true}
  attention_bias: {default: false}
  has_window: {default: false}
  # Megatron's latent attention always takes the rotary rows as pairs.
  pairs: {from: rope_interleave, default: true}

  rope_type: {default: "'yarn'"}
  scalings: {default: "['default', 'yarn']"}
  yarn_factor:
    from: rotary_scaling_factor
    default: 1 if rope_type == 'rope' else null if not is_hf else hf_factor if hf_scaling == 'yarn' else 1
    about: the factor of its YaRN, which is 1 for none
  stretched: {default: known(yarn_factor) and yarn_factor != 1}
  scaling: {default: "'yarn' if stretched and rope_type == 'yarn' else 'default'"}
  factor: {default: yarn_factor * 1.0 if scaling == 'yarn' else null}
  hf_all_dim: {from: [rope_parameters.mscale_all_dim, rope_scaling.mscale_all_dim], default: 0}
  mscale_all_dim: {default: hf_all_dim if is_hf else null}
  hf_mscale: {from: [rope_parameters.mscale, rope_scaling.mscale], default: 0}
  # transformers ignores mscale unless both are given.
  mscale: {default: null if not is_hf else hf_mscale if mscale_all_dim != 0 else 1}
  hf_fast: {from: [rope_parameters.beta_fast, rope_scaling.beta_fast], default: 32}
  hf_slow: {from: [rope_parameters.beta_slow, rope_scaling.beta_slow], default: 1}
  beta_fast: {default: 32 if has_args else hf_fast}
  beta_slow: {default: 1 if has_args else hf_slow}
  hf_context: [rope_parameters.original_max_position_embeddings, rope_scaling.original_max_position_embeddings]
  # Where the args lack it, Megatron takes 4096 or max_position_embeddings, depending on its release.
  first_context:
    from: original_max_position_embeddings
    default: hf_context if known(hf_context) else context if not from_megatron or context == 4096 else null
  attention_factor: [rope_parameters.attention_factor, rope_scaling.attention_factor]
  truncate: {from: [rope_parameters.truncate, rope_scaling.truncate], default: true}
  # A value that is never known, by which `=?` leaves a key out.
  nothing: {default: null}

  n_shared_experts:
  shared_ffn:
    from: moe_shared_expert_intermediate_size
    fixed: true
    default: null if from_megatron else n_shared_experts * expert_ffn
  shared_gate: {from: moe_shared_expert_gate, fixed: true, default: false}
  expert_bias: {from: moe_router_enable_expert_bias, fixed: true, default: true}
  score_function: {from: [moe_router_score_function, scoring_func], default: "'sigmoid'"}
  topk_method: {default: "'noaux_tc'"}
  norm_topk_prob:
  routed_scaling_factor:
  router_scale:
    from: moe_router_topk_scaling_factor
    default: 1 if has_args else routed_scaling_factor
    about: the factor of the routed experts' weights
  n_group:
  topk_group:
  expert_groups:
    from: moe_router_num_groups
    default: 1 if has_args else n_group
    about: how many groups the experts form
  chosen_groups:
    from: moe_router_group_topk
    default: expert_groups if has_args else topk_group
    about: how many of those groups each token may use
  limited: {default: chosen_groups != expert_groups}
  # If every group is chosen their number changes nothing, so that of a config.json is as good as 1.
  free_groups: {default: n_group if known(n_group) and known(topk_group) and n_group == topk_group else 1}
  mtp_layers: {from: num_nextn_predict_layers, default: 0}

require:
  - that: not is_hf or model_type == 'deepseek_v3'
    otherwise: the model_type is not deepseek_v3, and the same names may hide other arithmetic
  - that: known(experts) and (not known(dense_layers) or len(dense_layers) < layers)
    otherwise: no layer has experts, and latent attention is converted only as DeepSeek-V3 has it
  - that: not known(dense_layers) or dense_layers == [] or dense_layers[-1] == len(dense_layers) - 1
    otherwise: the dense layers of DeepSeek-V3 are its first ones (moe_layer_freq)
  - that: known(shared_ffn) and shared_ffn > 0 and shared_ffn % expert_ffn == 0 and not shared_gate
    otherwise: DeepSeek-V3 has shared experts with no gate, which are as wide as a whole number of routed ones
  - that: score_function == 'sigmoid' and expert_bias and topk_method == 'noaux_tc'
    otherwise: DeepSeek-V3 routes by sigmoid scores and an expert bias, and this router does not
  - that: not known(norm_topk_prob) or not known(top_k) or norm_topk_prob == (top_k > 1)
    otherwise: Megatron normalises sigmoid scores exactly if a token goes to several experts
  - that: inexact or not known(limited) or not limited or not known(top_k) or top_k // chosen_groups == 2
    otherwise: >-
      transformers ranks a group by its two best experts and Megatron by top_k // chosen_groups of them, so some
      tokens would go to other experts; --set inexact=true accepts that
  - that: inexact or not known(epsilon) or epsilon == 1e-6
    otherwise: >-
      the two norms inside the attention have an epsilon of 1e-6 in transformers and the model's own in Megatron, so
      the logits would differ; --set inexact=true accepts that
  - that: latent_norms and groups == heads and not attention_bias and not interleaved and not known(window)
    otherwise: >-
      latent attention is converted with its norms (qk_layernorm), a key for each head, and no attention_bias,
      rotary_interleaved or window
  - that: hf_scaling in scalings and not known(attention_factor) and truncate
    otherwise: the only rope scaling of Megatron's latent attention is YaRN, with no attention_factor or truncate
  - that: not stretched or known(mscale_all_dim) and (scaling != 'yarn' or known(mscale) and known(first_context))
    otherwise: >-
      the settings of YaRN are not all recorded; give --config, or --set those of mscale, mscale_all_dim and
      first_context (the original context) that the args lack
  - that: scaling != 'yarn' or (mscale == 1 if mscale_all_dim == 0 else mscale != 0)
    otherwise: where only one of mscale and mscale_all_dim is given, Megatron and transformers scale differently
  - that: not stretched or scaling == 'yarn' or mscale_all_dim == 0
    otherwise: Megatron scales this attention as for YaRN although its rope_type is rope, and transformers cannot

config:
  stored:
    multi_latent_attention: true
    qk_layernorm: true
    q_lora_rank: =q_rank if known(q_rank) else null
    kv_lora_rank: =kv_rank
    qk_head_dim: =plain_dim
    qk_pos_emb_head_dim: =rope_dim
    v_head_dim: =head_dim
    rope_type: ="yarn" if scaling == 'yarn' else "rope"
    rotary_scaling_factor: =yarn_factor * 1.0 if rope_type == 'yarn' else 1.0
    original_max_position_embeddings: =? first_context if scaling == 'yarn' else nothing
    beta_fast: =beta_fast * 1.0
    beta_slow: =beta_slow * 1.0
    mscale: =mscale * 1.0 if scaling == 'yarn' else 1.0
    mscale_all_dim: =mscale_all_dim * 1.0 if scaling == 'yarn' else 0.0
    moe_shared_expert_intermediate_size: =shared_ffn
    moe_router_enable_expert_bias: true
    moe_router_dtype: fp32
    moe_router_topk_scaling_factor: =router_scale * 1.0
    moe_router_num_groups: =expert_groups if limited else null
    moe_router_group_topk: =chosen_groups if limited else null
  whole:
    model_type: deepseek_v3
    architectures: [DeepseekV3ForCausalLM]
    q_lora_rank: =q_rank if known(q_rank) else null
    kv_lora_rank: =kv_rank
    qk_nope_head_dim: =plain_dim
    qk_rope_head_dim: =rope_dim
    head_dim: =rope_dim
    v_head_dim: =head_dim
    rope_interleave: =pairs
    rope_scaling:
      rope_type: ="yarn" if yarn_factor != 1 and rope_type == 'yarn' else "default"
      factor: =? factor
      original_max_position_embeddings: =? first_context if scaling == 'yarn' else nothing
      beta_fast: =? beta_fast * 1.0 if scaling == 'yarn' else nothing
      beta_slow: =? beta_slow * 1.0 if scaling == 'yarn' else nothing
      mscale: =? mscale * 1.0 if scaling == 'yarn' else nothing
      mscale_all_dim: =? mscale_all_dim * 1.0 if scaling == 'yarn' else nothing
    first_k_dense_replace: =len(dense_layers)
    n_routed_experts: =experts
    moe_intermediate_size: =expert_ffn
    n_shared_experts: =shared_ffn / expert_ffn
    norm_topk_prob: =top_k > 1
    routed_scaling_factor: =router_scale * 1.0
    n_group: =expert_groups if limited else free_groups
    topk_group: =chosen_groups if limited else free_groups
    num_nextn_predict_layers: =mtp_layers

rules:
  - stored: decoder.layers.{layer}.self_attention.linear_q_proj.weight
    name: model.layers.{layer}.self_attn.q_proj.weight
    when: not known(q_rank)
    <<: &rotary_queries {rotary: null if pairs else heads, rotary_rows: rope_dim}
  - stored: decoder.layers.{layer}.self_attention.linear_q_down_proj.weight
    name: model.layers.{layer}.self_attn.q_a_proj.weight
    when: known(q_rank)
  - stored: decoder.layers.{layer}.self_attention.q_layernorm.weight
    name: model.layers.{layer}.self_attn.q_a_layernorm.weight
    when: known(q_rank)
  - stored: decoder.layers.{layer}.self_attention.linear_q_up_proj.weight
    name: model.layers.{layer}.self_attn.q_b_proj.weight
    when: known(q_rank)
    <<: *rotary_queries
  - stored: decoder.layers.{layer}.self_attention.linear_kv_down_proj.weight
    name: model.layers.{layer}.self_attn.kv_a_proj_with_mqa.weight
    rotary: null if pairs else 1
    rotary_rows: rope_dim
  - stored: decoder.layers.{layer}.self_attention.kv_layernorm.weight
    name: model.layers.{layer}.self_attn.kv_a_layernorm.weight
  - stored: decoder.layers.{layer}.self_attention.linear_kv_up_proj.weight
    name: model.layers.{layer}.self_attn.kv_b_proj.weight
  - stored: decoder.layers.{layer}.mlp.router.expert_bias
    name: model.layers.{layer}.mlp.gate.e_score_correction_bias
    some_layers: true
