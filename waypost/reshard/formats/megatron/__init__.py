"""Megatron checkpoints. All renaming and sharding is in the built-in specs named `megatron*`.

`reader` and `writer` share `layout` (file names and keys) and `gpt` (the model's shape, and its Hugging Face names).
"""
