"""Tensors that are sharded by hand and declared with `waypost.sharded`."""

import itertools
import random

import pytest
import torch
from torch import nn

import waypost
from tests.checkpoint.layouts import assert_same, indexed
from tests.ranks import run_ranks

HIDDEN, WIDTH = 12, 3
DTYPES = [torch.bool, torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
SEEDS = range(4)
SIZES = (1, 2, 3, 4)


def mine(whole, axis, rank, size):
    """A rank's part of each half of `whole`, as tensor parallelism cuts a fused gate and up projection."""
    return torch.cat([half.chunk(size, axis)[rank] for half in whole.chunk(2, axis)], axis)


def fused_layer(rank, size, fill):
    layer, rows = nn.Module(), HIDDEN // size
    starts = [rank * rows, HIDDEN + rank * rows]
    layer.by_rows = nn.Parameter(mine(fill(2 * HIDDEN, WIDTH), 0, rank, size))
    layer.by_columns = nn.Parameter(mine(fill(WIDTH, 2 * HIDDEN), 1, rank, size))
    waypost.sharded(layer.by_rows, (2 * HIDDEN, WIDTH), boxes=[((at, 0), (rows, WIDTH)) for at in starts])
    waypost.sharded(layer.by_columns, (WIDTH, 2 * HIDDEN), boxes=[((0, at), (WIDTH, rows)) for at in starts], axis=-1)
    layer.register_buffer("scale", waypost.sharded(fill(HIDDEN).chunk(size)[rank], [HIDDEN], offset=[rank * rows]))
    return {"layer": layer, "optimizer": torch.optim.Adam(layer.parameters(), lr=0.5)}


def step(state):
    state["optimizer"].zero_grad()
    sum(parameter.square().sum() for parameter in state["layer"].parameters()).backward()
    state["optimizer"].step()


def save_fused(rank, root, size):
    state = fused_layer(rank, size, indexed)
    step(state)
    waypost.save(root, state)


def resume_fused(rank, root, size):
    states = [fused_layer(rank, size, torch.ones) for _ in range(2)]
    step(states[1])
    for state in states:
        waypost.load(root, into=state)
        step(state)
    return [state["layer"].state_dict() for state in states]


@pytest.mark.parametrize(("saving", "loading"), [(2, 3), (1, 2), (3, 1)])
def test_fused_boxes_reshard_and_their_slots_follow(tmp_path, saving, loading):
    run_ranks(saving, save_fused, tmp_path, saving)
    control = fused_layer(0, 1, indexed)
    step(control)
    whole = waypost.load(tmp_path)
    for name, parameter in control["layer"].named_parameters():
        assert_same(whole["layer"][name], parameter.detach())
        assert_same(whole["optimizer"][name], control["optimizer"].state[parameter])
    step(control)
    for rank, states in enumerate(run_ranks(loading, resume_fused, tmp_path, loading)):
        expected = {
            "by_rows": mine(control["layer"].by_rows.detach(), 0, rank, loading),
            "by_columns": mine(control["layer"].by_columns.detach(), 1, rank, loading),
            "scale": indexed(HIDDEN).chunk(loading)[rank],
        }
        torch.testing.assert_close(states, [expected] * 2)


@pytest.mark.parametrize(
    ("shape", "declaration", "message"),
    [
        ((4, 3), {}, "either offset= or boxes="),
        ((4, 3), {"offset": (0, 0), "boxes": []}, "either offset= or boxes="),
        ((4, 3), {"offset": (3, 0)}, "does not lie in"),
        ((4, 3), {"offset": (-1, 0)}, "does not lie in"),
        ((4, 3), {"offset": (0,)}, "does not lie in"),
        ((12,), {"offset": (0,)}, "does not lie in"),
        ((4, 3), {"offset": 2}, "sequences of integers"),
        ((4.0, 3), {"offset": (0, 0)}, "sequences of integers"),
        ((4, 3), {"boxes": [(0, 0), (2, 3)]}, "sequences of integers"),
        ((-4, 3), {"boxes": []}, "not a shape"),
        ((4, 3), {"offset": (0, 0), "axis": 2}, "no axis 2"),
        ((4, 3), {"offset": (0, 0), "axis": 0.5}, "no axis 0.5"),
        ((4, 3), {"boxes": [((1, 0), (1, 3))] * 2}, "overlap"),
        ((4, 3), {"boxes": [((0, 0), (1, 3))]}, "do not make a tensor"),
        ((4, 3), {"boxes": []}, "do not make a tensor"),
        ((4, 3), {"boxes": [((0, 0), (1, 3)), ((2, 0), (1, 3))], "axis": 1}, "do not make a tensor"),
    ],
)
def test_a_bad_declaration_is_refused_at_once(shape, declaration, message):
    with pytest.raises(waypost.UsageError, match=message):
        waypost.sharded(torch.zeros(2, 3), shape, **declaration)


def test_a_declaration_does_not_outlive_the_shape_it_was_made_for(tmp_path):
    weight = waypost.sharded(torch.zeros(2, 3), (2, 3), offset=(0, 0))
    weight.data = torch.zeros(3, 2)
    with pytest.raises(waypost.StateError, match="weight has changed shape"):
        waypost.save(tmp_path, {"weight": weight})


def test_an_empty_shard_may_start_past_the_end(tmp_path):
    waypost.save(tmp_path, {"t": indexed(1, 3)})
    report = waypost.load(tmp_path, into={"t": waypost.sharded(torch.empty(0, 3), (1, 3), offset=(3, 0))})
    assert (report.missing, report.unexpected, report.bytes_read) == ([], [], 0)


def random_tensors(seed):
    """Random bytes, so that NaNs of every kind have to survive too."""
    choose, generator, tensors = random.Random(seed), torch.Generator().manual_seed(seed), {}
    for number in range(24):
        dtype, shape = choose.choice(DTYPES), [choose.choice([0, *range(1, 10), 7]) for _ in range(choose.randrange(5))]
        if number == 0:  # several checksum blocks
            dtype, shape = torch.float32, [choose.randrange(500, 900), choose.randrange(700, 1100)]
        size = (torch.Size(shape).numel() + 1) * dtype.itemsize
        data = torch.randint(2 if dtype is torch.bool else 256, (size,), dtype=torch.uint8, generator=generator)
        tensors[f"t{number}"] = data.view(dtype)[1:].reshape(shape)
    return tensors


def random_holdings(choose, shape, size):
    """An axis, and each rank's boxes along it: a random grid, dealt out with replicas, that may leave ranks none."""
    axis, free = choose.randrange(max(len(shape), 1)), choose.sample(range(size), size)
    spans = []
    for at, extent in enumerate(shape):
        across = torch.Size(len(found) for other, found in enumerate(spans) if other != axis).numel()
        cuts = [choose.randint(0, extent) for _ in range(choose.randrange(5 if at == axis else size // across))]
        spans.append(list(itertools.pairwise(sorted([0, *cuts, extent]))))
    columns = list(itertools.product(*(found if at != axis else [None] for at, found in enumerate(spans))))
    holdings = [[] for _ in range(size)]
    for number, column in enumerate(columns):
        team = free[number :: len(columns)]
        for span in spans[axis] if shape else [None]:
            for rank in choose.sample(team, choose.randint(1, len(team))):
                holdings[rank].append(tuple(slice(*(found or span)) for found in column))
    return axis, [choose.sample(boxes, len(boxes)) for boxes in holdings]


def random_state(seed, layout, rank, size):
    choose, state = random.Random(f"{seed} {layout} {size}"), {}
    for name, whole in random_tensors(seed).items():
        axis, holdings = random_holdings(choose, whole.shape, size)
        parts = [whole[index] for index in holdings[rank]]
        local = torch.cat(parts, axis) if len(parts) > 1 else parts[0].clone() if parts else whole.new_empty(0)
        if choose.random() < 0.3 and local.ndim > 1:
            local = local.mT.contiguous().mT
        boxes = [([s.start for s in index], [s.stop - s.start for s in index]) for index in holdings[rank]]
        state[name] = waypost.sharded(local, whole.shape, boxes=boxes, axis=axis)
    return state


def bytes_of(tensors):
    flat = {name: tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1)) for name, tensor in tensors.items()}
    return {name: tensor.view(torch.uint8).numpy().tobytes() for name, tensor in flat.items()}


def save_at_random(rank, root, size):
    for seed in SEEDS:
        waypost.save(root / f"{seed}-{size}", random_state(seed, "saved", rank, size))


def load_at_random(rank, root, size):
    wrong = []
    for seed, saved_by in itertools.product(SEEDS, SIZES):
        state = random_state(seed, saved_by, rank, size)
        expected = bytes_of(state)
        for tensor in state.values():
            tensor.copy_(torch.zeros(()))
        waypost.load(root / f"{seed}-{saved_by}", into=state)
        wrong += [(seed, saved_by, name) for name, data in bytes_of(state).items() if data != expected[name]]
    return wrong


def test_random_layouts_reshard_into_each_other(tmp_path):
    for size in SIZES:
        run_ranks(size, save_at_random, tmp_path, size)
        for seed in SEEDS:
            assert bytes_of(waypost.load(tmp_path / f"{seed}-{size}")) == bytes_of(random_tensors(seed)), (seed, size)
    for size in SIZES:
        assert run_ranks(size, load_at_random, tmp_path, size) == [[]] * size


def load_a_third(rank, root, axis):
    expected = indexed(1536, 1536).chunk(3, axis)[rank]
    offset = [512 * rank * (axis == at) for at in range(2)]
    shard = waypost.sharded(torch.zeros(expected.shape), (1536, 1536), offset=offset)
    report = waypost.load(root, into={"t": shard})
    return torch.equal(shard, expected), report.bytes_read, report.excess_bytes


def test_rows_are_read_with_little_excess_and_that_of_columns_is_reported(tmp_path):
    waypost.save(tmp_path, {"t": indexed(1536, 1536)})
    wanted = 512 * 1536 * 4
    for right, read, excess in run_ranks(3, load_a_third, tmp_path, 0):
        assert right and read - excess == wanted and excess < wanted / 5
    for right, read, excess in run_ranks(3, load_a_third, tmp_path, 1):
        assert right and read - excess == wanted and wanted < excess <= 2 * wanted
