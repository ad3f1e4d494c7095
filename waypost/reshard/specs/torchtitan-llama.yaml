about: TorchTitan's and Meta's Llama, whose rotary rows come in pairs, to and from transformers' Llama

parameters:
  n_heads: {from: [n_heads, num_attention_heads], fixed: true, about: the number of query heads}
  n_kv_heads:
    from: [n_kv_heads, num_key_value_heads]
    fixed: true
    about: the number of key-value heads
    default: n_heads if known(config_file) else null
  # Known only from a params.json or a config.json, in which a key that is left out has its usual value.
  config_file: [multiple_of, model_type]
  hf_type: model_type
  model_type: {default: "'llama'"}
  n_layers: {from: [n_layers, num_hidden_layers], fixed: true}
  hidden_act: {default: "'silu'"}
  dim: [dim, hidden_size]
  tied: {from: [tie_word_embeddings, enable_weight_tying], default: false}
  norm_eps:
    from: [norm_eps, rms_norm_eps]
    about: the norms' epsilon, 1e-5 in Llama 2 and 3
    default: 1.0e-6 if known(hf_type) else null
  max_seq_len: {from: [max_seq_len, max_position_embeddings], default: 131072 if use_scaled_rope else null}
  rope_theta:
    from: [rope_theta, rope_parameters.rope_theta]
    about: the base of the rotary frequencies, 500000 in Llama 3
    default: 10000.0 if known(hf_type) else null
  rope_type: [rope_scaling.rope_type, rope_scaling.type, rope_parameters.rope_type]
  use_scaled_rope:
    about: whether the rotary frequencies are scaled, as from Llama 3.1 on
    default: true if known(scaling_factor) else false if known(config_file) else null
  scaling_factor:
    from: [scaling_factor, rope_scaling.factor, rope_parameters.factor]
    about: of the rotary frequencies, if use_scaled_rope; 8 in Llama 3.1, 32 in 3.2
  # These three are constants of Llama 3's scaling.
  low_freq_factor:
    from: [rope_scaling.low_freq_factor, rope_parameters.low_freq_factor]
    default: 1.0 if use_scaled_rope else null
  high_freq_factor:
    from: [rope_scaling.high_freq_factor, rope_parameters.high_freq_factor]
    default: 4.0 if use_scaled_rope else null
  original_max_position_embeddings:
    from: [rope_scaling.original_max_position_embeddings, rope_parameters.original_max_position_embeddings]
    default: 8192 if use_scaled_rope else null
  # TorchTitan's releases differ in these names. All are read; these say which are written.
  qkv: {default: "'attention'", layout: true}
  head: {default: "'output'", layout: true}

require:
  - that: model_type in ['llama', 'mistral']
    otherwise: the config's model_type is not llama, and other models compute other things with the same names
  - that: hidden_act in ['silu', 'swish']
    otherwise: the config's hidden_act is not silu, which is all that this Llama has
  - that: qkv in ['attention', 'qkv_linear', 'fused'] and head in ['output', 'lm_head']
    otherwise: qkv is one of attention, qkv_linear and fused, and head is output or lm_head

numbers:
  layer: n_layers

# `--to hf` takes the sizes that are not given here from the tensors.
config:
  whole:
    model_type: llama
    architectures: [LlamaForCausalLM]
    hidden_act: silu
    hidden_size: =? dim
    num_hidden_layers: =? n_layers
    num_attention_heads: = n_heads
    num_key_value_heads: = n_kv_heads
    rms_norm_eps: = norm_eps
    tie_word_embeddings: = tied
    max_position_embeddings: =? max_seq_len
    rope_theta: = rope_theta * 1.0
    rope_scaling:
      rope_type: = rope_type if known(rope_type) else 'llama3' if use_scaled_rope and scaling_factor else 'default'
      factor: =? scaling_factor * 1.0
      low_freq_factor: =? low_freq_factor * 1.0
      high_freq_factor: =? high_freq_factor * 1.0
      original_max_position_embeddings: =? original_max_position_embeddings

rules:
  - stored: tok_embeddings.weight
    name: model.embed_tokens.weight
  - stored: norm.weight
    name: model.norm.weight
  - stored: layers.{layer}.attention_norm.weight
    name: model.layers.{layer}.input_layernorm.weight
  - stored: layers.{layer}.ffn_norm.weight
    name: model.layers.{layer}.post_attention_layernorm.weight
  - stored: layers.{layer}.feed_forward.w1.weight
    name: model.layers.{layer}.mlp.gate_proj.weight
  - stored: layers.{layer}.feed_forward.w2.weight
    name: model.layers.{layer}.mlp.down_proj.weight
  - stored: layers.{layer}.feed_forward.w3.weight
    name: model.layers.{layer}.mlp.up_proj.weight
  - stored: layers.{layer}.attention.wo.weight
    name: model.layers.{layer}.self_attn.o_proj.weight

  - stored: layers.{layer}.attention.wq.weight
    name: model.layers.{layer}.self_attn.q_proj.weight
    rotary: n_heads
    when: qkv == 'attention'
    optional: true
  - stored: layers.{layer}.attention.wk.weight
    name: model.layers.{layer}.self_attn.k_proj.weight
    rotary: n_kv_heads
    when: qkv == 'attention'
    optional: true
  - stored: layers.{layer}.attention.wv.weight
    name: model.layers.{layer}.self_attn.v_proj.weight
    when: qkv == 'attention'
    optional: true

  - stored: layers.{layer}.attention.qkv_linear.wq.weight
    name: model.layers.{layer}.self_attn.q_proj.weight
    rotary: n_heads
    when: qkv != 'fused'
    optional: true
  - stored: layers.{layer}.attention.qkv_linear.wk.weight
    name: model.layers.{layer}.self_attn.k_proj.weight
    rotary: n_kv_heads
    when: qkv != 'fused'
    optional: true
  - stored: layers.{layer}.attention.qkv_linear.wv.weight
    name: model.layers.{layer}.self_attn.v_proj.weight
    when: qkv != 'fused'
    optional: true

  - stored: layers.{layer}.attention.qkv_linear.wqkv.weight
    name:
      - model.layers.{layer}.self_attn.q_proj.weight
      - model.layers.{layer}.self_attn.k_proj.weight
      - model.layers.{layer}.self_attn.v_proj.weight
    fuse:
      sections: [n_heads, n_kv_heads, n_kv_heads]
      groups: n_kv_heads
    rotary: [n_heads, n_kv_heads, null]
    optional: true

  - stored: output.weight
    name: lm_head.weight
    tie: model.embed_tokens.weight
    when: tied and head == 'output'
  - stored: lm_head.weight
    tie: model.embed_tokens.weight
    when: tied and head == 'lm_head'
  - stored: output.weight
    name: lm_head.weight
    when: not tied and head == 'output'
    optional: true
  - stored: lm_head.weight
    when: not tied
    optional: true

  - stored: "{buffer:freqs_cis|rope.freqs}"
    drop: true
