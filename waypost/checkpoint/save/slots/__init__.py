"""Staging memory: a `slot` is made of `buffers`, comes from the `pool`, and is used under `leases`."""
