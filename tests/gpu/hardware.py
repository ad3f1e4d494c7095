"""What the checks run on: real GPUs, simulated ones, or for a rehearsal the CPU."""

import os
from dataclasses import dataclass

import torch

from tests.elastic import forked
from tests.ranks import run_ranks
from tests.simulated import device, nccl


@dataclass(frozen=True)
class Hardware:
    kind: str  # "cuda", "simulated" or "cpu"
    count: int

    @property
    def device(self):
        return "cpu" if self.kind == "cpu" else "cuda"

    def run(self, size, function, *args):
        """`function(self, *args)` on that many ranks. This process never makes a context, so none outlives a check."""
        return run_ranks(size, self._enter, function, *args)

    def _enter(self, rank, function, *args):
        if self.kind == "simulated":
            forked.gpu = device.install(self.count)
            nccl.install(forked.gpu)
        if self.count:
            torch.cuda.set_device(rank % self.count)
        return function(self, *args)

    def keep_busy(self):
        """Queue work that takes the current stream a while."""
        if self.kind == "cuda":
            torch.cuda._sleep(2_000_000_000)  # cycles: about a second

    def graph(self, function, replayed=None):
        """Capture it in a CUDA graph, and return the replay. The simulation runs `replayed` as one kernel instead."""
        if self.kind == "simulated":
            return lambda: forked.gpu.launch(replayed or function)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            function()
        return graph.replay

    def spoil_context(self):
        """As a kernel's failed assertion does: every later call of this process to the device fails."""
        if self.kind == "simulated":
            forked.gpu.die()
        else:
            torch.zeros(1, device="cuda")[torch.ones(1, dtype=torch.int64, device="cuda")]
        torch.cuda.synchronize()


class OnSeparateHosts:
    """A worker's function. NCCL refuses two ranks on one GPU, unless it believes that their hosts differ."""

    def __init__(self, function):
        self._function = function

    def __reduce__(self):
        return _claim_a_host, (self._function,)

    def __call__(self, job):
        return self._function(job)


def _claim_a_host(function):
    os.environ.update(NCCL_HOSTID=f"worker-{os.getpid()}", NCCL_IB_DISABLE="1", NCCL_NET_PLUGIN="none")
    return function
