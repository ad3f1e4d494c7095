"""The controller's connection to the world, in the process that calls `run`.

`driver` has `run` and its event loop, and `arguments` checks the options. `servers` holds the workers' connections and
TCPStores, and `ray_adapter` their actors. `ownership` deals with other jobs on the root, and `resuming` goes back to a
chosen step. `event_log` and `stored_log` write the log, and `metrics` serves its totals. `registry`, `cluster_registry`
and `finding` let the commands find a running job, and `commands` answers them. `ray_actor`, `lifeline` and `program`
run in the workers.
"""
