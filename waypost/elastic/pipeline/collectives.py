"""The NCCL groups over which a pipeline's gradients travel where every worker has a GPU of its own."""

from collections.abc import Iterator, Sequence

from waypost.checkpoint.device import nccl
from waypost.elastic.pipeline.spec import PipelineSpec, Place
from waypost.elastic.protocol.assignment import Assignment
from waypost.elastic.protocol.messages import RENDEZVOUS, TRAIN, Form
from waypost.elastic.protocol.plans import Layout
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.group import Group


def shared_gradients(recipe: PipelineSpec, layout: Layout) -> Iterator[tuple[Place, int, set[int]]]:
    """Each gradient that other stages need, for a tie or a shadow: its place, who gives it, and who is given it."""
    twins = {place: tie for tie in recipe.ties for place in tie}
    holders = {layer: layout.holders_of(layer) for layer in range(recipe.count)}
    for place in (place for place, stand_in in recipe.stand_ins.items() if stand_in.requires_grad):
        stage = layout.replicas[layout.stage_of(place.layer)]
        if takers := {rank for twin in twins.get(place, [place]) for rank in holders[twin.layer]} - {*stage}:
            yield place, stage[0], takers


class Groups:
    """This worker's, for one generation. Where one is None, the mesh does its work.

    Every worker connects and uses its stage's group first, and waits for that before it turns to the other. In any
    other order two workers could each wait in a group that the other has not come to.
    """

    def __init__(self) -> None:
        # Of its stage's replicas; and of all who give or are given `shared_gradients`, with their ranks in the job.
        self.replicas: Group | None = None
        self.sharers: Group | None = None
        self.sharing: Sequence[int] = ()

    def connect(self, assignment: Assignment, client: ControllerClient, form: Form, recipe: PipelineSpec) -> None:
        assert form.plan is not None
        layout, rank = form.plan.layout, form.seat.rank
        if form.purpose != TRAIN or rank >= layout.size or not nccl.can_connect(assignment.gpus):
            return
        client.enter(RENDEZVOUS)
        for stage, ranks in enumerate(layout.replicas):
            if rank in ranks and len(ranks) > 1:
                name = f"stage {stage}"
                self.replicas = Group(
                    assignment, client, form, ranks=[*ranks], name=name, all_to_all=assignment.deterministic
                )
        sharing = sorted({one for _, giver, takers in shared_gradients(recipe, layout) for one in (giver, *takers)})
        if rank in sharing:
            self.sharing, self.sharers = sharing, Group(assignment, client, form, ranks=sharing, name="sharers")

    def close(self, *, broken: bool) -> None:
        for group in (self.replicas, self.sharers):
            if group is not None:
                group.close(broken=broken)
