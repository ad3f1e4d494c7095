"""Lazy tensors against NumPy and torch."""

import os
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.reshard.cases import as_torch
from waypost.errors import CorruptError, MismatchError
from waypost.reshard.files import file_tensors, filling
from waypost.reshard.files.file_tensors import FileRange, StridedTensor
from waypost.reshard.files.folder import Folder
from waypost.reshard.model import tensors
from waypost.reshard.model.arithmetic import FLOATS, average, cast, replicated
from waypost.reshard.model.tensors import Constant, concat, join, stack
from waypost.universal_format.boxes import Box
from waypost.universal_format.storage import open_storage

EXAMPLES = int(os.environ.get("WAYPOST_EXAMPLES", 300))
COUNT = 1 << 21
# Whole numbers that float16 holds too, so that casts between these types lose nothing.
NUMBERS = np.random.default_rng(0).integers(-2000, 2000, COUNT)
TYPES = ("float16", "float32", "float64")


@pytest.fixture(scope="module")
def extents(tmp_path_factory):
    root = tmp_path_factory.mktemp("numbers")
    folder, found = Folder(open_storage(root)), {}
    for dtype in TYPES:
        (root / dtype).write_bytes(b"odd" + NUMBERS.astype(dtype).tobytes())
        found[dtype] = FileRange(folder, dtype, 3, COUNT * np.dtype(dtype).itemsize)
    return found


def draw_box(draw, shape, least=0):
    sizes = [size - draw(st.integers(0, size - min(least, size))) for size in shape]
    starts = [draw(st.integers(0, whole - size)) for whole, size in zip(shape, sizes, strict=True)]
    return Box(tuple(starts), tuple(sizes))


def draw_shape(draw, count):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([size for size in range(1, 25) if count % size == 0])))
        count //= shape[-1]
    return tuple(draw(st.permutations(shape if count == 1 and draw(st.booleans()) else [*shape, count])))


def draw_leaf(draw, extents, dtype, shape):
    strides, step = [0] * len(shape), 1
    axes = range(len(shape))
    is_dense = draw(st.booleans())
    for axis in axes[::-1] if is_dense else draw(st.permutations(axes)):
        strides[axis] = step if is_dense else draw(st.sampled_from([step, step, step + 5, 0, 1]))
        step = max(step, strides[axis] * shape[axis])
    offset = draw(st.integers(0, 999))
    index = offset + sum((grid * stride for grid, stride in zip(np.indices(shape), strides, strict=True)), start=0)
    return StridedTensor(extents[dtype], dtype, shape, offset, strides), np.asarray(NUMBERS[index], dtype)


