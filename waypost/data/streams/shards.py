"""Streams that users make from their own code: a list of shards with a reader, or an iterable with a `state_dict`."""

import ast
import copy
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import islice
from typing import Any

import numpy as np
import torch.utils.data

from waypost.checkpoint.state.statefuls import as_stateful
from waypost.data.streams.chunks import START, chunk_start, read_chunks
from waypost.data.streams.stages import Cursor, Pass, Samples, Source
from waypost.errors import MismatchError, UsageError


class Shards:
    """A stream for `waypost.DataLoader`, made of a list of shards and a function that reads one.

    Args:
        shards: Paths, URLs or other plain values, in the same order in every process.
        read: Given a shard, returns or yields its samples: the same ones each time, whoever calls it. A resume reads
            the shard that it stopped in up to that place, unless `read` can seek. It can if it has a parameter named
            `start` for the number of samples to leave out, or returns something that can be indexed, or an iterable
            with `state_dict` and `load_state_dict`.

    Raises:
        UsageError: There is no shard, one is not a plain value, or `read` cannot be called.

    Example:
        def read(path, start):
            with open(path) as lines:
                for line in itertools.islice(lines, start, None):
                    yield tokenizer(json.loads(line)["text"])["input_ids"]

        stream = waypost.Shards(sorted(glob.glob("corpus/*.jsonl")), read)
        loader = waypost.DataLoader(stream, global_batch=64, pack=2048, num_workers=2)
    """

    def __init__(self, shards: Iterable[Any], read: Callable[..., Iterable[Any]]) -> None:
        if isinstance(shards, str | bytes | Set | Mapping) or not isinstance(shards, Iterable):
            raise UsageError(f"Shards needs a list of shards, such as sorted(glob.glob(...)), not {shards!r:.100}")
        self.shards, self.read = tuple(shards), read
        if not self.shards:
            raise UsageError("Shards: the list of shards is empty")
        if not callable(read):
            raise UsageError(f"Shards: read must be a function that gives a shard's samples, not {read!r:.100}")
        for shard in self.shards:
            if not _is_plain(_name_of(shard)):
                raise UsageError(
                    f"Shards: a shard must be a path or other plain values, by which a resume can know it, not a "
                    f"{type(shard).__name__}; pass names, and open them in read"
                )


class ShardSource(Source):
    """Reads `Shards`. A cursor in a shard is a place, and the reader's state where that place's chunk began."""

    def __init__(self, stream: Shards) -> None:
        self._stream, self.shards = stream, len(stream.shards)
        self._takes_start = _has_parameter(stream.read, "start")
        self._is_checked = False

    def describe(self) -> Any:
        return [_name_of(shard) for shard in self._stream.shards]

    def read_shard(self, run: Pass, shard: int, cursor: Cursor) -> Samples:
        place, state = cursor or (START, None)
        samples = self._read_from(run, shard, place, chunk_start(place), state)
        try:
            first = list(islice(samples, 1))
        except MismatchError:
            if not chunk_start(place):
                raise
            # The reader may have gone to the wrong place, as one does that takes `start` for lines and drops some.
            first, samples = [], self._read_from(run, shard, place, 0, None)
        yield from first
        yield from samples

    def _read_from(self, run: Pass, shard: int, place: Sequence[int], start: int, state: str | None) -> Samples:
        """The samples after `place`. If the reader can seek, it begins at sample `start`, where it had `state`."""
        opened = self._open(run, shard, start)
        stateful = None
        if self._takes_start:
            samples = iter(opened)
        elif is_indexable(opened):
            samples = (opened[index] for index in range(start, len(opened)))
        elif as_stateful(opened) is not None and not is_datasets_stream(opened):
            self._check_resumes(run, shard)
            stateful = opened
            if state is not None:
                opened.load_state_dict(ast.literal_eval(state))
            samples = iter(opened)
        else:
            samples, start = iter(opened), 0
        for chunk in read_chunks(run, shard, samples, start, place):
            yield from ((sample, (after, state)) for sample, after in chunk)
            state = _state_text(stateful) if stateful is not None else None

    def _open(self, run: Pass, shard: int, start: int) -> Any:
        run.seed_noise("open", shard)
        name = self._stream.shards[shard]
        opened = self._stream.read(name, start=start) if self._takes_start else self._stream.read(name)
        if isinstance(opened, str | bytes | Mapping | Set) or not (
            isinstance(opened, Iterable) or is_indexable(opened)
        ):
            raise UsageError(
                f"Shards: read({name!r}) must return or yield samples in order, not a {type(opened).__name__}"
            )
        return opened

    def _check_resumes(self, run: Pass, shard: int) -> None:
        """Refuse a state that lags behind the samples, or that is not loaded. Either would repeat data on a resume."""
        if self._is_checked:
            return
        first = self._open(run, shard, 0)
        states = [_state_text(first) for _ in islice(first, 2)]
        if len(states) < 2:
            return
        second = self._open(run, shard, 0)
        second.load_state_dict(ast.literal_eval(states[0]))
        if states[0] == states[1] or [_state_text(second) for _ in islice(second, 1)] != states[1:]:
            raise UsageError(
                f"DataLoader: a {type(first).__name__} that loads its state_dict does not go on after the last sample "
                "that it had yielded; update the state before each yield, and begin __iter__ from the loaded state"
            )
        self._is_checked = True


