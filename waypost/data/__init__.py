"""Data loading that survives a restart or a preemption.

`loader` is `waypost.DataLoader`, which saves its position. Its data is a `feed`: `indexed`, or one of `streams`.
`replay` brings torch's own DataLoader back to a saved batch for the framework adapters. `shielding` keeps loader
workers alive through a preemption signal. `import waypost` imports it, so neither it nor this file may import torch.
"""
