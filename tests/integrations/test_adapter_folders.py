"""The folders that peft writes, as a source and as the settings of a checkpoint, against peft itself."""

import json
import os
import shutil
import subprocess
import sys
from copy import deepcopy
from functools import partial

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchao import quantization

import waypost
from tests.integrations.sharded_engines import set_up_deepspeed, zero_config
from tests.integrations.test_export_models import (
    LORAS,
    assert_as_peft_saves,
    bert,
    llava,
    loaded,
    mixtral,
    on_disk,
    save,
    small_slabs,  # noqa: F401
    tied,
    trained,
    with_lora,
)
from tests.integrations.tiny_models import gpt2, llama, logits_of, tokenizer
from tests.ranks import run_ranks
from waypost.reshard.execute.run import ConversionRun

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def square_experts():
    return llama(transformers.MixtralForCausalLM, num_local_experts=3, intermediate_size=16)


def gpt_oss():
    return llama(transformers.GptOssForCausalLM, num_local_experts=3, num_experts_per_tok=2, intermediate_size=32)


EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["down_proj", "gate_up_proj"]}
CASES = LORAS | {
    "square Conv1D": (lambda: gpt2(tie_word_embeddings=False), {"target_modules": ["c_proj", "lm_head"]}),
    "router": (mixtral, {"target_modules": "all-linear"}),
    "square experts": (square_experts, EXPERTS),
    "transposed experts": (gpt_oss, EXPERTS),
    "tokens by layer": (llama, {"trainable_token_indices": {"lm_head": [1], "embed_tokens": [7, 3]}}),
    "renamed": (llava, {"target_modules": r".*language_model.*\.(q|v)_proj", "bias": "lora_only"}),
}


def saved(folder, make=llama, **settings):
    model = with_lora(on_disk(folder, make()), **settings)
    model.save_pretrained(folder / "saved")
    return model


def merged_by_peft(folder, kind, **options):
    return peft.PeftModel.from_pretrained(kind.from_pretrained(folder / "base", **options), folder / "saved")


