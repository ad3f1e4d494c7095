"""How workers without a driver agree on who saves what.

Each posts an `Offer` in the root. The first to create a `Round` there leads: it picks the newest state that the offers
make whole, claims the root and assigns the parts. If a member falls silent it assigns again, and if the leader does,
another begins the next round. Every assignment claims the root anew, so a writer that wakes up late commits nothing.
"""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from time import monotonic, sleep
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from waypost.checkpoint import hooks
from waypost.checkpoint.device import streams
from waypost.elastic.orphans.holder import Choice, Holder
from waypost.elastic.protocol.rollbacks import first_term_of, line_of
from waypost.elastic.worker.controller_client import ControllerClient, summary_of
from waypost.elastic.worker.group import host_store
from waypost.elastic.worker.orphan_board import Assignment, Board, Offer, Round, Silences, silence_of, step_in
from waypost.errors import FencedError, WaypostError
from waypost.runtime.deadlines import BackgroundCall, supervise
from waypost.universal_format.log_records import FencingToken
from waypost.universal_format.run_listing import RunListing, read_run
from waypost.universal_format.run_log import EpochWriter
from waypost.universal_format.storage import Storage

_log = logging.getLogger("waypost")
_TICK_SECONDS, _BEAT_SECONDS = 0.1, 1.0
# How long a leader waits for the first offers, and for a newer step that a worker is about to have.
_GATHER_SECONDS, _NEWER_SECONDS = 0.5, 5.0
_MAX_TRIES = 3
# Above every term that a controller hands out in one line.
_FIRST_TERM = 1 << 40


class Orphan:
    """One worker's part in the agreement. Call `tick` until it returns False."""

    def __init__(self, client: ControllerClient, holder: Holder, storage: Storage) -> None:
        self._client, self._config, self._holder = client, client.config, holder
        self._board, self._silences = Board(storage, client.config.job), Silences()
        self._leader: Leader | None = None
        self._posted, self._posted_at = Offer(-1), 0.0
        self._has_seen_round = False
        # The save that this worker was last assigned: its term, its thread, and what cuts it short.
        self._term, self._launcher = 0, hooks.Launcher()
        self._save: BackgroundCall[None] | None = None

    def tick(self) -> bool:
        if (offer := self._holder.offer()) is None:
            return False
        found = self._board.newest_round()
        if found is None or not self._has_seen_round:
            has_saved = self._save is not None and self._save.done() and self._save.exception() is None
            if has_saved or not self._is_needed(offer):
                if found is None and self._posted.beat:  # its last offer may have come after the leader's clean-up
                    self._board.remove()
                return False
        self._post(offer)
        if found is None or found[0] == 0:
            self._try_to_lead(1, offer.reaches)
            return True
        number, present = found
        self._has_seen_round = True
        if self._leader is not None and self._leader.number != number:
            self._leader = None
        if present.loss:
            return False
        if self._leader is not None:
            if (decided := self._leader.tick()) is None:
                return False
            present = decided
        elif self._silences.of("leader", (number, present.beat)) > present.silence:
            self._try_to_lead(number + 1, max(present.reached, offer.reaches), present.leader)
        if present.commit is not None:
            self._holder.adopt(present.commit)
        self._follow(present.assignment)
        return True

    def _is_needed(self, offer: Offer) -> bool:
        """Whether the root is still this job's, and lacks this worker's step, which no rollback has abandoned."""
        run = read_run(self._board.storage)
        owner = run.record.succession if run.record else None
        is_ours = owner is not None and owner.job == self._config.job
        return is_ours and not _is_abandoned(self._client, run) and step_in(run) < offer.reaches

    def _post(self, offer: Offer) -> None:
        if self._save is not None and self._save.done():
            error = self._save.exception()
            offer = replace(offer, finished=self._term, error="" if error is None else summary_of(error))
        if replace(offer, beat=self._posted.beat) != self._posted or monotonic() - self._posted_at > _BEAT_SECONDS:
            self._board.post_offer(self._client.number, offer := replace(offer, beat=self._posted.beat + 1))
            self._posted, self._posted_at = offer, monotonic()

    def _try_to_lead(self, number: int, reached: int, silent: int | None = None) -> None:
        # Each leader is more patient than the last, in case the store is only slow.
        first = Round(self._client.number, reached, silence_of(self._config.policy) * number)
        if self._board.begin_round(number, first):
            self._has_seen_round = True  # it stays to clean up, even if a save that was under way ends now
            self._leader = Leader(self._client, self._holder, self._board, number, first, silent)

    def _follow(self, assignment: Assignment | None) -> None:
        if assignment is None or assignment.term == self._term:
            return
        self._launcher.disbanded.set()
        if self._client.number in (workers := [worker for worker, _ in assignment.members]):
            self._term = assignment.term
            # A new engine takes this over, and ends its waits once a later assignment disbands it.
            self._launcher = hooks.registry.launcher = hooks.Launcher()
            hooks.registry.fencing_token = FencingToken(self._config.job, assignment.term)
            work = partial(self._save_parts, assignment, workers.index(self._client.number))
            self._save = BackgroundCall(work).start("waypost-orphan-save")

    def _save_parts(self, assignment: Assignment, rank: int) -> None:
        streams.select(torch.device(self._config.device))
        group, size = None, len(assignment.members)
        if size > 1:
            timeout = timedelta(seconds=self._config.policy.orphan_timeout)
            group = vars(dist)["ProcessGroup"](vars(dist)["TCPStore"](*assignment.address, timeout=timeout), rank, size)
        self._holder.save(assignment.step, assignment.members[rank][1], group, assignment.term)


