"""The steps of reading one lane of a stream.

A stage yields each sample with a *cursor*: a few plain values from which it can go on after that sample. No cursor
holds data. A stage that works on several samples at once notes where they began, and reads them again.
"""

import dataclasses
import hashlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from waypost.data.collation import seed_generators
from waypost.errors import MismatchError, UsageError

Cursor = Any  # nested sequences of integers, strings and None. None alone is the start
Samples = Iterator[tuple[Any, Cursor]]

# How many samples user code handles between two seedings of the global generators.
CHUNK = 32
_IGNORED_LABEL = -100


@dataclasses.dataclass(frozen=True)
class Pass:
    """One reading of a stage: of which part of its shards, and in which order."""

    seed: int
    epoch: int
    shuffles: bool  # if not, every epoch has the order of the first
    reorders: bool  # whether shards may change places
    lanes: int
    part: int
    parts: int
    path: tuple[int, ...] = ()  # tells apart the sources of one stream

    def of_source(self, *path: int) -> "Pass":
        return dataclasses.replace(self, path=(*self.path, *path))

    def whole(self) -> "Pass":
        """For a stage whose result depends on the place of each sample in its source."""
        return dataclasses.replace(self, reorders=False, part=0, parts=1)

    def permutation(self, size: int, *key: object) -> list[int]:
        text = f"{self.seed} {self.epoch if self.shuffles else 0} {self.path} {key}"
        words = np.frombuffer(hashlib.blake2b(text.encode(), digest_size=16).digest(), "<u4")
        # RandomState's stream is frozen across NumPy releases.
        order: list[int] = np.random.RandomState(words).permutation(size).tolist()
        return order

    def share(self, shards: int) -> Sequence[int]:
        """This part's shards, in the order of reading."""
        return (self.permutation(shards) if self.reorders else range(shards))[self.part :: self.parts]

    def seed_noise(self, *key: object) -> None:
        seed_generators(f"stream {self.seed} {self.epoch} {self.path} {self.part} {key}")


class Stage(ABC):
    shards: int  # into how many parts it can be split
    buffer = 0  # the size of the shuffle buffer that all its samples go through, if there is one

    @abstractmethod
    def read(self, run: Pass, cursor: Cursor) -> Samples: ...

    @abstractmethod
    def describe(self) -> Any:
        """Plain values that change whenever a cursor would come to mean something else, as far as that can be seen."""


class Source(Stage):
    """Reads shards one after the other."""

    def read(self, run: Pass, cursor: Cursor) -> Samples:
        first, place = cursor or (0, None)
        for number, shard in enumerate(run.share(self.shards)[first:], first):
            for sample, after in self.read_shard(run, shard, place):
                yield sample, (number, after)
            place = None

    @abstractmethod
    def read_shard(self, run: Pass, shard: int, cursor: Cursor) -> Samples: ...


class Chunked(Stage):
    """Turns each run of so many samples into any number of others."""

    def __init__(self, source: Stage) -> None:
        self.source, self.shards, self.buffer = source, source.shards, source.buffer

    @abstractmethod
    def chunk_size(self, run: Pass) -> int: ...

    @abstractmethod
    def apply(self, run: Pass, samples: list[Any], index: int) -> list[Any]:
        """What becomes of `samples`, the first of which is number `index` of the source."""

    def read(self, run: Pass, cursor: Cursor) -> Samples:
        before, index, done, expected = cursor or (None, 0, 0, 0)
        source, size = self.source.read(run, before), self.chunk_size(run)
        while chunk := list(islice(source, size)):
            after, stop = chunk[-1][1], index + len(chunk)
            results = self.apply(run, [sample for sample, _ in chunk], index)
            # Shows whether a resume has read the same run again.
            checksum = checksum_of((after, len(results)))
            if done and checksum != expected:
                break
            for number, result in enumerate(results[done:], done + 1):
                yield result, (before, index, number, checksum) if number < len(results) else (after, stop, 0, 0)
            before, index, done = after, stop, 0
        if done:
            raise changed_data()


