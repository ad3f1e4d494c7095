"""Data loading that survives a restart or a preemption.

`loader` is `waypost.DataLoader`, which saves its position. `replay` brings torch's own DataLoader back to a saved batch
for the framework adapters. `shielding` keeps loader workers alive through a preemption signal. `import waypost` imports
`shielding`, so neither it nor this file may import torch.
"""
