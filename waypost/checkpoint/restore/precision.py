"""Restoring weights between fp32 and 16 bits where mixed precision makes that the same model, with no `cast=True`.

A 16-bit DeepSpeed engine trains fp32 master weights. So it takes an fp32 checkpoint, and an fp32 model takes the
masters of its checkpoint.
"""

from functools import cached_property

import torch
from torch import nn

from waypost.checkpoint.restore.match_result import MatchResult
from waypost.checkpoint.state.flat import ENGINE
from waypost.checkpoint.state.placement import DTYPE_NAMES
from waypost.checkpoint.torch_compat import deepspeed, fsdp1
from waypost.universal_format.manifest import EXTRA_KEY, MASTER_ORIGIN, Path, TensorEntry

_FULL, _HALVES = "float32", ("bfloat16", "float16")


class MixedPrecision:
    def __init__(self, result: MatchResult) -> None:
        self._result = result
        # The paths of the 16-bit engines, and the ids of the buffers that FSDP1 casts at its first forward pass.
        self._narrowing: set[Path] = set()
        self._cast_buffers: set[int] = set()
        # The names of the master weights that are read into the model.
        self.taken: set[str] = set()

    def add_module(self, module: nn.Module, path: Path) -> None:
        if any(module in (it, it.module) and deepspeed.has_half_weights(it) for it in deepspeed.engines()):
            self._narrowing.add(path)
        if fsdp1.casts_buffers(module):
            self._cast_buffers.update(map(id, module.buffers()))

    def source_of(self, entry: TensorEntry, local: torch.Tensor) -> TensorEntry:
        """What to read for a weight: its master if that has the live dtype and the weight itself does not."""
        if entry.dtype not in _HALVES or local.dtype is not torch.float32:
            return entry
        master = self._masters.get(entry.alias_of or entry.name)
        if master is None or master.dtype != _FULL:
            return entry
        self.taken.add(master.name)
        return master

    def converts(self, entry: TensorEntry, local: torch.Tensor) -> bool:
        dtype, module = DTYPE_NAMES[local.dtype], entry.path[:-1]
        if entry.dtype == _FULL and dtype in _HALVES:
            return module in self._narrowing or id(local) in self._cast_buffers
        return (
            entry.dtype in _HALVES and dtype == _FULL and (id(local) in self._cast_buffers or module in self._mastered)
        )

    @cached_property
    def _masters(self) -> dict[str | None, TensorEntry]:
        """By parameter, the master weights that a live engine has saved. Other frameworks' have `master=True`."""
        entries = self._result.view.entries.values()
        extras = [entry for entry in entries if entry.path[-1] == EXTRA_KEY and not isinstance(entry, TensorEntry)]
        if not any(is_of_engine(self._result, entry.path[:-1]) for entry in extras):
            return {}
        return {it.parameter: it for it in entries if isinstance(it, TensorEntry) and it.origin == MASTER_ORIGIN}

    @cached_property
    def _mastered(self) -> set[Path]:
        """The modules that those belong to. The engine had also cast their frozen weights and buffers."""
        entries = self._result.view.entries
        return {entries[name].path[:-1] for name in self._masters if name is not None and name in entries}


def is_of_engine(result: MatchResult, optimizer: Path) -> bool:
    """Whether the optimizer at this path was saved from a live DeepSpeed engine."""
    node = result.root.find((*optimizer, EXTRA_KEY))
    if node is None or node.entry is None or isinstance(node.entry, TensorEntry):
        return False
    return ENGINE in node.children or (isinstance(extra := result.value_of(node.entry), dict) and ENGINE in extra)
