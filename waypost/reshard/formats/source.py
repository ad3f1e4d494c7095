"""From a location to its contents: detect the format, read it, and apply what the user asked for.

Detection goes by the names in a folder. A path one level too high or too low is followed or explained.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from waypost.errors import CorruptError, MismatchError, NotFoundError, StorageError, UsageError, did_you_mean, some_of
from waypost.reshard.files.folder import Folder, SourceLocation, folder_or_file, parent_of
from waypost.reshard.files.side_files import ADAPTER_CONFIG_FILE, adapter_folders_in, find_config, refuse_pipeline
from waypost.reshard.formats.registry import (
    DETECTION_ORDER,
    JOINED_RANKS,
    PEFT,
    SHARDED,
    TORCH,
    VERL,
    Format,
    format_in,
    format_named,
)
from waypost.reshard.model.contents import MASTER, Contents
from waypost.reshard.model.options import ReadOptions
from waypost.universal_format.manifest import MANIFEST_FILE, SIDE_FOLDER, UNFINISHED_FILE
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import Storage, Url, open_storage

_MAX_SCANNED = 256
_NATIVE_DATA = r"(data|own)-\d{5,}\.safetensors"
WEIGHTS = r".*\.(pt|pth|ckpt|bin|safetensors|pt\.tar|pth\.tar)"
# Files that are only a part of a checkpoint, wherever they have been copied to.
_NEVER_WHOLE = (
    r".*-\d+-of-0*(?!1\.)[1-9]\d*(\.\w+)?\.(safetensors|bin)"
    r"|layer_\d+(-model_\d+)?-model_states\.pt|model_optim_rng\.pt"
)
# The file that chooses one of a folder's variants: the index of its shards, or diffusers' weights.
_VARIANT_FILE = (
    r"\w*model\.(safetensors|bin)\.(index\.\w+|\w+\.index)\.json|diffusion_pytorch_model\.\w+\.(safetensors|bin)"
)
_UNIVERSAL_SLOTS = {"fp32.pt", "exp_avg.pt", "exp_avg_sq.pt"}
_UNIVERSAL_PART = r".*/zero/([^/]+/(fp32|exp_avg|exp_avg_sq|step)|optimizer_state)\.pt"
_RANK = r"(?<![a-z])(rank|shard|stage|tp|pp|mp|consolidated)[._-]?\d+"


class OpenedSource(NamedTuple):
    contents: Contents
    folder: Folder
    # True if the user's spec does not describe the source, and should be applied to the target.
    spec_is_for_target: bool = False


def read_source(url: Url, options: ReadOptions, *, may_reverse: bool = False) -> OpenedSource:
    """Read a checkpoint's metadata. With `may_reverse`, a spec whose whole side fits the source is not applied."""
    if options.spec is None:
        return _apply_options(*_read_detected(url, options), options)
    from waypost.reshard.formats import per_rank
    from waypost.reshard.formats.torchtitan.reading import is_torchtitan_spec, read_with
    from waypost.reshard.spec import describes, from_stored, parse_spec

    spec = parse_spec(options.spec)
    if spec.files is not None:
        folder, file = folder_or_file(url, options.storage_options, options.crc)
        _refuse_unfinished(folder)
        if (file is None and per_rank.rank_files(folder, spec.files)) or not may_reverse:
            return _apply_options(per_rank.read(folder, spec, options), folder, options)
    try:
        contents, folder = _read_detected(url, options)
    except NotFoundError as error:
        if spec.files is None:
            raise
        if file is None:
            per_rank.refuse_wrong_level(folder, spec.files)
        raise NotFoundError(f"{error}; and none of its files is named like {spec.files.text}") from None
    if spec.where in contents.reader_specs:
        return _apply_options(contents, folder, options)
    if spec.files is not None:
        per_rank.refuse_one_rank(contents.url, spec)
    if may_reverse and (spec.ranks or not describes(spec, contents, options.settings)):
        if contents.is_hf_model:  # It has kept its stored names for the spec's sake.
            contents, folder = _read_detected(url, replace(options, spec=None))
        return _apply_options(contents, folder, options)._replace(spec_is_for_target=True)
    read = read_with if is_torchtitan_spec(spec) else from_stored
    return _apply_options(read(spec, contents, options.settings), folder, options)


def read_pair(sides: Sequence[tuple[Url, ReadOptions, bool]]) -> tuple[Contents, Contents]:
    """Read two checkpoints to compare. Each side's flag says that its spec may be meant only for the other side."""
    first, second = (read_source(url, options, may_reverse=either).contents for url, options, either in sides)
    settings = sides[0][1].settings
    if not first.model.keys() & second.model.keys():
        from waypost.reshard.formats.megatron.gpt import as_hf

        first, second = (as_hf(contents, settings, needs_config=False) for contents in (first, second))
    first.parameters.update(second.parameters)
    check_settings(first, settings)
    return first, second


def check_settings(contents: Contents, settings: Iterable[str]) -> None:
    """Refuse a setting that no spec has taken. Call this after every spec has been applied."""
    for name in settings:
        if name not in contents.parameters:
            known = contents.parameters
            hint = did_you_mean(name, known) or f"; those are {some_of(sorted(known), 40)}"
            raise UsageError(f"{name} is set, but is no parameter of a spec that is in use{hint if known else ''}")


