"""DeepSpeed checkpoints. Every kind is read, and `writer` writes the universal form.

`reader` puts the parts together: `tag` finds the files, `ranks` opens and compares them, `partitions` undoes ZeRO,
`weights` finds each rank's model, and `tensor_parallel` joins those. `universal` and `unpartitioned` read the
optimizers that ZeRO has not partitioned, and `engine_state` the counters, the scheduler and the client's state.
"""
