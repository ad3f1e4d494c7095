"""The places that a checkpoint can be in besides the root: the nodes' memory and disks, and parity on other nodes.

`parts` describes one rank's files of a checkpoint. A `node_store` keeps parts, `server` lets other nodes read them, and
`parity` protects them. `multi_level` reads a checkpoint from wherever it is. `cluster` ties these to the job's ranks.
"""
