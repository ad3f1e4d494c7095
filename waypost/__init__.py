"""Lazy PyTorch checkpoints that survive a kill and resume on any layout.

Names are imported on first use, so that commands which only move bytes never pay for torch.
"""

import logging as _logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from waypost.drill.folder import drill_folder as _drill_folder
from waypost.errors import (
    CorruptError,
    DeadlineError,
    DivergenceError,
    FencedError,
    FormatVersionError,
    JobError,
    JobStoppedError,
    MismatchError,
    NotFoundError,
    PeerError,
    RecoveryError,
    SpecError,
    StateError,
    StorageError,
    TornError,
    UnsupportedError,
    UnusableStoreError,
    UsageError,
    WaypostError,
)
from waypost.redaction import clean_log_record as _clean_log_record
from waypost.version import __version__ as __version__

if TYPE_CHECKING:
    from waypost.checkpoint.checkpointer import Checkpointer
    from waypost.checkpoint.follower import Follower
    from waypost.checkpoint.markers import PerRank, RankIndependent, sharded
    from waypost.checkpoint.one_shot import load, save
    from waypost.checkpoint.opened import Checkpoint, open
    from waypost.checkpoint.reports import PreemptionReport, RestoreReport, SaveHandle, SaveReport, Stats
    from waypost.data.loader import DataLoader
    from waypost.data.shielding import shield_worker
    from waypost.data.streams.shards import Shards
    from waypost.recovery.guard import Guard
    from waypost.reshard.api import ConvertReport, convert
    from waypost.universal_format.boxes import Box

__all__ = [
    "Box",
    "Checkpoint",
    "Checkpointer",
    "ConvertReport",
    "CorruptError",
    "DataLoader",
    "DeadlineError",
    "DivergenceError",
    "FencedError",
    "Follower",
    "FormatVersionError",
    "Guard",
    "JobError",
    "JobStoppedError",
    "MismatchError",
    "NotFoundError",
    "PeerError",
    "PerRank",
    "PreemptionReport",
    "RankIndependent",
    "RecoveryError",
    "RestoreReport",
    "SaveHandle",
    "SaveReport",
    "Shards",
    "SpecError",
    "StateError",
    "Stats",
    "StorageError",
    "TornError",
    "UnsupportedError",
    "UnusableStoreError",
    "UsageError",
    "WaypostError",
    "convert",
    "load",
    "open",
    "save",
    "sharded",
    "shield_worker",
]

_LAZY_NAMES = {
    "checkpoint.checkpointer": ["Checkpointer"],
    "checkpoint.follower": ["Follower"],
    "checkpoint.markers": ["PerRank", "RankIndependent", "sharded"],
    "checkpoint.one_shot": ["load", "save"],
    "checkpoint.opened": ["Checkpoint", "open"],
    "checkpoint.reports": ["PreemptionReport", "RestoreReport", "SaveHandle", "SaveReport", "Stats"],
    "data.loader": ["DataLoader"],
    "data.shielding": ["shield_worker"],
    "data.streams.shards": ["Shards"],
    "recovery.guard": ["Guard"],
    "reshard.api": ["ConvertReport", "convert"],
    "universal_format.boxes": ["Box"],
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY_NAMES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"waypost.{module}"), name))
    raise AttributeError(f"module 'waypost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_logging.getLogger("waypost").addFilter(_clean_log_record)

# At import, because a script may start its loader workers before it makes its Checkpointer.
import_module("waypost.data.shielding")

# At import, because a script calls `to_empty()` before it restores.
import_module("waypost.checkpoint.torch_compat.to_empty")

# At import, because a script may clear its output folder long before it makes its Checkpointer.
if _drill := _drill_folder():
    import_module("waypost.drill.agent").install(_drill)
