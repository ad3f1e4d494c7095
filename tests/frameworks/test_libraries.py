"""Folders of diffusers, timm and sentence-transformers, proved in each library's own loader."""

from pathlib import Path

import diffusers
import pytest
import torch
from huggingface_hub import snapshot_download
from sentence_transformers import SentenceTransformer
from torch import nn

import waypost
from tests.frameworks import library_fixtures as made

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = ["w5 w9 w3", "w7"]


@pytest.fixture(scope="module")
def timm():
    return made.import_timm()


def loaded(kind, folder, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("saving", [{}, {"max_shard_size": "6KB"}, {"safe_serialization": False, "variant": "ema"}])
@pytest.mark.parametrize("shard_size", ["5GB", "4kB"])
def test_a_diffusers_model_comes_back_from_the_sharded_form(tmp_path, saving, shard_size):
    (model := made.unet()).save_pretrained(tmp_path / "unet", **saving)
    waypost.convert(tmp_path / "unet", tmp_path / "run", to="sharded", mesh=2)
    waypost.convert(tmp_path / "run", tmp_path / "out", to="hf", shard_size=shard_size)
    image = torch.randn(1, 3, 8, 8)
    assert_same(back := loaded(type(model), tmp_path / "out"), model)
    torch.testing.assert_close(back(image, 3).sample, model(image, 3).sample)
    waypost.load(tmp_path / "unet", into={"model": (fresh := type(model).from_config(model.config))})
    assert_same(fresh, model)


def test_a_trained_model_replaces_that_of_a_pipeline(tmp_path):
    diffusers.DDPMPipeline(made.unet(), diffusers.DDPMScheduler()).save_pretrained(tmp_path / "pipeline")
    made.unet().save_pretrained(tmp_path / "base")
    waypost.save(tmp_path / "run", {"model": nn.ModuleDict({"unet": (model := made.unet()), "loss": nn.Linear(2, 2)})})
    waypost.convert(tmp_path / "run", tmp_path / "pipeline/unet", to="hf", config=tmp_path / "base", overwrite=True)
    assert_same(diffusers.DDPMPipeline.from_pretrained(tmp_path / "pipeline").unet, model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_cast_keeps_in_float32_what_diffusers_does(tmp_path, dtype):
    (model := made.wan()).save_pretrained(tmp_path / "wan")
    waypost.convert(tmp_path / "wan", tmp_path / "out", to="hf", dtype=dtype)
    truth = loaded(type(model), tmp_path / "wan", torch_dtype=getattr(torch, dtype)).state_dict()
    assert len({one.dtype for one in truth.values()}) == 2
    torch.testing.assert_close(waypost.load(tmp_path / "out")["model"], dict(truth), rtol=0, atol=0)


def test_a_lora_file_keeps_its_settings_through_a_cast_and_the_sharded_form(tmp_path):
    made.save_lora(tmp_path)
    waypost.convert(tmp_path / "lora.safetensors", tmp_path / "run", to="sharded")
    waypost.convert(tmp_path / "run", tmp_path / "out.safetensors", to="safetensors", dtype="float16")
    read = diffusers.StableDiffusionPipeline.lora_state_dict
    ours, theirs = (read(tmp_path, weight_name=f"{n}.safetensors", return_lora_metadata=True) for n in ("out", "lora"))
    assert ours[2] == theirs[2] == {f"unet.{key}": value for key, value in made.LORA_SETTINGS.items()}
    torch.testing.assert_close(ours[0], {key: one.half() for key, one in theirs[0].items()}, rtol=0, atol=0)


def test_timms_published_resnet_is_trained_and_exported(tmp_path, timm):
    base = Path(snapshot_download("timm/resnet18.a1_in1k", allow_patterns=["*.json", "*.safetensors"]))
    waypost.load(base, into={"model": (model := timm.create_model("resnet18"))})
    assert_same(model, timm.create_model(f"local-dir:{base}", pretrained=True))
    waypost.save(tmp_path / "run", {"model": nn.ModuleDict({"backbone": made.randomised(model)})})
    waypost.convert(tmp_path / "run", tmp_path / "out", to="hf", config=base, shard_size="1MB")
    back, image = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True), torch.randn(1, 3, 32, 32)
    assert torch.equal(back.eval()(image), model(image))


def test_timms_model_with_another_number_of_classes_needs_its_own_config(tmp_path, timm):
    made.save_vit(timm, model := made.vit(timm), tmp_path / "base")
    model.reset_classifier(3)
    waypost.save(tmp_path / "run", {"model": model})
    with pytest.raises(waypost.MismatchError, match=r"head\.\w+ has shape \[3"):
        waypost.convert(tmp_path / "run", tmp_path / "out", to="hf", config=tmp_path / "base")
    made.save_vit(timm, model, tmp_path / "base")
    waypost.convert(tmp_path / "run", tmp_path / "out", to="hf", config=tmp_path / "base")
    assert_same(timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True), model)


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_a_sentence_model_keeps_its_modules(tmp_path, dtype):
    (model := made.sentences(tmp_path / "bert")).save(str(tmp_path / "base"))
    waypost.convert(tmp_path / "base", tmp_path / "zarr", to="zarr")
    waypost.convert(tmp_path / "zarr", tmp_path / "out", to="hf", dtype=dtype)
    ours = SentenceTransformer(str(tmp_path / "out")).encode(TEXTS)
    torch.testing.assert_close(ours, model.encode(TEXTS), check_dtype=False, atol=1e-6, rtol=0)


def test_a_trained_sentence_model_gets_its_own_dense_layer(tmp_path):
    (model := made.sentences(tmp_path / "bert")).save(str(tmp_path / "base"))
    waypost.save(tmp_path / "run", {"model": made.randomised(model)})
    waypost.convert(tmp_path / "run", tmp_path / "out", to="hf", config=tmp_path / "base")
    assert (SentenceTransformer(str(tmp_path / "out")).encode(TEXTS) == model.encode(TEXTS)).all()


def test_the_published_minilm_gives_the_same_embeddings(tmp_path):
    wanted = ["*.json", "*.txt", "model.safetensors"]
    base = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=wanted)
    waypost.convert(base, tmp_path / "run", to="sharded")
    waypost.convert(tmp_path / "run", tmp_path / "out", to="hf")
    texts = ["A checkpoint survives.", "word " * 400]
    assert (SentenceTransformer(str(tmp_path / "out")).encode(texts) == SentenceTransformer(base).encode(texts)).all()
