"""Turning a stream of the `datasets` package into stages. All use of that package's internals is in this file.

Its own `state_dict` is of no use here: it drops the shuffle buffer, and fits one split into ranks and workers. So the
stream is taken apart. Its readers and its `map`, `filter` and formatting run as they are, on one batch at a time.
Shuffling, mixing and slicing are done by our own stages. A step that is not known here is refused.
"""

import copy
import os
import re
from collections.abc import Iterator
from itertools import count, groupby
from typing import Any

import numpy as np

from waypost.checkpoint.state.generators import generators_kept
from waypost.data.streams.chunks import START, chunk_start, read_chunks
from waypost.data.streams.stages import (
    CHUNK,
    Chunked,
    Concatenated,
    Cursor,
    Interleaved,
    Pass,
    Repeated,
    Samples,
    Shuffled,
    Sliced,
    Source,
    Stage,
    changed_data,
)
from waypost.errors import UsageError

# The oldest and the newest release.
_TESTED = (3, 6), (5, 2)
_MAPS = ("MappedExamplesIterable", "FilteredExamplesIterable")
_FORMATS, _REBATCHES = "FormattedExamplesIterable", "RebatchedArrowExamplesIterable"
_SHUFFLES = "BufferShuffledExamplesIterable"
# These give one sample for each that they are given.
_CONVERSIONS = (_FORMATS, _REBATCHES, "SelectColumnsIterable")
# How many samples a resume may have to read again for `.shuffle().take(n)`.
_MAX_SHUFFLED_TAKE = 100_000
# How many turns `interleave_datasets` draws at once.
_DRAWS = 1000


def stage_of(stream: Any) -> Stage:
    import datasets

    if not _TESTED[0] <= tuple(map(int, datasets.__version__.split(".")[:2])) <= _TESTED[1]:
        _try_release(datasets)
    if not type(stream).__iter__.__module__.startswith("datasets."):
        raise _refused("has an __iter__ of its own", "do that work in map and filter, or in waypost.Shards")
    return _whole_stage(stream)


def _try_release(datasets: Any) -> None:
    """Refuse an untested release unless our stages give what it gives, for a small stream with every usual step."""
    cause = None
    try:
        plain = datasets.Dataset.from_dict({"n": list(range(40))}).to_iterable_dataset(num_shards=3)
        mapped = plain.map(lambda rows: {"n": rows["n"][::-1]}, batched=True, batch_size=7)
        counted = plain.filter(lambda row: row["n"] % 3).map(lambda row, at: {"n": at - row["n"]}, with_indices=True)
        mixed = datasets.interleave_datasets([mapped.skip(5), counted], [0.5, 0.5], seed=0)
        stream = datasets.concatenate_datasets([mixed, plain.take(9)])
        run = Pass(seed=0, epoch=0, shuffles=False, reorders=False, lanes=1, part=0, parts=1)
        with generators_kept():
            streams = stream, plain.shuffle(seed=0, buffer_size=8).take(9)
            if all([row for row, _ in _whole_stage(it).read(run, None)] == list(it) for it in streams):
                return
    except Exception as error:
        cause = error
    oldest, newest = (".".join(map(str, it)) for it in _TESTED)
    raise UsageError(
        f"DataLoader cannot resume the streams of datasets {datasets.__version__}; install a release from {oldest} to "
        f"{newest}, or read the files with waypost.Shards"
    ) from cause


def _whole_stage(stream: Any) -> Stage:
    from datasets.iterable_dataset import FormattedExamplesIterable

    if stream._distributed:
        raise _refused("is split by split_dataset_by_node", "pass the whole stream, which the loader shares out")
    node, formatting = stream._ex_iterable, stream._formatting
    if shuffling := getattr(stream, "_shuffling", None):
        # Older releases do this part of `shuffle` only when the stream is iterated. It decides what `take` picks.
        node = node.shuffle_data_sources(copy.deepcopy(shuffling.generator))
    if formatting and formatting.is_table:
        raise _refused(f"gives {formatting.format_type} tables", 'end it with .with_format(None) or "torch"')
    if formatting or (stream.features and node.features != stream.features):
        node = FormattedExamplesIterable(node, formatting, stream.features, stream._token_per_repo_id)
    return _stage(node, tables=False)


