"""`waypost.convert`, and the report that it returns."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from time import monotonic
from typing import Any, NamedTuple

from waypost.errors import UsageError, WaypostError, some_of
from waypost.reshard.execute.destination import OutputDestination, destination_at
from waypost.reshard.execute.plan import ConversionPlan, ConversionRequest, make_plan
from waypost.reshard.execute.run import ConversionRun, Executor, thread_executor
from waypost.reshard.execute.tasks import TASK_BYTES
from waypost.reshard.files.file_tensors import files_of
from waypost.reshard.files.inputs import byte_count, check_ranks, mesh_of, read_options, spec_text
from waypost.reshard.formats.registry import FORMATS
from waypost.reshard.model.arithmetic import float_named
from waypost.reshard.model.contents import LeftBehind
from waypost.reshard.model.manifest_entries import flatten
from waypost.reshard.model.options import ParameterNames, WriteOptions
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, checked_timeout, supervise
from waypost.runtime.memory import collector_frozen, collector_paused
from waypost.universal_format.manifest import MANIFEST_FILE
from waypost.universal_format.storage import Url, open_storage

DEFAULT_MEMORY = "256MB"
_MAX_THREADS = 16


class ConvertedTensor(NamedTuple):
    """One tensor in a `ConvertReport`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    alias_of: str | None
    # The files that its elements come from.
    sources: list[str]


