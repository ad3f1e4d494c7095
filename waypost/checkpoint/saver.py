"""The save pipeline of one rank: the training thread freezes, one thread stages, and another writes and commits."""

import logging
import math
import operator
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from waypost.checkpoint import at_exit
from waypost.checkpoint.committer import Committer
from waypost.checkpoint.freeze import Frozen
from waypost.checkpoint.generators import capture_generators
from waypost.checkpoint.peers import Peers
from waypost.checkpoint.placement import Placer
from waypost.checkpoint.reports import SaveHandle, SaveReport
from waypost.checkpoint.save_job import SaveJob
from waypost.checkpoint.slots import SlotPool
from waypost.checkpoint.stager import Stager, release
from waypost.checkpoint.walk import Walk, checked_state
from waypost.errors import DeadlineError, UsageError, WaypostError, as_waypost_error, some_of

_log = logging.getLogger("waypost")
# Those whose Checkpointer was dropped unclosed. A finalizer may run anywhere, so the next Saver closes them.
_dropped: list["Saver"] = []


class Saver:
    """No wait here needs a deadline of its own: each ends when a job does, and every step of a job has one."""

    def __init__(self, peers: Peers, stager: Stager, committer: Committer, pool: SlotPool, slots: int) -> None:
        self._peers, self._stager, self._committer, self._pool = peers, stager, committer, pool
        self._slots, self._process = slots, os.getpid()
        self._placer = Placer()
        self._count = 0
        self._warned: set[str] = set()
        # Both queues are bounded by the number of slots.
        self._to_stage: SimpleQueue[SaveJob | None] = SimpleQueue()
        self._to_commit: SimpleQueue[SaveJob | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._changed = threading.Condition()
        self._holding_slots = self._unfinished = 0
        self._unfenced: list[SaveJob] = []
        self._failed: list[SaveHandle] = []
        self._hook: RemovableHandle | None = None
        self.closed = False
        at_exit.close_at_exit(self, self._linger, self.close)
        _close_dropped()

    def submit(self, state: Any, step: Any, metrics: Any, pin: bool, eager: bool) -> SaveHandle:
        """Collective. A state that this rank cannot save still takes its turn, so that the others learn why."""
        handle = SaveHandle(step)
        if self._holding_slots == self._slots:
            with self._changed:
                self._changed.wait_for(lambda: self._holding_slots < self._slots)
            handle.wait_seconds = monotonic() - handle._began
            self._warn_once(
                "behind",
                f"writes are behind, so the save of step {step} waited {handle.wait_seconds:.2f} s for a staging "
                "slot; save less often, or see each report's wait_seconds",
            )
        job = SaveJob(self._count + 1, handle, pin=pin)
        try:
            handle.step, job.metrics = _checked_step(step), _checked_metrics(metrics)
            walk = Walk(checked_state(state), self._placer)
            job.frozen, job.generators = Frozen(walk.leaves, eager=eager), capture_generators()
            if walk.unsaved:
                self._warn_once("unsaved", f"some parameters of {some_of(walk.unsaved)} are nowhere in the state")
        except Exception as error:
            job.failure, handle._reported = as_waypost_error(error), True
        failure = job.failure
        self._enqueue(job)
        if failure is not None:
            raise failure
        if job.frozen is not None and job.frozen.blocks:
            try:
                job.staged.wait()
            except BaseException:
                # The program runs on, and nothing holds the tensors still.
                job.failure = job.failure or WaypostError("the save was interrupted before its tensors were copied")
                raise
        handle.stall_seconds = monotonic() - handle._began
        return handle

    def fence(self) -> None:
        """Wait until no save needs the live tensors."""
        jobs = self._unfenced
        # Newest first: thawing a tensor that a later save still shares would copy it.
        for job in reversed(jobs):
            began = monotonic()
            job.staged.wait()
            if job.frozen is not None:
                job.frozen.thaw()
            job.handle.stall_seconds += monotonic() - began
        # An optimizer may step on another thread than the one that saves.
        with self._changed:
            self._unfenced = [job for job in self._unfenced if not any(job is done for done in jobs)]

    def drain(self) -> None:
        self.fence()
        self._await_jobs()

    def check_not_in_callback(self) -> None:
        if threading.current_thread() is self._committer.callback_thread:
            raise UsageError("on_commit cannot use its Checkpointer, which is waiting for it to return")

    def raise_failure(self, before: SaveHandle | None = None) -> None:
        """Raise the first error that the program has not been given yet. Later ones have been logged."""
        if not self._failed:
            return
        with self._changed:
            failed = [handle for handle in self._failed if handle is not before]
            self._failed = [handle for handle in self._failed if handle is before]
        for handle in failed:
            if not handle._reported:
                handle.wait()

    def stop(self) -> None:
        """Let the threads end, and free the slots, once the pending saves are done. It does not wait."""
        if not self.closed and os.getpid() == self._process:
            self._to_stage.put(None)
            _dropped.append(self)

    def owes_nothing(self) -> bool:
        """No save is pending, and none has failed without the program being told."""
        return not self._unfinished and all(handle._reported for handle in self._failed)

    def close(self, error: BaseException | None) -> None:
        """`error` is what the program is leaving with. A failed save has been logged, and does not mask it."""
        if self.closed:
            return
        self.check_not_in_callback()
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if error is not None:
            self._peers.hurry()
        self.drain()
        self.closed = True
        at_exit.forget(self)
        self._to_stage.put(None)
        for thread in self._threads:
            thread.join()
        if self._hook is not None:
            self._hook.remove()
        self._peers.leave(None if error is None else f"{type(error).__name__}: {error}")
        if error is None:
            self.raise_failure()

    def _linger(self, error: BaseException | None) -> None:
        if error is not None:
            self._peers.hurry()
        self._await_jobs()

    def _await_jobs(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished)

    def _enqueue(self, job: SaveJob) -> None:
        if not self._threads:
            loops = {"waypost-stage": self._stage_all, "waypost-commit": self._commit_all}
            self._threads = [threading.Thread(target=loop, name=name, daemon=True) for name, loop in loops.items()]
            for thread in self._threads:
                thread.start()
            self._hook = register_optimizer_step_pre_hook(self._before_step)
        with self._changed:
            # With no optimizer to call the fence, this is what keeps the list short. The new job takes over the thaw.
            self._unfenced = [earlier for earlier in self._unfenced if not earlier.staged.is_set()] + [job]
            self._count += 1
            self._holding_slots += 1
            self._unfinished += 1
        self._to_stage.put(job)

    def _before_step(self, *_: Any) -> None:
        # A forked child has the hook but not the stager.
        if self._unfenced and self._threads[0].is_alive():
            self.fence()

    def _stage_all(self) -> None:
        while self._stage(self._to_stage.get()):
            pass
        self._to_commit.put(None)

    def _stage(self, job: SaveJob | None) -> bool:
        if job is None:
            return False
        try:
            self._stager.begin(job)
        except Exception as error:
            release(job)
            self._settle(job, as_waypost_error(error))
            self._finish()
        else:
            self._to_commit.put(job)
            self._stager.fill(job)
        return True

    def _commit_all(self) -> None:
        while self._commit(self._to_commit.get()):
            pass
        self._pool.clear()

    def _commit(self, job: SaveJob | None) -> bool:
        if job is None:
            return False
        outcome: SaveReport | WaypostError
        try:
            outcome = self._committer.commit(job)
        except Exception as error:
            outcome = as_waypost_error(error)
        job.hashed.wait()
        self._stager.trusted = job.manifests if isinstance(outcome, SaveReport) else None
        # After a deadline, a late rank may still come for them.
        if job.posted and not isinstance(outcome, DeadlineError):
            self._peers.retract(job.digest_topic(self._peers.rank))
        self._settle(job, outcome)
        self._committer.tidy()
        self._finish()
        return True

    def _settle(self, job: SaveJob, outcome: SaveReport | WaypostError) -> None:
        slot, job.slot = job.slot, None
        if slot is not None and isinstance(outcome, SaveReport):
            self._pool.give_back(slot)
        elif slot is not None:
            # An abandoned thread may still be using it.
            slot.discard()
        if isinstance(outcome, WaypostError) and not job.handle._reported:
            _log.error("a save failed: %s", outcome)
        with self._changed:
            if isinstance(outcome, WaypostError):
                self._failed.append(job.handle)
            self._holding_slots -= 1
            job.handle._settle(outcome)
            self._changed.notify_all()

    def _finish(self) -> None:
        with self._changed:
            self._unfinished -= 1
            self._changed.notify_all()

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning("%s", message)


def _close_dropped() -> None:
    for saver in _dropped.copy():
        if saver.owes_nothing():
            with suppress(ValueError):  # another thread has taken it
                _dropped.remove(saver)
                saver.close(None)


os.register_at_fork(after_in_child=_dropped.clear)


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