def _stage(node: Any, tables: bool) -> Stage:
    """The stage for one step of a stream. With `tables`, each sample is an Arrow table of one row."""
    kind = _kind(node)
    if kind in ("ExamplesIterable", "ArrowExamplesIterable"):
        return _Files(node, tables)
    if kind in (_REBATCHES, "InterleavedShardsExamplesIterable"):
        return _stage(node.ex_iterable, tables)
    if kind in _MAPS or kind in _CONVERSIONS:
        return _Mapped(node, tables)
    if kind == _SHUFFLES:
        return Shuffled(_stage(node.ex_iterable, tables), max(1, node.buffer_size), _seed_of(node, "shuffle"))
    if kind in ("SkipExamplesIterable", "TakeExamplesIterable"):
        return _sliced(node, tables, takes=kind == "TakeExamplesIterable")
    if kind == "RepeatExamplesIterable":
        return Repeated(_stage(node.ex_iterable, tables), node.num_times)
    if kind == "VerticallyConcatenatedMultiSourcesExamplesIterable" and node.ex_iterables:
        return Concatenated([_stage(source, tables) for source in node.ex_iterables])
    if kind.endswith("CyclingMultiSourcesExamplesIterable") and node.ex_iterables:
        return _interleaved(node, tables)
    raise _refused(
        f"has a step that cannot be resumed ({kind})",
        "use map, filter, shuffle, take, skip, repeat, interleave_datasets and concatenate_datasets by rows, or read "
        "the files with waypost.Shards",
    )


def _kind(node: Any) -> str:
    # Older releases have subclasses of the two readers, which only reorder the shards.
    return type(node).__name__.removeprefix("ShuffledDataSources")


def _nodes_under(node: Any) -> Iterator[Any]:
    yield node
    for source in [node.ex_iterable] if hasattr(node, "ex_iterable") else getattr(node, "ex_iterables", ()):
        yield from _nodes_under(source)


def _sliced(node: Any, tables: bool, takes: bool) -> Stage:
    if not any(_kind(it) == _SHUFFLES for it in _nodes_under(node)):
        source = _stage(node.ex_iterable, tables)
        return Sliced(source, 0, max(0, node.n)) if takes else Sliced(source, node.n, None)
    # Our shuffle would pick other samples than theirs, and a held-out set would leak into training.
    if takes and node.n <= _MAX_SHUFFLED_TAKE:
        return _Replayed(node, tables)
    call = f".{'take' if takes else 'skip'}({node.n})"
    raise _refused(
        f"has {call} after .shuffle(), which could only be resumed by reading it from the start",
        f"call {call} before .shuffle(), for the held-out part too, or hold out whole files",
    )


def _interleaved(node: Any, tables: bool) -> Stage:
    sources = [_stage(source, tables) for source in node.ex_iterables]
    strategy, weights = node.stopping_strategy, getattr(node, "probabilities", None)
    weights = None if weights is None else [float(weight) for weight in weights]
    seed = None if weights is None else _seed_of(node, "interleave_datasets")
    turns = _Turns(len(sources), weights, getattr(node, "generator", None))
    # A source that is never drawn would never run out.
    drawn = [at for at in range(len(sources)) if weights is None or weights[at] > 0]
    awaited = None if strategy == "first_exhausted" else drawn
    restarts = strategy != "all_exhausted_without_replacement"
    return Interleaved(sources, turns.after, awaited, restarts, (strategy, weights, seed))


class _Turns:
    """Whose turn it is in `interleave_datasets`. The first lane's first epoch has the stream's own draws."""

    def __init__(self, sources: int, weights: list[float] | None, generator: Any) -> None:
        self._sources, self._weights, self._generator = sources, weights, copy.deepcopy(generator)

    def after(self, run: Pass, done: int) -> Iterator[int]:
        if self._weights is None:
            yield from (turn % self._sources for turn in count(done))
        generator = copy.deepcopy(self._generator)
        # Each turn takes one number, and each lane and epoch has a stretch of the sequence to itself.
        generator.bit_generator.advance(((run.epoch if run.reorders else 0) << 96) + (run.part << 64) + done)
        while True:
            yield from generator.choice(self._sources, size=_DRAWS, p=self._weights).tolist()


