"""What runs in a worker. `worker` starts it, and `link` is its line to the controller; neither needs torch.

A loop is `job`, which hands out each `step`. Those use `batches` (which samples), `gradients` and `tree_sum`
(reducing), `rollback`, `healing` and `writer`, over a `group`. `restart` runs a program of the user's own instead.
"""