def _read_detected(url: Url, options: ReadOptions) -> tuple[Contents, Folder]:
    from waypost.reshard.formats.hf.base import find_base
    from waypost.reshard.formats.hf.names import use_live_names

    found, location, note = detect(url, options.storage_options, options.step, options.crc)
    contents = found.read(location, options)
    if note:
        contents.note(note)
    find_config(contents, location.folder, options, beside=found not in (TORCH, PEFT, VERL))
    find_base(contents, location.folder, options)
    if contents.may_omit_tied_head:
        use_live_names(contents, options)
    return contents, location.folder


def _apply_options(contents: Contents, folder: Folder, options: ReadOptions) -> OpenedSource:
    if options.step is not None and contents.step not in (None, options.step):
        raise NotFoundError(f"{contents.url} is the checkpoint of step {contents.step}, not of step {options.step}")
    if options.master:
        _take_masters(contents)
    for optimizer in contents.optimizers.values() if options.by_position else ():
        optimizer.is_ambiguous = False
    contents.check_names()
    return OpenedSource(contents, folder)


def _take_masters(contents: Contents) -> None:
    """Replace each weight that has an fp32 master with that master."""
    weights = contents.weights
    masters = {
        id(weights[name]): slots[MASTER]
        for optimizer in contents.optimizers.values()
        for name, slots in optimizer.slots.items()
        if MASTER in slots and name in weights
    }
    if not masters:
        raise UsageError(f"the master weights are asked for, and {contents.url} has none under a parameter's name")
    for name, weight in weights.items():
        contents.model[name] = masters.get(id(weight), weight)
        if getattr(contents.model[name], "shape", None) != weight.shape:
            raise MismatchError(f"the master of {name} does not have its shape")


class NothingFoundError(NotFoundError):
    """Neither the location nor the level above or below it holds a checkpoint."""


class Detected(NamedTuple):
    """What a location holds. SHARDED stands for both of waypost's forms, and TORCH for any single file."""

    format: Format
    location: SourceLocation
    # What to tell the user about how the checkpoint was found.
    note: str | None = None


def _is_native(storage: Storage) -> bool:
    """Whether the folder is a waypost run or checkpoint."""
    if "://" not in storage.url and not os.path.isdir(storage.url):
        return False
    names = storage.list("")
    if MANIFEST_FILE in names:
        # Other tools write a manifest.json too. Even a damaged one of waypost's has waypost's other files beside it.
        has_weights = any(re.fullmatch(WEIGHTS, name) and not re.fullmatch(_NATIVE_DATA, name) for name in names)
        return has_native_files(names) or not (has_weights or format_in(Folder(storage)))
    if not any(name in names and Folder(storage, name).names() for name in ("log", "checkpoints")):
        return False
    if "://" not in storage.url and any(os.path.isfile(storage.describe(name)) for name in ("log", "checkpoints")):
        return False
    return not read_run(storage).is_empty


def detect(url: Url, options: Mapping[str, Any] | None, step: int | None = None, crc: bool = True) -> Detected:
    folder, file = folder_or_file(url, options, crc)
    if file is not None:
        return _single_file(folder, file)
    _refuse_unfinished(folder)
    if _is_native(folder.storage):
        return Detected(SHARDED, SourceLocation(folder))
    above = parent_of(url, folder) if folder.names() else None
    parent = Folder(open_storage(above[0], options)) if above else None
    if parent and UNFINISHED_FILE in _names_if_allowed(parent):
        _refuse_unfinished(parent)
    if found := format_in(folder):
        return Detected(found, SourceLocation(folder))
    if parent and above:
        _refuse_part(parent, above[1])
    return _found_inside(os.fspath(url), folder, options, step)


def _refuse_unfinished(folder: Folder) -> None:
    if UNFINISHED_FILE in folder.names():
        raise NotFoundError(f"{folder.url} is a conversion that has not finished; run the same `waypost convert` again")


def has_native_files(names: Sequence[str]) -> bool:
    return any(re.fullmatch(r"tilings\.bin|zarr\.json|index-\d+\.json", name) for name in names)


def _single_file(folder: Folder, name: str) -> Detected:
    names = _names_if_allowed(folder)
    if UNFINISHED_FILE in names:
        _refuse_unfinished(folder)
    if name == ADAPTER_CONFIG_FILE:
        return Detected(PEFT, SourceLocation(folder, name))
    if re.fullmatch(_VARIANT_FILE, name) and ("config.json" in names or name.endswith(".json")):
        return Detected(format_named("hf"), SourceLocation(folder, name))
    _refuse_part(folder, name)
    if re.fullmatch(_NEVER_WHOLE, name) or re.fullmatch(_UNIVERSAL_PART, folder.describe(name)):
        raise NotFoundError(f"{folder.describe(name)} is one part of a checkpoint; give the folder that has them all")
    # A file that is named like a rank's gets only a note: ranks often save the same state, and users look into one
    # rank's file to write a spec.
    note, stem = None, re.sub(_RANK, "#", name)
    if stem != name and (others := [other for other in names if other != name and re.sub(_RANK, "#", other) == stem]):
        note = f"{name} may be one rank's part, as {some_of(others, 2)} is beside it; --spec joins ranks' files"
    return Detected(TORCH, SourceLocation(folder, name), note)


