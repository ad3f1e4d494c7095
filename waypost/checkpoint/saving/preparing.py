"""Getting ready for the first save while the program trains: its slots, and what it may copy in the background."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from waypost.checkpoint.device import streams
from waypost.checkpoint.ranks.cluster import Cluster
from waypost.checkpoint.saving.slot_pool import SlotPool
from waypost.checkpoint.saving.write_watch import WriteWatch
from waypost.checkpoint.state.inventory import Inventory

# A program that only restores, or that restores next, has mostly done so by then, and is spared the memory.
_IDLE_SECONDS = 1.0
# Ranks' shares of the replicated tensors are not quite equal.
_UNEVEN = 1.1


class Preparer:
    """`state` gives the state, which is empty once its Checkpointer is gone."""

    def __init__(self, state: Callable[[], Mapping[Any, Any]], pool: SlotPool, cluster: Cluster) -> None:
        self._state, self._pool, self._cluster = state, pool, cluster
        self.watch = WriteWatch()
        # The id of the first optimizer that stepped. Its steps mark the turns of the loop.
        self._pacer: int | None = None
        self._process = os.getpid()

    def expect_training(self) -> None:
        """At the start and after a restore. Only a state with an optimizer has a step that staging could hold up."""
        if (inventory := Inventory(self._state())).optimizers:
            self._order_slots(inventory, _IDLE_SECONDS)

    def postpone(self) -> None:
        self._pool.cancel_preparing()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) == self._pacer and self._is_real_step():
            self.watch.before_step()

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._pacer in (None, id(optimizer)) and self._is_real_step():
            if self._pacer is not None:
                self.watch.after_step()
                return
            self._pacer, inventory = id(optimizer), Inventory(self._state())
            self._order_slots(inventory, 0.0)
            self.watch.begin(inventory.tensors)

    def _is_real_step(self) -> bool:
        return os.getpid() == self._process and not streams.is_capturing()

    def _order_slots(self, inventory: Inventory, delay: float) -> None:
        replicas = self._cluster.replicas_here
        nbytes = int(inventory.staged_bytes(replicas) * (_UNEVEN if replicas > 1 else 1))
        device = next((tensor.device for tensor in inventory.tensors if tensor.is_cuda), torch.device("cpu"))
        self._pool.prepare(nbytes, device, self._cluster.ranks_here, delay)