def draw_step(draw, extents, lazy, true):
    """One more operation, on both the lazy tensor and its true values."""
    shape, dtype = true.shape, lazy.dtype
    kinds = ["reshape", "reshape", "permute", "part", "stack", "cast", "same", "average", "flat parts"]
    kind = draw(st.sampled_from(kinds + ["narrow", "split", "concat", "join", "unstack", "pad"] * bool(shape)))
    axis = draw(st.integers(0, max(len(shape) - 1, 0)))
    if kind == "reshape":
        return lazy.reshape(new := draw_shape(draw, true.size)), true.reshape(new)
    if kind == "permute":
        return lazy.permute(axes := draw(st.permutations(range(true.ndim)))), true.transpose(axes)
    if kind == "part":
        return lazy.part(box := draw_box(draw, shape, 1)), true[(*box.slices(), ...)]
    if kind == "cast":
        return cast(lazy, new := draw(st.sampled_from(TYPES)), "it"), true.astype(new)
    if kind == "same":
        return replicated([("here", lazy), ("there", Constant(true.copy()))], "it"), true
    if kind == "flat parts":
        cut = draw(st.integers(0, true.size))
        return concat(lazy.flatten().split(0, [cut, true.size - cut])).reshape(shape), true
    if kind in ("stack", "average", "concat"):
        other, more = draw_leaf(draw, extents, dtype, shape)
        if kind == "average":
            mean = np.asarray((true.astype("f8") + more) / 2).astype(dtype)
            return average([("here", lazy), ("there", other)], "it"), mean
        ours, theirs = (stack, np.stack) if kind == "stack" else (concat, np.concatenate)
        return ours([lazy, other], axis), theirs([true, more], axis)
    cut = draw(st.integers(0, shape[axis]))
    if kind == "narrow":
        return lazy.narrow(axis, cut // 2, cut), true.take(range(cut // 2, cut), axis)
    if kind == "split":
        swapped = concat(lazy.split(axis, [cut, shape[axis] - cut])[::-1], axis)
        return swapped, np.concatenate(np.split(true, [cut], axis)[::-1], axis)
    if kind == "pad":
        return lazy.pad(axis, shape[axis] + 2), np.pad(true, [(0, 2 * (at == axis)) for at in range(true.ndim)])
    if kind == "unstack":
        return (lazy.unstack(axis)[cut - 1], np.asarray(true.take(cut - 1, axis))) if shape[axis] else (lazy, true)
    first, rest = lazy.whole.cut(axis, 0, cut), lazy.whole.cut(axis, cut, shape[axis])
    across = draw(st.integers(0, true.ndim - 1))
    middle = rest.offset[across] + rest.shape[across] // 2
    boxes = [first, rest.cut(across, middle, rest.end[across]), rest.cut(across, rest.offset[across], middle)]
    return join(dtype, shape, [(box.offset, lazy.part(box)) for box in boxes]), true


@settings(max_examples=EXAMPLES, deadline=None, derandomize=True, database=None, suppress_health_check=[*HealthCheck])
@given(st.data())
def test_any_chain_reads_as_numpy_computes_it(extents, data):
    draw = data.draw
    shape = tuple(draw(st.lists(st.sampled_from([4, 6, 3, 2, 1, 4, 6, 5, 2, 1, 0]), max_size=4)))
    lazy, true = draw_leaf(draw, extents, draw(st.sampled_from(TYPES)), shape)
    for _ in range(draw(st.integers(0, 6))):
        if true.size < 2000 and true.ndim < 6:
            lazy, true = draw_step(draw, extents, lazy, true)
    assert (lazy.dtype, lazy.shape) == (true.dtype.name, true.shape)
    with pytest.MonkeyPatch.context() as patch:
        slab, run, gap, noted = (draw(st.sampled_from([1 << 20, 256, 48, 8])) for _ in range(4))
        patch.setattr(tensors, "SLAB_BYTES", slab)
        patch.setattr(file_tensors, "SLAB_BYTES", slab)
        patch.setattr(tensors, "_RUN_BYTES", run)
        patch.setattr(file_tensors, "_LOCAL_GAP_BYTES", gap - 8)
        patch.setattr(file_tensors, "_MIN_KEPT_CRC_BYTES", noted)
        assert np.array_equal(lazy.read().view(true.dtype), true)
        patch.setattr(filling, "AHEAD_BYTES", draw(st.sampled_from([1 << 20, 5000, 1])))
        patch.setattr(filling, "_MIN_CUT_BYTES", draw(st.sampled_from([1 << 20, 64])))
        assert np.array_equal(filling.read_all([lazy])[0].view(true.dtype), true)
        if true.size:
            first, stop = sorted(draw(st.lists(st.integers(0, true.size), min_size=2, max_size=2, unique=True)))
            run = np.concatenate([part.reshape(-1) for part in filling.read_all(lazy.run(first, stop))])
            assert np.array_equal(run.view(true.dtype), true.reshape(-1)[first:stop])
        box = draw_box(draw, true.shape, 1)
        wanted = true[(*box.slices(), ...)]
        assert np.array_equal(lazy.read(box).view(true.dtype), wanted)
        if box.volume:
            axes = draw(st.permutations(range(true.ndim)))
            steps = [draw(st.sampled_from([1, 2, -1])) for _ in axes]
            room = np.full([box.shape[axis] * abs(steps[axis]) for axis in axes], np.nan, true.dtype)
            out = room.transpose(np.argsort(axes).tolist())[(*(slice(None, None, step) for step in steps), ...)]
            lazy.fill(box, out.view(lazy.raw))
            assert np.array_equal(out, wanted)
            assert np.isfinite(room).sum() == box.volume


@pytest.mark.parametrize(
    "mistake",
    [
        lambda t: t.read(Box((1, 0), (2, 3))),
        lambda t: t.narrow(1, 2, 4),
        lambda t: t.narrow(-1, 0, 1),
        lambda t: t.split(2, [1]),
        lambda t: t.split(1, [4, -1]),
        lambda t: t.pad(1, 2),
        lambda t: t.unstack(-1),
        lambda t: t.permute([0, 0]),
        lambda t: t.reshape([-2, -3]),
        lambda t: concat([]),
        lambda t: concat([t, t.permute([1, 0])]),
        lambda t: concat([t, cast(t, "float16", "it")]),
        lambda t: join("float32", (4, 3), [((0, 0), t)]),
        lambda t: join("float32", (3, 3), [((0, 0), t), ((1, 0), t)]),
        lambda t: replicated([("a", t), ("b", Constant(-np.zeros((2, 3), "f4")))], "it").read(),
    ],
)
def test_what_cannot_be_is_refused(mistake):
    with pytest.raises(MismatchError):
        mistake(Constant(np.zeros((2, 3), "f4")))


def bits_of(tensor):
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))


