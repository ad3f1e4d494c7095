"""A Lightning callback that saves and resumes `Trainer.fit`.

`callback` is what the user makes, `fit` wraps Lightning's loops, `state` collects what is saved, and `position`
restores the train loader. All of them use Lightning's private names.
"""

from waypost.integrations.lightning.callback import WaypostCheckpoint

__all__ = ["WaypostCheckpoint"]
