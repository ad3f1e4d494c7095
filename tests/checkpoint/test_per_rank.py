"""Values, generators and loader positions that belong to one rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost
from tests.checkpoint.training import assert_same, copy_of, draws, seed_all
from tests.ranks import run_ranks
from waypost import PerRank, RankIndependent
from waypost.errors import ErrorCode


def own_values(rank):
    kinds = [None, torch.ones(2), {"x": 1}, {"x": torch.ones(1), "y": [torch.zeros(1), 2]}]
    return {
        "number": rank,
        "tensor": torch.full((2,), float(rank)),
        "ragged": PerRank(torch.arange(rank)),
        "keys": PerRank({f"key{rank}": torch.tensor(rank), "common": rank}),
        "kinds": PerRank(kinds[rank]),
        "equal": PerRank(7),
        "any": RankIndependent({"seconds": rank + 0.5, f"key{rank}": torch.tensor(rank)}),
    }


def unmarked(state):
    return {key: value.value if isinstance(value, PerRank | RankIndependent) else value for key, value in state.items()}


def blank_values():
    state = {"number": -1, "tensor": torch.zeros(2), "any": RankIndependent({}), "kinds": PerRank({"x": None})}
    # Every rank starts out with a key that only rank 1 saves.
    return state | {"ragged": PerRank(None), "keys": PerRank({"key1": None}), "equal": PerRank(0)}


def refusal(call):
    try:
        call()
    except waypost.MismatchError as error:
        return str(error)
    return "accepted"


def save_and_restore_own(rank, root):
    waypost.save(root, own_values(rank))
    state, results = blank_values(), {}
    waypost.load(root, into=state)
    results["same"] = unmarked(state)
    pair = dist.new_group([0, 1])
    if rank < 2:
        state = blank_values()
        results["refusal"] = refusal(lambda: waypost.load(root, into=state, group=pair, strict=False))
        results["untouched"] = copy_of(unmarked(state))
        waypost.load(root, into=state, group=pair, skip=[key for key in state if key != "any"])
        results["any"] = state["any"].value
    return results


def assert_same_items(found, expected):
    def ordered(value):
        return {key: ordered(value[key]) for key in sorted(value)} if isinstance(value, dict) else value

    assert_same(ordered(found), ordered(expected))


def test_each_rank_gets_its_own_back_and_another_size_is_refused(tmp_path):
    ranks = run_ranks(4, save_and_restore_own, tmp_path)
    for rank, results in enumerate(ranks):
        assert_same_items(results["same"], unmarked(own_values(rank)))
        assert_same_items(waypost.load(tmp_path, rank=rank), unmarked(own_values(rank)))
    assert_same_items(waypost.load(tmp_path), unmarked(own_values(0)))
    for results in ranks[:2]:
        assert "saved per rank by 4 rank(s)" in results["refusal"] and "Nothing was changed" in results["refusal"]
        assert_same(results["untouched"], unmarked(blank_values()))
        assert_same_items(results["any"], own_values(0)["any"].value)
    for key in ("number", "tensor", "equal"):
        assert "saved per rank" in refusal(lambda key=key: waypost.load(tmp_path, into={key: None}))


class Noisy:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.tensor([index, *draws()])


def noisy_run(rank, root, stop, seed, group=None):
    """What each step computed from its batch, with dropout and the trainer's own draws."""
    seed_all(seed + rank)
    loader = waypost.DataLoader(Noisy(), global_batch=6, num_workers=2, group=group)
    with waypost.Checkpointer(root, {"data": loader}, group=group) as checkpointer:
        steps = zip(range(checkpointer.restore().step, stop), loader.endless(), strict=False)
        seen = [(nn.functional.dropout(batch).tolist(), draws()) for _, batch in steps]
        checkpointer.save(stop)
    return seen