def assert_merged(folder, truth):
    merged = truth.merge_and_unload()
    back = loaded(type(merged), folder / "out")
    # A product may differ in its last bit, and in bfloat16 that can tip a rounding.
    rtol = 2**-7 if merged.dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(back.state_dict(), merged.state_dict(), rtol=rtol, atol=1e-7)
    return back


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("name", CASES)
def test_a_folder_is_merged_loaded_and_copied_as_peft_does(tmp_path, name):
    make, settings = CASES[name]
    model = saved(tmp_path, make, **settings)
    kind = type(model.get_base_model())
    waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    assert_merged(tmp_path, merged_by_peft(tmp_path, kind))

    fresh = with_lora(kind.from_pretrained(tmp_path / "base"), **settings)
    waypost.load(tmp_path / "saved", into={"model": fresh})
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)

    waypost.convert(tmp_path / "saved", tmp_path / "sharded", to="sharded", mesh=2)
    waypost.convert(tmp_path / "sharded", tmp_path / "adapter", to="peft")
    assert_as_peft_saves(model, tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_with_no_settings_takes_them_from_a_folder(tmp_path, name):
    make, settings = CASES[name]
    model = saved(tmp_path, make, **settings)
    (tmp_path / "saved/adapter_model.safetensors").unlink()
    waypost.save(tmp_path / "run", {"model": model})
    waypost.convert(tmp_path / "run", tmp_path / "adapter", to="peft", config=tmp_path / "saved")
    assert_as_peft_saves(model, tmp_path)
    waypost.convert(tmp_path / "run", tmp_path / "out", to="hf", config=tmp_path / "saved")
    assert_merged(tmp_path, model)


def trainable(model):
    return {name: one.detach() for name, one in model.named_parameters() if one.requires_grad}


CHECKPOINTS = {
    "torch.save": lambda model, path: torch.save(model.state_dict(), path),
    "DCP": lambda model, path: dcp.save({"model": model.state_dict()}, checkpoint_id=path),
    "in a module": lambda model, path: torch.save({"state_dict": nn.ModuleDict({"net": model}).state_dict()}, path),
    "only what is trained": lambda model, path: torch.save(trainable(model), path),
    "peft's keys": lambda model, path: torch.save(peft.get_peft_model_state_dict(model), path),
}


@pytest.mark.parametrize("how", CHECKPOINTS)
def test_any_checkpoint_of_a_peft_model_is_exported(tmp_path, how):
    model = saved(tmp_path, tied, target_modules=["q_proj", "up_proj"], modules_to_save=["norm"], use_dora=True)
    CHECKPOINTS[how](model, tmp_path / "run")
    waypost.convert(tmp_path / "run", tmp_path / "adapter", to="peft", config=tmp_path / "saved")
    assert_as_peft_saves(model, tmp_path)
    waypost.convert(tmp_path / "run", tmp_path / "out", to="hf", config=tmp_path / "saved")
    assert assert_merged(tmp_path, model).config.tie_word_embeddings


@pytest.mark.parametrize("how", ["folder", "DCP"])
@pytest.mark.parametrize("shares", [False, True])
def test_lora_on_one_of_two_tied_weights_computes_what_was_trained(tmp_path, shares, how):
    model, config = saved(tmp_path, tied, target_modules=["embed_tokens"], ensure_weight_tying=shares), None
    if how == "DCP":
        CHECKPOINTS[how](model, tmp_path / "run")
        config = tmp_path / "saved"
    waypost.convert(tmp_path / ("run" if config else "saved"), tmp_path / "out", to="hf", config=config)
    torch.testing.assert_close(logits_of(loaded(transformers.LlamaForCausalLM, tmp_path / "out")), logits_of(model))


@pytest.mark.parametrize("make", [llama, tied])
@pytest.mark.parametrize("settings", [{}, {"trainable_token_indices": [65, 3]}, {"modules_to_save": ["embed_tokens"]}])
def test_a_resized_vocabulary_goes_into_the_config_with_the_adapters_tokenizer(tmp_path, make, settings):
    base = on_disk(tmp_path, make())
    tokenizer().save_pretrained(tmp_path / "base")
    base.resize_token_embeddings(70)
    model = with_lora(base, **settings)
    model.save_pretrained(tmp_path / "saved")
    tokenizer(70).save_pretrained(tmp_path / "saved")
    waypost.save(tmp_path / "run", {"model": model})
    waypost.convert(tmp_path / "run", tmp_path / "adapter", to="peft", config=tmp_path / "saved")
    assert_as_peft_saves(model, tmp_path)
    for source, config in (("saved", "base"), ("run", "saved")):
        waypost.convert(tmp_path / source, tmp_path / "out", to="hf", config=tmp_path / config, overwrite=True)
        torch.testing.assert_close(logits_of(loaded(type(base), tmp_path / "out")), logits_of(model))
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("w69")["input_ids"] == [69]


@pytest.mark.parametrize("words", [60, 70])
def test_barts_bias_of_the_logits_follows_a_resized_vocabulary(tmp_path, words):
    config = transformers.BartConfig(vocab_size=64, d_model=16, encoder_layers=1, decoder_layers=1)
    (base := transformers.BartForConditionalGeneration(config)).final_logits_bias.normal_()
    (base := on_disk(tmp_path, base)).resize_token_embeddings(words)
    (model := with_lora(base)).save_pretrained(tmp_path / "saved")
    waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    assert_merged(tmp_path, model)


def roberta():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return transformers.RobertaModel(transformers.RobertaConfig(vocab_size=64, **sizes))


@pytest.mark.parametrize("make", [llama, tied, gpt2, roberta, lambda: transformers.BertForPreTraining(bert().config)])
def test_a_classifier_on_a_language_model_gets_its_class_and_labels(tmp_path, make):
    base = make()
    base.config.pad_token_id = 1
    base.save_pretrained(tmp_path / "base")
    auto = transformers.AutoModelForSequenceClassification
    model = with_lora(auto.from_pretrained(tmp_path / "base", num_labels=5), task_type="SEQ_CLS")
    model.save_pretrained(tmp_path / "saved")
    waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    back = loaded(auto, tmp_path / "out")
    assert back.config.architectures == [type(back).__name__]
    torch.testing.assert_close(logits_of(back), logits_of(model))


def test_an_adapter_of_the_model_without_its_head_is_merged(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    model = with_lora(transformers.AutoModel.from_pretrained(tmp_path / "base"), task_type="FEATURE_EXTRACTION")
    model.save_pretrained(tmp_path / "saved")
    waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    back = transformers.AutoModel.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(back.state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("make", "targets"), [(mixtral, ["q_proj", "gate", "w1", "w2", "w3"]), (llava, ["q_proj", "linear_1"])]
)
def test_an_adapter_with_the_names_of_transformers_4_is_merged(tmp_path, make, targets):
    """Under that release a model had the names that its files still have, so peft is run on modules with those."""
    kind, old = type(on_disk(tmp_path, make())), nn.Module()
    weights = load_file(tmp_path / "base/model.safetensors")
    for name, weight in weights.items():
        *outer, last = name.split(".")[:-1]
        if last in targets and name.endswith("weight"):
            module = old
            for part in outer:
                module = getattr(module, part, None) or module.add_module(part, nn.Module()) or getattr(module, part)
            module.add_module(last, nn.Linear(*weight.shape[::-1], bias=False))
            getattr(module, last).weight.data = weight
    (old := with_lora(old, target_modules=targets)).save_pretrained(tmp_path / "saved")
    shutil.copytree(tmp_path / "base", tmp_path / "merged")
    save_file(weights | old.merge_and_unload().state_dict(), tmp_path / "merged/model.safetensors")
    truth = loaded(kind, tmp_path / "merged")
    waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf", config=tmp_path / "base")
    torch.testing.assert_close(loaded(kind, tmp_path / "out").state_dict(), truth.state_dict())
    fresh = with_lora(kind.from_pretrained(tmp_path / "base"), target_modules=targets)
    if make is mixtral:
        assert_merged(tmp_path, merged_by_peft(tmp_path, kind))
        with pytest.raises(waypost.UnsupportedError, match="an adapter for each expert"):
            waypost.load(tmp_path / "saved", into={"model": fresh})
    else:
        waypost.load(tmp_path / "saved", into={"model": fresh})
        torch.testing.assert_close(fresh.merge_and_unload().state_dict(), truth.state_dict())


def test_a_quantised_base_is_dequantised_and_merged(tmp_path):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    base = on_disk(tmp_path, llama(hidden_size=64), quantization_config=config, device_map="cpu")
    base.save_pretrained(tmp_path / "quantised")
    floats = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "quantised", device_map="cpu").dequantize()
    (model := with_lora(base)).save_pretrained(tmp_path / "saved")
    before = deepcopy(model.state_dict())
    assert not waypost.load(tmp_path / "saved", into={"model": trained(model)}).skipped
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf", config=tmp_path / "quantised")
    assert_merged(tmp_path, peft.PeftModel.from_pretrained(floats, tmp_path / "saved"))


@pytest.mark.parametrize("config", [None, "fp8"])
def test_a_base_in_fp8_is_merged_only_once_it_is_widened(tmp_path, config):
    saved(tmp_path, target_modules=["q_proj"])
    shutil.copytree(tmp_path / "base", tmp_path / "fp8")
    weights, name = load_file(tmp_path / "base/model.safetensors"), "model.layers.0.self_attn.q_proj.weight"
    codes = (weights[name] * 256).to(torch.float8_e4m3fn)
    save_file(weights | {name: codes.float() / 256}, tmp_path / "base/model.safetensors")
    scale = torch.full((1, 1), 1 / 256)
    save_file(weights | {name: codes, f"{name}_scale_inv": scale}, tmp_path / "fp8/model.safetensors")
    edit(tmp_path / "fp8/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    edit(tmp_path / "saved/adapter_config.json", base_model_name_or_path=str(tmp_path / "fp8"))
    convert = partial(
        waypost.convert, tmp_path / "saved", tmp_path / "out", to="hf", config=config and tmp_path / config
    )
    with pytest.raises(waypost.UnsupportedError, match="widen it with --dtype"):
        convert()
    convert(dtype="float32")
    assert_merged(tmp_path, merged_by_peft(tmp_path, transformers.LlamaForCausalLM))


@pytest.mark.parametrize("source", ["saved", "run"])
def test_a_wider_dtype_keeps_the_bits_of_the_update(tmp_path, source):
    save(tmp_path, saved(tmp_path, lambda: tied().bfloat16(), modules_to_save=["norm"]))
    waypost.convert(tmp_path / source, tmp_path / "out", to="hf", dtype="float32")
    truth = merged_by_peft(tmp_path, transformers.LlamaForCausalLM, dtype=torch.float32)
    assert assert_merged(tmp_path, truth).config.tie_word_embeddings


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_base_in_packed_integers_is_refused(tmp_path, method):
    saved(tmp_path)
    weights = load_file(file := tmp_path / "base/model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        rows, columns = weights.pop(name).shape
        weights[name.replace("weight", "qweight")] = torch.zeros(columns // 8, rows, dtype=torch.int32)
        weights[name.replace("weight", "scales")] = torch.ones(1, rows)
    save_file(weights, file)
    edit(tmp_path / "base/config.json", quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(waypost.UnsupportedError, match=f"quantised with {method}"):
        waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: nn.MultiheadAttention(8, 2), "MultiheadAttention"),
        (lambda: nn.Conv2d(4, 4, 3, groups=2), "convolution with groups"),
        (lambda: nn.Conv2d(4, 4, 3, groups=4), "convolution with groups"),
    ],
)
def test_a_layer_that_is_not_merged_is_refused_by_name(tmp_path, make, why):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text('{"_class_name": "Own", "_diffusers_version": "0"}')
    save_file((base := nn.ModuleDict({"layer": make()})).state_dict(), tmp_path / "base/model.safetensors")
    with_lora(base, target_modules=["layer"]).save_pretrained(tmp_path / "saved")
    with pytest.raises(waypost.UnsupportedError, match=f"{why}.*--to peft"):
        waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf", config=tmp_path / "base")


def test_square_experts_that_could_go_either_way_round_are_refused(tmp_path):
    saved(tmp_path, square_experts, target_modules=["q_proj"], target_parameters=["gate_up_proj"])
    with pytest.raises(waypost.UnsupportedError, match="the shapes do not show"):
        waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")


@pytest.mark.parametrize("lost", ["v_proj", "model.norm"])
def test_an_adapter_that_lacks_what_its_settings_train_is_refused(tmp_path, lost):
    saved(tmp_path, modules_to_save=["model.norm"])
    file = tmp_path / "saved/adapter_model.safetensors"
    save_file({key: one for key, one in load_file(file).items() if lost not in key}, file)
    with pytest.raises(waypost.MismatchError, match=f"no adapter for .*{lost}"):
        waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")


def test_a_classifier_needs_no_adapter_on_the_head_that_it_replaces(tmp_path):
    llama(pad_token_id=1).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    model = with_lora(base, task_type="SEQ_CLS", target_modules=["q_proj", "lm_head"])
    model.save_pretrained(tmp_path / "saved")
    waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    assert_merged(tmp_path, model)


def test_the_resized_head_of_a_masked_language_model_goes_with_its_adapter(tmp_path):
    (base := on_disk(tmp_path, bert())).resize_token_embeddings(70)
    (model := with_lora(base)).save_pretrained(tmp_path / "saved")
    (tmp_path / "saved/adapter_model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "run.pt")
    waypost.convert(tmp_path / "run.pt", tmp_path / "adapter", to="peft", config=tmp_path / "saved")
    assert_as_peft_saves(model, tmp_path)


def test_a_prompt_with_a_classifier_is_written_as_peft_does(tmp_path):
    base = on_disk(tmp_path, llama(transformers.LlamaForSequenceClassification))
    model = peft.get_peft_model(base, peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3))
    model.save_pretrained(tmp_path / "saved")
    waypost.save(tmp_path / "run", {"model": model})
    waypost.convert(tmp_path / "run", tmp_path / "adapter", to="peft", config=tmp_path / "saved")
    assert_as_peft_saves(model, tmp_path)


@pytest.mark.parametrize("first", ["default", "first"])
def test_named_adapters_are_all_read(tmp_path, first):
    def make():
        model = peft.get_peft_model(on_disk(tmp_path, llama()), peft.LoraConfig(init_lora_weights=False), first)
        model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False))
        return model

    model, fresh = trained(make()), make()
    model.save_pretrained(tmp_path / "saved")
    waypost.load(tmp_path / "saved", into={"model": fresh})
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    waypost.convert(tmp_path / "saved", tmp_path / "zarr", to="zarr")
    waypost.save(tmp_path / "run", {"model": model})
    for source, config in (("zarr", None), ("run", tmp_path / "saved")):
        waypost.convert(tmp_path / source, tmp_path / "adapter", to="peft", config=config, overwrite=True)
        assert_as_peft_saves(model, tmp_path)
    if first == "default":
        report = waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")
        assert any("model/other." in left.name for left in report.left_behind)
        torch.testing.assert_close(logits_of(loaded(transformers.LlamaForCausalLM, tmp_path / "out")), logits_of(model))
    else:
        with pytest.raises(waypost.UnsupportedError, match="first, other; give the folder of one"):
            waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    waypost.convert(tmp_path / "saved/other", tmp_path / "out", to="hf", overwrite=True)
    model.set_adapter("other")
    assert_merged(tmp_path, model)


