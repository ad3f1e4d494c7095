"""One call of the user's function in a sharded replica, and the means by which that replica's ranks agree."""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from waypost.checkpoint.hooks import ObservedEngine, registry
from waypost.checkpoint.reports import RestoreReport, SaveHandle, SaveReport
from waypost.elastic.protocol import messages
from waypost.elastic.restart.interrupting import InterruptibleCall, ProgramSignals, UnsavedSnapshot
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.device_watch import ProgramGpu
from waypost.elastic.worker.group import group_timeout
from waypost.errors import WaypostError


class ReplicaCall(InterruptibleCall):
    def __init__(
        self, client: ControllerClient, signals: ProgramSignals, gpu: ProgramGpu, order: messages.Assemble
    ) -> None:
        form = messages.Form(order.replica, order.purpose, [], [], port=order.port, position=order.position)
        super().__init__(client, signals, gpu, form)
        self.replica, self._waits_in, self.job_saves = order.replica, "", True
        self.local_size = order.position.local_size
        self._gloo: Any = None
        # What the loop tracks, and the steps of its snapshots that are under way. Any others are the program's own.
        self.snapshot_steps: set[int | None] = set()
        self.state: dict[str, Any] | None = None
        # The last step's snapshot, while no other replica has the state.
        self.pending_snapshot: SaveHandle | None = None

    def connect(self) -> None:
        """Make the default group, and one for the ranks' own agreements, apart from the program's collectives."""
        groups = self.groups
        groups.make_default()
        store = dist.PrefixStore("agreement", groups.connect())  # type: ignore[attr-defined]
        self._gloo = groups.new_gloo(store, groups.rank, groups.size, group_timeout(self._client.config))

    def any_rank(self, flag: bool, waits_in: str = "") -> bool:
        """Collective. Whether `flag` is true on any of the replica's ranks. `waits_in` goes into the heartbeat."""
        flags = torch.tensor([int(flag)], device="cpu")
        self._wait(self._gloo.allreduce([flags]), waits_in)
        return bool(flags)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Collective. Give every rank the values of rank 0."""
        self._wait(self._gloo.broadcast(tensor, 0))

    def await_snapshot(self) -> None:
        """Before a vote: wait for that snapshot, so that a loss never goes back further than the step before."""
        handle, self.pending_snapshot = self.pending_snapshot, None
        if handle is not None:
            self._client.enter(messages.PATIENT)
            with suppress(WaypostError):  # the next snapshot raises it again
                handle.wait()

    def check(self) -> None:
        if self.over.is_set():
            raise Abort

    def beat(self) -> dict[str, Any]:
        """A save or load of the program's own is collective too, though its ranks meet through a store."""
        return {"collectives": super().beat()["collectives"] | {"meetings": self.meetings}, "waits_in": self._waits_in}

    def close_engines(self, error: BaseException | None) -> None:
        super().close_engines(error)
        # `groups` still has the backend, and destroys it on a thread that may block.
        self._gloo = self.state = None

    def restored(self, engine: ObservedEngine, report: RestoreReport) -> None:
        if self._is_jobs(engine) and self.groups.rank == 0:
            found = report.step, report.level, report.bytes_by_level, report.committed, engine.root_step
            self._client.send(messages.Restored(0, *found))

    def closed(self, engine: ObservedEngine, unsaved: int | None) -> None:
        super().closed(engine, unsaved)
        if self._is_jobs(engine) and (unsaved is not None or not self.over.is_set()):
            self.unsaved = UnsavedSnapshot.left_by(engine, unsaved)

    def snapshotted(self, report: SaveReport) -> None:
        if report.step in self.snapshot_steps:
            self.snapshot_steps.discard(report.step)
            super().snapshotted(report)

    def _is_jobs(self, engine: ObservedEngine) -> bool:
        return engine.state is self.state and engine.url in registry.job_roots

    def _wait(self, work: Any, waits_in: str = "") -> None:
        client, phase = self._client, self._client.phase
        client.enter(messages.RENDEZVOUS)
        self._waits_in = waits_in
        try:
            work.wait()
        finally:
            self._waits_in = ""
            client.enter(phase)
        self.check()