def _seed_of(node: Any, call: str) -> int:
    """A number that stands for a step's seed. Without a seed, each process would have an order of its own."""
    bits = node.generator.bit_generator
    entropy = getattr(bits.seed_seq, "entropy", None)
    if isinstance(entropy, int) and entropy >= 2**96 and repr(type(bits)(bits.seed_seq).state) == repr(bits.state):
        raise _refused(f"calls {call}() without a seed, so ranks and runs would disagree", "give it seed=")
    return int(copy.deepcopy(bits).random_raw())


class _Files(Source):
    """A stream's first step. A cursor in a shard is a piece, such as a Parquet row group, and a place in that."""

    def __init__(self, node: Any, tables: bool) -> None:
        self._node, self._tables, self.shards = node, tables, node.num_shards

    def describe(self) -> Any:
        # As in `datasets`, the arguments that are lists are the shards.
        lists = {key: value for key, value in self._node.kwargs.items() if isinstance(value, list)}
        return self.shards, _summary(lists or self._node.kwargs)

    def read_shard(self, run: Pass, shard: int, cursor: Cursor) -> Samples:
        first, place = cursor or (0, START)
        node = self._node
        # Not `shard_data_sources`, which in older releases reorders the shards first, and takes time for each shard.
        kwargs = {key: [it[shard]] if isinstance(it, list) and it else it for key, it in node.kwargs.items()}
        pieces = self._pieces(kwargs)
        if cursor and first >= len(pieces):
            raise changed_data()
        for number, piece in enumerate(pieces[first:], first):
            samples: Iterator[Any]
            if node.iter_arrow is None:
                start, samples = 0, (example for _, example in node.generate_examples_fn(**piece))
            else:
                start, samples = chunk_start(place), self._rows(piece, chunk_start(place))
            for chunk in read_chunks(run, shard, samples, start, place):
                yield from ((sample, (number, after)) for sample, after in chunk)
            place = START

    def _rows(self, piece: dict[str, Any], start: int) -> Iterator[Any]:
        for _, table in self._node.generate_tables_fn(**piece):
            for at in range(start, len(table), CHUNK):
                part = table.slice(at, CHUNK)
                yield from _rows_of(part) if self._tables else part.to_pylist()
            start = max(0, start - len(table))

    def _pieces(self, kwargs: dict[str, Any]) -> list[dict[str, Any]]:
        """The arguments for each part of a shard that can be read by itself."""
        # After a shuffle, release 4.8 has a random generator in this function's place.
        if self._node.iter_arrow is None or not callable(getattr(self._node, "generate_more_kwargs_fn", None)):
            return [kwargs]
        from datasets.utils.sharding import _number_of_shards_in_gen_kwargs, _split_gen_kwargs

        try:
            groups = list(self._node.generate_more_kwargs_fn(**kwargs))
        except ValueError:
            # A damaged file. Reading it whole raises, or skips it if the stream has `on_bad_files`.
            return [kwargs]
        return [it for group in groups for it in _split_gen_kwargs(group, _number_of_shards_in_gen_kwargs(group))]


class _Replayed(Source):
    """A short stream that is read from its start, by `datasets` itself."""

    shards = 1

    def __init__(self, node: Any, tables: bool) -> None:
        self._node, self._tables = node, tables
        self._inputs = _stage(node.ex_iterable, tables)

    def describe(self) -> Any:
        return "take", self._node.n, self._inputs.describe()

    def read_shard(self, run: Pass, shard: int, cursor: Cursor) -> Samples:
        node = copy.deepcopy(self._node)
        node._init_state_dict()
        for chunk in read_chunks(run, shard, _results_of(node, self._tables), 0, cursor or START):
            yield from chunk


