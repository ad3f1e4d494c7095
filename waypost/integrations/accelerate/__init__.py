"""A `Checkpointer` for everything that an `Accelerator` has prepared, and a loader that keeps its position."""

from waypost.integrations.accelerate.checkpointer import Checkpointer
from waypost.integrations.accelerate.loader import ResumableLoader

__all__ = ["Checkpointer", "ResumableLoader"]
