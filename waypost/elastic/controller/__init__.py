"""The controller: events and the time go in, and actions come out. It has no clock, socket, file or Ray.

Each line uses only the lines above it:

- `events` has the inputs and outputs, and `state` what the controller knows.
- `budget` says when to give up, `saving` tracks saves, and `watchdog` finds frozen, hung and slow workers.
- `membership` chooses the workers, and forms a generation of them.
- `lateness` sets aside the workers of a loop that the others wait for.
- `mode` is the interface for all that depends on the kind of job, and `commit` is where a step is committed.
- `data_parallel`, `sharded`, `pipeline` and `restart` implement that interface.
- `machine` is the state machine, which chooses one of the four.
"""
