import datetime
import itertools
import json
import multiprocessing
import os
import queue
import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

import waypost
from tests.data.streaming import SIZES, all_numbers, check_resumes, flat, loader_of, numbers, read_numbers, take
from tests.ranks import run_ranks
from waypost import DataLoader, MismatchError, Shards, UsageError
from waypost.data.loader import has_batch_left


@pytest.mark.parametrize(("lanes", "global_batch"), [(1, 10), (4, 10), (12, 10), (5, 3), (3, 500)])
def test_each_epoch_has_every_sample_once_and_resumes_anywhere(lanes, global_batch):
    options = {"lanes": lanes, "global_batch": global_batch, "shuffle_buffer": 48}
    first, second = check_resumes(numbers(), **options)
    assert sorted(first) == sorted(second) == all_numbers()
    assert len({tuple(first), tuple(second), tuple(flat(loader_of(numbers(), seed=1, **options)))}) == 3
    assert {len(batch) for batch in list(loader_of(numbers(), **options))[:-1]} <= {global_batch}


def test_without_shuffling_the_order_is_the_streams_own():
    assert check_resumes(numbers(SIZES * 2), every=7, shuffle=False) == [all_numbers(SIZES * 2)] * 2


def test_the_order_is_fixed_for_good():
    assert take(loader_of(numbers(), global_batch=6, lanes=2, shuffle_buffer=16), 2) == [
        [8006, 8003, 8001, 1, 5, 7],
        [8004, 8007, 8002, 6, 3, 4],
    ]


def test_drop_last_leaves_out_only_the_short_batch():
    whole = list(loader_of(numbers(), lanes=4))
    loader = loader_of(numbers(), lanes=4, drop_last=True)
    assert len(whole[-1]) == 4
    assert (list(loader), loader.epoch) == (whole[:-1], 1)


def test_another_global_batch_goes_on_with_the_unread_samples():
    loader = loader_of(numbers(), lanes=4)
    read = flat(take(loader, 9))
    assert sorted(read + flat(loader_of(numbers(), loader.state_dict(), lanes=4, global_batch=33))) == all_numbers()


def read_noisily(shard):
    for sample in read_numbers(shard):
        if random.random() < 0.8:
            yield sample, np.random.rand(), torch.rand(()).item()


def test_a_readers_noise_repeats_on_resume_and_leaves_the_trainers_generators_alone():
    before = random.getstate(), torch.get_rng_state()
    first, second = check_resumes(Shards(list(enumerate(SIZES)), read_noisily), every=3, lanes=2, shuffle_buffer=20)
    assert len({noise for _, *noises in first + second for noise in noises}) == 2 * len(first + second)
    assert random.getstate() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


def train(rank, root, steps, options):
    loader = loader_of(Shards(list(enumerate(SIZES)), read_noisily), lanes=4, shuffle_buffer=40, **options)
    batches = []
    with waypost.Checkpointer(root, {"data": loader}) as ckpt:
        start = ckpt.restore().step
        batches = take(loader, steps)
        ckpt.save(start + steps)
    return batches


def test_global_batches_equal_one_process_through_changes_of_world_size_and_workers(tmp_path):
    batches = []
    for world_size, workers, steps in [(4, 0, 9), (2, 2, 20), (3, 1, 15)]:
        shares = run_ranks(world_size, train, str(tmp_path / "run"), steps, {"num_workers": workers})
        batches += map(flat, zip(*shares, strict=True))
    assert batches == train(0, str(tmp_path / "control"), 44, {})


def read_an_epoch(rank, sizes, options):
    opened = []
    stream = Shards(list(enumerate(sizes)), lambda shard: opened.append(shard[0]) or read_numbers(shard))
    loader = loader_of(stream, **options)
    return list(loader), opened, loader.state_dict()


def test_ranks_read_only_their_own_lanes():
    shares, opened, _ = zip(*run_ranks(4, read_an_epoch, [30] * 32, {"global_batch": 8}), strict=True)
    assert sorted(flat(opened)) == list(range(32))
    assert list(map(flat, zip(*shares, strict=True))) == read_an_epoch(0, [30] * 32, {"global_batch": 8})[0]


