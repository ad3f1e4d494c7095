"""Checkpoints that TorchTitan's releases wrote on two ranks, against the logits that they computed."""

import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import waypost
from tests.reshard import torchtitan_cases as cases
from tests.reshard.cases import contents_of, tensors_of
from tests.reshard.hf_cases import TOKENS, loaded, tiny
from tests.reshard.torchtitan_cases import assert_close, options_for
from waypost.errors import MismatchError, SpecError, UnsupportedError, UsageError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

BALANCED = ("0.3.0", "moe-balanced-swiglu")
SAVED = [(release, name) for release, names in cases.COMMITTED.items() for name in names if (release, name) != BALANCED]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchtitan")
    for file in (Path(__file__).parents[1] / "fixtures/torchtitan").iterdir():
        with tarfile.open(file) as archive:
            archive.extractall(folder, filter="data")
    return folder


def step_of(root, release, name):
    return root / release / name / f"step-{cases.STEP}"


def read_by_torch(folder, tmp_path):
    """The folder's flat keys and values, without the data loader's and the averaged weights."""
    dcp_to_torch_save(folder, tmp_path / "read.pt")
    flat = {}
    for key, value in torch.load(tmp_path / "read.pt", weights_only=False).items():
        if key not in ("dataloader", "ema"):
            flat |= {f"{key}.{k}": item for k, item in value.items()} if isinstance(value, dict) else {key: value}
    return flat


def assert_same_state(found, expected):
    for key, value in expected.items():
        assert torch.equal(found[key], value) if isinstance(value, torch.Tensor) else found[key] == value, key


@pytest.mark.parametrize(("release", "name"), SAVED)
def test_training_carries_on_in_transformers(root, release, name, tmp_path):
    cases.assert_carries_on(
        step_of(root, release, name), name, load_file(root / release / "logits.safetensors"), tmp_path
    )


@pytest.mark.parametrize(("release", "name"), [case for case in SAVED if "swiglu" not in case[1]])
def test_the_way_back_has_what_the_release_saved(root, release, name, tmp_path):
    source = step_of(root, release, name)
    waypost.convert(source, tmp_path / "dcp", to="dcp", only=["model", "optimizer"], **options_for(name))

    report = waypost.convert(tmp_path / "dcp", tmp_path / "back", to="torchtitan", settings={"release": release})

    assert_same_state(read_by_torch(tmp_path / "back", tmp_path), read_by_torch(source, tmp_path))
    assert any("must match rope_theta 500.0" in note for note in report.notes)
    assert any("exclude_from_loading" in note for note in report.notes)


@pytest.mark.parametrize("name", ["llama", "moe"])
def test_one_release_becomes_another(root, name, tmp_path):
    logits = load_file(root / "0.2.2/logits.safetensors")
    waypost.convert(step_of(root, "0.2.2", name), tmp_path / "new", to="torchtitan", **options_for(name))
    found, real = (read_by_torch(folder, tmp_path) for folder in (tmp_path / "new", step_of(root, "0.5.0", name)))
    assert real.keys() <= found.keys()
    cases.assert_carries_on(tmp_path / "new", name, logits, tmp_path)


@pytest.mark.parametrize("to", ["megatron", "deepspeed"])
def test_another_frameworks_checkpoint_goes_straight_to_torchtitan(root, to, tmp_path):
    waypost.convert(step_of(root, "0.3.0", "llama"), tmp_path / to, to=to, **options_for("llama"))
    waypost.convert(tmp_path / to, tmp_path / "titan", to="torchtitan")
    cases.assert_carries_on(tmp_path / "titan", "llama", load_file(root / "0.3.0/logits.safetensors"), tmp_path)


