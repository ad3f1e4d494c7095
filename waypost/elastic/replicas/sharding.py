"""How the program has sharded its model within a replica, and so which of the replica's ranks take which samples."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from waypost.checkpoint.torch_compat.modules import FsdpGroup, fsdp_groups
from waypost.checkpoint.torch_compat.tensors import is_dtensor, local_of
from waypost.elastic.replicas.call import ReplicaCall
from waypost.elastic.worker.batches import BatchSchedule
from waypost.elastic.worker.tracked import TrackedState
from waypost.errors import UsageError

_COMPARED = 8  # how many elements of each shard


class Sharding:
    """FSDP's ranks take different samples and average their gradients. Tensor-parallel ranks take the same samples."""

    def __init__(self, tracked: TrackedState) -> None:
        self._modules: list[Any] = [part for part in tracked.parts if isinstance(part, FSDPModule)]
        self._groups: list[FsdpGroup] = [group for module in self._modules for group in fsdp_groups(module)]
        # The ranks that split a microbatch with this one. Experts may be sharded over fewer.
        self.data_ranks = max((group.ranks for group in self._groups), key=len, default=[dist.get_rank()])

    @property
    def repeats_others(self) -> bool:
        """Whether a tensor-parallel partner has the same samples, and is the one to count them."""
        return 0 not in self.data_ranks

    @property
    def has_experts(self) -> bool:
        """Whether the ranks that split a microbatch gather different parameters."""
        return any(group.ranks != self.data_ranks for group in self._groups)

    def split(self, batches: BatchSchedule) -> BatchSchedule:
        """The schedule in which a microbatch is one forward pass of the whole replica."""
        parts, size = len(self.data_ranks), batches.global_batch
        if size % parts:
            raise UsageError(
                f"the global batch of {size} samples cannot be split evenly among a replica's {parts} FSDP ranks, "
                f"which average their gradients; make it a multiple of {parts}"
            )
        part = self.data_ranks.index(dist.get_rank())
        return replace(batches, microbatch=min(batches.microbatch * parts, size), parts=parts, part=part)

    def gathered_copies(self) -> list[torch.Tensor]:
        """Those that FSDP has made so far. None if ranks also share activations, which mixes their gradients anyway."""
        is_own = 1 < len(self.data_ranks) == dist.get_world_size()
        return [copy for group in self._groups for copy in group.copies()] if is_own else []

    def reshard(self) -> None:
        """Drop the gathered copies that a forward pass without a backward leaves in place of the parameters."""
        for module in self._modules:
            module.reshard()

    def check(self, tracked: TrackedState) -> None:
        """Refuse a model whose gradients would not be the mean over the replica's samples."""
        if dist.get_world_size() > 1 and not any(map(is_dtensor, tracked.parameters)):
            raise UsageError(
                "replica_size= is given, but no tracked parameter is sharded; call fully_shard(model, mesh=job.mesh) "
                "or parallelize_module(model, job.mesh, plan) before making the optimizer"
            )
        parts = len(self.data_ranks)
        divisors = {id(parameter): group.divisor for group in self._groups for parameter in group.parameters}
        for parameter in (parameter for parameter in tracked.trainable if parameter.requires_grad):
            if (divisor := divisors.get(id(parameter), 1)) == parts:
                continue
            advice = (
                "leave the gradient divide factor at that number, since step.commit() does the rest"
                if id(parameter) in divisors
                else "keep it in a module, call fully_shard() on the outermost one, and then make the optimizer"
            )
            raise UsageError(
                f"FSDP2 does not average the gradient of a parameter of shape {list(parameter.shape)} over the {parts} "
                f"ranks that share a microbatch, and divides it by {divisor:g}; {advice}"
            )

    def check_reduced(self) -> None:
        if not all(group.reduces() for group in self._groups):
            raise UsageError(
                "a microbatch ran under set_requires_gradient_sync(False); leave that on, since the job decides which "
                "microbatch is a worker's last, and sums the replicas' gradients only once in a step anyway"
            )


def check_shards_differ(tracked: TrackedState, call: ReplicaCall) -> None:
    """Collective. On the CPU, torch fills a sharded tensor from each rank's own generator, and all have one seed."""
    ours = torch.zeros(len(tracked.trainable), _COMPARED, dtype=torch.float32, device="cpu")
    for row, parameter in zip(ours, tracked.trainable, strict=True):
        shard = local_of(parameter).detach()
        if type(shard) is torch.Tensor and shard.is_cpu and _COMPARED <= shard.numel() < parameter.numel():
            row.copy_(shard.flatten()[:_COMPARED].real)
    call.broadcast(firsts := ours.clone())
    varied = ours.diff().any(1) & firsts.diff().any(1)
    is_same = (ours == firsts).all(1)[varied] if dist.get_rank() else varied[:0]
    if not call.any_rank(not is_same.all()) and call.any_rank(bool(is_same.any())):
        raise UsageError(
            "the shards of each weight begin with the same values, as they do when a sharded model is initialised on "
            "the CPU; initialise it before sharding, or under FSDP2 call torch.manual_seed(job.mesh.get_rank()) first"
        )
