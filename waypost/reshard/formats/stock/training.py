"""What the checkpoints of the Trainer and of Accelerate share: torch files, generators and the data position."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from waypost.errors import CorruptError, UnsupportedError
from waypost.reshard.files.output import OutputFile
from waypost.reshard.files.torch_writer import torch_segments
from waypost.reshard.model.contents import GENERATORS, Contents
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.model.tensors import Constant, Tensor
from waypost.universal_format.manifest import Identity
from waypost.universal_format.values import decode_value

_INEXACT = "inexact"
# In a `checkpoint-N`, what waypost needs of the training_args.bin that an export cannot have.
EXPORT_FILE = "waypost_state.json"


class ExportRecord(Struct):
    # The fields of `TrainingArguments` that place the step in the data.
    sizes: dict[str, int]
    # The settings that a resume compares, as text.
    arguments: dict[str, str]
    source: Identity | None


class Generators(NamedTuple):
    """One rank's global generators, in the forms that their own `set_state` takes."""

    python: Any
    numpy: Any
    cpu: Tensor
    # The state of the rank's own device, once for each device that it sees. Empty without CUDA.
    cuda: list[Tensor]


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


def take_generators(contents: Contents) -> list[Generators]:
    by_rank = contents.generators_by_rank()
    if not by_rank or not all(by_rank):
        raise UnsupportedError(
            f"{contents.url} has no random generators, or --only leaves them out, so a run would not continue as it "
            "was; convert the run's own root, whole"
        )
    contents.left_behind[:] = [left for left in contents.left_behind if left.name != GENERATORS]
    try:
        return [_generators_of({kind: decode_value(state, kind) for kind, state in one.items()}) for one in by_rank]
    except (LookupError, TypeError, ValueError) as error:
        raise CorruptError(f"the checkpoint is malformed: its generator states are not valid: {error}") from None


def _generators_of(states: dict[str, Any]) -> Generators:
    numpy = states["numpy"]
    if numpy["bit_generator"] == "MT19937":
        numpy = ("MT19937", numpy["state"]["key"], numpy["state"]["pos"], numpy["has_gauss"], numpy["gauss"])
    cpu, *cuda = (Constant(np.frombuffer(states[kind], np.uint8)) for kind in ("torch", "cuda") if kind in states)
    return Generators(states["python"], numpy, cpu, [*cuda] * (1 + len(states.get("cuda_others", ()))))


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
