about: Megatron-core's GPT with rotary positions and RMSNorm but for its MLP, which the specs that include it add
include: megatron-common

parameters:
  # The attention is multi-latent (MLA), and the including spec has its rules.
  latent: {default: false}
  positions: {default: "'rope'"}
  rope_base:
    from: [rotary_base, rope_parameters.rope_theta, rope_theta]
    default: 10000 if is_hf else null
    about: the base of the rotary frequencies
  rope_share: {from: [rotary_percent, rope_parameters.partial_rotary_factor, partial_rotary_factor], default: 1}
  interleaved: {from: rotary_interleaved, fixed: true, default: false}
  no_rope_freq:
  llama3_scaling: {from: use_rope_scaling, default: false}
  # It was always 8 in the releases that have no arg for it.
  llama3_factor: {from: rope_scaling_factor, default: 8.0 if has_args else null}
  linear_factor: rotary_seq_len_interpolation_factor
  hf_scaling: {from: [rope_parameters.rope_type, rope_scaling.rope_type, rope_scaling.type], default: "'default'"}
  hf_factor: [rope_parameters.factor, rope_scaling.factor]
  scalings: {default: "['default', 'linear', 'llama3']"}
  scaling:
    default: >-
      'llama3' if llama3_scaling else 'linear' if known(linear_factor)
      else 'default' if known(saved_positions) else hf_scaling
  factor:
    default: >-
      null if scaling == 'default' else llama3_factor if llama3_scaling
      else linear_factor if known(linear_factor) else hf_factor
  low_factor:
    from: [rope_parameters.low_freq_factor, rope_scaling.low_freq_factor]
    default: 1.0 if scaling == 'llama3' else null
  high_factor:
    from: [rope_parameters.high_freq_factor, rope_scaling.high_freq_factor]
    default: 4.0 if scaling == 'llama3' else null
  first_context:
    from: [rope_parameters.original_max_position_embeddings, rope_scaling.original_max_position_embeddings]
    default: 8192 if scaling == 'llama3' else null

  normalization: {default: "'RMSNorm'"}
  gated: {from: gated_linear_unit, fixed: true, default: true}
  glu_offset: {from: glu_linear_offset, default: 0}
  activation: {from: [activation_func, hidden_act], default: "'silu'"}

  window_skips: window_attn_skip_freq
  sliding_window:
  layer_types:
  has_window: {default: true}
  # Megatron counts the tokens before each one, and Hugging Face counts that one too.
  window:
    default: >-
      window_size[0] + 1 if known(window_size)
      else sliding_window if has_window and not known(saved_positions) else null

require:
  - that: (saved_positions if known(saved_positions) else 'rope' if is_hf else positions) == 'rope'
    otherwise: the positions are not rotary (position_embedding_type)
  - that: rope_share == 1 and not known(no_rope_freq)
    otherwise: only a part of each head or of the layers is rotary (rotary_percent, no_rope_freq)
  - that: scaling in scalings and not (llama3_scaling and known(linear_factor))
    otherwise: of the kinds of rope scaling, only linear and llama3 exist on both sides
  - that: scaling == 'default' or known(factor)
    otherwise: the factor of the rope scaling is not recorded; give --set llama3_factor=N, or linear_factor
  - that: scaling != 'llama3' or [low_factor, high_factor, first_context] == [1, 4, 8192]
    otherwise: Megatron's llama3 rope scaling has the frequency factors 1 and 4, and an original context of 8192
  - that: normalization == 'RMSNorm'
    otherwise: the norms are not RMSNorm
  - that: >-
      gated and glu_offset == 0 and not known(clamp)
      and (swiglu if known(swiglu) else activation in ['silu', 'swish', 'torch.nn.functional.silu'])
    otherwise: the activation is not plain SwiGLU
  - that: not known(window_size) or window_size[1] == 0 and not known(window_skips)
    otherwise: the sliding window (window_size) looks ahead, or is in only some layers
  - that: not known(layer_types) or ('full_attention' if known(window) else 'sliding_attention') not in layer_types
    otherwise: the sliding window is in only some layers (layer_types)

numbers:
  layer: layers

config:
  stored:
    normalization: RMSNorm
    swiglu: true
    position_embedding_type: rope
    rotary_base: =rope_base
    rotary_percent: 1.0
    rotary_interleaved: =interleaved
    use_rope_scaling: =scaling == 'llama3'
    rope_scaling_factor: =factor if scaling == 'llama3' else 8.0
    rotary_seq_len_interpolation_factor: =factor if scaling == 'linear' else null
    window_size: =[window - 1, 0] if known(window) else null
  whole:
    num_hidden_layers: =layers
    hidden_size: =hidden
    intermediate_size: =ffn
    num_attention_heads: =heads
    num_key_value_heads: =groups
    head_dim: =head_dim
    max_position_embeddings: =? context
    hidden_act: silu
    rms_norm_eps: =epsilon
    sliding_window: =window if known(window) else null
    rope_theta: =rope_base
    rope_scaling:
      rope_type: =scaling
      factor: =? factor
      low_freq_factor: =? low_factor
      high_freq_factor: =? high_factor
      original_max_position_embeddings: =? first_context

rules:
  - stored: embedding.word_embeddings.weight
    name: model.embed_tokens.weight
    pad: {size: vocab, to: padded_vocab}
  - stored: decoder.layers.{layer}.input_layernorm.weight
    name: model.layers.{layer}.input_layernorm.weight
  # Each group has its query heads, then its key, then its value.
  - stored: decoder.layers.{layer}.self_attention.linear_qkv.weight
    name:
      - model.layers.{layer}.self_attn.q_proj.weight
      - model.layers.{layer}.self_attn.k_proj.weight
      - model.layers.{layer}.self_attn.v_proj.weight
    when: not latent
    fuse: {sections: [heads, groups, groups], groups: groups}
    rotary: "[heads, groups, null] if interleaved else null"
  - stored: decoder.layers.{layer}.self_attention.linear_proj.weight
    name: model.layers.{layer}.self_attn.o_proj.weight
  - stored: decoder.layers.{layer}.pre_mlp_layernorm.weight
    name: model.layers.{layer}.post_attention_layernorm.weight
  - stored: decoder.final_layernorm.weight
    name: model.norm.weight
  - stored: null
    name: lm_head.weight
    when: not untied
    tie: model.embed_tokens.weight
  - stored: model.layers.{layer}.self_attn.rotary_emb.inv_freq
    drop: true
