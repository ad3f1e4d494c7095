"""A worker's side of a data-parallel loop, in which every worker has the whole model.

`loop` joins each generation, where `healing` fills the newcomers. `step` hands out microbatches and commits the step,
with the `reducers` that sum the gradients.
"""
