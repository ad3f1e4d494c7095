import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import waypost
from tests.reshard.cases import as_torch, assert_same_bits, checkpoint_of, contents_of, expected_of, tensors_of
from tests.reshard.hf_cases import copy_of, edit_json, json_in, named, tiny
from waypost.errors import CorruptError, MismatchError, UnsupportedError

LLAMA, BIN, MOE = "hf_safetensors_sharded", "hf_bin_sharded", "hf_moe"
INDEX = "model.safetensors.index.json"
SECOND = {LLAMA: "model-00002-of-00003.safetensors", BIN: "pytorch_model-00002-of-00003.bin"}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9000\n"


def assert_is_case(folder, case):
    found, expected = tensors_of(folder), expected_of(case)
    assert found.keys() == expected.keys()
    assert_same_bits(found, expected)


def refusal(kind, folder):
    with pytest.raises(kind) as error:
        contents_of(folder)
    assert "\n" not in str(error.value)
    return str(error.value)


def drop_index(folder):
    next(folder.glob("*.index.json")).unlink()


@pytest.mark.parametrize("case", [LLAMA, BIN, MOE])
def test_the_fixtures_read_exactly_with_or_without_their_index(case, tmp_path):
    assert_is_case(checkpoint_of(case), case)
    contents = contents_of(checkpoint_of(case))
    assert contents.ties() == ({} if case == MOE else {"lm_head.weight": "model.embed_tokens.weight"})
    assert (contents.notes, contents.left_behind) == ([], [])
    drop_index(folder := copy_of(case, tmp_path))
    assert_is_case(folder, case)


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"], ids=["one file", "shards"])
def test_a_tied_head_is_missed_with_no_config_and_added_by_one(tmp_path, shard_size):
    model = tiny("llama", tie_word_embeddings=True)
    model.save_pretrained(folder := tmp_path / "hf", max_shard_size=shard_size)
    config = (folder / "config.json").rename(tmp_path / "config.json")
    assert any("no lm_head.weight" in note and "--config" in note for note in contents_of(folder).notes)
    report = waypost.convert(folder, tmp_path / "out.pt", to="torch", only="model", config=config)
    assert not any("lm_head" in note for note in report.notes)
    assert_same_bits(torch.load(tmp_path / "out.pt"), model.state_dict())


def test_reading_imports_no_framework_and_no_unneeded_spec():
    script = (
        "import sys; from waypost.reshard.formats import source; source.read_source(sys.argv[1], source.ReadOptions());"
        "print(sorted({'torch', 'transformers', 'waypost.reshard.spec'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-c", script, checkpoint_of(BIN)]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True) == "[]\n"


def test_a_snapshot_of_the_hubs_cache_reads_through_its_links(tmp_path):
    blobs, snapshot = copy_of(LLAMA, tmp_path), tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../{blobs.name}/{file.rename(blobs / str(number)).name}")
    assert_is_case(snapshot, LLAMA)
    (snapshot / SECOND[LLAMA]).resolve().unlink()
    assert SECOND[LLAMA] in refusal(waypost.WaypostError, snapshot)