def test_a_trainers_checkpoint_is_merged_and_loaded(tmp_path):
    model = with_lora(on_disk(tmp_path, llama()), task_type="CAUSAL_LM")
    arguments = transformers.TrainingArguments(tmp_path / "job", max_steps=2, use_cpu=True, disable_tqdm=True)
    data = [dict.fromkeys(("input_ids", "labels"), torch.arange(at, at + 8)) for at in range(16)]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer())
    trainer.train()
    fresh = with_lora(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base"), task_type="CAUSAL_LM")
    assert waypost.load(tmp_path / "job/checkpoint-2", into={"model": fresh}).step == 2
    assert torch.equal(logits_of(fresh), logits_of(model))
    report = waypost.convert(tmp_path / "job", tmp_path / "out", to="hf")
    assert report.step == 2 and "optimizer" in dict(report.left_behind)
    waypost.convert(tmp_path / "job", tmp_path / "adapter", to="peft")
    assert_as_peft_saves(model, tmp_path)
    assert_merged(tmp_path, model)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("w5")["input_ids"] == [5]


@pytest.mark.parametrize(
    ("live", "why"),
    [
        ({"r": 8}, r"has shape \[4, 32\]"),
        ({"lora_alpha": 4}, "lora_alpha is 12 there and 4 here"),
        ({"use_rslora": True}, "use_rslora"),
        ({"alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["q_proj"]}, "not in the state.*v_proj"),
        ({"target_modules": ["q_proj", "v_proj", "up_proj"]}, "missing from the checkpoint.*up_proj"),
        ({"modules_to_save": ["norm"]}, "missing from the checkpoint.*norm"),
        (None, "has no adapter"),
    ],
)
def test_loading_into_another_adapter_is_refused_and_changes_nothing(tmp_path, live, why):
    saved(tmp_path)
    fresh = llama() if live is None else with_lora(llama(), **live)
    before = deepcopy(fresh.state_dict())
    with pytest.raises(waypost.MismatchError, match=why):
        waypost.load(tmp_path / "saved", into={"model": fresh})
    torch.testing.assert_close(fresh.state_dict(), before, rtol=0, atol=0)


def added_in_place():
    (model := llama()).add_adapter(peft.LoraConfig(r=4, lora_alpha=12))
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: peft.get_peft_model(llama(), peft.LoraConfig(r=4, lora_alpha=12, lora_dropout=0.1), "mine"),
        lambda: nn.ModuleDict({"net": torch.compile(with_lora(llama()), backend="eager")}),
        added_in_place,
    ],
)
def test_an_adapter_in_bfloat16_fills_any_model_that_has_it(tmp_path, make):
    saved(tmp_path).bfloat16().save_pretrained(tmp_path / "saved", safe_serialization=False)
    (tmp_path / "saved/adapter_model.safetensors").unlink()
    waypost.load(tmp_path / "saved", into={"model": (fresh := make())})
    truth = merged_by_peft(tmp_path, transformers.LlamaForCausalLM)
    assert torch.equal(logits_of(getattr(fresh, "net", fresh)), logits_of(truth))
    waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    assert_merged(tmp_path, truth)


@pytest.mark.parametrize(
    ("config", "why"),
    [
        (peft.IA3Config(), "IA3"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "LOHA"),
        (peft.LoKrConfig(target_modules=["q_proj"]), "LOKR"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PROMPT_TUNING"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PREFIX_TUNING"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3]), "alora_invocation_tokens"),
        (peft.LoraConfig(layer_replication=[[0, 1], [0, 1]]), "layer_replication"),
        (peft.LoraConfig(init_lora_weights="pissa"), "pissa"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name_and_is_still_an_adapter(tmp_path, config, why):
    model, fresh = (trained(peft.get_peft_model(on_disk(tmp_path, llama()), deepcopy(config))) for _ in range(2))
    trained(model).save_pretrained(tmp_path / "saved")
    with pytest.raises(waypost.UnsupportedError, match=f"{why}.*--to peft"):
        waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    waypost.load(tmp_path / "saved", into={"model": fresh})
    assert torch.equal(logits_of(fresh), logits_of(model))
    torch.save(model.state_dict(), tmp_path / "run.pt")
    for source, settings in (("saved", None), ("run.pt", tmp_path / "saved")):
        waypost.convert(tmp_path / source, tmp_path / "adapter", to="peft", config=settings, overwrite=True)
        assert_as_peft_saves(model, tmp_path)


@pytest.mark.parametrize("to", ["peft", "hf"])
@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"r": 8}, "rank 4"),
        ({"target_modules": ["q_proj"]}, "lacks .*v_proj"),
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
    ],
)
def test_the_settings_of_another_adapter_are_refused(tmp_path, changes, why, to):
    waypost.save(tmp_path / "run", {"model": saved(tmp_path)})
    edit(tmp_path / "saved/adapter_config.json", **changes)
    with pytest.raises(waypost.MismatchError, match=why):
        waypost.convert(tmp_path / "run", tmp_path / "out", to=to, config=tmp_path / "saved")


