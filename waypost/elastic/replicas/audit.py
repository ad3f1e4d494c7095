"""An audit's pass in a sharded replica, where a rank's gradients must be seen before FSDP2 mixes them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from waypost.elastic.replicas.sharding import Sharding
from waypost.elastic.worker.audits import Auditor, Fingerprint, describe_modules
from waypost.elastic.worker.tracked import TrackedState
from waypost.recovery.audits import Result


@contextmanager
def watching_replica(auditor: Auditor, tracked: TrackedState, sharding: Sharding) -> Iterator[list[Result]]:
    """Collective. As `Auditor.watching`, on one rank of a sharded replica."""
    rank, size, parts = dist.get_rank(), dist.get_world_size(), len(sharding.data_ranks)
    with auditor.watching(tracked, rank, is_mixed=parts > 1, summands=max(parts, size // parts)) as results:
        if parts == 1:
            yield results
            return
        state, caches = describe_modules(tracked.parts)
        with _whole_gradients(tracked.parts) as (weights, grads):
            yield results
        # The FSDP ranks have all had the same samples, so they check each other too.
        place = rank if sharding.has_experts else min(sharding.data_ranks)
        summands = size if sharding.has_experts else size // parts
        results.append(auditor.result(grads, (place, weights.digest(), state), caches, summands=summands))


@contextmanager
def _whole_gradients(parts: Sequence[nn.Module]) -> Iterator[tuple[Fingerprint, Fingerprint]]:
    """Collective. Gives the fingerprints of the gathered weights, and of the gradients that they get in the block."""
    weights, grads = Fingerprint(), Fingerprint()

    def note(number: int, parameter: Tensor) -> None:
        if parameter.grad is not None:
            grads.add(number, parameter.grad)

    # FSDP keeps its gathered parameters for good, and frees only their memory. So their hooks stay.
    seen = {id(parameter): parameter for part in parts for parameter in part.parameters(recurse=False)}
    with ExitStack() as hooks:
        for module in (part for part in parts if isinstance(part, FSDPModule)):
            module.unshard()
            for parameter in (parameter for parameter in module.parameters() if id(parameter) not in seen):
                number, seen[id(parameter)] = len(seen), parameter
                weights.add(number, parameter)
                if parameter.requires_grad:
                    hooks.callback(parameter.register_post_accumulate_grad_hook(partial(note, number)).remove)
            module.reshard()
        yield weights, grads
