"""Opening single ranks' files, and checking that they belong together."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from waypost.errors import CorruptError, MismatchError, WaypostError
from waypost.reshard.files.file_tensors import checked_shape
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.files.unpickling import OpaqueObject
from waypost.reshard.model.arithmetic import scalar_of
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.boxes import Shape

_RUN_SETTINGS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


class RankFile(NamedTuple):
    where: str
    saved: dict[Any, Any]

    def setting(self, *keys: str) -> Any:
        """The value at this path in the run's DeepSpeed config, or None."""
        found = self.saved.get("ds_config")
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def count(self, key: str) -> int:
        if type(found := self.saved.get(key)) is not int or found < 1:
            raise CorruptError(f"{self.where} is not one of DeepSpeed's model files: it has no {key}")
        return found

    def run_facts(self) -> dict[str, Any]:
        """Values that are equal in all files of one run."""
        return {"DeepSpeed version": self.saved.get("ds_version")} | {key: self.setting(key) for key in _RUN_SETTINGS}

    def shapes(self) -> list[dict[str, Shape]]:
        """The parameters in each flat buffer, in order."""
        groups = self.saved.get("param_shapes") or []
        with well_formed(self.where):
            return [shapes_in(group, self.where) for group in ([groups] if isinstance(groups, dict) else groups)]


def open_rank(folder: Folder, name: str) -> RankFile:
    if not isinstance(saved := read_torch(folder, name), dict):
        raise CorruptError(f"{folder.describe(name)} is not one of DeepSpeed's files: it holds no dict")
    return RankFile(folder.describe(name), saved)


def shapes_in(saved: Mapping[Any, Any], where: str) -> dict[str, Shape]:
    if not all(type(name) is str for name in saved):
        raise CorruptError(f"{where} is malformed: a parameter has no name")
    return {name: checked_shape(shape, where) for name, shape in saved.items()}


@contextmanager
def well_formed(where: str) -> Iterator[None]:
    """Turn the errors of taking a pickle apart, where any part may be missing or of another type, into CorruptError."""
    try:
        yield
    except WaypostError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise CorruptError(
            f"{where} is not laid out as DeepSpeed's files are ({type(error).__name__}: {str(error)[:100]})"
        ) from None


def number_in(value: Any) -> int | float | None:
    """A count or a rate, which may be saved as a tensor or an enum."""
    if isinstance(value, OpaqueObject) and len(value.args) == 1:
        value = value.args[0]
    if isinstance(value, Tensor) and value.numel == 1:
        value = scalar_of(value)
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is float and value.is_integer():
        return int(value)
    return value if type(value) in (int, float) else None


def check_agree(facts: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
    """Raise unless all files give the same values. The error first names the file that differs from the majority."""
    for what in dict.fromkeys(what for _, said in facts for what in said):
        texts = [(where, _text(said.get(what))) for where, said in facts]
        usual = Counter(text for _, text in texts).most_common(1)[0][0]
        if outlier := next(((where, text) for where, text in texts if text != usual), None):
            other = next(where for where, text in texts if text == usual)
            raise MismatchError(
                f"{outlier[0]} has {what} {outlier[1]} and {other} has {usual}: they are from different steps or runs; "
                "copy all files of one checkpoint again"
            )


def _text(value: Any) -> str:
    number = number_in(value)
    return value[:100] if type(value) is str else "none" if number is None else str(number)
