"""A worker's copies of earlier states, in host memory, which the guard can roll the job back to."""

from collections.abc import Collection
from time import perf_counter
from typing import Any, NamedTuple

from waypost.elastic.data_parallel.healing import KeptState, copy_of
from waypost.elastic.protocol.messages import Note
from waypost.elastic.protocol.plans import Version
from waypost.elastic.protocol.rollbacks import Copied
from waypost.elastic.worker.checkpoint_client import CheckpointClient
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.recovery.guard import GuardState
from waypost.runtime.memory import headroom

# A copy may take this share of the free memory, since another replica on the node may copy at the same moment. Before
# the first step it is less: the gradients, the optimizer's state and the staging slots have yet to be allocated.
_SHARE, _FIRST_SHARE = 1 / 4, 1 / 12


class Copy(NamedTuple):
    state: KeptState
    history: GuardState


class HostCopies:
    """It outlasts a sharded replica, so it refers to no module and no process group."""

    def __init__(self, client: ControllerClient) -> None:
        self._client = client
        self._copies: dict[Version, Copy] = {}
        self._shard, self._local_shards = 0, 1
        self._has_warned = False

    def get(self, version: Version) -> Copy | None:
        return self._copies.get(version)

    def keep_only(self, versions: Collection[Version]) -> None:
        self._copies = {version: copy for version, copy in self._copies.items() if version in versions}

    def become(self, shard: int, local_shards: int) -> None:
        """Copies of another shard are of no use. The replica's `local_shards` on this node share its room."""
        self._local_shards = local_shards
        if shard != self._shard:
            self._shard, self._copies = shard, {}

    def take(self, version: Version, state: dict[str, Any], checkpoints: CheckpointClient) -> None:
        """Copy `state` if there is room, and tell the controller."""
        began, (step, _) = perf_counter(), version
        if version not in self._copies:
            free = headroom()
            limit = None if free is None else int(free[0] * (_SHARE if step else _FIRST_SHARE) / self._local_shards)
            if (kept := copy_of(state, checkpoints, limit)) is not None:
                self._copies[version] = Copy(kept, checkpoints.history or GuardState())
            elif not self._has_warned:
                self._has_warned = True
                warning = (
                    f"too little memory is free for a copy of step {step}, so a rollback may have to go further back, "
                    "or find nothing to go back to; with checkpoint=, each save is a state to go back to"
                )
                self._client.send(Note("no room for a copy", {}, warning))
        self._client.send(Copied(version, perf_counter() - began, version not in self._copies))
