"""A storage writer and reader for `torch.distributed.checkpoint` (DCP), and the `Store` that makes them."""

from waypost.integrations.dcp.reader import Reader
from waypost.integrations.dcp.store import Store, Writer

__all__ = ["Reader", "Store", "Writer"]
