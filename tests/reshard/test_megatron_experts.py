"""Qwen3-MoE and DeepSeek-V3 in Megatron. `test_megatron_hf` holds the way to Hugging Face to megatron-core's logits."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import waypost
from tests.cli.calling import failure, invoke
from tests.reshard.cases import assert_same_bits, contents_of, tensors_of
from tests.reshard.megatron_cases import (
    MORE,
    YARN,
    assert_same_logits,
    change_config,
    config_in,
    edited,
    loaded,
    logits_of,
    megatron_logits,
    rank_files,
    save_tiny,
    with_args,
)
from waypost.errors import MismatchError, SpecError, UnsupportedError

DEEPSEEK, QWEN = MORE / "megatron_deepseek", MORE / "megatron_qwen3_moe"
ROUTER = ("topk", "pre_softmax", "score_function", "num_groups", "group_topk", "topk_scaling_factor")
ARGS = (
    *(f"moe_router_{name}" for name in ROUTER),
    *("moe_router_enable_expert_bias", "moe_layer_freq", "moe_shared_expert_intermediate_size", "qk_layernorm"),
    *("rope_type", "rotary_scaling_factor", "original_max_position_embeddings", "mscale", "mscale_all_dim"),
    *("multi_latent_attention", "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"),
)


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (QWEN, {"tp": 2}),
        (DEEPSEEK, {"tp": 2, "ep": 2, "transformer_engine": False}),
        (MORE / "megatron_deepseek_engine", {"tp": 2}),
    ],
    ids=["qwen3", "deepseek", "engine"],
)
def test_hugging_faces_model_gives_the_ranks_and_args_that_megatron_had(tmp_path, source, settings):
    waypost.convert(source, tmp_path / "hf", to="hf")
    report = waypost.convert(
        tmp_path / "hf", tmp_path / "out", to="megatron", to_settings=settings | {"divisible_by": 4}
    )
    assert not [note for note in report.notes if "--transformer-impl" not in note]
    for found, expected in zip(*(map(loaded, rank_files(root)) for root in (tmp_path / "out", source)), strict=True):
        assert found["model"].keys() == expected["model"].keys()
        layers = {name: one for name, one in expected["model"].items() if "decoder" in name and one is not None}
        assert_same_bits(found["model"], layers)
        args = {key: value for key, value in vars(expected["args"]).items() if key in ARGS}
        assert {key: vars(found["args"])[key] for key in args} == args


def test_rotary_rows_as_halves_give_the_same_logits(tmp_path):
    waypost.convert(DEEPSEEK, tmp_path / "halves", to="hf", settings={"pairs": False})
    assert config_in(tmp_path / "halves")["rope_interleave"] is False
    assert_same_logits(logits_of(tmp_path / "halves"), megatron_logits(DEEPSEEK.name))


def test_a_folder_as_deepseek_publishes_it(tmp_path):
    """Its config names code of its own and has the older keys, and a further layer predicts a second token."""
    source = save_tiny("deepseek", tmp_path / "hf")
    expected, stored = logits_of(source), load_file(source / "model.safetensors")
    extra = {
        key.replace(".3.", ".4.", 1): one.clone() for key, one in stored.items() if key.startswith("model.layers.3.")
    }
    extra |= {f"model.layers.4.{name}.weight": torch.ones(16) for name in ("enorm", "embed_tokens", "shared_head.head")}
    save_file(stored | extra, source / "model.safetensors", {"format": "pt"})
    newer = ("rope_parameters", "rope_interleave", "head_dim", "qk_head_dim")
    config = {key: value for key, value in config_in(source).items() if key not in newer}
    config |= {"rope_scaling": YARN, "rope_theta": 50, "moe_layer_freq": 1, "num_nextn_predict_layers": 1}
    config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    (source / "config.json").write_text(json.dumps(config))
    report = waypost.convert(source, tmp_path / "megatron", to="torch_dist")
    assert [left.name for left in report.left_behind] == ["model/model.layers.4.*"]
    for name, origin in (("with_config", "megatron"), ("by_args", "megatron/release")):
        waypost.convert(tmp_path / origin, tmp_path / name, to="hf")
        assert_same_logits(logits_of(tmp_path / name), expected)


def test_megatrons_prediction_layers_are_left_behind_by_name(tmp_path):
    def edit(state, _):
        state["model"]["mtp.layers.0.enorm.weight"], state["args"].mtp_num_layers = torch.ones(8), 1

    report = waypost.convert(edited(DEEPSEEK, tmp_path / "in", edit), tmp_path / "out", to="megatron")
    assert [left.name for left in report.left_behind] == ["model/mtp.*"]
    assert "mtp_num_layers" not in loaded(rank_files(tmp_path / "out")[0])["args"]


def test_grouped_experts_beside_a_dense_layer(tmp_path):
    settings = {"tp": 2, "ep": 2, "transformer_engine": True, "grouped_experts": True}
    waypost.convert(DEEPSEEK, tmp_path / "out", to="megatron", to_settings=settings)
    found, local = (loaded(rank_files(root)[-1])["model"] for root in (tmp_path / "out", DEEPSEEK))
    prefix = "decoder.layers.1.mlp.experts"
    assert torch.equal(found[f"{prefix}.linear_fc1.weight2"], local[f"{prefix}.local_experts.2.linear_fc1.weight"])
    assert_same_bits(tensors_of(tmp_path / "out"), tensors_of(DEEPSEEK))


def test_without_args_a_config_or_settings_say_what_the_tensors_do_not(tmp_path):
    waypost.convert(DEEPSEEK, tmp_path / "hf", to="hf")
    bare, known = edited(DEEPSEEK, tmp_path / "bare", lambda state, _: state.pop("args")), {"tp": 2, "pp": 1, "ep": 2}
    with pytest.raises(SpecError, match="--set router_scale=N"):
        waypost.convert(bare, tmp_path / "out", to="hf", settings=known)
    waypost.convert(bare, tmp_path / "out", to="hf", settings=known | {"standard": True}, config=tmp_path / "hf")
    assert_same_logits(logits_of(tmp_path / "out"), megatron_logits(DEEPSEEK.name))


@pytest.mark.parametrize(
    ("source", "args", "cause"),
    [
        (DEEPSEEK, {"moe_router_topk": 3}, "ranks a group by its two best"),
        (DEEPSEEK, {"norm_epsilon": 1e-5}, "epsilon of 1e-6"),
        (DEEPSEEK, {"moe_router_score_function": "softmax"}, "sigmoid"),
        (DEEPSEEK, {"mscale_all_dim": 0.0}, "only one of mscale"),
        (DEEPSEEK, {"rope_type": "rope"}, "although its rope_type is rope"),
        (DEEPSEEK, {"original_max_position_embeddings": None}, "not all recorded"),
        (QWEN, {"moe_router_topk_scaling_factor": 2.0}, "softmax alone"),
        (QWEN, {"moe_expert_capacity_factor": 1.0}, "expert capacity"),
    ],
)
def test_args_that_hugging_face_cannot_express_are_refused(tmp_path, source, args, cause):
    with pytest.raises(UnsupportedError, match=cause):
        waypost.convert(with_args(source, tmp_path / "in", **args), tmp_path / "hf", to="hf")


@pytest.mark.parametrize(
    ("name", "changes", "error", "cause"),
    [
        ("deepseek", {"num_experts_per_tok": 3}, UnsupportedError, "ranks a group by its two best"),
        ("deepseek", {"norm_topk_prob": None}, UnsupportedError, "normalises sigmoid scores"),
        ("deepseek", {"rope_parameters": YARN | {"attention_factor": 1.5}}, UnsupportedError, "attention_factor"),
        (
            "deepseek",
            {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
            UnsupportedError,
            "only rope scaling",
        ),
        ("deepseek", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, UnsupportedError, "code of its own"),
        (
            "deepseek",
            {"first_k_dense_replace": 2},
            MismatchError,
            r"dense_layers is \[0, 1\], and by its tensors \[0\]",
        ),
        ("deepseek", {"qk_rope_head_dim": 4}, MismatchError, "qk_pos_emb_head_dim is 4"),
        ("deepseek", {"n_shared_experts": 1}, MismatchError, "moe_shared_expert_intermediate_size is 4"),
        ("qwen3_moe", {"use_sliding_window": True}, UnsupportedError, "sliding window"),
        ("qwen3_moe", {"mlp_only_layers": [2]}, MismatchError, "dense_layers"),
    ],
)
def test_a_config_that_megatron_cannot_express_or_that_misfits_is_refused(tmp_path, name, changes, error, cause):
    with pytest.raises(error, match=cause):
        waypost.convert(change_config(save_tiny(name, tmp_path / "hf"), **changes), tmp_path / "out", to="megatron")


def test_inexact_accepts_another_epsilon(tmp_path):
    source = change_config(save_tiny("deepseek", tmp_path / "hf"), rms_norm_eps=1e-5)
    waypost.convert(source, tmp_path / "out", to="megatron", settings={"inexact": True})
    assert contents_of(tmp_path / "out").config["norm_epsilon"] == 1e-5
    waypost.convert(tmp_path / "out", tmp_path / "back", to="hf", settings={"inexact": True})
    assert_same_bits(tensors_of(tmp_path / "back"), tensors_of(source))


@pytest.mark.parametrize(
    ("source", "changes", "key"),
    [
        (DEEPSEEK, {"routed_scaling_factor": 1.0}, "routed_scaling_factor"),
        (DEEPSEEK, {"n_group": 1}, "n_group"),
        (DEEPSEEK, {"rope_scaling": None}, "rope_scaling"),
        (DEEPSEEK, {"qk_nope_head_dim": 3}, "qk_nope_head_dim"),
        (DEEPSEEK, {"q_lora_rank": None}, "q_lora_rank"),
        (QWEN, {"norm_topk_prob": True}, "norm_topk_prob"),
        (QWEN, {"mlp_only_layers": []}, "mlp_only_layers"),
    ],
)
def test_a_config_that_disagrees_with_the_checkpoint_is_an_error(tmp_path, source, changes, key):
    waypost.convert(source, tmp_path / "hf", to="hf")
    with pytest.raises(MismatchError, match=key):
        waypost.convert(source, tmp_path / "out", to="hf", config=change_config(tmp_path / "hf", **changes))


def test_a_layer_that_lacks_its_expert_bias_is_refused(tmp_path):
    source = edited(
        DEEPSEEK, tmp_path / "in", lambda state, _: state["model"].pop("decoder.layers.1.mlp.router.expert_bias")
    )
    with pytest.raises(MismatchError, match="moe_router_enable_expert_bias"):
        contents_of(source)


def test_the_command_takes_the_expert_ranks(tmp_path):
    invoke("convert", DEEPSEEK, tmp_path / "out", "--to", "megatron", "--pp", 2, "--ep", 3)
    assert rank_files(tmp_path / "out")[-1].parent.name == "mp_rank_00_001_002"
    assert "hf has no ep" in failure("convert", DEEPSEEK, tmp_path / "hf", "--to", "hf", "--ep", 2, status=2)
