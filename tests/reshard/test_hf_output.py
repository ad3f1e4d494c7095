"""Every output is loaded by the real transformers."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import waypost
from tests.reshard.cases import assert_same_bits, checkpoint_of, contents_of, expected_of, facts_of
from tests.reshard.hf_cases import (
    assert_loads_as,
    copy_of,
    downloaded,
    edit_json,
    is_tied,
    json_in,
    loaded,
    named,
    tiny,
)
from waypost.errors import MismatchError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SIDE_FILES = {"tokenizer.model": bytes(range(256)), "chat_template.jinja": b"\xef\xbb\xbf{{ a }}\r\n"}


def stored_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("way", ["hf", "zarr", "sharded"])
@pytest.mark.parametrize(
    ("kind", "tied"), [("llama", True), ("llama", False), ("mixtral", True), ("mixtral", False), ("gpt2", True)]
)
def test_a_model_comes_out_as_transformers_saves_it(kind, tied, way, tmp_path):
    model, source, out = tiny(kind, tie_word_embeddings=tied), tmp_path / "source", tmp_path / "out"
    model.save_pretrained(source)
    for name, data in SIDE_FILES.items():
        (source / name).write_bytes(data)

    waypost.convert(source, tmp_path / "between", to=way)
    waypost.convert(tmp_path / "between", out, to="hf", shard_size=5000)

    assert_loads_as(out, model)
    assert stored_in(out).keys() == stored_in(source).keys()
    for name in (*SIDE_FILES, "config.json", "generation_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    shards = {file.name: load_file(file) for file in out.glob("*.safetensors")}
    assert all(len(held) == 1 or sum(t.nbytes for t in held.values()) <= 5000 for held in shards.values())
    assert json_in(out / "model.safetensors.index.json") == {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in stored_in(source).values())},
        "weight_map": {name: file for file, held in shards.items() for name in held},
    }


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt2", "mistral", "qwen2", "qwen3", "gemma"])
def test_one_bin_file_becomes_safetensors(kind, tmp_path):
    (model := tiny(kind)).config.save_pretrained(tmp_path / "source")
    torch.save(model.state_dict(), tmp_path / "source/pytorch_model.bin")
    waypost.convert(tmp_path / "source", tmp_path / "out", to="hf")
    assert_loads_as(tmp_path / "out", model)
    assert ("lm_head.weight" in stored_in(tmp_path / "out")) != is_tied(model)


@pytest.mark.parametrize("case", ["hf_safetensors_sharded", "hf_bin_sharded", "hf_moe"])
def test_the_fixtures_come_out_whole(case, tmp_path):
    waypost.convert(checkpoint_of(case), tmp_path / "out", to="hf")
    assert_loads_as(tmp_path / "out", loaded(checkpoint_of(case)))
    assert_same_bits(named(loaded(tmp_path / "out")), expected_of(case))


@pytest.mark.timeout(900)  # the first run downloads the model
def test_distilgpt2_from_the_hubs_cache(tmp_path):
    source = downloaded("distilbert/distilgpt2")
    waypost.convert(source, out := tmp_path / "out", to="hf", shard_size="100MB")
    assert_loads_as(out, transformers.AutoModelForCausalLM.from_pretrained(source))
    assert transformers.AutoTokenizer.from_pretrained(out)("Hello world").input_ids == [15496, 995]
    shutil.rmtree(out)  # pytest keeps its folders


@pytest.mark.parametrize("master", [False, True])
def test_deepspeed_with_a_config(master, tmp_path):
    config = transformers.LlamaConfig(**facts_of("ds_autotp")["model"], dtype="float16")
    config.save_pretrained(tmp_path / "config")
    truth = transformers.AutoModelForCausalLM.from_config(config, dtype="float32" if master else "bfloat16").eval()
    expected, pattern = expected_of("ds_autotp"), "optimizer/{}/master" if master else "model/{}"
    truth.load_state_dict({name: expected[pattern.format(name)] for name in truth.state_dict()})

    out = tmp_path / "out"
    report = waypost.convert(checkpoint_of("ds_autotp"), out, to="hf", config=tmp_path / "config", master=master)

    assert_loads_as(out, truth)
    assert "optimizer" in [left.name for left in report.left_behind]


def test_with_no_config_the_weights_are_written_and_a_note_says_what_adds_it(tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    model.model.layers[0].requires_grad_(False)
    waypost.save(tmp_path / "run", {"model": model, "epoch": 3})

    report = waypost.convert(tmp_path / "run", tmp_path / "out", to="hf")

    assert any("--config" in note for note in report.notes)
    assert "epoch" in [left.name for left in report.left_behind]
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    assert stored_in(tmp_path / "out").keys() == model.state_dict().keys()
    model.config.save_pretrained(tmp_path / "out")
    assert_loads_as(tmp_path / "out", model)


@pytest.mark.parametrize("tied", [True, False])
def test_a_config_may_tie_only_what_is_equal(tied, tmp_path):
    model = tiny("llama", tie_word_embeddings=tied)
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "dcp")  # which keeps no ties
    model.config.save_pretrained(tmp_path / "config")
    edit_json(tmp_path / "config/config.json", tie_word_embeddings=True)
    arguments = {"source": tmp_path / "dcp", "target": tmp_path / "out", "to": "hf", "config": tmp_path / "config"}
    if tied:
        waypost.convert(**arguments)
        assert_loads_as(tmp_path / "out", model)
        assert "lm_head.weight" not in stored_in(tmp_path / "out")
    else:
        with pytest.raises(MismatchError, match=r"tie_word_embeddings.*lm_head\.weight"):
            waypost.convert(**arguments)
        assert not (tmp_path / "out/config.json").exists()


def test_a_tie_that_the_config_lacks_is_written_twice(tmp_path):
    edit_json((source := copy_of("hf_bin_sharded", tmp_path)) / "config.json", tie_word_embeddings=False)
    waypost.convert(source, tmp_path / "out", to="hf")
    model = loaded(tmp_path / "out")
    assert not is_tied(model)
    assert_same_bits(named(model), expected_of("hf_bin_sharded"))


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
@pytest.mark.parametrize("way", ["hf", "zarr"])
def test_a_cast_updates_the_config(way, key, tmp_path):
    edit_json((source := copy_of("hf_bin_sharded", tmp_path)) / "config.json", {"dtype"} - {key}, **{key: "float32"})
    waypost.convert(source, tmp_path / "between", to=way, dtype="bf16")
    waypost.convert(tmp_path / "between", tmp_path / "out", to="hf")
    assert json_in(tmp_path / "out/config.json") == json_in(source / "config.json") | {key: "bfloat16"}
    expected = {name: tensor.bfloat16() for name, tensor in expected_of("hf_bin_sharded").items()}
    assert_same_bits(named(loaded(tmp_path / "out")), expected)


def test_a_config_with_a_bom_comes_out_readable(tmp_path):
    file = (source := copy_of("hf_moe", tmp_path)) / "config.json"
    file.write_bytes(file.read_text().encode("utf-8-sig"))
    waypost.convert(source, tmp_path / "out", to="hf")
    assert_loads_as(tmp_path / "out", loaded(checkpoint_of("hf_moe")))


def test_a_given_config_replaces_the_sources_and_its_tokenizer_stays(tmp_path):
    ((source := copy_of("hf_moe", tmp_path)) / "merges.txt").write_text("a b")
    edit_json(given := shutil.copy(source / "config.json", tmp_path / "longer.json"), max_position_embeddings=99)
    waypost.convert(source, tmp_path / "out", to="hf", config=given)
    assert (tmp_path / "out/config.json").read_bytes() == given.read_bytes()
    assert (tmp_path / "out/merges.txt").read_text() == "a b"
    assert contents_of(source, config=given).config["max_position_embeddings"] == 99


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"vocab_size": 64}, r"embed_tokens.weight has shape \[61, 24\] and should have \[64, 24\]"),
        ({"num_key_value_heads": 3}, "k_proj"),
        ({"intermediate_size": 40}, "gate_proj"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2.self_attn"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"model_type": "qwen2"}, "lacks model.layers.0.self_attn.q_proj.bias"),
        ({"model_type": "gpt2"}, "lacks (transformer.)?wte.weight"),
    ],
)
def test_a_config_of_another_model_is_refused(changes, says, tmp_path):
    edit_json((source := copy_of("hf_safetensors_sharded", tmp_path)) / "config.json", **changes)
    with pytest.raises(MismatchError, match=says):
        waypost.convert(source, tmp_path / "out", to="hf")
    assert not (tmp_path / "out").exists()


def test_biases_need_a_config_that_has_them(tmp_path):
    (model := tiny("llama", attention_bias=True, mlp_bias=True)).save_pretrained(source := tmp_path / "source")
    waypost.convert(source, tmp_path / "out", to="hf")
    assert_loads_as(tmp_path / "out", model)
    edit_json(source / "config.json", mlp_bias=False)
    with pytest.raises(MismatchError, match=r"would ignore model\.layers\.0\.mlp\.\w+\.bias"):
        waypost.convert(source, tmp_path / "no", to="hf")
