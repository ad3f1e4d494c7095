"""The controller's connection to the world, in the process that calls `run`.

`driver` has `run` and its event loop, and `arguments` checks the options. `control_server` holds the workers'
connections, `stores` each generation's TCPStore, and `ownership` the claim on the root. `ray_session` connects to the
cluster, `ray_adapter` runs the actors, and `placement` picks their nodes and GPUs. `event_log` writes the log,
`progress` a short form of it and `metrics` its totals for Prometheus. `registry` lets the commands find a running job.
`lifeline` and `program` run in the workers.
"""