def test_a_wrong_or_missing_base_is_refused(tmp_path):
    saved(tmp_path)
    gpt2().save_pretrained(tmp_path / "gpt2")
    llama(hidden_size=16).save_pretrained(tmp_path / "narrow")
    llama(num_hidden_layers=2).save_pretrained(tmp_path / "deep")
    for source, config, why in [("saved", "gpt2", "is not the base"), ("saved", "narrow", "do not fit"),
                                ("saved", "deep", r"no adapter for model\.layers\.1"),
                                ("base", "saved", "give the adapter as the source")]:  # fmt: skip
        with pytest.raises(waypost.WaypostError, match=why):
            waypost.convert(tmp_path / source, tmp_path / "out", to="hf", config=tmp_path / config)
    (tmp_path / "deep/model.safetensors").rename(tmp_path / "deep/consolidated.safetensors")
    with pytest.raises(waypost.NotFoundError, match=r"deep has no model\.safetensors"):
        waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf", config=tmp_path / "deep")
    edit(tmp_path / "saved/adapter_config.json", base_model_name_or_path="nobody/nothing")
    with pytest.raises(waypost.NotFoundError, match=r"nobody/nothing.*--config"):
        waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    edit(tmp_path / "saved/adapter_config.json", of_a_later_release=True)
    with pytest.raises(waypost.UnsupportedError, match="of_a_later_release"):
        waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf", config=tmp_path / "base")


