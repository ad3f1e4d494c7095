"""Validating the user's options, and reading the small files that they name."""

import os
import re
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, TypedDict

from waypost.errors import CorruptError, SpecError, UsageError, did_you_mean
from waypost.reshard.files.folder import decode_json, decode_text
from waypost.reshard.model.options import ParameterNames, ReadOptions, SpecText
from waypost.universal_format.storage import Url

MAX_SPEC_BYTES = 1 << 20
MAX_RANKS = 1 << 16
# The value of `parameter_names` that says to match an optimizer's parameters by position.
BY_POSITION = "position"
_BUILT_IN = Path(__file__).parents[1] / "specs"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


class ForeignOptions(TypedDict, total=False):
    """What `open` and `load` can be told about a checkpoint whose files do not say it all."""

    spec: Url | None
    settings: Mapping[str, Any] | None
    parameter_names: ParameterNames | Url | None
    model: str | None
    config: Url | None
    master: bool
    crc: bool


def built_in_specs() -> list[str]:
    return sorted(file.stem for file in _BUILT_IN.glob("*.yaml"))


def spec_text(name_or_file: Url) -> SpecText:
    name = os.fspath(name_or_file)
    path = _BUILT_IN / f"{name}.yaml" if name in built_in_specs() else Path(name).expanduser()
    if not os.path.exists(path):
        hint = did_you_mean(name, built_in_specs()) or "; `waypost spec list` shows those"
        raise SpecError(f"{name} is neither a file nor a built-in spec{hint}")
    try:
        return SpecText(name, decode_text(_small_file(path, MAX_SPEC_BYTES), name))
    except CorruptError as error:
        raise SpecError(str(error)) from None


def read_options(
    step: int | None = None,
    spec: Url | None = None,
    settings: Mapping[str, Any] | None = None,
    parameter_names: ParameterNames | Url | None = None,
    model: str | None = None,
    config: Url | None = None,
    master: bool = False,
    crc: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> ReadOptions:
    if step is not None and type(step) is not int:
        raise UsageError(f"step must be a whole number, not {step!r}")
    text = None if spec is None else spec_text(spec)
    by_position = parameter_names == BY_POSITION
    names = None if parameter_names is None or by_position else parameter_names_in(parameter_names)
    url = None if config is None else os.fspath(config)
    if url is not None and "://" not in url:
        url = os.path.abspath(os.path.expanduser(url))
    return ReadOptions(step, text, dict(settings or {}), names, model, url, master, crc, storage_options, by_position)


def byte_count(size: int | str, what: str) -> int:
    found = re.fullmatch(r"(\d{1,19}(?:\.\d+)?) ?([kmgt]i?)?b?", str(size).strip().lower())
    if not found or (found[2] or "") not in _UNITS or not (count := int(float(found[1]) * _UNITS[found[2] or ""])):
        raise UsageError(f"{what} must be a size such as 512MB or 2GiB, not {size!r}")
    return count


def mesh_of(mesh: int | str | Sequence[int]) -> tuple[int, ...]:
    parts = re.split(r"[x,]", mesh.lower()) if isinstance(mesh, str) else [mesh] if isinstance(mesh, int) else mesh
    sizes = [str(part).strip() for part in parts]
    if not 0 < len(sizes) <= 8 or not all(re.fullmatch(r"0*[1-9][0-9]{0,99}", size) for size in sizes):
        raise UsageError(f"a mesh is a number of ranks for each axis, such as 8 or 4x2, not {str(mesh)[:80]!r}")
    check_ranks("the mesh", [int(size) for size in sizes])
    return tuple(map(int, sizes))


def check_ranks(what: str, degrees: Sequence[int]) -> None:
    """Refuse a mistyped number of ranks before planning, which takes memory for each rank."""
    if prod(degrees) > MAX_RANKS:
        raise UsageError(f"{what} asks for {' x '.join(map(str, degrees))} ranks, and the most is {MAX_RANKS} in all")


def parameter_names_in(given: Any) -> ParameterNames:
    """Parse names given as a value or a JSON file. Groups are flattened, so a dump of `param_groups` will do."""
    where = "parameter_names"
    if isinstance(given, str | os.PathLike):
        where = os.fspath(given)
        given = decode_json(_small_file(Path(where).expanduser(), 64 * MAX_SPEC_BYTES), where)

    def listed(names: Any) -> list[str]:
        found: list[Any] = []
        for item in names if isinstance(names, list | tuple) else [None]:
            group = item.get("params") if isinstance(item, dict) else item
            found += group if isinstance(group, list | tuple) else [group]
        if not all(isinstance(name, str) for name in found):
            raise UsageError(f"{where} must be a list of the parameters' names, or a list of such lists")
        return found

    return {str(key): listed(names) for key, names in given.items()} if isinstance(given, Mapping) else listed(given)


def _small_file(path: Path, most: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > most:
        raise UsageError(f"{path} has more than {most} bytes, which is too many for such a file")
    return data
