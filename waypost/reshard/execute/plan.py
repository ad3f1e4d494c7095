"""Planning a conversion: read the source's metadata and lay out the target's files, with no tensor read or written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from math import prod

from xxhash import xxh3_128

from waypost.errors import CorruptError, NotFoundError, UnsupportedError, UsageError, some_of
from waypost.reshard.execute.carrying import drop_hashes, leave_other_files, place_side_files
from waypost.reshard.files.folder import Folder, folder_or_file
from waypost.reshard.files.output import Output
from waypost.reshard.files.side_files import refuse_quantised, side_files_in, widen_fp8
from waypost.reshard.formats.registry import FORMATS, Format, format_named
from waypost.reshard.formats.source import check_settings, read_source
from waypost.reshard.model.arithmetic import FLOATS, cast
from waypost.reshard.model.containers import tensors_in
from waypost.reshard.model.contents import GENERATORS, MODEL, Contents
from waypost.reshard.model.options import ReadOptions, WriteOptions
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import name_of
from waypost.universal_format.storage import Storage
from waypost.version import __version__

_MAX_SHARDS = 1 << 23


@dataclass(frozen=True)
class ConversionRequest:
    """What the user asked for. A Ray worker makes the same plan from it."""

    source: str
    target: str
    source_options: ReadOptions
    target_options: WriteOptions


@dataclass(frozen=True)
class ConversionPlan:
    # The contents as the target will hold them.
    contents: Contents
    output: Output
    source: Folder
    # The folder that `--config` points to.
    config: Folder | None
    # A hash of the source files' stamps, the options and the output. Only an equal plan may resume a conversion.
    fingerprint: str

    def files_read(self) -> list[tuple[Storage, str, tuple[int, str]]]:
        """The storage and path of each source file, with the stamp that it had when it was first read."""
        folders = filter(None, (self.source, self.config, self.contents.base))
        return [(folder.storage, path, stamp) for folder in folders for path, stamp in list(folder.stamps.items())]

    def check_unchanged(self) -> None:
        for source, path, stamp in self.files_read():
            if source.stamp(path) != stamp:
                raise CorruptError(f"{source.describe(path)} changed while it was read; convert it again")


def make_plan(request: ConversionRequest) -> ConversionPlan:
    source_options, target_options = request.source_options, request.target_options
    target = format_named(target_options.format)
    source_options = replace(source_options, of_rank_zero=target.of_rank_zero, of_any_rank=target.of_any_rank)
    source_options = replace(source_options, dtype=target_options.dtype)
    contents, folder, reverse = read_source(request.source, source_options, may_reverse=target_options.spec is None)
    if contents.unconfirmed:
        raise UsageError(f"{contents.url} may not be whole: {contents.unconfirmed}")
    config = _config_folder(source_options, contents)
    target.prepare(contents, replace(source_options, spec=None) if reverse else source_options)
    widen_fp8(contents, source_options)  # a run's own config is known only now
    if reverse:
        target_options = replace(target_options, spec=source_options.spec)
    if target_options.spec and target_options.spec.where == target.rank_spec:
        target_options = replace(target_options, spec=None)  # the writer applies it
    _check_degrees(target, target_options)
    target_options = replace(target_options, settings={**source_options.settings, **target_options.settings})
    if target_options.only:
        _keep_only(contents, list(target_options.only))
    if target_options.dtype or target_options.spec or target.rank_spec or target.applies_spec:
        refuse_quantised(contents, f"a cast to {target_options.dtype}" if target_options.dtype else "another layout")
        drop_hashes(contents)
    if target_options.dtype:
        _cast_model(contents, target_options.dtype)
    _check_mesh(contents, target_options.mesh)
    per_rank_paths = contents.per_rank_paths
    contents, output = _lay_out(contents, target, target_options)
    keys = contents.state_keys()
    if names := [name_of(path) for path in per_rank_paths if path[0] in keys]:
        advice = "only the sharded form with a mesh of 1 keeps the mark"
        contents.note(f"{some_of(names)}: saved as PerRank by one rank, and now what every rank gets; {advice}")
    check_settings(contents, target_options.settings)
    place_side_files(contents, target, output)
    leave_other_files(contents, request.source, source_options, folder, config)
    if contents.generators and not target.keeps_generators:
        contents.leave_behind(GENERATORS, f"the {target_options.format} format has no place for them")
    if output.single_file:
        output.files[0].path = request.target.rstrip("/").rpartition("/")[2]
    stamps = [sorted(one.stamps.items()) for one in (folder, config, contents.base) if one]
    return ConversionPlan(contents, output, folder, config, _fingerprint(request, ascii((folder.url, stamps)), output))


def _check_degrees(target: Format, target_options: WriteOptions) -> None:
    """Refuse a degree, such as `--tp`, that cannot shard the target. If the source's spec takes it, nothing would."""
    asked = [axis for axis in ("tp", "pp", "ep") if target_options.settings.get(axis, 1) != 1]
    if not asked or target.rank_spec:
        return
    from waypost.reshard.spec import parse_spec

    spec = parse_spec(target_options.spec) if target_options.spec else None
    for axis in asked:
        if spec is None or axis not in (*spec.ranks, *spec.parameters):
            with_ranks = " or ".join(f"--to {one.name}" for one in FORMATS if one.rank_spec)
            how = "--mesh" if target.takes_mesh else f"{with_ranks} or a --to-spec that has it"
            raise UsageError(
                f"--{axis} cuts the target, and {spec.where if spec else target.name} has no {axis}; cut it with "
                f"{how}, or give the source's degree with --set {axis}=N"
            )


