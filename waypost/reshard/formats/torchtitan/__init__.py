"""TorchTitan's checkpoints, which are DCP folders. The `torchtitan-*` specs rename them, and this does the rest."""
