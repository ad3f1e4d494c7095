"""Rules for a part of the layers, and for a part of each head."""

import pytest
import torch

from tests.reshard.spec.layouts import assert_both_ways, gathered, indexed, ranks, trained
from waypost.errors import MismatchError

FILES = 'files: "r{tp}.pt"\n'


def test_only_the_last_rows_of_each_head_are_rotary(tmp_path):
    whole = indexed(q=(14, 3))
    pairs = whole["q"][torch.tensor([0, 1, 2, 3, 5, 4, 6, 7, 8, 9, 10, 12, 11, 13])]
    spec = FILES + "rules: [{stored: q, rotary: 2, rotary_rows: 4}]"
    assert_both_ways(tmp_path, spec, whole, ranks([{"q": pairs}]), tp=1)


def test_a_tensor_of_some_layers_gets_no_note_and_must_be_in_one(tmp_path):
    spec = FILES + 'numbers: {n: }\nrules: [{stored: "norm.{n}"}, {stored: "router.{n}", some_layers: true}]'
    norms = indexed(**{"norm.0": (2,), "norm.1": (2,)})
    _, report = gathered(tmp_path, spec, ranks([trained(norms | indexed(**{"router.1": (3,)}))]), settings={"tp": 1})
    assert not report.notes
    (tmp_path / "none").mkdir()
    with pytest.raises(MismatchError, match="nothing named like router"):
        gathered(tmp_path / "none", spec, ranks([trained(norms)]), settings={"tp": 1})
