"""A storage writer and reader for `torch.distributed.checkpoint` (DCP).

A program holds a `store`, and passes its `writer` and `reader` to DCP. `items` has what those two share.
"""

from waypost.integrations.dcp.reader import Reader
from waypost.integrations.dcp.store import Store
from waypost.integrations.dcp.writer import Writer

__all__ = ["Reader", "Store", "Writer"]
