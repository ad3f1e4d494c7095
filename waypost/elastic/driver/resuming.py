"""`resume_step=`: rolling the root back before any worker starts.

Every restore of the job, in any mode and at any later time, then takes the newest checkpoint as usual. The root's log
records what was asked for, so the same command does not roll the run back a second time. A job that ends before it has
written anything takes the rollback back, or else a typo would leave the newer checkpoints to retention.
"""

import logging
import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from waypost.elastic.driver.ownership import await_last_job
from waypost.elastic.protocol.config import JobPolicy, WorkerConfig
from waypost.errors import NotFoundError, StateError, UsageError, WaypostError, some_of
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, supervise
from waypost.universal_format.log_records import SIDE_SERIES, FencingToken
from waypost.universal_format.manifest import MANIFEST_FILE
from waypost.universal_format.reader import ShardedReader
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.run_log import EpochWriter
from waypost.universal_format.storage import open_storage

_log = logging.getLogger("waypost")


class Rollback:
    """Making one checks the request against the root, and changes nothing."""

    def __init__(self, given: object, root: str | None, options: Mapping[str, Any]) -> None:
        self._is_wanted, self._is_done = given is not None, False
        self._writer: EpochWriter | None = None
        if given is None:
            return
        if type(given) not in (int, str) or not (found := re.fullmatch(r"([0-9]{1,18})(?::([0-9]{1,9}))?", str(given))):
            raise UsageError(f"resume_step must be a step, or a step and an attempt such as '500:2', not {given!r}")
        if root is None:
            raise UsageError("resume_step needs checkpoint=, the root to resume from")
        # The attempt tells a deliberate second return to a step from the same command run again.
        self._step, self._attempt = int(found[1]), int(found[2] or 1)
        self._request, self._timeout = f"{self._step}:{self._attempt}", options.get("timeout", DEFAULT_TIMEOUT)
        is_single = options.get("single_writer", False)
        self._storage = open_storage(root, options.get("storage_options"), single_writer=is_single)
        self._is_done = not supervise(self._is_due, self._timeout)

    def held_to(self, policy: JobPolicy) -> JobPolicy:
        """`policy`, with what lets the controller check the step that the workers restore."""
        return replace(policy, resume_step=self._step, has_resumed_before=self._is_done) if self._is_wanted else policy

    def carry_out(self, config: WorkerConfig) -> str:
        """Make the step the run's newest, if that is due. Returns what to tell the user."""
        if not self._is_wanted:
            return ""
        if not self._is_done:
            await_last_job(config, threading.Event())  # the rollback would fence its workers' last save
            return supervise(lambda: self._branch(config.job), self._timeout)
        return (
            f"the run has already gone back to step {self._step}, so it resumes from its newest checkpoint; to go "
            f"back once more, give {self._step}:{self._attempt + 1} as the step"
        )

    def close(self) -> None:
        """Call it once the workers have ended."""
        try:
            if self._writer is not None and supervise(self._writer.take_back_branch, self._timeout):
                _log.warning("the job has written nothing after step %d, so the root is as it was", self._step)
        except WaypostError as error:
            _log.warning("the root stays rolled back to step %d: %s", self._step, error)

    def _is_due(self) -> bool:
        storage, step = self._storage, self._step
        if storage.exists(MANIFEST_FILE):
            raise UsageError(f"{storage.url} is one checkpoint, and checkpoint= takes a run's root")
        run = read_run(storage)
        if run.history.last_request == self._request:
            return False
        if (chosen := run.choose(step)).series == SIDE_SERIES:
            raise NotFoundError(f"step {step} was saved beside the run at {run.url}, with another state")
        if not chosen.healthy:
            raise StateError(f"step {step} of {run.url} holds NaN or infinity; choose an earlier one")
        # Only the manifest, since the data may be far too much for the driver. The workers' restore checks that.
        ShardedReader(storage, chosen.path, chosen.manifest)
        return True

    def _branch(self, job: str) -> str:
        self._writer = writer = EpochWriter(self._storage, FencingToken(job, 0))
        writer.branch(1, writer.found.choose(self._step).identity, request=self._request)
        kept = {found.folder for found in read_run(self._storage).current}
        if not (left := [found.step for found in writer.found.current if found.folder not in kept]):
            return f"the run goes on from step {self._step}"
        return (
            f"the run goes back to step {self._step} and abandons step(s) {some_of(left)}; retention removes those "
            "first, unless `waypost pin` keeps them"
        )
