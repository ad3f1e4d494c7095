"""torch.distributed.checkpoint, against what torch itself saves and loads."""

import pickle
import shutil
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import _version
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost
from tests.ranks import run_ranks
from tests.reshard.cases import assert_same_bits, checkpoint_of, contents_of, expected_of, facts_of, tensors_of
from waypost.errors import CorruptError, NotFoundError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Tiny(nn.Module):
    """A model with a tie, a frozen weight, buffers, and a parameter with fewer rows than there are ranks."""

    def __init__(self):
        super().__init__()
        self.embed, self.frozen = nn.Embedding(7, 5), nn.Linear(5, 5).requires_grad_(False)
        self.layers, self.gain = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 5)), nn.Parameter(torch.rand(1))
        self.head = nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(5))
        self.register_buffer("calls", torch.randint(1 << 40, ()))

    def forward(self, ids):
        return self.head(self.layers(self.frozen(self.embed(ids) * self.scale)) * self.gain)


def build(seed, shard=False):
    torch.manual_seed(seed)
    model = Tiny()
    if shard:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.ndim == ndim], "lr": 0.01 * ndim + seed} for ndim in (2, 1)]
    return model, torch.optim.AdamW(groups)


def step(model, optimizer):
    model(torch.arange(7)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def truth_of(model, optimizer):
    truth = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        truth |= {f"optimizer/{name}/{slot}": value for slot, value in optimizer.state.get(parameter, {}).items()}
    return {name: (t.full_tensor() if hasattr(t, "full_tensor") else t).clone() for name, t in truth.items()}


def state_of(model, optimizer, **options):
    weights, slots = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return {"model": weights, "optimizer": slots}


@pytest.fixture
def trained():
    step(*(pair := build(0)))
    return pair


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(checkpoint_of("dcp_fsdp2"), tmp_path / "checkpoint")


def edit_metadata(folder, change):
    change(metadata := pickle.loads((folder / ".metadata").read_bytes()))
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def assert_resumes(source, trained, **options):
    waypost.convert(source, source.with_name("run"), to="sharded", **options)
    model, optimizer = build(1)
    waypost.load(source.with_name("run"), into={"model": model, "optimizer": optimizer})
    step(model, optimizer)
    step(*trained)
    assert_same_bits(truth_of(model, optimizer), truth_of(*trained))


@pytest.mark.parametrize("case", ["dcp_fsdp2", "dcp_fsdp2_tp", "dcp_hsdp_bf16"])
def test_fixtures(case):
    assert_same_bits(tensors_of(checkpoint_of(case)), expected_of(case))
    contents, groups = contents_of(checkpoint_of(case)), facts_of(case)["param_groups"]
    assert [
        (g.parameters, g.options["lr"], list(g.options["betas"])) for g in contents.optimizers["optimizer"].groups
    ] == [(group["params"], group["lr"], group["betas"]) for group in groups]
    assert (contents.step, contents.notes, contents.rest["scheduler"]["last_epoch"]) == (3, [], 3)
    assert contents.rest["scheduler"]["_last_lr"] == [group["lr"] for group in groups]


def test_the_tutorials_wrapper(trained, tmp_path):
    class AppState:
        def state_dict(self):
            return dict(zip(("model", "optim"), get_state_dict(*trained), strict=True))

        def load_state_dict(self, state):
            raise AssertionError("only saved")

    dcp.save({"app": AppState()}, checkpoint_id=tmp_path / "dcp")
    assert_resumes(tmp_path / "dcp", trained)


def test_torchtitans_layout(trained, tmp_path):
    state = state_of(*trained, flatten_optimizer_state_dict=True)
    others = {"train_state": {"step": torch.tensor(1, dtype=torch.int32)}, "dataloader": {"dp_rank_0": b"place"}}
    dcp.save({**state.pop("model"), **state, **others}, checkpoint_id=tmp_path / "dcp")
    contents = contents_of(tmp_path / "dcp")
    assert (contents.step, contents.rest["dataloader"]) == (1, others["dataloader"])
    assert [group.options["lr"] for group in contents.optimizers["optimizer"].groups] == [0.02, 0.01]
    assert_resumes(tmp_path / "dcp", trained)


def test_no_planner_data(trained, tmp_path):
    dcp.save(state_of(*trained) | {"step": 1}, checkpoint_id=tmp_path / "dcp")
    edit_metadata(tmp_path / "dcp", lambda metadata: setattr(metadata, "planner_data", None))
    assert contents_of(tmp_path / "dcp").step == 1
    assert_resumes(tmp_path / "dcp", trained)
    weights = {"model.norm.weight": torch.ones(2), "lm_head.weight": torch.zeros(2)}
    dcp.save(weights, checkpoint_id=tmp_path / "bare", planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    assert_same_bits(tensors_of(tmp_path / "bare"), {f"model/{name}": tensor for name, tensor in weights.items()})


def test_an_optimizer_keeps_its_names_where_only_a_part_of_the_model_was_saved(trained, tmp_path):
    state = state_of(*trained)
    del state["model"]["gain"]
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    truth = truth_of(*trained)
    del truth["model/gain"]
    assert_same_bits(tensors_of(tmp_path / "dcp"), truth)


def test_older_torch(trained, tmp_path, monkeypatch):
    """Up to torch 2.3, DCP kept a container without tensors as one item, and had fewer fields."""
    monkeypatch.setattr(_version, "_derived_version", "2_3")
    dcp.save(state_of(*trained), checkpoint_id=tmp_path / "dcp")

    def age(metadata):
        assert "optimizer.param_groups" in metadata.state_dict_metadata
        del metadata.storage_meta, metadata.version
        monkeypatch.setattr(dcp.metadata.TensorProperties, "__getstate__", lambda self: {"dtype": self.dtype})

    edit_metadata(tmp_path / "dcp", age)
    assert_resumes(tmp_path / "dcp", trained)


def test_integer_keys_that_flattening_turns_to_text(trained, tmp_path):
    model, optimizer = trained
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [30, 60])
    dcp.save({"model": model, "optimizer": optimizer, "scheduler": scheduler}, checkpoint_id=tmp_path / "dcp")
    contents = contents_of(tmp_path / "dcp")
    assert list(contents.optimizers["optimizer"].slots) == [f"#{number}" for number in range(6)]
    assert contents.rest["scheduler"]["milestones"] == Counter([30, 60])
    names = {parameter: name for name, parameter in model.named_parameters()}
    given = [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]
    assert_resumes(tmp_path / "dcp", trained, parameter_names=given)


def test_variants_that_cannot_be_read_are_named(folder, tmp_path):
    writer = dcp.FileSystemWriter(tmp_path / "safe", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"w": torch.ones(3)}, storage_writer=writer)
    dcp.save({"w": torch.ones(3)}, checkpoint_id=tmp_path / "alone", use_collectives=False)

    def compress(metadata):
        for place in metadata.storage_data.values():
            place.transform_descriptors = ["stream.zstd/1"]

    edit_metadata(folder, compress)
    for source, text in ((tmp_path / "safe", "SAFETENSORS"), (tmp_path / "alone", "use_collectives"), (folder, "zstd")):
        with pytest.raises(UnsupportedError, match=text):
            contents_of(source)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