class _Mapped(Chunked):
    """Runs one `map`, `filter` or conversion, together with the conversions that prepare its input."""

    def __init__(self, node: Any, tables: bool) -> None:
        self._chain, self._gives_tables = [node], tables
        while _kind(below := self._chain[-1].ex_iterable) in _CONVERSIONS:
            self._chain.append(below)
        # Formats are made much faster from Arrow than from Python's objects.
        wants_tables = tables or any(_kind(it) == _FORMATS for it in self._chain)
        self._below, self._takes_tables = below, wants_tables and below.iter_arrow is not None
        super().__init__(_stage(below, self._takes_tables))
        self._size = node.batch_size if getattr(node, "batched", False) else CHUNK
        if not self._size or self._size < 0 or getattr(node, "is_batch_accumulate_arrow_table_function", False):
            raise _refused("has a step whose batches have no fixed size", "give it a batch_size, and no by_column")
        self._counts = getattr(node, "with_indices", False)
        if self._counts:
            self.shards = 1

    def describe(self) -> Any:
        return "map", self._size, self.source.describe()

    def chunk_size(self, run: Pass) -> int:
        return int(self._size)

    def read(self, run: Pass, cursor: Cursor) -> Samples:
        # The longer path gives each function of a stream noise of its own.
        return super().read((run.whole() if self._counts else run).of_source(0), cursor)

    def apply(self, run: Pass, samples: list[Any], index: int) -> list[Any]:
        node: Any = _Given(samples, self._below, self._takes_tables)
        for step in map(copy.copy, reversed(self._chain)):
            step.ex_iterable, step._state_dict, step._owned_loops_and_tasks = node, None, []
            node = step
        if self._counts:
            node._init_state_dict()["previous_state_example_idx"] = index
        run.seed_noise("map", index)
        try:
            return list(_results_of(node, self._gives_tables))
        finally:
            # An async function gets a new event loop each time.
            for loop, _ in node._owned_loops_and_tasks:
                if not loop.is_running():
                    loop.close()


class _Given:
    """Stands in for the step `like`, and yields `samples`."""

    def __init__(self, samples: list[Any], like: Any, are_tables: bool) -> None:
        self._samples, self.is_typed, self.features = samples, like.is_typed, like.features
        self.iter_arrow = self._iter_arrow if are_tables else None

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if self.iter_arrow is None:
            return enumerate(self._samples)
        return enumerate(row for _, table in self._iter_arrow() for row in table.to_pylist())

    def _iter_arrow(self) -> Iterator[tuple[int, Any]]:
        import pyarrow

        runs = groupby(self._samples, lambda row: row.schema)
        return enumerate(pyarrow.concat_tables(rows).combine_chunks() for _, rows in runs)

    def state_dict(self) -> dict[str, Any]:
        return {}

    _init_state_dict = state_dict


def _results_of(node: Any, tables: bool) -> Iterator[Any]:
    if tables:
        return (row for _, table in node.iter_arrow() for row in _rows_of(table))
    return (example for _, example in node)


def _rows_of(table: Any) -> list[Any]:
    return [table.slice(at, 1) for at in range(len(table))]


def _summary(value: Any) -> Any:
    """What tells shards apart and is the same in every process: names and numbers, but no addresses."""
    if isinstance(value, str | os.PathLike):
        # A URL of the Hub names a commit, which changes with any file of the repository.
        return re.sub(r"(hf://[^@]*)@[^/]*", r"\1", str(os.fspath(value)))
    if value is None or isinstance(value, int | float | range):
        return repr(value)
    if isinstance(value, np.generic):
        return repr(value.item())
    if isinstance(value, list | tuple):
        return [_summary(it) for it in value]
    if isinstance(value, dict):
        return [(str(key), _summary(it)) for key, it in value.items()]
    if type(value).__name__ in ("FilesIterable", "ArchiveIterable"):
        return _summary(value.args[0])
    if type(value).__name__ == "Dataset" and hasattr(value, "with_format"):
        # Its fingerprint is random if one of its functions could not be hashed.
        return len(value), _summary(value.with_format("arrow")[:1].to_pylist())
    return type(value).__name__


def _refused(fault: str, remedy: str) -> UsageError:
    return UsageError(f"DataLoader: this datasets stream {fault}; {remedy}")
