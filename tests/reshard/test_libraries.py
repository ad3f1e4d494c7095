"""Side files, header metadata and the list of what is left behind, on folders that the real libraries wrote."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import waypost
from tests.integrations.tiny_models import llama, tokenizer
from waypost.cli.commands import app
from waypost.reshard.files.side_names import is_processor_file
from waypost.reshard.formats.hf import precision

DIFFUSERS = "diffusion_pytorch_model"


@pytest.fixture
def top(tmp_path):
    """See tests/frameworks/library_fixtures.py."""
    with tarfile.open(Path(__file__).parents[1] / "fixtures/libraries.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def weights_of(folder, pattern="*.safetensors"):
    return {name: one for file in folder.glob(pattern) for name, one in load_file(file).items()}


def metadata_of(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def left(report):
    return {name for names, _ in report.left_behind for name in names.split(", ")}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("via", ["hf", "sharded", "zarr", "dcp"])
@pytest.mark.parametrize("name", ["wan", "timm", "sentences"])
def test_a_folder_comes_out_as_its_library_wrote_it(top, name, via):
    first = waypost.convert(top / name, top / "between", to=via)
    second = waypost.convert(top / "between", top / "out", to="hf")
    assert (left(first), left(second)) == ({"README.md"} if name == "sentences" else set(), set())
    ours, theirs = files_of(top / "out"), files_of(top / name)
    assert ours.keys() == theirs.keys() - {"README.md"}
    assert all(
        ours[path] == theirs[path] for path in ours if "/" in path or not path.endswith((".safetensors", "config.json"))
    )
    assert json.loads(ours["config.json"]) == json.loads(theirs["config.json"])
    assert_same(weights_of(top / "out"), weights_of(top / name))


def test_shards_and_variants(top):
    plain, half = (load_file(top / f"pipeline/unet/{DIFFUSERS}{variant}.safetensors") for variant in ("", ".fp16"))
    report = waypost.convert(top / "shards", top / "out", to="hf", shard_size="4kB")
    assert left(report) == {path.name for path in (top / "shards").glob("*fp16*")}
    index = json.loads((top / f"out/{DIFFUSERS}.safetensors.index.json").read_text())["weight_map"]
    assert_same({name: load_file(top / "out" / file)[name] for name, file in index.items()}, plain)
    for file in (f"shards/{DIFFUSERS}.safetensors.index.fp16.json", f"pipeline/unet/{DIFFUSERS}.fp16.safetensors"):
        waypost.convert(top / file, top / "out", to="hf", overwrite=True)
        assert files_of(top / "out").keys() == {"config.json", f"{DIFFUSERS}.safetensors"}
        assert_same(weights_of(top / "out"), half)
    with pytest.raises(waypost.NotFoundError, match="one part of"):
        waypost.load(next((top / "shards").glob("*fp16-00001*")))
    (top / f"pipeline/unet/{DIFFUSERS}.safetensors").rename(ema := top / f"pipeline/unet/{DIFFUSERS}.ema.safetensors")
    with pytest.raises(waypost.NotFoundError, match="variants ema, fp16"):
        waypost.load(top / "pipeline/unet")
    ema.unlink()
    assert_same(waypost.load(top / "pipeline/unet")["model"], half)
    next((top / "shards").glob(f"{DIFFUSERS}-00002*")).unlink()
    with pytest.raises(waypost.CorruptError, match=r"00002.* is missing"):
        waypost.load(top / "shards")


def test_a_pipeline_names_its_models(top):
    for source, config in ((top / "pipeline", None), (top / "shards", top / "pipeline")):
        with pytest.raises(waypost.NotFoundError, match=r"pipeline; give one of its models: \S*pipeline/unet$"):
            waypost.convert(source, top / "out", to="hf", config=config)


@pytest.mark.parametrize("name", ["wan", "timm"])
def test_an_export_is_held_to_the_weights_of_the_config_folder(top, name):
    weights = weights_of(top / name)

    def export(state, config=top / name):
        torch.save(state, top / "run.pt")
        return waypost.convert(top / "run.pt", top / "out", to="hf", config=config, shard_size="1kB", overwrite=True)

    report = export({"state_dict": {f"net.{key}": one for key, one in weights.items()} | {"loss.scale": torch.ones(1)}})
    assert "model/loss.scale" in left(report)
    assert_same(weights_of(top / "out"), weights)
    assert name != "timm" or files_of(top / "out").keys() == {"config.json", "model.safetensors"}
    first, *others = weights
    for state, why in [
        ({key: weights[key] for key in others}, f"lacks {first}"),
        (weights | {first: torch.zeros(7)}, rf"{first} has shape \[7\]"),
        (weights | {"blocks.0.lora.down.weight": torch.rand(7)}, "lora.down"),
    ]:
        with pytest.raises(waypost.MismatchError, match=why):
            export(state)
    with pytest.raises(waypost.UnsupportedError, match="cannot be checked"):
        export(weights, top / name / "config.json")


def test_a_cast_keeps_in_float32_what_a_base_in_16_bits_does(top, monkeypatch):
    monkeypatch.setattr(precision, "modules_in_float32", lambda _: None)  # as where diffusers is not installed
    waypost.convert(top / "wan", top / "out", to="hf", dtype="bfloat16", config=top / "wan-bfloat16")
    assert_same(weights_of(top / "out"), weights_of(top / "wan-bfloat16"))


def test_a_sentence_models_trained_modules_replace_those_of_the_config_folder(top):
    state = torch.load(top / "sentences.pt")
    waypost.convert(top / "sentences.pt", top / "out", to="hf", config=top / "sentences")
    assert_same(weights_of(top / "out/2_Dense"), {name[2:]: one for name, one in state.items() if name[0] == "2"})
    torch.save({name: one for name, one in state.items() if name[0] == "0"}, top / "part.pt")
    with pytest.raises(waypost.MismatchError, match="no weights in the module 2"):
        waypost.convert(top / "part.pt", top / "other", to="hf", config=top / "sentences")


@pytest.mark.parametrize("via", ["safetensors", "sharded", "zarr", "dcp"])
def test_a_header_comes_back(top, via):
    waypost.convert(top / "lora.safetensors", top / "between", to=via)
    assert not waypost.convert(top / "between", top / "out.safetensors", to="safetensors").left_behind
    assert "lora_adapter_metadata" in metadata_of(top / "out.safetensors")
    assert metadata_of(top / "out.safetensors") == metadata_of(top / "lora.safetensors")
    assert_same(load_file(top / "out.safetensors"), load_file(top / "lora.safetensors"))


def test_a_header_that_cannot_stay_is_named(tmp_path):
    metadata = {"ss_network_alpha": "4", "modelspec.title": "a style", "sshs_model_hash": "0123"}
    save_file({"w": torch.rand(2)}, source := tmp_path / "kohya.safetensors", metadata)
    ((name, _),) = waypost.convert(source, tmp_path / "out.pt", to="torch").left_behind
    assert all(key in name for key in metadata)
    report = waypost.convert(source, tmp_path / "out.safetensors", to="safetensors", dtype="float16")
    assert left(report) == {"the header's sshs_model_hash"}
    assert metadata_of(tmp_path / "out.safetensors").keys() == {"format", "ss_network_alpha", "modelspec.title"}


def test_every_shard_gets_the_header_of_the_source(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    metadata = {"format": "pt", "modelspec.title": "a model"}
    save_file(weights_of(tmp_path / "base"), tmp_path / "base/model.safetensors", metadata)
    waypost.convert(tmp_path / "base", tmp_path / "out", to="hf", shard_size="30kB")
    assert [metadata_of(file) for file in (tmp_path / "out").glob("*.safetensors")] == [metadata] * 3


def test_every_file_that_a_tokenizer_of_transformers_names_is_carried():
    sources = (path.read_text() for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"))
    tables = (table for text in sources for table in re.findall(r"(?m)^VOCAB_FILES_NAMES = \{[^}]*\}", text))
    names = {name for table in tables for name in re.findall(r': "([^"]+)"', table)}
    assert len(names) > 20 and not [name for name in names if not is_processor_file(name)]


def test_further_tokenizers_and_templates_travel_and_all_else_is_named(tmp_path):
    llama().save_pretrained(base := tmp_path / "base")
    for folder in (base, base / "qformer_tokenizer"):
        tokenizer().save_pretrained(folder)
    carried = files_of(base).keys()
    assert "additional_chat_templates/tools.jinja" in carried
    others = ["README.md", ".gitattributes", "modeling.py", "qformer_tokenizer/code.py", "pytorch_model.bin"]
    others += ["onnx/model.onnx", *(f"results-{at}.json" for at in range(20))]
    for path in others:
        (base / path).parent.mkdir(exist_ok=True)
        (base / path).write_text("{}")
    named = {path.removesuffix("/model.onnx") for path in others}
    for overwrite in (False, True):
        assert left(waypost.convert(base, tmp_path / "run", to="sharded", overwrite=overwrite)) == named
        assert not waypost.convert(tmp_path / "run", tmp_path / "out", to="hf", overwrite=overwrite).left_behind
        assert files_of(tmp_path / "out").keys() == carried
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer().chat_template
    (tmp_path / "out/qformer_tokenizer/added_tokens.json").write_text("{}")
    waypost.convert(base, tmp_path / "out", to="hf", overwrite=True)
    assert files_of(tmp_path / "out").keys() == carried
    assert left(waypost.convert(base, tmp_path / "one.pt", to="torch")) == named | carried - {"model.safetensors"}
    report = waypost.convert(tmp_path / "one.pt", tmp_path / "again", to="hf", config=base)
    assert left(report) == {f"base/{path}" for path in (*named, "model.safetensors")}


def test_a_users_files_with_names_like_a_tokenizers_neither_travel_nor_are_replaced(tmp_path):
    own = ["hf_tokens.txt", "wandb_config.json", "prompt_template.txt", "word_counts.json", "templates/page.html"]
    own += ["speaker_data/1.wav", "tokenizer_corpus/1.txt", "tokenizer/corpus.txt"]
    for folder in ("base", "out"):
        llama().save_pretrained(tmp_path / folder)
        for path in own:
            (tmp_path / folder / path).parent.mkdir(exist_ok=True)
            (tmp_path / folder / path).write_text(folder)
    (tmp_path / "out/dict.txt").write_text("out")
    report = waypost.convert(tmp_path / "base", tmp_path / "out", to="hf", overwrite=True)
    assert left(report) == {path.partition("/")[0] for path in own}
    assert {(tmp_path / "out" / path).read_text() for path in (*own, "dict.txt")} == {"out"}


@pytest.mark.parametrize(
    ("given", "replaced"),
    [
        (["preprocessor_config.json"], []),
        (["processor_config.json"], ["preprocessor_config.json"]),
        (["chat_template.jinja"], ["chat_template.json"]),
        (["special_tokens_map.json"], []),
        (["vocab.txt", "tokenizer_config.json"], ["tokenizer.json", "chat_template.jinja"]),
    ],
)
def test_the_config_folder_replaces_only_the_parts_that_it_has(tmp_path, given, replaced):
    own = ["tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"]
    own += ["chat_template.jinja", "chat_template.json"]
    for folder, names in (("source", own), ("given", given)):
        llama().save_pretrained(tmp_path / folder)
        for name in names:
            (tmp_path / folder / name).write_text(folder)
    waypost.convert(tmp_path / "source", tmp_path / "out", to="hf", config=tmp_path / "given")
    found = {name: data for name, data in files_of(tmp_path / "out").items() if name in (*own, *given)}
    assert found == {name: b"source" for name in own if name not in replaced} | dict.fromkeys(given, b"given")


@pytest.mark.parametrize("kind", ["run", "zarr", "dcp", "inside"])
def test_the_command_says_that_nothing_is_left_behind_only_if_that_is_so(tmp_path, kind):
    def convert():
        arguments = ["convert", str(source), str(tmp_path / "out"), "--to", "zarr", "--overwrite"]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).output

    state, source = {"model": {"w": torch.rand(2)}}, tmp_path / kind
    waypost.save(tmp_path / "run", state)
    if kind == "zarr":
        waypost.convert(tmp_path / "run", source, to="zarr")
    elif kind != "run":
        dcp.save(state, checkpoint_id=source / "last" if kind == "inside" else source)
    assert "nothing is left behind" in convert()
    for name in ("config.json", "notes.txt"):
        (source / name).write_text('{"width": 2}')
    output = convert()
    assert "nothing is left behind" not in output and "config.json" in output and "notes.txt" in output


def test_overwriting_removes_what_a_loader_would_take_and_keeps_the_rest(top):
    own = ["ds_config.json", "my_vocab.txt", "README.md", "2_Dense/notes.md", "model.ema.safetensors"]
    for path in own:
        (top / "sentences" / path).write_text("mine")
    shutil.copy(top / "sentences/model.safetensors", top / "sentences/model.fp16.safetensors")
    waypost.convert(top / "wan", top / "sentences", to="hf", overwrite=True)
    assert files_of(top / "sentences").keys() == {*own, *files_of(top / "wan")}


def test_side_folders_travel_through_s3(top, s3_root):
    for overwrite in (False, True):
        waypost.convert(top / "sentences", f"{s3_root}/hf", to="hf", overwrite=overwrite)
        assert not waypost.convert(f"{s3_root}/hf", f"{s3_root}/run", to="sharded", overwrite=overwrite).left_behind
    assert not waypost.convert(f"{s3_root}/run", top / "out", to="hf").left_behind
    assert files_of(top / "out").keys() == files_of(top / "sentences").keys() - {"README.md"}
