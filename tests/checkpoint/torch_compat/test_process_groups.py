import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from tests.ranks import run_ranks
from waypost.checkpoint.torch_compat import process_groups


def abandon_a_new_group(rank):
    """Rank 1 comes for the group only after rank 0 has given up on it."""
    # A connection of its own, since gloo blocks the group's while it waits for rank 1.
    store, inside, abandoned = dist.group.WORLD.get_group_store().clone(), threading.Event(), threading.Event()

    def connect(gloo, *arguments, **keywords):
        inside.set()
        made.append(gloo(*arguments, **keywords))
        return made[0]

    def make():
        with contextlib.suppress(GeneratorExit), process_groups.stopped_when(abandoned.is_set):
            dist.new_group()

    made = []
    process_groups.intercept_gloo(connect)
    if rank == 1:
        store.wait(["abandoned"])
        dist.new_group()
    else:
        making = ThreadPoolExecutor(1).submit(make)
        inside.wait()
        abandoned.set()
        store.set("abandoned", "")
        making.result()
    dist.barrier()
    return len(made), len(dist.distributed_c10d._world.pg_map)


def test_a_group_that_connects_after_it_was_abandoned_is_not_registered():
    assert run_ranks(2, abandon_a_new_group) == [(1, 1), (1, 2)]
