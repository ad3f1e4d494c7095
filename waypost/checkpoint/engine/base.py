"""The part of an `Engine` that knows nothing of steps: opening, waiting, closing, and agreeing among ranks."""

import os
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self, TypeVar

from waypost.checkpoint import hooks
from waypost.checkpoint.coordination.coordinator import CollectiveRounds
from waypost.checkpoint.engine.session import Role, open_session
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.state.streams import StreamGuard
from waypost.checkpoint.state.walk import checked_state
from waypost.errors import UsageError
from waypost.universal_format.storage import Url

T = TypeVar("T")


class EngineBase:
    """Holds a session open for `state`.

    The background threads belong to the session, which never refers to the engine. So an engine that the program drops
    lets go of the state, and its session finishes the pending saves.
    """

    def __init__(self, url: Url, state: Mapping[Any, Any], options: CheckpointerOptions, role: Role) -> None:
        self.location = url
        self.state: Mapping[Any, Any] = checked_state(state)
        self._streams = StreamGuard(state)
        installed, trains = replace(hooks.registry), role is Role.TRAINING
        self._observers: list[hooks.Observer] = [installed.launcher] if installed.launcher and trains else []
        # For the observers: the root's newest step at the last restore, and whether the guard is restoring.
        self.root_step: int | None = None
        self.is_rolling_back = False
        if installed.drill is not None:
            options, recorder = installed.drill(url, options)
            self._observers += [] if role is Role.ONE_SHOT else [recorder]
        self.options = options
        for observer in self._observers:
            observer.opening()
        engine = weakref.ref(self)
        session = open_session(url, lambda: getattr(engine(), "state", {}), options, role, installed, self._observers)
        self._session, self._saver, self.storage = session, session.saver, session.storage
        self.url, self.rank, self.size = session.storage.url, session.coordinator.rank, session.coordinator.size
        self.root_digest = session.root
        self._adapter_rounds = CollectiveRounds(session.coordinator, "adapter")
        self._on_drop = weakref.finalize(self, session.drop)
        self._on_drop.atexit = False

    @property
    def is_closed(self) -> bool:
        return self._session.closed or os.getpid() != self._session.process

    @property
    def in_on_commit(self) -> bool:
        """Whether the caller is this engine's `on_commit`, for which its saves are waiting."""
        return self._saver.in_on_commit

    def fence(self, *, for_step: bool = False) -> None:
        """`for_step` waits only as an optimizer's step does: for the copy, but not for the replicas' hashes."""
        self._saver.fence(for_step=for_step)

    def wait(self) -> None:
        self.check_open()
        self._saver.fence_unless_skipped()
        self._saver.wait()
        self._saver.outcomes.raise_any()

    def drain(self) -> None:
        """Like `wait`, but raise only what the next save would: no failure that a later commit has made harmless."""
        self.check_open()
        self.fence()
        self._saver.wait()
        self._saver.outcomes.raise_fatal()

    def close(self) -> None:
        # In a `finally` or an `except` this rank may be the only one to leave, and must not wait long for the others.
        self._close(None, deliberate=sys.exception() is None)

    def hand_over(self, *, keeps_snapshots: bool) -> None:
        """Close without committing the last snapshot, because the run goes on under another engine."""
        self._session.has_committed_last, self._session.ends_run = True, False
        self._saver.drops_snapshots = not keeps_snapshots
        self._close(None, deliberate=True)

    def abort(self, error: BaseException) -> None:
        """Close because of `error`. The other ranks are told of it, and snapshots stay in memory for the next start."""
        self._close(error, deliberate=not isinstance(error, SystemExit))

    def __enter__(self) -> Self:
        self.check_open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._close(None, deliberate=True)
        else:
            self.abort(error)

    def check_open(self) -> None:
        if self._session.closed:
            raise UsageError(f"the Checkpointer of {self.url} is closed")
        if os.getpid() != self._session.process:
            raise UsageError("a Checkpointer does not survive a fork; make one in the process that uses it")
        if self.in_on_commit:
            raise UsageError("on_commit cannot use its Checkpointer, which is waiting for it to return")

    def check_on_every_rank(self, doing: str, check: Callable[[], None]) -> None:
        """Collective. If `check` raises on any rank, all raise."""
        self._adapter_rounds.run(doing, check)

    def gather(self, doing: str, value: T) -> list[T]:
        """Collective. Every rank's `value`, which must be small and made of JSON's types."""
        values: list[T] = self._adapter_rounds.run(doing, lambda: value, list, (Any, Any))
        return values

    def decide_on_rank_zero(self, doing: str, decide: Callable[[], T]) -> T:
        """Collective. Rank 0 runs `decide` under the storage deadline, and all ranks get its result or its error."""
        rounds = self._adapter_rounds
        decided: T = rounds.run(doing, lambda: None, lambda _: rounds.watch(decide), (Any, Any))
        return decided

    def _close(self, error: BaseException | None, *, deliberate: bool) -> None:
        if self.is_closed:
            return
        self.check_open()
        self._streams.close()
        try:
            self._session.close(error, deliberate=deliberate)
        finally:
            if self._session.closed:
                # The finalizer would otherwise hold the session for as long as the engine lives.
                self._on_drop.detach()
                for observer in self._observers:
                    observer.closed(self, self._saver.unsaved_step)
