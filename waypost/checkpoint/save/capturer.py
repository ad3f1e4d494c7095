"""The first stage, on the training thread: hold the state at its present values, and start a job for it.

The call returns before most bytes are copied. So this file also has the fence, which waits for that copy, and the
other hooks on the optimizers' steps, which prepare for the first save.
"""

import logging
import math
import operator
import os
import threading
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

import torch

from waypost.checkpoint.device import streams
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import SaveHandle, SavePromise, SaveReport, copy_of
from waypost.checkpoint.save.cleanup.retention import Hold
from waypost.checkpoint.save.scheduler import SaveScheduler
from waypost.checkpoint.save.slots.pool import SlotPool
from waypost.checkpoint.save.states import Captured, CopyProgress, SaveJob, SaveRequest
from waypost.checkpoint.save.tensors.freeze import FrozenTensors
from waypost.checkpoint.save.tensors.guard import WriteWatch
from waypost.checkpoint.save.unchanged.stability import Stability, frozen_bytes
from waypost.checkpoint.state.buffers import BufferRecord
from waypost.checkpoint.state.generators import capture_generators
from waypost.checkpoint.state.inventory import TensorInventory
from waypost.checkpoint.state.placement import Placer
from waypost.checkpoint.state.rehearsal import Rehearsal
from waypost.checkpoint.state.walk import StateWalk, checked_state
from waypost.checkpoint.torch_compat.optimizers import around_steps
from waypost.errors import UnusableStoreError, UsageError, WaypostError, as_waypost_error, reworded
from waypost.runtime.deadlines import start_daemon, supervise
from waypost.runtime.memory import collector_paused
from waypost.universal_format.log_records import LOG
from waypost.universal_format.manifest import Lineage
from waypost.universal_format.storage import Storage

_log = logging.getLogger("waypost")
# How long the first save waits to hear whether the root can be claimed. A root that is down must not hold training up.
_CLAIM_SECONDS = 5.0
# The delay before slots are made. A restore usually starts within it, and cancels making them to save memory.
_IDLE_SECONDS = 1.0
# A margin on the slot's size, since ranks' shares of the replicated tensors are not quite equal.
_SHARE_MARGIN = 1.1
_PROBE_SECONDS = 30.0