def test_the_base_is_protected_like_the_source(tmp_path):
    saved(tmp_path)
    with pytest.raises(waypost.UsageError, match="never replaced"):
        waypost.convert(tmp_path / "saved", tmp_path / "base", to="hf", overwrite=True)

    def touch(*_):
        os.utime(tmp_path / "base/model.safetensors", (1, 1))

    execute = ConversionRun.execute
    with pytest.MonkeyPatch.context() as patch, pytest.raises(waypost.CorruptError, match="changed while it was read"):
        patch.setattr(ConversionRun, "execute", lambda *arguments: touch() or execute(*arguments))
        waypost.convert(tmp_path / "saved", tmp_path / "out", to="hf")


def test_a_model_that_replaces_an_adapter_does_not_get_its_settings(tmp_path):
    saved(tmp_path)
    for source in ("saved", "base"):
        waypost.convert(tmp_path / source, tmp_path / "zarr", to="zarr", overwrite=True)
    assert not list((tmp_path / "zarr").rglob("adapter_config.json"))


def test_torchaos_header_comes_back_and_forbids_a_cast(tmp_path):
    config = transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig(version=2))
    (model := on_disk(tmp_path, llama(), quantization_config=config)).save_pretrained(tmp_path / "quantised")
    waypost.convert(tmp_path / "quantised", tmp_path / "run", to="sharded")
    waypost.convert(tmp_path / "run", tmp_path / "out", to="hf")
    assert torch.equal(logits_of(loaded(type(model), tmp_path / "out")), logits_of(model))
    (tmp_path / "quantised/model.safetensors").rename(tmp_path / "alone.safetensors")
    with pytest.raises(waypost.UnsupportedError, match=r"quantised \(torchao\)"):
        waypost.convert(tmp_path / "alone.safetensors", tmp_path / "cast", to="safetensors", dtype="float16")


