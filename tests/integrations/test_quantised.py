"""torchao's and bitsandbytes' tensors and optimizers. The truth is the same run, never stopped and never saved."""

from functools import partial

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torchao import optim as low_bit
from torchao import quantization as ao
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

import waypost
from tests.checkpoint.training import assert_same, bytes_of
from tests.ranks import run_ranks
from waypost.checkpoint.torch_compat.quantised import plain_tensors
from waypost.elastic.worker.tracked import TrackedState, digest_of
from waypost.integrations.dcp import Store

WIDTH = 256


class NF4Linear(nn.Linear):
    def forward(self, inputs):
        return linear_nf4(inputs, self.weight)


def by_torchao(config):
    def quantise(layer):
        ao.quantize_(model := nn.Sequential(layer), config)
        return model[0].requires_grad_(isinstance(config, type(int8_weight_only_quantized_training())))

    return quantise


def nf4(layer):
    base = NF4Linear(WIDTH, WIDTH, bias=False)
    base.weight = nn.Parameter(to_nf4(layer.weight.detach(), 64, 256), requires_grad=False)
    return base


def four_bit(layer, blocksize=64, **options):
    base = bnb.nn.Linear4bit(layer.in_features, layer.out_features, bias=False, **options)
    base.weight.data.copy_(layer.weight)
    base.weight.blocksize = blocksize
    return base.to("cpu")


def int8(layer):
    base = bnb.nn.Linear8bitLt(WIDTH, WIDTH, bias=False, has_fp16_weights=False)
    base.weight.data.copy_(layer.weight)
    return base.to("cpu")


def float8_training(layer):
    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    return convert_to_float8_training(nn.Sequential(layer), config=config)[0]


BASES = {
    "plain": lambda layer: layer,
    "int8": by_torchao(ao.Int8WeightOnlyConfig()),
    "int8 groups": by_torchao(ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32))),
    "float8": by_torchao(ao.Float8WeightOnlyConfig()),
    "intx": by_torchao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "nf4": nf4,
    "int8 training": by_torchao(int8_weight_only_quantized_training()),
    "float8 training": float8_training,
    "bnb nf4": partial(four_bit, quant_type="nf4"),
    "bnb fp4": partial(four_bit, compress_statistics=False),
    "bnb nf4 in bf16": partial(four_bit, quant_type="nf4", quant_storage=torch.bfloat16),
    "bnb nf4 in fp32": partial(four_bit, quant_type="nf4", quant_storage=torch.float32),
    "bnb int8": int8,
}
OPTIMIZERS = {
    "plain": torch.optim.AdamW,
    "8 bit": low_bit.AdamW8bit,
    "4 bit": low_bit.AdamW4bit,
    "fp8": low_bit.AdamWFp8,
    "bnb 8 bit": bnb.optim.AdamW8bit,
    "bnb paged": bnb.optim.PagedLion8bit,
}


@pytest.fixture(autouse=True)
def eager():
    """torchao compiles its optimizers' steps, which takes a compiler and a minute."""
    with torch.compiler.set_stance("force_eager"):
        yield


