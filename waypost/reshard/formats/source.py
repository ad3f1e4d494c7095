"""From a location to its contents: detect the format, read it, and apply what the user asked for."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from waypost.errors import MismatchError, NotFoundError, UsageError, did_you_mean, some_of
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.locations import folder_or_file
from waypost.reshard.files.side_files import find_config
from waypost.reshard.formats.detect import detect, refuse_unfinished
from waypost.reshard.model.contents import MASTER, Contents
from waypost.reshard.model.hf_config import add_tied_head
from waypost.reshard.model.options import ReadOptions
from waypost.universal_format.storage import Url


class OpenedSource(NamedTuple):
    contents: Contents
    folder: Folder
    # True if the user's spec does not describe the source, and should be applied to the target.
    spec_is_for_target: bool = False


def read_source(url: Url, options: ReadOptions, *, may_reverse: bool = False) -> OpenedSource:
    """Read a checkpoint's metadata. With `may_reverse`, a spec whose whole side fits the source is not applied."""
    if options.spec is None:
        return _apply_options(*_read_detected(url, options), options)
    from waypost.reshard.formats.per_rank import checkpoint as per_rank
    from waypost.reshard.spec import describes, from_stored, parse_spec

    spec = parse_spec(options.spec)
    if spec.files is not None:
        folder, file = folder_or_file(url, options.storage_options, options.crc)
        refuse_unfinished(folder)
        if (file is None and per_rank.rank_files(folder, spec)) or not may_reverse:
            return _apply_options(per_rank.read(folder, spec, options), folder, options)
    try:
        contents, folder = _read_detected(url, options)
    except NotFoundError as error:
        if spec.files is None:
            raise
        if file is None:
            per_rank.refuse_wrong_level(folder, spec)
        raise NotFoundError(f"{error}; and none of its files is named like {spec.files.text}") from None
    if spec.where in contents.reader_specs:
        return _apply_options(contents, folder, options)
    if spec.files is not None:
        per_rank.refuse_one_rank(contents.url, spec)
    if may_reverse and (spec.ranks or not describes(spec, contents, options.settings)):
        return _apply_options(contents, folder, options)._replace(spec_is_for_target=True)
    return _apply_options(from_stored(spec, contents, options.settings), folder, options)


def read_pair(sides: Sequence[tuple[Url, ReadOptions, bool]]) -> tuple[Contents, Contents]:
    """Read two checkpoints to compare. Each side's flag says that its spec may be meant only for the other side."""
    first, second = (read_source(url, options, may_reverse=either).contents for url, options, either in sides)
    settings = sides[0][1].settings
    if not first.model.keys() & second.model.keys():
        from waypost.reshard.formats.megatron.architectures import as_hf

        first, second = (as_hf(contents, settings, needs_config=False) for contents in (first, second))
    first.parameters.update(second.parameters)
    check_settings(first, settings)
    return first, second


def check_settings(contents: Contents, settings: Iterable[str]) -> None:
    """Refuse a setting that no spec has taken. Call this after every spec has been applied."""
    for name in settings:
        if name not in contents.parameters:
            hint = did_you_mean(name, contents.parameters) or f"; those are {some_of(sorted(contents.parameters), 40)}"
            raise UsageError(
                f"{name} is set, but is no parameter of a spec that is in use{hint if contents.parameters else ''}"
            )


def _read_detected(url: Url, options: ReadOptions) -> tuple[Contents, Folder]:
    found, location, note = detect(url, options.storage_options, options.step, options.crc)
    contents = found.codec().read(location, options)
    if note:
        contents.note(note)
    find_config(contents, location.folder, options, beside=location.file is None)
    if contents.may_omit_tied_head:
        add_tied_head(contents)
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
