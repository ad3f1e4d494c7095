"""What a checkpoint holds, whoever wrote it. Tensors are lazy, and a tie is one tensor under two names."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from waypost.errors import UnsupportedError
from waypost.reshard.model.pretrained import ModelRecord
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import Entry, Key, Lineage, Path

MODEL = "model"
OPTIMIZER = "optimizer"
MASTER = "master"
STEP = "step"
# The key for the trainer_state.json of transformers' own Trainer.
TRAINER_STATE = "trainer_state"
# The key for state that is kept although it could not be mapped to parameters or ranks.
UNMAPPED = "unmapped"
# Their name in the list of what is left behind.
GENERATORS = "the random generators"


class LeftBehind(NamedTuple):
    """Something in the source that the target does not get, and the reason."""

    name: str
    why: str


@dataclass
class ParamGroup:
    """One of an optimizer's `param_groups`."""

    index: int
    parameters: list[str]
    options: dict[str, Any]
    # The name of the torch.optim class, if the checkpoint records it.
    kind: str | None = None


@dataclass
class SavedOptimizer:
    """An optimizer's state, by parameter name, or by `#<position>` where the files do not name the parameters."""

    slots: dict[str, dict[Key, Any]] = field(default_factory=dict)
    groups: list[ParamGroup] = field(default_factory=list)
    extra: dict[Key, Any] = field(default_factory=dict)
    # The parameters are numbered, their shapes do not tell them apart, and the user has not confirmed their order.
    is_ambiguous: bool = False

    @property
    def names(self) -> list[str]:
        """The parameters that have slots, followed by those of the groups."""
        return [*self.slots, *(name for group in self.groups for name in group.parameters)]

    @property
    def is_named(self) -> bool:
        return not any(map(is_numbered, self.names))


def is_numbered(parameter: str) -> bool:
    return parameter.startswith("#") and parameter[1:].isdecimal()


@dataclass
class Contents:
    """A checkpoint in the form that all readers produce, specs rearrange, and all writers take."""

    # A description for people, such as "DeepSpeed ZeRO-2, DP 3". Code asks the typed fields below.
    format: str
    url: str
    # Tensors, and the occasional plain `_extra_state`.
    model: dict[str, Any] = field(default_factory=dict)
    optimizers: dict[str, SavedOptimizer] = field(default_factory=dict)
    # Every other key of the state: plain containers and values, with tensors anywhere in them.
    rest: dict[Key, Any] = field(default_factory=dict)
    step: int | None = None
    # The model's config, from which specs take their parameters.
    config: dict[str, Any] = field(default_factory=dict)
    # The config that the last spec generated for the target, or why it could not generate one.
    generated_config: dict[str, Any] = field(default_factory=dict)
    config_error: str | None = None
    # The parameter names of every spec applied so far, to detect a mistyped setting.
    parameters: set[str] = field(default_factory=set)
    # Hugging Face's config and tokenizer files, as bytes.
    side_files: dict[str, Tensor] = field(default_factory=dict)
    # What the headers of the source's safetensors files say of the model.
    metadata: dict[str, str] = field(default_factory=dict)
    # The `Folder` of an adapter's base, if that was read too. It is protected like the source.
    base: Any = None
    # Reads the tensors that the base model's own files have, if any are at hand. They may be mere stand-ins.
    base_weights: Callable[[], dict[str, Tensor]] = dict
    # What the files lack of the model that is being filled, because that model works it out or is an adapter's base.
    computed: list[str] = field(default_factory=list)
    # What the source records of the transformers or peft model that `model` is or holds, and of the run's layout.
    pretrained: ModelRecord | None = None
    layout: str = "plain"
    # For a folder of the Trainer or of Accelerate: under that format's name, its small files as bytes.
    stock_files: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    # The reader's own record of how the source was sharded, for the writer of the same format.
    source_layout: object = None
    # Why some of the source may be lost although nothing shows it. It can be read, with this remark, but not converted.
    unconfirmed: str | None = None
    notes: list[str] = field(default_factory=list)
    left_behind: list[LeftBehind] = field(default_factory=list)
    # What only waypost's own forms record.
    originals: dict[Path, Entry] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    lineage: Lineage = field(default_factory=Lineage)
    generators: dict[str, Any] = field(default_factory=dict)
    # Reads the generators of each rank that saved. `generators` is set only where that was one rank.
    generators_by_rank: Callable[[], list[dict[str, Any]]] = list
    non_finite: list[str] = field(default_factory=list)
    # The paths that a run of one rank marked as PerRank. A writer that keeps the mark removes its path.
    per_rank_paths: list[Path] = field(default_factory=list)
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
        return [*([MODEL] if self.model else []), *self.optimizers, *self.rest]

    def ties(self) -> dict[str, str]:
        """The map from each later name of a tied weight to its first name."""
        first: dict[int, str] = {}
        owners = {name: first.setdefault(id(tensor), name) for name, tensor in self.weights.items()}
        return {name: owner for name, owner in owners.items() if name != owner}

    def check_names(self) -> None:
        """Refuse a name with a lone surrogate. Values, options and specs can produce one, and no format stores it."""
        for name in chain(self.model, *(optimizer.names for optimizer in self.optimizers.values())):
            if isinstance(name, str) and not name.isascii() and name.encode(errors="ignore").decode() != name:
                raise UnsupportedError(f"{self.url} has the parameter {name[:100]!r}, which is no valid text")

    def replace_with(self, other: "Contents") -> None:
        """Take all fields of `other`. A writer that rearranges the contents does so, to have its changes reported."""
        vars(self).update(vars(other))

    def note(self, text: str) -> None:
        """Add a remark for the user, unless it is there already."""
        if text not in self.notes:
            self.notes.append(text)

    def leave_behind(self, name: str, why: str) -> None:
        """Record that `name` does not reach the target. The caller removes it."""
        if LeftBehind(name, why) not in self.left_behind[-64:]:  # each rank may say the same
            self.left_behind.append(LeftBehind(name, why))

    def keep_only(self, wanted: Callable[[str], bool], why: str) -> None:
        """Remove the top-level keys that are not wanted, and record them as left behind."""
        if self.model and not wanted(MODEL):
            self.model = {}
            self.leave_behind(MODEL, why)
        keyed: list[dict[Any, Any]] = [self.optimizers, self.rest]
        for state in keyed:
            for key in [key for key in state if not wanted(str(key))]:
                del state[key]
                self.leave_behind(str(key), why)
