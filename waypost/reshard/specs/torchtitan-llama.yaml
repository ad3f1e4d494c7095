about: TorchTitan's and Meta's Llama, whose rotary rows come in pairs, to and from transformers' Llama
include: torchtitan-common

parameters:
  paired: {default: true}
  # The name of one of TorchTitan's own models, which stands for its settings.
  flavor: {layout: true}
  flavor_heads:
    layout: true
    default: >-
      16 if flavor == 'debugmodel' else 32 if flavor in ['1B', '8B'] else 24 if flavor == '3B'
      else 64 if flavor == '70B' else 128 if flavor == '405B' else null
  flavor_head_size:
    layout: true
    default: 16 if flavor == 'debugmodel' else 64 if flavor == '1B' else 128
  n_heads:
    from: [n_heads, num_attention_heads]
    fixed: true
    about: the number of query heads; for one of TorchTitan's own models, --set flavor=8B or the like gives it all
    default: flavor_heads
  n_kv_heads:
    from: [n_kv_heads, num_key_value_heads]
    fixed: true
    default: max(n_heads * kv_rows // q_rows, 1) if known(q_rows) else n_heads if known(config_file) else null
  # Known only from a params.json or a config.json, in which a key that is left out has its usual value.
  config_file: [multiple_of, model_type]
  model_type: {default: "'llama'"}
  norm_eps:
    from: [norm_eps, rms_norm_eps]
    about: the norms' epsilon, 1e-5 in Llama 2 and 3
    default: 1.0e-6 if known(hf_type) else 1.0e-5 if known(flavor) else null
  max_seq_len: {from: [max_seq_len, max_position_embeddings], default: 131072 if use_scaled_rope else null}
  rope_theta:
    from: [rope_theta, rope_parameters.rope_theta]
    about: the base of the rotary frequencies, 500000 in Llama 3
    default: 10000.0 if known(hf_type) else 500000.0 if known(flavor) else null
  rope_type: [rope_scaling.rope_type, rope_scaling.type, rope_parameters.rope_type]
  use_scaled_rope:
    about: whether the rotary frequencies are scaled, as from Llama 3.1 on
    default: true if known(scaling_factor) else false if known(config_file) else null
  scaling_factor:
    from: [scaling_factor, rope_scaling.factor, rope_parameters.factor]
    about: of the rotary frequencies, if use_scaled_rope; 8 in Llama 3.1, 32 in 3.2
    # TorchTitan's 1B and 3B have 8 in 0.3, and 32 from 0.4 on, which is also when the feed-forward was fused.
    default: null if known(hf_type) else 32 if flavor in ['1B', '3B'] and ffn == 'fused' else 8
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

require:
  - that: model_type in ['llama', 'mistral']
    otherwise: the config's model_type is not llama, and other models compute other things with the same names
  - that: not known(q_norm_size)
    otherwise: the model norms its queries and keys, which no Llama does; for a Qwen3 give --spec torchtitan-qwen3
  - that: not known(flavor) or known(flavor_heads)
    otherwise: flavor is one of debugmodel, 1B, 3B, 8B, 70B and 405B
  - that: not known(flavor) or not known(q_rows) or q_rows == flavor_heads * flavor_head_size
    otherwise: the checkpoint is not as wide as that flavor

config:
  whole:
    model_type: llama
    architectures: [LlamaForCausalLM]
    rms_norm_eps: = norm_eps
    max_position_embeddings: =? max_seq_len
    rope_theta: = rope_theta * 1.0
    rope_scaling:
      rope_type: = rope_type if known(rope_type) else 'llama3' if use_scaled_rope and scaling_factor else 'default'
      factor: =? scaling_factor * 1.0
      low_freq_factor: =? low_freq_factor * 1.0
      high_freq_factor: =? high_freq_factor * 1.0
      original_max_position_embeddings: =? original_max_position_embeddings
