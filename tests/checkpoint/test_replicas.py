"""What several ranks hold: written once, checked, and kept per rank where it may differ."""

from unittest import mock

import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import waypost
from tests.checkpoint.faults import Gate
from tests.checkpoint.layouts import assert_same, full, indexed, mesh_of
from tests.ranks import run_ranks
from waypost.checkpoint.device.checksums import digests
from waypost.checkpoint.save import stager


def module_of(**tensors):
    return nn.ParameterDict({name: nn.Parameter(tensor) for name, tensor in tensors.items()})


def error_of(save):
    with pytest.raises(waypost.StateError) as raised:
        save()
    return str(raised.value)


def save_bad_shards(rank, root):
    def declared(offset):
        return {"experts": waypost.sharded(indexed(2, 3) + rank, (4, 3), offset=(offset, 0))}

    states = {
        "should be a replica": {"experts": module_of(weight=indexed(2, 3) + (rank == 2))},
        "[0:2, 0:3] should be a replica": declared([0, 2, 0][rank]),
        "a gap at [2:4, 0:3]": declared(0),
        "an overlap at [1:2, 0:3]": declared(rank),
        "on rank 0 but": {"experts": module_of(weight=indexed(2 + rank, 3))},
        "declare shards": declared(2 * rank) if rank < 2 else {"experts": indexed(4, 3)},
    }
    return {why: error_of(lambda state=state: waypost.save(root, state)) for why, state in states.items()}


def test_false_replicas_and_gaps_are_named_on_every_rank_and_never_commit(tmp_path):
    for errors in run_ranks(3, save_bad_shards, tmp_path):
        for why, message in errors.items():
            assert "experts" in message and why in message
    with pytest.raises(waypost.NotFoundError):
        waypost.open(tmp_path)


def drift(rank, root):
    model = module_of(**{name: torch.zeros(3 << 19) for name in "abc"})  # enough to be sampled over two snapshots
    caught = {}
    cases = [("sample", "save"), ("sample", "snapshot"), ("always", "snapshot")]
    for check, call, name in [*((*case, name) for case in cases for name in "ab"), ("never", "save", "a")]:
        model.load_state_dict({key: torch.zeros(3 << 19) for key in model})
        with waypost.Checkpointer(root, {"model": model}, check_replicas=check, keep=1) as checkpointer:
            checkpointer.save(0).wait()
            model[name].data[-1] = rank
            for step in (1, 2):
                try:
                    (checkpointer.save(step) if call == "save" else checkpointer.snapshot(step, block=True)).wait()
                except waypost.StateError as error:
                    assert f"model/{name} should be a replica" in str(error)
                    caught.setdefault((check, call), []).append(step)
                    break
            model[name].data[-1] = 0
            checkpointer.save(3).wait()
    return {case: sorted(steps) for case, steps in caught.items()}


def test_a_drift_is_caught_by_the_next_save_or_by_the_snapshots_rotating_sample(tmp_path):
    expected = {("sample", "save"): [1, 1], ("sample", "snapshot"): [1, 2], ("always", "snapshot"): [1, 1]}
    assert run_ranks(2, drift, tmp_path) == [expected] * 2


def step_while_hashing(rank, root):
    model = module_of(weight=torch.zeros(1 << 16))
    model.weight.grad = torch.full_like(model.weight, rank + 1)
    optimizer, real = torch.optim.SGD(model.parameters(), lr=1), stager.hash_replicas

    def hash_replicas(replicas):
        gate()
        return real(replicas)

    with waypost.Checkpointer(root, {"model": model}) as checkpointer:
        with Gate() as gate, mock.patch.object(stager, "hash_replicas", hash_replicas):
            handle = checkpointer.save(1)
            gate.await_arrival()
            optimizer.step()
            assert not handle.done()
        handle.wait()
        return error_of(lambda: checkpointer.save(2).wait())


def test_a_step_neither_waits_for_the_comparison_nor_disturbs_it(tmp_path):
    assert all("should be a replica" in error for error in run_ranks(2, step_while_hashing, tmp_path))
    assert not waypost.load(tmp_path)["model"]["weight"].any()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("shape", [(3, 5), (64, 4099)])
def test_a_devices_digest_tells_tensors_apart_whatever_their_strides(dtype, shape):
    tensor = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 30).to(dtype)
    changed = tensor.clone()
    changed[-1, -1] = 127
    assert digests([tensor.t().contiguous().t()]) == digests([tensor])
    assert len(set(digests([tensor, changed, -tensor, tensor.flip(0), tensor.flip(1), tensor[0, 0]]))) == 6


def save_with_other_checks(rank, root):
    with (
        pytest.raises(waypost.UsageError, match="rank 0 has check_replicas='sample', but rank 1 'never'"),
        waypost.Checkpointer(root, {"t": indexed(2)}, check_replicas=["sample", "never"][rank]) as checkpointer,
    ):
        checkpointer.save(1).wait()