def _check_mesh(contents: Contents, mesh: Sequence[int]) -> None:
    """Refuse a mesh that is too large to plan, since the plan holds an object for each rank's part of each tensor."""
    state = [contents.model, contents.rest, *(optimizer.slots for optimizer in contents.optimizers.values())]
    count = sum(bool(tensor.shape) for _, tensor in tensors_in(state))
    if prod(mesh) > 1 and count * prod(mesh) > _MAX_SHARDS:
        raise UsageError(
            f"a mesh of {prod(mesh)} ranks would cut {count} tensors into more than {_MAX_SHARDS} shards; give a "
            "smaller one, since the result loads on any number of ranks"
        )


def _config_folder(source_options: ReadOptions, contents: Contents) -> Folder | None:
    """The `--config` folder with its files stamped, since another config can give other bytes from the same source."""
    if source_options.config is None:
        return None
    folder, file = folder_or_file(source_options.config, source_options.storage_options)
    settings = [file] if file else {"config.json", "params.json", "adapter_config.json"} & {*folder.names()}
    for name in {*settings, *contents.side_files.keys() & side_files_in(folder).keys()}:
        folder.size(name)
    return folder


def _lay_out(contents: Contents, target: Format, target_options: WriteOptions) -> tuple[Contents, Output]:
    if target_options.spec is not None and not target.applies_spec:
        from waypost.reshard.formats import per_rank
        from waypost.reshard.spec import parse_spec, to_stored

        spec = parse_spec(target_options.spec)
        if spec.files is not None:
            return contents, per_rank.write(contents, spec, target_options)
        contents = to_stored(spec, contents, target_options.settings)
        contents.check_names()
    if not contents.state_keys():
        raise UnsupportedError(f"{contents.url} holds nothing to convert")
    return contents, target.write(contents, target_options)


def _keep_only(contents: Contents, patterns: list[str]) -> None:
    keys = list(map(str, contents.state_keys()))
    for pattern in patterns:
        if not any(fnmatchcase(key, pattern) for key in keys):
            raise NotFoundError(f"{contents.url} has no key {pattern!r} to keep; it has {some_of(keys)}")
    contents.keep_only(lambda key: any(fnmatchcase(key, pattern) for pattern in patterns), "--only leaves it out")
    contents.generators, contents.generators_by_rank = {}, list
    dropped = tuple(f"{key}/" for key in keys if not any(fnmatchcase(key, pattern) for pattern in patterns))
    contents.non_finite = [name for name in contents.non_finite if not f"{name}/".startswith(dropped)]


def _cast_model(contents: Contents, dtype: str) -> None:
    from waypost.reshard.formats.hf.precision import kept_in_float32

    if not contents.model:
        raise UsageError(f"--dtype casts the model, and {contents.url} has no key {MODEL!r}; name it with --model")
    made: dict[int, Tensor] = {}
    weights, names = contents.weights, kept_in_float32(contents, dtype)
    kept = {id(tensor): name for name, tensor in weights.items() if name in names and tensor.dtype in FLOATS}
    for name, tensor in weights.items():
        if tensor.dtype in FLOATS and id(tensor) not in kept:
            contents.model[name] = made.setdefault(id(tensor), cast(tensor, dtype, f"{MODEL}/{name}"))
    if kept:
        contents.note(f"{some_of(kept.values(), 3)}: not cast, since the model keeps that in float32")
    if any(optimizer.slots for optimizer in contents.optimizers.values()):
        contents.note(f"the model's floats are cast to {dtype}; the optimizer's state keeps its own dtype")


def _fingerprint(request: ConversionRequest, sources: str, output: Output) -> str:
    options = (replace(one, storage_options=None) for one in (request.source_options, request.target_options))
    digest = xxh3_128(ascii((__version__, sources, *options)).encode())
    for file in output.files:
        digest.update(ascii((file.path, file.starts)).encode())
        for segment in file.segments:
            if isinstance(segment, bytes):
                digest.update(segment)
    digest.update(ascii([(band.key, band.box) for band in output.bands]).encode())
    return digest.hexdigest()