class Leader:
    """Assigns saves until the root has the newest step that the workers can make whole."""

    def __init__(
        self, client: ControllerClient, holder: Holder, board: Board, number: int, first: Round, silent: int | None
    ) -> None:
        self.number = number
        # The workers that have fallen silent, with their last beat. That of the last leader has yet to be read.
        self._silent: dict[int, int | None] = {} if silent is None else {silent: None}
        self._client, self._holder, self._board, self._round = client, holder, board, first
        self._silences, self._began = Silences(), monotonic()
        self._posted, self._posted_at = first, monotonic()
        self._store: Any = None
        # The newest step that needs no further try, the tries that have failed by step, and why the last did.
        self._done, self._failures, self._why = -1, Counter[int](), "its workers did not have all of a newer state"

    def tick(self) -> Round | None:
        """Returns what the workers are to go by, or None once they are to end."""
        everyone = self._board.offers()
        for worker, offer in everyone.items():
            if self._silences.of(worker, offer.beat) > self._round.silence or self._silent.get(worker, 0) is None:
                self._silent[worker] = offer.beat
        offers = {worker: offer for worker, offer in everyone.items() if self._silent.get(worker) != offer.beat}
        reached = max([self._round.reached, *(offer.reaches for offer in everyone.values())])
        commits = [offer.commit for offer in everyone.values() if offer.commit is not None]
        commit = max(commits, key=lambda found: (found.generation, found.step), default=None)
        self._round = replace(self._round, reached=reached, commit=commit)
        if self._round.assignment is not None:
            self._review(self._round.assignment, offers)
        is_beat_due = monotonic() - self._posted_at > _BEAT_SECONDS
        if is_beat_due and self._round.assignment is None:
            # A save that the workers began by themselves may have ended, and they with it.
            self._done = max(self._done, step_in(read_run(self._board.storage)))
        if self._round.assignment is None and offers and not self._advance(offers):
            self._finish()
            return None
        if self._round != self._posted or is_beat_due:
            self._board.post_round(self.number, present := replace(self._round, beat=self._round.beat + 1))
            self._round, self._posted, self._posted_at = present, present, monotonic()
        return self._round

    def _review(self, assignment: Assignment, offers: dict[int, Offer]) -> None:
        members = [offers.get(worker) for worker, _ in assignment.members]
        finished = [offer for offer in members if offer is not None and offer.finished == assignment.term]
        if None in members:
            # The member may only be slow, so the next gets longer.
            self._why, self._round = "a worker fell silent", replace(self._round, silence=2 * self._round.silence)
        elif errors := [offer.error for offer in finished if offer.error]:
            self._why = f"its save failed ({errors[0]})"
            self._failures[assignment.step] += 1
        elif len(finished) == len(members):
            self._done = assignment.step
        else:
            return
        # Closing the store wakes the members that wait on it.
        self._round, self._store = replace(self._round, assignment=None), None

    def _advance(self, offers: dict[int, Offer]) -> bool:
        """Assign a save if one is due. False if there is nothing left to do or to wait for."""
        if self._done >= max(offer.reaches for offer in offers.values()):
            return False
        standing = {worker: replace(offer, beat=0) for worker, offer in offers.items()}
        quiet, age = self._silences.of("all", standing), monotonic() - self._began
        has_waited = quiet > self._round.silence
        choice = self._holder.choose(offers, has_waited)
        pending = [offer.reaches for offer in offers.values() if not offer.is_settled and offer.reaches > self._done]
        if choice is None or choice.step <= self._done or self._failures[choice.step] >= _MAX_TRIES:
            return bool(pending) or not has_waited
        is_early = age < (_NEWER_SECONDS if max(pending, default=0) > choice.step else _GATHER_SECONDS)
        # A claim would fence a save of this step that is under way. After a failure, the store gets time to recover.
        is_busy = any(offer.saving == choice.step for offer in offers.values())
        if not is_early and not is_busy and quiet >= self._failures[choice.step] ** 2:
            return self._assign(choice)
        return True

    def _assign(self, choice: Choice) -> bool:
        storage, config = self._board.storage, self._client.config
        run = read_run(storage)
        if _is_abandoned(self._client, run):
            self._round = replace(self._round, reached=0)
            return False
        if step_in(run) < choice.step:
            owner = run.record.succession if run.record else None
            term = max(owner.term + 1 if owner else 0, first_term_of(self._client.line) + _FIRST_TERM)
            try:
                # Look again under the claim, after which no earlier writer can commit a newer step.
                run = EpochWriter(storage, FencingToken(config.job, term)).found
            except FencedError as error:
                self._why = str(error)
                return False
        if step_in(run) >= choice.step:
            self._done = step_in(run)
            return True
        address = ("", 0)
        if len(choice.members) > 1:
            self._store = host_store(self._client.address)
            address = self._client.address, self._store.port
        self._round = replace(self._round, assignment=Assignment(choice.step, term, choice.members, address))
        return True

    def _finish(self) -> None:
        saved, reached = step_in(read_run(self._board.storage)), self._round.reached
        if saved >= reached - 1:
            self._board.remove()
            return
        loss = f"with it the steps from {saved} to {reached}: {self._why}"
        _log.warning("the job has lost its driver, and %s", loss)
        self._board.post_round(self.number, replace(self._round, loss=loss))


def _is_abandoned(client: ControllerClient, run: RunListing) -> bool:
    """Whether the root has recorded a rollback that this worker's state is from before."""
    owner = run.record.succession if run.record else None
    return owner is not None and owner.job == client.config.job and line_of(owner.term) > client.line


def save_without_driver(client: ControllerClient, holder: Holder, alive: Callable[[], None]) -> None:
    """Return once this worker is of no more use, or its time is up. It keeps calling `alive`."""
    config = client.config
    if (storage := holder.storage()) is None:
        return
    orphan, deadline = Orphan(client, holder, storage), monotonic() + config.policy.orphan_timeout
    while monotonic() < deadline:
        alive()
        # The store may be out of reach for a while.
        with suppress(WaypostError):
            if not supervise(orphan.tick, config.policy.orphan_timeout, lambda _: alive()):
                return
        sleep(_TICK_SECONDS)
