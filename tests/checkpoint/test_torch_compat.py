"""What waypost does where a release of torch lacks a private name, or has a faulty one."""

from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import waypost
from tests.checkpoint.layouts import mesh_of
from tests.ranks import run_ranks
from waypost.checkpoint.state.placement import Placer
from waypost.checkpoint.state.walk import StateWalk
from waypost.checkpoint.torch_compat import tensors


def test_an_address_is_read_without_ending_copy_on_write():
    tensor = torch.arange(12.0).reshape(3, 4)
    views = [tensor, tensor[1:, 2], tensor.view(torch.uint8)[2], tensor[1:1]]
    addresses = [view.data_ptr() for view in views]
    clone = tensor._lazy_clone()
    for address_of in (tensors.address_of, tensors._address_by_storage):
        assert [address_of(view) for view in views] == addresses
    assert torch._C._is_cow_tensor(tensor) and torch._C._is_cow_tensor(clone)


def test_lists_are_cloned_without_the_call_for_it(monkeypatch):
    monkeypatch.setattr(torch, "_foreach_clone", None, raising=False)
    originals = [torch.arange(6).reshape(2, 3).T, torch.tensor(True), torch.tensor([1j]).conj(), torch.ones(0)]
    clones = tensors.foreach_clone(originals)
    expected = [original.clone() for original in originals]
    for original in originals:
        original.zero_()
    torch.testing.assert_close(clones, expected, rtol=0, atol=0)


def test_a_devices_kernel_is_never_given_mixed_dtypes():
    dtypes = [torch.float32, torch.int64, torch.float32, torch.bfloat16]
    targets, sources = ([torch.empty(2, dtype=dtype, device="meta") for dtype in dtypes] for _ in range(2))
    with mock.patch.object(torch, "_foreach_copy_") as copy:
        tensors.foreach_copy_(targets, sources)
    given = [[target.dtype for target in call.args[0]] for call in copy.call_args_list]
    assert given == [[torch.float32] * 2, [torch.int64], [torch.bfloat16]]


def compile_a_step(rank, url):
    model = torch.nn.Linear(64, 64)
    state = {"model": model, "optimizer": (optimizer := torch.optim.Adam(model.parameters()))}
    step, found = torch.compile(optimizer.step, backend="eager"), []
    with waypost.Checkpointer(url, state) as checkpointer:
        for number in range(3):
            step(closure=lambda: model(torch.ones(64)).sum().backward())
            checkpointer.save(number)
    # The compiler sets the first on a GPU, and a program that captures a graph sets both.
    for options in (optimizer.param_groups[0], optimizer.defaults):
        options["capturable"] = True
        found.append(any(leaf.unfenced for leaf in StateWalk(state, Placer()).leaves))
    return found, torch.equal(waypost.open(url).read("model/weight"), model.weight)


def test_an_optimizer_that_the_compiler_made_capturable_is_not_taken_for_one_in_a_graph(tmp_path):
    assert run_ranks(0, compile_a_step, tmp_path) == [([False, True], True)]


def save_with_unknown_fsdp(rank, root):
    model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh_of(dp=2))
    with torch.no_grad():
        model(torch.ones(1, 4))
    del torch.distributed._composable_state._module_state_mapping
    with pytest.raises(waypost.WaypostError) as refusal:
        waypost.save(root, dict(model.named_parameters()))
    return str(refusal.value)


def test_gathered_parameters_are_not_saved_in_silence_if_fsdp_cannot_be_read(tmp_path):
    for message in run_ranks(2, save_with_unknown_fsdp, tmp_path):
        assert "has no torch.distributed._composable_state._module_state_mapping" in message