def test_a_bias_that_transformers_lacks_is_never_dropped_unasked(root, tmp_path):
    source, options = step_of(root, *BALANCED), options_for("moe")
    logits = load_file(root / "0.3.0/logits.safetensors")
    assert not torch.allclose(logits[BALANCED[1]], logits[f"{BALANCED[1]}/unbiased"], atol=1e-2)
    waypost.convert(source, tmp_path / "sharded", to="sharded", **options)
    with pytest.raises(UnsupportedError, match="--set expert_bias=false"):
        waypost.convert(source, tmp_path / "no", to="torchtitan", **options)
    for folder, own in ((source, options), (tmp_path / "sharded", {})):
        with pytest.raises(MismatchError, match="chooses its experts with a bias"):
            waypost.convert(folder, tmp_path / "no", to="hf", **own)
    waypost.convert(
        tmp_path / "sharded", tmp_path / "later", to="hf", settings={"leave_out": "*.e_score_correction_bias"}
    )
    assert_close(loaded(tmp_path / "later")(TOKENS).logits, logits[f"{BALANCED[1]}/unbiased"])

    bias = read_by_torch(source, tmp_path)["layers.1.moe.expert_bias_E"]
    for settings, key in (({"release": 0.3}, "moe"), ({"expert_bias": True}, "feed_forward")):
        waypost.convert(tmp_path / "sharded", tmp_path / key, to="torchtitan", settings=settings)
        assert torch.equal(read_by_torch(tmp_path / key, tmp_path)[f"layers.1.{key}.expert_bias_E"], bias)

    options["settings"] = options["settings"] | {"expert_bias": False}
    report = waypost.convert(source, tmp_path / "hf", to="hf", **options)
    assert_close(loaded(tmp_path / "hf")(TOKENS).logits, logits[f"{BALANCED[1]}/unbiased"])
    assert "model/layers.0.moe.expert_bias_E" in [left.name for left in report.left_behind]


def test_the_moments_of_experts_that_only_the_optimizer_fuses(root, tmp_path):
    saved = read_by_torch(source := step_of(root, *BALANCED), tmp_path)
    fused = saved["optimizer.state.layers.1.moe.routed_experts.inner_experts.w13.exp_avg"]
    found = tensors_of(source, **options_for("moe"))["optimizer/model.layers.1.mlp.experts.gate_up_proj/exp_avg"]
    assert torch.equal(found, torch.cat(fused.unbind(2), 1))
    assert not any("do not all fit" in note for note in contents_of(source, **options_for("moe")).notes)


@pytest.mark.parametrize("name", ["llama", "moe"])
def test_a_config_is_all_that_has_to_be_given(root, name, tmp_path):
    source, spec = step_of(root, "0.5.0", name), options_for(name)["spec"]
    waypost.convert(source, tmp_path / "first", to="hf", **options_for(name))
    loaded(tmp_path / "first").save_pretrained(tmp_path / "base")
    waypost.convert(source, tmp_path / "hf", to="hf", spec=spec, config=tmp_path / "base")
    assert_close(loaded(tmp_path / "hf")(TOKENS).logits, load_file(root / "0.5.0/logits.safetensors")[name])
    for options in ({}, {"config": tmp_path / "base"}):
        for to in ("hf", "torchtitan"):
            with pytest.raises(MismatchError, match=f"--spec {spec}"):
                waypost.convert(source, tmp_path / "no", to=to, **options)


@pytest.mark.parametrize("unknown", options_for("moe")["settings"])
def test_what_the_tensors_of_a_qwen_cannot_show_is_asked_for(root, unknown, tmp_path):
    settings = {key: value for key, value in options_for("moe")["settings"].items() if key != unknown}
    with pytest.raises(SpecError, match=f"--set {unknown}="):
        waypost.convert(
            step_of(root, "0.4.0", "moe"), tmp_path / "no", to="hf", spec="torchtitan-qwen3", settings=settings
        )


@pytest.mark.parametrize(
    ("name", "spec", "settings", "message"),
    [
        ("llama", "qwen3", {}, "--spec torchtitan-llama"),
        ("moe", "llama", {"n_heads": 6}, "--spec torchtitan-qwen3"),
        ("moe", "qwen3", {"n_heads": 12, "n_kv_heads": 4}, "counts of heads"),
        ("moe", "qwen3", {"flavor": "30B-A3B"}, "not as wide"),
        ("llama", "llama", {"flavor": "8B"}, "not as wide"),
        ("llama", "llama", {"flavor": "7B"}, "flavor is one of"),
    ],
)
def test_settings_of_another_model_are_refused(root, name, spec, settings, message, tmp_path):
    with pytest.raises(UnsupportedError, match=message):
        waypost.convert(
            step_of(root, "0.3.0", name), tmp_path / "no", to="dcp", spec=f"torchtitan-{spec}", settings=settings
        )


