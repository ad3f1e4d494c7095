"""Megatron checkpoints. `reader` finds the iteration, which `ranks` or `torch_dist` reads, and `writer` writes ranks.

`layout` has what they share. All renaming and cutting is in the built-in specs named `megatron*`.
"""
