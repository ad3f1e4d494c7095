"""`convert`, and the account that it gives."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

from waypost.errors import CorruptError, UsageError, WaypostError, some_of
from waypost.reshard.execute.destination import Destination, destination_at
from waypost.reshard.execute.plan import Plan, Request, make_plan
from waypost.reshard.execute.run import Executor, Run, Threads
from waypost.reshard.execute.tasks import TASK_BYTES
from waypost.reshard.files.inputs import byte_count, check_ranks, mesh_of, read_options, spec_text
from waypost.reshard.files.stored import InFile
from waypost.reshard.formats.registry import FORMATS
from waypost.reshard.model.arithmetic import float_named
from waypost.reshard.model.contents import Left
from waypost.reshard.model.entries import flatten
from waypost.reshard.model.options import ParameterNames, WriteOptions
from waypost.reshard.model.tensors import leaves
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, checked_timeout, supervise
from waypost.universal_format.manifest import MANIFEST_FILE
from waypost.universal_format.storage import Url, open_storage

DEFAULT_MEMORY = "256MB"
_MAX_THREADS = 16


class Converted(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    alias_of: str | None
    # The files that its elements come from.
    sources: list[str]


@dataclass(frozen=True)
class ConvertReport:
    source: str
    source_format: str
    target: str
    target_format: str
    step: int | None
    tensors: list[Converted]
    values: list[str]
    # The sizes of the files that hold tensors. Zarr's chunks are not listed.
    files: dict[str, int]
    nbytes: int
    # Of those, what an interrupted run had already written.
    resumed_bytes: int
    notes: list[str]
    left_behind: list[Left]
    dry_run: bool
    seconds: float


def convert(
    source: Url,
    target: Url,
    *,
    to: str,
    spec: Url | None = None,
    to_spec: Url | None = None,
    settings: Mapping[str, Any] | None = None,
    to_settings: Mapping[str, Any] | None = None,
    step: int | None = None,
    parameter_names: ParameterNames | Url | None = None,
    model: str | None = None,
    config: Url | None = None,
    master: bool = False,
    crc: bool = True,
    dtype: str | None = None,
    only: str | Sequence[str] = (),
    mesh: int | str | Sequence[int] = 1,
    shard_size: int | str = "5GB",
    memory: int | str = DEFAULT_MEMORY,
    ray: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Callable[[int, int], None] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    storage_options: Mapping[str, Any] | None = None,
) -> ConvertReport:
    """Convert a checkpoint of any format, as `waypost convert` does. `progress` is told bytes done and in all."""
    began, timeout = monotonic(), checked_timeout(timeout)
    threads = min(byte_count(memory, "memory") // TASK_BYTES, _MAX_THREADS)
    if not threads:
        raise UsageError(f"a conversion needs a memory budget of at least {TASK_BYTES >> 20}MiB")
    reading = read_options(
        step=step,
        spec=spec,
        settings=settings,
        parameter_names=parameter_names,
        model=model,
        config=config,
        master=master,
        crc=crc,
        storage_options=storage_options,
    )
    writing = WriteOptions(
        to,
        None if to_spec is None else spec_text(to_spec),
        dict(to_settings or {}),
        None if dtype is None else float_named(str(dtype)),
        (only,) if isinstance(only, str) else tuple(only),
        mesh_of(mesh),
        byte_count(shard_size, "the shard size"),
        storage_options,
    )
    degrees = {axis: n for axis in ("tp", "pp", "vp", "ep") if type(n := writing.settings.get(axis)) is int and n > 1}
    check_ranks(" x ".join(degrees), list(degrees.values()))
    with_mesh = [one.name for one in FORMATS if one.takes_mesh]
    if tuple(writing.mesh) != (1,) and to not in with_mesh:
        raise UsageError(f"a mesh is for the {' and '.join(with_mesh)} formats")
    request = Request(_absolute(source), _absolute(target), reading, writing)
    plan, run = supervise(lambda: _prepare(request, overwrite, os.fspath(target).endswith("/")), timeout)
    if not dry_run:
        with _crew(ray, request, plan, threads, timeout) as crew:

            def tell(_: bool = True) -> None:
                if progress:
                    progress(run.bytes_done, run.nbytes)

            try:
                supervise(lambda: run.carry_out(crew, lambda: _check_unchanged(plan)), timeout, tell)
            except BaseException as error:
                if not isinstance(error, WaypostError):  # Ctrl-C, or whatever `progress` raises
                    run.keep_progress()
                raise
            tell()
    return _report(request, plan, run, dry_run, monotonic() - began)


def _absolute(url: Url) -> str:
    storage = open_storage(url) if "://" not in os.fspath(url).removeprefix("file://") else None
    return storage.url if storage else os.fspath(url)


def _prepare(request: Request, overwrite: bool, names_a_folder: bool) -> tuple[Plan, Run]:
    plan = make_plan(request)
    if names_a_folder and plan.output.single_file:
        folder = f"{request.target.rstrip('/')}/"
        raise UsageError(f"{folder} is a folder, and this format is one file; give the file's name")
    destination = destination_at(request.target, request.writing.storage_options, plan.output.single_file)
    _check_apart(plan, destination)
    run = Run(plan.output, plan.fingerprint, destination, overwrite)
    if replaced := run.check_target():
        plan.contents.note(f"--overwrite replaces {some_of(replaced)}; all else in {destination.url} stays")
    return plan, run


def _check_apart(plan: Plan, destination: Destination) -> None:
    def resolved(url: str) -> list[str]:
        return [url.replace("s3a://", "s3://", 1)] if "://" in url else [url, os.path.realpath(url)]

    targets = tuple(f"{url}/" for url in resolved(destination.url))
    for source, path, _ in plan.files_read():
        places = [f"{url}/" for url in resolved(source.describe(path))]
        if any(place.startswith(targets) for place in places):
            raise UsageError(f"{destination.url} is or holds the source, which is never replaced; write elsewhere")
        # Of our own forms only the manifest is stamped, and it stands for all that is beside it.
        folders = tuple(place.removesuffix(f"{MANIFEST_FILE}/") for place in places)
        if any(target.startswith(folders) for target in targets):
            raise UsageError(f"{destination.url} lies within the source, which is never changed; write elsewhere")


def _crew(
    ray: str | None, request: Request, plan: Plan, threads: int, timeout: float
) -> AbstractContextManager[Executor]:
    if ray is None:
        return nullcontext(Threads(threads, plan.source.storage))
    from waypost.reshard.execute.ray_executor import ray_crew

    return ray_crew(ray, request, threads, timeout)


def _check_unchanged(plan: Plan) -> None:
    for source, path, stamp in plan.files_read():
        if source.stamp(path) != stamp:
            raise CorruptError(f"{source.describe(path)} changed while it was read; convert it again")


def _report(request: Request, plan: Plan, run: Run, dry_run: bool, seconds: float) -> ConvertReport:
    contents, flat, prefix = plan.contents, flatten(plan.contents), f"{plan.source.storage.url.rstrip('/')}/"
    tensors = []
    for entry in flat.tensor_entries:
        places = (leaf.where for leaf in leaves([flat.tensors[entry.name]]) if isinstance(leaf, InFile))
        sources = [place.removeprefix(prefix) for place in dict.fromkeys(places)]
        tensors.append(Converted(entry.name, entry.dtype, entry.shape, entry.nbytes, entry.alias_of, sources))
    return ConvertReport(
        source=contents.url,
        source_format=contents.format,
        target=run.destination.url,
        target_format=request.writing.format,
        step=contents.step,
        tensors=tensors,
        values=list(flat.values),
        files={file.path: file.nbytes for file in plan.output.files},
        nbytes=run.nbytes,
        resumed_bytes=run.bytes_resumed,
        notes=contents.notes,
        left_behind=contents.left_behind,
        dry_run=dry_run,
        seconds=seconds,
    )
