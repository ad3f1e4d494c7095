"""A Checkpointer for the workers of Ray Train, which reports each save to Ray once it is committed.

Ray gets a pointer and not the checkpoint's folder. Ray would delete that folder without updating the run's log, and it
refuses to resume a run that lists a folder which `keep` has removed.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch.distributed as dist
from ray import train
from ray.train.v2._internal.constants import is_v2_enabled
from ray.train.v2._internal.execution.context import get_train_context

from waypost.checkpoint import checkpointer
from waypost.checkpoint.reports import RestoreReport, SaveHandle, SaveReport, wait_for_outcome
from waypost.errors import CorruptError, NotFoundError, UsageError
from waypost.integrations.common import check_release
from waypost.runtime.deadlines import supervise
from waypost.universal_format.run_listing import locate
from waypost.universal_format.storage import Url, location_of, redirect

__all__ = ["Checkpointer", "url_of"]

_KEY = "waypost"
# The names in `ray.train` depend on an environment variable, so a type checker sees only those of Ray Train V1.
_train: Any = train

# Checked on import, which is all that the driver runs of waypost before the workers start.
if redirect.active:
    raise UsageError("waypost drill cannot follow Ray Train, which would write to the real run's storage_path")


def url_of(checkpoint: Any) -> str:
    """Find the waypost checkpoint that a checkpoint of Ray Train points to.

    Args:
        checkpoint: A `ray.train.Checkpoint`, such as `result.checkpoint`. Any that waypost did not report is refused.

    Returns:
        The URL of waypost's checkpoint.

    Raises:
        UsageError: waypost did not report this checkpoint.

    Example:
        state = waypost.load(url_of(result.checkpoint))
    """
    if not isinstance(checkpoint, train.Checkpoint) or not (pointer := _pointer_in(checkpoint)):
        raise UsageError(f"{checkpoint!r} is not a checkpoint that waypost has reported to Ray Train")
    return str(pointer["url"])


class _NoCheckpoint(Exception):
    """A save has failed or holds NaN, so its metrics are reported without it."""


class Checkpointer(checkpointer.Checkpointer):
    """A `waypost.Checkpointer` whose `save`, `restore` and closing also call `ray.train.report`.

    Args:
        url: The run's root: an absolute path or a URL that all nodes reach.
        state: As for `waypost.Checkpointer`.
        **options: Those of `waypost.Checkpointer`.

    Raises:
        UsageError: This is no worker of Ray Train V2, the group lacks some workers, or `url` is relative.

    Example:
        with Checkpointer("s3://bucket/run", {"model": model}, keep=3) as ckpt:
            for step in range(ckpt.restore().step + 1, 1001):
                ckpt.save(step, metrics={"loss": train_one_step()})
    """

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
        self._is_rank_zero = context.get_world_rank() == 0
        self._last_handle: SaveHandle | None = None  # the last save that was reported, which is the same on all ranks
        # What `_report_newest` last gave to Ray, which may not have taken it in yet.
        self._newest_reported_url: str | None = None
        _allow_reports_without_checkpoint()
        super().__init__(url, state, **options)

    def restore(self, **options: Any) -> RestoreReport:
        """Restore from the root or the nodes, which may have a later step than Ray has heard of.

        Args:
            **options: Those of `waypost.Checkpointer.restore`.

        Returns:
            What was restored. If the root is empty although Ray lists a checkpoint, `NotFoundError` is raised.

        Raises:
            NotFoundError: The root is empty, although Ray Train has a checkpoint of this run.
        """
        report = super().restore(**options)
        known = _pointer_in(listed := _train.get_checkpoint())
        if not report.found and known.get("root") == self.url:
            raise NotFoundError(
                f"Ray Train has step {known['step']} of this run at {known['url']}, but that root is now empty. Put "
                "it where all nodes reach it, or give RunConfig a new name to start afresh"
            )
        if (url := report.url) is None:
            if listed is not None:
                raise NotFoundError(
                    f"{self.url} is empty, so training would begin at step 0 although Ray Train has "
                    f"{known.get('url', listed.path)} of this run. Load that in place of calling restore, or give "
                    "RunConfig a new name to start afresh"
                )
        elif not report.committed:
            # The workers may have died between a commit and its report.
            self._report_newest()
        else:
            self._report(report.step, report.metrics, None if known.get("url") == url else lambda: url)
        return report

    def save(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None, pin: bool = False
    ) -> SaveHandle:
        handle = self._last_handle = super().save(step, metrics=metrics, pin=pin)
        self._report(handle.step, metrics or {}, lambda: _url_if_good(handle))
        return handle

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: Any) -> None:
        was_closed = checkpointer.engine_of(self).is_closed
        super().__exit__(kind, error, traceback)
        if was_closed or error is not None or not self.stats.saves:
            return
        if (last := self.stats.last_save) is None:
            # This Checkpointer has only finished a save that the previous workers had begun.
            self._report_newest()
        elif last.healthy and (self._last_handle is None or _url_if_good(self._last_handle) != last.url):
            # A snapshot or a failed save that was committed later, which no rank could know when it was taken.
            self._report(last.step, last.metrics, lambda: last.url)

    def _report_newest(self) -> None:
        """Report the root's newest checkpoint, unless Ray has it. Only rank 0 looks, so all ranks report either way."""
        newest, engine = None, checkpointer.engine_of(self)
        if self._is_rank_zero:
            with suppress(NotFoundError, CorruptError):
                newest = supervise(lambda: locate(engine.storage)[1], engine.options.timeout)
        if newest is None or newest.url in (self._newest_reported_url, _pointer_in(_train.get_checkpoint()).get("url")):
            restored = self.stats.last_restore
            self._report(restored.step if restored else None, {}, None)
        else:
            url = self._newest_reported_url = newest.url
            self._report(newest.manifest.step, newest.manifest.metrics, lambda: url)

    def _report(self, step: int | None, metrics: Mapping[str, Any], get_url: Callable[[], str | None] | None) -> None:
        """Report at once on all ranks, so that their reports stay in order.

        Ray holds the report until `get_url` returns the checkpoint's URL, or None if there is no good checkpoint.
        """
        storage, root = self._ray_storage, self.url

        def write_pointer(_: Any, name: str) -> Any:
            assert get_url is not None
            if (url := get_url()) is None:
                raise _NoCheckpoint
            pointer = {"root": root, "url": url, "step": step}
            checkpoint = train.Checkpoint(storage.build_checkpoint_path_from_name(name), storage.storage_filesystem)
            storage.storage_filesystem.create_dir(checkpoint.path)
            checkpoint.set_metadata({_KEY: pointer})
            return checkpoint

        # A placeholder, which Ray only passes on to `write_pointer`.
        pending = train.Checkpoint("pending", storage.storage_filesystem) if self._is_rank_zero and get_url else None
        _train.report(
            {"step": step, **{name: float(it.item() if hasattr(it, "item") else it) for name, it in metrics.items()}},
            pending,
            checkpoint_upload_mode=_train.CheckpointUploadMode.ASYNC,
            checkpoint_upload_fn=write_pointer,
            delete_local_checkpoint_after_upload=False,
        )


def _url_if_good(handle: SaveHandle) -> str | None:
    """Wait for a save. `handle.wait` would mark a failure as raised, and closing would then not raise it."""
    outcome = wait_for_outcome(handle)
    return outcome.url if isinstance(outcome, SaveReport) and outcome.healthy else None


def _allow_reports_without_checkpoint() -> None:
    """Patch Ray, which ends the worker if an upload gives no checkpoint. A save's outcome comes after its report."""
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
