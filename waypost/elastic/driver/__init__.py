"""The controller's edge, in the process that calls `run`.

`driver` is the loop, after `arguments` has checked them. `hub` holds the connections, `stores` each generation's
rendezvous, `tenancy` the root, `ray_session` the cluster and `ray_adapter` the actors. `event_log` is the record,
`progress` its short form and `metrics` its totals for Prometheus, and `registry` lets the commands find a running job.
`lifeline` and `program` are what an actor is sent to run.
"""
