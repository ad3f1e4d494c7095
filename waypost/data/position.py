"""A place in the training data, as a framework's own checkpoints give it."""

from typing import NamedTuple


class Position(NamedTuple):
    """In `epoch`, counted from 0, each of `ranks` ranks has trained on `batches` batches of `batch_size` samples."""

    epoch: int
    batches: int
    ranks: int
    batch_size: int | None  # None if it is unknown, or if a batch sampler gives each batch a size of its own
    accumulation: int = 1
