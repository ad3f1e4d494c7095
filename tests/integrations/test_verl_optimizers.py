"""Under FSDP, these optimizers keep state that describes each rank's piece, and that no other world size can use."""

from functools import partial
from unittest import mock

import bitsandbytes
import pytest
import torch
import torchao.optim
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import waypost
from tests.ranks import run_ranks
from tests.reshard.cases import assert_same_bits, contents_of, tensors_of
from tests.reshard.verl_ranks import Job, Model, Setup

BITSANDBYTES = partial(bitsandbytes.optim.AdamW8bit, min_8bit_size=40)


class QuantisedAtAnySize(torchao.optim.AdamW8bit):
    """torchao quantises only the state of parameters with 4,096 elements."""

    def _new_buffer(self, parameter, signed):
        local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        zeros = self._subclass_zeros(local, signed, 1) if local.numel() else torch.zeros_like(local)
        if local is parameter:
            return zeros
        layout = {"shape": parameter.shape, "stride": parameter.stride()}
        return parameter.from_local(zeros, parameter.device_mesh, parameter.placements, **layout)


SETUPS = {
    "bitsandbytes": Setup("fsdp", optimizer=BITSANDBYTES),
    "bitsandbytes_orig": Setup("fsdp", optimizer=BITSANDBYTES, use_orig_params=True),
    "torchao_fsdp1": Setup("fsdp", optimizer=QuantisedAtAnySize),
    "torchao_fsdp2": Setup(optimizer=QuantisedAtAnySize),
    "adafactor": Setup("fsdp", optimizer=partial(transformers.Adafactor, relative_step=False)),
}


def train(_, top):
    weights = {}
    for name, setup in SETUPS.items():
        job = Job(setup, seed=0)
        with mock.patch("torch.compile", lambda function, **_: function):
            job.step()
        job.save(top / name / "global_step_1/actor")
        whole = get_state_dict(job.model, [], options=StateDictOptions(full_state_dict=True))[0]
        weights[name] = {f"model/{key}": weight.clone() for key, weight in whole.items()}
    return weights


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    top = tmp_path_factory.mktemp("verl")
    return top, run_ranks(2, train, top)[0]


@pytest.mark.parametrize("name", SETUPS)
def test_the_optimizer_is_left_behind_and_the_weights_convert(runs, tmp_path, name):
    source, options = runs[0] / name / "global_step_1", {"to": "verl", "to_settings": {"world_size": 3}}
    assert "optimizer" in dict(contents_of(source).left_behind)
    with pytest.raises(waypost.UnsupportedError, match=r"could not continue without optimizer: .* --only model"):
        waypost.convert(source, tmp_path / "out", **options)
    waypost.convert(source, tmp_path / "out", only="model", **options)
    assert_same_bits(tensors_of(tmp_path / "out"), runs[1][name])


def test_quantised_state_of_a_plain_loop_is_not_given_whole_to_each_rank(tmp_path):
    model = Model(Setup())
    optimizer, names = BITSANDBYTES(model.parameters()), [name for name, _ in model.named_parameters()]
    model(torch.arange(5)).square().sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}, tmp_path / "plain.pt")
    settings = {"world_size": 2, "strategy": "fsdp2", "parameters": names}
    with pytest.raises(waypost.UnsupportedError, match="FSDP cannot cut it"):
        waypost.convert(tmp_path / "plain.pt", tmp_path / "out", to="verl", parameter_names=names, to_settings=settings)
