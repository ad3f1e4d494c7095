"""Deleting checkpoints and snapshots. Start at `retention`, which decides; `leftovers` and `dead_runs` obey it."""
