about: What torchtitan-llama and torchtitan-qwen3 share; it is only for `include`

parameters:
  hf_type: model_type
  n_layers: {from: [n_layers, num_hidden_layers], fixed: true}
  n_heads: {from: [n_heads, num_attention_heads], fixed: true, about: the number of query heads}
  n_kv_heads: {from: [n_kv_heads, num_key_value_heads], fixed: true}
  hidden_act: {default: "'silu'"}
  dim: [dim, hidden_size]
  tied: {from: [tie_word_embeddings, enable_weight_tying], default: head_is_embedding}
  # Whether each head's rows come in rotary pairs, and not in transformers' halves.
  paired: {default: false}
  moe: {default: false}

  # TorchTitan's releases differ in these names. Reading finds them in the checkpoint; these say which are written.
  qkv: {default: "'attention'", layout: true}
  head: {default: "'output'", layout: true}
  ffn: {default: "'split'", layout: true}

  # What the tensors show. Reading measures these: see formats/torchtitan/reading.py.
  q_rows: {layout: true}
  kv_rows: {layout: true}
  q_norm_size: {layout: true}
  head_is_embedding: {default: false, layout: true}

require:
  - that: hidden_act in ['silu', 'swish']
    otherwise: the config's hidden_act is not silu, which is all that this model has in TorchTitan
  - that: qkv in ['attention', 'qkv_linear', 'fused'] and head in ['output', 'lm_head'] and ffn in ['split', 'fused']
    otherwise: qkv is one of attention, qkv_linear and fused, head is output or lm_head, and ffn is split or fused

numbers:
  layer: n_layers

# `--to hf` takes the sizes that are not given here from the tensors.
config:
  whole:
    hidden_act: silu
    hidden_size: =? dim
    num_hidden_layers: =? n_layers
    num_attention_heads: = n_heads
    num_key_value_heads: = n_kv_heads
    tie_word_embeddings: = tied

rules:
  - stored: tok_embeddings.weight
    name: model.embed_tokens.weight
  - stored: norm.weight
    name: model.norm.weight
  - stored: layers.{layer}.attention_norm.weight
    name: model.layers.{layer}.input_layernorm.weight
  - stored: layers.{layer}.ffn_norm.weight
    name: model.layers.{layer}.post_attention_layernorm.weight
  - stored: layers.{layer}.attention.wo.weight
    name: model.layers.{layer}.self_attn.o_proj.weight

  - stored: layers.{layer}.feed_forward.w1.weight
    name: model.layers.{layer}.mlp.gate_proj.weight
    when: not moe and ffn == 'split'
  - stored: layers.{layer}.feed_forward.w3.weight
    name: model.layers.{layer}.mlp.up_proj.weight
    when: not moe and ffn == 'split'
  - stored: layers.{layer}.feed_forward.w13.weight
    name: ["model.layers.{layer}.mlp.gate_proj.weight", "model.layers.{layer}.mlp.up_proj.weight"]
    flatten: {size: 2}
    when: not moe and ffn == 'fused'
  - stored: layers.{layer}.feed_forward.w2.weight
    name: model.layers.{layer}.mlp.down_proj.weight
    when: not moe

  - stored: layers.{layer}.attention.wq.weight
    name: model.layers.{layer}.self_attn.q_proj.weight
    rotary: n_heads if paired else null
    when: qkv == 'attention'
  - stored: layers.{layer}.attention.wk.weight
    name: model.layers.{layer}.self_attn.k_proj.weight
    rotary: n_kv_heads if paired else null
    when: qkv == 'attention'
  - stored: layers.{layer}.attention.wv.weight
    name: model.layers.{layer}.self_attn.v_proj.weight
    when: qkv == 'attention'

  - stored: layers.{layer}.attention.qkv_linear.wq.weight
    name: model.layers.{layer}.self_attn.q_proj.weight
    rotary: n_heads if paired else null
    when: qkv == 'qkv_linear'
  - stored: layers.{layer}.attention.qkv_linear.wk.weight
    name: model.layers.{layer}.self_attn.k_proj.weight
    rotary: n_kv_heads if paired else null
    when: qkv == 'qkv_linear'
  - stored: layers.{layer}.attention.qkv_linear.wv.weight
    name: model.layers.{layer}.self_attn.v_proj.weight
    when: qkv == 'qkv_linear'

  - stored: layers.{layer}.attention.qkv_linear.wqkv.weight
    name:
      - model.layers.{layer}.self_attn.q_proj.weight
      - model.layers.{layer}.self_attn.k_proj.weight
      - model.layers.{layer}.self_attn.v_proj.weight
    fuse:
      sections: [n_heads, n_kv_heads, n_kv_heads]
      groups: n_kv_heads
    rotary: "[n_heads, n_kv_heads, null] if paired else null"
    when: qkv == 'fused'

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
    when: not tied and head == 'lm_head'
    optional: true

  - stored: "{buffer:freqs_cis|rope.freqs|rope_cache}"
    drop: true