def test_safetensors_win_and_other_files_are_listed(tmp_path):
    folder = shutil.copytree(checkpoint_of(BIN), copy_of(LLAMA, tmp_path), dirs_exist_ok=True)
    for name in ("modeling_own.py", "README.md", ".gitattributes"):
        (folder / name).write_text("raise SystemExit")
    assert_is_case(folder, LLAMA)
    code, others = contents_of(folder).left_behind
    assert code.name == "modeling_own.py"
    assert SECOND[BIN] in others.name
    assert "README" not in others.name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_reads_the_same_with_a_bom_and_crlf(encoding, tmp_path):
    for file in (folder := copy_of(MOE, tmp_path)).glob("*.json"):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert_is_case(folder, MOE)


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("case", [LLAMA, BIN])
@pytest.mark.parametrize("fault", ["missing", "truncated", "LFS pointer"])
def test_a_bad_shard_is_named(fault, case, indexed, tmp_path):
    shard = (folder := copy_of(case, tmp_path)) / SECOND[case]
    if not indexed:
        drop_index(folder)
    if fault == "missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:-100] if fault == "truncated" else POINTER)
    message = refusal(CorruptError, folder)
    assert message.startswith(f"{shard} is ")
    assert fault in message.removeprefix(str(shard))


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"model.embed_tokens.weight": SECOND[LLAMA]}, f"in {SECOND[LLAMA]}, which lacks it"),
        ({"model.embed_tokens.weight": None}, "lacks model.embed_tokens.weight"),
        ({"extra.weight": SECOND[LLAMA]}, "puts extra.weight"),
        ({"extra.weight": "../other.safetensors"}, "no file inside"),
        ({"extra.weight": "/other.safetensors"}, "no file inside"),
        ({"extra.weight": 3}, "malformed"),
    ],
)
def test_an_index_that_disagrees_is_named(changes, says, tmp_path):
    index = copy_of(LLAMA, tmp_path) / INDEX
    edit_json(index, weight_map={k: v for k, v in (json_in(index)["weight_map"] | changes).items() if v})
    message = refusal(CorruptError, index.parent)
    assert message.startswith(str(index))
    assert says in message


def test_an_index_that_forgets_a_shard_is_named(tmp_path):
    index = copy_of(LLAMA, tmp_path) / INDEX
    edit_json(index, weight_map={k: v for k, v in json_in(index)["weight_map"].items() if v != SECOND[LLAMA]})
    assert refusal(CorruptError, index.parent).startswith(f"{index} lists nothing in {SECOND[LLAMA]}")


def test_shards_that_are_no_set_are_refused(tmp_path):
    drop_index(folder := copy_of(LLAMA, tmp_path))
    shutil.copy(folder / SECOND[LLAMA], folder / "model-00003-of-00003.safetensors")
    assert "both hold" in refusal(CorruptError, folder)
    shutil.copy(folder / SECOND[LLAMA], folder / "model-00001-of-00001.safetensors")
    assert "several saves" in refusal(CorruptError, folder)


def test_gpt2_as_the_hub_has_it_gets_the_live_names(tmp_path):
    (model := tiny("gpt2")).save_pretrained(tmp_path)
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 16, 16).tril() for layer in range(2)}
    save_file(model.transformer.state_dict() | masks, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", without=["tie_word_embeddings"])
    assert tensors_of(tmp_path).keys() == named(model).keys()
    assert_same_bits(tensors_of(tmp_path), named(model))
    assert "h.0.attn.bias" in contents_of(tmp_path).left_behind[0].name

    edit_json(tmp_path / "config.json", architectures=["GPT2Model"])
    assert tensors_of(tmp_path).keys() == named(model.transformer).keys()


@pytest.mark.parametrize(
    ("without", "changes"),
    [
        (["tie_word_embeddings"], {}),
        ([], {"tie_word_embeddings": False}),
        ([], {"architectures": ["LlamaForSequenceClassification"]}),
    ],
)
def test_no_head_is_made_up(without, changes, tmp_path):
    edit_json((folder := copy_of(LLAMA, tmp_path)) / "config.json", without, **changes)
    assert "lm_head.weight" not in contents_of(folder).model


def test_a_users_spec_takes_the_place_of_mixtral(tmp_path):
    (spec := tmp_path / "same.yaml").write_text('rules:\n  - stored: "{name...}"\n')
    stored = json_in(checkpoint_of(MOE) / INDEX)["weight_map"]
    assert contents_of(checkpoint_of(MOE), spec=spec).model.keys() == stored.keys()
    assert_same_bits(tensors_of(checkpoint_of(MOE), spec="mixtral"), expected_of(MOE))


@pytest.mark.parametrize("lost", ["1.block_sparse_moe.experts.2.", "experts.1.w3", "experts.2."])
def test_a_lost_expert_is_an_error(lost, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if lost not in name}, file)
    assert "expert" in refusal(MismatchError, tmp_path)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_trainers_checkpoint_keeps_its_step_optimizer_and_scheduler(kind, tmp_path):
    model, folder = tiny(kind, tie_word_embeddings=True), tmp_path / "checkpoint-7"
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 10)
    model(tokens := torch.arange(12)[None], labels=tokens).loss.backward()
    optimizer.step()
    scheduler.step()
    model.save_pretrained(folder)
    transformers.TrainerState(global_step=7).save_to_json(folder / "trainer_state.json")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    torch.save(scheduler.state_dict(), folder / "scheduler.pt")
    torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")

    contents = contents_of(folder)
    assert (contents.step, contents.rest["scheduler"]) == (7, scheduler.state_dict())
    first = optimizer.state[next(model.parameters())]["exp_avg"]
    assert torch.equal(as_torch(contents.optimizers["optimizer"].slots["#0"]["exp_avg"]), first)
    assert any("--parameter-names" in note for note in contents.notes)
    assert [left.name for left in contents.left_behind] == ["the random generators"]

    parameters = dict(model.named_parameters())
    slots = {f"optimizer/{name}/{k}": v for name, p in parameters.items() for k, v in optimizer.state[p].items()}
    assert_same_bits(tensors_of(folder, parameter_names=list(parameters)), named(model) | slots)


