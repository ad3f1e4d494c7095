"""Where the data stands at each step, so that a rollback can move it past the steps that it leaves out."""

import glob
import logging
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from msgspec import json
from torch import nn

from waypost.checkpoint.engine import Engine
from waypost.checkpoint.state.containers import members_of
from waypost.checkpoint.state.sources import DataSource, sources_in
from waypost.checkpoint.state.statefuls import as_stateful
from waypost.checkpoint.state.values import NotPlain, decode_value, encode_value
from waypost.checkpoint.torch_compat.loaders import batches_taken
from waypost.universal_format.manifest import name_of

_log = logging.getLogger("waypost")
# The positions of all ranks go into the lineage of every later checkpoint.
_MAX_BYTES = 64 << 10


class DataPositions:
    """A state has three kinds of data. Given `sources`, it is taken to have only the first.

    A `DataSource` can be noted and moved. So can an iterator with a small, plain `state_dict`. Any other iterable is
    not rolled back at all: the program's iterator over it would not follow, and its saved position would be false.
    """

    def __init__(self, engine: Engine, sources: Mapping[str, DataSource] | None) -> None:
        self._engine, self._sources = engine, sources_in(engine.state) if sources is None else sources
        members = [(name_of(path), one) for path, one in members_of(engine.state) if sources is None and _is_data(one)]
        self._others = {name: member for name, member in members if name not in self._sources}
        self._iterators = {name: member for name, member in self._others.items() if hasattr(type(member), "__next__")}
        # The latest steps, each with the sources' marks and the iterators' states at its start.
        self._notes: deque[tuple[int, dict[str, Any], dict[str, str | None]]] = deque(maxlen=2)

    def marks(self) -> dict[str, Any]:
        return {name: [*source.mark()] for name, source in self._sources.items()}

    def watch(self) -> Callable[[], bool]:
        """A test of whether a batch has been fetched since this call, as far as that can be seen at no cost."""
        marks, counts = self.marks(), [(one, batches_taken(one)) for one in self._others.values()]
        return lambda: self.marks() != marks or any(batches_taken(one) > count for one, count in counts)

    def note(self, step: int) -> None:
        self._notes.append((step, self.marks(), {name: _encoded(one) for name, one in self._iterators.items()}))

    def samples(self) -> str:
        """Which have been handed out since the last `note`."""
        marks = self._notes[-1][1] if self._notes else {}
        return "; ".join(filter(None, (self._sources[name].describe_since(mark) for name, mark in marks.items())))

    def gather(self, step: int) -> dict[str, Any]:
        """Collective. The positions at the start of one of the last two steps that were noted, for `move_to`."""
        marks, states = next((note[1:] for note in self._notes if note[0] == step), self._notes[-1][1:])
        ranks = self._engine.gather("noting the data's position", states)
        by_name: dict[str, list[Any]] = {name: [rank.get(name, "") for rank in ranks] for own in ranks for name in own}
        small = {name: all_ for name, all_ in by_name.items() if None not in all_ and sum(map(len, all_)) < _MAX_BYTES}
        return marks | small

    def left_alone(self, marks: Mapping[str, Any]) -> list[str]:
        """What a rollback must not restore, given what `gather` has found, as patterns for `skip=`."""
        return [glob.escape(name) for name in self._others if name not in marks]

    def move_to(self, marks: Mapping[str, Any]) -> None:
        for name, mark in marks.items():
            if name in self._sources:
                self._sources[name].skip_to(mark)
            elif name in self._iterators and len(mark) == self._engine.size:
                self._iterators[name].load_state_dict(decode_value(json.decode(mark[self._engine.rank]), name))
            elif name in self._iterators and self._engine.rank == 0:
                _log.warning("%s cannot move past the steps that are left out, at another number of ranks", name)


def _is_data(member: Any) -> bool:
    is_iterable = hasattr(type(member), "__iter__") or hasattr(type(member), "__next__")
    return is_iterable and not isinstance(member, nn.Module) and as_stateful(member) is member


def _encoded(iterator: Any) -> str | None:
    with suppress(NotPlain, ValueError):
        return json.encode(encode_value(iterator.state_dict())).decode()
    return None
