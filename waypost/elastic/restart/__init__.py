"""Restart mode: a torch.distributed program of the user's own, called again in this process for each generation.

`runner` makes the calls, and `call` follows one through the checkpoint engine's hooks. Sharded replicas use the rest
too: `base_runner` cleans up between calls, `interrupting` makes one return, `groups` has its process groups, and
`rank_globals` deals with ranks that are kept beyond it.
"""
