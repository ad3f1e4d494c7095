"""Cuts messages down to what each member needs. Telling all of them everything would cost their number squared."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from waypost.elastic.protocol.messages import Form, MemberPosition, Share
from waypost.elastic.protocol.plans import LayerTask, Plan

# How many of a pipeline's members get the addresses from the driver, and from each member that has them.
FAN_OUT = 64


def split_form(form: Form) -> Iterator[tuple[int, Form]]:
    """Each member's number, and its part of `form`."""
    per_node, placed = Counter(form.nodes), Counter[int]()
    common, size, sources = replace(form, members=[], nodes=[], sources=[]), len(form.members), len(form.sources)
    assert form.plan is not None or form.sources == [*range(sources)]
    plans = _plans(form.plan, size) if form.plan else [None] * size
    for rank, (worker, node, plan) in enumerate(zip(form.members, form.nodes, plans, strict=True)):
        position = MemberPosition(rank, size, sources, placed[node], per_node[node], node, len(per_node))
        placed[node] += 1
        yield worker, replace(common, position=position, plan=plan)


def _plans(plan: Plan, size: int) -> Iterator[Plan]:
    rounds: list[list[list[LayerTask]]] = [[[] for _ in plan.rounds] for _ in range(size)]
    for number, makes in enumerate(plan.rounds):
        for make in makes:
            for rank in {make.rank, *(source.rank for source in make.sources)}:
                rounds[rank][number].append(make)
    for rank, own in enumerate(rounds):
        first = FAN_OUT * (rank + 1)
        passes_to = [*range(first, min(first + FAN_OUT, size))]
        yield replace(plan, rounds=own, addresses=plan.addresses if rank < FAN_OUT else [], passes_to=passes_to)


class ShareRelay:
    """Decides which of the `Share` messages of one generation go on to its members."""

    def __init__(self, form: Form) -> None:
        self.members, self._generation = form.members, form.generation
        self._values: dict[str, Counter[bytes]] = {}

    def relay(self, share: Share) -> list[Share]:
        """The messages that every member is to get, now that `share` has arrived."""
        if share.generation != self._generation:
            return []
        if not share.is_from_all:
            return [share]
        values = self._values.setdefault(share.key, Counter())
        values[share.value] += 1
        # Two different values are enough to show every member one that is not its own.
        relayed = [share] if values[share.value] == 1 and len(values) <= 2 else []
        if len(values) == 1 and values[share.value] == len(self.members):
            del self._values[share.key]
            relayed.append(share)
        return relayed
