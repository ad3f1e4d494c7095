"""`waypost diff`."""

import math

import pytest
import torch

import waypost
from tests.cli.calling import failure, invoke, report, rows
from tests.reshard.cases import checkpoint_of
from tests.reshard.conversions import saved, weights
from tests.reshard.megatron_cases import UNRECORDED
from tests.universal_format.saving import flip_bit

NAN, INF, BIG = math.nan, math.inf, 1 << 60


@pytest.fixture
def pair(tmp_path):
    def save(first, second):
        for name, model in (("a.pt", first), ("b.pt", second)):
            saved(tmp_path / name, model if isinstance(model, dict) else {"w": torch.as_tensor(model)})
        return "diff", tmp_path / "a.pt", tmp_path / "b.pt"

    return save


@pytest.mark.parametrize(
    ("first", "second", "options", "elements", "largest"),
    [
        ([1.0, 2.0, 3.0], [1.0, 2.5, 3.25], [], 2, 0.5),
        ([1.0, 2.0, 3.0], [1.0, 2.5, 3.25], ["--atol", 0.25], 1, 0.5),
        ([1.0, 2.0], [1.0, 2.5], ["--atol", 0.5], 0, None),
        ([2.0], [4.0], ["--rtol", 0.5], 0, None),
        ([4.0], [2.0], ["--rtol", 0.5], 1, 2.0),
        ([NAN, INF, 1.0], [NAN, INF, 1.0], [], 0, None),
        ([NAN, INF, 1.0], [NAN, INF, 1.5], ["--atol", 1], 0, None),
        ([NAN, 1.0], [1.0, NAN], ["--atol", 1e30, "--rtol", 1], 2, "inf"),
        ([INF, 1.0], [-INF, INF], ["--rtol", 1e30], 2, "inf"),
        ([0.0], [-0.0], [], 1, 0.0),
        ([0.0], [-0.0], ["--atol", 0], 0, None),
        ([BIG], [BIG + 1], [], 1, 1.0),
        ([BIG, -BIG], [BIG + 1, -BIG - 3], ["--atol", 1], 1, 3.0),
        ([-(1 << 63)], [(1 << 63) - 1], ["--atol", 1], 1, 2.0**64),
        ([BIG + 1], torch.tensor([BIG], dtype=torch.uint64), ["--atol", 0], 1, 1.0),
        ([True, False], [True, True], [], 1, 1.0),
        ([1 + 1j], [1 + 3j], ["--atol", 1], 1, 2.0),
        ([1.001], torch.tensor([1.001]).bfloat16(), ["--rtol", 0.01], 0, None),
        (3.0, 4.0, [], 1, 1.0),
    ],
)
def test_numbers(pair, first, second, options, elements, largest):
    found = report(*pair(first, second), *options, status=int(elements > 0))
    assert [(one["elements"], one["largest"]) for one in found["differences"]] == [(elements, largest)] * (elements > 0)
    assert found["same"] == (not elements)


def test_dtypes_and_shapes(pair):
    ones = torch.ones(2, 3)
    assert "bfloat16" in report(*pair(ones, ones.bfloat16()), status=1)["differences"][0]["what"]
    assert report(*pair(ones, ones.bfloat16()), "--atol", 0)["within_tolerance"] == 1
    assert not report(*pair(ones, ones.T), "--atol", 9, status=1)["same"]


def test_a_difference_in_the_last_slab_is_found(pair):
    first = torch.zeros(3 << 20, dtype=torch.uint8)
    second = first.clone()
    second[-1] = 1
    assert report(*pair(first, second), status=1)["differences"][0]["elements"] == 1


def test_tensors_that_only_one_has(pair):
    command = pair(weights() | {"x": torch.ones(1)}, weights() | {"y": torch.ones(1)})
    shown = rows(invoke(*command, status=1))
    assert shown[2:] == ["model/x only in A", "model/y only in B", "DIFFERENT: 2 identical, 1 only in A, 1 only in B"]
    assert report(*command, "--common")["identical"] == report(*command, "--only", "model/[wb]")["identical"] == 2
    assert "no name in either" in failure(*command, "--only", "modle")
    assert not report(*pair({"x": torch.ones(1)}, {"y": torch.ones(1)}), "--common", status=1)["same"]


def test_plain_values_and_the_steps_of_one_run(tmp_path):
    for step in (1, 2):
        waypost.save(tmp_path, {"model": weights(), "rate": 0.1 * step, "best": NAN, "pair": (1, 2)}, step)
    found = report("diff", tmp_path, tmp_path, "--step-a", 1, status=1)
    assert [(one["name"], one["what"]) for one in found["differences"]] == [("rate", "0.1 and 0.2")]
    assert (found["a"]["step"], found["b"]["step"], found["identical"]) == (1, 2, 2)


def test_damage_and_wrong_usage(pair):
    command = pair(weights(), weights())
    assert "finite" in failure(*command, "--atol", "inf", status=2)
    flip_bit(command[2], 4000)
    assert "b.pt is damaged" in failure(*command)


def test_across_frameworks_and_layouts(tmp_path):
    universal = checkpoint_of("ds_universal_from_zero2")
    assert report("diff", universal.parent / "source", universal)["identical"] > 90
    waypost.convert(checkpoint_of("dcp_fsdp2_tp"), tmp_path / "run", to="sharded", mesh="3x2")
    assert report("diff", checkpoint_of("dcp_fsdp2_tp"), tmp_path / "run")["identical"] > 70


def test_megatron_against_hugging_face(tmp_path):
    megatron = checkpoint_of("megatron_tp_per_rank")
    waypost.convert(megatron, tmp_path / "hf", to="hf", settings=UNRECORDED)
    for sides in ((megatron, tmp_path / "hf"), (tmp_path / "hf", megatron)):
        assert report("diff", *sides, "--set", "standard=true")["identical"] > 10
    flip_bit(tmp_path / "hf" / "model.safetensors")
    (difference,) = report("diff", megatron, tmp_path / "hf", "--set", "standard=true", status=1)["differences"]
    assert difference["elements"] == 1
