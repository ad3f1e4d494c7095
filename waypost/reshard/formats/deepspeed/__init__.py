"""DeepSpeed checkpoints. Every kind is read, and `writer` writes the universal form.

`reader` puts the parts together: `layout` finds and opens the files, `partitions` undoes ZeRO, `unpartitioned` reads
the other optimizers, and `weights` finds each rank's model and joins the tensor-parallel ranks.
"""
