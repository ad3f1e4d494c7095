"""A pipeline's checkpoints. The stages save together, and each reads its own layers."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from waypost.checkpoint.device import streams
from waypost.checkpoint.engine import Engine, fill_from
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.state.start import merged
from waypost.checkpoint.stray_roots import check_has_no_foreign, check_is_new
from waypost.elastic.pipeline.layers import MODEL, OPTIMIZER
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.elastic.protocol.assignment import Assignment
from waypost.elastic.protocol.messages import Form, Note, Saved
from waypost.elastic.protocol.plans import Stored
from waypost.elastic.worker.checkpoint_client import note_changed_order, report_when_saved
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.group import connect_store
from waypost.errors import (
    CorruptError,
    MismatchError,
    NotFoundError,
    PeerError,
    StateError,
    UsageError,
    WaypostError,
    some_of,
)
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, supervise
from waypost.universal_format.fencing import FencingToken
from waypost.universal_format.manifest import MANIFEST_FILE, Manifest, Start
from waypost.universal_format.run_log import locate, read_run
from waypost.universal_format.storage import Storage, open_storage
from waypost.universal_format.verify import find_damage

_CUT_SHORT = "a worker was lost meanwhile"


class Root:
    def __init__(self, assignment: Assignment, client: ControllerClient, start: Start) -> None:
        """`start` is how the program has set up what all workers share."""
        self._start = start
        self._assignment, self._client, self._options = assignment, client, assignment.checkpoint_options
        self._timeout = self._options.get("timeout", DEFAULT_TIMEOUT)
        self._checkpointer: Engine | None = None
        # Whether that has been told of its job and its parent checkpoint, which takes a look at the root.
        self._is_serving = False
        self._reporter: threading.Thread | None = None
        # The checkpoint that this worker last failed to read.
        self.damaged = ""

    def survey(
        self, damaged: Sequence[str], names: Mapping[str, int], keys: Sequence[str], order: dict[str, float]
    ) -> Stored | None:
        """The newest sound checkpoint. No stage sees all of it, so this is where one of another model is refused."""
        if (found := supervise(lambda: self._newest(damaged), self._timeout)) is None:
            return None
        url, manifest = found
        paths = [entry.path for entry in manifest.entries]
        saved = {str(path[1]) for path in paths if path[0] == MODEL and len(path) > 1}
        strange = sorted({str(path[0]) for path in paths} - {MODEL, OPTIMIZER, *keys})
        problems = {"it lacks": names.keys() - saved, "the pipeline lacks": [*sorted(saved - names.keys()), *strange]}
        if reasons := [f"{what} {some_of(sorted(them))}" for what, them in problems.items() if them]:
            raise MismatchError(f"{url} does not fit this pipeline: {'; '.join(reasons)}")
        note_changed_order(self._client, manifest.step or 0, manifest.metrics, order)
        metrics = {name: value for name, value in manifest.metrics.items() if name not in order}
        return Stored(manifest.step or 0, url, list(manifest.lineage.events), metrics)

    def verify(self, url: str, part: int, parts: int) -> None:
        """Read this worker's share of the data and keep none of it. It raises if that is damaged or unreadable."""

        def check() -> None:
            if damage := find_damage(locate(self._storage(url))[1], slice(part, None, parts)):
                raise CorruptError(damage[0])

        try:
            supervise(check, self._timeout)
        except (CorruptError, NotFoundError):
            self.damaged = url
            raise

    def fill(self, url: str, state: dict[str, Any], *, has_shared: bool) -> None:
        """The worker that reads what all share is the one to say what was restored."""
        try:
            reader = supervise(lambda: locate(self._storage(url))[1], self._timeout)
            report = fill_from(reader, state, self._timeout, is_part=True, start=self._start if has_shared else None)
        except MismatchError as error:
            raise MismatchError(f"{url} does not fit this pipeline: {error}") from None
        except WaypostError as error:
            # The layers that this worker has are still needed, so it must not fail.
            self.damaged = url if isinstance(error, CorruptError | NotFoundError) else ""
            raise Abort(str(error)) from None
        if has_shared:
            self._client.send(Note("resuming", {}, report.summary))

    def open(self, form: Form, mesh: P2PTransport, state: dict[str, Any]) -> Engine:
        """Collective. Before the first save, it lets staging memory be reserved and pinned while the stages train."""
        if self._checkpointer is None:
            try:
                self._checkpointer, self._is_serving = (
                    mesh.abandonably(lambda: self._open(form, mesh.rank, state)),
                    False,
                )
            except (StateError, UsageError):
                raise
            except WaypostError as error:
                raise Abort(str(error)) from None
        return self._checkpointer

    def save(
        self,
        form: Form,
        mesh: P2PTransport,
        step: int,
        state: dict[str, Any],
        metrics: dict[str, float],
        lineage: list[Any],
    ) -> None:
        """Collective, and in the background. The controller hears from rank 0 how it ends."""
        try:
            mesh.check()
            checkpointer = self.open(form, mesh, state)
            if not self._is_serving:
                mesh.abandonably(lambda: self._serve(checkpointer, form, mesh.rank))
                self._is_serving = True
            checkpointer.state = state
            checkpointer.set_lineage(lineage)
            handle = checkpointer.save(step, metrics=metrics)
        except (StateError, UsageError):
            raise
        except (WaypostError, Abort) as error:
            self.excuse(mesh, step, (error.fault or _CUT_SHORT) if isinstance(error, Abort) else str(error))
            if self._checkpointer is None or not self._is_serving:
                raise Abort(error.fault if isinstance(error, Abort) else str(error)) from None
            return
        if mesh.rank == 0:
            self._reporter = report_when_saved(self._client, step, handle)

    def excuse(self, mesh: P2PTransport, step: int, why: str = _CUT_SHORT) -> None:
        if mesh.rank == 0:
            self._client.send(Saved(step, error=why))

    def finish(self, mesh: P2PTransport) -> None:
        """Wait for the pending saves, which need all of the generation."""
        if (checkpointer := self._checkpointer) is None:
            return
        checkpointer.fence()
        reporter = self._reporter

        def close() -> None:
            with suppress(WaypostError):  # each save's own report tells
                checkpointer.close()
            if reporter is not None:
                reporter.join()

        self._checkpointer = self._reporter = None
        mesh.abandonably(close)

    def abandon(self) -> None:
        """Once its generation is over, and before any tensor is overwritten."""
        checkpointer, self._checkpointer, self._reporter = self._checkpointer, None, None
        if checkpointer is not None:
            checkpointer.fence()
            error = PeerError(_CUT_SHORT)

            def close() -> None:
                streams.select(torch.device(self._assignment.device))
                checkpointer.abort(error)

            threading.Thread(target=close, daemon=True).start()

    def _storage(self, url: str | None = None) -> Storage:
        return open_storage(url or self._assignment.checkpoint or "", self._options.get("storage_options"))

    def _newest(self, damaged: Sequence[str]) -> tuple[str, Manifest] | None:
        storage, failure = self._storage(), None
        if storage.exists(MANIFEST_FILE):
            raise UsageError(f"{storage.url} is one checkpoint, and checkpoint= takes a run's root")
        run = read_run(storage)
        checkpoints = run.current
        for checkpoint in reversed(checkpoints):
            url = f"{self._assignment.checkpoint}/{checkpoint.path}"
            if not checkpoint.healthy:
                warning = f"passing over the checkpoint of step {checkpoint.step}, which holds NaN or infinity"
                self._client.send(Note("checkpoint not finite", {"checkpoint_step": checkpoint.step}, warning))
                continue
            try:
                if url not in damaged:
                    return url, locate(self._storage(url))[1].manifest
            except (CorruptError, NotFoundError) as error:
                failure = failure or error
        if checkpoints:
            why = failure or some_of(damaged, 2) or "all hold NaN or infinity; start again in another root"
            raise CorruptError(f"no checkpoint at {storage.url} is whole and finite: {why}")
        check_is_new(storage)
        if not run.history.was_asked_afresh:
            check_has_no_foreign(self._assignment.checkpoint or "", self._options.get("storage_options"))
        return None

    def _open(self, form: Form, rank: int, state: dict[str, Any]) -> Engine:
        assert form.plan is not None and self._assignment.checkpoint is not None
        size, backends = form.plan.layout.size, vars(dist)
        try:
            group = backends["ProcessGroup"](connect_store(self._assignment, form), rank, size) if size > 1 else None
        except RuntimeError as error:
            raise PeerError(f"cannot reach the driver's store: {str(error).partition(chr(10))[0]}") from None
        options = {"group": group, "local": size == 1, "memory": False, "signals": (), **self._options}
        return Engine(self._assignment.checkpoint, state, CheckpointerOptions(**options))

    def _serve(self, checkpointer: Engine, form: Form, rank: int) -> None:
        assert form.plan is not None
        parent = self._manifest_of(form.plan.parent) if rank == 0 and form.plan.parent is not None else None
        start = merged(parent.lineage.start if parent else None, self._start)
        checkpointer.write_for_job(FencingToken(self._assignment.job, form.generation), start)
        checkpointer.set_lineage((), parent.identity if parent else None)

    def _manifest_of(self, step: int) -> Manifest | None:
        with suppress(WaypostError):  # the save will tell what is wrong with the root
            return supervise(lambda: locate(self._storage(), step)[1].manifest, self._timeout)
        return None