@dataclass(frozen=True)
class ConvertReport:
    """What `convert` wrote, or would write in a dry run. `waypost convert --json` prints the same fields.

    Attributes:
        source: The checkpoint that was read.
        source_format: A description of it, such as "DeepSpeed ZeRO-2, DP 4".
        target: The folder or file that was written.
        target_format: The format that `to` named.
        step: The training step, or None if the source records none.
        tensors: Each tensor's `name`, `dtype`, `shape`, `nbytes`, `alias_of` (the name that it is tied to, or None)
            and `sources` (the files that its elements come from).
        values: The names of the plain values.
        files: The size of each file that holds tensors, by path. Zarr's chunks are not listed.
        nbytes: The bytes to write, without indexes and configs.
        resumed_bytes: How many of `nbytes` an interrupted run had already written.
        notes: Remarks on how the source was understood, and on using the result.
        left_behind: The `name` of each thing that the target does not have, and `why`.
        dry_run: True if nothing was written.
        seconds: How long the call took.

    Example:
        report = waypost.convert("runs/a", "model", to="hf", dry_run=True)
        for name, why in report.left_behind:
            print(name, why)
    """

    source: str
    source_format: str
    target: str
    target_format: str
    step: int | None
    tensors: list[ConvertedTensor]
    values: list[str]
    files: dict[str, int]
    nbytes: int
    resumed_bytes: int
    notes: list[str]
    left_behind: list[LeftBehind]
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
    """Write a checkpoint of any format in another format or layout, as `waypost convert` does.

    The whole conversion is planned before a byte is written. After an interruption, the same call resumes it.

    Args:
        source: A path or any fsspec URL. Its format is detected.
        target: A path or an S3 URL: a file for "safetensors", "torch" and "lightning", and otherwise a folder.
        to: "sharded", "zarr", "safetensors", "hf", "peft", "trainer", "accelerate", "lightning", "torch", "dcp",
            "torchtitan", "deepspeed", "megatron", "torch_dist" or "verl".
        spec: A built-in spec's name or a YAML file for the source's layout. If only its whole side fits the source,
            it is applied to the target instead.
        to_spec: A spec for the target's layout.
        settings: Parameters for every spec in use.
        to_settings: Parameters for the target's spec alone, such as `tp`, `pp` and `ep`.
        step: The step to read where the source has several. The default is the newest.
        parameter_names: The names of an optimizer's numbered parameters, in order: a list, a dict of lists for
            several optimizers or rank files, a JSON file of either, or "position".
        model: The key of the state that holds the model, if it is none of the usual ones.
        config: A config.json, or a folder with one and the tokenizer, for a source that lacks them. For PEFT, the
            folder of an adapter's base, or of the adapter whose settings a checkpoint lacks.
        master: Take the fp32 master weights as the model's.
        crc: Check the CRCs in torch's files, and the step counters in DCP's.
        dtype: Cast the model's floats, as in "bfloat16", and widen block-scaled FP8. Optimizer state keeps its dtype.
        only: Convert only these top-level keys, such as "model".
        mesh: For "sharded" and "dcp", how many ranks cut each axis, as in 8, "4x2" or (4, 2).
        shard_size: For "hf" and "trainer", the most bytes in one file.
        memory: The budget for tensors in flight. Each 48 MiB gives one thread, up to 16.
        ray: The address of a Ray cluster to spread the work over, or "local".
        overwrite: Replace the checkpoint at `target`. Other files there stay.
        dry_run: Plan and report, but write nothing.
        progress: Called now and then with the bytes written and the total.
        timeout: The seconds for which a store or a Ray worker may make no progress.
        storage_options: Options for the stores of `source` and `target`, such as an endpoint or credentials.

    Returns:
        A `ConvertReport` of what was written and what was left behind.

    Raises:
        UsageError: An argument is wrong. Its subclass `SpecError` is for a spec's mistake or missing parameter.
        NotFoundError: The source has no such checkpoint, step or key.
        CorruptError: A source file is missing or damaged, or changed while it was read.
        MismatchError: The source's files, config and spec do not fit each other.
        UnsupportedError: The source is a variant that cannot be converted, or the target cannot hold it.
        StorageError: A store failed, or the target exists and may not be replaced.
        FencedError: Another conversion took over the target.
        DeadlineError: Nothing made progress for `timeout` seconds.

    Example:
        waypost.convert("zero3/checkpoint", "model", to="hf", config="base-model", dtype="bfloat16")
        waypost.convert("model", "megatron", to="megatron", to_settings={"tp": 2, "pp": 2})
    """
    began, timeout = monotonic(), checked_timeout(timeout)
    threads = min(byte_count(memory, "memory") // TASK_BYTES, _MAX_THREADS)
    if not threads:
        raise UsageError(f"a conversion needs a memory budget of at least {TASK_BYTES >> 20}MiB")
    source_options = read_options(step, spec, settings, parameter_names, model, config, master, crc, storage_options)
    target_options = WriteOptions(
        to,
        None if to_spec is None else spec_text(to_spec),
        dict(to_settings or {}),
        None if dtype is None else float_named(str(dtype)),
        (only,) if isinstance(only, str) else tuple(only),
        mesh_of(mesh),
        byte_count(shard_size, "the shard size"),
        storage_options,
    )
    asked = {axis: target_options.settings.get(axis) for axis in ("tp", "pp", "vp", "ep")}
    degrees = {axis: n for axis, n in asked.items() if type(n) is int and n > 1}
    check_ranks(" x ".join(degrees), list(degrees.values()))
    with_mesh = [one.name for one in FORMATS if one.takes_mesh]
    if tuple(target_options.mesh) != (1,) and to not in with_mesh:
        raise UsageError(f"a mesh is for the {' and '.join(with_mesh)} formats")
    request = ConversionRequest(_absolute(source), _absolute(target), source_options, target_options)
    with ExitStack() as stack:
        # A plan may be a million objects and no garbage, and the collector's passes over it would double the time.
        with collector_paused():
            plan, run = supervise(lambda: _prepare(request, overwrite, os.fspath(target).endswith("/")), timeout)
            stack.enter_context(collector_frozen())
        if not dry_run:
            executor = thread_executor(threads)
            if ray is not None:
                from waypost.reshard.execute.ray_executor import open_ray_executor

                executor = stack.enter_context(open_ray_executor(ray, request, threads, timeout))
            _execute(plan, run, executor, timeout, progress)
        with collector_paused():
            return _report(plan, run, to, dry_run, monotonic() - began)


def _execute(
    plan: ConversionPlan,
    run: ConversionRun,
    executor: Executor,
    timeout: float,
    progress: Callable[[int, int], None] | None,
) -> None:
    def report_progress(_: bool = True) -> None:
        if progress:
            progress(run.bytes_done, run.nbytes)

    try:
        supervise(lambda: run.execute(executor, plan.check_unchanged), timeout, report_progress)
    except BaseException as error:
        if not isinstance(error, WaypostError):  # Ctrl-C, or whatever `progress` raises
            run.save_progress()
        raise
    report_progress()


def _absolute(url: Url) -> str:
    return os.fspath(url) if "://" in os.fspath(url).removeprefix("file://") else open_storage(url).url


def _prepare(request: ConversionRequest, overwrite: bool, names_a_folder: bool) -> tuple[ConversionPlan, ConversionRun]:
    plan = make_plan(request)
    if names_a_folder and plan.output.single_file:
        folder = f"{request.target.rstrip('/')}/"
        raise UsageError(f"{folder} is a folder, and this format is one file; give the file's name")
    destination = destination_at(request.target, request.target_options.storage_options, plan.output.single_file)
    _check_apart(plan, destination)
    run = ConversionRun(plan.output, plan.fingerprint, destination, overwrite)
    if replaced := run.check_target():
        plan.contents.note(f"--overwrite replaces {some_of(replaced)}; all else in {destination.url} stays")
    return plan, run


def _check_apart(plan: ConversionPlan, destination: OutputDestination) -> None:
    """Refuse a target that is, holds or lies within the source."""

    def resolved(url: str) -> list[str]:
        return [url.replace("s3a://", "s3://", 1)] if "://" in url else [url, os.path.realpath(url)]

    targets = tuple(f"{url}/" for url in resolved(destination.url))
    for source, path, _ in plan.files_read():
        places = [f"{url}/" for url in resolved(source.describe(path))]
        if any(place.startswith(targets) for place in places):
            raise UsageError(f"{destination.url} is or holds the source, which is never replaced; write elsewhere")
        # A waypost source has only its manifest stamped, which stands for the whole folder.
        folders = tuple(place.removesuffix(f"{MANIFEST_FILE}/") for place in places)
        if any(target.startswith(folders) for target in targets):
            raise UsageError(f"{destination.url} lies within the source, which is never changed; write elsewhere")


def _report(plan: ConversionPlan, run: ConversionRun, to: str, dry_run: bool, seconds: float) -> ConvertReport:
    contents, flat, prefix = plan.contents, flatten(plan.contents), f"{plan.source.storage.url.rstrip('/')}/"
    entries, relative = flat.tensor_entries, cache(lambda url: url.removeprefix(prefix))
    tensors = [
        ConvertedTensor(e.name, e.dtype, e.shape, e.nbytes, e.alias_of, list(map(relative, urls)))
        for e, urls in zip(entries, files_of(flat.tensors[entry.name] for entry in entries), strict=True)
    ]
    return ConvertReport(
        source=contents.url,
        source_format=contents.format,
        target=run.destination.url,
        target_format=to,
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
