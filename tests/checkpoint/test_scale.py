"""Small, untimed runs of `scripts/benchmark scale`: calls, bytes and allocations are counted instead."""

from functools import partial
from unittest import mock

import pytest

import waypost
from scripts.benchmarks.scale_crowd import Allocations
from scripts.benchmarks.scale_llama import Llama, Mesh
from scripts.benchmarks.scale_ranks import ranks_read, restores, saves
from scripts.benchmarks.scale_sizes import STEPS, Size
from tests.calls import Calls, CallsOfAllThreads
from waypost.checkpoint.levels.multi_level import NodeIndex, NodeStoreLevel, WantedRange
from waypost.checkpoint.levels.parts import Extent, Part, PartLabel, PartLocations, StoredPart
from waypost.checkpoint.reports import MEMORY, PEER
from waypost.universal_format.manifest import Identity

FEW, MANY = 8, 32
SHALLOW, DEEP = 3, 9


@pytest.fixture(scope="module")
@mock.patch(
    "waypost.checkpoint.coordination.messages._INLINE_BYTES", 16
)  # or all of so small a state would be sent as copies
def costs(tmp_path_factory):
    found = {}
    for shards in (FEW, MANY):
        for layers in (SHALLOW, DEEP):
            model = Llama(layers, width=768, ffn=1536, heads=12, kv_heads=3, vocabulary=960)
            saving, restoring, root = Mesh(shards, 2, 1), Mesh(shards // 4, 2, 3), tmp_path_factory.mktemp("root")
            first, later = saves(root, model, saving, Calls, ranks_read(model, saving, restoring))
            calls, memory = restores(root, model, restoring, Calls, Allocations)
            found[shards, layers] = {"first": first, "later": later, "restore": calls, "restore's memory": memory}
    return found


@pytest.mark.parametrize("what", ["first", "later", "restore", "restore's memory"])
@pytest.mark.parametrize("rank", [0, 1], ids=["rank 0", "any other"])
def test_more_tensors_cost_a_rank_no_more_in_a_larger_job(costs, what, rank):
    for measure in ("work", "nbytes"):
        few, many = (
            [getattr(costs[shards, layers][what], measure)[rank] for layers in (SHALLOW, DEEP)]
            for shards in (FEW, MANY)
        )
        assert many[1] - many[0] <= 1.5 * (few[1] - few[0]) + 64, measure


def test_what_a_later_save_sends_and_a_restore_opens_is_the_same_in_any_job(costs):
    assert max(cost["later"].nbytes[1] for cost in costs.values()) < 1.5 * costs[FEW, SHALLOW]["later"].nbytes[1]
    assert max(cost["restore"].indexes_read for cost in costs.values()) <= 24


def test_calls_to_save_restore_and_convert_grow_no_faster_than_the_tensors(tmp_path, monkeypatch):
    # A save looks through the other runs in its staging folder, and in /dev/shm those of other tests come and go.
    (staging := tmp_path / "staging").mkdir()
    monkeypatch.setattr(waypost, "Checkpointer", partial(waypost.Checkpointer, staging_dir=staging))
    calls = {}
    # The first size pays for the imports.
    for tensors in (4, 100, 200, 400):
        (folder := tmp_path / str(tensors)).mkdir()
        for step in STEPS:
            step(Size(tensors, 512 * tensors), folder, meter := CallsOfAllThreads())
            calls[step, tensors] = meter.total
    for step in STEPS:
        assert 0 < calls[step, 400] - calls[step, 200] < 2.2 * (calls[step, 200] - calls[step, 100]), step.__name__


def test_a_lost_ranks_replica_is_looked_for_among_its_neighbours_and_not_on_every_node():
    identity, asked = Identity("0" * 32, 1, 1), []

    def host_of(node):
        asked.append(node)
        label = PartLabel(root="", identity=identity, step=1, world_size=500, rank=node, saved=False)
        part = Part(label=label, files={}, mirrors={"w": Extent("buffer", 0, 8)} if node == 402 else {})
        return mock.Mock(held=lambda _: [StoredPart(0, MEMORY, "slot", part, [], False)], describe=lambda _: node)

    nodes = NodeIndex(PartLocations(identity, {rank: [rank] for rank in range(500) if rank != 400}), 400, host_of)
    wanted = WantedRange(Extent("data-00400.safetensors", 64, 8), "w")
    assert not list(NodeStoreLevel(MEMORY, nodes, MEMORY, here=True).sources(wanted))
    assert next(NodeStoreLevel(PEER, nodes, MEMORY, here=False).sources(wanted)).where == 402
    assert sorted(asked) == [398, 399, 401, 402]
