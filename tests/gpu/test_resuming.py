"""A run that is resumed in new processes goes on, bit for bit, as the one that saved."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import waypost
from tests.gpu.hardware import Hardware
from tests.gpu.training import backward, build, differing, values_of

OPTIONS = {"fused": {"fused": True}, "foreach": {"foreach": True}, "autocast": {"fused": True}}


def run(hardware, root, way, seed):
    """It saves step 2 unless it can resume from there, and returns the state of step 4."""
    mesh = DeviceMesh.from_group(dist.new_group(backend=way), hardware.device) if way in ("gloo", "nccl") else None
    state = build(hardware.device, seed, mesh, **OPTIONS.get(way, {}))
    step = state["optimizer"].step
    if way == "compiled":
        # For the CPU, inductor would need a C++ compiler and most of a minute.
        step = torch.compile(step, backend="inductor" if hardware.kind == "cuda" else "aot_eager")
    with waypost.Checkpointer(root, state) as checkpointer:
        first = checkpointer.restore().step
        for number in range(first + 1, 5):
            with torch.autocast(hardware.device, torch.bfloat16, enabled=way == "autocast"):
                backward(state)
            step()
            if number == 2:
                checkpointer.save(number)
    return first, values_of(state) | {"next random numbers": torch.rand(8, device=hardware.device).cpu()}


def assert_resumes(hardware, size, root, way):
    runs = [hardware.run(size, run, root, way, seed) for seed in range(2)]
    for (began, expected), (resumed, found) in zip(*runs, strict=True):
        assert (began, resumed, differing(expected, found.get)) == (0, 2, [])


@pytest.mark.parametrize("way", ["fused", "foreach", "autocast", "compiled"])
def test_a_resumed_run_is_identical(hardware, root, way):
    if (way, hardware.kind) == ("compiled", "simulated"):
        hardware = Hardware("cpu", 0)  # nothing is compiled for the simulated device
    assert_resumes(hardware, 0, root, way)


def test_a_resumed_run_is_identical_under_fsdp2_on_gloo(hardware, root):
    assert_resumes(hardware, 2, root, "gloo")


def test_a_resumed_run_is_identical_under_fsdp2_on_nccl(gpu, root):
    assert_resumes(gpu, min(2, gpu.count), root, "nccl")