class Shuffled(Chunked):
    """Fills a buffer, and empties it in random order. Unlike a rolling buffer, it is rebuilt by reading it once."""

    def __init__(self, source: Stage, size: int, seed: int = 0) -> None:
        super().__init__(source)
        self.buffer, self._seed = size, seed

    def chunk_size(self, run: Pass) -> int:
        return -(-self.buffer // run.lanes)

    def apply(self, run: Pass, samples: list[Any], index: int) -> list[Any]:
        return [samples[at] for at in run.permutation(len(samples), self._seed, run.part, index)]

    def describe(self) -> Any:
        return "shuffle", self.buffer, self._seed, self.source.describe()


class Sliced(Stage):
    """The samples from `start` to `stop`."""

    shards = 1

    def __init__(self, source: Stage, start: int, stop: int | None) -> None:
        self._source, self._start, self._stop = source, start, stop

    def read(self, run: Pass, cursor: Cursor) -> Samples:
        inner, done = cursor or (None, 0)
        source = islice(self._source.read(run.whole(), inner), None if self._stop is None else self._stop - done)
        for number, (sample, after) in enumerate(source, done + 1):
            if number > self._start:
                yield sample, (after, number)

    def describe(self) -> Any:
        return "slice", self._start, self._stop, self._source.describe()


class Repeated(Stage):
    """The source so many times, or for ever."""

    def __init__(self, source: Stage, times: int | None) -> None:
        self._source, self._times, self.shards, self.buffer = source, times, source.shards, source.buffer

    def read(self, run: Pass, cursor: Cursor) -> Samples:
        first, inner = cursor or (0, None)
        for number in count(first) if self._times is None else range(first, self._times):
            is_empty = inner is None
            for sample, after in self._source.read(run.of_source(number), inner):
                is_empty = False
                yield sample, (number, after)
            if is_empty and self._times is None:
                return
            inner = None

    def describe(self) -> Any:
        return "repeat", self._times, self._source.describe()


class Concatenated(Stage):
    """One source after the other, or the shards of them all in random order."""

    def __init__(self, sources: Sequence[Stage]) -> None:
        self._sources, self.shards = sources, sum(source.shards for source in sources)
        self.buffer = min(source.buffer for source in sources)

    def read(self, run: Pass, cursor: Cursor) -> Samples:
        if run.reorders or run.parts > 1:
            shards = [(at, part, it.shards) for at, it in enumerate(self._sources) for part in range(it.shards)]
            pieces = [shards[shard] for shard in run.share(self.shards)]
        else:
            pieces = [(at, 0, 1) for at in range(len(self._sources))]
        first, inner = cursor or (0, None)
        for number, (at, part, parts) in enumerate(pieces[first:], first):
            piece = dataclasses.replace(run.of_source(at), part=part, parts=parts)
            for sample, after in self._sources[at].read(piece, inner):
                yield sample, (number, after)
            inner = None

    def describe(self) -> Any:
        return "concatenate", [source.describe() for source in self._sources]


class Interleaved(Stage):
    """Takes from several sources in turn or by lot, until the first or the last of them has run out.

    Args:
        sources: What to mix.
        turns: Given a pass and a number of turns already had, yields whose turn it is, without end.
        awaited: The sources that must all run out. If None, the first to run out ends the pass.
        restarts: Whether a source that has run out begins again.
        settings: What else `describe` should hold.
    """

    def __init__(
        self,
        sources: Sequence[Stage],
        turns: Callable[[Pass, int], Iterator[int]],
        awaited: Sequence[int] | None,
        restarts: bool,
        settings: Any,
    ) -> None:
        self._sources, self._turns, self._awaited, self._restarts = sources, turns, awaited, restarts
        self._settings = settings
        self.shards = min(source.shards for source in sources)
        self.buffer = min(source.buffer for source in sources)

    def read(self, run: Pass, cursor: Cursor) -> Samples:
        if self._restarts and not run.epoch:
            # The order decides which samples are left out or repeated. The first epoch has the stream's own.
            run = dataclasses.replace(run, reorders=False)
        done, places = cursor or (0, [(0, None)] * len(self._sources))
        places = list(places)  # for each source, how often it has run out, and its cursor
        readers: dict[int, Samples] = {}
        heads: dict[int, tuple[Any, Cursor] | None] = {}
        has_ended = self._has_ended(places)
        for turn, at in enumerate(self._turns(run, done), done + 1):
            if has_ended:
                return
            rounds, inner = places[at]
            if rounds and not self._restarts:
                continue
            if at not in readers:
                readers[at] = self._sources[at].read(run.of_source(at, rounds), inner)
                heads[at] = next(readers[at], None)
            # A source has run out as soon as its last sample is taken, so it is read one sample ahead.
            head, heads[at] = heads[at], next(readers[at], None)
            if head is not None and heads[at] is not None:
                places[at] = (rounds, head[1])
            else:
                places[at] = (rounds + 1, None)
                has_ended = self._has_ended(places)
                del readers[at]
            if head is not None:
                yield head[0], (turn, tuple(places))

    def _has_ended(self, places: list[Any]) -> bool:
        if self._awaited is None:
            return any(rounds for rounds, _ in places)
        return all(places[at][0] for at in self._awaited)

    def describe(self) -> Any:
        return "interleave", self._settings, [source.describe() for source in self._sources]


class Packed(Stage):
    """Joins sequences of tokens and cuts them into rows of one length. The last row is padded."""

    def __init__(self, source: Stage, length: int) -> None:
        self._source, self._length, self.shards, self.buffer = source, length, source.shards, source.buffer

    def read(self, run: Pass, cursor: Cursor) -> Samples:
        before, used = cursor or (None, 0)
        pieces: list[Any] = []
        room = self._length
        for sample, after in self._source.read(run, before):
            tokens, labels = _tokens_of(sample)
            if used and used >= len(tokens):
                break
            while used < len(tokens):
                stop = min(used + room, len(tokens))
                pieces.append((tokens[used:stop], labels[used:stop]))
                room, used = room - (stop - used), stop
                if not room:
                    yield self._row(pieces), (before, used) if used < len(tokens) else (after, 0)
                    pieces, room = [], self._length
            before, used = after, 0
        if used:
            raise changed_data()
        if pieces:
            yield self._row(pieces), (before, 0)

    def _row(self, pieces: list[Any]) -> dict[str, torch.Tensor]:
        tokens, labels = (
            np.concatenate(column, dtype=np.int64, casting="unsafe") for column in zip(*pieces, strict=True)
        )
        row = np.zeros((3, self._length), np.int64)
        row[2] = _IGNORED_LABEL
        row[0, : len(tokens)], row[1, : len(tokens)], row[2, : len(tokens)] = tokens, 1, labels
        return dict(zip(("input_ids", "attention_mask", "labels"), map(torch.from_numpy, row), strict=True))

    def describe(self) -> Any:
        return self._source.describe()


def _tokens_of(sample: Any) -> tuple[Any, Any]:
    """A sample's tokens and labels, as arrays, without its padding."""
    columns = sample if isinstance(sample, Mapping) else {"input_ids": sample}
    tokens = np.asarray(columns.get("input_ids"))
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise UsageError(
            "DataLoader: pack needs each sample to be a sequence of token ids, or a mapping that has one as "
            f"input_ids, not {sample!r:.100}; tokenise in the stream"
        )
    labels = tokens if columns.get("labels") is None else np.asarray(columns["labels"])
    if labels.shape != tokens.shape or (labels.size and labels.dtype.kind not in "iu"):
        raise UsageError(
            f"DataLoader: pack needs an integer label for each of a sample's {len(tokens)} tokens, not "
            f"{columns['labels']!r:.100}; remove the labels to train on the tokens themselves"
        )
    if columns.get("attention_mask") is not None and not (kept := np.asarray(columns["attention_mask"], bool)).all():
        return tokens[kept], labels[kept]
    return tokens, labels


def checksum_of(cursor: Cursor) -> int:
    """Of a cursor's numbers. Its strings are readers' own states, which need not be equal at equal places."""
    if isinstance(cursor, list | tuple):
        return zlib.crc32(repr([checksum_of(part) for part in cursor]).encode())
    return cursor if isinstance(cursor, int) else 0


def changed_data() -> MismatchError:
    return MismatchError(
        "the stream has other samples at this position than it had before, so its files or functions have changed, or "
        "it does not give the same samples each time; restore them, or leave the loader out of the restore"
    )
