about: Megatron-core's GPT as its ranks store it, to and from the same model on one rank
ranks: [tp, pp, vp, ep]

parameters:
  tp: tensor_model_parallel_size
  pp: pipeline_model_parallel_size
  vp: virtual_pipeline_model_parallel_size
  ep: expert_model_parallel_size
  expert_tp: {from: expert_tensor_parallel_size, layout: true, default: tp}
  layers_per_stage: {layout: true}
  # megatron-core's local attention cannot be latent.
  transformer_engine: {layout: true, default: latent}
  grouped_experts: {layout: true, default: false}
  # With Transformer Engine every rank has all of latent attention's down projections. Older releases cut them,
  # as local ones are cut.
  whole_down_projections: {layout: true, default: transformer_engine}

  layers: {from: num_layers, fixed: true}
  experts: {from: num_experts, fixed: true}
  latent: {from: multi_latent_attention, fixed: true, default: false}
  gated: {from: [gated_linear_unit, swiglu], fixed: true}
  # Keeping both tensors loses nothing.
  untied: {from: untie_embeddings_and_output_weights, assume: true}

  heads: {from: num_attention_heads, fixed: true, about: the number of attention heads}
  query_width: query_projection_size
  kv_width: kv_projection_size
  groups: {default: heads * kv_width / query_width}
  head_dim: {from: kv_channels, default: query_width / heads}

  # That tokenizer has more tokens than its `vocab_size`.
  tokenizer: {from: tokenizer_type, default: "''"}
  saved_vocab: vocab_size
  vocab: {default: null if tokenizer == 'NullTokenizer' else saved_vocab, about: the vocabulary's size without padding}
  saved_rows: padded_vocab_size
  # A source that does not say how it was padded keeps its rows, if the ranks can share them.
  divisible_by:
    from: make_vocab_size_divisible_by
    default: null if known(saved_rows) and saved_rows % tp == 0 else 128
  saved_tp: tensor_model_parallel_size
  saved_divisible_by: make_vocab_size_divisible_by
  # Rounding up to a multiple of the earlier multiple gives the same from the padded size as from the true one.
  rounds_alike:
    default: >-
      known(saved_tp) and known(saved_divisible_by) and divisible_by * tp % (saved_divisible_by * saved_tp) == 0
      and saved_rows % (saved_divisible_by * saved_tp) == 0
  padded_vocab:
    layout: true
    default: >-
      saved_rows if not known(divisible_by)
      else round_up(saved_rows if rounds_alike and not known(vocab) else vocab, divisible_by * tp)

require:
  - that: not known(vocab) or not known(saved_vocab) or vocab >= saved_vocab
    otherwise: vocab is less than the checkpoint's vocab_size, so rows of real tokens would be lost
  - that: expert_tp == tp or not known(experts)
    otherwise: the experts have a tensor-parallel size of their own; save the checkpoint as torch_dist and convert that
  - that: ep == 1 or known(experts)
    otherwise: ep is above 1, and the model has no experts
  - that: not known(experts) or experts % ep == 0
    otherwise: ep must divide the experts
  - that: vp == 1 or pp > 1
    otherwise: an interleaved pipeline (vp) needs pp above 1
  - that: >-
      not (known(heads) and known(query_width))
      or heads * head_dim == query_width and groups * head_dim == kv_width
    otherwise: heads, groups and head_dim do not fit the shapes of linear_qkv and linear_proj
  - that: not known(groups) or not known(heads) or heads % tp == 0 and (groups % tp == 0 or tp % groups == 0)
    otherwise: tp must divide the attention heads, and divide the key-value heads or be a multiple of them

numbers:
  layer: {count: layers, over: [vp, pp], sizes: layers_per_stage}
  expert: {count: experts, over: ep}

config:
  stored:
    tensor_model_parallel_size: =tp
    pipeline_model_parallel_size: =pp
    virtual_pipeline_model_parallel_size: =vp if vp > 1 else null
    num_layers_per_virtual_pipeline_stage: =layers // (pp * vp) if vp > 1 and not known(layers_per_stage) else null
    expert_model_parallel_size: =ep
    expert_tensor_parallel_size: =tp
    transformer_impl: ="transformer_engine" if transformer_engine else "local"
    moe_grouped_gemm: =grouped_experts
    num_attention_heads: =? heads
    num_query_groups: =? groups
    group_query_attention: =? groups != heads
    kv_channels: =? head_dim
    vocab_size: =? saved_vocab if tokenizer == 'NullTokenizer' else vocab
    padded_vocab_size: =padded_vocab
    make_vocab_size_divisible_by: =? divisible_by
    use_legacy_models: false

rules:
  - stored: embedding.word_embeddings.weight
    pad: {to: padded_vocab}
    tp: {split: 0}
    pp: first
    vp: first
  - stored: embedding.position_embeddings.weight
    optional: true
    pp: first
    vp: first

  # Transformer Engine keeps a norm inside the linear layer that follows it. The reader and the writer rename those,
  # and check that the layers of one kind, dense or with experts, have the same tensors.
  - stored: decoder.layers.{layer}.{linear...}.layer_norm_{kind:weight|bias}
    <<: &in_some {optional: true, some_layers: true}
  - stored: decoder.layers.{layer}.{norm:input|pre_mlp}_layernorm.{kind:weight|bias}
    <<: *in_some
  - stored: decoder.layers.{layer}.self_attention.{norm:q|k|kv}_layernorm.{kind:weight|bias}
    optional: true

  # The rows go group by group, or head by head, so the ranks' parts follow one another.
  - stored: decoder.layers.{layer}.self_attention.linear_qkv.{kind:weight|bias}
    when: not latent
    tp: {split: 0}
  - stored: decoder.layers.{layer}.self_attention.linear_{part:q|q_up|kv_up}_proj.weight
    when: latent
    tp: {split: 0}
  - stored: decoder.layers.{layer}.self_attention.linear_{part:q|kv}_down_proj.weight
    when: latent and not whole_down_projections
    tp: {split: 0}
  - stored: decoder.layers.{layer}.self_attention.linear_{part:q|kv}_down_proj.weight
    when: latent and whole_down_projections
  - stored: decoder.layers.{layer}.self_attention.linear_proj.weight
    tp: {split: 1}
  - stored: decoder.layers.{layer}.self_attention.linear_proj.bias
    optional: true

  # Each rank has its gate rows, and then its up rows.
  - stored: decoder.layers.{layer}.{mlp:mlp|mlp.shared_experts}.linear_fc1.{kind:weight|bias}
    <<: *in_some
    tp: {split: 0, sections: 2 if gated else 1}
  - stored: decoder.layers.{layer}.{mlp:mlp|mlp.shared_experts}.linear_fc2.weight
    <<: *in_some
    tp: {split: 1}
  - stored: decoder.layers.{layer}.{mlp:mlp|mlp.shared_experts}.linear_fc2.bias
    <<: *in_some

  - stored: decoder.layers.{layer}.mlp.{part:router.weight|router.bias|router.expert_bias|shared_experts.gate_weight}
    <<: *in_some
  - stored: decoder.layers.{layer}.mlp.experts.linear_fc1.weight{expert}
    name: decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc1.weight
    when: grouped_experts
    <<: *in_some
    tp: {split: 0, sections: 2 if gated else 1}
  - stored: decoder.layers.{layer}.mlp.experts.linear_fc2.weight{expert}
    name: decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc2.weight
    when: grouped_experts
    <<: *in_some
    tp: {split: 1}
  - stored: decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc1.{kind:weight|bias}
    when: known(experts) and not grouped_experts
    <<: *in_some
    tp: {split: 0, sections: 2 if gated else 1}
  - stored: decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc2.weight
    when: known(experts) and not grouped_experts
    <<: *in_some
    tp: {split: 1}
  - stored: decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc2.bias
    when: known(experts) and not grouped_experts
    <<: *in_some

  - stored: decoder.final_layernorm.{kind:weight|bias}
    pp: last
    vp: last
  - stored: output_layer.weight
    when: untied
    pad: {to: padded_vocab}
    tp: {split: 0}
    pp: last
    vp: last
  - stored: output_layer.weight
    name: null
    when: not untied and pp > 1
    tie: embedding.word_embeddings.weight
    pad: {to: padded_vocab}
    tp: {split: 0}
    pp: last
    vp: last
