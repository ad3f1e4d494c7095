"""Between Megatron and Hugging Face. The truth is the logits that megatron-core computed."""

import json
import shutil
from itertools import product

import pytest
import transformers

import waypost
from tests.reshard.cases import assert_same_bits, checkpoint_of, expected_of, tensors_of
from tests.reshard.hf_cases import downloaded, randomised
from tests.reshard.megatron_cases import (
    MODELS,
    MORE,
    UNRECORDED,
    assert_comes_back_from_six_ranks,
    assert_same_logits,
    change_config,
    config_in,
    loaded,
    logits_of,
    megatron_logits,
    rank_files,
    save_tiny,
    with_args,
)
from waypost.errors import MismatchError, SpecError, UnsupportedError

CASE = "megatron_tp_pp_per_rank"
SOURCE = checkpoint_of(CASE)
GRID = {"tp": 2, "pp": 2}


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        (CASE, "qwen2"),
        ("megatron_gpt2_interleaved", "gpt2"),
        ("megatron_qk_norm_uneven", "qwen3"),
        ("megatron_experts", "mixtral"),
        ("megatron_experts_torch_dist", "mixtral"),
        ("megatron_qwen3_moe", "qwen3_moe"),
        ("megatron_deepseek", "deepseek_v3"),
        ("megatron_deepseek_torch_dist", "deepseek_v3"),
        ("megatron_deepseek_engine", "deepseek_v3"),
    ],
)
def test_transformers_gives_the_logits_of_megatron(tmp_path, case, kind):
    waypost.convert(
        SOURCE if case == CASE else MORE / case, tmp_path / "hf", to="hf", settings=UNRECORDED if case == CASE else {}
    )
    assert config_in(tmp_path / "hf")["model_type"] == kind
    assert_same_logits(logits_of(tmp_path / "hf"), megatron_logits(case))


def test_the_spec_can_be_given_by_hand_in_both_directions(tmp_path):
    waypost.convert(SOURCE, tmp_path / "hf", to="hf", spec="megatron-llama", settings=UNRECORDED)
    assert_same_logits(logits_of(tmp_path / "hf"), megatron_logits(CASE))
    waypost.convert(tmp_path / "hf", tmp_path / "back", to="megatron", spec="megatron-llama", to_settings=GRID)
    found, expected = tensors_of(tmp_path / "back"), expected_of(CASE)
    embedding = "model/embedding.word_embeddings.weight"
    found[embedding], expected[embedding] = found[embedding][:53], expected[embedding][:53]
    assert_same_bits(found, expected)
    assert loaded(rank_files(tmp_path / "back")[0])["args"].rotary_base == 10000


@pytest.mark.parametrize("name", MODELS)
def test_the_args_alone_bring_a_model_back(tmp_path, name):
    source = save_tiny(name, tmp_path / "hf")
    waypost.convert(source, tmp_path / "megatron", to="megatron", to_settings=GRID)
    waypost.convert(tmp_path / "megatron", tmp_path / "with_config", to="hf")
    assert config_in(tmp_path / "with_config") == config_in(source)
    waypost.convert(tmp_path / "megatron/release", tmp_path / "back", to="hf")
    # Only a config.json can ask for latent attention's rotary rows as halves.
    assert_same_bits(tensors_of(tmp_path / ("with_config" if "halves" in name else "back")), tensors_of(source))
    assert_same_logits(logits_of(tmp_path / "back"), logits_of(source))


def test_mistral_has_a_window_unless_its_config_says_null(tmp_path):
    source = change_config(save_tiny("mistral", tmp_path / "hf"), sliding_window=None)
    waypost.convert(source, tmp_path / "null", to="megatron")
    (source / "config.json").write_text(json.dumps({k: v for k, v in config_in(source).items() if v is not None}))
    waypost.convert(source, tmp_path / "absent", to="megatron")
    windows = [loaded(rank_files(tmp_path / name)[0])["args"].window_size for name in ("null", "absent")]
    assert windows == [None, (4095, 0)]


def test_the_mixtral_fixture_comes_back(tmp_path):
    waypost.convert(checkpoint_of("hf_moe"), tmp_path / "megatron", to="megatron", to_settings={"tp": 2, "ep": 3})
    waypost.convert(tmp_path / "megatron", tmp_path / "back", to="hf")
    assert_same_bits(tensors_of(tmp_path / "back"), expected_of("hf_moe"))


@pytest.mark.timeout(900)  # the first run downloads the model
def test_distilgpt2_goes_to_six_ranks_and_back(tmp_path):
    assert_comes_back_from_six_ranks(downloaded("distilbert/distilgpt2"), tmp_path)
    shutil.rmtree(tmp_path)  # pytest keeps its folders


