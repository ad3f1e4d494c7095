"""Sharded replicas: a data-parallel loop in which several workers hold one replica, under FSDP2 or tensor parallelism.

`runner` calls the user's function once for each replica that this worker is assembled into, and `call` is one such
call, with the replica's own process groups. `loop` and `step` extend the data-parallel ones so that a replica's ranks
act as one. `sharding` finds out how the program has sharded its model.
"""
