"""The files that real ranks write with HuggingFaceStorageWriter, against what they held and torch's own reader."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import waypost
from tests.ranks import run_ranks
from tests.reshard.cases import assert_same_bits, contents_of, tensors_of
from tests.reshard.hf_cases import assert_loads_as, tiny
from waypost.errors import CorruptError, MismatchError, NotFoundError, UnsupportedError, UsageError

EVEN = {"a": (8, 4), "b": (4, 12), "c": (8, 8), "d": (12, 4)}
# Some ranks get a short shard of these, or an empty one.
UNEVEN = {"a": (7, 5), "b": (1, 9), "c": (5, 2), "d": (2, 1), "e": (6, 6, 3)}
ODD = {"a": (8, 4), "b": (5, 2), "c": (23, 2)}
# The mesh, the placements and the shapes. Every state also has tensors that each rank holds whole.
LAYOUTS = {
    "fsdp": ((4,), [Shard(0)], UNEVEN),
    "even": ((4,), [Shard(0)], EVEN),
    "odd": ((4,), [Shard(0)], ODD),
    "fsdp and tp": ((2, 2), [Shard(0), Shard(1)], UNEVEN),
    "cut twice": ((2, 2), [Shard(0), Shard(0)], UNEVEN),
    "hsdp": ((2, 2), [Replicate(), Shard(0)], EVEN),
    "replicated": ((4,), [Replicate()], EVEN),
}


def state_of(shapes):
    torch.manual_seed(0)
    return {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}


def plain():
    return {"count": torch.tensor(7), "table": torch.arange(5.0)}


def _write(rank, top, llama):
    def save(name, state, **options):
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(top / name), save_distributed=True, **options))

    for name, (sizes, placements, shapes) in LAYOUTS.items():
        mesh = init_device_mesh("cpu", sizes)
        state = {key: distribute_tensor(whole, mesh, placements) for key, whole in state_of(shapes).items()} | plain()
        save(name, state)
        save(f"{name}, mapped", state, fqn_to_index_mapping={key: 1 + at % 2 for at, key in enumerate(state)})
    mesh = init_device_mesh("cpu", (4,))
    state = {key: distribute_tensor(whole, mesh, [Shard(0)]) for key, whole in llama.items()}
    save("llama", state, enable_consolidation=True)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    top, model = tmp_path_factory.mktemp("ranks"), tiny("llama", vocab_size=64)
    run_ranks(4, _write, top, {name: tensor.clone() for name, tensor in model.state_dict().items()})
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(top / "config")
    return top


def copy_without(folder, tmp_path, *lost):
    return shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(*lost))


@pytest.mark.parametrize("suffix", ["", ", mapped"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_model_is_what_the_ranks_held_and_what_torch_reads(saves, name, suffix):
    folder, held = saves / (name + suffix), state_of(LAYOUTS[name][2]) | plain()
    found = waypost.load(folder)["model"]
    assert found.keys() == held.keys()
    assert_same_bits(found, held)
    reader = dcp.HuggingFaceStorageReader(str(folder))
    described = reader.read_metadata().state_dict_metadata
    theirs = {key: torch.empty(one.size, dtype=one.properties.dtype) for key, one in described.items()}
    dcp.load(theirs, storage_reader=reader, no_dist=True)
    assert_same_bits(found, theirs)


@pytest.mark.parametrize("name", ["even, mapped", "fsdp and tp", "hsdp", "hsdp, mapped"])
def test_any_one_lost_file_is_refused(saves, tmp_path, name):
    for file in sorted((saves / name).iterdir()):
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        with pytest.raises(CorruptError, match=r"lacks a rank's file|seems to have lost a file"):
            contents_of(copy_without(saves / name, tmp_path, file.name))


def test_a_lost_last_rank_of_even_shards_shows_by_the_count_or_the_config(saves, tmp_path):
    folder = copy_without(saves / "llama/sharded", tmp_path, "shard-00004-*")
    assert any("no later rank's are lost" in note for note in contents_of(folder).notes)
    with pytest.raises(UsageError, match="may not be whole"):
        waypost.convert(folder, tmp_path / "out", to="safetensors")
    with pytest.raises(CorruptError, match="has 3 of the ranks' files, and --set files says 4"):
        contents_of(folder, settings={"files": 4})
    with pytest.raises(MismatchError, match="the last rank's files are missing"):
        waypost.convert(folder, tmp_path / "out", to="safetensors", config=saves / "config")
    with pytest.raises(MismatchError, match="shape"):
        waypost.load(folder, into={"model": tiny("llama", vocab_size=64)})
    assert waypost.convert(saves / "llama/sharded", tmp_path / "out", to="dcp", settings={"files": 4}).notes == []


def test_a_short_shard_shows_that_its_rank_is_the_last(saves, tmp_path):
    assert waypost.convert(saves / "odd", tmp_path / "out", to="dcp").notes == []
    assert_same_bits(waypost.load(tmp_path / "out")["model"], state_of(ODD) | plain())
    # Of 5 rows, three ranks would hold what the first three of four do.
    with pytest.raises(UsageError, match="may not be whole"):
        waypost.convert(copy_without(saves / "odd", tmp_path, "shard-00004-*"), tmp_path / "short", to="dcp")


def test_with_a_config_it_is_a_hugging_face_model(saves, tmp_path):
    model = tiny("llama", vocab_size=64)
    waypost.convert(saves / "llama/sharded", tmp_path / "given", to="hf", config=saves / "config")
    assert_loads_as(tmp_path / "given", model)
    # As a consolidation leaves the folder if it never ran.
    folder = copy_without(saves / "llama", tmp_path, "model*")
    shutil.copy(saves / "config/config.json", folder)
    assert waypost.convert(folder, tmp_path / "beside", to="hf").left_behind == []
    assert_loads_as(tmp_path / "beside", model)
    assert_same_bits(tensors_of(saves / "llama"), tensors_of(folder))


def test_one_file_and_the_files_of_two_saves_are_refused(saves, tmp_path):
    first, second = sorted((saves / "even").iterdir())[:2]
    with pytest.raises(NotFoundError, match="one part"):
        contents_of(first)
    (tmp_path / "alone").mkdir()
    shutil.copy(second, tmp_path / "alone/model-00001-of-00001.safetensors")
    with pytest.raises(UnsupportedError, match="one rank's parts"):
        contents_of(tmp_path / "alone")
    folder = copy_without(saves / "even", tmp_path)
    shutil.copy(saves / "hsdp" / first.name, folder)
    with pytest.raises(CorruptError, match="has some of another save"):
        contents_of(folder)
    shutil.copytree(saves / "even, mapped", folder, dirs_exist_ok=True)
    with pytest.raises(CorruptError, match="several saves"):
        contents_of(folder)
