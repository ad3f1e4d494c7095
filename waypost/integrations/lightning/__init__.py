"""A Lightning callback that saves and resumes `Trainer.fit`. It relies on Lightning's private names."""

from waypost.integrations.lightning.callback import WaypostCheckpoint

__all__ = ["WaypostCheckpoint"]
