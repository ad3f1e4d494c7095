"""Writing torch_dist. The truth is what megatron-core saved, and both are read by torch's own loader."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp

import waypost
from tests.reshard.cases import assert_same_bits, checkpoint_of, contents_of, expected_of, tensors_of
from tests.reshard.megatron_cases import MORE, loaded, save_tiny
from waypost.errors import MismatchError, StorageError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def items_in(folder):
    saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    items = {
        key: torch.empty(one.size, dtype=one.properties.dtype) if hasattr(one, "size") else "unread"
        for key, one in saved.items()
    }
    dcp.load(items, checkpoint_id=folder, no_dist=True)
    return items


def step_folder(root):
    return next(root.rglob("common.pt")).parent


@pytest.mark.parametrize(
    "source",
    [
        checkpoint_of("megatron_tp_torch_dist"),
        checkpoint_of("megatron_tp_pp_torch_dist"),
        MORE / "megatron_experts_torch_dist",
        MORE / "megatron_deepseek_torch_dist",
    ],
    ids=["untied", "tied with moments", "experts", "latent attention and a dense layer"],
)
def test_every_key_is_as_megatron_saved_it(tmp_path, source):
    settings = {"padded_vocab": contents_of(source).config["padded_vocab_size"], "transformer_engine": False}
    waypost.convert(source, tmp_path / "out", to="torch_dist", to_settings=settings)
    ours, theirs = step_folder(tmp_path / "out"), step_folder(source)
    found, expected = items_in(ours), items_in(theirs)
    assert found.keys() == expected.keys()
    assert_same_bits(found, {key: item for key, item in expected.items() if torch.is_tensor(item)})
    assert all(found[key] == item == [None] for key, item in expected.items() if not torch.is_tensor(item))
    assert json.loads((ours / "metadata.json").read_text()) == json.loads((theirs / "metadata.json").read_text())
    assert loaded(ours / "common.pt")["args"].ckpt_format == "torch_dist"
    assert ours.name == f"iter_{int((tmp_path / 'out/latest_checkpointed_iteration.txt').read_text()):07d}"


@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [
        ("qwen3_moe", {}, "mlp.linear_fc1.layer_norm_weight"),
        ("qwen3_moe", {"transformer_engine": True}, "pre_mlp_layernorm._extra_state/shard_3_4"),
        ("qwen3_moe", {"stacked_layers": False}, "3.mlp.experts.experts.linear_fc2._extra_state/shard_3_4"),
        ("deepseek", {}, "0.self_attention.linear_kv_up_proj.layer_norm_weight"),
    ],
)
def test_the_keys_follow_what_will_build_the_model(tmp_path, name, settings, key):
    source = save_tiny(name, tmp_path / "hf")
    waypost.convert(source, tmp_path / "out", to="torch_dist", to_settings=settings)
    assert f"decoder.layers.{key}" in items_in(tmp_path / "out/release")
    waypost.convert(tmp_path / "out", tmp_path / "back", to="hf")
    assert_same_bits(tensors_of(tmp_path / "back"), tensors_of(source))


def test_an_optimizers_groups_and_steps_come_back(tmp_path):
    model = {name[6:]: torch.nn.Parameter(one) for name, one in expected_of("megatron_tp_pp_per_rank").items()}
    groups = [{"params": [(n, p) for n, p in model.items() if p.dim() == dim], "lr": dim / 10} for dim in (2, 1)]
    optimizer = torch.optim.AdamW(groups)
    sum(parameter.square().sum() for parameter in model.values()).backward()
    optimizer.step()
    torch.save({"model": model, "optimizer": optimizer.state_dict(), "step": 1}, source := tmp_path / "state.pt")
    waypost.convert(source, tmp_path / "out", to="torch_dist", to_settings={"padded_vocab": 64})
    assert_same_bits(tensors_of(tmp_path / "out"), tensors_of(source))
    found = contents_of(tmp_path / "out").optimizers["optimizer"].groups
    assert [(group.options["lr"], {*group.parameters}) for group in found] == [
        (group["lr"], {*group["param_names"]}) for group in optimizer.param_groups
    ]


@pytest.mark.parametrize("by_way_of", ["sharded", "zarr", "dcp", "torch", "megatron"])
def test_moments_with_no_groups_stay_an_optimizer_in_another_format(tmp_path, by_way_of):
    source, settings = checkpoint_of("megatron_tp_pp_torch_dist"), {"padded_vocab": 64}
    waypost.convert(source, tmp_path / "between", to=by_way_of, to_settings=settings if by_way_of == "megatron" else {})
    waypost.convert(tmp_path / "between", tmp_path / "out", to="torch_dist", to_settings=settings)
    found, expected = (items_in(step_folder(root)) for root in (tmp_path / "out", source))
    assert any(key.startswith("optimizer.state.exp_avg.") for key in expected)
    assert_same_bits(found, {key: item for key, item in expected.items() if torch.is_tensor(item)})


def test_either_format_replaces_the_other_only_when_asked(tmp_path):
    source, out = MORE / "megatron_deepseek", tmp_path / "out"
    waypost.convert(source, out, to="megatron", to_settings={"tp": 2})
    for to, has_ranks in (("torch_dist", False), ("torch_dist", False), ("megatron", True)):
        with pytest.raises(StorageError, match="overwrite"):
            waypost.convert(source, out, to=to, to_settings={"tp": 2, "ep": 3})
        waypost.convert(source, out, to=to, to_settings={"tp": 2}, overwrite=True)
        assert (bool([*out.rglob("model_optim_rng.pt")]), bool([*out.rglob("*.distcp")])) == (has_ranks, not has_ranks)
        assert_same_bits(tensors_of(out), tensors_of(source))


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"ep": 4}, UnsupportedError, "ep must divide the experts"),
        ({"pp": 3}, MismatchError, "layers_per_stage"),
        ({"stacked_layers": True}, UnsupportedError, "does not stack"),
    ],
)
def test_args_that_megatron_could_not_start_with_are_refused(tmp_path, settings, error, cause):
    with pytest.raises(error, match=cause):
        waypost.convert(MORE / "megatron_deepseek", tmp_path / "out", to="torch_dist", to_settings=settings)


def test_on_s3(s3_root):
    source, target = MORE / "megatron_deepseek", f"{s3_root}/out"
    waypost.convert(source, target, to="megatron", to_settings={"tp": 2})
    waypost.convert(source, target, to="torch_dist", to_settings={"tp": 2}, overwrite=True)
    assert contents_of(target).format == "Megatron torch_dist"
    assert_same_bits(tensors_of(target), tensors_of(source))
