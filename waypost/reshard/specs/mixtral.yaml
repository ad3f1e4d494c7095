about: Mixtral's experts one by one, as its files hold them, to and from the stacks of transformers' live model

rules:
  - stored:
      - "{list:model.layers|layers}.{layer}.block_sparse_moe.experts.{expert}.w1.weight"
      - "{list:model.layers|layers}.{layer}.block_sparse_moe.experts.{expert}.w3.weight"
    name: "{list:model.layers|layers}.{layer}.mlp.experts.gate_up_proj"
    fuse: {sections: 2}
    stack: expert
  - stored: "{list:model.layers|layers}.{layer}.block_sparse_moe.experts.{expert}.w2.weight"
    name: "{list:model.layers|layers}.{layer}.mlp.experts.down_proj"
    stack: expert
  - stored: "{list:model.layers|layers}.{layer}.block_sparse_moe.gate.weight"
    name: "{list:model.layers|layers}.{layer}.mlp.gate.weight"
  - stored: "{name...}"
