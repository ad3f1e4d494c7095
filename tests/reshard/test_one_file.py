"""`torch.save`, Lightning and safetensors files, in and out."""

import sys
import types
import zipfile
from argparse import Namespace
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import waypost
from tests.checkpoint.training import Net, adamw_state, assert_same, copy_of, seed_all, train
from tests.reshard.cases import FOREIGN, assert_same_bits, checkpoint_of, contents_of, expected_of, facts_of, tensors_of
from waypost.errors import CorruptError, MismatchError, NotFoundError, UnsupportedError, UsageError
from waypost.reshard.model.manifest_entries import flatten

NAMES = [name for name, _ in Net().named_parameters()]


@pytest.fixture
def trained():
    seed_all(0)
    state = adamw_state()
    train(state, 2)
    return state


@pytest.fixture
def saved(tmp_path):
    def save(value, name="saved.pt"):
        torch.save(value, tmp_path / name)
        return tmp_path / name

    return save


def truth_of(state):
    truth = {f"model/{name}": tensor for name, tensor in state["model"].state_dict().items()}
    for name, parameter in state["model"].named_parameters():
        slots = state["optimizer"].state.get(parameter, {})
        truth |= {f"optimizer/{name}/{slot}": tensor for slot, tensor in slots.items()}
    return truth


def assert_trains_alike(loaded, trained):
    resumed = adamw_state()
    for key, live in resumed.items():
        live.load_state_dict(loaded[key])
    for state in (resumed, trained):
        seed_all(1)
        train(state, 2)
    assert_same_bits(truth_of(resumed), truth_of(trained))


@pytest.mark.parametrize(("case", "title"), [("torch_save_train", "torch.save"), ("lightning_ckpt", "Lightning")])
def test_fixtures(case, title):
    facts, expected = facts_of(case), expected_of(case)
    assert_same_bits(tensors_of(checkpoint_of(case), parameter_names=facts["param_groups"]), expected)
    contents = contents_of(checkpoint_of(case))
    assert (contents.format, contents.step, contents.ties()) == (title, 3, facts["tied"])
    assert [group.options["lr"] for group in contents.optimizers["optimizer"].groups] == [
        group["lr"] for group in facts["param_groups"]
    ]
    assert any("--parameter-names" in note for note in contents.notes)
    in_order = [name for group in facts["param_groups"] for name in group["params"]]
    numbered = {f"optimizer/#{at}/exp_avg": expected[f"optimizer/{name}/exp_avg"] for at, name in enumerate(in_order)}
    assert_same_bits(tensors_of(checkpoint_of(case)), numbered)


@pytest.mark.parametrize(
    ("model", "optimizer", "step"),
    [("model", "optimizer", "step"), ("model_state_dict", "optimizer_state_dict", "iter_num"), ("net", "opt", "step")],
)
def test_usual_spellings_and_other_keys(trained, saved, model, optimizer, step):
    state = copy_of(trained)
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in state["model"].items()}
    ema = {name: tensor + 1 for name, tensor in state["model"].items()}
    file = saved({"ema": ema, model: wrapped, optimizer: state["optimizer"], step: 2, "loss": torch.tensor(0.5)})
    others = {f"ema/{name}": tensor for name, tensor in ema.items()} | {"loss": torch.tensor(0.5)}
    assert_same_bits(tensors_of(file, parameter_names=NAMES), truth_of(trained) | others)
    assert contents_of(file).step == 2
    assert_same_bits(tensors_of(file, model="ema"), {f"model/{name}": tensor for name, tensor in ema.items()})


def test_the_model_is_never_guessed_from_loose_tensors_or_a_config(saved):
    weights = {"w": torch.ones(2)}
    contents = contents_of(saved({"G": weights, "D": weights, "loss": torch.ones(())}))
    assert not contents.model and "G" in contents.notes[0] and "--model" in contents.notes[0]
    assert list(tensors_of(saved({"model": {"name": "tiny"}, "state_dict": weights}))) == ["model/w"]
    assert list(tensors_of(saved({**weights, "epoch": 3}))) == ["model/w"]


def test_a_files_own_parameter_names_are_used_only_where_they_fit(saved):
    model, critic = nn.Linear(2, 2), nn.Linear(3, 1)
    optimizers = {key: torch.optim.Adam(net.named_parameters()) for key, net in (("a", model), ("b", critic))}
    critic(torch.cat([model(torch.ones(2)), torch.ones(1)])).backward()
    for optimizer in optimizers.values():
        optimizer.step()
    found = contents_of(saved(copy_of({"model": model, **optimizers})))
    assert [list(found.optimizers[key].slots) for key in "ab"] == [["weight", "bias"], ["#0", "#1"]]
    found = flatten(contents_of(saved(copy_of({"model": model, "critic": critic, **optimizers}))))
    assert found.values[next(name for name in found.values if name.startswith("b/"))]["params"] == [
        "critic/weight",
        "critic/bias",
    ]


