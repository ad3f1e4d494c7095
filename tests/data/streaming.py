"""Small streams, and ways to read a loader as several ranks would."""

import itertools

from waypost import DataLoader, Shards
from waypost.data.loader import feed_of

SIZES = (40, 0, 7, 133, 1, 64, 32, 0, 19, 75, 3, 50)


def numbers(sizes=SIZES):
    """Shards whose samples are 1000 times the shard's number, plus their own."""
    return Shards(list(enumerate(sizes)), read_numbers)


def read_numbers(shard):
    number, size = shard
    yield from range(1000 * number, 1000 * number + size)


def all_numbers(sizes=SIZES):
    return [sample for shard in enumerate(sizes) for sample in read_numbers(shard)]


def flat(batches):
    return list(itertools.chain.from_iterable(batches))


def take(loader, count):
    return list(itertools.islice(loader.endless(), count))


def loader_of(stream, state=None, **options):
    loader = DataLoader(stream, **{"global_batch": 10, "collate_fn": list} | options)
    if state is not None:
        loader.load_state_dict(state)
    return loader


def check_resumes(stream, every=1, **options):
    """Check that a new loader goes on as the first did, from positions all through two epochs. Returns the epochs."""
    control, epochs = loader_of(stream, **options), [[], []]
    states = [control.state_dict()]
    for batches in epochs:
        for batch in control:
            batches.append(batch)
            states.append(control.state_dict())
    batches = flat(epochs)
    for step in range(0, len(batches), every):
        resumed, count = loader_of(stream, states[step], **options), min(every + 1, len(batches) - step)
        assert repr(take(resumed, count)) == repr(batches[step : step + count]), step
        assert resumed.state_dict() == states[step + count]
    return [flat(batches) for batches in epochs]


def step_together(loaders, spans, lose=()):
    """One step of workers that each load some spans and then share their reports. Returns the global batch."""
    feeds = [feed_of(loader) for loader in loaders]
    assert len({feed.size() for feed in feeds}) == 1
    batch = flat(flat(feed.load(ours) for feed, ours in zip(feeds, spans, strict=True)))
    reports = [feed.report() for number, feed in enumerate(feeds) if number not in lose]
    for feed in feeds:
        feed.advance(reports)
    return batch
