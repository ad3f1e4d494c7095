"""What the checkpoints of the Trainer and of Accelerate share: torch files and the data position."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from waypost.errors import UnsupportedError
from waypost.reshard.files.output import OutputFile
from waypost.reshard.files.torch_writer import torch_segments
from waypost.reshard.model.contents import GENERATORS, Contents
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import Identity

_INEXACT = "inexact"
# In a `checkpoint-N`, what waypost needs of the training_args.bin that an export cannot have.
EXPORT_FILE = "waypost_state.json"


class ExportRecord(Struct):
    # The fields of `TrainingArguments` that place the step in the data.
    sizes: dict[str, int]
    # The settings that a resume compares, as text.
    arguments: dict[str, str]
    source: Identity | None


def torch_file(path: str, value: Any) -> OutputFile:
    return OutputFile(path, torch_segments(value))


def numbered(keys: Iterable[Any], stem: str) -> dict[int, str]:
    """The keys under which an adapter saves the objects of one kind, by their place in Accelerate's list."""
    found = (re.fullmatch(rf"{stem}(?:_([1-9]\d{{0,5}}))?", str(key)) for key in keys)
    return dict(sorted((int(match[1] or 0), match[0]) for match in found if match))


def check_whole(contents: Contents) -> None:
    """Refuse a checkpoint of which reading has left out some weights or optimizer state."""
    for name, why in contents.left_behind:
        if re.match(r"(model|optimizer)(_\d+)?(/|$)", name):
            raise UnsupportedError(f"no run could be continued from {contents.url} without {name}: {why}")


def take_stock_files(contents: Contents, options: WriteOptions) -> dict[str, Tensor] | None:
    """If the source is the target framework's own folder: its files besides the models and optimizers, to copy.

    They do not depend on the layout, and a copy keeps the objects in them that reading turns into plain data.
    """
    if (files := contents.stock_files.get(options.format)) is None or options.only:
        return None
    contents.left_behind[:] = [
        left for left in contents.left_behind if left.name not in files and not left.name.startswith(GENERATORS)
    ]
    return files


def check_exact(contents: Contents, options: WriteOptions, reasons: list[str], advice: str = "") -> None:
    """Refuse a checkpoint that the framework would continue otherwise than the run, unless the user accepts that."""
    contents.parameters.add(_INEXACT)
    if reasons and not options.settings.get(_INEXACT):
        raise UnsupportedError(
            f"{contents.url} would not be continued exactly: {'; '.join(reasons)}; {advice}accept that with "
            f"--set {_INEXACT}=true"
        )
    for reason in reasons:
        contents.note(f"the run will not be continued exactly: {reason}")


def position_in(contents: Contents) -> dict[str, Any]:
    """The training loader's epoch and batches, with `is_exact` if skipping that many leads to the unread samples."""
    data = contents.rest.get("data")
    if not isinstance(data, dict):
        return {}
    position = data["position"] if isinstance(data.get("position"), dict) else data
    found = {key: position[key] for key in ("epoch", "batches") if type(position.get(key)) is int}
    return found and found | {"is_exact": position.get("is_exact", True), "step_offset": data.get("step_offset", 0)}
