"""Megatron checkpoints. All sharding, and the way to Hugging Face's names, is in the built-in specs named `megatron*`.

`reader`, `writer` and `dist_writer` share `layout` (file names and keys), `modules` (the names that depend on what
built the model), `shapes` (the args that the tensors imply) and `gpt` (the choice of a spec).
"""
