"""State that data parallelism replicates is safe without being sent, and real training resumes after a loss."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from tests.checkpoint import layouts
from tests.checkpoint.levels import nodes
from tests.ranks import run_ranks

WIDTH = 384
WEIGHT_BYTES = 2 * WIDTH * WIDTH * 4
# The layout, the job, the redundancy, and how many times the size of the weights has to be sent.
CASES = [
    ("ddp", "abcd", (2, 2), 0),
    ("ddp", "aaab", (1, 1), 0),
    ("hsdp", "aabb", (1, 1), 0),
    ("hsdp", "abcd", (3, 1), 0),
    # Each shard is on two nodes, which is too few for two losses.
    ("hsdp", "abcd", (2, 2), 6),
    # Each shard's replicas share a node.
    ("hsdp", "abab", (1, 1), 3),
    ("zero", "abbc", (2, 1), 2),
    ("fsdp", "abbc", (2, 1), 3),
]


def build(layout, seed):
    torch.manual_seed(seed)
    model = bare = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(), nn.Linear(WIDTH, WIDTH))
    if layout in ("ddp", "zero"):
        model = DistributedDataParallel(bare)
    else:
        fully_shard(bare, mesh=layouts.mesh_of(dp=4) if layout == "fsdp" else layouts.mesh_of(replicate=2, shard=2))
    parameters = list(bare.parameters())
    optimizer = (
        ZeroRedundancyOptimizer(parameters, torch.optim.Adam) if layout == "zero" else torch.optim.Adam(parameters)
    )
    return layouts.Trainer(bare, model, optimizer, lambda net, _: net(torch.rand(4, WIDTH)).square().mean().backward())


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def train_and_lose(rank, folder, layout, job, redundancy):
    control = build(layout, 0)
    torch.manual_seed(rank)
    with nodes.crashing(folder, rank, job, control.state, redundancy=redundancy) as checkpointer:
        control.train(1)
        checkpointer.snapshot(1).wait()
    sent, at_snapshot = checkpointer.stats.peer_bytes_sent, control.gather()
    control.train(2)
    a_step_later, outcomes = control.gather(), {}
    for lost in nodes.losses(job, redundancy[1]):
        trainer = build(layout, 1)
        with nodes.crashing(folder, rank, nodes.without(job, lost), trainer.state) as checkpointer:
            report = checkpointer.restore()
        exact = same(trainer.gather(), at_snapshot)
        # DDP sums in another order in a process's first step, so only FSDP can go on bit for bit.
        if layout in ("fsdp", "hsdp"):
            trainer.train(2)
            exact &= same(trainer.gather(), a_step_later)
        outcomes[lost] = nodes.Restored(report, exact)
    return sent, outcomes


def every_case(rank, folder):
    return [train_and_lose(rank, folder / str(number), *case[:3]) for number, case in enumerate(CASES)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(4, every_case, tmp_path_factory.mktemp("layouts"), timeout=280)


@pytest.mark.parametrize("number", range(len(CASES)), ids=[str(case[:3]) for case in CASES])
def test_training_resumes_exactly_and_only_what_lacks_copies_is_sent(ranks, number):
    _, job, _, times = CASES[number]
    assert sum(found[number][0] for found in ranks) / WEIGHT_BYTES == pytest.approx(times + 0.1, abs=0.15)
    for rank, found in enumerate(ranks):
        for lost, outcome in found[number][1].items():
            assert outcome.summary == (1, True, True), (rank, lost, outcome.skipped)
            assert job[rank] in lost or outcome.report.level == "memory", (rank, lost)


def mixed_state(step, rank):
    equal = {"equal": nodes.truth(step + 50), "parameter": nn.Parameter(nodes.truth(step + 60), requires_grad=False)}
    return {**nodes.state_at(step, rank, 3, even=True), **equal}


def damage_mirrors(rank, folder):
    with nodes.crashing(folder, rank, "abc", mixed_state(1, rank), redundancy=(2, 1)) as checkpointer:
        checkpointer.snapshot(1).wait()

    def restore(job):
        state = mixed_state(0, rank)
        with nodes.crashing(folder, rank, job, state) as restarted:
            report = restarted.restore()
        return nodes.Restored(report, nodes.plain(state) == nodes.plain(mixed_state(1, rank)))

    outcomes = {lost: restore(nodes.without("abc", lost)) for lost in "abc"}
    for node in "abc":
        with nodes.damaged(rank, lambda node=node: [(path / "buffer",) for path, _ in nodes.parts_on(folder, node)]):
            outcomes[f"damaged {node}"] = restore("abc")
            outcomes[f"damaged {node}, moved"] = restore("bca")
    return checkpointer.stats.peer_bytes_sent, outcomes


def test_equal_tensors_are_not_sent_and_a_damaged_mirror_is_passed_over(tmp_path):
    ranks = run_ranks(3, damage_mirrors, tmp_path)
    assert 1 <= sum(sent for sent, _ in ranks) / nodes.truth(0).nbytes < 1.2
    for node, (_, outcomes) in zip("abc", ranks, strict=True):
        for case, outcome in outcomes.items():
            assert outcome.summary == (1, True, True), (node, case, outcome.skipped)
        assert "does not match its checksum" in outcomes[f"damaged {node}"].skipped
