"""How ranks agree, through the process group's store and never through its collectives.

`coordinator` runs rounds, whose messages `packing` encodes and `key_value` stores. `rounds` numbers a series of them,
and `preemption` makes all ranks save at one step after a signal.
"""
