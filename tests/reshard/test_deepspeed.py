"""Reading DeepSpeed's checkpoints: the real ones, and variants made from them."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

import waypost
from tests.reshard.cases import CASES, FOREIGN, assert_same_bits, contents_of, expected_of, facts_of, tensors_of
from tests.reshard.deepspeed_files import MODEL_FILES, OPTIMIZER_FILES, copy_of, inner_optimizer, load, rewrite
from waypost.errors import CorruptError, MismatchError, NotFoundError, SpecError, UsageError
from waypost.reshard.files.file_tensors import FileRange

REAL = [folder for case in CASES if case.startswith("ds_") for folder in sorted((FOREIGN / case).glob("*/"))]


def assert_whole(url, case):
    found, expected = tensors_of(url), expected_of(case)
    assert_same_bits(found, expected)
    steps = {name.replace("/master", "/step") for name in expected if name.endswith("/master")}
    assert found.keys() == expected.keys() | steps
    assert {found[name].item() for name in steps} == {3}


def only(expected, prefix):
    return {name: tensor for name, tensor in expected.items() if name.startswith(prefix)}


@pytest.mark.parametrize("folder", REAL, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_real_checkpoints(folder):
    assert_whole(folder, folder.parent.name)
    contents, facts = contents_of(next(folder.glob("global_step*"))), facts_of(folder.parent.name)
    assert (contents.step, contents.ties(), contents.left_behind) == (3, facts["tied"], [])
    stages = list(facts.get("param_groups_by_stage", {0: facts.get("param_groups")}).values())
    for group, *truths in zip(contents.optimizers["optimizer"].groups, *stages, strict=True):
        assert group.parameters == list(dict.fromkeys(name for truth in truths for name in truth["params"]))
        for option in ("lr", "eps", "weight_decay"):
            assert group.options[option] == truths[0][option]


def test_files_that_need_not_be_opened_are_not_left_behind(tmp_path):
    waypost.convert(copy_of("ds_zero2_bf16", tmp_path), tmp_path / "universal", to="deepspeed")
    assert waypost.convert(tmp_path / "universal", tmp_path / "out", to="sharded").left_behind == []


def test_a_step_is_chosen_by_its_tag(tmp_path):
    tag = copy_of("ds_zero1_fp32", tmp_path)
    rewrite(
        shutil.copytree(tag, tag.with_name("global_step9")), MODEL_FILES, lambda saved: saved.update(global_steps=9)
    )
    (tag.parent / "latest").write_bytes(b"global_step9\r\n")
    assert (contents_of(tag.parent).step, contents_of(tag.parent, step=3).step) == (9, 3)
    with pytest.raises(NotFoundError, match="not of step 4"):
        contents_of(tag.parent, step=4)


@pytest.mark.parametrize("case", ["ds_zero2_bf16", "ds_zero3_subgroups"])
@pytest.mark.parametrize("in_group", [False, True])
def test_fused_adam_on_a_gpu(tmp_path, case, in_group):
    def count_in_ints(saved):
        for state in inner_optimizer(saved)["state"].values():
            del state["step"]
            state.update({} if in_group else {"step": 3})
        for group in inner_optimizer(saved)["param_groups"]:
            group["step"] = 3 if in_group else 0

    tag = copy_of(case, tmp_path)
    with patch("torch.serialization.location_tag", lambda _: "cuda:3"):
        rewrite(tag, OPTIMIZER_FILES, count_in_ints)
    assert b"cuda:3" in next(tag.glob(OPTIMIZER_FILES)).read_bytes()
    assert_whole(tag, case)


def test_zero3_weights_are_the_masters_in_the_training_dtype(tmp_path):
    def halve(saved):
        saved["module"] = {name: t if t.numel() else t.half() for name, t in saved["module"].items()}

    rewrite(tag := copy_of("ds_zero3_bf16", tmp_path), MODEL_FILES, halve)
    half = expected_of("ds_zero3_bf16")["optimizer/embed.weight/master"].half()
    assert_same_bits(tensors_of(tag), {"model/embed.weight": half, "model/head.weight": half})


@pytest.mark.parametrize("case", ["ds_zero2_bf16", "ds_pipeline"])
@pytest.mark.parametrize("elastic", [False, True])
def test_older_layouts(tmp_path, case, elastic):
    def age(saved):
        wrapper = saved["optimizer_state_dict"]
        del wrapper["param_slice_mappings"], wrapper["param_alignment_paddings"]
        wrapper["partition_count"] = wrapper["partition_count"][0]
        if elastic:
            states = zip(
                inner_optimizer(saved)["state"].values(), wrapper["single_partition_of_fp32_groups"], strict=True
            )
            wrapper["base_optimizer_state"] = [
                {slot: t[: len(master)] if t.ndim else t for slot, t in state.items()} for state, master in states
            ]

    def age_model(saved):
        del saved["checkpoint_parallel_dimensions"], saved["frozen_param_shapes"]
        saved["shared_params"] = [list(pair) for pair in saved["shared_params"].items()]

    rewrite(tag := copy_of(case, tmp_path), OPTIMIZER_FILES, age)
    rewrite(tag, "mp_rank*", age_model)
    assert_whole(tag, case)


def test_a_zero3_placeholder_is_never_taken_for_a_weight(tmp_path):
    rewrite(tag := copy_of("ds_zero3_bf16", tmp_path), MODEL_FILES, lambda saved: saved.pop("frozen_param_shapes"))
    contents = contents_of(tag)
    assert "pos.weight" not in contents.model
    assert [left.name for left in contents.left_behind] == ["model/pos.weight"]


def test_autotp_without_an_affine_map(tmp_path):
    tag = copy_of("ds_autotp", tmp_path)
    rewrite(tag, MODEL_FILES, lambda saved: saved["universal_checkpoint_info"].pop("affine_map"))
    assert_whole(tag, "ds_autotp")


def test_the_scheduler_and_the_clients_state(tmp_path):
    client = {"epoch": 2, "model": "small", "best": torch.tensor(0.5), "lr_scheduler": {"last_epoch": 3}}
    rewrite(tag := copy_of("ds_zero1_fp32", tmp_path), MODEL_FILES, lambda saved: saved.update(client))
    rest = contents_of(tag).rest
    assert (rest["epoch"], rest["client_model"], rest["scheduler"]) == (2, "small", {"last_epoch": 3})
    assert rest["deepspeed"]["global_samples"] == 12
    assert tensors_of(tag)["best"] == 0.5


def test_a_trainers_folder(tmp_path):
    root = copy_of("ds_zero3_bf16", tmp_path).parent
    save_file({"other": torch.ones(1)}, root / "model.safetensors")
    torch.save({"last_epoch": 3}, root / "scheduler.pt")
    (root / "config.json").write_text(json.dumps({"model_type": "llama"}))
    (root / "trainer_state.json").write_text("{}")
    assert_whole(root, "ds_zero3_bf16")
    contents = contents_of(root)
    assert (contents.rest["scheduler"], list(contents.side_files)) == ({"last_epoch": 3}, ["config.json"])
    assert [left.name for left in contents.left_behind] == ["model.safetensors", "the random generators"]


def test_the_model_file_alone_gives_the_model(tmp_path):
    for file in (tag := copy_of("ds_zero2_bf16", tmp_path)).glob(OPTIMIZER_FILES):
        file.unlink()
    assert_same_bits(tensors_of(tag), only(expected_of("ds_zero2_bf16"), "model/"))
    assert [left.name for left in contents_of(tag).left_behind] == ["optimizer"]


@pytest.mark.parametrize("case", ["ds_zero2_bf16", "ds_zero3_bf16"])
def test_quantised_moments_are_left_behind(tmp_path, case):
    def quantise(saved):
        for state in inner_optimizer(saved)["state"].values():
            state["exp_avg"] = state["exp_avg"].to(torch.uint8)

    rewrite(tag := copy_of(case, tmp_path), OPTIMIZER_FILES, quantise)
    found, expected = tensors_of(tag), {name: t for name, t in expected_of(case).items() if "exp_avg" not in name}
    assert_same_bits(found, expected)
    assert found.keys() == expected.keys()
    assert "quantised" in contents_of(tag).left_behind[0].why


def without_zero(tmp_path, flat):
    """A model file without ZeRO: with torch's own state, or with FP16_Optimizer's flat groups."""
    tag, expected = copy_of("ds_zero2_bf16", tmp_path), expected_of("ds_zero2_bf16")
    groups = [group["params"] for group in facts_of("ds_zero2_bf16")["param_groups"]]
    for file in tag.glob(OPTIMIZER_FILES):
        file.unlink()

    def slot(names, kind):
        parts = [expected[f"optimizer/{name}/{kind}"] for name in names]
        return torch.cat([part.flatten() for part in parts]) if flat else parts[0]

    stepped = [[names] if flat else [[name] for name in names] for names in groups]
    units = [names for group in stepped for names in group]
    inner = {
        "state": {at: {"exp_avg": slot(names, "exp_avg")} for at, names in enumerate(units)},
        "param_groups": [{"step": 3, "params": [units.index(names) for names in group]} for group in stepped],
    }
    masters = [[slot(names, "master") for names in group] for group in stepped]
    held = {"fp32_groups_flat": [group[0] for group in masters]} if flat else {"fp32_groups": masters}
    optimizer = {"optimizer_state_dict": inner, **held}
    rewrite(tag, MODEL_FILES, lambda saved: saved.update(optimizer=optimizer, param_shapes=None, shared_params=None))
    return tag, groups, {name: tensor for name, tensor in expected.items() if not name.endswith("_sq")}


@pytest.mark.parametrize("flat", [False, True])
def test_without_zero_the_user_names_the_parameters(tmp_path, flat):
    tag, groups, expected = without_zero(tmp_path, flat)
    unnamed = contents_of(tag)
    assert not unnamed.optimizers["optimizer"].is_named
    assert "--parameter-names" in " ".join(unnamed.notes)
    found = tensors_of(tag, parameter_names=groups)
    assert_same_bits(found, expected)
    assert found["optimizer/norm.bias/step"] == 3


def test_wrong_names_for_flat_groups_are_noticed(tmp_path):
    tag, (matrices, vectors), _ = without_zero(tmp_path, flat=True)
    with pytest.raises(MismatchError, match="not at that place"):
        contents_of(tag, parameter_names=[matrices[::-1], vectors])
    with pytest.raises(UsageError, match="do not fill group 1"):
        contents_of(tag, parameter_names=[matrices, vectors[:-1]])


def test_one_rank_holds_the_padding_of_its_moments(tmp_path):
    weight = torch.randn(3)
    model = {"module": {"w": weight}, "param_shapes": [{"w": weight.shape}], "dp_world_size": 1, "mp_world_size": 1}
    saved = {"single_partition_of_fp32_groups": [weight], "base_optimizer_state": [{"exp_avg": torch.arange(4.0)}]}
    torch.save(model, tmp_path / "mp_rank_00_model_states.pt")
    torch.save({"optimizer_state_dict": saved}, tmp_path / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    assert tensors_of(tmp_path)["optimizer/w/exp_avg"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("stage", [2, 3])
def test_many_ranks_and_no_bulk_read_while_planning(tmp_path, stage):
    ranks, sizes = 12, {"few": 5, "many": 120_001}
    masters = {name: torch.arange(size, dtype=torch.float32) for name, size in sizes.items()}

    def cut(flat, multiple):
        return torch.nn.functional.pad(flat, (0, -len(flat) % (multiple * ranks))).view(ranks, -1)

    flats = (
        cut(torch.cat([*masters.values()]), 2) if stage == 2 else torch.cat([cut(t, 1) for t in masters.values()], 1)
    )
    model = {
        "module": masters if stage == 2 else {name: torch.empty(0) for name in masters},
        "param_shapes": [{name: master.shape for name, master in masters.items()}],
        "buffer_names": [],
        "dp_world_size": ranks,
        "mp_world_size": 1,
    }
    keys = ("single_partition_of_fp32_groups", "base_optimizer_state")
    keys = keys if stage == 2 else ("fp32_flat_groups", "optimizer_state_dict")
    for rank, flat in enumerate(flats):
        inner = {"state": {0: {"exp_avg": -flat}}, "param_groups": [{"params": [0]}]}
        saved = {"optimizer_state_dict": {keys[0]: [flat.clone()], keys[1]: inner}}
        torch.save(saved, tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        if stage == 3 or not rank:
            torch.save(model, tmp_path / f"{f'zero_pp_rank_{rank}_' * (stage == 3)}mp_rank_00_model_states.pt")
    with patch.object(FileRange, "read_into", autospec=True, side_effect=FileRange.read_into) as reads:
        contents_of(tmp_path)
    assert sum(len(call.args[2]) for call in reads.call_args_list) < flats.nbytes // 10
    expected = {f"model/{name}": master for name, master in masters.items()}
    assert_same_bits(tensors_of(tmp_path), expected | {"optimizer/many/exp_avg": -masters["many"]})


def test_a_pipeline_with_tensor_parallelism(tmp_path):
    """Two stages of two ranks, as Megatron-DeepSpeed describes them."""
    whole = {name: torch.randn(4, 6) for name in ("tied_modules.ends.weight", "1.row", "1.norm", "2.gated", "2.mean")}

    def shard(name, tp):
        tensor = whole[name]
        cuts = {"1.row": tensor.chunk(2, 1)[tp], "1.norm": tensor, "2.gated": tensor[tp::2], "2.mean": tensor * 2 * tp}
        return cuts.get(name, tensor.chunk(2)[tp]).clone()

    info = {
        "parameter_with_row_parallelism_patterns": [r"\d+.row"],
        "tp_replicated_parameter_patterns": [r"\d+.norm"],
        "parameter_with_2_sub_params_cat_dim_0": [r"\d+.gated"],
        "parameter_to_average_patterns": [r"\d+.mean"],
    }
    for stage, tp in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        held = {name: shard(name, tp) for name in whole if name[0] in ("t", str(stage + 1))}
        own = {name[2:]: tensor for name, tensor in held.items() if name[0] != "t"}
        torch.save(own, tmp_path / f"layer_0{stage + 1}-model_0{tp}-model_states.pt")
        torch.save(
            {"weight": held["tied_modules.ends.weight"]}, tmp_path / f"layer_0{3 * stage}-model_0{tp}-model_states.pt"
        )
        model = {"module": None, "param_shapes": [{name: tensor.shape for name, tensor in held.items()}]}
        model |= {"dp_world_size": 1, "mp_world_size": 4, "universal_checkpoint_info": info}
        torch.save(model, tmp_path / f"mp_rank_0{2 * stage + tp}_model_states.pt")
        flat = torch.cat([tensor.flatten() for tensor in held.values()])
        saved = {"single_partition_of_fp32_groups": [flat], "base_optimizer_state": [{"exp_avg": -flat}]}
        torch.save(
            {"optimizer_state_dict": saved}, tmp_path / f"zero_pp_rank_0_mp_rank_0{2 * stage + tp}_optim_states.pt"
        )
    expected = {f"model/{name}": tensor for name, tensor in whole.items()}
    assert_same_bits(tensors_of(tmp_path), expected | {f"optimizer/{name}/exp_avg": -t for name, t in whole.items()})
    assert contents_of(tmp_path).model.keys() == whole.keys()
    for file in tmp_path.glob("layer_*-model_01-*"):
        file.unlink()
    with pytest.raises(CorruptError, match=r"model_01-model_states\.pt is missing"):
        contents_of(tmp_path)

    # Without ZeRO nothing names each rank's parameters.
    for file in tmp_path.glob("zero_*"):
        file.unlink()
    rewrite(tmp_path, "mp_rank_*", lambda saved: saved.pop("param_shapes"))
    with pytest.raises(SpecError, match="--set tp=N"):
        contents_of(tmp_path)
    with pytest.raises(CorruptError, match=r"model_01-model_states\.pt is missing"):
        contents_of(tmp_path, settings={"tp": 2})
    assert waypost.convert(tmp_path, tmp_path.with_suffix(".pt"), to="torch", settings={"tp": 1}, dry_run=True).tensors


def test_changed_weights_give_way_to_the_masters_when_asked(tmp_path):
    tag = copy_of("ds_zero2_bf16", tmp_path)
    rewrite(tag, MODEL_FILES, lambda saved: [t.mul_(3) for t in saved["module"].values()])
    with pytest.raises(MismatchError, match=r"mp_rank_00_model_states\.pt is not that of.*--master"):
        contents_of(tag)
    found = tensors_of(tag, master=True)
    assert torch.equal(found["model/head.weight"], expected_of("ds_zero2_bf16")["optimizer/embed.weight/master"])
    assert torch.equal(found["model/scale"], load(tag / "mp_rank_00_model_states.pt")["module"]["scale"])