@pytest.mark.parametrize("lost", ["attention.qkv_linear.wqkv", "feed_forward.w13", "attention.q_norm"])
def test_a_lost_tensor_is_refused_for_any_target(root, lost, tmp_path):
    state = read_by_torch(step_of(root, "0.5.0", "qwen3-tied-ema"), tmp_path)
    kept = {key: value for key, value in state.items() if key.endswith(".weight") and key != f"layers.0.{lost}.weight"}
    dcp.save(kept, checkpoint_id=tmp_path / "dcp")
    with pytest.raises(MismatchError, match="gap"):
        waypost.convert(tmp_path / "dcp", tmp_path / "no", to="zarr", **options_for("qwen3"))


def test_a_w13_that_is_fused_along_another_axis_is_refused(root, tmp_path):
    state = read_by_torch(step_of(root, "0.5.0", "llama"), tmp_path)
    weights = {key: value for key, value in state.items() if key.endswith(".weight")}
    turned = {key: value.transpose(0, 1).contiguous() for key, value in weights.items() if "w13" in key}
    dcp.save(weights | turned, checkpoint_id=tmp_path / "dcp")
    with pytest.raises(MismatchError, match="should have 2 on axis 0"):
        waypost.convert(tmp_path / "dcp", tmp_path / "no", to="zarr", **options_for("llama"))


def test_masters_become_the_weights_and_an_unused_parameter_gets_fresh_state(tmp_path):
    model = tiny("qwen3")
    model.save_pretrained(tmp_path / "hf")
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=torch.tensor(0.25))
    model.model(TOKENS).last_hidden_state.sum().backward()
    optimizer.step()
    rounded = {name: weight.bfloat16() for name, weight in model.state_dict().items()}
    state = {"model": rounded, "optimizer": optimizer.state_dict(), "optimizer_master": model.state_dict()}
    torch.save(state, tmp_path / "state.pt")

    waypost.convert(tmp_path / "state.pt", tmp_path / "titan", to="torchtitan", config=tmp_path / "hf")

    found = read_by_torch(tmp_path / "titan", tmp_path)
    assert torch.equal(found["norm.weight"], model.model.norm.weight)
    assert found["optimizer.state.lm_head.weight.step"] == 0
    assert not found["optimizer.state.lm_head.weight.exp_avg_sq"].any()
    assert found["optimizer.param_groups.norm.weight.initial_lr"] == 0.25
    assert (found["train_state.step"], found["lr_scheduler.last_epoch"]) == (1, 1)


def test_a_model_that_has_lost_its_head_is_refused(tmp_path):
    (model := tiny("llama")).config.save_pretrained(tmp_path / "config")
    torch.save(model.model.state_dict(prefix="model."), tmp_path / "body.pt")
    with pytest.raises(MismatchError, match=r"has no lm_head\.weight"):
        waypost.convert(tmp_path / "body.pt", tmp_path / "no", to="torchtitan", config=tmp_path / "config")


def test_what_torchtitan_could_not_load_is_refused(tmp_path):
    (model := tiny("llama")).save_pretrained(base := tmp_path / "hf")
    tiny("gemma").save_pretrained(tmp_path / "gemma")
    tiny("qwen3", use_sliding_window=True, max_window_layers=0).save_pretrained(tmp_path / "window")
    tiny("mistral", sliding_window=4).save_pretrained(tmp_path / "mistral")
    optimizers = {"sgd": torch.optim.SGD(model.named_parameters()), "numbered": torch.optim.AdamW(model.parameters())}
    for name, optimizer in optimizers.items():
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / f"{name}.pt")
    for source, options, message in [
        ("gemma", {}, "is a gemma"),
        ("window", {}, "sliding window"),
        ("mistral", {}, "sliding window"),
        ("hf", {"settings": {"release": "0.1.0"}}, "release is one of"),
        ("sgd.pt", {}, "--config"),
        ("sgd.pt", {"config": base}, "no Adam"),
        ("numbered.pt", {"config": base}, "--parameter-names"),
    ]:
        with pytest.raises((UnsupportedError, UsageError), match=message):
            waypost.convert(tmp_path / source, tmp_path / "no", to="torchtitan", **options)
