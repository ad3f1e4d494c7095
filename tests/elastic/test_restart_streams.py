"""A stream in restart mode, whose ranks talk in each `next` and have loader workers."""

import json
import multiprocessing
import threading

import torch.distributed as dist

import waypost
from tests.data.streaming import flat, loader_of, numbers, read_numbers, take
from tests.elastic.programs import signalling

STEPS, OPTIONS = 12, {"global_batch": 50, "lanes": 4, "shuffle_buffer": 40}


def test_every_step_has_the_plain_loops_batch_through_kills(forked, restart, tmp_path):
    disturb = signalling(tmp_path, (1, 3, "fetch"), (1, 9, "fetch"))

    def train(job):
        loader, seen = loader_of(numbers(), num_workers=1, multiprocessing_context="fork", **OPTIONS), {"text": "[]"}
        with waypost.Checkpointer(job.checkpoint, {"data": loader, "seen": seen}) as checkpointer:
            batches = loader.endless()
            for step in range(checkpointer.restore().step, STEPS):
                disturb(job, step, "fetch")
                shares = [None] * job.world_size
                dist.all_gather_object(shares, next(batches))
                seen["text"] = json.dumps([*json.loads(seen["text"]), flat(shares)])
                checkpointer.snapshot(step + 1, block=True)
        return json.loads(seen["text"]), len(multiprocessing.active_children())

    job = restart(train, workers=(2, 3))
    batches, loader_workers = job.result().value
    assert batches == take(loader_of(numbers(), **OPTIONS), STEPS)
    assert len(job.events("worker lost")) == 2
    assert loader_workers == 1


def test_the_rank_that_hangs_in_its_shard_is_blamed(forked, restart, tmp_path):
    def train(job):
        def read(shard):
            if job.rank == 2 and steps and not (tmp_path / "hung").exists():
                (tmp_path / "hung").touch()
                threading.Event().wait()
            return read_numbers(shard)

        steps = 0
        loader = loader_of(waypost.Shards([(number, 20) for number in range(30)], read), lanes=3, shuffle_buffer=3)
        with waypost.Checkpointer(job.checkpoint, {"data": loader}) as checkpointer:
            for steps, _ in zip(range(checkpointer.restore().step, STEPS), loader.endless(), strict=False):
                checkpointer.snapshot(steps + 1, block=True)

    job = restart(train, workers=3, hang_timeout=3)
    job.result()
    assert job.events("hung")[0]["rank"] == 2
