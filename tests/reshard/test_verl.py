"""verl's rank files: real FSDP ranks write what waypost reads, and continue from what it writes."""

import json
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost
from tests.ranks import run_ranks
from tests.reshard import verl_ranks
from tests.reshard.cases import assert_same_bits, contents_of, tensors_of
from tests.reshard.conversions import files_in
from tests.reshard.hf_cases import assert_loads_as, tiny
from tests.reshard.verl_ranks import Model, Setup

ACTOR = "global_step_3/actor"
FSDP1 = Setup("fsdp")
# Each is saved by four ranks.
SETUPS = {
    "fsdp2": Setup(),
    "fsdp2_hybrid": Setup(fsdp_size=2),
    "fsdp2_frozen": Setup(tied=False, frozen=("embed", "layers.0.up")),
    "fsdp1": FSDP1,
    "fsdp1_hybrid": replace(FSDP1, fsdp_size=2),
    "fsdp1_no_mesh": replace(FSDP1, device_mesh=False),
    "fsdp1_frozen": replace(FSDP1, tied=False, frozen=("layers.0",)),
    "fsdp1_one_unit": replace(FSDP1, wrap=()),
    "fsdp1_with_norm": replace(FSDP1, wrap=("layers.0", "layers.1", "norm")),
    "fsdp1_orig": replace(FSDP1, use_orig_params=True, frozen=("layers.0.up", "norm.bias")),
    "fsdp1_own_policy": replace(FSDP1, wrap=("up", "down")),
}
SETTINGS = {"fsdp1_own_policy": {"wrap": ["layers.*.up", "layers.*.down"]}}
# Each runs the first setup's checkpoint under the second.
CHANGES = {
    "to_fsdp1": ("fsdp2", FSDP1, {"strategy": "fsdp"}),
    "to_fsdp2": ("fsdp1_no_mesh", Setup(), {"strategy": "fsdp2", "device": "cpu"}),
    "to_orig": (
        "fsdp2_frozen",
        replace(SETUPS["fsdp2_frozen"], strategy="fsdp", use_orig_params=True),
        {"strategy": "fsdp", "use_orig_params": True, "param_dtype": "float32"},
    ),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of the runs, and for each rank what each run had at its checkpoint and afterwards."""
    top = tmp_path_factory.mktemp("verl")
    return top, run_ranks(4, verl_ranks.train, {top / name: setup for name, setup in SETUPS.items()})


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs[0] / "fsdp1", tmp_path / "run")


def assert_continues(found, expected, exactly):
    assert found["now"].keys() == expected["now"].keys() and found["rate"] == expected["rate"]
    assert_same_bits(found["now"], expected["now"])
    if exactly:
        assert_same_bits(found["later"], expected["later"])
    torch.testing.assert_close(found["later"], expected["later"])


@pytest.mark.parametrize("name", SETUPS)
def test_the_model_and_the_named_optimizer_are_what_torch_gathers(runs, name):
    found = tensors_of(runs[0] / name, settings=SETTINGS.get(name))
    assert found.keys() == runs[1][0][name]["now"].keys()
    assert_same_bits(found, runs[1][0][name]["now"])
    contents = contents_of(runs[0] / name, settings=SETTINGS.get(name))
    assert contents.ties() == ({"head.weight": "embed.weight"} if SETUPS[name].tied else {})
    assert (contents.step, contents.rest["scheduler"]["last_epoch"]) == (3, 3)


@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_training_continues_at_another_world_size(runs, tmp_path, world_size):
    top, truths = runs
    cases = {name: (name, setup, {}) for name, setup in SETUPS.items()} | CHANGES
    if world_size == 3:
        cases = {name: case for name, case in cases.items() if case[1].fsdp_size < 0}
    if world_size == 4:
        cases["to_hybrid"] = ("fsdp1", SETUPS["fsdp1_hybrid"], {"fsdp_size": 2})
    for name, (source, _, settings) in cases.items():
        settings = settings | {"world_size": world_size}
        waypost.convert(top / source, tmp_path / name, to="verl", settings=SETTINGS.get(source), to_settings=settings)
    resumed = run_ranks(world_size, verl_ranks.resume, {tmp_path / name: case[1] for name, case in cases.items()})
    for name, (source, _, _) in cases.items():
        assert_continues(resumed[0][name], truths[0][source], exactly=world_size == 4 and name == source)
        assert [rank[name]["random"] for rank in resumed] == [rank[source]["random"] for rank in truths[:world_size]]
        # This also reads the form of pickle that waypost writes. On one rank, FSDP1's files do not mark the buffers.
        names = {"parameters": [name for name, _ in Model(SETUPS[source]).named_parameters()]}
        settings = SETTINGS.get(source, {}) | (names if world_size == 1 else {})
        assert_same_bits(tensors_of(tmp_path / name, settings=settings), truths[0][source]["now"])


def test_a_plain_loop_and_verl_continue_each_other(runs, tmp_path):
    model = Model(Setup())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1)
    waypost.load(runs[0] / "fsdp1", into={"model": model, "optimizer": optimizer})
    expected = runs[1][0]["fsdp1"]
    assert_same_bits(verl_ranks.gathered(model, optimizer), expected["now"])
    scheduler = torch.load(runs[0] / "fsdp1" / ACTOR / "extra_state_world_size_4_rank_0.pt", weights_only=False)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scheduler": scheduler["lr_scheduler"]}
    torch.save(state | {"step": 3}, tmp_path / "plain.pt")
    names = [name for name, _ in model.named_parameters()]
    settings = {"world_size": 2, "strategy": "fsdp", "device": "cpu", "parameters": names}
    waypost.convert(tmp_path / "plain.pt", tmp_path / "out", to="verl", parameter_names=names, to_settings=settings)
    assert_continues(run_ranks(2, verl_ranks.resume, {tmp_path / "out": FSDP1})[0]["out"], expected, exactly=False)


def test_what_another_source_does_not_show_is_asked_for(runs, tmp_path):
    waypost.convert(runs[0] / "fsdp2", tmp_path / "whole", to="sharded")
    for settings, message in (({}, "world_size=N"), ({"world_size": 2}, "strategy=fsdp or")):
        with pytest.raises(waypost.UsageError, match=message):
            waypost.convert(tmp_path / "whole", tmp_path / "out", to="verl", to_settings=settings)
    with pytest.raises(waypost.UnsupportedError, match=r"order of model\.parameters"):
        settings = {"world_size": 2, "strategy": "fsdp2"}
        waypost.convert(tmp_path / "whole", tmp_path / "out", to="verl", to_settings=settings)


def test_units_that_the_sizes_do_not_show_are_never_guessed(runs, tmp_path):
    source = runs[0] / "fsdp1_own_policy"
    contents = contents_of(source)
    assert not contents.optimizers["optimizer"].is_named and "--set 'wrap=" in " ".join(contents.notes)
    with pytest.raises(waypost.UnsupportedError, match="--set wrap="):
        waypost.convert(source, tmp_path / "out", to="verl", to_settings={"world_size": 2})
    with pytest.raises(waypost.MismatchError, match="do not have the sizes"):
        contents_of(source, settings={"wrap": "layers.*"})
    report = waypost.convert(source, tmp_path / "out", to="verl", only="model", to_settings={"world_size": 2})
    assert not any("optim" in path for path in report.files)


def test_a_flat_parameter_is_not_made_of_frozen_and_trained_ones(runs, tmp_path):
    with pytest.raises(waypost.UnsupportedError, match="use_orig_params=true"):
        waypost.convert(runs[0] / "fsdp2_frozen", tmp_path / "out", to="verl", to_settings={"strategy": "fsdp"})


def test_a_factored_optimizer_is_not_cut(tmp_path):
    model = Model(Setup())
    optimizer = torch.optim.Adafactor(model.named_parameters())
    model(torch.arange(5)).square().sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}, tmp_path / "plain.pt")
    settings = {"world_size": 2, "strategy": "fsdp2", "parameters": [name for name, _ in model.named_parameters()]}
    with pytest.raises(waypost.UnsupportedError, match=r"row_var of embed\.weight lacks .* --only model"):
        waypost.convert(tmp_path / "plain.pt", tmp_path / "out", to="verl", to_settings=settings)


def test_loras_weights_alone_take_the_names_of_those_that_were_trained(tmp_path):
    """The adapter of a vision tower gets no gradient from text, and then looks like a frozen weight."""
    weights = {f"{module}.lora_A.default.weight": torch.nn.Parameter(torch.rand(2, 3)) for module in ("vision", "text")}
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.rand(3, 3)), *weights.values()])
    (trained := weights[name := "text.lora_A.default.weight"]).sum().backward()
    optimizer.step()
    (tmp_path / "fsdp_config.json").write_text('{"FSDP_version": 2}')
    torch.save(weights, tmp_path / "model_world_size_1_rank_0.pt")
    torch.save(optimizer.state_dict(), tmp_path / "optim_world_size_1_rank_0.pt")
    assert not contents_of(tmp_path).optimizers["optimizer"].is_named
    found = tensors_of(tmp_path, parameter_names=[name])
    assert torch.equal(found[f"optimizer/{name}/exp_avg"], optimizer.state[trained]["exp_avg"])


@pytest.mark.parametrize("name", ["2.4-fsdp1", "2.4-no_mesh", "2.6-fsdp1", "2.8-fsdp1", "2.8-no_mesh", "2.8-fsdp2"])
def test_the_files_of_older_releases_of_torch_are_read(tmp_path, name):
    release = name.partition("-")[0]
    with tarfile.open(Path(__file__).parents[1] / f"fixtures/verl/torch-{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = tmp_path / name.partition("-")[2]
    found, expected = tensors_of(run), torch.load(run.with_suffix(".pt"))
    assert found.keys() == expected.keys()
    assert_same_bits(found, expected)


def test_files_of_several_parts_have_their_checksums_and_a_damaged_source_is_noticed(tmp_path):
    torch.save(weights := {"large": torch.rand(9, 1 << 20), "small": torch.rand(3, 5)}, tmp_path / "plain.pt")
    waypost.convert(tmp_path / "plain.pt", tmp_path / "three", to="verl", to_settings={"world_size": 3})
    waypost.convert(tmp_path / "three", tmp_path / "two", to="verl", to_settings={"world_size": 2})
    for rank in range(2):
        file = tmp_path / f"two/global_step_0/actor/model_world_size_2_rank_{rank}.pt"
        with zipfile.ZipFile(file) as archive:
            assert archive.testzip() is None
        found = {name: shard._local_tensor for name, shard in torch.load(file, weights_only=False).items()}
        assert_same_bits(found, {name: weight.chunk(2)[rank] for name, weight in weights.items()})
    with open(file, "r+b") as damaged:
        damaged.seek(1 << 20)
        damaged.write(b"damage")
    with pytest.raises(waypost.CorruptError, match="does not match its CRC"):
        waypost.convert(tmp_path / "two", tmp_path / "five", to="verl", to_settings={"world_size": 5})


def test_memory_grows_by_little_for_each_shard(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 64, bias=False) for _ in range(20)))
    optimizer = torch.optim.AdamW(model.named_parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}, tmp_path / "plain.pt")

    def peak(ranks):
        settings = {"world_size": ranks, "strategy": "fsdp2", "parameters": list(model.state_dict())}
        waypost.convert(tmp_path / "plain.pt", tmp_path / f"{ranks}", to="verl", to_settings=settings)
        tracemalloc.start()
        try:
            waypost.convert(tmp_path / f"{ranks}", tmp_path / "out", to="verl", dry_run=True)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # imports
    assert (peak(32) - peak(8)) / (24 * 20 * 3) < 900


def test_a_run_a_step_and_a_role_are_found(run):
    shutil.copytree(run / "global_step_3", run / "global_step_4")
    for url, step in ((run, 3), (run / "global_step_4", 4), (run / ACTOR, 3)):
        assert (contents_of(url).step, contents_of(url).format) == (step, "verl FSDP1, world size 4")
    assert contents_of(run, step=4).step == 4
    with pytest.raises(waypost.NotFoundError, match="no global_step_5; choose one of 3"):
        contents_of(run, step=5)


@pytest.mark.parametrize("kind", ["model", "optim", "extra_state"])
def test_a_missing_rank_and_one_rank_alone_are_refused(run, kind):
    with pytest.raises(waypost.NotFoundError, match=f"one part of a verl checkpoint; give {run / ACTOR}"):
        contents_of(run / ACTOR / f"{kind}_world_size_4_rank_0.pt")
    (run / ACTOR / f"{kind}_world_size_4_rank_3.pt").unlink()
    with pytest.raises(waypost.CorruptError, match=f"lacks {kind}_world_size_4_rank_3.pt"):
        contents_of(run)


def test_ranks_that_do_not_belong_together_are_refused(runs, run):
    actor = run / ACTOR
    for kind, change in (
        ("optim", lambda saved: saved["state"][1]["step"].add_(1)),
        ("extra_state", lambda saved: saved["lr_scheduler"].update(last_epoch=4)),
    ):
        saved = torch.load(file := actor / f"{kind}_world_size_4_rank_2.pt", weights_only=False)
        change(saved)
        torch.save(saved, file)
        with pytest.raises(waypost.MismatchError, match=f"{file.name}, so they are of different steps"):
            contents_of(run)
        shutil.copy(runs[0] / "fsdp1" / ACTOR / file.name, file)
    shutil.copy(actor / "optim_world_size_4_rank_0.pt", actor / "optim_world_size_4_rank_1.pt")
    with pytest.raises(waypost.MismatchError, match="one is a copy of the other"):
        contents_of(run)
    shutil.copy(actor / "model_world_size_4_rank_0.pt", actor / "model_world_size_4_rank_1.pt")
    with pytest.raises(waypost.MismatchError, match="another rank's file"):
        contents_of(run)
    shutil.copy(actor / "model_world_size_4_rank_0.pt", actor / "model_world_size_2_rank_0.pt")
    with pytest.raises(waypost.MismatchError, match="world sizes 2"):
        contents_of(run)


def test_replicas_that_differ_are_refused(runs, tmp_path):
    run = shutil.copytree(runs[0] / "fsdp2_hybrid", tmp_path / "run")
    saved = torch.load(file := run / ACTOR / "model_world_size_4_rank_3.pt", weights_only=False)
    saved["layers.1.scale"] += 1
    torch.save(saved, file)
    with pytest.raises(waypost.MismatchError, match=r"layers\.1\.scale.*rank_3\.pt"):
        waypost.load(run)
    assert_same_bits(tensors_of(run, settings={"buffers": "rank0"}), runs[1][0]["fsdp2_hybrid"]["now"])
    saved["norm.bias"]._local_tensor += 1
    torch.save(saved, file)
    with pytest.raises(waypost.MismatchError, match=r"a shard of model/norm\.bias"):
        waypost.load(run, settings={"buffers": "rank0"})


def test_the_critic_and_the_data_go_with_the_actor(runs, run, tmp_path):
    shutil.copytree(runs[0] / "fsdp2_frozen" / ACTOR, run / "global_step_3/critic")
    (run / "global_step_3/data.pt").write_bytes(b"the loader's state")
    report = waypost.convert(run, tmp_path / "out", to="verl", to_settings={"world_size": 2})
    assert not report.left_behind and (tmp_path / "out/global_step_3/data.pt").read_bytes() == b"the loader's state"
    critic = runs[1][0]["fsdp2_frozen"]["now"]
    assert_same_bits(tensors_of(tmp_path / "out/global_step_3/critic"), critic)
    assert_same_bits(tensors_of(run, model="critic"), critic)
    model = Model(SETUPS["fsdp2_frozen"])
    optimizer = torch.optim.AdamW(model.parameters())
    waypost.load(run, into={"critic": model, "critic_optimizer": optimizer})
    assert_same_bits(verl_ranks.gathered(model, optimizer), critic)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_sft_trainers_ranks_go_on_with_the_unread_samples(run, tmp_path, workers):
    def loader(rank, size):
        sampler = DistributedSampler(range(64), size, rank, drop_last=True)
        return StatefulDataLoader(range(64), 8 // size, sampler=sampler, num_workers=workers, drop_last=True)

    step = shutil.move(run / ACTOR, tmp_path / "global_step_3")
    expected = set()
    for rank in range(4):
        batches = iter(before := loader(rank, 4))
        for _ in range(3):
            next(batches)
        torch.save(before.state_dict(), step / f"data_{rank}.pt")
        expected |= {*next(batches).tolist()}
    waypost.convert(step, tmp_path / "out", to="verl", to_settings={"world_size": 2})
    found = set()
    for rank in range(2):
        (after := loader(rank, 2)).load_state_dict(torch.load(tmp_path / f"out/global_step_3/data_{rank}.pt"))
        found |= {*next(iter(after)).tolist()}
    assert found == expected and (tmp_path / "out/global_step_3/model_world_size_2_rank_1.pt").exists()


def test_overwriting_replaces_one_steps_files_of_any_world_size(runs, run, tmp_path):
    shutil.copytree(run / "global_step_3", run / "global_step_2")
    shutil.copytree(run / ACTOR, run / "global_step_3/critic")
    before, options = files_in(run), {"to": "verl", "to_settings": {"world_size": 2}}
    with pytest.raises(waypost.StorageError, match="--overwrite"):
        waypost.convert(runs[0] / "fsdp2", run, **options)
    waypost.convert(runs[0] / "fsdp2", run, overwrite=True, **options)
    assert contents_of(run / ACTOR).format == "verl FSDP2, world size 2"
    kept = {name: data for name, data in before.items() if not str(name).startswith(ACTOR)}
    assert kept.items() <= files_in(run).items()


def test_a_transformers_model_gives_its_order_and_comes_back_with_its_config(tmp_path):
    model = tiny("qwen2", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "base")
    optimizer = torch.optim.AdamW(sorted(model.named_parameters()))
    model(torch.arange(5)[None]).logits.square().sum().backward()
    optimizer.step()
    state = {"model": dict(sorted(model.state_dict().items())), "optimizer": optimizer.state_dict()}
    torch.save(state, tmp_path / "sorted.pt")
    settings = {"world_size": 1, "strategy": "fsdp2", "step": 1}
    waypost.convert(tmp_path / "sorted.pt", tmp_path / "run", to="verl", config=tmp_path / "base", to_settings=settings)
    saved = torch.load(tmp_path / "run/global_step_1/actor/optim_world_size_1_rank_0.pt", weights_only=False)["state"]
    for position, parameter in enumerate(model.parameters()):
        assert torch.equal(saved[position]["exp_avg"]._local_tensor, optimizer.state[parameter]["exp_avg"])
    waypost.convert(tmp_path / "run", tmp_path / "hf", to="hf")
    assert_loads_as(tmp_path / "hf", model)


def test_it_is_written_without_torch_and_loads_without_a_process_group(runs, tmp_path):
    script = (
        "import sys, waypost; waypost.convert(*sys.argv[1:], to='verl', to_settings={'world_size': 2});"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, runs[0] / "fsdp2", tmp_path / "out"], check=True, timeout=120)
    saved = torch.load(tmp_path / "out" / ACTOR / "model_world_size_2_rank_1.pt", weights_only=False)["embed.weight"]
    assert (saved.device_mesh.mesh.tolist(), saved.device_mesh.mesh_dim_names) == ([0, 1], ("fsdp",))
    assert torch.equal(saved._local_tensor, runs[1][0]["fsdp2"]["now"]["model/embed.weight"][7:])
    assert json.loads((tmp_path / "out" / ACTOR / "fsdp_config.json").read_text()) == {
        "FSDP_version": 2,
        "world_size": 2,
    }


def test_a_run_is_resized_and_replaced_on_s3(runs, s3_root):
    waypost.convert(runs[0] / "fsdp1", f"{s3_root}/a", to="verl", to_settings={"world_size": 3})
    waypost.convert(f"{s3_root}/a", f"{s3_root}/b", to="verl")
    waypost.convert(f"{s3_root}/a", f"{s3_root}/b", to="verl", to_settings={"world_size": 2}, overwrite=True)
    assert_same_bits(tensors_of(f"{s3_root}/b/{ACTOR}"), runs[1][0]["fsdp1"]["now"])
