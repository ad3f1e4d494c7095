"""A spread of transformers' model types, in both directions. tests/frameworks has the sweep over all of them."""

import copy
import shutil

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file, save_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import waypost
from tests.reshard.model_types import assert_equal, check_both_ways, published, randomised, stored_in, tiny_model
from waypost.architectures.describing import build, describe
from waypost.errors import MismatchError
from waypost.reshard.model.families import built_in_architecture

BUILT_IN = ["gpt2", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3"]
TIED = ["bert", "t5", "whisper", "bart", "marian", "roberta"]
EXPERTS = ["olmoe", "gpt_oss", "jamba", "phimoe", "qwen3_vl_moe", "ernie4_5_vl_moe"]
RENAMED = ["vit", "gpt_neox", "gemma3", "llava", "qwen2_5_vl", "nomic_bert", "wav2vec2", "rt_detr", "mamba2"]


@pytest.mark.parametrize("kind", BUILT_IN + TIED + EXPERTS + RENAMED)
def test_a_type_goes_both_ways(kind, tmp_path):
    check_both_ways(published(kind, tmp_path), tmp_path)
    shutil.rmtree(tmp_path)  # pytest keeps its folders


@pytest.mark.parametrize("kind", BUILT_IN)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "mlp_only_layers": [1]},
        {"tie_word_embeddings": False, "q_lora_rank": None, "n_shared_experts": 2, "decoder_sparse_step": 2},
    ],
)
def test_a_built_in_family_is_described_as_transformers_builds_it(kind, options):
    model = tiny_model(kind)
    config = type(model.config).from_dict(model.config.to_dict() | options)
    truth = describe(build(type(model), config))
    found = built_in_architecture(config.to_dict(), truth.shapes)
    assert list(found.shapes.items()) == list(truth.shapes.items())
    assert (found.name, found.tied, found.buffers) == (truth.name, truth.tied, truth.buffers)
    assert found.float32 == truth.float32


@pytest.mark.timeout(900)  # the first run downloads the model
@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("google-t5/t5-small", ["T5ForConditionalGeneration", "T5EncoderModel"]),
        ("google-bert/bert-base-uncased", ["BertForMaskedLM", "BertModel", "BertForPreTraining"]),
        ("openai/whisper-tiny", ["WhisperForConditionalGeneration"]),
    ],
)
def test_a_published_model_loads_and_comes_out_again(name, classes, tmp_path):
    folder = snapshot_download(name, allow_patterns=["config.json", "generation_config.json", "model.safetensors"])
    for model_class in (getattr(transformers, one) for one in classes):
        truth = model_class.from_pretrained(folder)
        model = randomised(copy.deepcopy(truth))
        waypost.load(folder, into={"model": model})
        assert_equal(model.state_dict(), truth.state_dict())

    truth = getattr(transformers, classes[0]).from_pretrained(folder)
    waypost.save(tmp_path / "run", {"model": truth})
    waypost.convert(tmp_path / "run", tmp_path / "out", to="hf", config=folder)
    back, found = type(truth).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(found.values())
    assert_equal(back.state_dict(), truth.state_dict())
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("kind", ["olmoe", "gemma3", "t5"])
def test_a_wrapped_model_is_filled(kind, tmp_path):
    truth = published(kind, tmp_path)
    model = randomised(copy.deepcopy(truth))
    apply_activation_checkpointing(model, check_fn=lambda one: type(one).__name__.endswith(("Layer", "Block")))
    waypost.load(tmp_path / "published", into={"model": torch.compile(model)})
    assert_equal(model.state_dict(), truth.state_dict())


def test_another_head_takes_the_base_and_is_told_what_it_lacks(tmp_path):
    truth = published("bert", tmp_path)
    model = transformers.BertForTokenClassification(truth.config)
    with pytest.raises(MismatchError, match="missing from the checkpoint: model/classifier"):
        waypost.load(tmp_path / "published", into={"model": model})
    report = waypost.load(tmp_path / "published", into={"model": model}, strict=False)
    assert_equal(model.bert.state_dict(), truth.bert.state_dict())
    assert "model/cls.predictions.bias" in report.unexpected
    report = waypost.load(tmp_path / "published", into={"model": model.bert})
    assert any("cls.predictions" in note and "no such part" in note for note in report.notes)


def test_a_head_of_numbered_layers_is_passed_over_too(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 12], depths=[1, 2])
    (truth := randomised(transformers.ResNetForImageClassification(config))).save_pretrained(tmp_path)
    waypost.load(tmp_path, into={"model": (model := transformers.ResNetModel(config))})
    assert_equal(model.state_dict(), truth.resnet.state_dict())


@pytest.mark.parametrize(
    ("kind", "changes", "says"),
    [
        ("bert", {"num_hidden_layers": 1}, "not in the state: model/bert.encoder.layer.1"),
        ("olmoe", {"num_hidden_layers": 1}, "not in the state: model/model.layers.1"),
        ("olmoe", {"num_hidden_layers": 3}, "missing from the checkpoint: model/model.layers.2"),
        ("olmoe", {"num_experts": 3}, "has shape"),
        ("vit", {"qkv_bias": False}, r"not in the state: \S+bias"),
        ("vit", {"num_hidden_layers": 1}, r"not in the state: \S+layer.1"),
        ("olmoe", {"attention_bias": True}, r"missing from the checkpoint: \S+bias"),
    ],
)
def test_a_model_of_other_sizes_is_refused(kind, changes, says, tmp_path):
    config = copy.deepcopy((truth := published(kind, tmp_path)).config)
    config.update(changes)
    with pytest.raises(MismatchError, match=says):
        waypost.load(tmp_path / "published", into={"model": type(truth)(config)})


@pytest.mark.parametrize("lost", ["experts.3.", "experts.1.up_proj", "experts.0.down_proj"])
def test_a_lost_expert_is_an_error_both_ways(lost, tmp_path):
    model, folder = published("olmoe", tmp_path), tmp_path / "published"
    save_file({n: t.clone() for n, t in stored_in(folder).items() if lost not in n}, folder / "model.safetensors")
    with pytest.raises(MismatchError, match="experts"):
        waypost.load(folder, into={"model": model})
    with pytest.raises(MismatchError, match="experts"):
        waypost.convert(folder, tmp_path / "out", to="hf")


def test_a_table_that_is_never_saved_must_have_been_computed(tmp_path):
    model = published("marian", tmp_path)
    model.model.encoder.embed_positions.weight.data.zero_()  # as to_empty() may leave it
    with pytest.raises(MismatchError, match=r"missing from the checkpoint: model/model\.encoder\.embed_positions"):
        waypost.load(tmp_path / "published", into={"model": model})


def test_a_folder_becomes_a_run_that_a_checkpointer_resumes(tmp_path):
    truth = published("gemma3", tmp_path)
    waypost.convert(tmp_path / "published", tmp_path / "run", to="sharded")
    model = randomised(copy.deepcopy(truth))
    with waypost.Checkpointer(tmp_path / "run", {"model": model}, memory=False, signals=()) as checkpointer:
        checkpointer.restore()
    assert_equal(model.state_dict(), truth.state_dict())


def test_any_module_takes_a_file_that_has_each_tied_weight_once(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7))
        model[1].weight = model[0].weight
        return model

    save_model(truth := tied(), tmp_path / "model.safetensors")
    waypost.load(tmp_path / "model.safetensors", into={"model": (model := tied())})
    assert_equal(model.state_dict(), truth.state_dict())
