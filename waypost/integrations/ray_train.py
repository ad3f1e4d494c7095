"""A Checkpointer for the workers of Ray Train, which hears of each save once it is committed.

Ray is given a pointer, not the checkpoint's folder: it would delete that behind the run's log, and refuses to resume
a run that lists a folder which `keep` has removed.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any

import torch.distributed as dist
from ray import train
from ray.train.v2._internal.constants import is_v2_enabled
from ray.train.v2._internal.execution.context import get_train_context

from waypost.checkpoint import checkpointer
from waypost.checkpoint.engine import wait_for_outcome
from waypost.checkpoint.reports import RestoreReport, SaveHandle, SaveReport
from waypost.errors import CorruptError, NotFoundError, UsageError
from waypost.integrations.common import check_release
from waypost.runtime.deadlines import supervise
from waypost.universal_format.run_log import locate
from waypost.universal_format.storage import Url, location_of, redirect

__all__ = ["Checkpointer", "url_of"]

_KEY = "waypost"
# Its names depend on an environment variable, so a type checker sees only those of the first version.
_train: Any = train

# The import is all that the driver sees of waypost before the workers start.
if redirect.active:
    raise UsageError("waypost drill cannot follow Ray Train, which would write to the real run's storage_path")


def url_of(checkpoint: Any) -> str:
    """Where the checkpoint is that Ray Train knows as this one, such as `result.checkpoint`, for `waypost.load`."""
    if not isinstance(checkpoint, train.Checkpoint) or not (pointer := _pointer_in(checkpoint)):
        raise UsageError(f"{checkpoint!r} is not a checkpoint that waypost has reported to Ray Train")
    return str(pointer["url"])


class _NoCheckpoint(Exception):
    """A save has failed or holds NaN, so its metrics are reported without it."""


class Checkpointer(checkpointer.Checkpointer):
    """waypost's Checkpointer, in which `save`, `restore` and closing may also call `ray.train.report`."""

    def __init__(self, url: Url, state: Mapping[Any, Any], **options: Any) -> None:
        check_release("ray")
        if not is_v2_enabled():
            raise UsageError("this Checkpointer needs Ray Train V2, which RAY_TRAIN_V2_ENABLED has turned off")
        try:
            context = _train.get_context()
            self._ray_storage = context.get_storage()
        except RuntimeError as error:
            raise UsageError("make this Checkpointer in a worker of Ray Train; elsewhere use waypost's own") from error
        is_relative = "://" not in (text := location_of(url)) and not os.path.isabs(os.path.expanduser(text))
        if is_relative and os.getcwd() == os.path.realpath(self._ray_storage.local_working_directory):
            raise UsageError(
                f"the root {text!r} is relative, and Ray Train runs its workers in a temporary folder that the next "
                "run would not find; give an absolute path or a URL"
            )
        alone = options.get("local") or not dist.is_initialized()
        if (ranks := 1 if alone else dist.get_world_size(options.get("group"))) != context.get_world_size():
            raise UsageError(
                f"Ray Train takes a report from all of its {context.get_world_size()} workers, but this Checkpointer "
                f"spans {ranks}; for some of them use waypost's own"
            )
        self._leads = context.get_world_rank() == 0
        # Of the last save that was reported. All ranks know this alike.
        self._reported: SaveHandle | None = None
        # What `_report_newest` last gave to Ray, which may not have taken it in yet.
        self._caught_up: str | None = None
        _allow_reports_without_checkpoint()
        super().__init__(url, state, **options)

    def restore(self, **options: Any) -> RestoreReport:
        """Restore from the root and the nodes, which may have a later step than Ray has heard of."""
        report = super().restore(**options)
        known = _pointer_in(listed := _train.get_checkpoint())
        if not report.found and known.get("root") == self.url:
            raise NotFoundError(
                f"Ray Train has step {known['step']} of this run at {known['url']}, but that root is now empty. Put "
                "it where all nodes reach it, or give RunConfig a new name to start afresh"
            )
        # The workers may have died between a commit and its report.
        if (url := report.url) is None:
            if listed is not None:
                raise NotFoundError(
                    f"{self.url} is empty, so training would begin at step 0 although Ray Train has "
                    f"{known.get('url', listed.path)} of this run. Load that in place of calling restore, or give "
                    "RunConfig a new name to start afresh"
                )
        elif not report.committed:
            self._report_newest()
        else:
            self._report(report.step, report.metrics, None if known.get("url") == url else lambda: url)
        return report

    def save(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None, pin: bool = False
    ) -> SaveHandle:
        handle = self._reported = super().save(step, metrics=metrics, pin=pin)
        self._report(handle.step, metrics or {}, lambda: _url_if_good(handle))
        return handle

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        was_closed = checkpointer.engine_of(self).is_closed
        super().__exit__(kind, error, traceback)
        if was_closed or error is not None or not self.stats.saves:
            return
        if (last := self.stats.last_save) is None:
            # It has only finished a save that the workers before it had begun.
            self._report_newest()
        elif last.healthy and (self._reported is None or _url_if_good(self._reported) != last.url):
            # A snapshot or a failed save that was committed later, which no rank could know when it was taken.
            self._report(last.step, last.metrics, lambda: last.url)

    def _report_newest(self) -> None:
        """The root's newest checkpoint, unless Ray has it. Only the first rank looks, so all report in any case."""
        newest, engine = None, checkpointer.engine_of(self)
        if self._leads:
            with suppress(NotFoundError, CorruptError):
                newest = supervise(lambda: locate(engine.storage)[1], engine.options.timeout)
        if newest is None or newest.url in (self._caught_up, _pointer_in(_train.get_checkpoint()).get("url")):
            restored = self.stats.last_restore
            self._report(restored.step if restored else None, {}, None)
        else:
            url = self._caught_up = newest.url
            self._report(newest.manifest.step, newest.manifest.metrics, lambda: url)

    def _report(self, step: int | None, metrics: Mapping[str, Any], committed: Callable[[], str | None] | None) -> None:
        """All ranks report now, so that their reports stay in order.

        Ray holds this one until `committed` returns the checkpoint's URL, or None if there is no good checkpoint.
        """
        storage, root = self._ray_storage, self.url

        def point(_: Any, name: str) -> Any:
            assert committed is not None
            if (url := committed()) is None:
                raise _NoCheckpoint
            pointer = {"root": root, "url": url, "step": step}
            checkpoint = train.Checkpoint(storage.build_checkpoint_path_from_name(name), storage.storage_filesystem)
            storage.storage_filesystem.create_dir(checkpoint.path)
            checkpoint.set_metadata({_KEY: pointer})
            return checkpoint

        # Ray only passes this on to `point`.
        pending = train.Checkpoint("pending", storage.storage_filesystem) if self._leads and committed else None
        _train.report(
            {"step": step, **{name: float(it.item() if hasattr(it, "item") else it) for name, it in metrics.items()}},
            pending,
            checkpoint_upload_mode=_train.CheckpointUploadMode.ASYNC,
            checkpoint_upload_fn=point,
            delete_local_checkpoint_after_upload=False,
        )


def _url_if_good(handle: SaveHandle) -> str | None:
    """Not by `handle.wait`, which would count a failure as told to the program, so that closing would not raise it."""
    outcome = wait_for_outcome(handle)
    return outcome.url if isinstance(outcome, SaveReport) and outcome.healthy else None


def _allow_reports_without_checkpoint() -> None:
    """Ray ends the worker if an upload gives no checkpoint, and a save's outcome is known only after its report."""
    context: Any = get_train_context()
    upload = partial(type(context)._upload_checkpoint, context)

    def upload_if_any(name: str, metrics: Any, *others: Any, **keywords: Any) -> Any:
        try:
            return upload(name, metrics, *others, **keywords)
        except _NoCheckpoint:
            return upload(name, metrics)

    context._upload_checkpoint = upload_if_any


def _pointer_in(checkpoint: Any) -> dict[str, Any]:
    pointer: dict[str, Any] = {} if checkpoint is None else checkpoint.get_metadata().get(_KEY, {})
    return pointer
