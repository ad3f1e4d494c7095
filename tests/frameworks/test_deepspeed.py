"""The real DeepSpeed writes what waypost reads, and resumes from what waypost writes."""

import pytest
import torch

import waypost
from tests.frameworks import deepspeed_ranks as programs
from tests.frameworks.deepspeed_ranks import run
from tests.reshard.cases import assert_same_bits, contents_of, tensors_of


def assert_close(found, expected):
    """Another world size sums the gradients in another order."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name], tensor, rtol=1e-4, atol=1e-6, msg=name)


@pytest.mark.parametrize(("saved_under", "resumed_under"), [(1, 2), (2, 3), (3, 1)])
def test_four_ranks_resume_as_three(tmp_path, saved_under, resumed_under):
    undisturbed = run(programs.train, 4, tmp_path, tmp_path / "run", saved_under)
    assert_same_bits(tensors_of(tmp_path / "run"), undisturbed["tensors"])
    waypost.convert(tmp_path / "run", tmp_path / "universal", to="deepspeed")
    resumed = run(programs.resume, 3, tmp_path, tmp_path / "universal", resumed_under)
    assert_same_bits(resumed["tensors"], undisturbed["tensors"])
    assert (resumed["counters"], resumed["epoch"]) == (undisturbed["counters"], 7)
    assert resumed["next_counters"] == undisturbed["next_counters"]
    assert_close(resumed["next"], undisturbed["next"])


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        (1, {"dtype": "bf16", "data_types": {"grad_accum_dtype": "fp32"}}),
        (2, {"dtype": "fp16"}),
        (2, {"dtype": "bf16", "zero": {"offload_optimizer": {"device": "cpu"}}}),
        (3, {"dtype": "fp16", "zero": {"sub_group_size": 50}}),
        (3, {"dtype": "bf16", "zero": {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}}),
    ],
    ids=["bf16_optimizer", "fp16", "zero2_offload", "fp16_sub_groups", "zero3_offload"],
)
def test_the_next_step_is_exact_at_the_same_size(tmp_path, stage, options):
    undisturbed = run(programs.train, 2, tmp_path, tmp_path / "run", stage, **options)
    waypost.convert(tmp_path / "run", tmp_path / "zarr", to="zarr")
    waypost.convert(tmp_path / "zarr", tmp_path / "universal", to="deepspeed")
    resumed = run(programs.resume, 2, tmp_path, tmp_path / "universal", stage, **options)
    assert_same_bits(resumed["tensors"], undisturbed["tensors"])
    assert_same_bits(resumed["next"], undisturbed["next"])
    assert resumed["next_counters"] == undisturbed["next_counters"]


@pytest.mark.parametrize(
    ("stage", "zero"), [(2, {"elastic_checkpoint": True}), (3, {"zero_hpz_partition_size": 2})], ids=["elastic", "hpz"]
)
def test_other_layouts_are_read(tmp_path, stage, zero):
    live = run(programs.train, 4, tmp_path, tmp_path / "run", stage, dtype="bf16", zero=zero)
    assert_same_bits(tensors_of(tmp_path / "run"), live["tensors"])


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_a_run_without_zero_resumes_under_it(tmp_path, dtype):
    live = run(programs.train, 1, tmp_path, tmp_path / "run", 0, dtype=dtype)
    model = programs.Model(seed=0)
    name_of = {parameter: name for name, parameter in model.named_parameters()}
    names = [name_of[parameter] for group in programs.adamw(model).param_groups for parameter in group["params"]]
    waypost.convert(tmp_path / "run", tmp_path / "universal", to="deepspeed", parameter_names=names)
    resumed = run(programs.resume, 2, tmp_path, tmp_path / "universal", 2, dtype=dtype)
    assert_same_bits(resumed["tensors"], live["tensors"])
    assert resumed["counters"]["steps"] == live["steps"]


def test_the_manuals_example_takes_the_same_next_step(tmp_path):
    undisturbed = run(programs.train, 2, tmp_path, tmp_path / "run", 3)
    waypost.convert(tmp_path / "run", tmp_path / "out", to="deepspeed")
    assert_same_bits(run(programs.resume_as_the_manual_has_it, 2, tmp_path, tmp_path / "out"), undisturbed["next"])


def test_round_robin_gradients_resume_without_them(tmp_path):
    """DeepSpeed's own getters mix the masters up under that option, so only the weights are a truth."""
    undisturbed = run(programs.train, 2, tmp_path, tmp_path / "run", 2, zero={"round_robin_gradients": True})
    assert "round_robin" in " ".join(waypost.convert(tmp_path / "run", tmp_path / "universal", to="deepspeed").notes)
    resumed = run(programs.resume, 2, tmp_path, tmp_path / "universal", 2)
    for moment in ("tensors", "next"):
        assert_same_bits(resumed[moment], {name: t for name, t in undisturbed[moment].items() if "model/" in name})


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_trainers_four_ranks_resume_as_three(tmp_path, stage):
    live = run(programs.train_with_trainer, 4, tmp_path, tmp_path / "output", stage)
    contents = contents_of(tmp_path / "output" / "checkpoint-3")
    assert contents.format == f"Trainer, DeepSpeed ZeRO-{stage}, DP 4"
    assert (contents.config["model_type"], contents.rest["scheduler"]["last_epoch"]) == ("llama", 3)
    waypost.convert(tmp_path / "output" / "checkpoint-3", tmp_path / "universal", to="deepspeed")
    resumed = run(programs.resume_llama, 3, tmp_path, tmp_path / "universal", stage)
    assert_same_bits(resumed["tensors"], live)
    assert resumed["counters"]["steps"] == {3}


@pytest.mark.parametrize("stage", [2, 3])
def test_weights_alone_give_the_same_logits(tmp_path, stage):
    model = programs.llama(seed=1)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    waypost.convert(tmp_path / "model.pt", tmp_path / "universal", to="deepspeed")
    logits = run(programs.load_weights, 2, tmp_path, tmp_path / "universal", stage)
    torch.testing.assert_close(logits, model(programs.tokens_of(0)).logits)


@pytest.mark.parametrize("stage", [2, 3])
def test_fused_projections_are_joined_as_autotp_joins_them(tmp_path, stage):
    whole = run(programs.train_with_autotp, 4, tmp_path, tmp_path / "run", stage)
    assert whole["model/model.layers.0.mlp.gate_up_proj.weight"].shape == (24, 16)
    assert_same_bits(tensors_of(tmp_path / "run"), whole)


def test_a_pipeline_has_the_names_of_its_module(tmp_path):
    live = run(programs.train_pipeline, 2, tmp_path, tmp_path / "run")
    found = tensors_of(tmp_path / "run")
    assert {name for name in found if not name.endswith("/step")} == live.keys()
    assert_same_bits(found, live)
