"""Staging memory: a `slot` comes from the `pool`, and returns there when its last lease is released."""
