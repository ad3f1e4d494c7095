"""Becoming the root's writer, and recording there which checkpoint this job goes on from. Rank 0 does it for all."""

import logging
import threading
from collections.abc import Mapping
from enum import Enum, auto

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.save.branching import goes_back, is_other_setup
from waypost.checkpoint.save.save_job import Claim
from waypost.errors import DeadlineError, StorageError, UnusableStoreError, WaypostError
from waypost.universal_format.boxes import Shape
from waypost.universal_format.fencing import FencingToken
from waypost.universal_format.history import History
from waypost.universal_format.manifest import Identity
from waypost.universal_format.run_log import Author, Guest, Writer, read_run
from waypost.universal_format.storage import Storage

_log = logging.getLogger("waypost")


class UnclaimedError(StorageError):
    """The store did not answer a claim that could wait. All ranks know."""


class Origin(Enum):
    """Where this job's state comes from, unless it is a checkpoint that the job has returned to."""

    # Nothing was restored, so the first checkpoint must show whether it continues the run.
    UNKNOWN = auto()
    # It continues what the log says is the newest.
    NEWEST = auto()
    FRESH = auto()
    # Nothing was restored, and it is plainly another run.
    OTHER_RUN = auto()
    # It is added beside a job that is running.
    SIDE = auto()


class Claimant:
    def __init__(
        self, coordinator: Coordinator, storage: Storage, fencing_token: FencingToken | None, *, may_repeat_step: bool
    ) -> None:
        self._coordinator, self._storage, self._may_repeat_step = coordinator, storage, may_repeat_step
        self.fencing_token = fencing_token
        # On rank 0, once it has claimed.
        self.author: Author | None = None
        # On all ranks, as of the last round.
        self.history: History | None = None
        self.origin: Origin | Identity = Origin.UNKNOWN
        # The optimizers' options before training, if this process has seen them.
        self.options: Mapping[str, str] = {}
        self._latest: History | None = None
        self._lock = threading.Lock()
        # Whether the other ranks know all that rank 0 does.
        self._is_shared = False
        self._early_failure: WaypostError | None = None

    def start_from(self, origin: Origin | Identity) -> None:
        """While no job is pending. The root learns of it at the next write."""
        self.origin, self._is_shared = origin, self._is_shared and origin is Origin.NEWEST

    def known_claim(self, number: int) -> Claim | None:
        """On rank 0, unless the job needs a round of `claim`."""
        return self._claim_of(number) if self._is_shared else None

    def claim_early(self, number: int, step: int | None) -> None:
        """On rank 0 alone, ahead of the round, which then reports a failure to the other ranks."""
        try:
            self._establish(number, step, None)
        except WaypostError as error:
            self._early_failure = error
            raise

    def claim(
        self,
        topic: str,
        doing: str,
        number: int,
        step: int | None = None,
        shapes: Mapping[str, Shape] | None = None,
        *,
        optional: bool = False,
    ) -> Claim:
        """Collective. The identity of a job. `shapes` are those of its tensors, which only rank 0 needs to know."""

        def decide(ranks: list[None]) -> list[tuple[Claim, History] | str]:
            try:
                failure, self._early_failure = self._early_failure, None
                if failure is not None:
                    raise failure
                history = self._establish(number, step, shapes)
            except (StorageError, DeadlineError) as error:
                if not optional or isinstance(error, UnusableStoreError):
                    raise
                # As a reply, so that it is not taken for the deadline of a silent rank.
                return [str(error).encode(errors="replace").decode()] * len(ranks)
            return [(self._claim_of(number), history)] * len(ranks)

        reply = self._coordinator.gather_decide(topic, doing, lambda: None, decide, (None, tuple[Claim, History] | str))
        if isinstance(reply, str):
            raise UnclaimedError(reply)
        claim, self.history = reply
        self._is_shared = self.origin in (Origin.NEWEST, Origin.SIDE)
        return claim

    def _claim_of(self, number: int) -> Claim:
        assert self.author is not None
        return Claim(Identity(self.author.run, self.author.epoch, number), self.author.nonce)

    def _establish(self, number: int, step: int | None, shapes: Mapping[str, Shape] | None) -> History:
        watch, storage = self._coordinator.watch, self._storage
        with self._lock:
            if self.author is None:
                is_guest = self.origin is Origin.SIDE and watch(lambda: read_run(storage)).record is not None
                self.author = watch(lambda: Guest(storage) if is_guest else Writer(storage, self.fencing_token))
            if isinstance(writer := self.author, Writer):
                if self.origin is Origin.UNKNOWN:
                    self.origin = watch(lambda: self._judge(writer, step, shapes))
                if (origin := self.origin) in (Origin.FRESH, Origin.OTHER_RUN) or isinstance(origin, Identity):
                    parent = origin if isinstance(origin, Identity) else None
                    self._latest = watch(lambda: writer.branch(number, parent, asked=origin is not Origin.OTHER_RUN))
                    self.origin = Origin.NEWEST
            return self._latest or self.author.history

    def _judge(self, writer: Writer, step: int | None, shapes: Mapping[str, Shape] | None) -> Origin:
        run = writer.found
        if step is None and shapes is None:
            return Origin.UNKNOWN
        if not goes_back(run, step, may_repeat=self._may_repeat_step):
            if shapes is None:
                return Origin.UNKNOWN
            if not is_other_setup(run, self._storage, shapes, self.options):
                return Origin.NEWEST
        if run.current:
            _log.warning(
                "this job restored nothing and does not continue the run at %s, so it begins a new one there; "
                "the earlier run's checkpoints are kept, and restore(step=%s) returns to it",
                *(run.url, run.current[-1].step),
            )
        return Origin.OTHER_RUN