@pytest.mark.parametrize("sizes", [(0, 0, 9, 0), (50, 1, 2, 8)])
def test_all_ranks_end_an_epoch_together(sizes):
    options = {"lanes": 4, "global_batch": 4}
    shares, _, states = zip(*run_ranks(3, read_an_epoch, sizes, options), strict=True)
    control, _, state = read_an_epoch(0, sizes, options)
    assert list(map(flat, zip(*shares, strict=True))) == control
    assert shares[2][-1] == []
    assert states == (state,) * 3


def test_ranks_that_are_set_by_hand_agree_without_talking():
    ranks = [loader_of(numbers(), lanes=4, rank=rank, world_size=3) for rank in range(3)]
    control = loader_of(numbers(), lanes=4)
    for _ in range(50):
        assert flat(take(loader, 1)[0] for loader in ranks) == take(control, 1)[0]
        assert [loader.state_dict() for loader in ranks] == [control.state_dict()] * 3


def reload_on_one_rank(rank):
    loader = loader_of(numbers(), lanes=2)
    assert has_batch_left(loader)
    if rank:
        loader.load_state_dict(loader.state_dict())
    return take(loader, 1)[0]


def test_loading_the_present_position_keeps_the_ranks_in_step():
    assert [flat(run_ranks(2, reload_on_one_rank))] == take(loader_of(numbers(), lanes=2), 1)


def read_different_streams(rank):
    for lanes in (1, 2):
        with pytest.raises(UsageError, match="not at the same place in the same stream"):
            take(loader_of(numbers(SIZES[:: 1 if rank else -1]), lanes=lanes), 1)
    split_by_rank = Shards(["all"], lambda _: iter(range(rank, 900, 2)))
    with pytest.raises(UsageError, match="not split by rank"):
        take(loader_of(split_by_rank), 1)
    dist.barrier()


def test_ranks_with_different_shards_or_samples_are_refused():
    run_ranks(2, read_different_streams)


def prefetch_beside_collectives(rank):
    batches, sums = queue.Queue(2), []
    loader = loader_of(numbers(), lanes=4)
    threading.Thread(target=lambda: [batches.put(batch) for batch in [*loader, None]], daemon=True).start()
    for _ in range(100):
        dist.all_reduce(torch.ones(3))
    while (batch := batches.get()) is not None:
        dist.all_reduce(total := torch.tensor(sum(batch)))
        sums.append(total.item())
    return sums


def test_a_thread_may_prefetch_while_the_trainer_uses_the_group():
    assert run_ranks(2, prefetch_beside_collectives) == [list(map(sum, loader_of(numbers(), lanes=4)))] * 2


def read_on_one_rank(rank):
    group = dist.new_group()
    if rank == 0:
        group.set_timeout(datetime.timedelta(seconds=0.2))
        with pytest.raises(waypost.DeadlineError, match="one rank alone takes rank=0, world_size=1"):
            take(loader_of(numbers(), lanes=2, group=group), 1)
    dist.barrier()


def test_a_rank_that_reads_alone_is_told_what_to_do():
    run_ranks(2, read_on_one_rank)


class Counted:
    """One long shard, which can seek in each of the ways that a reader may."""

    reads = 0

    def __init__(self):
        self.at = 0

    @staticmethod
    def read(index):
        Counted.reads += 1
        return index


class Indexed(Counted):
    def __len__(self):
        return 5000

    def __getitem__(self, index):
        return self.read(index)


class Stateful(Counted):
    def __iter__(self):
        while self.at < 5000:
            self.at += 1
            yield self.read(self.at - 1)

    def state_dict(self):
        return {0: (self.at, b"tuples, bytes and integer keys come back")}

    def load_state_dict(self, state):
        self.at, _ = state[0]


@pytest.mark.parametrize(
    "stream",
    [
        Shards(["all"], lambda name, start: map(Counted.read, range(start, 5000))),
        Shards(["all"], lambda name: Indexed()),
        Shards(["all"], lambda name: Stateful()),
        Stateful(),
        Shards(range(100), lambda shard: map(Counted.read, range(50 * shard, 50 * shard + 50))),
    ],
    ids=["start", "indexed", "stateful reader", "stateful stream", "many shards"],
)
def test_a_resume_reads_little_again(stream):
    loader = loader_of(stream, shuffle_buffer=100, lanes=1)
    read = flat(take(loader, 403))
    state, Counted.reads = json.loads(json.dumps(loader.state_dict())), 0
    resumed = loader_of(stream, state, shuffle_buffer=100, lanes=1)
    read += take(resumed, 1)[0]
    assert Counted.reads <= 200
    assert len(json.dumps(state)) < 400
    assert sorted(read + flat(resumed)) == list(range(5000))