def _names_if_allowed(folder: Folder) -> list[str]:
    """The folder's names, or none if listing is refused. A user need not have access above the path they gave."""
    try:
        return folder.names()
    except StorageError:
        return []


def _refuse_part(parent: Folder, name: str) -> None:
    """Raise if `name` is a part of a checkpoint. One rank's file often loads by itself, as a fraction of the model."""
    for signs, _ in DETECTION_ORDER:
        if not re.fullmatch(signs.part, name):
            continue
        if re.fullmatch(r".*/mp_rank_\d+(_\d+)*", parent.url):
            whole = parent.url.rpartition("/")[0]
        elif _names_if_allowed(parent) and format_in(parent):
            whole = parent.url
        else:
            continue
        title = found.signs.title if (found := format_in(parent)) is VERL and found.signs else signs.title
        raise NotFoundError(f"{parent.describe(name)} is one part of a {title} checkpoint; give {whole}")
    names = _names_if_allowed(parent)
    is_ours = MANIFEST_FILE in names and {"tilings.bin", "zarr.json"} & {*names}
    is_in_run = name in ("log", SIDE_FOLDER) and {"log", "checkpoints"} <= {*names}
    if is_ours or is_in_run or re.fullmatch(_NATIVE_DATA, name):
        raise NotFoundError(f"{parent.describe(name)} is one part of a waypost checkpoint; give {parent.url}")


def _found_inside(url: str, folder: Folder, options: Mapping[str, Any] | None, step: int | None) -> Detected:
    """The one checkpoint that lies directly inside the folder. Raises if there is none, or several."""
    names = [name for name in folder.names() if not name.startswith(".")]
    refuse_pipeline(folder)
    nothing = f"there is no checkpoint at {folder.url}"
    if any(re.fullmatch(_NATIVE_DATA, name) for name in names):
        raise NothingFoundError(f"{nothing}: it has no manifest, so its save never finished")
    if {*names} >= _UNIVERSAL_SLOTS:
        raise NotFoundError(f"{folder.url} is one part of a DeepSpeed checkpoint; give the folder that holds `zero`")
    files = [name for name in names if re.fullmatch(WEIGHTS, name) and not folder.sub(name).names()[1:]]
    inner = [name for name in names[:_MAX_SCANNED] if name not in files and _may_hold_checkpoint(folder.sub(name))]
    candidates = files + inner
    if len(candidates) > 1 and candidates == adapter_folders_in(folder):
        return Detected(PEFT, SourceLocation(folder))
    if len(candidates) > 1 and step is not None:
        candidates = [name for name in candidates if re.search(rf"(?<!\d)0*{step}(?!\d)", name)] or candidates
    if of_ranks := [name for name in candidates if name in files and re.search(_RANK, name)]:
        from waypost.reshard.formats.joined_ranks import files_by_key, holds_shards

        if any(holds_shards(folder, names[0]) for names in files_by_key(of_ranks).values()):
            return Detected(JOINED_RANKS, SourceLocation(folder))
    if len(candidates) > 1 or (candidates and len(names) > _MAX_SCANNED):
        may_be_ranks = files[1:] or all(re.search(_RANK, name) for name in candidates)
        ranks = "; if they are the ranks of one checkpoint, describe them with --spec" if may_be_ranks else ""
        raise NotFoundError(f"{folder.url} holds several checkpoints ({some_of(candidates)}); give one of them{ranks}")
    if not candidates and "zarr.json" in names:
        hint = "if it is one part of a waypost checkpoint, give the folder that has that file"
        raise NothingFoundError(f"{nothing}: it is Zarr with no {MANIFEST_FILE}; {hint}")
    if not candidates:
        holds = f", which holds {some_of(names, 4)}" if names and not {"log", "checkpoints"} & {*names} else ""
        raise NothingFoundError(nothing + holds)
    note = f"{folder.url} holds one checkpoint, {candidates[0]}, which is the one that was read"
    if candidates[0] in files:
        return _single_file(folder, candidates[0])._replace(note=note)
    inside = detect(f"{url.rstrip('/')}/{candidates[0]}", options, step, folder.checks_crc)
    return inside._replace(note=inside.note or note)


def _may_hold_checkpoint(folder: Folder) -> bool:
    try:
        names = folder.names()
        is_ours = MANIFEST_FILE in names or UNFINISHED_FILE in names or {"log", "checkpoints"} <= {*names}
        # Under `automatic_checkpoint_naming`, Accelerate's folders lie in one that is named `checkpoints`.
        if folder.path == "checkpoints" and any(re.fullmatch(r"checkpoint_\d+", name) for name in names):
            return True
        return is_ours or format_in(folder) is not None or any(re.fullmatch(WEIGHTS, name) for name in names)
    except (StorageError, CorruptError):
        return False