def test_ranks_must_check_replicas_alike(tmp_path):
    run_ranks(2, save_with_other_checks, tmp_path)


def save_many_that_are_mostly_equal(rank, root):
    def state(shift):
        counts = {f"c{at}": torch.tensor(at + shift * rank * (at % 7 == 3)) for at in range(40)}
        # Written by rank 1, and so sent to rank 0: more than torch's store takes in one message.
        return {"counts": counts, **({"text": "x" * (9 << 20) + str(shift)} if rank else {})}

    waypost.save(root, state(100))
    waypost.load(root, into=(loaded := state(0)))
    assert_same(loaded["counts"], state(100)["counts"])
    assert loaded.get("text") == state(100).get("text")


def test_the_few_that_differ_are_found_among_many_and_a_long_value_crosses_the_store(tmp_path):
    run_ranks(2, save_many_that_are_mostly_equal, tmp_path)
    assert waypost.open(tmp_path).per_rank == sorted(f"counts/c{at}" for at in range(3, 40, 7))


def replicated_tensors(kind):
    if kind == "one large":
        return {"table": indexed(8195, 1024, dtype=torch.int32).view(torch.float32)}
    return {f"w{rows}": indexed(rows, 64) for rows in range(1, 41)}


def save_replicas(rank, root, kind):
    waypost.save(root, {"model": module_of(**replicated_tensors(kind))})


@pytest.mark.parametrize(("kind", "size"), [("many small", 3), ("one large", 2)])
def test_replicas_are_written_once_and_spread_evenly(tmp_path, kind, size):
    run_ranks(size, save_replicas, tmp_path, kind)
    tensors, written = replicated_tensors(kind), []
    for path in tmp_path.rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            written.append(sum(map(torch.numel, map(file.get_tensor, file.keys()))))
    assert len(written) == size and sum(written) == sum(map(torch.numel, tensors.values()))
    assert max(written) < 1.02 * min(written)
    assert_same(waypost.load(tmp_path)["model"], tensors)


def normalised(wrapper, size, seed):
    torch.manual_seed(seed)
    bare = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    return bare, DistributedDataParallel(bare) if wrapper == "ddp" else fully_shard(bare, mesh=mesh_of(dp=size))


def gathered(bare):
    return {name: full(tensor) for name, tensor in bare.state_dict().items()}


def save_statistics(rank, root, wrapper):
    bare, model = normalised(wrapper, 2, 0)
    model(torch.randn(8, 3) + 5 * rank).sum().backward()
    waypost.save(root, {"model": model})
    return gathered(bare)


def load_statistics(rank, root, wrapper, size):
    bare, model = normalised(wrapper, size, 1)
    notes = waypost.load(root, into={"model": model}).notes
    return gathered(bare), [note for note in notes if "running_mean" in note and "rank 0" in note]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_buffers_are_each_ranks_own_at_the_same_size_and_rank_0s_at_another(tmp_path, wrapper):
    saved = run_ranks(2, save_statistics, tmp_path, wrapper)
    assert not torch.equal(saved[0]["1.running_mean"], saved[1]["1.running_mean"])
    for own, (loaded, notes) in zip(saved, run_ranks(2, load_statistics, tmp_path, wrapper, 2), strict=True):
        assert_same(loaded, own)
        assert not notes
    for loaded, notes in run_ranks(3, load_statistics, tmp_path, wrapper, 3):
        assert_same(loaded, saved[0])
        assert notes


def change_on_one_rank(rank, root, changing):
    state = {"model": module_of(weight=indexed(4, 3)), "cache": {"kept": indexed(2)}}
    history = []
    with waypost.Checkpointer(root, state) as checkpointer:
        for step, extra in enumerate([None, indexed(3), indexed(3) + 1, indexed(2, 5, dtype=torch.int8), None]):
            if rank == changing:
                state["cache"].pop("extra", None)
                state["cache"].update({} if extra is None else {"extra": extra})
            state["model"].weight.data += 1
            history.append((full(state["model"].weight), dict(state["cache"])))
            checkpointer.save(step)
        restored = []
        for step in (2, 0, 3, 1, 4):
            state["cache"] = {}
            checkpointer.restore(step=step)
            restored.append(((full(state["model"].weight), dict(state["cache"])), history[step]))
    return restored


@pytest.mark.parametrize("changing", [0, 2])
def test_one_rank_may_gain_and_lose_tensors_between_saves(tmp_path, changing):
    for restored in run_ranks(3, change_on_one_rank, tmp_path, changing):
        for actual, expected in restored:
            assert_same(actual, expected)
    assert_same(waypost.load(tmp_path, step=2)["cache"], {"kept": indexed(2), "extra": indexed(3) + 1})
