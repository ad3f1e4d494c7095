"""A simulated CUDA device for real CPU tensors. It is patched into torch, so the code under test runs unchanged.

    gpu = device.install(devices=2)  # once, in a process of its own
    weight = torch.zeros(8, device="cuda")
    weight.add_(1)  # queued: `gpu.on_host(weight)` still shows zeros
    torch.cuda.synchronize()

Streams run as late as CUDA allows. Work that writes into existing tensors is queued until something must have its
result, and nothing runs another stream's work without a declared dependency. So a missing event gives stale values
every time. `cuda.state.Gpu` has the controls for tests.

Where it differs from CUDA: an operator that allocates its result first waits for its own stream, freed memory is never
handed out again while queued work uses it, backward runs on the caller's thread and stream, and `torch.compile` leaves
functions as they are. A storage, and so a pickled tensor, says that it is on the CPU, and there is no
`torch.Generator("cuda")` or CUDA graph. It says nothing about speed.
"""

from tests.simulated.cuda import api, operators, tensors
from tests.simulated.cuda.state import gpu


def install(devices=1):
    """Give this process that many devices, for good, on this thread and all that start later."""
    if gpu.devices:
        raise RuntimeError("the simulated device is already installed")
    gpu.devices = devices
    api.install()
    tensors.install()
    operators.install()
    return gpu
