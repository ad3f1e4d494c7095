"""What is written in one tiling reads back in any other, and the safetensors library agrees."""

import uuid
from math import prod

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.universal_format.saving import WEIGHT, Job, read, split
from tests.universal_format.strategies import boxes_in, repeatable, shapes, tilings_of
from waypost.errors import NotFoundError, UsageError
from waypost.universal_format import checksums
from waypost.universal_format.boxes import Box
from waypost.universal_format.manifest import DTYPES
from waypost.universal_format.run_listing import locate
from waypost.universal_format.transfer import ReadTarget, run_copies
from waypost.universal_format.verify import find_damage


def noise(shape, dtype):
    data = np.random.default_rng(0).bytes(prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


def saved(root, tensors, **options):
    job = Job(root)
    job.save(1, tensors, **options)
    return locate(job.storage)[1]


@settings(repeatable, max_examples=200)
@given(shapes, st.sampled_from(["uint8", "float16", "float32", "int64", "complex128"]), st.integers(1, 4), st.data())
def test_any_box_reads_back_from_any_tiling(memory_url, monkeypatch, shape, dtype, world, data):
    # Tiny blocks and reads put small tensors through every way of cutting and merging ranges.
    monkeypatch.setattr(checksums, "_MIN_BLOCK_BYTES", 16)
    monkeypatch.setattr(checksums, "MAX_BLOCK_BYTES", data.draw(st.sampled_from([16, 48, 1024])))
    full, held = noise(shape, dtype), [[] for _ in range(world)]
    for box in data.draw(tilings_of(shape)):
        for rank in data.draw(st.sets(st.integers(0, world - 1), min_size=1)):
            held[rank].append(box)
    tensors = {"odd": noise((3,), "uint8"), "t": full}
    reader = saved(f"{memory_url}/{uuid.uuid4().hex}", tensors, ranks=world, boxes={"t": held})
    reader.storage.read_bytes = data.draw(st.sampled_from([16, 100, 1 << 20]))
    reader.storage.read_threads = 1

    wanted = [*data.draw(tilings_of(shape)), data.draw(boxes_in(shape))]
    buffers, sunk = [bytearray(box.volume * full.itemsize) for box in wanted], np.zeros_like(full)

    def sink(part, elements):
        sunk.view(elements.dtype)[part.slices()] = elements

    destinations = [ReadTarget(box, memoryview(buffer)) for box, buffer in zip(wanted, buffers, strict=True)]
    destinations.append(ReadTarget(Box.whole(shape), sink))
    run_copies(reader.storage, reader.plan(reader.view(), [("t", destination) for destination in destinations]))
    assert buffers == [full[(*box.slices(), ...)].tobytes() for box in wanted]
    assert sunk.tobytes() == full.tobytes()
    assert find_damage(reader) == []


@pytest.mark.parametrize("saved_axis", [0, 1])
def test_tensors_of_many_real_blocks_reshard(root, saved_axis):
    full = noise((701, 1300), "int32")
    reader = saved(root, {"t": full}, ranks=2, boxes={"t": split(full.shape, 2, saved_axis)})
    for (box,) in split(full.shape, 3, 0) + split(full.shape, 3, 1):
        assert np.array_equal(read(reader, "t", box), full[box.slices()])


def test_a_replica_large_enough_to_be_cut_reads_back(tmp_path):
    full = np.arange(2049 * 4096, dtype=np.int32).reshape(2049, 4096)
    assert np.array_equal(read(saved(tmp_path, {"t": full}, ranks=2), "t"), full)
    assert [path.stat().st_size >> 20 for path in tmp_path.rglob("*.safetensors")] == [16, 16]


def test_a_reader_of_some_rows_reads_little_else(tmp_path):
    full = noise((4096, 256), "int32")
    reader = saved(tmp_path, {"t": full}, ranks=8, boxes={"t": split(full.shape, 8)})
    (box,) = split(full.shape, 3)[1]
    nbytes = run_copies(reader.storage, reader.plan(reader.view(), [("t", ReadTarget(box))]))
    assert 4 * box.volume <= nbytes < 1.05 * 4 * box.volume
    assert len(reader._ranks) == 4


def test_safetensors_opens_the_files_of_every_dtype(tmp_path):
    tensors = {name: noise((5, 3), f"V{dtype.itemsize}") for name, dtype in DTYPES.items()}
    boxes = dict.fromkeys(DTYPES, split((5, 3), 2))
    reader = saved(tmp_path, tensors, ranks=2, boxes=boxes, dtypes={name: name for name in DTYPES})
    found = {}
    for path in tmp_path.rglob("*.safetensors"):
        with safetensors.safe_open(path, "numpy") as file:
            assert len(file.keys()) == len(DTYPES)
        found |= dict(safetensors.deserialize(path.read_bytes()))
    for name, full in tensors.items():
        assert found[f"{name}[0:2, 0:3]"]["data"] + found[f"{name}[2:5, 0:3]"]["data"] == full.tobytes()
        assert read(reader, name).tobytes() == full.tobytes()


def test_safetensors_gives_the_same_numbers(tmp_path):
    kinds = [name for name in DTYPES if hasattr(np, name) and name != "complex128"]
    tensors = {name: WEIGHT.astype(name) for name in kinds} | {"scalar": np.array(2.5), "__metadata__": WEIGHT}
    saved(tmp_path, tensors | {"complex128": WEIGHT * np.complex128(1j)})
    with safetensors.safe_open(next(tmp_path.rglob("*.safetensors")), "numpy") as file:
        for name, expected in tensors.items():
            actual = file.get_tensor(name.replace("__metadata__", "__metadata__'"))
            assert actual.dtype == expected.dtype and np.array_equal(actual, expected)
        assert np.array_equal(file.get_tensor("complex128"), np.stack([0 * WEIGHT, WEIGHT], axis=-1))


def test_empty_tensors_aliases_and_values(root):
    tensors = {"w": WEIGHT, "none": np.zeros((3, 0), np.int8)}
    reader = saved(root, tensors, ranks=3, aliases={"tied": "w"}, values={"a/b": [1, "x"]})
    assert np.array_equal(read(reader, "tied"), WEIGHT) and read(reader, "none").shape == (3, 0)
    assert reader.manifest.nbytes == WEIGHT.nbytes and reader.view().values == {"a/b": [1, "x"]}
    assert find_damage(reader) == []


def test_each_rank_reads_its_own_tensor_whatever_its_shape(root):
    own = [np.arange(3), WEIGHT, np.zeros((2, 0))]
    reader = saved(root, {}, ranks=3, own={"mine": own})
    assert all(np.array_equal(read(reader, "mine", rank=rank), own[rank]) for rank in range(3))
    assert find_damage(reader) == []
    for rank in (-1, 3):
        with pytest.raises(UsageError, match=f"no rank {rank}"):
            reader.view(rank)


@pytest.mark.parametrize("name", ["w", "mine"])
@pytest.mark.parametrize("box", [Box((0, 4), (2, 4)), Box((-1, 0), (2, 6)), Box((0,), (2,))])
def test_a_box_outside_the_tensor_is_refused(memory_url, name, box):
    with pytest.raises(UsageError, match=f"does not lie in {name}"):
        read(saved(memory_url, {"w": WEIGHT}, own={"mine": [WEIGHT]}), name, box)


def test_a_wrong_name_or_buffer_is_refused(memory_url):
    reader = saved(memory_url, {"w": WEIGHT})
    short = ReadTarget(Box.whole(WEIGHT.shape), memoryview(bytearray(WEIGHT.nbytes - 4)))
    with pytest.raises(NotFoundError, match="no tensor named 'v'"):
        reader.plan(reader.view(), [("v", short)])
    with pytest.raises(UsageError, match="192 bytes"):
        run_copies(reader.storage, reader.plan(reader.view(), [("w", short)]))
