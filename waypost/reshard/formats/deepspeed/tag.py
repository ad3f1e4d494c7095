"""The folder of one step, which DeepSpeed calls a tag, and the files in it."""

import re
from collections.abc import Hashable
from typing import Any

from waypost.errors import CorruptError, NotFoundError, UnsupportedError
from waypost.reshard.files.folder import Folder

LATEST, LATEST_UNIVERSAL = "latest", "latest_universal"
UNIVERSAL_FOLDER = "zero"

_MODEL = re.compile(r"mp_rank_(\d+)_model_states\.pt")
_ZERO3_MODEL = re.compile(r"zero_pp_rank_(\d+)_mp_rank_(\d+)_model_states\.pt")
_OPTIMIZER = re.compile(r"(?:bf16_|fp16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt")
_LAYER = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")
_EXPERTS = re.compile(r".*(expert|expp_rank)_\d+_.*states\.pt")


def model_file(mp: int, dp: int | None = None) -> str:
    """The name of a model file. `dp` is for ZeRO-3, where every data-parallel rank has one."""
    return ("" if dp is None else f"zero_pp_rank_{dp}_") + f"mp_rank_{mp:02d}_model_states.pt"


def find_tag(folder: Folder, step: int | None) -> Folder:
    names = folder.names()
    pointers = [name for name in (LATEST, LATEST_UNIVERSAL) if name in names]
    if not pointers or any(name.endswith("_states.pt") for name in names):
        return folder
    tags = [folder.text(pointer).strip().rstrip("/") for pointer in pointers]
    wanted = [] if step is None else [f"global_step{step}", f"global_step{step}_universal"]
    # A step may have both folders, and then the one that is pointed to is the current one.
    for tag in [*sorted(wanted, key=lambda tag: tag not in tags), *tags]:
        if tag and folder.sub(tag).names():
            return folder.sub(tag)
    raise NotFoundError(
        f"{folder.describe(pointers[0])} names {tags[0][:200]!r}, which is not there; give the folder of a step"
    )


class TagFolder:
    """An index of the files in one step's folder, which tracks those that have not been read."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.is_universal = UNIVERSAL_FOLDER in folder.names()
        self.unread = set(folder.names()) - {UNIVERSAL_FOLDER}
        if experts := next(filter(_EXPERTS.fullmatch, folder.names()), None):
            raise UnsupportedError(
                f"{folder.describe(experts)} holds the experts of a DeepSpeed MoE model, which cannot be converted"
            )
        # Optimizer files by (dp, mp) rank, and layer files by (layer, tp rank).
        self.optimizers = self._index(_OPTIMIZER)
        self.layers = self._index(_LAYER)
        has_whole, has_zero3 = bool(self._index(_MODEL)), bool(self._index(_ZERO3_MODEL))
        if has_whole and has_zero3 and not self.is_universal:
            raise CorruptError(
                f"{folder.url} has both {model_file(0)} and ZeRO-3's {model_file(0, 0)}, which are from different "
                "runs; remove the files of one"
            )
        self.is_zero3 = has_zero3 and not has_whole

    def take(self, name: str, hint: str = "copy it from the node that wrote it") -> str:
        """Mark a file as read and return its name. Raises if it is missing."""
        if name not in self.unread:
            raise CorruptError(f"{self.folder.describe(name)} is missing; {hint}")
        self.unread.remove(name)
        return name

    def optimizer_file(self, dp: int, mp: int) -> str:
        prefix = next(iter(self.optimizers.values()), "").partition("zero_pp")[0]
        return self.optimizers.get((dp, mp), f"{prefix}zero_pp_rank_{dp}_mp_rank_{mp:02d}_optim_states.pt")

    def layer_file(self, layer: int, tp: int) -> str:
        rank = f"-model_{tp:02d}" if any("-model_0" in name for name in self.layers.values()) else ""
        return self.layers.get((layer, tp), f"layer_{layer:02d}{rank}-model_states.pt")

    def _index(self, pattern: re.Pattern[str]) -> dict[Any, str]:
        found: dict[Hashable, str] = {}
        for match in filter(None, map(pattern.fullmatch, self.folder.names())):
            other = found.setdefault(tuple(int(number or 0) for number in match.groups()), match[0])
            if other != match[0]:
                raise CorruptError(
                    f"{self.folder.describe(other)} and {match[0]} are the same rank of different runs; remove one"
                )
        return found
