"""What the orphans' agreement needs of each kind of job."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from waypost.elastic.protocol.messages import Commit
from waypost.elastic.worker.orphan_board import Offer, Version
from waypost.universal_format.storage import Storage


class Choice(NamedTuple):
    """Workers that have the whole state of one step between them. `members` is as in an `Assignment`."""

    step: int
    members: list[tuple[int, list[int]]]


class Holder(ABC):
    """One worker's share of the job's state, after the driver's death. No method but `save` may take long."""

    @abstractmethod
    def storage(self) -> Storage | None:
        """The root, or None if this worker knows of none."""

    @abstractmethod
    def offer(self) -> Offer | None:
        """Move toward a state that can be saved, and say how things stand. None if there will never be one."""

    @abstractmethod
    def save(self, step: int, parts: list[int], group: Any, term: int) -> None:
        """Save these parts with the other ranks of `group`, which is None for one rank. Raises if that fails."""

    def adopt(self, commit: Commit) -> None:  # noqa: B027
        """Take a decision that another worker got, if this one is still waiting for it."""

    def choose(self, offers: Mapping[int, Offer], has_waited: bool) -> Choice | None:
        """The newest state that the offers make whole. `has_waited` if no more of them are to be expected."""
        holders: dict[Version, dict[int, int]] = {}
        for worker, offer in sorted(offers.items(), key=lambda item: (bool(item[1].error), item[0])):
            for part, version in offer.parts.items():
                holders.setdefault(version, {}).setdefault(part, worker)
        total = max(offer.total for offer in offers.values())
        if not (whole := [version for version, found in holders.items() if len(found) == total]):
            return None
        members: dict[int, list[int]] = {}
        for part, worker in sorted(holders[max(whole)].items()):
            members.setdefault(worker, []).append(part)
        return Choice(max(whole)[0], [*members.items()])
