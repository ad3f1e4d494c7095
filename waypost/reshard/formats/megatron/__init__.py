"""Megatron checkpoints. All renaming and sharding is in the built-in specs named `megatron*`.

`reader` finds the iteration, which `ranks` or `torch_dist` reads, and `writer` writes per-rank files. They share
`layout` (file names and keys) and `gpt` (the model's shape). `architectures` leads to Hugging Face's names and back.
"""
