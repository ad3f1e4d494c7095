"""`convert --to hf` and `--to peft` of a state with `pretrained_state`, against transformers and peft themselves."""

import json
import subprocess
import sys
from copy import deepcopy

import bitsandbytes
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torchao import quantization

import waypost
from tests.integrations.tiny_models import gpt2, llama, logits_of, tokenizer
from waypost.integrations.pretrained import pretrained_state
from waypost.reshard.model import tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """Even these weights are then merged in many pieces."""
    monkeypatch.setattr(tensors, "SLAB_BYTES", 12000)


def save(folder, model, processor=None, **others):
    state = {"model": model, **others}
    waypost.save(folder / "run", state | pretrained_state(state, processor), step=3)
    return folder / "run"


def trained(model):
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def with_lora(base, **settings):
    return trained(peft.get_peft_model(base, peft.LoraConfig(**({"r": 4, "lora_alpha": 12} | settings))))


def loaded(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def on_disk(folder, base, **options):
    base.save_pretrained(folder / "base")
    return type(base).from_pretrained(folder / "base", **options)


def bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=64, **sizes))


def vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))


def llava():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    return transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(vision_config=vision, text_config=llama().config, image_token_index=63)
    )


def mixtral():
    return llama(transformers.MixtralForCausalLM, num_local_experts=3)


def tied():
    return llama(tie_word_embeddings=True)


@pytest.mark.parametrize("make", [llama, tied, gpt2, bert, llava, mixtral])
def test_a_model_loads_with_its_config_and_tokenizer(tmp_path, make):
    model = make()
    if model.can_generate():
        model.generation_config.max_length = 77
    waypost.convert(save(tmp_path, model, tokenizer()), tmp_path / "out", to="hf")
    back = loaded(type(model), tmp_path / "out")
    torch.testing.assert_close(back.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert len(list(back.parameters())) == len(list(model.parameters()))
    assert not model.can_generate() or back.generation_config.max_length == 77
    words = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert words("w5 w9")["input_ids"] == [5, 9] and words.chat_template == tokenizer().chat_template


def test_a_model_inside_a_module_is_exported_with_the_tokenizer_beside_its_base(tmp_path):
    tokenizer().save_pretrained(tmp_path / "base")
    parts = {"teacher": gpt2().requires_grad_(False), "student": with_lora(on_disk(tmp_path, llama()))}
    root = save(tmp_path, torch.compile(nn.ModuleDict(parts)))
    report = waypost.convert(root, tmp_path / "out", to="hf")
    assert "model/teacher." in report.left_behind[0].name
    expected = logits_of(parts["student"])
    torch.testing.assert_close(logits_of(loaded(transformers.AutoModelForCausalLM, tmp_path / "out")), expected)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("w5")["input_ids"] == [5]
    waypost.convert(root, tmp_path / "adapter", to="peft")
    assert torch.equal(logits_of(peft.AutoPeftModel.from_pretrained(tmp_path / "adapter")), expected)


EVERYWHERE = ["q_proj", "down_proj", "embed_tokens", "lm_head"]
LORAS = {
    "plain": (llama, {"task_type": "CAUSAL_LM"}),
    "patterns": (llama, {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}}),
    "embeddings": (llama, {"target_modules": EVERYWHERE}),
    "dora": (llama, {"target_modules": EVERYWHERE, "use_dora": True}),
    "bfloat16": (lambda: llama().bfloat16(), {"target_modules": EVERYWHERE}),
    "bfloat16 dora": (lambda: llama().bfloat16(), {"use_dora": True}),
    "fan in": (gpt2, {"target_modules": ["c_attn", "c_fc"], "bias": "all", "lora_bias": True}),
    "fan in dora": (gpt2, {"target_modules": ["c_attn", "c_fc"], "use_dora": True}),
    "saved head": (tied, {"modules_to_save": ["lm_head", "norm"]}),
    "saved tie": (tied, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": (tied, {"trainable_token_indices": [9, 2]}),
    "classifier": (lambda: llama(transformers.LlamaForSequenceClassification), {"task_type": "SEQ_CLS"}),
    "convolution": (vit, {"target_modules": ["projection"], "use_dora": True}),
    "experts": (mixtral, {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
}


def settings_in(folder):
    settings = json.loads((folder / "adapter_config.json").read_text())
    return {key: sorted(value) if key.startswith("target_") and value else value for key, value in settings.items()}


def assert_as_peft_saves(model, folder):
    model.save_pretrained(folder / "stock")
    for path in (folder / "stock").rglob("adapter_config.json"):
        theirs, ours = path.parent, folder / "adapter" / path.parent.relative_to(folder / "stock")
        files = [load_file(one / "adapter_model.safetensors") for one in (ours, theirs)]
        torch.testing.assert_close(*files, rtol=0, atol=0)
        assert settings_in(ours) == settings_in(theirs)


@pytest.mark.parametrize("name", LORAS)
def test_lora_is_saved_and_merged_as_peft_does(tmp_path, name):
    make, settings = LORAS[name]
    base = on_disk(tmp_path, make())
    model = with_lora(base, **settings)
    root = save(tmp_path, model)
    waypost.convert(root, tmp_path / "adapter", to="peft")
    assert_as_peft_saves(model, tmp_path)
    report = waypost.convert(root, tmp_path / "out", to="hf")
    assert not [left for left in report.left_behind if left.name.startswith("model")]
    back, merged = loaded(type(base), tmp_path / "out"), model.merge_and_unload()
    # A product may differ in its last bit, and in bfloat16 that can tip a rounding.
    tolerance = {"rtol": 2**-7 if "bfloat16" in name else 1e-5, "atol": 1e-7}
    torch.testing.assert_close(back.state_dict(), merged.state_dict(), **tolerance)
    if "bfloat16" in name:
        pairs = zip(back.parameters(), merged.parameters(), strict=True)
        assert sum((ours != theirs).sum() for ours, theirs in pairs) < 5


@pytest.mark.parametrize("shares", [False, True])
def test_lora_on_one_of_two_tied_weights_computes_what_was_trained(tmp_path, shares):
    # merge_and_unload adds the update to both, and warns of that.
    model = with_lora(tied(), target_modules=["embed_tokens"], ensure_weight_tying=shares)
    waypost.convert(save(tmp_path, model), tmp_path / "out", to="hf")
    torch.testing.assert_close(logits_of(loaded(transformers.LlamaForCausalLM, tmp_path / "out")), logits_of(model))


def test_every_adapter_is_written_and_the_active_one_is_merged(tmp_path):
    base = on_disk(tmp_path, llama())
    base.resize_token_embeddings(70)
    model = with_lora(base)
    other = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    other.base_model_name_or_path = base.name_or_path
    model.add_adapter("other", other)
    model.set_adapter("other")
    root = save(tmp_path, model, tokenizer(70))
    for overwrite in (False, True):
        waypost.convert(root, tmp_path / "adapter", to="peft", overwrite=overwrite)
    assert_as_peft_saves(model, tmp_path)
    report = waypost.convert(root, tmp_path / "out", to="hf", dtype="float64")
    assert "lora_A.default" in report.left_behind[0].name
    back = loaded(transformers.LlamaForCausalLM, tmp_path / "out")
    assert back.dtype == torch.float64
    torch.testing.assert_close(logits_of(back).float(), logits_of(model))


def test_an_adapter_that_transformers_added_is_exported(tmp_path):
    model = on_disk(tmp_path, llama())
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))
    root = save(tmp_path, model)
    for to in ("peft", "hf"):
        waypost.convert(root, tmp_path / to, to=to)
        back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / to)
        torch.testing.assert_close(logits_of(back), logits_of(model))


