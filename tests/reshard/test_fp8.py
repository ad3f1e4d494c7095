"""Widening block-scaled FP8. The truth is transformers' own dequantisation, and torch's where that refuses a shape."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import waypost
from tests.reshard.cases import assert_same_bits, tensors_of
from tests.reshard.megatron_cases import change_config, config_in, save_tiny
from waypost.errors import CorruptError, MismatchError, UnsupportedError

WEIGHT = "model.layers.1.mlp.experts.2.up_proj.weight"


def spread(scales, block, shape):
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def quantised(folder, name="deepseek", block=(3, 5), scale_dtype=torch.float32):
    """A folder as DeepSeek-V3 is published, and its weights as torch widens them to float32."""
    stored = load_file(save_tiny(name, folder) / "model.safetensors")
    widened, generator = dict(stored), torch.Generator().manual_seed(1)
    for key in [key for key in stored if "_proj" in key]:
        shape = stored[key].shape
        scales = torch.rand(-(-shape[0] // block[0]), -(-shape[1] // block[1]), generator=generator) / 100 + 0.004
        scales = stored[f"{key}_scale_inv"] = scales.to(scale_dtype)
        stored[key] = (stored[key] / spread(scales, block, shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        widened[key] = stored[key].float() * spread(scales, block, shape)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    about = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    return change_config(folder, quantization_config=about), widened


@pytest.mark.parametrize(("name", "block"), [("deepseek", (4, 2)), ("qwen3_moe", (2, 4))])
def test_the_bits_are_those_that_transformers_dequantises(tmp_path, name, block):
    source, _ = quantised(tmp_path / "fp8", name, block)
    waypost.convert(source, tmp_path / "wide", to="hf", dtype="bfloat16")
    load, widen = transformers.AutoModelForCausalLM.from_pretrained, transformers.FineGrainedFP8Config(dequantize=True)
    expected = load(source, dtype=torch.bfloat16, quantization_config=widen).state_dict()
    assert_same_bits(load(tmp_path / "wide").state_dict(), expected)
    assert "quantization_config" not in config_in(tmp_path / "wide")


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_blocks_that_are_cut_short(tmp_path, dtype, scale_dtype):
    source, widened = quantised(tmp_path / "fp8", scale_dtype=scale_dtype)
    waypost.convert(source, tmp_path / "wide", to="hf", dtype=dtype)
    found = load_file(tmp_path / "wide/model.safetensors")
    assert found.keys() == widened.keys()
    assert_same_bits(found, {key: one.to(getattr(torch, dtype)) for key, one in widened.items() if "_proj" in key})


@pytest.mark.parametrize(
    ("to", "options"),
    [
        ("megatron", {"to_settings": {"tp": 2, "ep": 2}}),
        ("torch_dist", {}),
        ("sharded", {"mesh": "2x3"}),
        ("dcp", {"mesh": "3x2"}),
    ],
)
def test_any_target_gets_what_it_would_from_the_floats(tmp_path, to, options):
    source, widened = quantised(tmp_path / "fp8")
    save_file(widened, save_tiny("deepseek", tmp_path / "floats") / "model.safetensors")
    waypost.convert(tmp_path / "floats", tmp_path / "expected", to=to, dtype="bfloat16", **options)
    waypost.convert(source, tmp_path / "copy", to="zarr")
    for at, origin in enumerate((source, tmp_path / "copy")):
        waypost.convert(origin, out := tmp_path / f"out{at}", to=to, dtype="bfloat16", **options)
        waypost.convert(out, back := tmp_path / f"back{at}", to="hf")
        waypost.convert(tmp_path / "expected", expected := tmp_path / f"expected{at}", to="hf")
        assert tensors_of(back).keys() == tensors_of(expected).keys()
        assert_same_bits(tensors_of(back), tensors_of(expected))
        assert "quantization_config" not in config_in(out / "huggingface")


@pytest.mark.parametrize("strict", [True, False])
def test_a_model_of_floats_is_filled_with_the_scaled_weights(tmp_path, strict):
    source, widened = quantised(tmp_path / "fp8", "qwen3_moe")
    save_file(widened, save_tiny("qwen3_moe", tmp_path / "wide") / "model.safetensors", {"format": "pt"})
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "wide", dtype=torch.bfloat16)
    model = transformers.AutoModelForCausalLM.from_config(expected.config)
    waypost.load(source, into={"model": model}, cast=True, strict=strict)
    assert_same_bits(model.state_dict(), expected.state_dict())


def test_a_weight_of_many_slabs(tmp_path):
    codes = torch.randint(0, 127, (1100, 1300), dtype=torch.uint8).view(torch.float8_e4m3fn)
    save_file({"a.weight": codes, "a.weight_scale_inv": (scales := torch.rand(9, 11))}, tmp_path / "model.safetensors")
    about = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "quantization_config": about}))
    waypost.convert(tmp_path, out := tmp_path.with_name(f"{tmp_path.name}-out"), to="zarr", dtype="bfloat16")
    expected = codes.float() * spread(scales, (128, 128), codes.shape)
    assert_same_bits(tensors_of(out), {"model/a.weight": expected.bfloat16()})


def test_without_the_request_codes_and_scales_stay_together(tmp_path):
    source, _ = quantised(tmp_path / "fp8")
    waypost.convert(source, tmp_path / "copy", to="hf")
    assert_same_bits(load_file(tmp_path / "copy/model.safetensors"), load_file(source / "model.safetensors"))
    assert config_in(tmp_path / "copy") == config_in(source)
    for options in ({"to": "megatron"}, {"to": "torch_dist"}, {"to": "hf", "dtype": "float8_e5m2"}):
        with pytest.raises(UnsupportedError, match=r"widen it with --dtype bfloat16$"):
            waypost.convert(source, tmp_path / "out", **options)
    waypost.convert(source, bare := tmp_path / "bare.pt", to="torch")
    with pytest.raises(UnsupportedError, match="a --config that has its quantization_config"):
        waypost.convert(bare, tmp_path / "out", to="zarr", dtype="bfloat16")
    with pytest.raises(MismatchError, match="has no quantization_config"):
        waypost.convert(bare, tmp_path / "out", to="hf", config=save_tiny("deepseek", tmp_path / "floats"))


def test_floats_that_come_with_the_config_of_an_fp8_model_are_not_called_quantised(tmp_path):
    source, _ = quantised(tmp_path / "fp8")
    waypost.convert(source, tmp_path / "megatron", to="megatron", dtype="bfloat16")
    waypost.convert(tmp_path / "megatron", tmp_path / "back", to="hf", config=source)
    assert config_in(tmp_path / "back").keys() == config_in(source).keys() - {"quantization_config"}


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({f"{WEIGHT}_scale_inv": None}, CorruptError, f"{WEIGHT} in FP8 with no weight_scale_inv"),
        ({WEIGHT: None}, CorruptError, "lacks the weight that it scales"),
        ({f"{WEIGHT}_scale_inv": torch.ones(4, 2)}, MismatchError, r"should have the shape \[2, 4\]"),
        ({WEIGHT: torch.ones(4, 16, dtype=torch.int8)}, UnsupportedError, "only FP8 matrices"),
        ({f"{WEIGHT}_scale_inv": torch.full((2, 4), 1e5)}, MismatchError, "too large for float16"),
    ],
)
def test_scales_that_do_not_fit_are_refused(tmp_path, changes, error, cause):
    file = quantised(tmp_path / "fp8")[0] / "model.safetensors"
    save_file({key: one for key, one in (load_file(file) | changes).items() if one is not None}, file)
    with pytest.raises(error, match=cause):
        waypost.convert(tmp_path / "fp8", tmp_path / "out", to="hf", dtype="float16")