def lazy_of(tensor):
    return Constant(bits_of(tensor).numpy(), str(tensor.dtype).removeprefix("torch."))


def samples_of(name):
    """Every value of a small type. Of a large one, the ties of the smaller ones with their neighbours, and any bits."""
    dtype = getattr(torch, name)
    if dtype.itemsize <= 2:
        return torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)
    known = [samples_of(small).double().unique() for small in FLOATS[2:]]
    ties = torch.cat([(values[1:] + values[:-1]) / 2 for values in known]).to(dtype)
    noise = torch.from_numpy(np.random.default_rng(1).integers(0, 256, 1 << 19, np.uint8)).view(dtype)
    return torch.cat([*((bits_of(ties) + step).view(dtype) for step in (-1, 0, 1)), noise])


@pytest.mark.parametrize("source", FLOATS)
def test_casts_give_torchs_bits_or_an_error(source):
    values = samples_of(source)
    exact = values.double()
    for target in set(FLOATS) - {source}:
        wanted = values.to(getattr(torch, target))
        lost = exact.isfinite() & ~wanted.double().isfinite()
        if target == "float8_e4m3fn":  # some versions of torch clip to 448
            lost = values.float().abs() > 464
        found, is_nan = as_torch(cast(lazy_of(values[~lost]), target, "it")), exact[~lost].isnan()
        assert torch.equal(bits_of(found)[~is_nan], bits_of(wanted[~lost])[~is_nan]), target
        assert found.double()[is_nan].isnan().all()  # torch's own bits for NaN depend on the processor
        too_large = values[lost][exact[lost].abs().argsort()]
        for value in [*too_large[:4], *too_large[-4:]]:
            with pytest.raises(MismatchError, match=f"too large for {target}"):
                cast(lazy_of(value), target, "it").read()


@pytest.mark.parametrize(("name", "count"), [(name, count) for name in FLOATS for count in (2, 3, 7)])
def test_the_average_of_equal_copies_is_them_and_of_large_ones_is_finite(name, count):
    dtype = getattr(torch, name)
    largest = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min], dtype=torch.float64).to(dtype)
    values = torch.cat([bits_of(largest), bits_of(torch.tensor([-0.0, 0.1]).to(dtype))]).view(dtype)
    assert torch.equal(bits_of(as_torch(average([("", lazy_of(values))] * count, "it"))), bits_of(values))
    below = (bits_of(largest) - 1).view(dtype)
    mean = as_torch(average([("", lazy_of(below)), *[("", lazy_of(largest))] * (count - 1)], "it")).double()
    assert (mean.abs() <= largest.double().abs()).all()
    assert torch.allclose(mean, largest.double(), rtol=2 * torch.finfo(dtype).eps)


