"""The `Store`: one run's root, for a program that saves and loads through DCP."""

import logging
import re
import threading
from collections.abc import Mapping, Sequence
from numbers import Integral
from types import TracebackType
from typing import Any, Self

from waypost.checkpoint.engine import Engine, Role
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import SaveHandle, Stats
from waypost.checkpoint.stray_roots import check_has_no_foreign, check_is_new
from waypost.errors import CorruptError, NotFoundError, UsageError, some_of
from waypost.integrations.dcp.reader import Reader
from waypost.integrations.dcp.writer import Writer
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, supervise
from waypost.universal_format.manifest import MANIFEST_FILE, Manifest
from waypost.universal_format.run_log import read_run
from waypost.universal_format.storage import Url, open_storage

_log = logging.getLogger("waypost")
# The others are for the levels on the nodes and for preemption, which need a Checkpointer in the loop.
_OPTIONS = (
    *("keep", "keep_every", "keep_best", "best_mode", "best_count", "on_commit", "group", "local", "timeout"),
    *("slots", "eager", "check_replicas", "storage_options", "single_writer"),
)


class Store:
    """Makes the writers and readers of the root at `url`. Making one is collective. `options` are Checkpointer's."""

    def __init__(self, url: Url, **options: Any) -> None:
        if others := sorted(options.keys() - set(_OPTIONS)):
            raise UsageError(f"a Store does not take {some_of(others)}; it takes {', '.join(_OPTIONS)}")
        self._url, self._storage_options = url, options.get("storage_options")
        self._timeout = options.get("timeout", DEFAULT_TIMEOUT)
        # It has a state only while DCP hands one over.
        self._engine = Engine(url, {}, CheckpointerOptions(memory=False, signals=(), **options), Role.SAVING)
        self._starting = threading.Lock()
        # What the program has loaded before its first save, and the run's newest step at that time.
        self._loaded: tuple[Manifest, int] | None = None

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    def steps(self) -> list[int]:
        """Those that the run can go on from, oldest first, once pending saves have ended. Empty for a new run.

        Checkpoints with NaN are left out, and so are those that a rollback or a fresh start has left behind.
        """
        self._engine.drain()
        return supervise(self._steps, self._timeout)

    def writer(self, step: int, *, metrics: Mapping[str, Any] | None = None, pin: bool = False) -> Writer:
        """The `storage_writer` for one `dcp.save` or `dcp.async_save`."""

        def start(state: dict[Any, Any]) -> SaveHandle:
            # After another stager it is DCP's thread that calls.
            with self._starting:
                self._engine.state = state
                try:
                    self._go_on_from_loaded(step)
                    return self._engine.save(step, metrics=metrics, pin=pin)
                finally:
                    self._engine.state = {}

        if step is None:
            raise UsageError("a writer needs the step that it saves")
        return Writer(start, self._engine.fence)

    def reader(
        self, step: int | None = None, *, strict: bool = True, skip: str | Sequence[str] = (), cast: bool = False
    ) -> Reader:
        """The `storage_reader` for `dcp.load`, of the newest checkpoint or that of `step`."""
        self._engine.drain()
        reach = {"timeout": self._timeout, "storage_options": self._storage_options}
        reader = Reader(self._url, step, strict=strict, skip=skip, cast=cast, **reach)
        if not self._engine.has_written:
            self._loaded = reader._stored.manifest, reader._newest_step
        # A drill learns from this that the program resumed, as it does from a Checkpointer's `restore`.
        self._engine.note_loaded()
        return reader

    def close(self) -> None:
        """Finish the pending saves, and free the staging memory."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._engine.__exit__(kind, error, traceback)

    def _go_on_from_loaded(self, step: int) -> None:
        """Do at the first save what a Checkpointer's `restore` does, so that the run is not taken for a new one."""
        loaded, self._loaded = self._loaded, None
        if loaded is not None:
            manifest, newest = loaded
            # A program that goes on past the newest step has only read the older one, as for a reference model.
            is_rollback = isinstance(step, Integral) and (manifest.step or 0) < newest and int(step) <= newest
            self._engine.resume_from(manifest, is_rollback=is_rollback)

    def _steps(self) -> list[int]:
        storage = open_storage(self._url, self._storage_options)
        run = read_run(storage)
        if run.current:
            # Choosing raises if they all hold NaN.
            if (notes := run.passed_over(run.choose())) and self._engine.rank == 0:
                _log.warning("%s", "; ".join(notes))
            return [found.step or 0 for found in run.current if found.healthy]
        if run.damage:
            raise CorruptError("; ".join(run.damage))
        # Taking any of these for a new run would start the training again.
        if storage.exists(MANIFEST_FILE):
            raise UsageError(f"{storage.url} is one checkpoint; give its run's root, or read it with Reader(url)")
        check_is_new(storage)
        if theirs := [name for name in storage.list("") if re.fullmatch(r"\.metadata|step[-_][0-9]+", name)]:
            raise NotFoundError(
                f"{storage.url} holds DCP's own files ({some_of(sorted(theirs))}); load them once with "
                "checkpoint_id=, and give the Store a new root"
            )
        if not run.history.was_asked_afresh:
            check_has_no_foreign(self._url, self._storage_options)
        return []