class Capturer:
    """Starts saves, collectively. A rank that cannot capture its state still starts a job, to tell the others why."""

    def __init__(
        self, scheduler: SaveScheduler, preparer: "Preparer", options: CheckpointerOptions, *, warns_if_blocked: bool
    ) -> None:
        self._scheduler, self._preparer, self._options = scheduler, preparer, options
        self._warns_if_blocked = warns_if_blocked
        self._placer, self._buffers = Placer(), BufferRecord({})
        self.jobs = self.snapshots = 0
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        self._unfenced: list[SaveJob] = []
        self._hooks = around_steps(self._before_step, preparer.after_step)
        self._guard_buffers: dict[torch.device, torch.Tensor] = {}
        # The last job if it is a snapshot, and its frozen tensors for as long as they have the values of its call.
        self._last_snapshot: SaveJob | None = None
        self._last_frozen: FrozenTensors | None = None
        # The next job is the first since the start or since a restore, and so tells the root where the run goes on.
        self.must_claim = True
        # Each job takes these as they are at its call.
        self.lineage = Lineage()
        self.hold: Hold | None = None

    def take_number(self) -> int:
        self.jobs += 1
        return self.jobs

    def save(
        self, state: Any, step: Any, metrics: Any, pin: bool, *, urgent: bool, protect: bool, temporary: bool
    ) -> SaveHandle:
        """`protect` keeps the save in memory with parity, even if the program takes no snapshots."""
        promise = SavePromise(step)
        if self._scheduler.admission.admit_save(urgent):
            seconds = promise.handle.wait_seconds = promise.elapsed
            waited = f"writes are behind, so the save of step {step} waited {seconds:.2f} s for a staging slot"
            self._warn_once("behind", f"{waited}; save less often, or see each report's wait_seconds")
        keep = protect or self.snapshots > 0
        request = SaveRequest(self.jobs + 1, promise, is_save=True, keep_in_memory=keep, pin=pin, temporary=temporary)
        return self._submit(request, state, metrics)

    def snapshot(self, state: Any, step: Any, metrics: Any, block: bool) -> SaveHandle:
        promise, every = SavePromise(step), self._options.local_every
        admitted = self._scheduler.admission.admit_snapshot(block)
        promise.handle.wait_seconds = promise.elapsed
        self.snapshots += 1
        to_disk = every is not None and self.snapshots % every == 0
        request = SaveRequest(self.jobs + 1, promise, False, keep_in_memory=True, to_disk=to_disk, is_admitted=admitted)
        return self._submit(request, state, metrics)

    def copy(self, state: Any, step: int, *, is_probe: bool) -> SaveHandle:
        """A snapshot for the guard. It is never skipped, and never becomes a save."""
        request = SaveRequest(self.jobs + 1, SavePromise(step), False, not is_probe, temporary=True, is_probe=is_probe)
        self._scheduler.admission.admit_save(urgent=True)
        self.snapshots += not is_probe
        return self._submit(request, state, None)

    def retake_skipped(self, *, as_save: bool) -> SavePromise | None:
        """Once idle. If the last snapshot was skipped, take it again, provided that all ranks still hold its state."""
        last, self._last_snapshot = self._last_snapshot, None
        if last is None or last.planned is not None or last.captured.progress.interruption is not None:
            return None
        if not isinstance(last.request.promise.outcome, SaveReport):
            return None
        frozen = self._last_frozen if as_save or self._scheduler.admission.admit_snapshot(block=True) else None
        self._last_frozen, admitted = None, frozen is not None
        promise = SavePromise(last.request.step)
        request = SaveRequest(self.take_number(), promise, as_save, keep_in_memory=not as_save, is_admitted=admitted)
        captured = replace(last.captured, frozen=frozen, progress=CopyProgress())
        job = self._scheduler.start(request, captured)
        self._unfenced = [job] if admitted else [*self._unfenced, job]
        return promise

    def fence_unless_skipped(self) -> None:
        """Like `fence`, but if the last snapshot was skipped, its tensors stay frozen for `retake_skipped`."""
        last = self._last_snapshot
        if last is not None and last in self._unfenced and self._last_frozen is not None:
            last.captured.progress.copied.wait()
            if last.planned is None:
                return
        self.fence()

    def fence(self, *, for_step: bool = False) -> None:
        """Wait until no job needs the live tensors. An optimizer's step does not wait while replicas are hashed."""
        jobs, is_hashing, self._last_frozen = self._unfenced, False, None
        # Newest first: thawing a tensor that a later job still shares would copy it.
        for job in reversed(jobs):
            began, frozen, progress = monotonic(), job.captured.frozen, job.captured.progress
            if job.request.is_admitted:
                (progress.copied if for_step else progress.released).wait()
                # Jobs are staged in order, so only the newest can still be hashing. The next fence then thaws.
                is_hashing = is_hashing or not progress.released.is_set()
            if frozen is not None and job.planned is None:
                frozen.drop()
            if frozen is not None and not is_hashing:
                frozen.thaw()
            seconds = monotonic() - began
            job.request.promise.handle.stall_seconds += seconds
            self._scheduler.outcomes.stats.stall_seconds += seconds
        # An optimizer may step on another thread than the one that saves.
        with self._lock:
            self._unfenced = [job for job in self._unfenced if is_hashing or job not in jobs]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._guard_buffers.clear()

    def _submit(self, request: SaveRequest, state: Any, metrics: Any) -> SaveHandle:
        promise, failure = request.promise, None
        try:
            captured = self._capture(request, state, metrics)
        except Exception as error:
            failure = as_waypost_error(error)
            # The job outlives this call, so its copy has no traceback, which would keep the program's frames alive.
            captured = Captured(failure=reworded(failure, str(failure)))
            promise.mark_reported()
        self.take_number()
        claim = None
        if self.must_claim and failure is None:
            claim, self.must_claim = self._scheduler.claim_early(request), False
        job, frozen = self._scheduler.start(request, captured), captured.frozen
        self._last_snapshot = None if request.is_save else job
        self._last_frozen = None if request.is_save or frozen is None or frozen.blocked_by else frozen
        if failure is not None:
            raise failure
        assert frozen is not None
        with self._lock:
            # Without optimizer steps no fence runs, so drop copied jobs here. The new job will thaw their tensors.
            self._unfenced = [old for old in self._unfenced if not old.captured.progress.copied.is_set()] + [job]
        if frozen.blocked_by and request.is_admitted:
            try:
                frozen.unblocked.wait()
            except BaseException:
                # The program continues and may write to the tensors, so this copy cannot be trusted.
                captured.progress.interruption = WaypostError("the save was interrupted before its tensors were copied")
                raise
        claim_wait = 0.0 if self._preparer.store_works else _CLAIM_SECONDS
        refusal = claim.exception() if claim is not None and wait([claim], claim_wait).done else None
        if isinstance(refusal, UnusableStoreError):
            promise.mark_reported()
            raise copy_of(refusal)
        seconds = promise.handle.stall_seconds = promise.elapsed
        self._scheduler.outcomes.stats.stall_seconds += seconds
        return promise.handle

    def _capture(self, request: SaveRequest, state: Any, metrics: Any) -> Captured:
        handle, watch = request.promise.handle, self._preparer.watch
        handle.step, metrics = _checked_step(handle.step), _checked_metrics(metrics)
        with collector_paused():
            walk = StateWalk(checked_state(state), self._placer)
            walk.check_complete()
            frozen = FrozenTensors(walk.leaves)
            if self._options.eager:
                frozen.await_all("eager=True")
            else:
                if (torn := self._scheduler.outcomes.torn) is not None:
                    watch.torn = f"an earlier checkpoint was torn: {torn}"
                frozen.hold(watch, self._guard_buffers)
            if self.must_claim:
                self._buffers = BufferRecord(state)
            captured = Captured(
                frozen, capture_generators(), metrics, self._buffers.unchanged(), self.lineage, self.hold
            )
        if frozen.blocked_by and request.is_admitted:
            handle.blocked_by = frozen.blocked_by
            # The guard's first copy comes before any step, and the program can do nothing about that.
            if self._warns_if_blocked and not request.temporary:
                self._warn_once("blocked", f"{request.doing} holds up training: {frozen.blocked_by}")
        return captured

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._unfenced and self._scheduler.threads.is_running("stage"):
            self.fence(for_step=True)
        self._preparer.before_step(optimizer)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning("%s", message)


