"""The real megatron-core strictly loads each rank that waypost writes, and computes what transformers does."""

from argparse import Namespace

import pytest
import torch

import waypost
from tests.frameworks.megatron_fixtures import CASES
from tests.frameworks.megatron_ranks import load_and_run, make_and_save
from tests.ranks import run_ranks
from tests.reshard.hf_cases import downloaded
from tests.reshard.megatron_cases import (
    MODELS,
    MORE,
    TOKENS,
    assert_comes_back_from_six_ranks,
    assert_same_logits,
    logits_of,
    megatron_logits,
    save_tiny,
)

GRID, ENGINE, LOCAL = {"tp": 2, "pp": 2}, {"transformer_engine": True}, {"transformer_engine": False}
EXPORTS = {name: (name, GRID) for name in MODELS} | {
    "interleaved_pipeline": ("qwen2", GRID | {"vp": 2}),
    "uneven_stages": ("llama", GRID | {"layers_per_stage": [3, 1]}),
    "uneven_and_interleaved": ("llama", GRID | {"vp": 2, "layers_per_stage": [0, 2, 1, 1]}),
    "more_ranks_than_groups": ("qwen2", {"tp": 4}),
    "four_stages": ("gpt2", {"pp": 4}),
    "interleaved_rotary": ("qwen3", GRID | {"interleaved": True}),
    "experts_and_tp": ("mixtral", {"tp": 2, "ep": 2}),
    "experts_and_pp": ("mixtral", {"pp": 2, "ep": 2}),
    "qwen3_moe_experts_and_tp": ("qwen3_moe", {"tp": 2, "ep": 2}),
    "qwen3_moe_engine": ("qwen3_moe_dense_layers", {"pp": 2, "ep": 2} | ENGINE),
    "deepseek_experts_and_tp": ("deepseek", {"tp": 2, "ep": 2}),
    "deepseek_four_expert_ranks": ("deepseek_halves", {"ep": 4}),
    "deepseek_four_tp_ranks": ("deepseek_plain_queries", {"tp": 4}),
    "deepseek_interleaved": ("deepseek", {"pp": 2, "vp": 2, "ep": 2}),
    "deepseek_uneven": ("deepseek", GRID | {"layers_per_stage": [1, 3]}),
    "deepseek_engine": ("deepseek", GRID | ENGINE),
    "deepseek_plain_queries_engine": ("deepseek_plain_queries", {"tp": 2, "ep": 2} | ENGINE),
}
TORCH_DIST = {name: (name, {}) for name in MODELS} | {
    f"{name}_{variant}": (name, settings)
    for variant, settings in {"engine": ENGINE, "not_stacked": {"stacked_layers": False}}.items()
    for name in ("qwen3", "qwen3_moe", "qwen3_moe_dense_layers", "deepseek", "deepseek_plain_queries")
}
TP, PP, EP = (f"{axis}_model_parallel_size" for axis in ("tensor", "pipeline", "expert"))
DENSE_LAYOUTS = [((TP, 2), (PP, 2)), ((PP, 4),), ((PP, 2), ("virtual_pipeline_model_parallel_size", 2))]
EXPERT_LAYOUTS = [((TP, 2), (PP, 2), ("expert_tensor_parallel_size", 2)), ((TP, 2), (EP, 4)), ((PP, 2), (EP, 2))]
RESHARDS = {
    "megatron_gpt2_interleaved": {"pp": 4},
    "megatron_qk_norm_uneven": {"tp": 1},
    "megatron_experts_torch_dist": {"ep": 4},
    "megatron_deepseek": {"pp": 2} | ENGINE,
    "megatron_deepseek_engine": {"tp": 2, "ep": 2},
    "megatron_deepseek_torch_dist": {"tp": 2, "pp": 2},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("megatron")


@pytest.fixture(scope="module")
def computed(folder):
    """One set of ranks serves all, since importing Megatron takes longer than the rest."""
    for name in MODELS:
        save_tiny(name, folder / "hf" / name)
    for case, (name, settings) in EXPORTS.items():
        waypost.convert(folder / "hf" / name, folder / case, to="megatron", to_settings=LOCAL | settings)
    for case, settings in RESHARDS.items():
        waypost.convert(MORE / case, folder / case, to="megatron", to_settings=LOCAL | settings)
    roots = {case: str(folder / case) for case in [*EXPORTS, *RESHARDS]}
    for case, (name, settings) in TORCH_DIST.items():
        root = folder / "dist" / case
        waypost.convert(folder / "hf" / name, root, to="torch_dist", to_settings=LOCAL | settings)
        layouts = EXPERT_LAYOUTS if "num_experts_per_tok" in MODELS[name][1] else DENSE_LAYOUTS
        roots |= {(case, at): (str(root), *layout) for at, layout in enumerate(layouts)}
    logits = run_ranks(4, load_and_run, list(roots.values()), TOKENS, timeout=280)[-1]
    return {case: logits[root][..., :53] for case, root in roots.items()}


@pytest.mark.parametrize("case", EXPORTS)
def test_an_export_gives_the_logits_of_transformers(folder, computed, case):
    assert_same_logits(computed[case], logits_of(folder / "hf" / EXPORTS[case][0]))


@pytest.mark.parametrize("layout", range(3))
@pytest.mark.parametrize("case", TORCH_DIST)
def test_one_torch_dist_loads_at_any_layout(folder, computed, case, layout):
    assert_same_logits(computed[case, layout], logits_of(folder / "hf" / TORCH_DIST[case][0]))


@pytest.mark.parametrize("case", RESHARDS)
def test_another_layout_gives_the_logits_of_the_first(computed, case):
    assert_same_logits(computed[case], megatron_logits(case))


def make_reshard_and_run(rank, cases, folder):
    first = make_and_save(rank, cases, folder, TOKENS)
    torch.distributed.barrier()
    roots = [f"{folder}/{case}_{at}" for case in cases for at in range(2)]
    for case in cases if rank == 0 else ():
        for at, settings in enumerate([{"ep": 4}, {"tp": 2, "pp": 2}]):
            waypost.convert(f"{folder}/{case}", f"{folder}/{case}_{at}", to="megatron", to_settings=settings)
    torch.distributed.barrier()
    return first, load_and_run(rank, roots, TOKENS)


def test_shared_experts_and_experts_in_some_layers(tmp_path):
    own = {"num_layers": 4, "moe_layer_freq": [0, 1, 1, 0], "moe_ffn_hidden_size": 4}
    shared = {"moe_shared_expert_intermediate_size": 10, "moe_shared_expert_gate": True}
    cases = {
        f"{name}_{kind}": Namespace(**vars(CASES["megatron_experts"]) | args | {"ckpt_format": kind})
        for name, args in {"shared": shared, "both": own | shared}.items()
        for kind in ("torch", "torch_dist")
    }
    first, later = run_ranks(4, make_reshard_and_run, cases, str(tmp_path), timeout=280)[-1]
    for case in cases:
        for at in range(2):
            assert_same_logits(later[f"{tmp_path}/{case}_{at}"][..., :53], first[case][..., :53])


def test_transformers_gives_the_logits_of_what_megatron_saved(tmp_path):
    engine, stages = {"transformer_impl": "transformer_engine"}, {PP: 2, EP: 1, "num_layers": 4}
    alike = stages | {"moe_layer_freq": 1}
    unscaled = {"rope_type": "rope", "rotary_scaling_factor": 1.0, "q_lora_rank": None}
    variants = {
        "qwen3_alike": ("megatron_qwen3_moe", alike | {"moe_router_pre_softmax": False}),
        "qwen3_engine": ("megatron_qwen3_moe", engine | {EP: 2}),
        "alike": ("megatron_deepseek", alike | {"moe_router_num_groups": None, "moe_router_group_topk": None}),
        "unscaled_engine": ("megatron_deepseek", unscaled | engine),
        "engine": ("megatron_deepseek", stages | engine | {"moe_layer_freq": [0, 0, 1, 1]}),
        "prediction": ("megatron_deepseek", stages | {"moe_layer_freq": [0, 1, 1, 1], "mtp_num_layers": 1}),
    }
    cases = {
        f"{name}_{kind}": Namespace(**vars(CASES[like]) | args | {"ckpt_format": kind})
        for name, (like, args) in variants.items()
        for kind in ("torch", "torch_dist")
    }
    for case, logits in run_ranks(4, make_and_save, cases, str(tmp_path), TOKENS, timeout=280)[-1].items():
        report = waypost.convert(tmp_path / case, tmp_path / "hf" / case, to="hf")
        assert ("model/mtp.*" in [left.name for left in report.left_behind]) == case.startswith("prediction")
        assert_same_logits(logits_of(tmp_path / "hf" / case), logits[..., :53])


@pytest.mark.timeout(900)  # the first run downloads the model
@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model_runs_on_six_ranks_and_comes_back(tmp_path, model):
    source, tokens = downloaded(model), torch.tensor([[1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47]])
    assert_comes_back_from_six_ranks(source, tmp_path)
    waypost.convert(source, tmp_path / "torch_dist", to="torch_dist")
    expected = logits_of(source, tokens)
    rows = -(-expected.shape[-1] // 384) * 384
    roots = [tmp_path / "megatron", (tmp_path / "torch_dist", (TP, 3), (PP, 2), ("padded_vocab_size", rows))]
    for logits in run_ranks(6, load_and_run, roots, tokens, timeout=280)[-1].values():
        assert_same_logits(logits[..., : expected.shape[-1]], expected)