def test_wrong_parameter_names_are_refused(trained, saved):
    file = saved(copy_of(trained))
    for names, error, text in (
        (NAMES[1:], UsageError, f"has {len(NAMES)} parameters"),
        (NAMES[::-1], MismatchError, "in the optimizer's order"),
        (["frist.weight", *NAMES[1:]], MismatchError, "first.weight"),
        ({"optim": NAMES}, UsageError, "no optimizer 'optim'"),
    ):
        with pytest.raises(error, match=text):
            contents_of(file, parameter_names=names)


def test_lightning_with_two_optimizers_and_classes_that_are_not_installed(trained, saved, monkeypatch):
    module = types.ModuleType("absent")
    module.Config = type("Config", (), {"__module__": "absent"})
    config = module.Config()
    config.width = 4
    state = copy_of(trained)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "absent", module)
        file = saved(
            {
                "pytorch-lightning_version": "2.0.0",
                "global_step": 2,
                "state_dict": state["model"],
                "optimizer_states": [state["optimizer"], adamw_state()["optimizer"].state_dict()],
                "lr_schedulers": [{"last_epoch": 2}],
                "hyper_parameters": {"config": config},
            }
        )
    with pytest.raises(UsageError, match="a list for each"):
        contents_of(file, parameter_names=NAMES)
    report = waypost.convert(file, file.with_name("out.pt"), to="torch", parameter_names={"optimizer_0": NAMES})
    loaded = torch.load(report.target, weights_only=True)
    assert (report.step, loaded["scheduler"], loaded["optimizer_1"]["state"]) == (2, {"last_epoch": 2}, {})
    assert loaded["hyper_parameters"] == {"config": {"class": "absent.Config", "state": {"width": 4}}}
    assert_trains_alike(loaded | {"optimizer": loaded["optimizer_0"]}, trained)


@pytest.mark.parametrize("wrap", [lambda module: module, lambda module: {"model": module, "epoch": 1}])
def test_a_whole_module_is_refused_by_name(saved, wrap):
    with pytest.raises(UnsupportedError, match=r"saved\.pt.*linear\.Linear.*state_dict\(\)"):
        contents_of(saved(wrap(nn.Linear(1, 1))))


def test_half_precision_from_a_gpu(saved, monkeypatch):
    weights = {"w": torch.randn(3, 4).half().T}
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    file = saved(weights)
    assert b"cuda:3" in zipfile.ZipFile(file).read("saved/data.pkl")
    assert_same_bits(tensors_of(file), {"model/w": weights["w"]})


@pytest.mark.parametrize("in_group", [False, True])
def test_an_integer_step_becomes_a_counter_for_each_parameter(trained, saved, in_group):
    state = copy_of(trained)
    for slots in state["optimizer"]["state"].values():
        del slots["step"]
        (state["optimizer"]["param_groups"][0] if in_group else slots)["step"] = 2
    file = saved(state)
    waypost.convert(file, file.with_name("out.pt"), to="torch")
    assert_trains_alike(torch.load(file.with_name("out.pt"), weights_only=True), trained)


def test_torch_file_fits_the_model_and_optimizer_and_keeps_ties(trained, tmp_path):
    waypost.save(tmp_path / "run", trained, step=2)
    waypost.convert(tmp_path / "run", tmp_path / "all.pt", to="torch")
    waypost.convert(tmp_path / "run", tmp_path / "bare.pt", to="torch", only="model")
    loaded, bare = (torch.load(tmp_path / name, weights_only=True) for name in ("all.pt", "bare.pt"))
    assert_same(bare, trained["model"].state_dict())
    assert bare["first.weight"].data_ptr() == bare["last.weight"].data_ptr() and loaded["step"] == 2
    assert_trains_alike(loaded, trained)


def test_masters_stay_out_of_a_torch_optimizer_and_counters_are_not_shared(trained, saved, tmp_path):
    state = copy_of(trained)
    for slots in state["optimizer"]["state"].values():
        slots["step"] = state["optimizer"]["state"][0]["step"]
    masters = {"first.bias": torch.rand(4, dtype=torch.float64)}
    file = saved(state | {"optimizer_master": masters})
    waypost.convert(file, tmp_path / "out.pt", to="torch", parameter_names=NAMES)
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    assert all("master" not in found for found in loaded["optimizer"]["state"].values())
    assert_same_bits(loaded["optimizer_master"], masters)
    assert_same_bits(tensors_of(tmp_path / "out.pt"), {"optimizer/first.bias/master": masters["first.bias"]})
    assert_trains_alike(loaded, trained)


