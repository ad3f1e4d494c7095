"""Sharded replicas without a driver: the workers' shards are saved, from any replicas, or else the newest snapshot."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from waypost.elastic.orphans.holder import Choice, Holder
from waypost.elastic.orphans.loop import LoopHolder
from waypost.elastic.orphans.trainer import Trainer
from waypost.elastic.protocol.messages import Commit
from waypost.elastic.replicas.loop import KeptShard
from waypost.elastic.restart.interrupting import UnsavedSnapshot
from waypost.elastic.restart.orphaned import SnapshotHolder
from waypost.elastic.worker.base_loop import BaseLoop
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.orphan_board import Offer


class ShardHolder(SnapshotHolder):
    """A worker with no shard stays too, since its node's memory may have a part of the snapshot.

    `kept` gives the shard that the worker has kept from a broken replica, if any. Its replica may have yet to break.
    """

    def __init__(
        self,
        client: ControllerClient,
        trainer: Trainer,
        newest: UnsavedSnapshot,
        loop: BaseLoop | None,
        kept: Callable[[], KeptShard | None],
    ) -> None:
        super().__init__(client, trainer, newest, client.config.policy.replica_size)
        self._live, self._find_kept = None if loop is None else LoopHolder(loop, trainer), kept
        self._kept: KeptShard | None = None

    def offer(self) -> Offer:
        if (offer := self._live.offer() if self._live else None) is not None:
            self._kept = None
        elif kept := self._kept or self._find_kept():
            self._kept, offer = kept, Offer(kept.step, True, {kept.rank: (kept.step, 0)}, self._size)
        else:
            offer = super().offer()
        return replace(offer, reaches=max(offer.reaches, self._newest.step))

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
        if parts and (kept := self._kept) is not None:
            kept.writer.save_now({"kept": kept.walked}, group, term, kept.step, kept.metrics)
        elif parts and self._live is not None:
            self._live.save(step, parts, group, term)
        else:
            super().save(step, parts, group, term)
