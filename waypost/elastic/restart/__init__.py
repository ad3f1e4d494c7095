"""Restart mode: a torch.distributed program of the user's own, called again in this process for each generation.

`runner` makes the calls, and `call` follows one of them through the checkpoint engine's hooks. `groups` has the
program's process groups, `signals` interrupts the program, `rank_globals` deals with ranks that are kept beyond a call,
and `device` watches the GPU.
"""
