"""DeepSpeed's checkpoints. Any of them is read, and the universal form is written.

`reader` puts the parts together: `tag` finds the files, `ranks` opens and compares them, `partitions` undoes ZeRO,
`weights` finds each rank's model, and `tensor_parallel` joins those. `universal` and `unpartitioned` read the
optimizers that ZeRO has not cut. `writer` lays out the universal form.
"""
