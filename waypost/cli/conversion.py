"""The commands `convert`, `diff` and `spec`. Each imports its heavy modules when it runs, so that others start fast."""

import gc
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import isfinite
from typing import Annotated

import typer

from waypost.cli import common
from waypost.cli.display import line, print_notes, printable, size_of, table
from waypost.cli.reports import Report
from waypost.errors import SpecError, UsageError, WaypostError, some_of
from waypost.reshard.files.inputs import built_in_specs, read_options, spec_text
from waypost.reshard.formats.registry import FORMATS
from waypost.reshard.formats.source import check_settings, read_pair, read_source
from waypost.reshard.model.options import ReadOptions
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, checked_timeout, supervise

spec_app = typer.Typer(no_args_is_help=True, help="List, show and check the specs that describe layouts.")

Only = Annotated[
    list[str] | None, typer.Option(metavar="KEY", help="Only this key, such as model. It can be repeated.")
]
SpecName = Annotated[str, typer.Argument(metavar="NAME_OR_FILE", help="A built-in spec, or a YAML file.")]
_FORMATS = f"{', '.join(one.name for one in FORMATS[:-1])} or {FORMATS[-1].name}."
_NUMBER = re.compile(r"(?<![^./#])\d+(?![^./])")


def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A checkpoint of any format: a path or a URL.")],
    target: Annotated[str, typer.Argument(metavar="DST", help="A folder; a file for safetensors, torch, lightning.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help=_FORMATS)],
    spec: common.Spec = None,
    to_spec: Annotated[str | None, typer.Option(metavar="NAME_OR_FILE", help="A spec of the target's layout.")] = None,
    settings: common.Settings = None,
    to_set: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="--set for the target alone.")] = None,
    tp: Annotated[int | None, typer.Option(min=1, help="The target's tensor-parallel ranks.")] = None,
    pp: Annotated[int | None, typer.Option(min=1, help="The target's pipeline stages.")] = None,
    ep: Annotated[int | None, typer.Option(min=1, help="The target's expert-parallel ranks.")] = None,
    mesh: Annotated[str, typer.Option(help="For sharded and dcp: the ranks that cut each axis, as in 8 or 4x2.")] = "1",
    shard_size: Annotated[str, typer.Option(metavar="SIZE", help="For hf, trainer: the most in one file.")] = "5GB",
    dtype: Annotated[str | None, typer.Option(help="Cast the model's floats, as in bfloat16.")] = None,
    master: Annotated[bool, typer.Option("--master", help="Take the fp32 master weights as the model's.")] = False,
    only: Only = None,
    step: common.Step = None,
    model: common.Model = None,
    config: common.Config = None,
    parameter_names: common.ParameterNames = None,
    no_crc: Annotated[bool, typer.Option("--no-crc", help="Do not check the CRCs in torch's files.")] = False,
    memory: Annotated[str, typer.Option(metavar="SIZE", help="The budget for tensors in flight.")] = "256MB",
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread the work over this Ray cluster.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the checkpoint's files at DST.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and its bytes; write nothing.")] = False,
    as_json: common.AsJson = False,
    timeout: common.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Convert a checkpoint to another format or layout. After an interruption, the same command carries on."""
    with _resume_hint_on_interrupt(dry_run), common.failing_in_one_line():
        from waypost.reshard.api import convert as run
        from waypost.runtime.memory import collector_paused

        degrees = {axis: degree for axis, degree in (("tp", tp), ("pp", pp), ("ep", ep)) if degree is not None}
        gc.unfreeze()  # `run` freezes the imported modules again, along with its plan
        with _progress_bar() as progress:
            done = run(
                source,
                target,
                to=to,
                spec=spec,
                to_spec=to_spec,
                settings=common.settings_of(settings),
                to_settings=common.settings_of(to_set) | degrees,
                step=step,
                parameter_names=parameter_names,
                model=model,
                config=config,
                master=master,
                crc=not no_crc,
                dtype=dtype,
                only=_keys(only),
                mesh=mesh,
                shard_size=shard_size,
                memory=memory,
                ray=ray,
                overwrite=overwrite,
                dry_run=dry_run,
                progress=progress,
                timeout=timeout,
            )
        with collector_paused():
            lists = {key: [item._asdict() for item in getattr(done, key)] for key in ("tensors", "left_behind")}
            common.print_report(vars(done) | lists, _print_conversion, as_json)


def diff(
    first: Annotated[str, typer.Argument(metavar="A", help="A checkpoint of any format.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    atol: Annotated[float | None, typer.Option(min=0, help="Allow this absolute difference.")] = None,
    rtol: Annotated[float | None, typer.Option(min=0, help="Allow this difference relative to B.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Only this key or these names.")] = None,
    only_common: Annotated[bool, typer.Option("--common", help="Ignore tensors that only one of them has.")] = False,
    spec: Annotated[str | None, typer.Option(help="A spec, for whichever of them has its stored layout.")] = None,
    spec_a: Annotated[str | None, typer.Option(help="A spec for A alone.")] = None,
    spec_b: Annotated[str | None, typer.Option(help="A spec for B alone.")] = None,
    settings: common.Settings = None,
    step_a: Annotated[int | None, typer.Option(min=0, help="A's checkpoint of this step.")] = None,
    step_b: Annotated[int | None, typer.Option(min=0, help="B's checkpoint of this step.")] = None,
    parameter_names: common.ParameterNames = None,
    as_json: common.AsJson = False,
    timeout: common.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Compare two checkpoints of any formats and layouts: bit for bit, unless a tolerance is given."""
    with common.failing_in_one_line():
        from waypost.reshard.diff import Tolerance, compare
        from waypost.runtime.memory import collector_paused

        if not all(isfinite(number or 0) for number in (atol, rtol)):
            raise UsageError("a tolerance must be a finite number")
        tolerance = None if atol is None and rtol is None else Tolerance(atol or 0, rtol or 0)
        sides = []
        for url, step, own_spec in ((first, step_a, spec_a), (second, step_b, spec_b)):
            parsed = common.settings_of(settings)
            options = read_options(step=step, spec=own_spec or spec, settings=parsed, parameter_names=parameter_names)
            sides.append((url, options, not own_spec))

        def work() -> Report:
            with collector_paused():
                a, b = read_pair(sides)
                gc.freeze()  # a large model is a million objects, and none is garbage
            found = compare(a, b, _keys(only), tolerance)
            unmatched = (found.only_first or found.only_second) and not only_common
            compared = found.identical + found.within_tolerance
            return {
                "same": not found.differences and not unmatched and bool(compared or not only_common),
                "a": {"url": a.url, "format": a.format, "step": a.step, "only": found.only_first, "notes": a.notes},
                "b": {"url": b.url, "format": b.format, "step": b.step, "only": found.only_second, "notes": b.notes},
                "identical": found.identical,
                "within_tolerance": found.within_tolerance,
                "differences": [
                    one._asdict() | ({} if isfinite(one.largest or 0) else {"largest": "inf"})
                    for one in found.differences
                ],
                "unpaired_values": found.unpaired_values,
                "left_behind": [left._asdict() for side in (a, b) for left in side.left_behind],
            }

        report = supervise(work, checked_timeout(timeout))
        common.print_report(report, _print_comparison, as_json)
    raise typer.Exit(0 if report["same"] else 1)


