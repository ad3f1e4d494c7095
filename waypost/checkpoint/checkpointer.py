"""The public `Checkpointer`. The work is done by its `engine.Engine`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import TracebackType
from typing import Any, Self

from waypost.checkpoint.engine import Engine
from waypost.checkpoint.guarding import StepGuard
from waypost.checkpoint.guarding.loop import StepLoop, Steps, checked_count
from waypost.checkpoint.guarding.verdict import LoneChecks
from waypost.checkpoint.options import DEFAULT_FOLDER, CheckpointerOptions, ReplicaCheck
from waypost.checkpoint.reports import PreemptionReport, RestoreReport, SaveHandle, SaveReport, Stats
from waypost.recovery.guard import Guard, checked_guard
from waypost.runtime.deadlines import DEFAULT_TIMEOUT
from waypost.runtime.signals import DEFAULT_SIGNALS
from waypost.universal_format.storage import Url


class Checkpointer:
    """Saves `state` to the root at `url` in the background, and restores it on any layout.

    Making one, `steps`, `check`, `restore`, `claim`, `save`, `snapshot`, `should_stop` and closing are collective:
    every rank of the group makes the same calls in the same order, and a failed call raises the same error on all.

    Args:
        url: The run's root: a path, or an fsspec URL as a `str`.
        state: A dict of modules, optimizers, objects with `state_dict`, tensors and plain values. Each save reads it.
        keep: Keep only the newest so many saves. By default all are kept.
        keep_every: Also keep each step that is a multiple of this. Needs `keep`.
        keep_best: Also keep the best saves by this name in their `metrics`. Needs `keep`.
        best_mode: Whether the best is the "min" or the "max".
        best_count: How many of the best to keep.
        on_commit: Called on rank 0, in the background, with the `SaveReport` of each save once others can load it.
        group: The process group of the ranks that take part. By default, all ranks.
        local: True for this rank alone.
        timeout: Seconds that the store or another rank may go without progress.
        slots: How many saves may be pending. Each takes one copy of this rank's share of the state.
        eager: Copy everything before `save` returns.
        check_replicas: "sample" compares all replicas in saves and a sample in snapshots; or "always", or "never".
        staging_dir: Where the slots are. It should be a tmpfs.
        storage_options: For the store, as s3fs or fsspec takes them.
        single_writer: Accept a store without an exclusive create, on your word that one job writes there at a time.
        memory: False stages in private memory, which leaves no snapshot for a restart.
        memory_keep: How many whole snapshots are never overwritten.
        redundancy: `(k, m)` for parity on other nodes, `(1, m)` for replicas, None for neither.
        node: Which node this rank is on. By default `$WAYPOST_NODE`, or the host.
        local_dir: A folder on each node's own disk, as a level between memory and the root.
        local_keep: How many checkpoints `local_dir` keeps.
        local_every: Every so many snapshots, one goes to `local_dir` too.
        signals: The signals that count as a preemption.
        grace: Seconds that the scheduler allows after such a signal.
        mtbf: The job's mean seconds between failures. A snapshot then becomes a save whenever one is due.

    Raises:
        UsageError: An option cannot be right.
        DeadlineError: Another rank did not make its Checkpointer in time.

    Example:
        with waypost.Checkpointer("runs/a", {"model": model, "optimizer": optimizer}, keep=3) as ckpt:
            for step in ckpt.steps(1000, save_every=100):
                train_one_step()
    """

    def __init__(
        self,
        url: Url,
        state: Mapping[Any, Any],
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: str | None = None,
        best_mode: str = "min",
        best_count: int = 1,
        on_commit: Callable[[SaveReport], object] | None = None,
        group: Any = None,
        local: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        slots: int = 2,
        eager: bool = False,
        check_replicas: ReplicaCheck = "sample",
        staging_dir: Url = DEFAULT_FOLDER,
        storage_options: Mapping[str, Any] | None = None,
        single_writer: bool = False,
        memory: bool = True,
        memory_keep: int = 1,
        redundancy: tuple[int, int] | None = (4, 1),
        node: str | int | None = None,
        local_dir: Url | None = None,
        local_keep: int = 2,
        local_every: int | None = None,
        signals: Iterable[int] = DEFAULT_SIGNALS,
        grace: float | None = None,
        mtbf: float | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "url", "state")}
        self._engine = Engine(url, state, CheckpointerOptions(**options))
        self._loop: StepLoop | None = None
        self._lone_checks: LoneChecks | None = None

    @property
    def state(self) -> Mapping[Any, Any]:
        """The dict that is saved and restored."""
        return self._engine.state

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        self._engine.state = state

    @property
    def url(self) -> str:
        """The root, as an absolute path or a URL without secrets."""
        return self._engine.url

    @property
    def stats(self) -> Stats:
        """What this Checkpointer has done so far."""
        return self._engine.stats

    @property
    def save_interval(self) -> float | None:
        """With `mtbf`, the seconds between saves that this rank's measurements call for; None before a save."""
        return self._engine.save_interval

    @property
    def preemption(self) -> PreemptionReport | None:
        """Once the ranks have saved for a preemption: why, at which step, and where that is kept so far."""
        return self._engine.preemption

    def steps(self, total: int, *, save_every: int | None = None, guard: Guard | bool = True) -> Steps:
        """Restore, unless the program already has, and count the steps that are left to train, from 0.

        A snapshot follows each step, and a save every `save_every` steps and the last. After a preemption the loop ends
        early, and `preemption` says so. If the training goes bad it rolls back, so the numbers can go back and jump.

        Args:
            total: How many steps the whole run has.
            save_every: By default only the end is saved to the root, and what `mtbf` asks for.
            guard: A `Guard` with other options, or False for no checks and no rollbacks.

        Returns:
            An iterator over the steps' numbers.

        Raises:
            UsageError: An argument cannot be right.
            DivergenceError: From the iterator, if rolling back has not helped. The last good state is saved.
            WaypostError: What `restore`, `save` and `snapshot` raise.
        """
        engine, options = self._engine, checked_guard(guard)
        total = checked_count("total", total, 0)
        save_every = None if save_every is None else checked_count("save_every", save_every, 1)
        engine.check_open()
        start = None if self._loop is None else self._loop.left_at
        if start is None:
            start = self.restore().step if engine.step is None else engine.step
        self._end_loop(saves=start >= total)
        self._loop = StepLoop(engine, total, save_every)
        step_guard = None if options is None else StepGuard(engine, options, around_copy=self._calling_hooks)
        return self._loop.steps(self, start, step_guard)

    def check(self, *, loss: Any = None, grad_norm: Any = None) -> bool:
        """Ask, after the backward pass, whether the optimizer may step. All ranks get the same answer.

        After a no, the buffers are as before the step. It may be called for each microbatch, and a no then stands for
        the rest of the step. Outside `steps` it judges only whether the numbers are finite, and nothing rolls back.

        Args:
            loss: This rank's loss, as a tensor, a number or a list of them. None on a rank that has none.
            grad_norm: What `clip_grad_norm_` returned. By default the gradients of the state's optimizers are measured.

        Returns:
            False if the step is to be skipped. True for an overflow that a GradScaler will skip itself.

        Raises:
            DeadlineError: Another rank has not called it within `timeout`.
        """
        self._engine.check_open()
        if self._loop is not None and self._loop.is_running:
            return self._loop.check(loss, grad_norm)
        self._lone_checks = self._lone_checks or LoneChecks(self._engine)
        return self._lone_checks.check(loss, grad_norm)

    def restore(
        self,
        *,
        step: int | None = None,
        strict: bool = True,
        skip: str | Sequence[str] = (),
        cast: bool = False,
        generators: bool = True,
    ) -> RestoreReport:
        """Fill the state from the newest checkpoint that is whole and finite on any levels, and print one line.

        Args:
            step: Restore this step instead. The next write then rolls the run back to it.
            strict: False reports missing and unexpected names instead of raising.
            skip: Names or patterns to leave as they are.
            cast: Convert between floating-point dtypes.
            generators: False leaves the process's random generators alone.

        Returns:
            What was restored. For a new run `found` is False and `step` is 0.

        Raises:
            MismatchError: The checkpoint does not fit the state. Nothing was changed.
            NotFoundError: There is no checkpoint of `step`, or `url` holds checkpoints but is no run's root.
            CorruptError: The run has checkpoints, and none is whole.
        """
        self._lone_checks = None
        if self._loop is not None:
            self._loop.note_restore()
        return self._engine.restore(step=step, strict=strict, skip=skip, cast=cast, generators=generators)

    def claim(self, *, fresh: bool = False) -> None:
        """Become the root's writer now and not at the first snapshot, which then works even if the root is down.

        Args:
            fresh: Begin the run anew. What the root and the nodes hold is kept, but no later restore goes back to it.

        Raises:
            StorageError: The root cannot be written to.
        """
        if fresh and self._loop is not None:
            self._loop.note_restore()
        self._engine.claim(fresh=fresh)

    def save(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None, pin: bool = False
    ) -> SaveHandle:
        """Checkpoint the state as it is now, in the background. It blocks only while `slots` saves are pending.

        Args:
            step: The number of steps that the state has been trained for.
            metrics: Names and numbers to store with it, as for `keep_best`.
            pin: Exempt it from `keep`.

        Returns:
            A handle, whose `wait` returns once the checkpoint is committed.

        Raises:
            StateError: The state holds something that cannot be stored.
            WaypostError: Earlier saves have failed for good. This one has still started.
        """
        self._before_checkpoint(step, is_save=True)
        return self._engine.save(step, metrics=metrics, pin=pin)

    def snapshot(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None, block: bool = False
    ) -> SaveHandle:
        """Like `save`, but only to the memory of this node and its peers.

        It becomes a save after a preemption signal, or when `mtbf` says that one is due.

        Args:
            step: As for `save`.
            metrics: As for `save`.
            block: Wait for a free slot. By default a snapshot for which any rank has none is skipped on all.

        Returns:
            A handle, whose `wait` returns once the snapshot is whole or has been skipped.

        Raises:
            UsageError: The Checkpointer was made with `memory=False`.
            WaypostError: As for `save`.
        """
        self._before_checkpoint(step, is_save=False)
        return self._engine.snapshot(step, metrics=metrics, block=block)

    def record_recovery(self, **facts: Any) -> None:
        """Wait for everything pending, and note an inexact recovery in the lineage of all later checkpoints.

        Args:
            **facts: What happened, the same on every rank.

        Raises:
            UsageError: A fact cannot be written as JSON, or is not finite.
        """
        self._engine.record_recovery(facts)

    def should_stop(self, step: int | None = None) -> bool:
        """Ask whether the loop should end for a preemption.

        Args:
            step: Makes this call a step boundary, for a loop that does not save or take a snapshot at every step.

        Returns:
            Whether all ranks have begun their save for a preemption.
        """
        if step is None or (self._loop is not None and self._loop.is_past(step)):
            return self._engine.should_stop()
        self._before_checkpoint(step, is_save=False)
        return self._engine.should_stop(step)

    def preempt(self) -> None:
        """Act as if a preemption signal had come. Any thread of any one rank may call it."""
        self._engine.preempt()

    def fence(self) -> None:
        """Wait until pending saves have copied the live tensors. Every optimizer's step does this by itself."""
        self._engine.fence()

    def wait(self) -> None:
        """Wait until every pending save is committed and every snapshot whole.

        Raises:
            WaypostError: Why one of them failed.
        """
        self._engine.wait()

    def close(self) -> None:
        """Finish the pending saves, commit the newest snapshot, and free the memory. Closing twice is harmless.

        Raises:
            WaypostError: The run's newest state could not be saved.
        """
        self._end_loop(saves=sys.exception() is None)
        self._engine.close()

    def __enter__(self) -> Self:
        self._engine.check_open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._end_loop(saves=error is None)
        self._engine.__exit__(kind, error, traceback)

    def _calling_hooks(self) -> AbstractContextManager[Any]:
        """What a subclass does around each save, for those that the guard makes without `save`."""
        return nullcontext()

    def _before_checkpoint(self, step: int | None, *, is_save: bool) -> None:
        if self._loop is not None:
            self._loop.before_save(step, is_save=is_save)

    def _end_loop(self, *, saves: bool) -> None:
        loop, self._loop, self._lone_checks = self._loop, None, None
        if loop is None:
            return
        loop.close()
        try:
            if saves:
                loop.save_what_is_left(self)
        except BaseException as error:
            self._engine.abort(error)
            raise


def engine_of(checkpointer: Checkpointer) -> Engine:
    """For the adapters, which need more than the public methods."""
    return checkpointer._engine
