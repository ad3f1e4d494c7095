"""Restoring a checkpoint. Start at `driver`, which runs every kind of restore.

`choice` picks the checkpoint, and `targets` has what it is loaded into. `matching` and `optimizer_matching` compare it
with the live state, change nothing, and fill in a `match_result`. `reads` fills the tensors.
"""
