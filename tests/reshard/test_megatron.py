"""Reading Megatron's checkpoints."""

import json
import random
import shutil
import sys
import types
from enum import Enum

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import waypost
from tests.reshard.cases import CASES, assert_same_bits, checkpoint_of, contents_of, expected_of, tensors_of
from tests.reshard.megatron_cases import MORE, UNRECORDED, edited, loaded, rank_files, with_args
from waypost.errors import CorruptError, MismatchError, NotFoundError, SpecError, UnsupportedError

CASE = "megatron_tp_pp_per_rank"
SOURCE = checkpoint_of(CASE)
LAST = "iter_0000003/mp_rank_01_001/model_optim_rng.pt"
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SOURCE, tmp_path / "copy")


def renaming(*pairs):
    def edit(state, _):
        for old, new in pairs:
            state["model"] = {name.replace(old, new): value for name, value in state["model"].items()}

    return edit


def torch_dist_of(folder, items, common=None):
    dcp.save(items, checkpoint_id=folder, no_dist=True)
    torch.save(common or {"iteration": 1}, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    return folder


def stacked_items():
    """The fixture's model as torch_dist holds it."""
    whole, items = {name[6:]: tensor for name, tensor in expected_of(CASE).items()}, {}
    for name, tensor in whole.items():
        if ".layers.0." in name:
            key = name.replace(".0.", ".").replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
            items[key] = torch.stack([whole[name.replace(".0.", f".{layer}.")] for layer in range(4)])
        elif ".layers." not in name:
            items[name] = tensor
    return items


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("megatron")])
def test_a_fixture_is_bit_exact(case):
    found, expected = tensors_of(checkpoint_of(case)), expected_of(case)
    assert found.keys() == expected.keys()
    assert_same_bits(found, expected)
    assert contents_of(checkpoint_of(case)).step == 3


def test_both_formats_of_one_model_with_experts_agree():
    found = tensors_of(MORE / "megatron_experts")
    assert "model/decoder.layers.1.mlp.experts.local_experts.3.linear_fc2.weight" in found
    assert_same_bits(tensors_of(MORE / "megatron_experts_torch_dist"), found)


def test_the_iteration_is_chosen_by_the_tracker_the_step_or_the_folder(copy, tmp_path):
    later = edited(SOURCE, tmp_path / "later", lambda state, _: state.update(iteration=9))
    shutil.move(later / "iter_0000003", copy / "iter_0000009")
    steps = [contents_of(copy).step, contents_of(copy, step=9).step, contents_of(copy / "iter_0000009").step]
    assert steps == [3, 9, 9]
    with pytest.raises(NotFoundError, match=r"iter_0000004 is missing.*iter_0000003, iter_0000009"):
        contents_of(copy, step=4)
    shutil.move(copy / "iter_0000003", copy / "release")
    (copy / TRACKER).write_bytes(b"\xef\xbb\xbfrelease\r\n")
    assert_same_bits(tensors_of(copy), expected_of(CASE))
    (copy / TRACKER).write_text("")
    with pytest.raises(CorruptError, match=TRACKER):
        contents_of(copy)


def test_transformer_engines_names_and_extra_state(tmp_path):
    def edit(state, rank):
        norms = [("input_layernorm.", "self_attention.linear_qkv"), ("pre_mlp_layernorm.", "mlp.linear_fc1")]
        renaming(*((old, f"{new}.layer_norm_") for old, new in norms))(state, rank)
        scales = torch.randint(255, (9,), dtype=torch.uint8)
        state["model"] |= {name: scales for name in state["model"] if name.endswith("_extra_state")}

    source = edited(SOURCE, tmp_path / "te", edit)
    assert_same_bits(expected_of(CASE), tensors_of(source))
    assert [left.name for left in contents_of(source).left_behind] == ["model/*._extra_state"]


def test_a_trainers_whole_state_is_kept_or_accounted_for(tmp_path, monkeypatch):
    kind = Enum("ModelType", ["encoder_or_decoder"], module="absent_enums")
    module, moments = types.SimpleNamespace(ModelType=kind), {}

    def edit(state, rank):
        vars(state["args"]).update(model_type=kind.encoder_or_decoder, rank=rank)
        state["rng_state"] = [{"random": random.getstate(), "numpy": np.random.get_state(), "torch": torch.rand(3)}]
        state["opt_param_scheduler"] = {"num_steps": 96}
        inner = {"state": {0: {"exp_avg": moments.setdefault(rank, torch.rand(5))}}, "param_groups": [{"params": [0]}]}
        state["optimizer"] = {"optimizer": inner}

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "absent_enums", module)
        source = edited(SOURCE, tmp_path / "run", edit)
    torch.save({}, (source / LAST).with_name("distrib_optim.pt"))
    report = waypost.convert(source, tmp_path / "zarr", to="zarr")
    kept = {f"unmapped/{rank}/optimizer/optimizer/state/0/exp_avg": moment for rank, moment in moments.items()}
    assert_same_bits(tensors_of(tmp_path / "zarr"), expected_of(CASE) | kept)
    assert [left.name for left in report.left_behind] == ["distrib_optim.pt"]
    assert any("optimizer numbers its parameters" in note for note in report.notes)

    report = waypost.convert(tmp_path / "zarr", tmp_path / "again", to="megatron")
    assert [left.name for left in report.left_behind] == ["unmapped", "args/{model_type}"]
    (state,) = map(loaded, rank_files(tmp_path / "again"))
    assert state["opt_param_scheduler"] == {"num_steps": 96}
    assert not {"optimizer", "rng_state"} & state.keys() and state["args"].rank == 0
    waypost.convert(source, tmp_path / "hf", to="hf", settings=UNRECORDED)
    assert json.loads((tmp_path / "hf/config.json").read_text())["model_type"] == "qwen2"


