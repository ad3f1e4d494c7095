"""Getting ready for the first save while the program trains: its slots, the store, and what it may copy later."""

import os
import threading
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import torch

from waypost.checkpoint.device import streams
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.save.slots.pool import SlotPool
from waypost.checkpoint.save.tensors.write_watch import WriteWatch
from waypost.checkpoint.state.inventory import TensorInventory
from waypost.errors import WaypostError
from waypost.runtime.deadlines import supervise
from waypost.universal_format.log_records import LOG
from waypost.universal_format.storage import Storage

# The delay before slots are made. A program that restores has mostly begun to by then, and is spared the memory.
_IDLE_SECONDS = 1.0
# Ranks' shares of the replicated tensors are not quite equal.
_UNEVEN = 1.1
_PROBE_SECONDS = 30.0


class Preparer:
    """Follows the optimizers' steps. `state` is as for `Saver`, and only rank 0 is given the `root`."""

    def __init__(
        self, state: Callable[[], Mapping[Any, Any]], pool: SlotPool, cluster: Cluster, root: Storage | None
    ) -> None:
        self._root = root
        # The store has taken a write, so the first save need not wait to hear whether it ever will.
        self.store_works = False
        self._state, self._pool, self._cluster = state, pool, cluster
        self.watch = WriteWatch()
        # The id of the first optimizer that stepped. Each of its steps counts as one iteration of the loop.
        self._main_optimizer: int | None = None
        self._others: WeakValueDictionary[int, torch.optim.Optimizer] = WeakValueDictionary()
        self._process = os.getpid()

    def expect_training(self) -> None:
        """Call it at the start and after a restore. Only a state with an optimizer has steps that a save holds up."""
        if (inventory := TensorInventory(self._state())).optimizers:
            self._prepare_slots(inventory, _IDLE_SECONDS)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) == self._main_optimizer and self._is_real_step():
            self.watch.before_step(optimizer, self._others.values())

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._main_optimizer not in (None, id(optimizer)):
            self._others[id(optimizer)] = optimizer
        elif self._is_real_step():
            if self._main_optimizer is not None:
                self.watch.after_step()
                return
            self._main_optimizer, inventory = id(optimizer), TensorInventory(self._state())
            # A teacher or a reference model is only restored, while another model trains.
            will_save = bool(inventory.optimizers) or inventory.is_trained_by(optimizer)
            if will_save and self._prepare_slots(inventory, 0.0) and self._root is not None and "://" in self._root.url:
                threading.Thread(target=self._try_store, args=(self._root,), name="waypost-probe", daemon=True).start()
            self.watch.begin(inventory.tensors)

    def _is_real_step(self) -> bool:
        return os.getpid() == self._process and not streams.is_capturing()

    def _try_store(self, root: Storage) -> None:
        """Test a remote store ahead of the claim, which takes several round trips. This test fences no writer."""

        def create_and_remove() -> None:
            self.store_works = root.create(path := f"{LOG}/{uuid.uuid4().hex}.tmp", b"probe")
            root.remove_file(path)

        with suppress(WaypostError):
            supervise(create_and_remove, _PROBE_SECONDS)

    def _prepare_slots(self, inventory: TensorInventory, delay: float) -> bool:
        replicas = self._cluster.replicas_here
        nbytes = int(inventory.staged_bytes(replicas) * (_UNEVEN if replicas > 1 else 1))
        device = next((tensor.device for tensor in inventory.tensors if tensor.is_cuda), torch.device("cpu"))
        return self._pool.prepare(nbytes, device, self._cluster.ranks_here, delay)
