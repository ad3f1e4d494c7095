"""The storage writer. It is also DCP's stager, so `async_save` copies the tensors only once."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from waypost.checkpoint.reports import SaveHandle, SaveReport
from waypost.checkpoint.torch_compat.dcp import flatten_state_dict
from waypost.errors import StateError, UsageError, WaypostError
from waypost.integrations.dcp.items import WithoutCheckpointId, check_planner, state_of_items

_log = logging.getLogger("waypost")


class Writer(WithoutCheckpointId, StorageWriter, AsyncStager):
    """The `storage_writer` for one `dcp.save` or `dcp.async_save`. `Store.writer` makes it.

    It saves everything that each rank holds, and ignores DCP's plan, which keeps one copy of what differs by rank.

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
            return self._start(state_of_items(items, paths))
        except WaypostError as error:
            # Log it too, since the program may never look at the future that DCP puts the error in.
            _log.error("a save failed: %s", error)
            raise