class Buffered(Stateful):
    """Its state at a place depends on where it began to read."""

    began = 0

    def state_dict(self):
        return super().state_dict() | {"began": self.began // 10}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.began = self.at


def test_a_readers_state_may_differ_at_the_same_place():
    loader, read = loader_of(Buffered(), shuffle_buffer=100), []
    for _ in range(4):
        read += flat(take(loader, 15))
        loader = loader_of(Buffered(), loader.state_dict(), shuffle_buffer=100)
    assert sorted(read) == list(range(600))


class Lagging(Stateful):
    def __iter__(self):
        while True:
            yield self.at
            self.at += 1


class Forgetful(Stateful):
    def __iter__(self):
        self.at = 0
        return super().__iter__()


@pytest.mark.parametrize("kind", [Lagging, Forgetful])
def test_a_state_that_would_repeat_samples_is_refused_before_the_first_batch(kind):
    with pytest.raises(UsageError, match="update the state before each yield"):
        take(loader_of(kind()), 1)


def read_documents(shard):
    number, size = shard
    for document in range(size):
        first = 1 + 100_000 * number + 100 * document
        yield list(range(first, first + document * 7 % 41))


@pytest.mark.parametrize("lanes", [1, 3])
def test_packing_loses_and_repeats_no_token(lanes):
    shards = list(enumerate((20, 0, 9, 33)))
    rows, _ = check_resumes(Shards(shards, read_documents), pack=16, lanes=lanes, shuffle_buffer=12, global_batch=7)
    tokens = flat(row["input_ids"][row["attention_mask"] == 1].tolist() for row in rows)
    assert sorted(tokens) == flat(flat(map(read_documents, shards)))
    assert sum(not row["attention_mask"].all() for row in rows) <= lanes
    for row in rows:
        assert row["input_ids"].shape == (16,)
        assert torch.equal(row["labels"], row["input_ids"].masked_fill(row["attention_mask"] == 0, -100))


def test_packing_keeps_labels_and_pads_the_last_row():
    padded = {"input_ids": torch.tensor([1, 2, 3, 9]), "labels": [-100, 2, 3, 9], "attention_mask": [1, 1, 1, 0]}
    samples = [padded, np.array([4, 5], np.uint16), []]
    (batch,) = DataLoader(Shards([0], lambda _: samples), global_batch=2, shuffle=False, pack=4)
    assert {key: value.tolist() for key, value in batch.items()} == {
        "input_ids": [[1, 2, 3, 4], [5, 0, 0, 0]],
        "attention_mask": [[1, 1, 1, 1], [1, 0, 0, 0]],
        "labels": [[-100, 2, 3, 4], [5, -100, -100, -100]],
    }


@pytest.mark.parametrize("sample", ["text", {"text": "a"}, [0.5], [[1]], {"input_ids": [1, 2], "labels": 1}])
def test_what_is_not_tokens_cannot_be_packed(sample):
    with pytest.raises(UsageError, match="pack needs"):
        take(loader_of(Shards([0], lambda _: [sample]), pack=4), 1)


def read_with_pid(shard):
    # As written for torch's loader, which gives each worker all shards.
    worker = torch.utils.data.get_worker_info()
    for sample in itertools.islice(read_numbers(shard), worker.id, None, worker.num_workers):
        yield torch.tensor([[sample, os.getpid()]] * 3)[1]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_share_the_lanes_and_end_with_the_epoch(context):
    before = set(multiprocessing.active_children())
    stream = Shards(list(enumerate(SIZES)), read_with_pid)
    loader = DataLoader(stream, global_batch=10, lanes=4, num_workers=2, multiprocessing_context=context)
    samples, pids = torch.cat(list(loader)).T.tolist()
    assert samples == flat(loader_of(numbers(), lanes=4))
    assert len(set(pids) - {os.getpid()}) == 2
    assert set(multiprocessing.active_children()) <= before


def test_workers_that_would_have_no_lane_are_pointed_out(caplog):
    loader_of(numbers(), num_workers=2, lanes=2)
    assert not caplog.messages
    loader_of(numbers(), num_workers=2)
    assert "at most 1 of num_workers=2" in caplog.text


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_read_that_fails_skips_nothing(tmp_path, num_workers):
    def read(shard):
        if shard[0] == 5 and not (tmp_path / "mended").exists():
            raise OSError("no such shard")
        return read_numbers(shard)

    loader, batches = loader_of(Shards(list(enumerate(SIZES)), read), shuffle=False, num_workers=num_workers), []
    with pytest.raises(OSError, match="no such shard"):
        batches.extend(loader)
    (tmp_path / "mended").touch()
    assert flat([*batches, *loader]) == all_numbers()


def test_a_running_iterator_follows_a_loaded_position():
    loader = loader_of(numbers(), lanes=3, num_workers=1)
    batches, states = zip(
        *((batch, loader.state_dict()) for batch in itertools.islice(loader.endless(), 60)), strict=True
    )
    running = loader.endless()
    for step in (3, 30, 29, 50, 2):
        loader.load_state_dict(states[step])
        assert next(running) == batches[step + 1]


@pytest.mark.parametrize(
    ("stream", "change", "message"),
    [
        (numbers(SIZES[:-1]), {}, "shards was 12 and is now 11"),
        (numbers(SIZES[::-1]), {}, "stream was"),
        (numbers(), {"seed": 1}, "seed was 0"),
        (numbers(), {"shuffle_buffer": 5}, "shuffle_buffer was 1000 and is now 5"),
        (numbers(), {"lanes": 2}, "lanes was 1"),
        (numbers(), {"pack": 8}, "pack was 0"),
        (range(9), {}, "not a waypost.DataLoader's"),
    ],
)
def test_a_position_in_another_stream_is_refused(stream, change, message):
    loader = loader_of(numbers())
    take(loader, 3)
    with pytest.raises(MismatchError, match=message):
        loader_of(stream, loader.state_dict(), **change)


@pytest.mark.parametrize("options", [{"shuffle": False}, {"shuffle_buffer": 300}])
@pytest.mark.parametrize("seeks", [False, True])
def test_a_shard_that_has_changed_before_the_position_is_refused(options, seeks):
    lines = [f"line {number}" for number in range(500)]
    stream = Shards(["a"], (lambda name, start: iter(lines[start:])) if seeks else (lambda name: iter(lines)))
    loader, before = loader_of(stream, **options), list(lines)
    read = flat(take(loader, 16))
    for lines[:] in (before[:100], before[:165], before[1:], ["new", *before], before[::-1]):
        with pytest.raises(MismatchError, match="other samples"):
            take(loader_of(stream, loader.state_dict(), **options), 1)
    # Such as a line that could not be parsed.
    lines[:] = before[:400] + before[401:]
    assert sorted(read + flat(loader_of(stream, loader.state_dict(), **options))) == sorted(lines)


def test_a_reader_that_takes_start_for_lines_and_drops_some_repeats_nothing():
    def read(name, start):
        return (line for line in range(start, 300) if line % 7)

    assert check_resumes(Shards(["a"], read), shuffle=False) == [list(read("a", 0))] * 2


class Plain(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(9))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: loader_of(Plain()), r"waypost.Shards\(files, read\), or give it state_dict"),
        (lambda: loader_of(iter([1])), "waypost.Shards"),
        (lambda: loader_of(numbers(), lanes=13), "can be split into 12"),
        (lambda: loader_of(numbers(), shuffle=False, shuffle_buffer=5), "needs shuffle=True"),
        (lambda: loader_of(range(9), pack=4), "pack is for streams"),
        (lambda: take(loader_of(numbers((0, 0))), 1), "stream is empty"),
        (lambda: take(loader_of(numbers((3, 4)), drop_last=True), 1), "no batch of 10 in a stream of 7"),
        (lambda: take(loader_of(Shards(["a"], str)), 1), "must return or yield samples"),
        (lambda: Shards("*.jsonl", open), "list of shards"),
        (lambda: Shards({"a", "b"}, open), "list of shards"),
        (lambda: Shards([], open), "empty"),
        (lambda: Shards([object()], open), "plain values"),
        (lambda: Shards(["a"], None), "must be a function"),
    ],
)
def test_what_cannot_be_streamed_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make()
