"""Files and settings that fit every shape, and would give another model."""

import json
import shutil

import pytest
import torch

import waypost
from tests.reshard.cases import assert_same_bits, checkpoint_of, contents_of, tensors_of
from tests.reshard.deepspeed_files import copy_of, rewrite
from tests.reshard.megatron_cases import (
    MORE,
    assert_same_logits,
    edited,
    loaded,
    logits_of,
    megatron_logits,
    rank_files,
    save_tiny,
    with_args,
)
from waypost.errors import MismatchError, SpecError, UnsupportedError

MEGATRON = checkpoint_of("megatron_tp_pp_per_rank")


def swap(first, second):
    spare = first.rename(first.with_name("spare"))
    second.rename(first)
    spare.rename(second)


@pytest.mark.parametrize(
    ("source", "layout", "ranks"),
    [
        (MEGATRON, {"tp": 2}, ["00", "01"]),
        (MEGATRON, {"pp": 4}, ["00_001", "00_002"]),
        (MORE / "megatron_experts", {"ep": 4}, ["00_000", "00_001"]),
    ],
    ids=["tp", "pp", "ep"],
)
@pytest.mark.parametrize("mix", [swap, shutil.copy], ids=["swapped", "copied"])
def test_a_megatron_rank_in_anothers_folder(tmp_path, source, layout, ranks, mix):
    waypost.convert(source, tmp_path / "out", to="megatron", to_settings=layout)
    mix(*(next(tmp_path.glob(f"out/*/mp_rank_{rank}/*.pt")) for rank in ranks[:2]))
    with pytest.raises(MismatchError, match=r"was saved by rank|is a copy of the other"):
        contents_of(tmp_path / "out")


def test_a_megatron_rank_twice_with_no_rank_in_its_args(tmp_path):
    files = rank_files(shutil.copytree(MEGATRON, tmp_path / "in"))
    shutil.copy(files[1], files[3])
    with pytest.raises(MismatchError, match=r"mp_rank_01_001.* same values as .*mp_rank_00_001"):
        contents_of(tmp_path / "in")


def test_experts_twice_are_remarked_on_since_they_may_have_been_grown_so(tmp_path):
    files = rank_files(shutil.copytree(MORE / "megatron_experts", tmp_path / "in"))
    for first, second in (files[:2], files[2:]):
        shutil.copy(first, second)
    assert any("though ep cuts the model" in note for note in contents_of(tmp_path / "in").notes)


def test_a_megatron_stage_of_another_run(tmp_path):
    source = edited(MEGATRON, tmp_path / "in", lambda state, rank: vars(state["args"]).update(seed=int(rank[-1])))
    with pytest.raises(MismatchError, match=r"has seed 1 and .* has 0"):
        contents_of(source)


def test_a_lost_megatron_rank_that_a_setting_hides(tmp_path):
    source = with_args(MEGATRON, tmp_path / "in", ffn_hidden_size=22)
    for folder in source.glob("*/mp_rank_01_*"):
        shutil.rmtree(folder)
    with pytest.raises(MismatchError, match="ffn_hidden_size 22"):
        contents_of(source, settings={"tp": 1})


@pytest.mark.parametrize(
    ("lost", "source", "cause"),
    [
        ("_layernorm.weight", "megatron_qk_norm_uneven", "qk_layernorm"),
        ("linear_fc2.weight", "megatron_experts", "linear_fc2"),
    ],
)
def test_a_tensor_that_every_layer_lacks(tmp_path, lost, source, cause):
    def edit(state, _):
        inner = (name for name in state["model"] if ".self_attention." in name or ".experts." in name)
        for name in [name for name in inner if name.endswith(lost)]:
            del state["model"][name]

    with pytest.raises((MismatchError, UnsupportedError), match=cause):
        contents_of(edited(MORE / source, tmp_path / "in", edit))


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("zarr", {"gated": False}),
        ("hf", {"heads": 4, "groups": 2, "head_dim": 4}),
        ("megatron", {"heads": 4}),
        ("hf", {"vocab": 40}),
        ("megatron", {"vocab": 40}),
    ],
    ids=str,
)
def test_a_setting_cannot_contradict_the_checkpoint(tmp_path, target, settings):
    with pytest.raises((MismatchError, UnsupportedError), match=r"leave the setting out|real tokens"):
        waypost.convert(MEGATRON, tmp_path / "out", to=target, settings=settings)


def test_wrong_heads_are_refused_for_any_target(tmp_path):
    source = save_tiny("llama", tmp_path / "hf")
    with pytest.raises(MismatchError, match="n_kv_heads is set to 1"):
        waypost.convert(source, tmp_path / "out", to="dcp", spec="torchtitan-llama", settings={"n_kv_heads": 1})
    waypost.convert(source, titan := tmp_path / "titan.pt", to="torch", spec="torchtitan-llama")
    settings = {"n_heads": 8, "n_kv_heads": 1, "rope_theta": 50}
    with pytest.raises(MismatchError, match=r"k_proj\.weight has shape \[8, 16\]"):
        waypost.convert(titan, tmp_path / "out", to="zarr", spec="torchtitan-llama", settings=settings)


