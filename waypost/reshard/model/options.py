"""What the user says about a source and a target. It is all plain data, so other processes can make the same plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from waypost.reshard.model.architecture import LiveModel

# One list for the only optimizer, or a list for each optimizer's key or each rank's file.
ParameterNames = Sequence[str] | Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class SpecText:
    """A spec's YAML text, not yet parsed."""

    # The spec's file, or its name if it is built in.
    where: str
    text: str


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source. `waypost.convert` documents the options."""

    step: int | None = None
    spec: SpecText | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    parameter_names: ParameterNames | None = None
    # The key of the state that holds the model, if it is none of the usual ones.
    model: str | None = None
    # A config.json, or a folder with one, for a source that lacks it.
    config: str | None = None
    # Take the fp32 master weights as the model's.
    master: bool = False
    crc: bool = True
    storage_options: Mapping[str, Any] | None = None
    # The user confirms that the loading optimizer lists its parameters in the same order as the saved one.
    by_position: bool = False
    # Matches the keys of which rank 0's value is taken, although it is not every rank's.
    of_rank_zero: str = "(?!)"
    # Matches the names that are taken from whichever rank saved them, even out of a dict that is otherwise rank 0's.
    of_any_rank: str = "(?!)"
    # The target's dtype. FP8 is widened to it as it is read, while its weights and scales have their stored names.
    dtype: str | None = None
    # Describes the module that a load fills. Only a load sets it, and it makes no plan.
    live: Callable[[], LiveModel] | None = None

    def names_for(self, key: str) -> Sequence[str] | None:
        names = self.parameter_names
        return names.get(key) if isinstance(names, Mapping) else names


@dataclass(frozen=True)
class WriteOptions:
    """How to write a target. `waypost.convert` documents the options."""

    format: str
    spec: SpecText | None = None
    # Parameters of the target's specs, including `tp` and `pp`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    dtype: str | None = None
    only: Sequence[str] = ()
    # How many ranks cut each axis of a tensor, for the formats that take a mesh.
    mesh: Sequence[int] = (1,)
    shard_bytes: int = 5 * 10**9
    storage_options: Mapping[str, Any] | None = None
