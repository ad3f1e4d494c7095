"""The records of a parsed spec. docs/specs.md explains their fields under the same names."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from waypost.reshard.spec.syntax import Expression, Pattern

# A rank's coordinate along each axis of `Spec.ranks`.
Coords = tuple[int, ...]

REPLICATED, AVERAGED, UNIQUE, FIRST, LAST = "replicated", "averaged", "unique", "first", "last"
PLACEMENTS = (REPLICATED, AVERAGED, UNIQUE, FIRST, LAST)


@dataclass(frozen=True)
class ParameterSpec:
    where: str
    keys: list[str]
    about: str = ""
    default: Expression | None = None
    # The default is a convention that the files do not confirm, so using it is reported.
    assumed: bool = False
    # The parameter describes the parallel layout, so a target does not take it from the source.
    layout: bool = False
    # `--set` may supply the value, but not contradict the checkpoint.
    fixed: bool = False


@dataclass(frozen=True)
class NumberSpec:
    """A capture that counts layers or experts."""

    where: str
    count: Expression | None = None
    # The rank axes that they are distributed over, the slowest first.
    over: tuple[str, ...] = ()
    sizes: Expression | None = None
    # Each rank counts its own from 0.
    local: bool = True


class Split(NamedTuple):
    axis: int
    sections: Expression | None = None
    units: Expression | None = None
    sizes: Expression | None = None
    uneven: str | None = None


class Flatten(NamedTuple):
    """The first of two neighbouring stored axes that are one in the whole tensor, and its length."""

    axis: int
    size: Expression


class Fuse(NamedTuple):
    axis: int = 0
    sections: Expression | None = None
    groups: Expression | None = None


class Pad(NamedTuple):
    axis: int
    size: Expression | None
    to: Expression | None
    multiple: Expression | None


class FlatBuffer(NamedTuple):
    shapes: Expression | dict[str, Expression]
    align: Expression | None
    multiple: Expression | None
    each: Expression | None

    @property
    def parameter(self) -> str | None:
        """The name of the parameter that holds the shapes, if `shapes` is just that name."""
        return None if isinstance(self.shapes, dict) or self.shapes.names != [self.shapes.text] else self.shapes.text


@dataclass(eq=False)
class Rule:
    where: str
    stored: list[Pattern]
    whole: list[Pattern]
    when: Expression | None = None
    optional: bool = False
    # Some layers may lack what others have.
    may_have_gaps: bool = False
    # The architecture has the tensor in only some layers, so a gap is not worth a note.
    some_layers: bool = False
    drop: bool = False
    tie: Pattern | None = None
    # By rank axis, the outermost first.
    placements: dict[str, str | Split] = field(default_factory=dict)
    # Each stacked capture's axis in the side that lacks the capture.
    stack: dict[str, int] = field(default_factory=dict)
    stored_is_stacked: bool = False
    transpose: list[int] | None = None
    flatten: Flatten | None = None
    fuse: Fuse | None = None
    pad: Pad | None = None
    rotary: Expression | None = None
    # How many rows at the end of each head are rotary, if not all.
    rotary_rows: Expression | None = None
    # The stored dtype and the whole one.
    cast: tuple[str | None, str | None] = (None, None)
    flat: FlatBuffer | None = None

    @property
    def named(self) -> list[Pattern]:
        """The patterns of the whole side. A tied copy with no whole name uses its owner's."""
        return self.whole or ([self.tie] if self.tie else [])

    def side(self, stored: bool) -> list[Pattern]:
        return self.stored if stored else self.whole

    @property
    def transforms(self) -> bool:
        """Whether the whole tensor differs from the ranks' joined one by more than its name and dtype."""
        return bool(self.stack or self.transpose or self.flatten or self.fuse or self.pad or self.rotary or self.flat)

    @property
    def moves_elements(self) -> bool:
        return self.transforms or any(isinstance(placement, Split) for placement in self.placements.values())


class Requirement(NamedTuple):
    that: Expression
    otherwise: str


class IfKnown(NamedTuple):
    """A config value (`=?`) that is left out if a parameter in it is unknown."""

    expression: Expression


@dataclass(frozen=True)
class Spec:
    where: str
    about: str
    ranks: list[str]
    files: Pattern | None
    # Where the tensors lie in each rank's file.
    weights: Pattern | None
    slots: Pattern | None
    parameters: dict[str, ParameterSpec]
    numbers: dict[str, NumberSpec]
    requirements: list[Requirement]
    # By side. The values are literals, `Expression`s, `IfKnown`s and dicts of these.
    config: dict[str, dict[str, Any]]
    rules: list[Rule]

    def label(self, coords: Coords) -> str:
        return "-".join(f"{axis}{position}" for axis, position in zip(self.ranks, coords, strict=True))