def test_a_model_of_smollms_shape_goes_to_six_ranks_and_back(tmp_path):
    """Each rank gets one query group. The published weights, which not every mirror has, are in tests/frameworks."""
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    randomised(transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16")).save_pretrained(tmp_path / "hf")
    assert_comes_back_from_six_ranks(tmp_path / "hf", tmp_path, tokenizer_files=())
    shutil.rmtree(tmp_path)


def test_what_the_files_lack_is_asked_for(tmp_path):
    source, needed = checkpoint_of("megatron_tp_torch_dist"), {"heads": 8, "vocab": 53} | UNRECORDED
    with pytest.raises(SpecError, match=r"epsilon=N --set heads=N --set vocab=N --set rope_base=N --set standard=true"):
        waypost.convert(source, tmp_path / "hf", to="hf")
    for spec, name in product((None, "megatron-llama"), needed):
        with pytest.raises(SpecError, match=f"--set {name}="):
            waypost.convert(source, tmp_path / "hf", to="hf", spec=spec, settings=needed | {name: None})
    with pytest.raises(UnsupportedError, match="--set llama3_factor="):
        waypost.convert(source, tmp_path / "hf", to="hf", settings=needed | {"llama3_scaling": True})
    with pytest.raises(UnsupportedError, match="do not fit the shapes"):
        waypost.convert(source, tmp_path / "hf", to="hf", settings=needed | {"groups": 2})
    waypost.convert(source, tmp_path / "hf", to="hf", settings=needed | {"rope_base": 5e5})
    assert (config_in(tmp_path / "hf")["num_key_value_heads"], config_in(tmp_path / "hf")["rope_theta"]) == (4, 5e5)
    # A config.json cannot say how Megatron ordered the rows, or whether it centred the norms.
    with pytest.raises(SpecError, match=r"give --set standard=true"):
        waypost.convert(source, tmp_path / "by_config", to="hf", config=tmp_path / "hf")
    waypost.convert(source, tmp_path / "by_config", to="hf", config=tmp_path / "hf", settings={"standard": True})
    assert_same_bits(tensors_of(tmp_path / "by_config"), tensors_of(tmp_path / "hf"))


@pytest.mark.parametrize(
    ("case", "arg", "name"),
    [
        ("megatron_qk_norm_uneven", "rotary_base", "rope_base"),
        ("megatron_experts", "rotary_base", "rope_base"),
        ("megatron_experts", "norm_epsilon", "epsilon"),
        ("megatron_gpt2_interleaved", "norm_epsilon", "epsilon"),
        ("megatron_gpt2_interleaved", "bias_gelu_fusion", "gelu"),
    ],
)
def test_another_layout_does_not_make_up_an_arg_that_was_lacking(tmp_path, case, arg, name):
    waypost.convert(with_args(MORE / case, tmp_path / "in", **{arg: None}), tmp_path / "again", to="megatron")
    with pytest.raises(SpecError, match=f"give --set {name}="):
        waypost.convert(tmp_path / "again", tmp_path / "hf", to="hf")


@pytest.mark.parametrize("args", [{"vocab_size": None}, {"tokenizer_type": "NullTokenizer"}])
def test_the_padded_vocabulary_is_never_taken_for_the_true_one(tmp_path, args):
    with pytest.raises(SpecError, match=r"give --set vocab=N$"):
        waypost.convert(with_args(SOURCE, tmp_path / "in", **args), tmp_path / "hf", to="hf", settings=UNRECORDED)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"apply_layernorm_1p": True}, "zero-centred"),
        ({"rotary_percent": 0.5}, "rotary_percent"),
        ({"position_embedding_type": "none"}, "not rotary"),
        ({"normalization": "LayerNorm"}, "not RMSNorm"),
        ({"swiglu": False, "quick_geglu": True}, "SwiGLU"),
        ({"softmax_scale": 0.1}, "softmax_scale"),
        ({"apply_residual_connection_post_layernorm": True}, "apply_residual"),
        ({"window_size": (3, 0)}, "sliding window"),
    ],
)
def test_args_that_hugging_face_cannot_express_are_refused(tmp_path, args, cause):
    with pytest.raises(UnsupportedError, match=cause):
        waypost.convert(with_args(SOURCE, tmp_path / "in", **args), tmp_path / "hf", to="hf", settings=UNRECORDED)


@pytest.mark.parametrize(
    "args", [{"moe_router_pre_softmax": True}, {"moe_router_load_balancing_type": "sinkhorn"}], ids=str
)
def test_another_router_than_mixtrals_is_refused(tmp_path, args):
    with pytest.raises(UnsupportedError, match="Mixtral"):
        waypost.convert(with_args(MORE / "megatron_experts", tmp_path / "in", **args), tmp_path / "hf", to="hf")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"model_type": "gemma"}, "gemma model"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
        ("llama", {"hidden_act": "gelu"}, "SwiGLU"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "rope scaling"),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 2}}, "factors 1 and 4"),
        ("llama_biased", {"mlp_bias": False}, "all linear layers or in none"),
        ("qwen2", {"use_sliding_window": True}, "sliding window"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scaled in another way"),
        ("gpt2", {"activation_function": "relu"}, "not GELU"),
    ],
)
def test_configs_that_megatron_cannot_express_are_refused(tmp_path, name, changes, cause):
    with pytest.raises(UnsupportedError, match=cause):
        waypost.convert(change_config(save_tiny(name, tmp_path / "hf"), **changes), tmp_path / "out", to="megatron")


def test_the_spec_given_by_hand_refuses_gemma_too(tmp_path):
    source = change_config(save_tiny("llama", tmp_path / "hf"), model_type="gemma")
    with pytest.raises(UnsupportedError, match="none of llama"):
        waypost.convert(source, tmp_path / "out", to="megatron", spec="megatron-llama")


@pytest.mark.parametrize("spec", [None, "megatron-llama"])
@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"num_attention_heads": 4}, "num_attention_heads"),
        ({"rms_norm_eps": 1e-6}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "rope_theta"),
        ({"rope_parameters": {"rope_theta": 50, "rope_type": "linear", "factor": 2}}, "rope_scaling"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"model_type": "gpt2"}, "gpt2"),
    ],
)
def test_a_config_that_disagrees_is_an_error(tmp_path, changes, key, spec):
    source = save_tiny("llama", tmp_path / "hf")
    waypost.convert(source, tmp_path / "megatron", to="megatron")
    with pytest.raises(MismatchError if key != "gpt2" or not spec else UnsupportedError, match=f"{key}|model_type"):
        waypost.convert(
            tmp_path / "megatron", tmp_path / "back", to="hf", config=change_config(source, **changes), spec=spec
        )
