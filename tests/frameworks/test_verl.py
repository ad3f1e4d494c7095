"""The real verl writes what waypost reads, and resumes from and merges what waypost writes."""

import json

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path

import waypost
from tests.frameworks import verl_ranks as programs
from tests.ranks import run_ranks
from tests.reshard.cases import assert_same_bits, tensors_of

ACTOR = "global_step_3/actor"
SIZES = {"vocab_size": 31, "hidden_size": 12, "intermediate_size": 17, "num_hidden_layers": 2, "head_dim": 6}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 1}
CONFIGS = {
    "qwen2": transformers.Qwen2Config(tie_word_embeddings=True, **SIZES),
    "llama": transformers.LlamaConfig(tie_word_embeddings=False, **SIZES),
    "qwen3_moe": transformers.Qwen3MoeConfig(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8, **SIZES),
}
LORA_ONLY = {"lora_rank": 2, "checkpoint": {"save_lora_only": True}}


@pytest.fixture(autouse=True)
def preload(monkeypatch):
    monkeypatch.setenv("WAYPOST_TEST_PRELOAD", programs.__name__)


def base_of(kind, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({chr(65 + at): at for at in range(31)}, []))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="A", eos_token="B", pad_token="B"
    ).save_pretrained(folder)
    return folder


def trained(tmp_path, kind, ranks, options, role="actor"):
    base = base_of(kind, tmp_path / "base")
    truths = run_ranks(ranks, programs.train, base, tmp_path / "run/global_step_3" / role, options, timeout=600)
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("3")
    return truths


def resumed(tmp_path, ranks, options, role="actor"):
    folder = f"{find_latest_ckpt_path(str(tmp_path / 'out'))}/{role}"
    return run_ranks(ranks, programs.resume, tmp_path / "base", folder, options, timeout=600)


def weights_of(state):
    return {name.removeprefix("model/"): tensor for name, tensor in state.items() if name.startswith("model/")}


@pytest.mark.parametrize(
    ("kind", "before", "after", "options"),
    [
        ("qwen2", 2, 3, {"strategy": "fsdp"}),
        ("qwen2", 3, 2, {"strategy": "fsdp2"}),
        ("llama", 1, 2, {"strategy": "fsdp"}),
        ("llama", 4, 6, {"strategy": "fsdp", "fsdp_size": 2}),
        ("llama", 2, 4, {"strategy": "fsdp2", "fsdp_size": 2}),
        ("qwen3_moe", 2, 4, {"strategy": "fsdp2"}),
        ("qwen2", 3, 2, {"strategy": "fsdp", "use_orig_params": True, "mixed_precision": None}),
        ("qwen2", 2, 3, {"strategy": "fsdp", "lora_rank": 2}),
        ("llama", 2, 3, {"strategy": "fsdp", **LORA_ONLY}),
        ("llama", 2, 3, {"strategy": "fsdp2", **LORA_ONLY}),
    ],
    ids=lambda value: "-".join(map(str, value)) + value["strategy"] if isinstance(value, dict) else None,
)
def test_a_run_continues_at_another_world_size(tmp_path, kind, before, after, options):
    truths = trained(tmp_path, kind, before, options)
    saved = {
        name: tensor for name, tensor in truths[0]["now"].items() if "checkpoint" not in options or "lora_" in name
    }
    assert_same_bits(tensors_of(tmp_path / "run"), saved)
    settings = {"world_size": after, "fsdp_size": options.get("fsdp_size", -1), "device": "cpu"}
    assert not waypost.convert(tmp_path / "run", tmp_path / "out", to="verl", to_settings=settings).left_behind
    found = resumed(tmp_path, after, options)
    assert_same_bits(found[0]["now"], truths[0]["now"])
    assert found[0]["rate"] == truths[0]["rate"]
    assert all(new["random"] == old["random"] for new, old in zip(found, truths, strict=False))
    if {before, after} <= {1, 2, 4}:  # the mean of three equal gradients is rounded
        assert_same_bits(found[0]["later"], truths[0]["later"])
    torch.testing.assert_close(found[0]["later"], truths[0]["later"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("before", "after"), [("fsdp", "fsdp2"), ("fsdp2", "fsdp")])
def test_a_critic_changes_its_strategy(tmp_path, before, after):
    truths = trained(tmp_path, "qwen2", 2, {"strategy": before, "model_type": "value_model"}, "critic")
    waypost.convert(tmp_path / "run", tmp_path / "out", to="verl", to_settings={"strategy": after})
    found = resumed(tmp_path, 2, {"strategy": after, "model_type": "value_model"}, "critic")
    assert_same_bits(found[0]["now"], truths[0]["now"])
    torch.testing.assert_close(found[0]["later"], truths[0]["later"])
    waypost.convert(tmp_path / "run", tmp_path / "hf", to="hf")
    exported = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "hf")
    assert_same_bits(exported.state_dict(), weights_of(truths[0]["now"]))