def _checked_step(step: Any) -> int | None:
    try:
        if step is None or (not isinstance(step, bool) and 0 <= operator.index(step) < 1 << 62):
            return None if step is None else operator.index(step)
    except TypeError:
        pass
    raise UsageError(f"step must be a whole number of at least 0, not {step!r}")


def _checked_metrics(metrics: Any) -> dict[str, float]:
    if metrics is None:
        return {}
    try:
        if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
            raise TypeError
        numbers = {name: float(value.item() if hasattr(value, "item") else value) for name, value in metrics.items()}
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"metrics must map names to numbers, not {metrics!r}") from None
    for name, number in numbers.items():
        if not math.isfinite(number):
            _log.warning("the metric %s is %s, so this checkpoint is stored without it", name, number)
    return {name: number for name, number in numbers.items() if math.isfinite(number)}


class Preparer:
    """Before the first save: tries the state and the store, makes slots, and watches for writes.

    Only rank 0 is given the `root`.
    """

    def __init__(
        self,
        state: Callable[[], Mapping[Any, Any]],
        pool: SlotPool,
        cluster: Cluster,
        stability: Stability | None,
        root: Storage | None,
        rehearsal: Rehearsal,
    ) -> None:
        self._state, self._pool, self._cluster, self._root = state, pool, cluster, root
        # None for an engine that is handed its state only at the save.
        self._stability = stability
        # The store has taken a write, so the first save need not wait to hear whether it ever will.
        self.store_works = False
        self.watch, self._rehearsal = WriteWatch(), rehearsal
        # The id of the first optimizer that stepped. Each of its steps counts as one iteration of the loop.
        self._main_optimizer: int | None = None
        self._others: WeakValueDictionary[int, torch.optim.Optimizer] = WeakValueDictionary()
        self._process = os.getpid()

    def expect_training(self) -> None:
        """Call it at the start and after a restore. Only a state with an optimizer has steps that a save holds up."""
        inventory = TensorInventory(self._state())
        if self._stability is not None:
            self._stability.sample(inventory.tensors)
        if inventory.optimizers:
            self._prepare_slots(inventory, _IDLE_SECONDS)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) == self._main_optimizer and self._is_real_step():
            self.watch.before_step(optimizer, self._others.values())

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._main_optimizer not in (None, id(optimizer)):
            if id(optimizer) not in self._others and self._is_real_step():
                self._others[id(optimizer)] = optimizer
                self._rehearsal.after_first_step(self._state(), optimizer)
        elif self._is_real_step():
            if self._main_optimizer is not None:
                self.watch.after_step()
                return
            self._main_optimizer, inventory = id(optimizer), TensorInventory(self._state())
            # A teacher or a reference model is only restored, while another model trains.
            will_save = bool(inventory.optimizers) or inventory.is_trained_by(optimizer)
            if will_save and self._prepare_slots(inventory, 0.0) and self._root is not None and "://" in self._root.url:
                start_daemon("waypost-probe", self._try_store, self._root)
            self.watch.begin(inventory.tensors)
            self._rehearsal.after_first_step(self._state(), optimizer)
            if self._stability is not None:
                self._stability.resample_frozen(inventory.tensors)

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
        nbytes = int(inventory.staged_bytes(replicas) * (_SHARE_MARGIN if replicas > 1 else 1))
        if frozen := frozen_bytes(inventory.expected):
            nbytes -= nbytes * frozen // max(inventory.staged_bytes(1), frozen)
        device = next((tensor.device for tensor in inventory.tensors if tensor.is_cuda), torch.device("cpu"))
        return self._pool.prepare(nbytes, device, self._cluster.ranks_here, delay)
