"""What a checkpoint holds, whoever wrote it. Tensors are lazy, and a tie is one tensor under two names."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from waypost.errors import UnsupportedError
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import Entry, Key, Lineage, Path

MODEL = "model"
OPTIMIZER = "optimizer"
MASTER = "master"
STEP = "step"
# Under this key goes state that is kept although no optimizer could take it as it is.
UNMAPPED = "unmapped"
# In the stored record of a group whose optimizer `is_ambiguous`.
AMBIGUOUS = "ambiguous"


class Level(dict[Key, Any]):
    """A dict that exists only through its items, as a module's state does."""

    # What stands for it in a manifest, if anything does.
    shell: Any = None


class Left(NamedTuple):
    name: str
    why: str


@dataclass
class Group:
    index: int
    parameters: list[str]
    options: dict[str, Any]
    # The class of torch.optim, where the checkpoint says.
    kind: str | None = None


@dataclass
class Optimizer:
    """Parameters go by their names in the model, or by `#<position>` where the files do not say which they are."""

    slots: dict[str, dict[Key, Any]] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    extra: dict[Key, Any] = field(default_factory=dict)
    # Its parameters are numbered, their shapes do not tell them apart, and the user has not vouched for their order.
    is_ambiguous: bool = False

    @property
    def is_named(self) -> bool:
        names = [*self.slots, *(name for group in self.groups for name in group.parameters)]
        return not any(map(is_numbered, names))


def is_numbered(parameter: str) -> bool:
    return parameter.startswith("#") and parameter[1:].isdecimal()


@dataclass
class Contents:
    # For people, such as "DeepSpeed ZeRO-2, DP 3".
    format: str
    url: str
    # Tensors, and the occasional plain `_extra_state`.
    model: dict[str, Any] = field(default_factory=dict)
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    # Every other key of the state: plain containers and values, with tensors anywhere in them.
    rest: dict[Key, Any] = field(default_factory=dict)
    step: int | None = None
    # What specs take their parameters from.
    config: dict[str, Any] = field(default_factory=dict)
    # The config that the last spec made for a target to write, or why it could not.
    made_config: dict[str, Any] = field(default_factory=dict)
    config_fault: str | None = None
    # Those of every spec so far, by which a mistyped setting shows.
    parameters: set[str] = field(default_factory=set)
    # Hugging Face's config and tokenizer files, as bytes.
    side_files: dict[str, Tensor] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    left_behind: list[Left] = field(default_factory=list)
    # What only waypost's own forms record.
    originals: dict[Path, Entry] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    lineage: Lineage = field(default_factory=Lineage)
    generators: dict[str, Any] = field(default_factory=dict)
    non_finite: list[str] = field(default_factory=list)
    # What a run of one rank marked as PerRank, until a target has carried the mark.
    marked: list[Path] = field(default_factory=list)
    # Built-in specs that the reader has applied already, so that naming one with `--spec` changes nothing.
    reader_specs: tuple[str, ...] = ()
    # The source is a Hugging Face folder.
    is_hf_model: bool = False
    # The source's format cannot store a tie, so an output head that is tied to the embedding may be left out of it.
    may_omit_tied_head: bool = False

    @property
    def weights(self) -> dict[str, Tensor]:
        return {name: found for name, found in self.model.items() if isinstance(found, Tensor)}

    def state_keys(self) -> list[Key]:
        """The top-level keys of the state."""
        return [*([MODEL] if self.model else []), *self.optimizers, *self.rest]

    def ties(self) -> dict[str, str]:
        """From each later name of a tied weight to its first."""
        first: dict[int, str] = {}
        owners = {name: first.setdefault(id(tensor), name) for name, tensor in self.weights.items()}
        return {name: owner for name, owner in owners.items() if name != owner}

    def check_names(self) -> None:
        """Names also come from values, options and specs, where a lone surrogate is possible. No format holds one."""
        names = list(self.model)
        for optimizer in self.optimizers.values():
            names += [*optimizer.slots, *(name for group in optimizer.groups for name in group.parameters)]
        for name in names:
            if isinstance(name, str) and not name.isascii() and name.encode(errors="ignore").decode() != name:
                raise UnsupportedError(f"{self.url} has the parameter {name[:100]!r}, which is no valid text")

    def become(self, other: "Contents") -> None:
        """For a target that rearranges what it was given, so that the account is of what it wrote."""
        vars(self).update(vars(other))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def leave(self, name: str, why: str) -> None:
        if Left(name, why) not in self.left_behind[-64:]:  # each rank may say the same
            self.left_behind.append(Left(name, why))

    def keep_only(self, wanted: Callable[[str], bool], why: str) -> None:
        """Leave behind the keys of the state that are not wanted."""
        if self.model and not wanted(MODEL):
            self.model = {}
            self.leave(MODEL, why)
        keyed: list[dict[Any, Any]] = [self.optimizers, self.rest]
        for state in keyed:
            for key in [key for key in state if not wanted(str(key))]:
                del state[key]
                self.leave(str(key), why)


def items_in(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif type(value).__name__ in ("list", "tuple", "deque"):
        yield from enumerate(value)


def tensors_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    for key, item in items_in(value):
        if type(item) not in (int, float, str):
            yield from tensors_in(item, (*path, key))


def with_items(container: Any, items: dict[Any, Any]) -> Any:
    """A container of the same kind with other items."""
    if not isinstance(container, dict):
        return type(container)(items.values(), *([container.maxlen] if hasattr(container, "maxlen") else []))
    other = Level() if isinstance(container, Level) else container.copy()
    other.clear()
    for key, item in items.items():
        other[key] = item
    if isinstance(container, Level) and isinstance(other, Level):
        other.shell = container.shell
    return other