def on_ranks(rank, folder):
    """Saves the adapter of `saved` as DeepSpeed and verl do. Returns what a load gave the model under FSDP."""
    deepspeed, base = set_up_deepspeed(), partial(transformers.LlamaForCausalLM.from_pretrained, f"{folder}/base")
    model = with_lora(base())
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module)
    waypost.load(f"{folder}/saved", into={"model": model})
    os.makedirs(f"{folder}/verl", exist_ok=True)
    torch.save(model.state_dict(), f"{folder}/verl/model_world_size_2_rank_{rank}.pt")
    for stage in (2, 3):
        plain = peft.PeftModel.from_pretrained(base(), f"{folder}/saved", is_trainable=True)
        optimizer = torch.optim.Adam(one for one in plain.parameters() if one.requires_grad)
        config = zero_config(stage, train_micro_batch_size_per_gpu=1)
        engine = deepspeed.initialize(model=plain, optimizer=optimizer, config=config)[0]
        engine.save_checkpoint(f"{folder}/zero{stage}", exclude_frozen_parameters=stage == 2)
    return {name: one.full_tensor() for name, one in model.state_dict().items()}


def test_sharded_runs_load_an_adapter_and_are_exported(tmp_path):
    model = saved(tmp_path)
    filled = run_ranks(2, on_ranks, str(tmp_path), timeout=200)[0]
    torch.testing.assert_close(filled, dict(model.state_dict()), rtol=0, atol=0)
    shutil.copytree(tmp_path / "saved", tmp_path / "verl/lora_adapter")
    model.config.save_pretrained(tmp_path / "verl/huggingface")
    for source in ("verl", "zero2", "zero3"):
        options = {"config": None if source == "verl" else tmp_path / "saved", "overwrite": True}
        waypost.convert(tmp_path / source, tmp_path / "adapter", to="peft", **options)
        assert_as_peft_saves(model, tmp_path)
        waypost.convert(tmp_path / source, tmp_path / "out", to="hf", **options)
        assert_merged(tmp_path, deepcopy(model))


