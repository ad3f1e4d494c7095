"""What the tests of the Accelerate, transformers and Lightning adapters share."""

import itertools
import os
import runpy
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from accelerate import DistributedType, PartialState
from accelerate.state import is_initialized
from torch.optim.optimizer import register_optimizer_step_pre_hook

import waypost
from tests.ranks import run_ranks, start_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


def allow_fsdp():
    """Accelerate turns FSDP on only for ranks that it takes for GPUs. The rest of its code runs as well on the CPU."""
    state = PartialState(cpu=True)
    # It decides as it makes its shared state, and a later Accelerator takes that state as it is.
    if state.distributed_type in (DistributedType.MULTI_CPU, DistributedType.FSDP) and not is_initialized():
        state.distributed_type = DistributedType.MULTI_GPU


def whole(model):
    tensors = model.state_dict().values()
    return [(tensor.full_tensor() if hasattr(tensor, "placements") else tensor).tolist() for tensor in tensors]


def run_example(name, folder, *arguments, kill_at):
    """Run an example straight through, and again with a SIGKILL in the step after `kill_at`. Return both results."""
    with start_ranks(0, _example, name, folder / "killed", arguments, kill_at) as job:
        assert job.outcomes()[0].exit_code == -signal.SIGKILL
    return [run_ranks(0, _example, name, folder / root, arguments, None)[0] for root in ("straight", "killed")]


def _example(rank, name, root, arguments, kill_at):
    opened, steps, restore = [], itertools.count(), waypost.Checkpointer.restore

    def watched(checkpointer, **options):
        opened.append(checkpointer)
        return restore(checkpointer, **options)

    def strike(*_):
        if next(steps) == kill_at:
            opened[0].wait()
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_pre_hook(strike)
    sys.argv = [name, str(root), *arguments]
    with mock.patch.object(waypost.Checkpointer, "restore", watched):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return SimpleNamespace(began=opened[0].stats.last_restore.step, weights=whole(opened[0].state["model"]))