@pytest.mark.parametrize("gone", [["00_000"], ["01_001"], ["00_001", "01_001"], ["01_000", "01_001"]])
def test_a_missing_rank_is_named(copy, gone):
    for rank in gone:
        shutil.rmtree(copy / f"iter_0000003/mp_rank_{rank}")
    with pytest.raises(CorruptError, match=rf"mp_rank_{gone[0]}/model_optim_rng\.pt is missing"):
        contents_of(copy)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:9000]), "is truncated"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"), "is a Git LFS pointer"),
        (lambda file: torch.save(loaded(file) | {"iteration": 4}, file), "is from step 4"),
        (lambda file: torch.save([1], file), "has no `model`"),
        (lambda file: torch.save(loaded(file) | {"named_optimizers": 3}, file), "is malformed"),
    ],
)
def test_a_bad_file_is_named(copy, damage, cause):
    damage(copy / LAST)
    with pytest.raises(CorruptError, match=f"{LAST} {cause}"):
        contents_of(copy)


def test_a_rank_of_another_save_is_refused(copy):
    shutil.copytree((copy / LAST).parent, copy / "iter_0000003/mp_rank_02_001")
    with pytest.raises(CorruptError, match="mp_rank_02_001 is no rank"):
        contents_of(copy)


def test_without_args_the_numbers_of_ranks_are_asked_for(tmp_path):
    source = edited(SOURCE, tmp_path / "bare", lambda state, _: state.pop("args"))
    with pytest.raises(SpecError, match="--set tp=N --set pp=N"):
        contents_of(source)
    assert_same_bits(tensors_of(source, settings={"tp": 2, "pp": 2}), expected_of(CASE))


def test_a_layer_that_lacks_a_tensor_is_refused(tmp_path):
    source = edited(
        SOURCE, tmp_path / "x", lambda state, _: state["model"].pop("decoder.layers.1.mlp.linear_fc2.weight")
    )
    with pytest.raises(MismatchError, match=r"lacks mlp\.linear_fc2\.weight"):
        contents_of(source)


@pytest.mark.parametrize(
    ("edit", "variant"),
    [
        (lambda state, _: state.update(model={"language_model": state["model"]}), "legacy `language_model`"),
        (lambda state, _: state.update(checkpoint_version=2.0), "checkpoint_version 2.0"),
        (lambda state, _: state.pop("checkpoint_version"), "checkpoint_version None"),
        (renaming(("linear_qkv", "linear_kv_down_proj")), "MLA"),
        (renaming(("self_attention", "mixer")), "Mamba"),
        (renaming(("decoder", "encoder")), "other than Megatron-core's GPT"),
    ],
)
def test_a_variant_is_refused_by_name(tmp_path, edit, variant):
    with pytest.raises(UnsupportedError, match=variant):
        contents_of(edited(SOURCE, tmp_path / "variant", edit))


def test_experts_with_their_own_tp_are_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="tensor-parallel size of their own"):
        contents_of(with_args(MORE / "megatron_experts", tmp_path / "x", expert_tensor_parallel_size=1))


def test_the_zarr_backend_is_refused(tmp_path):
    torch.save({}, tmp_path / "common.pt")
    (tmp_path / "metadata.json").write_text(json.dumps({"sharded_backend": "zarr"}))
    with pytest.raises(UnsupportedError, match="backend zarr"):
        contents_of(tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_master_weights_in_torch_dist_follow_their_parameters(tmp_path):
    items = stacked_items()
    items |= {f"chained_0.optimizer.state.fp32_param.{key}": tensor * 2 for key, tensor in items.items()}
    masters = {f"optimizer/{name[6:]}/master": tensor * 2 for name, tensor in expected_of(CASE).items()}
    assert_same_bits(tensors_of(torch_dist_of(tmp_path, items)), expected_of(CASE) | masters)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_flat_optimizer_state_in_torch_dist_is_kept_and_explained(tmp_path):
    key, flat = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.bucket_idx_0.exp_avg", torch.rand(40)
    source = torch_dist_of(tmp_path, stacked_items() | {key: flat})
    assert_same_bits(tensors_of(source), expected_of(CASE) | {f"unmapped/{key}": flat})
    assert any("dp_reshardable" in note for note in contents_of(source).notes)
