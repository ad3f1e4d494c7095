"""A worker's side of a pipeline, as docs/pipelines.md describes it. `pipeline` is what the user holds.

`loop` joins each generation, where `layer_mover` fills the `layers`. `step` follows a `schedule` with the
`layer_runner`, sums gradients with the `reducer`, and commits. Tensors go by the `transport`, over TCP `connections`.
"""