class StatefulSource(ShardSource):
    """Reads copies of an iterable that has a `state_dict`, as one shard."""

    def __init__(self, stream: Any) -> None:
        super().__init__(Shards([type(stream).__name__], str))
        try:
            self._original = copy.deepcopy(stream)
        except Exception as error:
            raise UsageError(
                f"DataLoader reads copies of a stream, and this {type(stream).__name__} cannot be copied ({error}); "
                "open its files in __iter__, or make it in the read function of waypost.Shards"
            ) from error
        # Of a copy, since asking for a state may open what could then not be copied.
        _state_text(copy.deepcopy(self._original))

    def _open(self, run: Pass, shard: int, start: int) -> Any:
        run.seed_noise("open", shard)
        stream = copy.deepcopy(self._original)
        if callable(getattr(stream, "set_epoch", None)):
            stream.set_epoch(run.epoch)
        return stream


def is_datasets_stream(value: Any) -> bool:
    return any(
        (kind.__module__, kind.__name__) == ("datasets.iterable_dataset", "IterableDataset")
        for kind in type(value).__mro__
    )


def is_indexable(value: Any) -> bool:
    has_index = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return has_index and not isinstance(value, torch.utils.data.IterableDataset)


def _has_parameter(function: Any, name: str) -> bool:
    try:
        # The first parameter is the shard, whatever its name.
        return name in list(inspect.signature(function).parameters)[1:]
    except (TypeError, ValueError):
        return False


def _name_of(shard: Any) -> Any:
    if isinstance(shard, list | tuple):
        return [_name_of(part) for part in shard]
    if isinstance(shard, dict):
        return {key: _name_of(part) for key, part in shard.items()}
    if isinstance(shard, np.integer):
        return int(shard)
    if isinstance(shard, range):
        return [shard.start, shard.stop, shard.step]
    return str(os.fspath(shard)) if isinstance(shard, os.PathLike | str) else shard


def _state_text(stateful: Any) -> str:
    """A state as a Python literal, which unlike JSON keeps tuples, bytes and integer keys."""
    state = stateful.state_dict()
    if not _is_plain(state):
        raise UsageError(
            f"DataLoader: the state_dict of a {type(stateful).__name__} must hold only Python's numbers, strings, "
            f"bytes, None, lists, tuples and dicts, not {state!r:.200}"
        )
    return repr(state)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in (int, bool, str, bytes, type(None)) or (type(value) is float and math.isfinite(value))
