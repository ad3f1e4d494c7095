"""No export goes unchecked: what does not fit the config's model, or the base's weights, is put right or refused."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import waypost
from tests.reshard.hf_cases import edit_json, json_in
from tests.reshard.model_types import assert_equal, randomised, stored_in, tiny_model
from waypost.errors import MismatchError, UnsupportedError, UsageError
from waypost.integrations.pretrained import pretrained_state
from waypost.reshard.formats.hf import asking

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# One that waypost describes itself, one with ties, one with stacked experts, and one whose modules are renamed.
KINDS = ["qwen3_moe", "bert", "olmoe", "vit"]


class Case:
    """A model, the folder that `save_pretrained` made of it, and a folder with only its config."""

    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        self.base, self.config, self.out = folder / "base", folder / "config", folder / "out"
        model.save_pretrained(self.base)
        shutil.copytree(self.base, self.config, ignore=shutil.ignore_patterns("*.safetensors"))
        self.state = model.state_dict()

    def saved(self, state):
        torch.save({"model": state}, self.folder / "run.pt")
        return self.folder / "run.pt"

    def export(self, state, **options):
        return waypost.convert(self.saved(state), self.out, to="hf", **{"config": self.config} | options)

    def assert_exported(self):
        assert_equal(stored_in(self.out), stored_in(self.base))

    def assert_refused(self, state, says, **options):
        with pytest.raises(MismatchError, match=says):
            self.export(state, **options)
        assert not self.out.exists()

    def in_a_layer(self):
        return next(name for name in reversed(self.state) if ".1." in name and name.endswith("weight"))


@pytest.fixture(params=KINDS)
def case(request, tmp_path):
    return Case(tiny_model(request.param), tmp_path)


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def convert_without_frameworks(*arguments):
    """The command, where neither torch nor transformers can be imported."""
    blocked = arguments[1].parent / "blocked"
    blocked.mkdir(exist_ok=True)
    for name in ("torch", "transformers"):
        (blocked / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(blocked), *sys.path])}
    command = [sys.executable, "-c", "from waypost.cli import main; main()", "convert", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("prefix", ["model.", "net.", "bert.", "policy.model."])
def test_a_wrappers_prefix_is_taken_off(case, prefix):
    report = case.export(under(prefix, case.state) | {"loss.weight": torch.ones(3)})
    case.assert_exported()
    assert "model/loss.weight" in [left.name for left in report.left_behind]


def test_of_two_models_the_user_chooses_one(case):
    teacher = {name: tensor + 1 for name, tensor in case.state.items()}
    state = under("student.", case.state) | under("teacher.", teacher)
    case.assert_refused(state, "under both student. and teacher.*--set prefix=student")
    with pytest.raises(UsageError, match="begins with pupil"):
        case.export(state, settings={"prefix": "pupil"})
    case.export(state, settings={"prefix": "student"})
    case.assert_exported()


def test_a_teacher_is_not_taken_for_a_student_that_has_adapters(case):
    student = {name.replace(".weight", ".inner.weight") if t.ndim == 2 else name: t for name, t in case.state.items()}
    case.assert_refused(under("student.", student) | under("teacher.", case.state), "both teacher. and student")


def test_an_adapter_beside_a_wrapped_model_is_left_out_only_on_request(case):
    state = under("net.", case.state) | {"soft_prompt": torch.ones(4, 96)}
    case.assert_refused(state, "adapter beside the model: soft_prompt.*prefix=net")
    case.export(state, settings={"prefix": "net"})
    case.assert_exported()


def test_a_missing_layer_or_tensor_is_refused(case):
    case.assert_refused({name: one for name, one in case.state.items() if ".1." not in name}, r"lacks \S+\.1\.")
    lost = case.in_a_layer()
    for config in (case.config, case.base):
        case.assert_refused({n: one for n, one in case.state.items() if n != lost}, f"lacks {lost}", config=config)


def test_a_further_layer_is_refused(case):
    further = {name.replace(".1.", ".2.", 1): one for name, one in case.state.items() if ".1." in name}
    case.assert_refused(case.state | further, r"would ignore \S+\.2\.")


@pytest.mark.parametrize("ending", ["lora_a", "adapter.down.weight", "ia3_l"])
def test_an_adapter_of_the_users_own_is_refused(case, ending):
    name = case.in_a_layer().removesuffix("weight") + ending
    case.assert_refused(case.state | {name: torch.ones(2, 3)}, f"would ignore {name}.*adapter", config=case.base)


def test_a_tensor_beside_the_model_is_left_out_only_on_request(case):
    state = case.state | {"v_head.summary.weight": torch.ones(1, 96)}
    case.assert_refused(state, "would ignore v_head.*leave_out")
    with pytest.raises(UsageError, match="matches no name"):
        case.export(state, settings={"leave_out": "value_head.*"})
    report = case.export(state, settings={"leave_out": "v_head.*"})
    case.assert_exported()
    assert "model/v_head.summary.weight" in [left.name for left in report.left_behind]


def test_a_prompt_beside_the_model_is_refused(case):
    state = under("base_model.", case.state) | {"prompt_encoder.default.embedding.weight": torch.ones(4, 96)}
    with pytest.raises(UnsupportedError, match="adapter"):
        case.export(state)


@pytest.mark.parametrize("kind", ["llama", "bert", "t5", "gemma3"])
def test_a_changed_vocabulary_needs_its_own_config(kind, tmp_path):
    case = Case(tiny_model(kind), tmp_path)
    case.model.resize_token_embeddings(140, mean_resizing=False)
    case.assert_refused(case.model.state_dict(), r"\[140.*should have \[131.*vocabulary was changed")
    case.model.save_pretrained(case.base)
    case.export(case.model.state_dict(), config=case.base / "config.json")
    case.assert_exported()


@pytest.mark.parametrize(
    ("kind", "head"),
    [("bert", "ForSequenceClassification"), ("bert", ""), ("distilbert", ""), ("llama", "ForSequenceClassification")],
)
def test_a_model_with_another_head_than_its_base_gets_its_own_class(kind, head, tmp_path):
    case = Case(tiny_model(kind), tmp_path)
    model = randomised(getattr(transformers, f"AutoModel{head}").from_pretrained(case.base))
    report = case.export(under("net.", model.state_dict()), config=case.base)
    model.save_pretrained(case.base)
    case.assert_exported()
    assert json_in(case.out / "config.json")["architectures"] == [type(model).__name__]
    assert any(type(model).__name__ in note for note in report.notes)


def test_another_head_is_refused_if_it_is_in_doubt_or_does_not_fit(tmp_path):
    case = Case(tiny_model("bert"), tmp_path)
    for lost in ("cls.", "cls.predictions.transform.dense."):
        state = {name: one for name, one in case.state.items() if not name.startswith(lost)}
        case.assert_refused(under("net.", state) | {"loss.weight": torch.ones(3)}, "lacks cls.predictions")
    ranker = transformers.BertForSequenceClassification.from_pretrained(case.base, num_labels=1)
    case.assert_refused(ranker.state_dict(), "not the BertForMaskedLM that its config names")
    ranker.config.save_pretrained(case.config)
    case.assert_refused(ranker.state_dict(), "may be a BertForMultipleChoice or a BertForSequenceClassification")


def test_a_model_is_written_under_the_older_names_that_its_base_has(tmp_path):
    case = Case(tiny_model("gemma3"), tmp_path)
    old = {name.replace("vision_tower.", "vision_tower.vision_model."): t for name, t in stored_in(case.base).items()}
    save_file(old, case.base / "model.safetensors")
    waypost.convert(case.base, tmp_path / "copy", to="hf")
    assert_equal(stored_in(tmp_path / "copy"), old)
    model = randomised(type(case.model).from_pretrained(case.base))
    case.export(model.state_dict(), config=case.base)
    model.save_pretrained(case.base)
    assert stored_in(case.base).keys() == old.keys()
    case.assert_exported()


@pytest.mark.parametrize("kind", ["gemma3", "bert"])
def test_a_quantised_folder_keeps_every_name(kind, tmp_path):
    case = Case(tiny_model(kind), tmp_path)
    stored = {name.removeprefix("bert."): one for name, one in stored_in(case.base).items()}
    stored |= {f"{name}.absmax": torch.rand(2) for name in stored if ".1." in name and name.endswith("weight")}
    save_file(stored, case.base / "model.safetensors")
    edit_json(case.base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    waypost.convert(case.base, case.out, to="hf")
    case.assert_exported()


def test_a_path_object_on_the_import_path_does_no_harm(tmp_path, monkeypatch):
    case = Case(tiny_model("bert"), tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    monkeypatch.setattr(asking, "_answerer", asking._Answerer())
    case.export(case.state)
    case.assert_exported()


@pytest.mark.parametrize("name", ["BertModel", "BertForSequenceClassification", "LlamaForSequenceClassification"])
def test_a_config_that_names_no_class_takes_the_one_that_fits(name, tmp_path):
    config = tiny_model("bert" if name.startswith("Bert") else "llama").config
    case = Case(randomised(getattr(transformers, name)(config)), tmp_path)
    edit_json(case.config / "config.json", without=["architectures"])
    case.export(under("model.", case.state))
    case.assert_exported()


def test_a_run_with_the_stored_names_is_written_as_it_is(case):
    """As one under transformers 4 has them."""
    case.export(under("net.", stored_in(case.base)))
    case.assert_exported()


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_ties_that_a_format_stored_apart_are_left_out_again(kind, tmp_path):
    case = Case(tiny_model(kind), tmp_path)
    dcp.save({"model": case.state}, checkpoint_id=tmp_path / "dcp")
    waypost.convert(tmp_path / "dcp", case.out, to="hf", config=case.config)
    case.assert_exported()


def test_a_head_that_was_trained_apart_is_never_lost(tmp_path):
    t5 = tiny_model("t5")
    t5.lm_head.weight = nn.Parameter(torch.rand_like(t5.lm_head.weight))
    case = Case(t5, tmp_path / "t5")
    case.export(case.state)
    case.assert_exported()
    case = Case(tiny_model("bert"), tmp_path / "bert")
    with pytest.raises(MismatchError, match="tie_word_embeddings"):
        case.export(case.state | {"cls.predictions.decoder.weight": torch.rand(131, 96)})


@pytest.mark.parametrize(("kind", "dtype"), [("t5", "float16"), ("deepseek_v3", "bfloat16")])
def test_a_cast_leaves_alone_what_the_model_keeps_in_float32(kind, dtype, tmp_path):
    case = Case(tiny_model(kind), tmp_path)
    truth = type(case.model).from_pretrained(case.base, dtype=dtype)
    truth.save_pretrained(tmp_path / "truth")
    report = case.export(under("net.", case.state), dtype=dtype)
    assert_equal(stored_in(case.out), stored_in(tmp_path / "truth"))
    assert {tensor.dtype for tensor in stored_in(case.out).values()} == {torch.float32, getattr(torch, dtype)}
    assert json_in(case.out / "config.json")["dtype"] == dtype
    assert any("keeps that in float32" in note for note in report.notes)


@pytest.mark.parametrize("way", ["hf", "sharded"])
def test_a_published_folder_keeps_its_other_head_and_its_old_names(way, tmp_path):
    case = Case(tiny_model("bert"), tmp_path)
    stored = stored_in(case.base) | {"bert.pooler.dense.weight": torch.rand(96, 96)}
    old = {name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for name, t in stored.items()}
    save_file(old | {"bert.embeddings.position_ids": torch.arange(72)[None]}, case.base / "model.safetensors")
    waypost.convert(case.base, tmp_path / "between", to=way)
    waypost.convert(tmp_path / "between", case.out, to="hf")
    assert_equal(stored_in(case.out), old)


def test_a_class_of_the_users_own_is_held_to_the_base_or_the_record(tmp_path):
    class Tagger(transformers.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert, self.crf = transformers.BertModel(config), nn.Linear(96, 5)
            self.post_init()

    case = Case(randomised(Tagger(tiny_model("bert").config)), tmp_path)
    with pytest.raises(UnsupportedError, match=r"cannot be checked.*base model's weights"):
        case.export(case.state)
    case.export(case.state, config=case.base)
    case.assert_exported()
    state = {"model": case.model}
    waypost.save(tmp_path / "run", state | pretrained_state(state))
    waypost.convert(tmp_path / "run", case.out, to="hf", overwrite=True)
    case.assert_exported()


def test_a_configs_code_is_never_run(tmp_path):
    case = Case(tiny_model("bert"), tmp_path)
    edit_json(case.base / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (case.base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    waypost.convert(case.base, tmp_path / "between", to="zarr")
    waypost.convert(tmp_path / "between", case.out, to="hf")
    case.assert_exported()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_moe", "mixtral"])
def test_the_built_in_families_need_no_framework(kind, tmp_path):
    case = Case(tiny_model(kind), tmp_path)
    run = case.saved(under("net.", case.state))
    done = convert_without_frameworks(run, case.out, "--to", "hf", "--config", case.config)
    assert done.returncode == 0, done.stderr
    case.assert_exported()


@pytest.mark.parametrize("kind", ["bert", "olmoe"])
def test_with_no_framework_the_bases_weights_are_the_guide(kind, tmp_path):
    case = Case(tiny_model(kind), tmp_path)
    state = under("net.", {name: tensor.clone() for name, tensor in case.state.items()})
    done = convert_without_frameworks(case.saved(state), case.out, "--to", "hf", "--config", case.config)
    assert done.returncode
    assert "cannot be checked" in done.stderr
    assert not case.out.exists()

    done = convert_without_frameworks(case.saved(state), case.out, "--to", "hf", "--config", case.base)
    assert done.returncode == 0, done.stderr
    case.assert_exported()

    del state[f"net.{case.in_a_layer()}"]
    done = convert_without_frameworks(case.saved(state), tmp_path / "no", "--to", "hf", "--config", case.base)
    assert f"lacks {case.in_a_layer()}" in " ".join(done.stderr.split())


def test_with_no_framework_renamed_modules_are_refused_and_a_folder_is_still_copied(tmp_path):
    case = Case(tiny_model("vit"), tmp_path)
    done = convert_without_frameworks(case.saved(case.state), case.out, "--to", "hf", "--config", case.base)
    assert "does not fit the base's own weights" in " ".join(done.stderr.split())

    assert convert_without_frameworks(case.base, tmp_path / "between", "--to", "dcp").returncode == 0
    assert convert_without_frameworks(tmp_path / "between", case.out, "--to", "hf").returncode == 0
    case.assert_exported()


def test_with_no_framework_a_cast_goes_by_the_bases_dtypes(tmp_path):
    case = Case(tiny_model("t5"), tmp_path)
    stored = {name: one if "layer_norm" in name else one.bfloat16() for name, one in stored_in(case.base).items()}
    save_file(stored, case.base / "model.safetensors")
    arguments = ("--to", "hf", "--config", case.base, "--dtype", "bf16")
    assert convert_without_frameworks(case.saved(case.state), case.out, *arguments).returncode == 0
    assert_equal(load_file(case.out / "model.safetensors"), stored)


def test_transformers_is_asked_without_importing_torch(tmp_path):
    case = Case(tiny_model("vit"), tmp_path)
    script = (
        "import json, sys, waypost; waypost.convert(sys.argv[1], sys.argv[2], to='hf', config=sys.argv[3]);"
        "print(json.dumps(sorted({'torch', 'transformers'} & sys.modules.keys())))"
    )
    command = [sys.executable, "-c", script, case.saved(case.state), case.out, case.config]
    assert json.loads(subprocess.check_output(command, timeout=200)) == []
    case.assert_exported()
