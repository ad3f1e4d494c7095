"""Turning the votes of a data-parallel loop into the numbers that the guard judges and compares."""

from math import hypot, isfinite

from waypost.elastic.controller.state import Generation
from waypost.elastic.protocol.messages import Vote
from waypost.recovery.blame import Result, Try, has_outlier
from waypost.recovery.guard import Reading


def try_of(generation: Generation, votes: list[Vote], shards: int) -> Try | None:
    """None if the workers have sent no numbers. `shards` is the number of workers in a replica."""
    numbers = [vote.numbers for vote in votes if vote.numbers is not None]
    if len(numbers) < len(votes):
        return None
    replicas, results, copies, norms = len(votes) // shards, [], [], []
    for first in range(0, len(votes), shards):
        theirs = numbers[first : first + shards]
        workers = tuple(worker.number for worker in generation.members[first : first + shards])
        norms.append(hypot(*(one.summed_norm for one in theirs)))
        if replicas > 1:
            copies += [Result(shard, (workers[shard],), (one.summed_norm,)) for shard, one in enumerate(theirs)]
        if not (share := range(*theirs[0].share)):
            continue
        losses = [one.loss / (one.loss_weight or 1) for one in theirs]
        results.append(Result(share, workers, (sum(losses), hypot(*(one.own_norm for one in theirs))), replicas))
        # Only FSDP's ranks have samples of their own. Under tensor parallelism one's fault shows in all alike.
        for shard, one in enumerate(theirs):
            if one.unmixed_norm is not None:
                results.append(Result((share, shard), (workers[shard],), (losses[shard], one.unmixed_norm), replicas))
    # The results have the losses as they were recorded, since only some tries look for masked microbatches.
    total, weight = map(sum, zip(*(one.unmasked_loss or (one.loss, one.loss_weight) for one in numbers), strict=True))
    loss = total / weight if weight else None if isfinite(total) else total
    count = sum(vote.count for vote in votes if vote.count is not None) or 1
    norm = next((norm for norm in norms if not isfinite(norm)), max(norms)) / (numbers[0].divisor * count)
    is_overflow = numbers[0].may_overflow and not isfinite(norm)
    # The sum of two is the same in either order.
    is_usual = not generation.shifts[-1] or replicas < 3 or numbers[0].is_ordered
    reading, own = Reading(loss, None if is_overflow else norm), [one.own_norm for one in numbers[::shards]]
    return Try(reading, results, copies, is_usual, numbers[0].samples, has_outlier=has_outlier(own))
