"""The controller's mode for a data-parallel loop whose replicas are each sharded over several workers.

`placement` groups loose workers, and `replicas` assembles and disbands them. `pool` chooses and retires whole replicas,
and `rescue` gets the state into one when none has it. `commit` and `hangs` add to those of a plain loop, `risks`
is for the job's status, and `mode` ties it all together.
"""
