"""How ranks work together.

`peers` holds rounds of agreement, whose messages go by `packing` through the store's `key_value`. `cluster` knows the
ranks' nodes, and `wire` frames what passes between those. `signals` and `preemption` make all ranks stop at one step.
"""
