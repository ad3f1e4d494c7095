"""The places that a checkpoint can be in besides the root: the nodes' memory and disks, and parity on other nodes.

`parts` describes one rank's files of a checkpoint. A `node_store` keeps parts, and `server` lets other nodes read them.
`stripes` assigns parity, `erasure` has its arithmetic, and `parity` makes it. `summaries` finds which checkpoints can
be completed, and `multi_level` reads one through its `sources`. `cluster` ties these to the job's ranks.
"""
