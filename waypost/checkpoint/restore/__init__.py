"""Restoring a checkpoint. `collective` chooses one, and `driver` loads it.

`matching` and `optimizer_matching` compare it with the live state, change nothing, and fill in a `match_result`.
`quantised_matching` helps them with quantised tensors, and `classes` with dataclasses, named tuples and enums.
`reads` then fills the tensors.
"""
