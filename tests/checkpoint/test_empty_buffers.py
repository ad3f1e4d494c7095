"""Non-persistent buffers of a model that is built on the meta device and given memory by `to_empty()`."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import waypost
from tests.ranks import run_ranks
from waypost.checkpoint.state.buffers import BufferRecord


class Positions(nn.Module):
    def __init__(self, size=8, name="table", base=1.0):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.register_buffer(name, base + torch.arange(size), persistent=False)
        self.register_buffer("count", torch.zeros(2), persistent=False)

    def forward(self, inputs):
        return torch.cat([self.layer(inputs), next(self.buffers())])


def emptied(*arguments):
    with torch.device("meta"):
        return Positions(*arguments).to_empty(device="cpu")


def save_without_buffers(root, model):
    """As earlier releases did."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BufferRecord, "unchanged", lambda _: {})
        waypost.save(root, {"model": model})


FRESH_MEMORY = {
    "untouched": lambda model: model,
    "cast": lambda model: model.to(torch.float64),
    "zeros": lambda model: [buffer.zero_() for buffer in model.buffers()],
    "nan": lambda model: model.table.fill_(torch.nan),
}


@pytest.mark.parametrize("memory", FRESH_MEMORY.values(), ids=FRESH_MEMORY)
def test_small_buffers_are_restored_and_add_no_keys(tmp_path, memory):
    waypost.save(tmp_path, {"model": (saved := Positions())})
    memory(model := emptied())
    waypost.load(tmp_path, into={"model": model}, cast=True)
    assert (model.table.tolist(), model.count.tolist()) == (saved.table.tolist(), [0, 0])
    loaded = waypost.load(tmp_path)
    assert (list(loaded), list(loaded["model"])) == (["model"], list(saved.state_dict()))


@pytest.mark.parametrize("why", ["older", "large", "changed"])
def test_what_the_checkpoint_lacks_is_refused_until_it_is_filled(tmp_path, why):
    size = 1 << 16 if why == "large" else 8
    saved = Positions(size)
    if why == "older":
        save_without_buffers(tmp_path, saved)
    else:
        with waypost.Checkpointer(tmp_path, {"model": saved}) as checkpointer:
            checkpointer.save(1).wait()
            if why == "changed":
                saved.table += 1
            checkpointer.save(2)
    model = emptied(size)
    model.layer.weight.data.zero_()
    with pytest.raises(waypost.MismatchError, match=r"model/table: left unfilled by to_empty.*Nothing was changed"):
        waypost.load(tmp_path, into={"model": model})
    assert not model.layer.weight.any()
    assert "model/table" in waypost.load(tmp_path, into={"model": emptied(size)}, strict=False).missing
    model.table.data.copy_(torch.arange(size) + 5)
    model.count = torch.zeros(2)
    waypost.load(tmp_path, into={"model": model})
    assert torch.equal(model.layer.weight, saved.layer.weight) and model.table[0] == 5


def test_a_table_of_zeros_is_noticed_without_the_patch(tmp_path):
    save_without_buffers(tmp_path, Positions(8, "inv_freq"))
    with torch.device("meta"):
        model = Positions(8, "inv_freq")
    nn.Module.to_empty.__wrapped__(model, device="cpu").inv_freq.zero_()
    with pytest.raises(waypost.MismatchError, match="model/inv_freq: left unfilled"):
        waypost.load(tmp_path, into={"model": model})


@pytest.mark.parametrize("arguments", [(8, "table", 3.0), (2, "table", 1.0), (8, "other", 1.0)])
def test_an_ordinary_model_keeps_its_own(tmp_path, arguments):
    saved = Positions()
    saved.count += 4
    waypost.save(tmp_path, {"model": saved})
    report = waypost.load(tmp_path, into={"model": (model := Positions(*arguments))})
    torch.testing.assert_close(list(model.buffers()), list(Positions(*arguments).buffers()))
    assert not (report.notes or report.missing)


@pytest.mark.parametrize("save", [save_without_buffers, lambda root, model: waypost.save(root, {"model": model})])
@pytest.mark.parametrize("name", ["cached_freqs", "position_ids", "cached_length"])
def test_a_copied_model_keeps_its_zeros(tmp_path, name, save):
    """Nothing has written to its weights, as with a model from `from_pretrained`."""
    save(tmp_path, Positions(8, name))
    model = Positions(8, name)
    getattr(model, name).zero_()
    waypost.load(tmp_path, into={"model": (model := copy.deepcopy(model))})
    assert not getattr(model, name).any()


def test_to_empty_is_seen_if_torch_is_imported_after_waypost():
    program = """
import importlib.util, waypost
assert importlib.util.find_spec("torch")
from waypost.checkpoint.torch_compat import tensors
import torch
module = torch.nn.Module()
module.register_buffer("table", torch.ones(2), persistent=False)
module.to_empty(device="cpu")
from waypost.checkpoint.torch_compat.emptied import was_emptied
assert was_emptied(module, "table")
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_a_resumed_run_hands_them_on(tmp_path):
    waypost.save(tmp_path, {"model": Positions()}, step=1)
    for step in (2, 3):
        with waypost.Checkpointer(tmp_path, {"model": (model := emptied())}) as checkpointer:
            checkpointer.restore()
            checkpointer.save(step)
        assert torch.equal(model.table, Positions().table)


def save_and_restore_by_rank(rank, root):
    torch.manual_seed(0)
    waypost.save(root, {"same": Positions(), "own": Positions(base=rank + 1.0)})
    waypost.load(root, into={"own": (model := emptied())})
    return model.table[0].item()


def test_each_rank_gets_its_own_and_another_world_size_only_what_was_equal(tmp_path):
    assert run_ranks(2, save_and_restore_by_rank, str(tmp_path)) == [1, 2]
    waypost.load(tmp_path, into={"same": (model := emptied())})
    assert torch.equal(model.table, Positions().table)
    with pytest.raises(waypost.MismatchError, match="own/table: left unfilled"):
        waypost.load(tmp_path, into={"own": emptied()})


def resume_under_ddp(rank, root):
    model = nn.parallel.DistributedDataParallel(Positions(8, "inv_freq"))
    with waypost.Checkpointer(root, {"model": model}) as checkpointer:
        for step in (1, 2):
            model(torch.ones(2)).sum().backward()
            model.module.count.add_(1)
            checkpointer.save(step)
    with pytest.MonkeyPatch.context() as patch:
        # New pages hold zeros, which the broadcast leaves as they are.
        patch.setattr(torch, "empty_like", torch.zeros_like)
        model = emptied(8, "inv_freq")
    with pytest.raises(waypost.MismatchError, match="model/count: left unfilled"):
        waypost.load(root, into={"model": nn.parallel.DistributedDataParallel(model)})
    (model := emptied(8, "inv_freq")).count.zero_()
    model = nn.parallel.DistributedDataParallel(model)
    waypost.load(root, into={"model": model})
    return model(torch.ones(2)).tolist()[2:]


def test_ddps_broadcasts_neither_fill_a_buffer_nor_change_one(tmp_path):
    assert run_ranks(2, resume_under_ddp, str(tmp_path)) == [Positions().table.tolist()] * 2