DAMAGE = {
    "missing|never finished": lambda file: file.unlink(),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-100]),
    "git lfs pull": lambda file: file.write_bytes(POINTER),
}


@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp"])
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_gets_one_line_that_names_it(folder, name, cause):
    DAMAGE[cause](folder / name)
    with pytest.raises((CorruptError, NotFoundError), match=rf"\A[^\n]*{name}[^\n]*({cause})[^\n]*\Z"):
        contents_of(folder)


def test_files_of_another_layout_are_noticed(folder):
    shutil.copy(checkpoint_of("dcp_fsdp2_tp") / "__3_0.distcp", folder)
    assert "__3_0.distcp" in contents_of(folder).notes[0]
    shutil.copy(folder / "__0_0.distcp", folder / "__2_0.distcp")
    with pytest.raises(CorruptError, match=r"__2_0\.distcp"):
        contents_of(folder)


def test_a_gap_is_an_error_before_anything_is_read(folder):
    edit_metadata(folder, lambda metadata: metadata.state_dict_metadata["model.embed.weight"].chunks.pop())
    with pytest.raises(CorruptError, match=r"model\.embed\.weight.*gap"):
        contents_of(folder)


def save_convert_and_load(rank, root):
    model, optimizer = build(0, shard=True)
    step(model, optimizer)
    step(model, optimizer)
    dcp.save(state_of(model, optimizer), checkpoint_id=root / "torch")
    waypost.save(root / "run", {"model": model, "optimizer": optimizer, "best": {"loss": 0.5}}, step=2)
    results = {"saved": truth_of(model, optimizer)}
    step(model, optimizer)
    results["expected"] = truth_of(model, optimizer)
    if rank == 0:
        waypost.convert(root / "run", root / "out", to="dcp", mesh="3x2")
    dist.barrier()
    model, optimizer = build(1, shard=True)
    dcp.load(state := state_of(model, optimizer) | {"step": 0, "best": {"loss": 0}}, checkpoint_id=root / "out")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    step(model, optimizer)
    return results | {"found": truth_of(model, optimizer), "values": (state["step"], state["best"])}


