import io

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from tests.ranks import run_ranks
from waypost.checkpoint.torch_compat.process_groups import forget_meshes, separate_meshes


def load_in_the_next_call(rank, is_saved_outside):
    def sharded(values):
        return distribute_tensor(values, init_device_mesh("cpu", (1,)), [Shard(0)])

    if not is_saved_outside:
        separate_meshes()
    torch.save(old := sharded(torch.arange(3.0)), file := io.BytesIO())
    if is_saved_outside:
        separate_meshes()
    forget_meshes()
    new = sharded(torch.zeros(3))
    new.copy_(torch.load(io.BytesIO(file.getvalue())))
    return new.to_local().tolist(), new.device_mesh == old.device_mesh


@pytest.mark.parametrize("is_saved_outside", [False, True])
def test_a_pickled_dtensor_fits_the_mesh_of_the_call_that_loads_it(is_saved_outside):
    assert run_ranks(1, load_in_the_next_call, is_saved_outside) == [([0, 1, 2], False)]