def test_an_optimizers_own_master_slot_stays(trained, saved, tmp_path):
    state = copy_of(trained)
    state["optimizer"]["state"][0]["master"] = torch.ones(4, 4)
    waypost.convert(saved(state), tmp_path / "out.pt", to="torch")
    assert_same(torch.load(tmp_path / "out.pt")["optimizer"]["state"], state["optimizer"]["state"])


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:Validating sparse")
def test_what_the_safe_loader_refuses_becomes_plain_data(tmp_path):
    pairs = [
        (Namespace(a=Path("b"), c=np.float32(0.5)), {"a": "b", "c": 0.5}),
        (deque([range(2)], 3), [[0, 1]]),
        ({frozenset([1]): frozenset([2])}, {(1,): {2}}),
        (np.arange(2), torch.arange(2)),
        (1 << 3000, hex(1 << 3000)),
        *((kept, kept) for kept in (1 << 2000, b"\xff", 1j, torch.Size([1]), torch.half, torch.eye(2).to_sparse())),
    ]
    waypost.save(tmp_path / "run", {"values": [value for value, _ in pairs]})
    report = waypost.convert(tmp_path / "run", tmp_path / "out.pt", to="torch")
    assert_same(torch.load(tmp_path / "out.pt", weights_only=True), {"values": [plain for _, plain in pairs]})
    assert any("Namespace" in note and "values/0" in note for note in report.notes)
    waypost.convert(tmp_path / "out.pt", tmp_path / "back", to="sharded")
    assert_same(waypost.load(tmp_path / "back")["values"][-1], pairs[-1][0])


def test_safetensors_has_every_name_in_full_and_reads_back_with_no_loss(trained, tmp_path):
    waypost.save(tmp_path / "run", trained | {"best": {"loss": float("inf")}}, step=2)
    waypost.convert(tmp_path / "run", file := tmp_path / "out.safetensors", to="safetensors")
    assert load_file(file).keys() == truth_of(trained).keys()
    assert_same_bits(load_file(file), truth_of(trained))
    contents = contents_of(file)
    assert (contents.step, contents.ties()) == (2, {"last.weight": "first.weight"})
    waypost.convert(file, tmp_path / "out.pt", to="torch")
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    assert loaded["best"] == {"loss": float("inf")}
    assert_trains_alike(loaded, trained)


def test_edited_safetensors_is_not_read_by_its_stale_metadata(trained, tmp_path):
    waypost.save(tmp_path / "run", trained)
    waypost.convert(tmp_path / "run", file := tmp_path / "out.safetensors", to="safetensors", only="model")
    with safe_open(file, "pt") as opened:
        metadata, tensors = opened.metadata(), load_file(file)
    save_file(tensors | {"model/last.weight": torch.zeros(4, 4)}, tmp_path / "untied.safetensors", metadata)
    with pytest.raises(MismatchError, match=r"model/first\.weight and model/last\.weight"):
        tensors_of(tmp_path / "untied.safetensors")
    save_file(edited := tensors | {"model/new": torch.ones(1)}, tmp_path / "more.safetensors", metadata)
    assert_same_bits(tensors_of(tmp_path / "more.safetensors"), edited)


def test_safetensors_of_other_writers(tmp_path):
    file, expected = FOREIGN / "ds_zero2_bf16" / "expected.safetensors", expected_of("ds_zero2_bf16")
    assert "embed.weight" in contents_of(file).optimizers["optimizer"].slots
    for to in ("torch", "dcp", "zarr"):
        waypost.convert(file, tmp_path / to, to=to)
        assert_same_bits(tensors_of(tmp_path / to), expected)
    save_file({"fc.weight": torch.ones(2), "a/b": torch.zeros(1)}, tmp_path / "bare.safetensors")
    assert tensors_of(tmp_path / "bare.safetensors").keys() == {"model/fc.weight", "model/a/b"}
    sharding = {"DCP_SHARDING_INFO": '{"w": {"saved_offsets": [2]}}'}
    save_file({"w": torch.ones(2)}, tmp_path / "part.safetensors", sharding)
    with pytest.raises(UnsupportedError, match="one rank's parts"):
        contents_of(tmp_path / "part.safetensors")


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_a_bad_file_gets_one_line_that_names_it(tmp_path, name):
    file = tmp_path / name
    (torch.save if name.endswith(".pt") else save_file)({"w": torch.ones(500)}, file)
    whole = file.read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    for data, cause in ((whole[:-700], "truncated"), (pointer, "git lfs pull"), (b"", "empty|truncated|not a")):
        file.write_bytes(data)
        with pytest.raises(CorruptError, match=rf"\A[^\n]*{name}[^\n]*({cause})[^\n]*\Z"):
            waypost.convert(file, tmp_path / "out", to="zarr")
    file.unlink()
    with pytest.raises(NotFoundError, match=name):
        waypost.convert(file, tmp_path / "out", to="zarr")
