"""Sharded replicas without a driver: live shards are saved, from any replicas, or else the newest snapshot."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from waypost.elastic.orphans.holder import Choice, Holder
from waypost.elastic.orphans.loop import LoopHolder
from waypost.elastic.orphans.trainer import Trainer
from waypost.elastic.protocol.messages import Commit
from waypost.elastic.restart.interrupting import UnsavedSnapshot
from waypost.elastic.restart.orphaned import SnapshotHolder
from waypost.elastic.worker.base_loop import BaseLoop
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.orphan_board import Offer


class ShardHolder(SnapshotHolder):
    """A worker with no live shard stays too, since its node's memory may have a part of the snapshot."""

    def __init__(
        self, client: ControllerClient, trainer: Trainer, newest: UnsavedSnapshot, loop: BaseLoop | None
    ) -> None:
        super().__init__(client, trainer, newest, client.config.policy.replica_size)
        self._live = None if loop is None else LoopHolder(loop, trainer)

    def offer(self) -> Offer:
        live = self._live.offer() if self._live else None
        return super().offer() if live is None else replace(live, reaches=max(live.reaches, self._newest.step))

    def adopt(self, commit: Commit) -> None:
        if self._live is not None:
            self._live.adopt(commit)

    def choose(self, offers: Mapping[int, Offer], has_waited: bool) -> Choice | None:
        live = Holder.choose(self, offers, has_waited)
        # An older step, such as a late replica's, would take the place of a newer snapshot.
        if live is not None and live.step >= max(offer.reaches for offer in offers.values()) - 1:
            return live
        return super().choose(offers, has_waited) if has_waited else None

    def save(self, step: int, parts: list[int], group: Any, term: int) -> None:
        if parts and self._live is not None:
            self._live.save(step, parts, group, term)
        else:
            super().save(step, parts, group, term)
