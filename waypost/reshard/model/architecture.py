"""The tensors that a transformers model has, and how a set of named tensors compares with them."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from waypost.errors import MismatchError
from waypost.reshard.model.rearrangement import Rearrangement
from waypost.universal_format.boxes import Shape

NOTHING = "(?!)"
# In a shape: a size that the config does not give.
ANY_SIZE = -1


class Architecture(Struct):
    """Every name here is one of the live model's `state_dict()`."""

    # The model's class.
    name: str
    # In the model's order.
    shapes: dict[str, Shape]
    # What the names of the model without its head begin with, such as `bert.`.
    base_prefix: str = ""
    buffers: list[str] = []
    # Each tied name that `save_pretrained` leaves out, with the name that it writes.
    tied: dict[str, str] = {}
    # What the model works out for itself, so that `save_pretrained` leaves it out.
    unsaved: list[str] = []
    # What else the files may lack.
    optional: list[str] = []
    # Searches a name for a buffer that old releases saved, and for any other tensor that transformers passes over.
    stale: str = NOTHING
    ignored: str = NOTHING
    # For each 16-bit dtype, what the model keeps in float32 when it is loaded in that dtype.
    float32: dict[str, list[str]] = {}
    # The config names a class or code of its own, so this is only the nearest of transformers' own models.
    is_guess: bool = False
    # The config names no class, and these fit the tensors just as well.
    alike: list[str] = []
    # waypost describes this model itself, and this built-in spec, if any, stacks its experts.
    is_built_in: bool = False
    spec: str | None = None

    def missing(self, names: Collection[str]) -> list[str]:
        needless = {*self.unsaved, *self.optional}
        return [name for name in self.shapes if name not in names and name not in needless]

    def unexpected(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.shapes and not re.search(self.ignored, name)]

    def misshapen(self, shapes: Mapping[str, Shape]) -> Iterator[str]:
        """A sentence for each tensor that has another shape."""
        for name, shape in self.shapes.items():
            held = shapes.get(name, shape)
            if len(held) != len(shape) or any(n not in (ANY_SIZE, own) for n, own in zip(shape, held, strict=True)):
                wanted = ", ".join("any" if size == ANY_SIZE else str(size) for size in shape)
                yield f"{name} has shape {list(held)} and should have [{wanted}]"

    def live_name(self, name: str) -> str:
        """A model with a head takes the weights of one without, and the other way round."""
        if name in self.shapes or not self.base_prefix:
            return name
        others = (self.base_prefix + name, name.removeprefix(self.base_prefix))
        return next((other for other in others if other in self.shapes), name)

    def wrapper_prefix(self, names: Collection[str]) -> str:
        """What the names begin with if a module holds the model as an attribute."""
        known = {*self.shapes, *(name.removeprefix(self.base_prefix) for name in self.shapes)}

        def likeliest(among: Iterable[str]) -> tuple[str, int]:
            counts = Counter(name[:at] for name in among for at in _starts(name) if name[at:] in known)
            return max(counts.items(), key=lambda item: (item[1], -len(item[0])), default=("", 0))

        prefix, most = likeliest(names)
        other, count = likeliest(name for name in names if not name.startswith(prefix))
        # A student with adapters or fewer layers has only some of the names that its teacher has.
        if count and (count == most or count > max(most / 16, 4)):
            raise MismatchError(
                f"there is a {self.name} under both {prefix} and {other or 'no prefix'}; choose one, as with "
                f"--set prefix={prefix}"
            )
        return prefix

    def other_parts(self, names: Iterable[str]) -> list[str]:
        """Those of the unknown names that belong to a module which this model lacks, such as another task's head.

        The rest are of a further layer, or lie in a layer or a module of this model, and so would change its result.
        """
        modules = {name[:at] for name in self.shapes for at in _starts(name)}

        def is_apart(name: str) -> bool:
            at = max(at for at in _starts(name) if name[:at] in modules)
            in_a_layer = any(map(str.isdecimal, name.split(".")[: name.count(".", 0, at) + 1]))
            return "." in name[at:] and not in_a_layer and f"{name[:at]}weight" not in self.shapes

        return [name for name in names if is_apart(self.base_prefix + name if self._is_bare(name, modules) else name)]

    def _is_bare(self, name: str, modules: Collection[str]) -> bool:
        first = f"{name.partition('.')[0]}."
        return first not in modules and self.base_prefix + first in modules


class LiveAdapters(NamedTuple):
    """The PEFT adapters of a model that a checkpoint is being loaded into."""

    # What the names begin with in the module that has the adapters.
    prefix: str
    # Each adapter's config, as its file would have it.
    settings: dict[str, dict[str, Any]]
    # Of all the model's entries, and the first name of each tied one.
    dtypes: dict[str, str]
    tied: dict[str, str]
    # From the names of weights in the base's files, those that the base has for them now.
    renaming: Callable[[list[str]], dict[str, str]]


class LiveModel(NamedTuple):
    """The model that a checkpoint is being loaded into."""

    architecture: Architecture
    # From the shapes of the tensors in the files, the way to the model's names. None if it is no transformers model.
    loading: Callable[[Mapping[str, Shape]], Rearrangement] | None = None
    adapters: Callable[[], LiveAdapters | None] = lambda: None


def _starts(name: str) -> Iterator[int]:
    """Where each part of a dotted name begins."""
    at = 0
    for part in name.split("."):
        yield at
        at += len(part) + 1