@pytest.mark.parametrize(
    ("config", "why"),
    [
        (peft.IA3Config(), "IA3"),
        (peft.LoKrConfig(target_modules=["q_proj"]), "LOKR"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PROMPT_TUNING"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PREFIX_TUNING"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3]), "ALoraLinearVariant"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name_and_is_still_an_adapter(tmp_path, config, why):
    model = trained(peft.get_peft_model(on_disk(tmp_path, llama()), deepcopy(config)))
    root = save(tmp_path, model)
    with pytest.raises(waypost.UnsupportedError, match=f"{why}.*--to peft"):
        waypost.convert(root, tmp_path / "out", to="hf")
    waypost.convert(root, tmp_path / "adapter", to="peft")
    assert_as_peft_saves(model, tmp_path)


def test_an_adapter_that_would_lose_something_is_refused(tmp_path):
    encoder = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=4)
    model = with_lora(llama())
    model.base_model.model.model.norm.requires_grad_()
    optimizer = torch.optim.Adam(model.parameters())
    model(input_ids=torch.ones(1, 4, dtype=torch.long)).logits.sum().backward()
    optimizer.step()
    waypost.save(tmp_path / "bare", {"model": model})
    for root, to, why in [
        (save(tmp_path / "a", model, optimizer=optimizer), "peft", r"also trained .*norm\.weight"),
        (save(tmp_path / "b", peft.get_peft_model(llama(), encoder)), "peft", "P_TUNING"),
        (save(tmp_path / "c", llama()), "peft", "no PEFT adapter"),
        (tmp_path / "bare", "peft", "pretrained_state"),
        (tmp_path / "bare", "hf", "pretrained_state"),
    ]:
        with pytest.raises(waypost.UnsupportedError, match=why):
            waypost.convert(root, tmp_path / "out", to=to)
    waypost.convert(tmp_path / "a/run", tmp_path / "out", to="peft", only="model")