def rotary(matrix):
    rows, columns = matrix.shape
    return matrix.reshape((4, 2, rows // 8, columns)).permute((0, 2, 1, 3)).reshape(matrix.shape)


def from_flat_parts(matrix):
    return concat(matrix.flatten().split(0, [1001, matrix.numel - 1001])).reshape(matrix.shape)


def deep(matrix):
    plain = matrix
    for dtype in ("float64", "float32") * 3:
        matrix = replicated([("a", cast(matrix, dtype, "it")), ("b", cast(plain, dtype, "it"))], "it")
    return matrix.narrow(0, 0, 16)


CHAINS = {
    "transposed": lambda m: m.permute((1, 0)),
    "transposed and cast": lambda m: cast(m.permute((1, 0)), "bfloat16", "it"),
    "transposed and flat": lambda m: m.permute((1, 0)).flatten(),
    "columns": lambda m: m.narrow(1, 1024, 4096),
    "rotary": lambda m: cast(rotary(m), "float16", "it"),
    "rotary columns": lambda m: rotary(m).narrow(1, 0, 4096),
    "flat parts transposed": lambda m: from_flat_parts(m).permute((1, 0)),
    "flat parts in columns": lambda m: from_flat_parts(m).narrow(1, 0, 2048),
}
HOLDING = {
    "deep": deep,
    "averaged": lambda m: average([("", m), ("", rotary(m)), ("", m)], "it"),
    "wide rows reshaped": lambda m: m.reshape((2, 2, m.numel // 4)).permute((1, 0, 2)).reshape((4, m.numel // 4)),
    "reshaped in columns": lambda m: m.permute((1, 0)).reshape((4096, 512)).narrow(1, 1, 511),
    "few long rows": lambda m: m.reshape((4, 2, m.numel // 8)).permute((1, 0, 2)).reshape((4, 2, m.numel // 8)),
}


@pytest.fixture
def matrix(extents):
    return StridedTensor(extents["float32"], "float32", (128, COUNT // 128))


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(tensors, "SLAB_BYTES", 256 << 10)
    monkeypatch.setattr(file_tensors, "SLAB_BYTES", 256 << 10)
    return 256 << 10


@pytest.mark.parametrize("name", CHAINS | HOLDING)
def test_a_chain_holds_only_a_few_slabs(matrix, small_slabs, name):
    lazy = (CHAINS | HOLDING)[name](matrix)
    lazy.read(Box.whole((1,) * len(lazy.shape)))  # imports what it needs
    out = np.empty(lazy.shape[::-1], lazy.raw).T
    tracemalloc.start()
    try:
        lazy.fill(lazy.whole, out)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * small_slabs


@pytest.mark.parametrize("name", CHAINS)
def test_writing_in_parts_reads_each_byte_about_once(matrix, small_slabs, monkeypatch, name):
    lazy, counts, preadv = CHAINS[name](matrix), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(count := preadv(*args)) or count)
    for part in tensors.slabs(lazy.whole, lazy.itemsize, lazy.nbytes // 8):
        lazy.read(part)
    assert 4 * lazy.numel <= sum(counts) <= 4.4 * lazy.numel


def test_overlapping_windows_longer_than_a_slab(extents, monkeypatch):
    monkeypatch.setattr(file_tensors, "SLAB_BYTES", 8192)
    windows = StridedTensor(extents["float32"], "float32", (2000, 2040), 0, (1, 1))
    wanted = np.lib.stride_tricks.sliding_window_view(NUMBERS[:4039], 2040)
    assert np.array_equal(windows.read().view("f4"), wanted)


def test_a_file_that_shrinks_is_not_read_as_garbage(tmp_path):
    (tmp_path / "data").write_bytes(bytes(1 << 20))
    column = StridedTensor(
        FileRange(Folder(open_storage(tmp_path)), "data", 0, 1 << 20), "uint8", (16, 4), 0, (1 << 16, 1)
    )
    assert not column.read().any()
    os.truncate(tmp_path / "data", 1 << 19)
    with pytest.raises(CorruptError, match="data"):
        column.read()