def test_an_optimizer_of_single_experts_is_stacked_with_them(tmp_path):
    folder = copy_of(MOE, tmp_path)
    stored = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    state = {number: {"momentum_buffer": -tensor} for number, tensor in enumerate(stored.values())}
    torch.save({"state": state, "param_groups": [{"lr": 0.1, "params": list(state)}]}, folder / "optimizer.pt")
    slots = {f"optimizer/{name[6:]}/momentum_buffer": -tensor for name, tensor in expected_of(MOE).items()}
    assert_same_bits(tensors_of(folder, parameter_names=list(stored)), slots)


def test_a_quantised_model_is_copied_but_never_cast_or_rearranged(tmp_path):
    (source := tmp_path / "gptq").mkdir()
    stem = "model.layers.0.block_sparse_moe.experts.0.w1"
    weights = {f"{stem}.qweight": torch.arange(12, dtype=torch.int32), f"{stem}.scales": torch.rand(3).half()}
    save_file(weights, source / "model.safetensors")
    config = json.dumps({"model_type": "mixtral", "dtype": "float16", "quantization_config": {"quant_method": "gptq"}})
    (source / "config.json").write_text(config)

    waypost.convert(source, tmp_path / "zarr", to="zarr")
    waypost.convert(tmp_path / "zarr", tmp_path / "copy", to="hf")
    assert_same_bits(load_file(tmp_path / "copy/model.safetensors"), weights)
    assert (tmp_path / "copy/config.json").read_text() == config
    for origin in (source, tmp_path / "zarr"):
        for options in ({"dtype": "bf16"}, {"spec": "mixtral"}, {"to_spec": "torchtitan-llama"}):
            with pytest.raises(UnsupportedError, match=r"is quantised \(gptq\)"):
                waypost.convert(origin, tmp_path / "refused", to="safetensors", **options)


def test_an_adapter_has_the_names_of_its_file_and_is_no_model(tmp_path):
    weights = {f"base_model.model.q_proj.lora_{side}.weight": torch.rand(2, 2) for side in "AB"}
    (folder := tmp_path / "adapter").mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    assert_same_bits(tensors_of(folder), {f"model/{name}": tensor for name, tensor in weights.items()})
    with pytest.raises(waypost.NotFoundError, match=r"PEFT adapter.*--config"):
        waypost.convert(folder, tmp_path / "out", to="hf")
