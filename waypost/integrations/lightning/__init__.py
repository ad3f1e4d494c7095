"""A Lightning callback that saves and resumes `Trainer.fit`.

`callback` is what the user makes, `fitting` runs around Lightning's loops, `state` says what is saved, and `position`
puts the train loader back. The last three lean on Lightning's private names, and refuse a release that lacks one.
"""

from waypost.integrations.lightning.callback import WaypostCheckpoint

__all__ = ["WaypostCheckpoint"]