def build(base="plain", optimizer="plain", seed=0, rows=32, shard=lambda model: model):
    torch.manual_seed(seed)
    quantise = BASES[base] if isinstance(base, str) else base
    model = nn.Sequential(quantise(nn.Linear(WIDTH, WIDTH, bias=False)), nn.Linear(WIDTH, rows))
    shard(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return {"model": model, "optimizer": OPTIMIZERS[optimizer](trained, lr=0.01)}


def train(state, steps):
    losses = []
    for step in steps:
        torch.manual_seed(step)
        state["optimizer"].zero_grad()
        (loss := state["model"](torch.randn(16, WIDTH)).square().mean()).backward()
        state["optimizer"].step()
        losses.append(loss.item())
    return losses


def weights(state):
    return [bytes_of(part) for parameter in state["model"].parameters() for part in plain_tensors(parameter)]


def never_stopped(make):
    return train(state := make(), range(5))[2:], weights(state)


def save(root, make):
    with waypost.Checkpointer(root, state := make()) as checkpointer:
        train(state, range(2))
        handle = checkpointer.save(2)
        train(state, range(2, 3))
        assert handle.wait().healthy


def resume(root, make, used=0):
    train(state := make(seed=1), range(used))
    with waypost.Checkpointer(root, state) as checkpointer:
        assert checkpointer.restore().step == 2
        return train(state, range(2, 5)), weights(state)


@pytest.mark.parametrize(
    ("base", "optimizer"),
    [
        *((base, "8 bit" if base == "int8 training" else "plain") for base in list(BASES)[1:]),
        *(("plain", name) for name in list(OPTIMIZERS)[1:]),
    ],
)
def test_a_run_resumes_exactly_over_other_values(tmp_path, base, optimizer):
    make = partial(build, base, optimizer)
    save(tmp_path, make)
    expected = never_stopped(make)
    assert resume(tmp_path, make) == expected
    assert resume(tmp_path, make, used=1) == expected


@pytest.mark.parametrize(
    ("saved", "live", "fault"),
    [
        (("int8",), ("int8 groups",), r"block_size was \[1, 256\] and is \[1, 32\]"),
        (("int8",), ("float8",), "class Int8Tensor in the checkpoint, and of class Float8Tensor here"),
        (("int8",), ("plain",), "is not quantised here"),
        (("plain",), ("int8",), "is a plain tensor in the checkpoint"),
        (("bnb nf4",), (four_bit,), "is quantised with fp4 here"),
        (("bnb nf4",), (partial(four_bit, quant_type="nf4", blocksize=128),), "absmax has shape"),
        (("plain", "8 bit"), ("plain", "4 bit"), "OptimState8bit in the checkpoint, and of class OptimState4bit"),
        (("plain", "8 bit"), ("plain", "plain"), "which this optimizer does not keep"),
    ],
)
def test_another_quantisation_is_refused(tmp_path, saved, live, fault):
    save(tmp_path, partial(build, *saved))
    before = weights(state := build(*live, seed=1))
    with pytest.raises(waypost.MismatchError, match=f"{fault}.*Nothing was changed"):
        waypost.load(tmp_path, into=state, strict=False)
    assert weights(state) == before


@pytest.mark.parametrize("base", ["int8", "bnb fp4"])
def test_a_frozen_base_is_copied_late_and_stored_once(tmp_path, base, monkeypatch):
    monkeypatch.setattr("waypost.checkpoint.save.tensors.freeze._MAX_CLONED_BYTES", 0)
    state = {"model": nn.Sequential(BASES[base](nn.Linear(512, 2048, bias=False)))}
    with waypost.Checkpointer(tmp_path, state) as checkpointer:
        assert checkpointer.save(1).wait().blocked_by is None
        shared = sorted((tmp_path / "shared").iterdir())
        checkpointer.save(2)
    (second,) = tmp_path.glob("checkpoints/step-00000002*")
    assert shared and sorted((tmp_path / "shared").iterdir()) == shared
    assert sum(file.stat().st_size for file in second.iterdir()) < 40_000


def test_what_is_stored(tmp_path):
    models = {name: build(name)["model"] for name in ("int8", "bnb nf4", "float8 training")}
    waypost.save(tmp_path, models)
    loaded, weight = waypost.load(tmp_path), models["int8"][0].weight
    assert_same(loaded["int8"]["0.weight"]["qdata"], weight.qdata)
    description = loaded["int8"]["0.weight"]["#tensor"]
    assert (description["kind"], description["shape"]) == ("Int8Tensor", [WIDTH, WIDTH])
    assert description["settings"]["block_size"] == [1, WIDTH]
    torch.testing.assert_close(loaded["bnb nf4"], dict(models["bnb nf4"].state_dict()), rtol=0, atol=0)
    torch.testing.assert_close(loaded["float8 training"], dict(build()["model"].state_dict()), rtol=0, atol=0)
    with pytest.raises(waypost.StateError, match="4-bit weight without its scales"):
        waypost.save(tmp_path, {"weights": dict(models["bnb nf4"].named_parameters())})


def test_conversion_dcp_and_elastic_digests(tmp_path):
    make = partial(build, "int8", "4 bit")
    save(tmp_path / "run", make)
    waypost.convert(tmp_path / "run", tmp_path / "zarr", to="zarr")
    digests = []
    for seed, source in enumerate(("run", "zarr"), 1):
        waypost.load(tmp_path / source, into=(state := make(seed=seed)))
        TrackedState(state).check()
        digests.append(digest_of(TrackedState(state)))
    assert digests[0] == digests[1] != digest_of(TrackedState(make()))
    with Store(tmp_path / "dcp") as store:
        dcp.save({"model": state["model"].state_dict()}, storage_writer=store.writer(1), no_dist=True)
        other = make(seed=3)
        dcp.load({"model": other["model"].state_dict()}, storage_reader=store.reader(), no_dist=True)
    assert weights(other) == weights(state)


# The base, the optimizer, and the rows of the trained layer. Of 31 rows, only one rank's 16 are enough to quantise.
SHARDED = [
    ("nf4", "8 bit", 64),
    ("int8 training", "4 bit", 33),
    ("float8 training", "fp8", 32),
    ("bnb nf4 in fp32", "8 bit", 31),
]


def sharded(case, seed=0):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    torch.compiler.set_stance("force_eager")
    # One group of mixed dtypes is gathered as bytes. gloo cannot gather float8 as such.
    return build(*case[:2], seed, case[2], partial(fully_shard, mesh=mesh))


def resume_sharded(rank, root):
    outcomes = []
    for number, case in enumerate(SHARDED):
        save(f"{root}/{number}", make := partial(sharded, case))
        outcomes.append(resume(f"{root}/{number}", make) == never_stopped(make))
    return outcomes


def restore_sharded(rank, root):
    outcomes = []
    for number, case in enumerate(SHARDED):
        before = weights(state := sharded(case, seed=1))
        try:
            waypost.load(f"{root}/{number}", into=state)
            waypost.save(f"{root}/again-{number}", state)
            outcomes.append(train(state, [2])[0])
        except waypost.MismatchError as error:
            outcomes.append((str(error), weights(state) == before))
    return outcomes


def test_under_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_TEST_PRELOAD", __name__)
    assert run_ranks(2, resume_sharded, str(tmp_path)) == [[True] * len(SHARDED)] * 2
    *losses, (refusal, is_unchanged) = run_ranks(4, restore_sharded, str(tmp_path))[0]
    assert "resume with 2 rank(s)" in refusal and is_unchanged
    for number, loss in enumerate(losses):
        # Without FSDP, the same checkpoint gives the same tensors and the same loss.
        waypost.load(tmp_path / str(number), into=(state := build(*SHARDED[number][:2], 1, SHARDED[number][2])))
        waypost.save(tmp_path / f"whole-{number}", state)
        expected = waypost.load(tmp_path / str(number))
        for name in (f"again-{number}", f"whole-{number}"):
            assert_same(waypost.load(tmp_path / name), expected)
        assert train(state, [2])[0] == pytest.approx(loss, rel=1e-4)


def test_an_evaluation_on_a_cpu_that_repacks_weights_changes_nothing(tmp_path):
    def make(seed=0):
        state = build("bnb fp4", seed=seed)
        state["model"][0].support_avx512bf16_for_cpu = True
        return state

    with waypost.Checkpointer(tmp_path / "run", state := make()) as checkpointer:
        train(state, range(2))
        state["model"].eval()(torch.ones(1, WIDTH))
        checkpointer.save(2)
    assert resume(tmp_path / "run", make) == never_stopped(make)
    layer = (state := make())["model"][0]
    layer.weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(layer.weight.data, layer.weight.quant_state)
    for use in (waypost.Checkpointer, waypost.save):
        with pytest.raises(waypost.StateError, match="has repacked 0 for inference"):
            use(tmp_path / "refused", state)
