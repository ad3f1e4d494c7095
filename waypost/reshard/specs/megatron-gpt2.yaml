about: Megatron-core's GPT on one rank, to and from Hugging Face's GPT-2
include: megatron-common

parameters:
  ffn: {from: [ffn_hidden_size, n_inner], default: 4 * hidden}
  context: [max_position_embeddings, n_positions]
  tied: {from: tie_word_embeddings, default: true if is_hf else null}

  normalization: {default: "'LayerNorm'"}
  epsilon:
    from: [norm_epsilon, layernorm_epsilon, layer_norm_epsilon]
    default: 1e-5 if is_hf else null
    about: the norms' epsilon
  gated: {from: [gated_linear_unit, swiglu], default: false}
  squared_relu: {default: false}
  # Megatron's fused GELU is the approximation by tanh, and its unfused one is exact.
  fused_gelu: [bias_gelu_fusion, bias_activation_fusion]
  megatron_activation: {from: activation_func, default: "'torch._C._nn.gelu'"}
  activation: {from: activation_function, default: "'gelu_new' if is_hf else null"}
  gelu:
    about: whether its GELU is exact (gelu) or by tanh (gelu_new)
    default: >-
      ('gelu_new' if fused_gelu else 'gelu') if known(fused_gelu)
      else 'gelu_new' if activation in ['gelu_new', 'gelu_fast', 'gelu_pytorch_tanh'] else activation
  scaled: {from: scale_attn_weights, default: true}
  scaled_by_layer: {from: scale_attn_by_inverse_layer_idx, default: false}

require:
  - that: not is_hf or model_type == 'gpt2'
    otherwise: the model_type is not gpt2, and the same names may hide other arithmetic
  - that: not known(saved_positions) or saved_positions == 'learned_absolute'
    otherwise: the positions are not learned (position_embedding_type)
  - that: normalization == 'LayerNorm'
    otherwise: the norms are not LayerNorm
  - that: >-
      not gated and not squared_relu and not known(clamp) and megatron_activation == 'torch._C._nn.gelu'
      and gelu in ['gelu', 'gelu_new']
    otherwise: the activation is not GELU
  - that: groups == heads and heads * head_dim == hidden and not known(window_size)
    otherwise: GPT-2 has no grouped queries, no sliding window and no head size of its own
  - that: scaled and not scaled_by_layer
    otherwise: attention is scaled in another way (scale_attn_weights, scale_attn_by_inverse_layer_idx)

numbers:
  layer: layers

config:
  stored:
    normalization: LayerNorm
    swiglu: false
    bias_gelu_fusion: =gelu == 'gelu_new'
    position_embedding_type: learned_absolute
    add_bias_linear: true
  whole:
    model_type: gpt2
    architectures: [GPT2LMHeadModel]
    n_layer: =layers
    n_embd: =hidden
    n_inner: =ffn
    n_head: =heads
    n_positions: =context
    activation_function: =gelu
    layer_norm_epsilon: =epsilon

# Hugging Face's Conv1D is a linear layer transposed. Its c_attn has all queries first; Megatron goes head by head.
rules:
  - stored: embedding.word_embeddings.weight
    name: transformer.wte.weight
    pad: {size: vocab, to: padded_vocab}
  - stored: embedding.position_embeddings.weight
    name: transformer.wpe.weight
  - stored: decoder.layers.{layer}.input_layernorm.{kind:weight|bias}
    name: transformer.h.{layer}.ln_1.{kind}
  - stored: decoder.layers.{layer}.self_attention.linear_qkv.weight
    name: transformer.h.{layer}.attn.c_attn.weight
    transpose: true
    fuse: {axis: 1, sections: 3, groups: heads}
  - stored: decoder.layers.{layer}.self_attention.linear_qkv.bias
    name: transformer.h.{layer}.attn.c_attn.bias
    fuse: {sections: 3, groups: heads}
  - stored: decoder.layers.{layer}.self_attention.linear_proj.weight
    name: transformer.h.{layer}.attn.c_proj.weight
    transpose: true
  - stored: decoder.layers.{layer}.self_attention.linear_proj.bias
    name: transformer.h.{layer}.attn.c_proj.bias
  - stored: decoder.layers.{layer}.pre_mlp_layernorm.{kind:weight|bias}
    name: transformer.h.{layer}.ln_2.{kind}
  - stored: decoder.layers.{layer}.mlp.linear_fc1.weight
    name: transformer.h.{layer}.mlp.c_fc.weight
    transpose: true
  - stored: decoder.layers.{layer}.mlp.linear_fc1.bias
    name: transformer.h.{layer}.mlp.c_fc.bias
  - stored: decoder.layers.{layer}.mlp.linear_fc2.weight
    name: transformer.h.{layer}.mlp.c_proj.weight
    transpose: true
  - stored: decoder.layers.{layer}.mlp.linear_fc2.bias
    name: transformer.h.{layer}.mlp.c_proj.bias
  - stored: decoder.final_layernorm.{kind:weight|bias}
    name: transformer.ln_f.{kind}
  - stored: null
    name: lm_head.weight
    when: not untied
    tie: transformer.wte.weight
  - stored: transformer.h.{layer}.attn.{mask:bias|masked_bias}
    drop: true