@spec_app.command("list")
def list_specs(as_json: common.AsJson = False) -> None:
    """The built-in specs."""
    with common.failing_in_one_line():
        from waypost.reshard.spec import parse_spec

        specs = [{"name": name, "about": parse_spec(spec_text(name)).about} for name in built_in_specs()]
        common.print_report({"specs": specs}, _print_specs, as_json)


@spec_app.command()
def show(name: SpecName, as_json: common.AsJson = False) -> None:
    """Print a spec, to read it or to start your own from."""
    with common.failing_in_one_line():
        common.print_report({"name": name, "text": spec_text(name).text}, _print_spec_text, as_json)


@spec_app.command()
def check(
    name: SpecName,
    checkpoint: Annotated[str | None, typer.Argument(metavar="[CHECKPOINT]", help="Also try it on this.")] = None,
    settings: common.Settings = None,
    config: common.Config = None,
    as_json: common.AsJson = False,
    timeout: common.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Find the mistakes in a spec. No tensor is read."""
    with common.failing_in_one_line():
        from waypost.reshard.spec import parse_spec

        options = read_options(spec=name, settings=common.settings_of(settings), config=config)
        try:
            spec = parse_spec(spec_text(name))
            tried = supervise(lambda: _try_spec(checkpoint, options), checked_timeout(timeout)) if checkpoint else None
        except SpecError as error:  # here it is the command's finding, and elsewhere it is wrong usage
            raise WaypostError(str(error)) from None
        report = {"name": name, "rules": len(spec.rules), "ranks": spec.ranks, "parameters": list(spec.parameters)}
        common.print_report(report | {"checkpoint": tried}, _print_spec_check, as_json)


def _try_spec(url: str, options: ReadOptions) -> Report:
    from waypost.reshard.spec import parse_spec, scatter

    contents, _, reverse = read_source(url, options, may_reverse=True)
    if reverse and options.spec:
        scatter(parse_spec(options.spec), replace(contents), options.settings)
    check_settings(contents, options.settings)
    return {"url": contents.url, "side": "whole" if reverse else "stored", "tensors": len(contents.weights)}


def _keys(options: list[str] | None) -> list[str]:
    return [key.strip() for option in options or () for key in option.split(",")]


@contextmanager
def _resume_hint_on_interrupt(dry_run: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if not dry_run:
            typer.echo("waypost: interrupted; the same command carries on", err=True)
        raise typer.Exit(130) from None


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _print_conversion(report: Report) -> None:
    dry_run, tensors = report["dry_run"], report["tensors"]
    line(f"from {report['source']} ({report['source_format']})")
    if dry_run:
        rows = [(t["name"], t["dtype"], list(t["shape"]), size_of(t["nbytes"]), _origin(t)) for t in tensors]
        table(["tensor", "dtype", "shape", "size", "from"], rows)
        table(["file", "size"], [(path, size_of(nbytes)) for path, nbytes in report["files"].items()])
    else:
        table(["tensors", "count", "dtype", "shape", "size"], _grouped_rows(tensors))
    print_notes(report)
    counts = f"{len(tensors)} tensors and {len(report['values'])} values, {size_of(report['nbytes'])}"
    where = f"{report['target']} ({report['target_format']})"
    if dry_run:
        line(f"would write {counts} ({report['nbytes']} bytes), to {where}")
        return
    earlier = f"; an earlier run had written {size_of(report['resumed_bytes'])}" if report["resumed_bytes"] else ""
    rest = "" if report["left_behind"] else "; nothing is left behind"
    line(f"wrote {counts}, to {where} in {report['seconds']:.1f} s{earlier}{rest}", "green")


def _print_comparison(report: Report) -> None:
    for side in "ab":
        line(f"{side.upper()}: {report[side]['url']} ({report[side]['format']})")
        for note in report[side]["notes"]:
            line(f"note: {note}", "yellow")
    rows = [(found["name"], found["what"]) for found in report["differences"]]
    table([], rows + [(name, f"only in {side.upper()}") for side in "ab" for name in report[side]["only"]])
    if report["unpaired_values"]:
        line(f"plain values that only one has: {some_of(report['unpaired_values'])}")
    for left in report["left_behind"]:
        line(f"not compared: {left['name']}: {left['why']}", "yellow")
    counts = [f"{report['identical']} identical"]
    counts += [f"{report['within_tolerance']} within the tolerance"] if report["within_tolerance"] else []
    counts += [f"{len(rows)} different"] if rows else []
    counts += [f"{len(report[side]['only'])} only in {side.upper()}" for side in "ab" if report[side]["only"]]
    line(f"{'same' if report['same'] else 'DIFFERENT'}: {', '.join(counts)}", "green" if report["same"] else "red")


def _print_specs(report: Report) -> None:
    table([], [(found["name"], found["about"]) for found in report["specs"]])


def _print_spec_text(report: Report) -> None:
    sys.stdout.write("".join(f"{printable(text)}\n" for text in report["text"].removesuffix("\n").split("\n")))


def _print_spec_check(report: Report) -> None:
    ranks = f", ranks {' x '.join(report['ranks'])}" if report["ranks"] else ""
    line(f"ok: {report['name']} has {report['rules']} rule(s){ranks}", "green")
    if tried := report["checkpoint"]:
        line(f"ok: {tried['url']} fits its {tried['side']} side, and is {tried['tensors']} whole tensors", "green")


def _origin(tensor: Report) -> str:
    return f"tied to {tensor['alias_of']}" if tensor["alias_of"] else some_of(tensor["sources"], 2)


def _grouped_rows(tensors: list[Report]) -> list[tuple[object, ...]]:
    """One row for the tensors that differ only in their layer's or expert's number."""
    kinds: dict[tuple[str, str, tuple[int, ...], bool], list[Report]] = {}
    for found in tensors:
        key = _NUMBER.sub("*", found["name"]), found["dtype"], tuple(found["shape"]), bool(found["alias_of"])
        kinds.setdefault(key, []).append(found)
    rows: list[tuple[object, ...]] = []
    for (pattern, dtype, shape, tied), alike in kinds.items():
        name = pattern if len(alike) > 1 else alike[0]["name"]
        size = "tied" if tied else size_of(sum(found["nbytes"] for found in alike))
        rows.append((name, len(alike), dtype, list(shape), size))
    return rows
