about: Megatron-core's GPT as a torch_dist checkpoint stacks it, to and from the same model on one rank

parameters:
  layers: num_layers
  experts: num_experts
  # Layers that are alike are stacked. Where only some have experts, each keeps its number.
  stacked_layers: {default: true}

numbers:
  layer: layers
  expert: experts

rules:
  - stored: embedding.word_embeddings.weight
  - stored: "{table:embedding.position_embeddings|output_layer}.weight"
    optional: true
  - stored: decoder.final_layernorm.{kind:weight|bias}

  - stored: decoder.layers.mlp.experts.experts.{part:linear_fc1|linear_fc2}.{kind:weight|bias}
    name: decoder.layers.{layer}.mlp.experts.local_experts.{expert}.{part}.{kind}
    when: stacked_layers
    stack: [layer, expert]
    optional: true
  - stored: decoder.layers.{part...}
    name: decoder.layers.{layer}.{part}
    when: stacked_layers
    stack: layer

  - stored: decoder.layers.{layer}.mlp.experts.experts.{part:linear_fc1|linear_fc2}.{kind:weight|bias}
    name: decoder.layers.{layer}.mlp.experts.local_experts.{expert}.{part}.{kind}
    when: not stacked_layers
    stack: expert
    optional: true
    some_layers: true
  - stored: decoder.layers.{layer}.{part...}
    when: not stacked_layers
    some_layers: true
