"""Restart mode without a driver: the program is paused, or else interrupted and its newest snapshot is committed."""

from collections.abc import Mapping
from dataclasses import replace
from time import monotonic
from typing import Any

from waypost.checkpoint.engine import Engine, Role
from waypost.elastic.orphans.holder import Choice, Holder
from waypost.elastic.orphans.trainer import Trainer
from waypost.elastic.restart.call import ProgramCall
from waypost.elastic.restart.interrupting import UnsavedSnapshot
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.orphan_board import Offer
from waypost.universal_format.storage import Storage, open_storage

# How long the program gets to come to a step boundary. With longer steps, its last snapshot is at most one behind.
_PAUSE_SECONDS = 10.0


class SnapshotHolder(Holder):
    """`newest` has the program's root, and the newest step that the nodes' memory may hold. `size` ranks took it."""

    def __init__(self, client: ControllerClient, trainer: Trainer, newest: UnsavedSnapshot, size: int) -> None:
        self._client, self._trainer, self._newest, self._size = client, trainer, newest, size
        self._stuck_from = monotonic() + client.config.policy.unblock_timeout

    def storage(self) -> Storage:
        options = self._newest.options
        return open_storage(self._newest.url, options.storage_options, single_writer=options.single_writer)

    def offer(self) -> Offer:
        # Its node's memory can be read even if the program never returns.
        is_settled = self._trainer.awaits_controller or monotonic() > self._stuck_from
        return Offer(self._newest.step, is_settled, total=self._size)

    def choose(self, offers: Mapping[int, Offer], has_waited: bool) -> Choice | None:
        """All take part, since only reading every node's memory shows which snapshot is whole."""
        are_all_here = len(offers) >= max(offer.total for offer in offers.values())
        if not (are_all_here or has_waited) or not all(offer.is_settled for offer in offers.values()):
            return None
        return Choice(max(offer.reaches for offer in offers.values()), [(worker, []) for worker in sorted(offers)])

    def save(self, step: int, parts: list[int], group: Any, term: int) -> None:
        options = replace(self._newest.options, group=group, local=group is None)
        with Engine(self._newest.url, {"step": 0}, options, Role.SAVING) as engine:
            engine.persist_snapshot()


class ProgramHolder(SnapshotHolder):
    """Has the program save at its next step boundary, as for a stop. Its ranks need no driver for that."""

    def __init__(self, client: ControllerClient, trainer: Trainer, newest: UnsavedSnapshot, call: ProgramCall) -> None:
        super().__init__(client, trainer, newest, call.groups.size)
        self._call, self._began = call, monotonic()
        call.pause()

    def offer(self) -> Offer:
        call, policy = self._call, self._client.config.policy
        self._newest = self._newest._replace(step=max(self._newest.step, call.step or 0))
        if not call.over.is_set():
            self._stuck_from = monotonic() + policy.unblock_timeout
            if monotonic() - self._began > (policy.hang_timeout if call.is_saving else _PAUSE_SECONDS):
                self._client.revoke_generation()
        return super().offer()
