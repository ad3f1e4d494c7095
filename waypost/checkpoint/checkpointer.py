"""The `Checkpointer`: one training run's connection to its root."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self, get_args

import torch

from waypost import __version__
from waypost.checkpoint.committer import Committer
from waypost.checkpoint.peers import Peers
from waypost.checkpoint.reports import RestoreReport, SaveHandle, SaveReport
from waypost.checkpoint.restore import Request, Restore
from waypost.checkpoint.retention import Retention
from waypost.checkpoint.saver import Saver
from waypost.checkpoint.slots import DEFAULT_FOLDER, SlotPool
from waypost.checkpoint.stager import ReplicaCheck, Stager
from waypost.checkpoint.walk import checked_state
from waypost.errors import UsageError
from waypost.universal_format.deadlines import DEFAULT_TIMEOUT, checked_timeout
from waypost.universal_format.manifest import Lineage
from waypost.universal_format.storage import Url, open_storage


class Checkpointer:
    """Saves `state` to the root at `url` in the background, and restores it on any layout.

    Making one, `save` and `restore` are collective over `group`. docs/api.md describes every option.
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
    ) -> None:
        retention = Retention(keep, keep_every, keep_best, best_mode, best_count)
        if type(slots) is not int or slots < 1:
            raise UsageError(f"slots must be a whole number of at least 1, not {slots!r}")
        if check_replicas not in get_args(ReplicaCheck):
            raise UsageError(f"check_replicas must be one of {get_args(ReplicaCheck)}, not {check_replicas!r}")
        if on_commit is not None and not callable(on_commit):
            raise UsageError(f"on_commit must be a function that takes a SaveReport, not {on_commit!r}")
        if not isinstance(staging_dir, str | os.PathLike):
            raise UsageError(f"staging_dir must be the path of a folder, not {staging_dir!r}")
        self.state = checked_state(state)
        self._storage = open_storage(url, storage_options, single_writer=single_writer)
        self._peers = Peers(group, local, checked_timeout(timeout))
        self._eager, self._restores, self._process = eager, 0, os.getpid()
        pool = SlotPool(os.fspath(staging_dir))
        pool.expect(_bytes_at_least(state) // self._peers.size)
        producer = {"waypost": __version__, "torch": str(torch.__version__)}
        self._committer = Committer(self._peers, self._storage, retention, on_commit)
        stager = Stager(self._peers, pool, check_replicas, producer)
        self._saver = Saver(self._peers, stager, self._committer, pool, slots)
        # Nothing that lives on refers to `self`, so one that is dropped unclosed still gives its memory back.
        weakref.finalize(self, self._saver.stop).atexit = False

    @property
    def url(self) -> str:
        return self._storage.url

    def restore(
        self,
        *,
        step: int | None = None,
        strict: bool = True,
        skip: str | Sequence[str] = (),
        cast: bool = False,
        generators: bool = True,
    ) -> RestoreReport:
        """Restore the newest whole checkpoint, or that of `step`, into the state. A new root restores nothing."""
        self.wait()
        self._restores += 1
        request = Request(step, strict, skip, cast, bool(generators))
        restore = Restore(self._peers, self._storage, self.state, request, f"restore-{self._restores}")
        try:
            report = restore.run()
        finally:
            self._committer.damaged |= {path.rpartition("/")[2] for path in restore.damaged}
        if restore.manifest is not None:
            self._committer.lineage = Lineage(restore.manifest.identity, restore.manifest.lineage.events)
        return report

    def save(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None, pin: bool = False
    ) -> SaveHandle:
        """Checkpoint the state as it is now, in the background. It blocks only if earlier saves are behind.

        If an earlier save has failed, this one still starts, and that error is then raised.
        """
        self._check_open()
        handle = self._saver.submit(self.state, step, metrics, pin, self._eager)
        self._saver.raise_failure(before=handle)
        return handle

    def fence(self) -> None:
        """Wait until pending saves have copied the live tensors. Every optimizer's step does this by itself."""
        self._saver.fence()

    def wait(self) -> None:
        """Wait until every pending save is committed, or raise why one was not."""
        self._check_open()
        self._saver.drain()
        self._saver.raise_failure()

    def close(self) -> None:
        """Finish the pending saves and free the staging memory. Closing twice is harmless."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if os.getpid() == self._process:
            self._saver.close(error)

    def _check_open(self) -> None:
        if self._saver.closed:
            raise UsageError(f"the Checkpointer of {self.url} is closed")
        if os.getpid() != self._process:
            raise UsageError("a Checkpointer does not survive a fork; make one in the process that uses it")
        self._saver.check_not_in_callback()


def _bytes_at_least(state: Mapping[Any, Any]) -> int:
    """Without calling any `state_dict`, for which it may be too early."""
    modules = [value for value in state.values() if isinstance(value, torch.nn.Module)]
    tensors = [*(parameter for module in modules for parameter in module.parameters()), *state.values()]
    plain = {id(found): found for found in tensors if type(found) in (torch.Tensor, torch.nn.Parameter)}
    return sum(tensor.numel() * tensor.itemsize for tensor in plain.values())
