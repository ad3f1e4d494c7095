"""The `Store`, which is one run's root for a program that saves and loads through DCP, and its storage writer."""

import io
import logging
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NoReturn, Self

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from waypost.checkpoint.engine import Engine, Role
from waypost.checkpoint.markers import RankIndependent
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import SaveHandle, SaveReport, Stats
from waypost.checkpoint.state.containers import holds, is_object
from waypost.checkpoint.stray_roots import check_has_no_foreign, check_is_new
from waypost.checkpoint.torch_compat.dcp import flatten_state_dict
from waypost.errors import CorruptError, NotFoundError, StateError, UsageError, WaypostError, some_of
from waypost.integrations.dcp.reader import Reader, WithoutCheckpointId, check_planner, opened_by
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, supervise
from waypost.universal_format.manifest import MANIFEST_FILE, Manifest, Path
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import Url, open_storage

_log = logging.getLogger("waypost")
# A Checkpointer's other options are for snapshots and preemption, which need it to be called in the training loop.
_OPTIONS = (
    *("keep", "keep_every", "keep_best", "best_mode", "best_count", "on_commit", "group", "local", "timeout"),
    *("slots", "eager", "check_replicas", "storage_options", "single_writer"),
)


class Writer(WithoutCheckpointId, StorageWriter, AsyncStager):
    """The `storage_writer` for one `dcp.save` or `dcp.async_save`. `Store.writer` makes it.

    It saves everything that each rank holds, and ignores DCP's plan, which keeps one copy of what differs by rank.
    It is also DCP's stager, so `async_save` copies the tensors only once.

    Attributes:
        report: The `SaveReport` once the checkpoint is committed, and None until then.

    Example:
        dcp.save(state, storage_writer=store.writer(step))
    """

    def __init__(self, start: Callable[[dict[Any, Any]], SaveHandle], fence: Callable[[], None]) -> None:
        self.report: SaveReport | None = None
        self._start, self._fence = start, fence
        self._staged: SaveHandle | StateError | None = None
        self._used = False

    @property
    def should_synchronize_after_execute(self) -> bool:
        return False

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Starts the save on the training thread, and leaves DCP's thread nothing to do but wait for it."""
        try:
            self._staged = self._begin(*flatten_state_dict(state_dict))
        except StateError as error:
            # Raise it on DCP's thread: it may be this rank's alone, and the other ranks would wait for that thread.
            self._staged = error
        return {}

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        staged, self._staged = self._staged, None
        if isinstance(staged, StateError):
            raise staged
        if staged is not None:
            self.report = staged.wait()
        check_planner(planner, DefaultSavePlanner)
        if staged is None:
            assert isinstance(planner, DefaultSavePlanner)
            handle = self._begin(planner.state_dict, planner.mappings)
            self._fence()
            self.report = handle.wait()
        done: Future[list[WriteResult]] = Future()
        done.set_result([])
        return done

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the ranks were connected when the Store was made."""

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Do nothing: the commit needs all ranks, and so was part of `write_data`."""

    def synchronize_staging(self) -> None:
        self._fence()

    def close(self) -> None:
        """Do nothing: the staging memory belongs to the Store."""

    def __reduce__(self) -> NoReturn:
        raise UsageError("waypost's writer cannot go to another process; use AsyncCheckpointerType.THREAD, the default")

    def _begin(self, items: dict[str, Any], paths: dict[str, Any]) -> SaveHandle:
        if self._used:
            raise UsageError("a writer serves one save; call store.writer(step) for each")
        self._used = True
        try:
            return self._start(_state_of_items(items, paths))
        except WaypostError as error:
            # Log it too, since the program may never look at the future that DCP puts the error in.
            _log.error("a save failed: %s", error)
            raise


class _PlainItem:
    """Wraps a value that is no tensor, so that it is stored as an entry of its own and not inside its dict's."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def state_dict(self) -> Any:
        if holds(self.value, is_object):
            raise StateError(
                f"DCP would pickle this {type(self.value).__name__}; it calls state_dict() only at the top of the "
                "state, and finds tensors only in dicts and lists"
            )
        return self.value.getvalue() if isinstance(self.value, io.BytesIO) else self.value

    def load_state_dict(self, value: Any) -> None:
        self.value = value


def _state_of_items(items: Mapping[str, Any], paths: Mapping[str, Path]) -> dict[Any, Any]:
    """Nest DCP's items by path. Lists become dicts too, so that anything that is no dict is one item."""
    state: dict[Any, Any] = {}
    for key, item in items.items():
        parent = state
        for part in paths[key][:-1]:
            parent = parent.setdefault(part, {})
        # A state dict does not say which tensors are buffers, and to DCP any rank's copy is as good as another's.
        parent[paths[key][-1]] = RankIndependent(item) if isinstance(item, torch.Tensor) else _PlainItem(item)
    return state


