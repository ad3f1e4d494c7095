"""Deleting checkpoints and snapshots. Start at `retention`, which decides; `leftovers` obeys it."""
