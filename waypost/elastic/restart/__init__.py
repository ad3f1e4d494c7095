"""Restart mode: a torch.distributed program of the user's own, called again in this process for each generation.

`runner` makes the calls, and `call` follows one through the checkpoint engine's hooks, and interrupts it. `groups` has
the program's process groups, and `rank_globals` deals with ranks that are kept beyond a call.
"""
