"""A worker's side of a pipeline, as docs/pipelines.md describes it. `pipeline` is what the user holds.

`loop` joins each generation, where `layer_mover` fills the `layers` that `spec` builds. `step` follows a `schedule`
with the `layer_runner`, sums the gradients with the `reducer`, and commits; `stage` holds those parts. Stages send each
other tensors by the `transport`, over TCP `connections` and, from a GPU, through `device_copies`.
"""
