"""The one interface to saving and restoring for `Checkpointer`, `elastic`, `integrations` and the drill.

Outside `checkpoint`, nothing imports `save`, `restore` or `coordination`: it takes the names below instead. `core` has
the calls that save and restore, `base` those that open, wait and close, and `session` the threads and memory.
"""

from waypost.checkpoint.engine.core import Engine, open_engines
from waypost.checkpoint.engine.session import Role
from waypost.checkpoint.restore.driver import fill_from, load_values
from waypost.checkpoint.restore.match_result import checked_skip, patterns_matching
from waypost.checkpoint.restore.reads import Reads
from waypost.checkpoint.save.tensors.health import DivergenceJudge
from waypost.checkpoint.save.tensors.write_plan import catalog_of

__all__ = [
    "DivergenceJudge",
    "Engine",
    "Reads",
    "Role",
    "catalog_of",
    "checked_skip",
    "fill_from",
    "load_values",
    "open_engines",
    "patterns_matching",
]
