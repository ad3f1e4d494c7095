"""The controller's connection to the world, in the process that calls `run`.

`driver` has `run` and its event loop, and `arguments` checks the options. `servers` holds the workers' connections and
TCPStores, and `ray_adapter` their actors. `event_log` writes the log, and `metrics` serves its totals. `registry` lets
the commands find a running job. `lifeline` and `program` run in the workers.
"""
