"""What a target format makes of some contents: files of known size, and the small ones that complete them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from waypost.reshard.files.layout import File
from waypost.reshard.model.tensors import Array, Tensor
from waypost.universal_format.boxes import Box


class Band(NamedTuple):
    """A box that is read once and becomes several files."""

    key: str
    tensor: Tensor
    box: Box
    # From its elements to those files and a digest.
    encode: Callable[[Array], tuple[list[tuple[str, memoryview]], str]]


class Digests(NamedTuple):
    # By file: the checksums of the blocks of each `Data` that asks for them, in order.
    blocks: Mapping[str, bytes]
    # By key, in the order of the bands.
    bands: Mapping[str, Sequence[str]]


@dataclass
class Output:
    """The same contents must give the same files and bands in any process; only `closing` may read a clock."""

    files: list[File]
    # Written once all else is durable. The last one is what makes the target look complete to its readers.
    closing: Callable[[Digests], Sequence[tuple[str, bytes]]] = lambda _: ()
    bands: list[Band] = field(default_factory=list)
    # The target is the one file itself, whose path then plays no part.
    single_file: bool = False
    # The files that `closing` writes, so that what is in their way shows before any work. Those in a folder that
    # only this output can have may be left out.
    closing_paths: Sequence[str] = ()
    # For a spec's ranks: what the files of any number of them are called, as a regular expression for each level.
    rank_files: str | None = None

    @property
    def paths(self) -> list[str]:
        return [*(file.path for file in self.files), *self.closing_paths]

    @classmethod
    def closed_by(cls, files: list[File], closing: Sequence[tuple[str, bytes]]) -> "Output":
        """For closing files that do not depend on what was written."""
        return cls(files, lambda _: closing, closing_paths=[path for path, _ in closing])