def test_fsdp2_resumes_from_what_we_write(tmp_path):
    ranks = run_ranks(2, save_convert_and_load, tmp_path)
    for results in ranks:
        assert_same_bits(results["found"], results["expected"])
        assert results["values"] == (2, {"loss": 0.5})
    assert {file.name for file in (tmp_path / "out").iterdir()} == {".metadata", *(f"__{r}_0.distcp" for r in range(6))}
    assert contents_of(tmp_path / "out").ties() == {"head.weight": "embed.weight"}
    for name in ("torch", "out"):
        assert_same_bits(tensors_of(tmp_path / name), ranks[0]["saved"])


def test_files_of_another_step_are_noticed_by_their_counters(folder):
    places = pickle.loads((folder / ".metadata").read_bytes()).storage_data
    with open(folder / "__2_0.distcp", "r+b") as file:
        for index, place in places.items():
            if index.fqn.endswith(".step") and place.relative_path == "__2_0.distcp":
                file.seek(place.offset)
                torch.save(torch.tensor(4.0), file)
    with pytest.raises(CorruptError, match=r"(?=.*__2_0\.distcp)(?=.*step 4).*different saves"):
        contents_of(folder)
    assert contents_of(folder, crc=False).step == 3


def test_torch_consolidates_what_we_write_with_large_tensors_in_chunks(tmp_path):
    weights = {"big": torch.arange(5_000_000, dtype=torch.int32).reshape(2, -1), "empty": torch.ones(0, 2)}
    rest = {"history": [torch.ones(1), 2, [3]], "pair": (torch.zeros(2), "a"), "none": None}
    torch.save({"model": weights, **rest}, tmp_path / "in.pt")
    report = waypost.convert(tmp_path / "in.pt", tmp_path / "out", to="dcp")
    assert len(report.files) == 2 and max(report.files.values()) <= 16 << 20
    dcp_to_torch_save(tmp_path / "out", tmp_path / "out.pt")
    loaded = torch.load(tmp_path / "out.pt")
    assert_same_bits(loaded.pop("model"), weights)
    assert repr(loaded) == repr(rest)


def test_a_fused_optimizers_state_loads_under_the_scripts_own_keys(trained, tmp_path):
    saved = state_of(*trained)
    for group in saved["optimizer"]["param_groups"]:
        for option in group.keys() - {"params", "lr", "betas", "eps", "weight_decay"}:
            del group[option]
        group["step"] = 1
    slots = {
        name: {key: found[key] for key in found.keys() - {"step"}}
        for name, found in saved["optimizer"]["state"].items()
    }
    torch.save(saved | {"optimizer": saved["optimizer"] | {"state": slots}}, tmp_path / "in.pt")
    keys = {"model_key": "", "optimizer_key": "app.optim"}
    waypost.convert(tmp_path / "in.pt", tmp_path / "out", to="dcp", to_settings=keys)
    model, optimizer = build(1)
    state = state_of(model, optimizer)
    dcp.load({**state["model"], "app": {"optim": state["optimizer"]}}, checkpoint_id=tmp_path / "out")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    step(model, optimizer)
    step(*trained)
    assert_same_bits(truth_of(model, optimizer), truth_of(*trained))
