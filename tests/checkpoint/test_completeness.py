"""A state that lacks some of what an optimizer trains would resume with those weights reset."""

import pytest
import torch
from torch import nn

import waypost


def test_a_trained_parameter_that_the_state_lacks_is_refused(tmp_path):
    model, temperature = nn.Linear(3, 2), nn.Parameter(torch.ones(5))
    state = {"model": model, "optimizer": torch.optim.Adam([*model.parameters(), temperature])}
    with pytest.raises(waypost.StateError, match=r"optimizer trains a parameter of shape \[5\] that is nowhere"):
        waypost.save(tmp_path, state, 1)
    waypost.save(tmp_path, state | {"temperature": temperature}, 2)
    assert waypost.load(tmp_path)["temperature"].tolist() == [1] * 5


@pytest.mark.parametrize("case", ["frozen", "state_dict", "alone"])
def test_an_optimizer_may_have_parameters_that_are_frozen_or_saved_in_another_way(tmp_path, case):
    body, head = nn.Linear(3, 4), nn.Linear(4, 2)
    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=0.25)
    body.requires_grad_(case != "frozen")
    weights = {"frozen": {"head": head}, "state_dict": {"head": head, "body": body.state_dict()}, "alone": {}}[case]
    waypost.save(tmp_path, {"optimizer": optimizer, **weights})
    optimizer.param_groups[0]["lr"] = 1
    waypost.load(tmp_path, into={"optimizer": optimizer, **weights})
    assert optimizer.param_groups[0]["lr"] == 0.25