def test_modules_that_are_wrapped_by_size_are_asked_for(tmp_path):
    options = {"strategy": "fsdp", "wrap_policy": {"min_num_params": 400}}
    truths = trained(tmp_path, "llama", 2, options)
    with pytest.raises(waypost.UnsupportedError, match="--set wrap="):
        waypost.convert(tmp_path / "run", tmp_path / "out", to="verl")
    wrap = ["model.layers.*.self_attn", "model.layers.*.mlp", "model"]
    waypost.convert(
        tmp_path / "run", tmp_path / "out", to="verl", settings={"wrap": wrap}, to_settings={"world_size": 4}
    )
    assert_same_bits(resumed(tmp_path, 4, options)[0]["later"], truths[0]["later"])


@pytest.mark.parametrize(("kind", "strategy"), [("qwen2", "fsdp"), ("qwen3_moe", "fsdp2")])
def test_the_export_and_verls_merger_give_the_trained_model(tmp_path, kind, strategy):
    expected = weights_of(trained(tmp_path, kind, 2, {"strategy": strategy})[0]["now"])
    waypost.convert(tmp_path / "run", tmp_path / "hf", to="hf")
    assert_same_bits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf").state_dict(), expected)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").convert_tokens_to_ids("C") == 2
    waypost.convert(tmp_path / "run", tmp_path / "out", to="verl", to_settings={"world_size": 6, "fsdp_size": 3})
    run_ranks(0, programs.merge, tmp_path / "out" / ACTOR, tmp_path / "merged", timeout=600)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype=torch.bfloat16)
    assert_same_bits(merged.state_dict(), {name: weight.bfloat16() for name, weight in expected.items()})


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_a_published_model_starts_a_run(tmp_path, kind):
    base = base_of(kind, tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind])
    model.save_pretrained(tmp_path / "published")
    waypost.convert(tmp_path / "published", tmp_path / "out", to="verl", to_settings={"world_size": 2, "device": "cpu"})
    options = {"strategy": "fsdp2", "checkpoint": {"load_contents": ["model", "extra"]}}
    found = run_ranks(2, programs.resume, base, tmp_path / "out/global_step_0/actor", options, timeout=600)
    assert_same_bits(weights_of(found[0]["now"]), model.state_dict())


@pytest.mark.parametrize("options", [{"lora_rank": 2}, LORA_ONLY], ids=["whole", "lora_only"])
def test_lora_is_exported_as_an_adapter_and_merged(tmp_path, options):
    state = weights_of(trained(tmp_path, "qwen2", 2, {"strategy": "fsdp", **options})[0]["now"])
    load = transformers.AutoModelForCausalLM.from_pretrained
    live = peft.get_peft_model(
        load(tmp_path / "base"), peft.LoraConfig(r=2, lora_alpha=12, target_modules="all-linear")
    )
    live.load_state_dict(state)
    tokens = torch.arange(9)[None]
    expected = live(tokens).logits
    assert not torch.allclose(expected, load(tmp_path / "base")(tokens).logits, atol=1e-3)
    waypost.convert(tmp_path / "run", tmp_path / "out", to="verl", to_settings={"world_size": 3})
    for root in ("run", "out"):
        saved = json.loads((tmp_path / root / ACTOR / "lora_train_meta.json").read_text())
        assert saved == {"r": 2, "lora_alpha": 12, "task_type": "CAUSAL_LM"}
    waypost.convert(tmp_path / "run" / ACTOR, tmp_path / "adapter", to="peft")
    assert torch.equal(
        peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")(tokens).logits, expected
    )
    base = tmp_path / "base" if "checkpoint" in options else None
    waypost.convert(tmp_path / "run", tmp_path / "hf", to="hf", config=base)
    torch.testing.assert_close(load(tmp_path / "hf")(tokens).logits, expected)
    if base is None:
        filled = peft.get_peft_model(load(tmp_path / "base"), live.peft_config["default"])
        waypost.load(tmp_path / "run", into={"model": filled})
        assert torch.equal(filled(tokens).logits, expected)