QUANTISED = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
}


@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_base_is_dequantised_and_merged(tmp_path, name):
    config = transformers.BitsAndBytesConfig(**QUANTISED[name])
    model = with_lora(on_disk(tmp_path, llama(hidden_size=64), quantization_config=config, device_map="cpu"))
    floats = llama(hidden_size=64)
    for key, layer in model.base_model.model.named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit | bitsandbytes.nn.Linear8bitLt):
            weight = peft.utils.integrations.dequantize_module_weight(layer)
            floats.get_submodule(key.removesuffix(".base_layer")).weight.data = weight.float()
    root = save(tmp_path, model)
    waypost.convert(root, tmp_path / "adapter", to="peft")
    assert_as_peft_saves(model, tmp_path)
    waypost.convert(root, tmp_path / "out", to="hf")
    merged = peft.PeftModel.from_pretrained(floats, tmp_path / "stock").merge_and_unload()
    back = loaded(transformers.LlamaForCausalLM, tmp_path / "out")
    torch.testing.assert_close(back.state_dict(), merged.state_dict())


def test_the_command_needs_no_framework_and_replaces_only_its_own_files(tmp_path):
    root, out = save(tmp_path, with_lora(llama()), tokenizer()), tmp_path / "out"
    script = "import sys; sys.modules.update(torch=None, transformers=None, peft=None); import waypost.cli.__main__"

    def convert(to, *options):
        command = [sys.executable, "-c", script, "convert", root, out, "--to", to, "--json", *options]
        return json.loads(subprocess.check_output(command))

    assert "adapter_model.safetensors" in convert("peft", "--dry-run")["files"] and not out.exists()
    waypost.convert(root, out, to="peft")
    (out / "checkpoint-1").mkdir()
    for path in ("notes.txt", "checkpoint-1/adapter_config.json"):
        (out / path).write_text("kept")
    assert convert("hf", "--overwrite")["step"] == 3
    assert [path.relative_to(out).as_posix() for path in out.rglob("adapter*")] == ["checkpoint-1/adapter_config.json"]
    assert (out / "notes.txt").exists() and (out / "config.json").exists()


@pytest.mark.parametrize("adapted", [False, True])
def test_torchaos_weights_are_dequantised(tmp_path, adapted):
    base, floats = llama(), llama()
    configs = {
        "q_proj": quantization.Int8WeightOnlyConfig(version=2),
        "v_proj": quantization.Float8WeightOnlyConfig(),
        "down_proj": quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(16)),
    }
    for end, config in configs.items():
        quantization.quantize_(base, config, lambda _, name, end=end: name.endswith(end))
    for name, weight in base.named_parameters():
        floats.get_parameter(name).data = weight.dequantize() if hasattr(weight, "qdata") else weight.data
    model = with_lora(base) if adapted else base
    waypost.convert(save(tmp_path, model), tmp_path / "out", to="hf")
    if adapted:
        waypost.convert(tmp_path / "run", tmp_path / "adapter", to="peft")
        floats = peft.PeftModel.from_pretrained(floats, tmp_path / "adapter").merge_and_unload()
    else:
        with pytest.raises(waypost.UnsupportedError, match=r"q_proj\.weight is a Int8Tensor"):
            waypost.convert(tmp_path / "run", tmp_path / "state", to="accelerate")
    torch.testing.assert_close(loaded(type(base), tmp_path / "out").state_dict(), floats.state_dict())


def test_an_export_from_s3_to_s3_replaces_an_older_one(tmp_path, s3_root, s3_server):
    model = with_lora(on_disk(tmp_path, llama()))
    waypost.convert(save(tmp_path, model, tokenizer()), f"{s3_root}/run", to="sharded")
    for to in ("hf", "accelerate", "peft"):
        waypost.convert(f"{s3_root}/run", f"{s3_root}/out", to=to, overwrite=True)
    for key in s3_server.keys(f"{s3_root}/out"):
        (path := tmp_path / "out" / key).parent.mkdir(parents=True, exist_ok=True)
        place = {"Bucket": s3_server.bucket, "Key": s3_server.key_of(f"{s3_root}/out/{key}")}
        path.write_bytes(s3_server.client.get_object(**place)["Body"].read())
    assert not {"config.json", "model.safetensors", "pytorch_model.bin"} & {*s3_server.keys(f"{s3_root}/out")}
    assert torch.equal(logits_of(peft.AutoPeftModel.from_pretrained(tmp_path / "out")), logits_of(model))