def test_megatrons_args_go_with_the_model_or_are_missed(tmp_path):
    case, settings = "megatron_qk_norm_uneven", {"heads": 4, "vocab": 53, "rope_base": 50, "epsilon": 0.01}
    waypost.convert(MORE / case, tmp_path / "one", to="megatron", only="model")
    waypost.convert(tmp_path / "one", tmp_path / "hf", to="hf")
    assert_same_logits(logits_of(tmp_path / "hf"), megatron_logits(case))
    waypost.convert(MORE / case, tmp_path / "bare", to="zarr", only="model")
    with pytest.raises(waypost.SpecError, match=r"interleaved.*--set standard=true"):
        waypost.convert(tmp_path / "bare", tmp_path / "out", to="hf", settings=settings)
    settings |= {"standard": True, "interleaved": True}
    waypost.convert(tmp_path / "bare", tmp_path / "out", to="hf", settings=settings)
    assert_same_logits(logits_of(tmp_path / "out"), megatron_logits(case))


def test_a_window_in_only_some_layers(tmp_path):
    file = save_tiny("mistral", tmp_path / "hf") / "config.json"
    kinds = {"layer_types": ["full_attention", "sliding_attention"] * 2}
    file.write_text(json.dumps(json.loads(file.read_text()) | kinds))
    with pytest.raises(UnsupportedError, match="layer_types"):
        waypost.convert(file.parent, tmp_path / "out", to="megatron")


def test_experts_in_only_some_layers_beside_shared_ones(tmp_path):
    model = {name[6:]: tensor for name, tensor in tensors_of(MORE / "megatron_experts").items()}
    model = {name: tensor for name, tensor in model.items() if ".0.mlp." not in name}
    for mlp in ("0.mlp", "1.mlp.shared_experts"):
        model |= {f"decoder.layers.{mlp}.linear_fc{at}.weight": torch.randn(n) for at, n in ((1, (8, 8)), (2, (8, 4)))}
    torch.save({"model": model}, source := tmp_path / "whole.pt")
    settings = {"tp": 2, "ep": 2, "heads": 4, "padded_vocab": 56}
    waypost.convert(source, tmp_path / "out", to="megatron", to_settings=settings)
    assert_same_bits(tensors_of(tmp_path / "out"), tensors_of(source))
    last, name = loaded(rank_files(tmp_path / "out")[-1]), "decoder.layers.1.mlp.shared_experts.linear_fc1.weight"
    assert torch.equal(last["model"][name], model[name][[2, 3, 6, 7]])
    assert (last["args"].moe_layer_freq, last["args"].moe_shared_expert_intermediate_size) == ([0, 1], 4)


@pytest.mark.parametrize(
    ("case", "pattern"),
    [("ds_zero3_bf16", "*_optim_states.pt"), ("ds_zero3_bf16", "*_model_states.pt"), ("ds_autotp", "mp_rank_*")],
)
def test_a_deepspeed_rank_twice(tmp_path, case, pattern):
    tag = copy_of(case, tmp_path)
    for file in tag.glob("*_optim_states.pt") if case == "ds_autotp" else ():
        file.unlink()
    shutil.copy(*sorted(tag.glob(pattern))[:2])
    with pytest.raises(MismatchError, match="one is a copy of the other"):
        contents_of(tag)


def test_a_pipelines_layer_of_another_step(tmp_path):
    tag = copy_of("ds_pipeline", tmp_path)
    layer = sorted(tag.glob("layer_*"))[2].name
    rewrite(tag, layer, lambda saved: saved.update({key: value + 0.01 for key, value in saved.items()}))
    with pytest.raises(MismatchError, match=layer):
        contents_of(tag)


def test_a_universal_parameter_of_another_step(tmp_path):
    tag = copy_of("ds_universal_from_zero2", tmp_path)
    folder = min(path for path in (tag / "zero").iterdir() if path.is_dir())
    rewrite(folder, "fp32.pt", lambda saved: saved["param"].data.add_(0.1))
    with pytest.raises(MismatchError, match=f"{folder.name} does not hold the master"):
        contents_of(tag)
    assert contents_of(tag, master=True).model


def test_stale_masters_do_not_go_to_deepspeed(tmp_path):
    waypost.convert(checkpoint_of("ds_zero2_bf16"), file := tmp_path / "state.pt", to="torch")
    state = torch.load(file)
    state["model"][next(iter(state["optimizer_master"]))].add_(0.1)
    torch.save(state, file)
    with pytest.raises(MismatchError, match="stale"):
        waypost.convert(file, tmp_path / "out", to="deepspeed")


def test_a_rank_file_twice_is_remarked_on(tmp_path):
    (spec := tmp_path / "spec.yaml").write_text("files: r{tp}.pt\nrules:\n  - {stored: w, tp: {split: 0}}")
    torch.save({"w": torch.randn(4, 4)}, tmp_path / "r0.pt")
    shutil.copy(tmp_path / "r0.pt", tmp_path / "r1.pt")
    assert any("is it a copy?" in note for note in contents_of(tmp_path, spec=spec, settings={"tp": 2}).notes)


def test_a_spec_includes_a_built_in_one_and_its_own_rules_come_first(tmp_path):
    (spec := tmp_path / "spec.yaml").write_text("include: megatron-lama\nrules:\n  - stored: w")
    with pytest.raises(SpecError, match=r"spec.yaml:1: .*did you mean 'megatron-llama'"):
        contents_of(MEGATRON, spec=spec)
    torch.save({"embedding.word_embeddings.weight": torch.ones(4, 2), "w": torch.ones(2)}, file := tmp_path / "m.pt")
    spec.write_text(
        "include: megatron-vocabulary\nparameters: {fewer_rows: {default: 3}}\nrules: [{stored: w, name: v}]"
    )
    shapes = {name: tensor.shape for name, tensor in contents_of(file, spec=spec).model.items()}
    assert shapes == {"embedding.word_embeddings.weight": (3, 2), "v": (2,)}
