"""Operating-system mechanisms that the rest of waypost shares. They import no torch, and of waypost only `errors`.

- `deadlines`: calls that the caller can abandon, and deadlines for blocking I/O.
- `descriptors`, `sockets`: files and sockets that forked children do not inherit; the handshake, frames and listener.
- `signals`, `at_exit`: noticing preemption signals, and finishing saves when the program ends.
- `memory`: how much memory is left. `patching`: replacing attributes and environment variables for a while.
- `ray_connection`: starting a local Ray, or joining a cluster.
"""
