"""Other frameworks' checkpoints through every entry point, and into live models and optimizers."""

import json
import re
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import waypost
from tests.cli.calling import invoke, report
from tests.ranks import run_ranks
from tests.reshard.cases import CASES, assert_same_bits, checkpoint_of, expected_of, facts_of
from tests.reshard.conversions import read_all

NUMBERED = ("torch_save_train", "lightning_ckpt")
MOMENTS = ("exp_avg", "exp_avg_sq")


def flattened(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {name: leaf for key, item in tree.items() for name, leaf in flattened(item, f"{prefix}{key}/").items()}


@pytest.mark.parametrize("case", CASES)
def test_every_case_by_every_entry_point(tmp_path, case):
    url, expected, options, flags = checkpoint_of(case), expected_of(case), {}, []
    if case in NUMBERED:  # their files do not say which parameter a number means
        (names := tmp_path / "names.json").write_text(json.dumps(facts_of(case)["param_groups"]), "utf-8-sig")
        options, flags = {"parameter_names": names}, ["--parameter-names", names]
    assert_same_bits(read_all(url, **options), expected)
    assert_same_bits(flattened(waypost.load(url, **options)), expected)
    shown = {one["name"]: (f"torch.{one['dtype']}", one["shape"]) for one in report("inspect", url, *flags)["tensors"]}
    assert all(shown[name] == (str(tensor.dtype), list(tensor.shape)) for name, tensor in expected.items())
    compared = report("diff", url, url.parent / "expected.safetensors", "--common", *flags)
    assert (compared["identical"], compared["b"]["only"]) == (len(expected), [])
    invoke("convert", url, tmp_path / "out.safetensors", "--to", "safetensors", *flags)
    assert_same_bits(load_file(tmp_path / "out.safetensors"), expected)


def model_like(case, dtype=torch.float32):
    """Modules with the case's names, ties and frozen weights, and other values."""
    facts, model = facts_of(case), nn.Module()
    tensors = {name[6:]: tensor for name, tensor in expected_of(case).items() if name.startswith("model/")}
    for name in sorted(tensors, key=lambda name: name in facts["tied"]):
        *path, leaf = name.split(".")
        home = model
        for part in path:
            if not hasattr(home, part):
                home.add_module(part, nn.Module())
            home = getattr(home, part)
        blank = torch.ones_like(tensors[name], dtype=None if name in facts["buffers"] else dtype)
        if name in facts["buffers"]:
            home.register_buffer(leaf, blank)
        elif name in facts["tied"]:
            setattr(home, leaf, model.get_parameter(facts["tied"][name]))
        else:
            setattr(home, leaf, nn.Parameter(blank, name not in facts["frozen"]))
    return model


def state_of(model, groups):
    lists = [{"params": [model.get_parameter(name) for name in group["params"]]} for group in groups]
    return {"model": model, "optimizer": torch.optim.AdamW(lists, lr=123.0)}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def after_a_step(state):
    """Any loss will do whose gradient is exact on every layout."""
    model, optimizer = state["model"], state["optimizer"]
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.grad = parameter.detach() * 0.5 + 1
    optimizer.step()
    found = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        found |= {f"{name}/{slot}": whole(tensor) for slot, tensor in optimizer.state.get(parameter, {}).items()}
    return found


def true_next_step(case, dtype=torch.float32, master=False):
    """The reference, from the framework's own values, with no part of waypost."""
    facts, true = facts_of(case), expected_of(case)
    state = state_of(model := model_like(case, dtype), facts["param_groups"])
    model.load_state_dict({name[6:]: tensor for name, tensor in true.items() if name.startswith("model/")})
    for group, saved in zip(state["optimizer"].param_groups, facts["param_groups"], strict=True):
        group.update({key: value for key, value in saved.items() if key != "params"})
        for name, parameter in zip(saved["params"], group["params"], strict=True):
            slots = {slot: true[f"optimizer/{name}/{slot}"].to(dtype) for slot in MOMENTS}
            state["optimizer"].state[parameter] = slots | {"step": torch.tensor(float(facts["step"]))}
            if master:
                parameter.data.copy_(true[f"optimizer/{name}/master"])
    return after_a_step(state)


def assert_same_state(found, expected):
    assert found.keys() == expected.keys()
    assert_same_bits(found, expected)


INTO = {
    "torch_save_train": {"parameter_names": "position"},
    "lightning_ckpt": {"parameter_names": "position"},
    "dcp_fsdp2_tp": {},
    "ds_zero1_fp32": {},
    "ds_zero2_bf16": {"master": True, "cast": True},
    "ds_zero3_subgroups": {"master": True, "cast": True},
    "ds_universal_from_zero2": {"master": True, "cast": True},
}


@pytest.mark.parametrize(("case", "options"), INTO.items())
def test_training_carries_on_in_a_plain_model(case, options):
    state = state_of(model_like(case), facts_of(case)["param_groups"])
    assert waypost.load(checkpoint_of(case), into=state, **options).step == 3
    assert_same_state(after_a_step(state), true_next_step(case, master="master" in options))


INTO_FSDP2 = {case: INTO[case] for case in ("torch_save_train", "dcp_fsdp2_tp", "ds_zero2_bf16")}


def step_under_fsdp2(rank):
    found = {}
    for case, options in INTO_FSDP2.items():
        model = fully_shard(model_like(case), mesh=init_device_mesh("cpu", (3,)))
        waypost.load(checkpoint_of(case), into=(state := state_of(model, facts_of(case)["param_groups"])), **options)
        found[case] = after_a_step(state)
    return found


def test_training_carries_on_under_fsdp2():
    ranks = run_ranks(3, step_under_fsdp2)
    for case, options in INTO_FSDP2.items():
        expected = true_next_step(case, master="master" in options)
        for found in ranks:
            assert found[case].keys() == expected.keys()
            # Where a shard begins decides which elements torch's vector code rounds.
            torch.testing.assert_close(found[case], expected, rtol=1e-6, atol=1e-8)


def test_an_optimizer_with_no_masters_goes_on_without_them():
    case = "ds_zero2_bf16"
    state = state_of(model_like(case, torch.bfloat16), facts_of(case)["param_groups"])
    assert "master=True loads them" in " ".join(waypost.load(checkpoint_of(case), into=state).notes)
    assert_same_state(after_a_step(state), true_next_step(case, torch.bfloat16))


def test_masters_are_not_rounded_or_passed_over_in_silence():
    case = "ds_zero2_bf16"
    groups = facts_of(case)["param_groups"]
    with pytest.raises(waypost.MismatchError, match="cast=True"):
        waypost.load(checkpoint_of(case), into=state_of(model_like(case, torch.bfloat16), groups), master=True)
    state = state_of(model_like(case), groups)
    assert "master=True loads them" in " ".join(waypost.load(checkpoint_of(case), into=state, cast=True).notes)
    assert_same_state(after_a_step(state), true_next_step(case))
    taken = waypost.load(checkpoint_of(case), into=state_of(model_like(case), groups), master=True, cast=True)
    assert "master=True loads them" not in " ".join(taken.notes)


def test_numbered_parameters_in_another_order_are_caught_by_their_shapes():
    case = "torch_save_train"
    groups = facts_of(case)["param_groups"]
    groups[0]["params"].reverse()
    state = state_of(model := model_like(case), groups)
    with pytest.raises(waypost.MismatchError, match=rf"{re.escape('optimizer/#0')}.*Nothing was changed"):
        waypost.load(checkpoint_of(case), into=state, parameter_names="position")
    assert all(bool((parameter == 1).all()) for parameter in model.parameters())
    waypost.load(checkpoint_of(case), into=state, parameter_names=facts_of(case)["param_groups"])
    assert_same_state(after_a_step(state), true_next_step(case))


def trained_by_number(path, *widths, order=(1, 0)):
    """The optimizer lists the layers in another order than the model. Returns each one's moment, and a new model."""
    old, new = (nn.Sequential(*(nn.Linear(*pair, bias=False) for pair in pairwise(widths))) for _ in range(2))
    optimizer = torch.optim.Adam([old[at].weight for at in order])
    old(torch.randn(3, widths[0])).square().sum().backward()
    optimizer.step()
    torch.save({"model": old.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return [optimizer.state[layer.weight].get("exp_avg") for layer in old], new


def assert_loads_moments(url, model, order, moments, **options):
    optimizer = torch.optim.Adam([model[at].weight for at in order])
    waypost.load(url, into={"model": model, "optimizer": optimizer}, **options)
    assert all(torch.equal(optimizer.state[model[at].weight]["exp_avg"], moments[at]) for at in order)


@pytest.mark.parametrize("by_way_of", [None, "zarr", "safetensors", "torch", "dcp"])
def test_an_order_that_the_shapes_do_not_show_is_asked_for(tmp_path, by_way_of):
    moments, model = trained_by_number(url := tmp_path / "old.pt", 4, 4, 4)
    if by_way_of:
        waypost.convert(url, url := tmp_path / "converted", to=by_way_of)
    with pytest.raises(waypost.MismatchError, match=r'parameter_names="position".*Nothing was changed'):
        assert_loads_moments(url, model, (0, 1), moments, strict=False)
    with pytest.raises(waypost.UsageError, match="--parameter-names position"):
        waypost.convert(url, tmp_path / "run", to="sharded")
    waypost.load(url, into={"model": model})
    assert_loads_moments(url, model, (0, 1), moments, parameter_names=["1.weight", "0.weight"])
    assert_loads_moments(url, model, (1, 0), moments, parameter_names="position")
    waypost.convert(url, tmp_path / "run", to="sharded", parameter_names="position")
    assert_loads_moments(tmp_path / "run", model, (1, 0), moments)


def test_which_of_two_equal_layers_was_trained_is_asked_for(tmp_path):
    moments, model = trained_by_number(tmp_path / "old.pt", 4, 4, 4, order=(1,))
    with pytest.raises(waypost.MismatchError, match="parameter_names="):
        assert_loads_moments(tmp_path / "old.pt", model, (0,), moments)


def test_an_order_that_the_shapes_confirm_needs_no_names(tmp_path):
    moments, model = trained_by_number(tmp_path / "old.pt", 3, 4, 5)
    waypost.convert(tmp_path / "old.pt", tmp_path / "run", to="sharded")
    for name in ("old.pt", "run"):
        assert_loads_moments(tmp_path / name, model, (1, 0), moments)


def test_a_damaged_foreign_checkpoint_raises(tmp_path):
    data = bytearray((checkpoint_of("torch_save_train") / "train.pt").read_bytes())
    data[data.index(expected_of("torch_save_train")["model/conv.weight"].numpy().tobytes())] ^= 1
    (tmp_path / "train.pt").write_bytes(data)
    with pytest.raises(waypost.CorruptError, match=r"train\.pt is damaged"):
        waypost.load(tmp_path / "train.pt", into={"model": model_like("torch_save_train")})
