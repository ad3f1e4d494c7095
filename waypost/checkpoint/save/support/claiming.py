"""Becoming the root's writer, and recording there which checkpoint this job goes on from. Rank 0 does it for all."""

import logging
import threading
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.save.states import Claim, Planned
from waypost.checkpoint.state.start import differences
from waypost.errors import CorruptError, DeadlineError, StorageError, UnusableStoreError, WaypostError
from waypost.universal_format.boxes import Shape
from waypost.universal_format.log_records import FencingToken, RunHistory
from waypost.universal_format.manifest import Identity, Lineage, TensorEntry
from waypost.universal_format.reader import read_manifest
from waypost.universal_format.run_listing import RunListing, read_run
from waypost.universal_format.run_log import EpochWriter, GuestWriter, LogWriter
from waypost.universal_format.storage import Storage

_log = logging.getLogger("waypost")


class UnclaimedError(StorageError):
    """The store did not answer the claim for a snapshot, which is then skipped. Every rank raises it."""


class StateOrigin(Enum):
    """Where this job's state comes from, unless it is a checkpoint that the job has returned to."""

    # Nothing was restored, so the first checkpoint must show whether it continues the run.
    UNKNOWN = auto()
    # The job continues what the log says is the newest.
    NEWEST = auto()
    # The program asked to begin the run anew.
    FRESH = auto()
    # Nothing was restored, and the state is plainly of another run.
    OTHER_RUN = auto()
    # The checkpoints are added beside those of a job that is running.
    SIDE = auto()


class Claimant:
    """Gives each job its identity. The first claim fences the root's earlier writers."""

    def __init__(
        self, coordinator: Coordinator, storage: Storage, fencing_token: FencingToken | None, *, may_repeat_step: bool
    ) -> None:
        self._coordinator, self._storage, self._may_repeat_step = coordinator, storage, may_repeat_step
        self.fencing_token = fencing_token
        # On rank 0, once it has claimed.
        self.author: LogWriter | None = None
        # On all ranks, as of the last round.
        self.history: RunHistory | None = None
        self.origin: StateOrigin | Identity = StateOrigin.UNKNOWN
        # The optimizers' options before training, if this process has seen them.
        self.options: Mapping[str, str] = {}
        self._latest: RunHistory | None = None
        self._revised: Lineage | None = None
        self._lock = threading.Lock()
        # Whether the other ranks know all that rank 0 does.
        self._is_shared = False
        self._early_failure: WaypostError | None = None

    def start_from(self, origin: StateOrigin | Identity, revised: Lineage | None = None) -> None:
        """Call it while no job is pending. The next claim records `origin` in the root, and its `revised` lineage."""
        self._revised = revised
        self.origin, self._is_shared = origin, self._is_shared and origin is StateOrigin.NEWEST

    def known_claim(self, number: int) -> Claim | None:
        """On rank 0: the claim for job `number`, or None if the ranks need a round of `claim` first."""
        return self._claim_of(number) if self._is_shared else None

    def claim_early(self, number: int, step: int | None) -> None:
        """Claim on rank 0 alone. The round of `claim` that follows reports a failure to the other ranks."""
        try:
            self._establish(number, step, None)
        except WaypostError as error:
            self._early_failure = error
            raise

    def claim(self, topic: str, doing: str, number: int, planned: Planned | None) -> Claim:
        """Collective. The claim for job `number`. For a snapshot, a store that is silent raises UnclaimedError."""
        step, shapes = (None, None) if planned is None else (planned.request.step, planned.shapes)

        def decide(ranks: list[None]) -> list[tuple[Claim, RunHistory] | str]:
            try:
                failure, self._early_failure = self._early_failure, None
                if failure is not None:
                    raise failure
                history = self._establish(number, step, shapes)
            except (StorageError, DeadlineError) as error:
                if planned is None or planned.request.is_save or isinstance(error, UnusableStoreError):
                    raise
                # Sent as a reply and not raised, so that it is not taken for the deadline of a silent rank.
                return [str(error).encode(errors="replace").decode()] * len(ranks)
            return [(self._claim_of(number), history)] * len(ranks)

        types = None, tuple[Claim, RunHistory] | str
        reply = self._coordinator.gather_decide(topic, doing, lambda: None, decide, types)
        if isinstance(reply, str):
            raise UnclaimedError(reply)
        claim, self.history = reply
        self._is_shared = self.origin in (StateOrigin.NEWEST, StateOrigin.SIDE)
        return claim

    def _claim_of(self, number: int) -> Claim:
        assert self.author is not None
        return Claim(Identity(self.author.run, self.author.epoch, number), self.author.nonce)

    def _establish(self, number: int, step: int | None, shapes: Mapping[str, Shape] | None) -> RunHistory:
        watch, storage, token = self._coordinator.watch, self._storage, self.fencing_token
        with self._lock:
            if self.author is None:
                is_guest = self.origin is StateOrigin.SIDE and watch(lambda: read_run(storage)).record is not None
                self.author = watch(lambda: GuestWriter(storage) if is_guest else EpochWriter(storage, token))
            if isinstance(writer := self.author, EpochWriter):
                if self.origin is StateOrigin.UNKNOWN:
                    self.origin = watch(lambda: self._infer_origin(writer, step, shapes))
                parent = self.origin if isinstance(self.origin, Identity) else None
                if parent is not None or self.origin in (StateOrigin.FRESH, StateOrigin.OTHER_RUN):
                    asked = self.origin is not StateOrigin.OTHER_RUN
                    self._latest = watch(lambda: writer.branch(number, parent, asked=asked, lineage=self._revised))
                    self.origin = StateOrigin.NEWEST
            return self._latest or self.author.history

    def _infer_origin(self, writer: EpochWriter, step: int | None, shapes: Mapping[str, Shape] | None) -> StateOrigin:
        """Whether a writer that restored nothing continues the run, as repeated calls of `waypost.save` do."""
        run = writer.found
        if step is None and shapes is None:
            return StateOrigin.UNKNOWN
        if not _goes_back(run, step, may_repeat=self._may_repeat_step):
            if shapes is None:
                return StateOrigin.UNKNOWN
            if not _is_other_setup(run, self._storage, shapes, self.options):
                return StateOrigin.NEWEST
        if run.current:
            _log.warning(
                "this job restored nothing and does not continue the run at %s, so it begins a new one there; "
                "the earlier run's checkpoints are kept, and restore(step=%s) returns to it",
                *(run.url, run.current[-1].step),
            )
        return StateOrigin.OTHER_RUN


def _goes_back(run: RunListing, step: int | None, *, may_repeat: bool) -> bool:
    """Whether a first checkpoint of `step` cannot follow what the root holds. `may_repeat` allows the same step."""
    if (head := run.head) is None:
        # An earlier writer that committed nothing may have left snapshots, which this writer has not restored.
        return run.record is not None
    return step is not None and head.step is not None and step < head.step + (not may_repeat)


def _is_other_setup(run: RunListing, root: Storage, shapes: Mapping[str, Shape], options: Mapping[str, str]) -> bool:
    """Whether most tensors differ in name or shape from the root's newest, or its run began with other `options`."""
    with suppress(CorruptError):
        if (head := run.head) is not None:
            manifest = read_manifest(root, head.path, head.manifest).manifest
            theirs = {(entry.name, entry.shape) for entry in manifest.entries if isinstance(entry, TensorEntry)}
            is_other_model = 2 * len(theirs & shapes.items()) < min(len(theirs), len(shapes))
            began = manifest.lineage.start
            return is_other_model or (began is not None and bool(differences(began.options, options)))
    return False