def test_an_adapter_beside_a_whole_model_is_named_and_can_be_merged(tmp_path):
    model = saved(tmp_path)
    shutil.copytree(tmp_path / "saved", tmp_path / "base", dirs_exist_ok=True)
    report = waypost.convert(tmp_path / "base", tmp_path / "copy", to="hf")
    assert "adapter_config.json, adapter_model.safetensors" in dict(report.left_behind)
    waypost.convert(tmp_path / "base/adapter_config.json", tmp_path / "out", to="hf")
    assert_merged(tmp_path, model)


def test_shards_that_were_not_gathered_are_refused(tmp_path):
    saved(tmp_path)
    file = tmp_path / "saved/adapter_model.safetensors"
    save_file({key: torch.empty(0) for key in load_file(file)}, file)
    with pytest.raises(waypost.CorruptError, match="without gathering"):
        waypost.convert(tmp_path / "saved", tmp_path / "out", to="peft")


def test_the_command_merges_into_a_base_in_the_hubs_cache_with_no_framework(tmp_path, monkeypatch):
    model = saved(tmp_path)
    (cache := tmp_path / "hub/models--some--base/snapshots").mkdir(parents=True)
    (tmp_path / "base").rename(cache / ("a" * 40))
    (cache.parent / "refs").mkdir()
    (cache.parent / "refs/main").write_text("a" * 40)
    assert try_to_load_from_cache("some/base", "config.json", cache_dir=tmp_path / "hub")
    edit(tmp_path / "saved/adapter_config.json", base_model_name_or_path="some/base")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    script = "import sys; sys.modules.update(torch=None, transformers=None, peft=None); import waypost.cli.__main__"
    subprocess.run([sys.executable, "-c", script, "convert", "saved", "out", "--to", "hf"], cwd=tmp_path, check=True)
    assert_merged(tmp_path, model)


def test_an_adapter_on_s3_is_merged_into_a_base_there(tmp_path, s3_root):
    model = saved(tmp_path)
    waypost.convert(tmp_path / "saved", f"{s3_root}/adapter", to="peft")
    waypost.convert(tmp_path / "base", f"{s3_root}/base", to="hf")
    shutil.rmtree(tmp_path / "base")
    waypost.convert(f"{s3_root}/adapter", tmp_path / "out", to="hf", config=f"{s3_root}/base")
    assert_merged(tmp_path, model)