class Store:
    """Makes the DCP storage writers and readers of one run's root. Making a Store is collective.

    Args:
        url: The run's root.
        **options: Those of `waypost.Checkpointer`, except the ones for snapshots and preemption.

    Raises:
        UsageError: An option does not apply, or cannot be right.

    Example:
        with Store("s3://bucket/run", keep=3) as store:
            if store.steps():
                dcp.load(state, storage_reader=store.reader())
            dcp.save(state, storage_writer=store.writer(step))
    """

    def __init__(self, url: Url, **options: Any) -> None:
        if others := sorted(options.keys() - set(_OPTIONS)):
            raise UsageError(f"a Store does not take {some_of(others)}; it takes {', '.join(_OPTIONS)}")
        self._url, self._storage_options = url, options.get("storage_options")
        self._timeout = options.get("timeout", DEFAULT_TIMEOUT)
        # The engine has a state only while a writer starts a save.
        self._engine = Engine(url, {}, CheckpointerOptions(memory=False, signals=(), **options), Role.SAVING)
        self._starting = threading.Lock()
        # What the program has loaded before its first save, and the run's newest step at that time.
        self._loaded: tuple[Manifest, int] | None = None

    @property
    def stats(self) -> Stats:
        """What this Store has saved so far."""
        return self._engine.stats

    def steps(self) -> list[int]:
        """Wait for pending saves, and list the steps that the run can continue from.

        Returns:
            Oldest first, without those that hold NaN or that a rollback or a fresh start left behind.

        Raises:
            NotFoundError: The root holds only DCP's or another framework's own checkpoints.
        """
        self._engine.drain()
        return supervise(self._steps, self._timeout)

    def writer(self, step: int, *, metrics: Mapping[str, Any] | None = None, pin: bool = False) -> Writer:
        """Make the writer for one save.

        Args:
            step: The number of steps that the state has been trained for.
            metrics: Names and numbers to store with it, as for `keep_best`.
            pin: Exempt it from `keep`.

        Returns:
            The `storage_writer` for one `dcp.save` or `dcp.async_save`.

        Raises:
            UsageError: `step` is None.
        """

        def start(state: dict[Any, Any]) -> SaveHandle:
            # With `async_stager=`, it is DCP's thread that calls this.
            with self._starting:
                self._engine.state = state
                try:
                    self._resume_from_loaded(step)
                    return self._engine.save(step, metrics=metrics, pin=pin)
                finally:
                    self._engine.state = {}

        if step is None:
            raise UsageError("a writer needs the step that it saves")
        return Writer(start, self._engine.fence)

    def reader(
        self, step: int | None = None, *, strict: bool = True, skip: str | Sequence[str] = (), cast: bool = False
    ) -> Reader:
        """Wait for pending saves, and open a checkpoint. Loading an older one and saving on from it is a rollback.

        Args:
            step: As for `Reader`, whose errors it also raises.
            strict: As for `Reader`.
            skip: As for `Reader`.
            cast: As for `Reader`.

        Returns:
            The `storage_reader` for `dcp.load`.
        """
        self._engine.drain()
        access = {"timeout": self._timeout, "storage_options": self._storage_options}
        reader = Reader(self._url, step, strict=strict, skip=skip, cast=cast, **access)
        if not self._engine.has_written:
            self._loaded = opened_by(reader)
        # A drill learns from this that the program resumed, as it does from a Checkpointer's `restore`.
        self._engine.note_loaded()
        return reader

    def close(self) -> None:
        """Finish the pending saves, and free the staging memory."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._engine.__exit__(*exception)

    def _resume_from_loaded(self, step: int) -> None:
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
            # `choose` raises if every checkpoint holds NaN.
            if (notes := run.passed_over(run.choose())) and self._engine.rank == 0:
                _log.warning("%s", "; ".join(notes))
            return [found.step or 0 for found in run.finite]
        if run.damage:
            raise CorruptError("; ".join(run.damage))
        # Refuse a folder that only looks like a new run, or the training would start again.
        if storage.exists(MANIFEST_FILE):
            raise UsageError(f"{storage.url} is one checkpoint; give its run's root, or read it with Reader(url)")
        check_is_new(storage)
        if dcp_files := [name for name in storage.list("") if re.fullmatch(r"\.metadata|step[-_][0-9]+", name)]:
            raise NotFoundError(
                f"{storage.url} holds DCP's own files ({some_of(sorted(dcp_files))}); load them once with "
                "checkpoint_id=, and give the Store a new root"
            )
        if not run.history.fresh_start_was_requested:
            check_has_no_foreign(self._url, self._storage_options)
        return []
