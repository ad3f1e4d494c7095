about: What the specs between Megatron-core's GPT and Hugging Face share; they include it

# Where Megatron's args and a config.json both say something, the args are taken.
parameters:
  # In Megatron's args, model_type is an enum that says nothing of the architecture.
  model_type_class: model_type.class
  model_type:
  is_hf: {default: known(model_type) and not known(model_type_class)}
  saved_positions: position_embedding_type

  layers: {from: [num_layers, num_hidden_layers, n_layer], fixed: true}
  hidden: {from: [hidden_size, n_embd], fixed: true}
  ffn: [ffn_hidden_size, intermediate_size]
  context: max_position_embeddings
  # A key that a config.json leaves out has transformers' default. Nothing stands in for an arg that Megatron lacks.
  epsilon:
    from: [norm_epsilon, layernorm_epsilon, rms_norm_eps]
    default: 1e-6 if is_hf else null
    about: the norms' epsilon
  heads: {from: [num_attention_heads, n_head], fixed: true, about: the number of attention heads}
  query_width: query_projection_size
  kv_width: kv_projection_size
  head_dim:
    from: [kv_channels, head_dim]
    fixed: true
    default: (query_width if known(query_width) else hidden) / heads
  # Megatron ignores num_query_groups unless this is on.
  grouped: {from: group_query_attention, default: true}
  saved_groups: {from: [num_query_groups, num_key_value_heads], fixed: true}
  groups:
    default: >-
      heads if not grouped else saved_groups if known(saved_groups)
      else kv_width / head_dim if known(kv_width) else heads if is_hf else null

  # That tokenizer has more tokens than its `vocab_size`.
  tokenizer: {from: tokenizer_type, default: "''"}
  saved_vocab: vocab_size
  vocab: {default: null if tokenizer == 'NullTokenizer' else saved_vocab, about: the vocabulary's size without padding}
  tp: {from: tensor_model_parallel_size, layout: true, default: 1}
  divisible_by: {from: make_vocab_size_divisible_by, default: 128}
  padded_vocab: {layout: true, default: "round_up(vocab, divisible_by * tp)"}
  tied: {from: tie_word_embeddings, default: false if is_hf else null}
  untied: {from: untie_embeddings_and_output_weights, default: not tied}

  # The args of Megatron-LM's trainer have every option of their release, so one that they lack was not in use.
  saved_epsilon: [norm_epsilon, layernorm_epsilon]
  swiglu:
  has_args: {default: known(saved_epsilon) and known(saved_positions) and known(swiglu)}
  # The options below and in the specs that include this one change no shape. Their defaults hold only if this does.
  standard:
    default: true if has_args or is_hf and not known(query_width) else null
    about: >-
      whether the model uses an option that no tensor shows (interleaved, partial or scaled rotary positions,
      zero-centred norms, a window, or an unusual activation, attention scale or router)
  zero_centered: {from: [apply_layernorm_1p, layernorm_zero_centered_gamma], default: false}
  post_norm_residual: {from: apply_residual_connection_post_layernorm, default: false}
  softmax_scale:
  softmax_type: {default: "'vanilla'"}
  qk_l2_norm: {default: false}
  mup: {from: use_mup, default: false}
  clamp: activation_func_clamp_value
  window_size:

require:
  - that: standard
    otherwise: give the options that the model uses with --set, and then --set standard=true for all the others
  - that: not grouped or not known(saved_groups) or groups == saved_groups
    otherwise: heads, groups and head_dim do not fit the shapes of linear_qkv and linear_proj, or the config
  - that: not known(vocab) or not known(saved_vocab) or vocab >= saved_vocab
    otherwise: vocab is less than the checkpoint's vocab_size, so rows of real tokens would be lost
  - that: not known(query_width) or heads * head_dim == query_width and groups * head_dim == kv_width
    otherwise: heads, groups and head_dim do not fit the shapes of linear_qkv and linear_proj
  - that: not zero_centered
    otherwise: the norms' weights are zero-centred (apply_layernorm_1p), and in this architecture they are not
  - that: not post_norm_residual
    otherwise: this architecture has no apply_residual_connection_post_layernorm
  - that: not known(softmax_scale) and softmax_type == 'vanilla' and not qk_l2_norm and not mup
    otherwise: this architecture has no softmax_scale, softmax_type, qk_l2_norm or use_mup

config:
  stored:
    num_layers: =layers
    hidden_size: =hidden
    ffn_hidden_size: =ffn
    num_attention_heads: =heads
    num_query_groups: =groups
    group_query_attention: =groups != heads
    kv_channels: =head_dim
    vocab_size: =vocab
    padded_vocab_size: =padded_vocab
    make_vocab_size_divisible_by: =divisible_by
    untie_embeddings_and_output_weights: =untied
    max_position_embeddings: =? context
    norm_epsilon: =epsilon
    layernorm_epsilon: =epsilon
    apply_layernorm_1p: false
    add_position_embedding: true
  whole:
    vocab_size: =vocab
    tie_word_embeddings: =not untied

rules:
  - stored: output_layer.weight
    name: lm_head.weight
    when: untied
    pad: {size: vocab, to: padded_vocab}