def resume_and_grow(rank, root):
    pair, results = dist.new_group([0, 1]), {}
    if rank < 2:
        results["control"] = noisy_run(rank, root / "control", 9, 0, pair)
        results["resumed"] = noisy_run(rank, root / "run", 3, 0, pair) + noisy_run(rank, root / "run", 9, 50, pair)
        results["next"] = draws()
    dist.barrier()
    for seed in (0, 1):
        seed_all(seed)
        waypost.load(root / "run", into={"data": None})
        results[seed] = draws()
    return results


def test_noise_resumes_exactly_and_new_ranks_get_streams_of_their_own(tmp_path):
    ranks = run_ranks(4, resume_and_grow, tmp_path)
    for results in ranks[:2]:
        assert results["resumed"] == results["control"] and results[0] == results["next"]
    assert all(results[0] == results[1] for results in ranks)
    assert len({number for results in ranks for number in results[0]}) == 12


def stateful_run(root, stop, seed, workers):
    seed_all(seed)
    loader = StatefulDataLoader(range(10), batch_size=3, shuffle=True, num_workers=workers)
    with waypost.Checkpointer(root, {"data": loader}) as checkpointer:
        step, seen = checkpointer.restore().step, []
        while True:
            for batch in loader:
                seen.append((batch.tolist(), draws()))
                if step + len(seen) == stop:
                    checkpointer.save(stop)
                    return seen


def stateful_runs(rank, root, workers):
    control = stateful_run(root / "control", 10, rank, workers)
    # The second stop is on an epoch's last batch.
    parts = [stateful_run(root / "run", stop, rank + 9 * at, workers) for at, stop in enumerate([2, 4, 10])]
    return control, [step for part in parts for step in part]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_dataloader_resumes_at_the_same_size(tmp_path, workers):
    for control, resumed in run_ranks(2, stateful_runs, tmp_path, workers):
        assert resumed == control


def stateful_at_other_sizes(rank, root):
    results = {}
    for mark in ("plain", "independent"):
        for grows in (True, False):
            saved, fresh = (StatefulDataLoader(range(10), batch_size=2) for _ in range(2))
            wrap = RankIndependent if mark == "independent" else lambda loader: loader
            next(iter(saved))
            where = root / f"{mark}-{grows}"
            if rank == 0 or not grows:
                waypost.save(where, {"data": wrap(saved)}, local=grows)
            dist.barrier()
            state = {"data": wrap(fresh)}
            outcome = refusal(
                lambda where=where, state=state, grows=grows: waypost.load(where, into=state, local=not grows)
            )
            results[mark, grows] = outcome, next(iter(fresh)).tolist()
    return results


def test_a_stateful_dataloader_is_refused_at_another_size_unless_independent(tmp_path):
    for results in run_ranks(2, stateful_at_other_sizes, tmp_path):
        for grows in (True, False):
            message, batch = results["plain", grows]
            assert "data: saved per rank" in message and "RankIndependent" in message and batch == [0, 1]
            assert results["independent", grows] == ("accepted", [2, 3])


class Picky:
    def __init__(self, refuses=False):
        self.refuses = refuses

    def state_dict(self):
        return {"position": 1}

    def load_state_dict(self, state):
        pass

    def check_state_dict(self, state):
        if self.refuses:
            raise waypost.MismatchError("it is of another dataset")


def codes_of_mismatches(rank, root):
    def code_of(state, **options):
        with pytest.raises(waypost.MismatchError) as caught:
            waypost.load(root, into=state, **options)
        return caught.value.code

    waypost.save(root, {"data": PerRank(Picky()), "shared": Picky()})
    return [
        code_of({"data": PerRank(Picky(refuses=rank == 1))}),
        code_of({"data": PerRank(Picky())}, local=True),
        code_of({"data": PerRank(Picky()), "shared": Picky(refuses=rank == 1)}),
    ]


def test_all_ranks_learn_whether_a_mismatch_is_about_a_per_rank_value(tmp_path):
    expected = [ErrorCode.PER_RANK_MISMATCH, ErrorCode.PER_RANK_MISMATCH, None]
    assert run_ranks(2, codes_of_mismatches, str(tmp_path)) == [expected, expected]
