"""The training thread's half of saving: it freezes the state, hands it to the pipeline, and fences."""

import logging
import math
import operator
import threading
from collections.abc import Mapping
from concurrent.futures import wait
from time import monotonic
from typing import Any

import torch

from waypost.checkpoint.reports import SaveHandle
from waypost.checkpoint.restore.choice import Unfinished
from waypost.checkpoint.save.freeze import Frozen
from waypost.checkpoint.save.preparing import Preparer
from waypost.checkpoint.save.save_job import SaveJob
from waypost.checkpoint.save.scheduler import SaveScheduler
from waypost.checkpoint.state.collector import collector_paused
from waypost.checkpoint.state.generators import capture_generators
from waypost.checkpoint.state.placement import Placer
from waypost.checkpoint.state.walk import Walk, checked_state
from waypost.checkpoint.torch_compat.step_hooks import around_steps
from waypost.errors import StorageError, UnusableStoreError, UsageError, WaypostError, as_waypost_error

_log = logging.getLogger("waypost")
# How long the first write waits to hear whether the root can be claimed. One that is down must not hold training up.
_CLAIM_SECONDS = 5.0


class Saver:
    """Its calls are collective. A state that one rank cannot save still takes its turn, to tell the others why."""

    def __init__(
        self,
        scheduler: SaveScheduler,
        preparer: Preparer,
        eager: bool,
        local_every: int | None,
        redundant: bool,
        tells_why_blocked: bool,
    ) -> None:
        self._scheduler, self._eager, self._local_every = scheduler, eager, local_every
        self.preparer, self._redundant, self._tells_why_blocked = preparer, redundant, tells_why_blocked
        # What was restored is not in the root. All ranks know this alike.
        self.resumed_from_nodes = False
        self._placer = Placer()
        self._count = self.snapshots = 0
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        self._unfenced: list[SaveJob] = []
        self._hooks = around_steps(self._before_step, preparer.after_step)
        self._guard_buffers: dict[torch.device, torch.Tensor] = {}
        # The last job, if it is a snapshot, and as long as its tensors are still those of the call, their copies.
        self._last_snapshot: SaveJob | None = None
        self._held: Frozen | None = None
        # The next job is the first since the start or since a restore, and so tells the root where the run goes on.
        self.must_claim = True

    @property
    def next_number(self) -> int:
        return self._count + 1

    def save(self, state: Any, step: Any, metrics: Any, pin: bool, urgent: bool = False) -> SaveHandle:
        handle = SaveHandle(step)
        if self._scheduler.admit_save(urgent):
            handle.wait_seconds = monotonic() - handle._began
            self._warn_once(
                "behind",
                f"writes are behind, so the save of step {step} waited {handle.wait_seconds:.2f} s for a staging "
                "slot; save less often, or see each report's wait_seconds",
            )
        # Until such a save is committed, the nodes hold the only copy of much work.
        lasting = self.snapshots > 0 or (self._redundant and (urgent or self.resumed_from_nodes))
        return self._submit(SaveJob(self._count + 1, handle, saved=True, lasting=lasting, pin=pin), state, metrics)

    def snapshot(self, state: Any, step: Any, metrics: Any, block: bool) -> SaveHandle:
        job = SaveJob(self._count + 1, SaveHandle(step), saved=False, lasting=True)
        job.busy = not self._scheduler.admit_snapshot(block)
        job.handle.wait_seconds = monotonic() - job.handle._began
        self.snapshots += 1
        job.to_disk = self._local_every is not None and self.snapshots % self._local_every == 0
        return self._submit(job, state, metrics)

    def finish(self, save: Unfinished) -> None:
        self._count += 1
        self._scheduler.finish(self._count, save)

    def retake_skipped(self, *, saved: bool) -> SaveHandle | None:
        """Once idle. If the last snapshot was skipped, take it again, provided that all ranks still hold its state."""
        last, self._last_snapshot = self._last_snapshot, None
        if last is None or last.plan is not None or last.failure is not None or not last.handle.done():
            return None
        if isinstance(last.handle._outcome, WaypostError):
            return None
        held = self._held if saved or self._scheduler.admit_snapshot(block=True) else None
        self._count += 1
        job = SaveJob(self._count, SaveHandle(last.handle.step), saved=saved, lasting=not saved, metrics=last.metrics)
        job.frozen, job.generators, job.busy, self._held = held, last.generators, held is None, None
        self._scheduler.start(job)
        self._unfenced = [*self._unfenced, job] if held is None else [job]
        return job.handle

    def commit_newest(self) -> SaveHandle | None:
        """Once idle. Commit the newest checkpoint that memory holds, unless the root has it or cannot take it."""
        job = self._scheduler.unsaved
        if job is None or (job.saved and not isinstance(job.handle._outcome, StorageError)):
            return None
        self._count += 1
        return self._scheduler.promote(job, self._count)

    def commit_diverged(self) -> SaveHandle | None:
        """Once idle. Commit the last snapshot if it holds NaN, which may be in no tensor that matters to the user."""
        job = self._scheduler.diverged
        if job is None or job.saved:
            return None
        self._count += 1
        return self._scheduler.promote(job, self._count)

    def settle(self) -> None:
        """Like `fence`, but the state of a last snapshot that was skipped is still held for `retake_skipped`."""
        last = self._last_snapshot
        if last is not None and last in self._unfenced and self._held is not None:
            last.staged.wait()
            if last.plan is None:
                return
        self.fence()

    def fence(self, *, for_step: bool = False) -> None:
        """Wait until no job needs the live tensors. An optimizer's step does not wait while replicas are hashed."""
        jobs, is_hashing, self._held = self._unfenced, False, None
        # Newest first: thawing a tensor that a later job still shares would copy it.
        for job in reversed(jobs):
            began = monotonic()
            if not job.busy:
                (job.staged if for_step else job.released).wait()
                # Jobs are staged in order, so only the newest can still be hashing. The next fence then thaws.
                is_hashing = is_hashing or not job.released.is_set()
            if job.frozen is not None and job.plan is None:
                job.frozen.drop()
            if job.frozen is not None and not is_hashing:
                job.frozen.thaw()
            seconds = monotonic() - began
            job.handle.stall_seconds += seconds
            self._scheduler.stats.stall_seconds += seconds
        # An optimizer may step on another thread than the one that saves.
        with self._lock:
            self._unfenced = [job for job in self._unfenced if is_hashing or job not in jobs]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._guard_buffers.clear()

    def _submit(self, job: SaveJob, state: Any, metrics: Any) -> SaveHandle:
        handle = job.handle
        try:
            handle.step, job.metrics = _checked_step(handle.step), _checked_metrics(metrics)
            with collector_paused():
                self._freeze(job, state)
        except Exception as error:
            job.failure, handle._reported = as_waypost_error(error), True
        failure = job.failure
        self._count += 1
        claim = None
        if self.must_claim and failure is None:
            claim, self.must_claim = self._scheduler.claim_early(job), False
        self._last_snapshot = None if job.saved else job
        self._held = job.frozen if job.frozen is not None and not (job.frozen.blocked_by or job.saved) else None
        self._scheduler.start(job)
        if failure is not None:
            raise failure
        if job.frozen is not None:
            with self._lock:
                # With no optimizer to fence, this is what keeps the list short. The new job takes over the thaw.
                self._unfenced = [earlier for earlier in self._unfenced if not earlier.staged.is_set()] + [job]
        if job.frozen is not None and job.frozen.blocked_by and not job.busy:
            try:
                job.frozen.unblocked.wait()
            except BaseException:
                # The program runs on, and nothing holds the tensors still.
                job.failure = job.failure or WaypostError("the save was interrupted before its tensors were copied")
                raise
        patience = 0.0 if self.preparer.store_works else _CLAIM_SECONDS
        refusal = claim.exception() if claim is not None and wait([claim], patience).done else None
        if isinstance(refusal, UnusableStoreError):
            handle._reported = True
            raise refusal
        handle.stall_seconds = monotonic() - handle._began
        self._scheduler.stats.stall_seconds += handle.stall_seconds
        return handle

    def _freeze(self, job: SaveJob, state: Any) -> None:
        walk = Walk(checked_state(state), self._placer)
        walk.check_complete()
        frozen = Frozen(walk.leaves)
        if self._eager:
            frozen.await_all("eager=True")
        else:
            if self._scheduler.failures.torn is not None:
                self.preparer.watch.torn = f"an earlier checkpoint was torn: {self._scheduler.failures.torn}"
            frozen.hold(self.preparer.watch, self._guard_buffers)
        job.frozen, job.generators = frozen, capture_generators()
        if frozen.blocked_by and not job.busy:
            job.handle.blocked_by = frozen.blocked_by
            if self._tells_why_blocked:
                self._warn_once("blocked", f"{job.doing} holds up training: {frozen.blocked_by}")

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._unfenced and self._scheduler.running:
            self.fence(for_step=True)
        self.preparer.before_step(optimizer)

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
