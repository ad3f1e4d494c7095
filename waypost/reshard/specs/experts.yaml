about: The experts of Qwen3-MoE, DeepSeek-V3 and their like one by one, to and from the stacks of transformers' live model

rules:
  - stored:
      - "{list:model.layers|layers}.{layer}.mlp.experts.{expert}.gate_proj.weight"
      - "{list:model.layers|layers}.{layer}.mlp.experts.{expert}.up_proj.weight"
    name: "{list:model.layers|layers}.{layer}.mlp.experts.gate_up_proj"
    fuse: {sections: 2}
    stack: expert
  - stored: "{list:model.layers|layers}.{layer}.mlp.experts.{expert}.down_proj.weight"
    name: "{list:model.layers|layers}.{layer}.mlp.experts.down_proj"
    stack: expert
  - stored: "{name...}"
