"""The application and its commands on checkpoints. The exit status is 0, 1 for a fault, or 2 for wrong usage."""

import math
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import waypost
from waypost.checkpoint.options import DEFAULT_FOLDER, seconds
from waypost.cli import common, conversion, display, jobs, operating, reports
from waypost.cli.common import AsJson, Step, Timeout, cleaning_up_on_signals, failing_in_one_line, print_report
from waypost.cli.reports import Report
from waypost.errors import UsageError
from waypost.reshard.files.inputs import byte_count, read_options
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, checked_timeout, supervise
from waypost.universal_format.storage import Storage, local_path, open_storage

app = typer.Typer(
    cls=common.Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Root = Annotated[str, typer.Argument(metavar="ROOT", help="A run's root: a path or an fsspec URL.")]
Location = Annotated[str, typer.Argument(metavar="LOCATION", help="A run's root, or one checkpoint's folder.")]
StagingDir = Annotated[str, typer.Option(help="The job's staging_dir, where its snapshots are.")]
Ignore = Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="A name not to compare. It can be repeated.")]
LocalDir = Annotated[str | None, typer.Option(help="The job's local_dir, on this machine's own disk.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"waypost {waypost.__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")]


@app.callback()
def _options(version: Version = False) -> None:
    """List, inspect, verify, compare, convert, pin and clean up PyTorch checkpoints, and run elastic jobs."""


@app.command()
def ls(
    root: Root,
    staging_dir: StagingDir = DEFAULT_FOLDER,
    local_dir: LocalDir = None,
    as_json: AsJson = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """List a run's checkpoints, oldest first, with the levels that hold each, and its unfinished attempts."""
    build_report = partial(reports.listing, staging_dir=staging_dir, local_dir=local_dir)
    report = _run(root, build_report, display.listing, as_json, timeout)
    raise typer.Exit(1 if report["log_damage"] else 0)


@app.command()
def inspect(
    location: Annotated[str, typer.Argument(metavar="LOCATION", help="A run's root, or a checkpoint of any format.")],
    step: Step = None,
    match: Annotated[str | None, typer.Option(help="Only names that match this pattern, such as 'model/*'.")] = None,
    rank: Annotated[int | None, typer.Option(min=0, help="Show this rank's copy of what is kept per rank.")] = None,
    spec: common.Spec = None,
    settings: common.Settings = None,
    model: common.Model = None,
    config: common.Config = None,
    parameter_names: common.ParameterNames = None,
    as_json: AsJson = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Show what a checkpoint holds, without reading its tensors."""
    with failing_in_one_line():
        parsed = common.settings_of(settings)
        options = read_options(
            step=step, spec=spec, settings=parsed, model=model, config=config, parameter_names=parameter_names
        )
    _run(location, lambda _: reports.contents(location, options, match, rank), display.contents, as_json, timeout)


@app.command()
def verify(
    location: Location,
    step: Step = None,
    every: Annotated[bool, typer.Option("--all", help="Every checkpoint of the run.")] = False,
    as_json: AsJson = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Check every byte of a checkpoint, and name each damaged file."""
    if every and step is not None:
        raise typer.BadParameter("give --step or --all, not both")
    report = _run(location, lambda storage: reports.findings(storage, step, every), display.findings, as_json, timeout)
    raise typer.Exit(0 if report["ok"] else 1)


app.command()(conversion.diff)
app.command()(conversion.convert)
app.add_typer(conversion.spec_app, name="spec")
app.command()(jobs.run)
app.command()(operating.status)
app.command()(operating.scale)
app.command()(operating.drain)
app.command()(operating.undrain)
app.command()(operating.save)
app.command()(operating.stop)
app.command()(jobs.report)


@app.command()
def doctor(
    root: Annotated[str | None, typer.Argument(metavar="[ROOT]", help="The run's root. It need not exist.")] = None,
    size: Annotated[str | None, typer.Option(help="Of one checkpoint, such as 80GB; by default, the newest's.")] = None,
    grace: Annotated[float | None, typer.Option(help="Seconds between a preemption signal and the kill.")] = None,
    nodes: Annotated[int, typer.Option(min=1, help="How many nodes like this one share the state.")] = 1,
    keep: Annotated[int | None, typer.Option(min=1, help="The job's keep.")] = None,
    staging_dir: Annotated[str, typer.Option(help="The job's staging_dir.")] = DEFAULT_FOLDER,
    local_dir: Annotated[str | None, typer.Option(help="The job's local_dir.")] = None,
    single_writer: Annotated[bool, typer.Option("--single-writer", help="The job passes single_writer=True.")] = False,
    sample: Annotated[str, typer.Option(help="The largest file to time the store with.")] = "256MB",
    as_json: AsJson = False,
    timeout: Timeout = 30.0,
) -> None:
    """Check this machine and a store before a long run, and say how to mend what is wrong."""
    with failing_in_one_line(), cleaning_up_on_signals():
        from waypost.doctor.checks import PlannedJob, examine

        job = PlannedJob(
            root=root,
            nbytes=None if size is None else byte_count(size, "--size"),
            nodes=nodes,
            keep=keep,
            grace=seconds("--grace", grace),
            staging_dir=local_path("--staging-dir", staging_dir),
            local_dir=None if local_dir is None else local_path("--local-dir", local_dir),
            single_writer=single_writer,
        )
        report = examine(job, byte_count(sample, "--sample"), checked_timeout(timeout))
        print_report(report, display.diagnosis, as_json)
    raise typer.Exit(0 if report["ok"] else 1)


@app.command(context_settings={"allow_interspersed_args": False})
def drill(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What starts the training script.")],
    checkpoints: Annotated[int, typer.Option(min=2, help="Stop each run after so many saves and snapshots.")] = 6,
    kill_after: Annotated[int | None, typer.Option(min=1, help="Kill it after so many; by default, half.")] = None,
    ignore: Ignore = None,
    atol: Annotated[float, typer.Option(min=0, help="Numbers may differ by this much.")] = 0.0,
    rtol: Annotated[float, typer.Option(min=0, help="And by this share of their size.")] = 0.0,
    scratch: Annotated[str | None, typer.Option(metavar="FOLDER", help="Where the scratch roots go.")] = None,
    keep_files: Annotated[bool, typer.Option("--keep-files", help="Leave each run's checkpoints and output.")] = False,
    as_json: AsJson = False,
    timeout: Annotated[float, typer.Option(help="Seconds that it may go without a checkpoint.")] = DEFAULT_TIMEOUT,
) -> None:
    """Kill a training script and restart it, in scratch roots, and compare it with a run that never stopped."""
    with failing_in_one_line(), cleaning_up_on_signals():
        from waypost.drill import verdict
        from waypost.reshard.diff import Tolerance

        if not math.isfinite(atol + rtol):
            raise UsageError("--atol and --rtol must be finite")
        options = verdict.DrillOptions(
            command=command,
            checkpoints=checkpoints,
            kill_after=kill_after,
            ignore=ignore or (),
            tolerance=Tolerance(atol, rtol) if atol or rtol else None,
            timeout=checked_timeout(timeout),
            scratch=scratch,
            keep_files=keep_files,
        )
        report = verdict.drill(options, _show_progress)
        print_report(report, display.drill, as_json)
    raise typer.Exit(0 if report["ok"] else 1)


@app.command()
def pin(
    root: Root,
    step: Annotated[int, typer.Option(min=0, help="The step whose checkpoint to keep.")],
    remove: Annotated[bool, typer.Option("--remove", help="Hand the step back to retention.")] = False,
    as_json: AsJson = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Keep a checkpoint whatever retention says. It is safe while the job runs."""
    _run(root, lambda storage: reports.set_pin(storage, step, not remove), display.pins, as_json, timeout)


@app.command()
def detach(location: Location, step: Step = None, as_json: AsJson = False, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Copy the files that a checkpoint shares with others into its folder, which can then be moved alone."""
    _run(location, lambda storage: reports.detached(storage, step), display.detached, as_json, timeout)


@app.command()
def gc(
    root: Annotated[str | None, typer.Argument(metavar="[ROOT]", help="Only this run's; by default, all.")] = None,
    staging_dir: StagingDir = DEFAULT_FOLDER,
    local_dir: LocalDir = None,
    force: Annotated[bool, typer.Option("--force", help="Also unsent saves, and ROOT's unused shared files.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    as_json: AsJson = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Remove the snapshots that ended jobs left on this machine. Those of running jobs stay."""
    with failing_in_one_line():
        storage = None if root is None else open_storage(root)
        collect = partial(reports.collect, storage, staging_dir, local_dir, force, dry_run)
        print_report(supervise(collect, checked_timeout(timeout)), display.collected, as_json)


@app.command()
def demo(root: Annotated[Path | None, typer.Option(help="Keep the checkpoints in this folder.")] = None) -> None:
    """Train a small Llama through kills, a resume on more ranks, and workers that come and go."""
    with failing_in_one_line(), cleaning_up_on_signals():
        from waypost.demo import run_demo

        status = run_demo(root and Path(local_path("--root", root)))
    raise typer.Exit(status)


def run_plain_inspect(arguments: list[str]) -> bool:
    """Run `inspect LOCATION [--json]` without typer's parser. Returns False for any other command line."""
    # The parser imports pydantic, which would be a quarter of the command's time.
    match [argument for argument in arguments if argument != "--json"]:
        case ["inspect", location] if arguments[0] == "inspect" and not location.startswith("-"):
            try:
                inspect(location, as_json="--json" in arguments)
            except typer.Exit as ending:
                raise SystemExit(ending.exit_code) from None
            except KeyboardInterrupt:
                raise SystemExit(130) from None
            except BrokenPipeError:  # as typer does, so that the flush at exit does not fail too
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                raise SystemExit(1) from None
            return True
    return False


def _run(
    url: str, build_report: Callable[[Storage], Report], show: Callable[[Report], None], as_json: bool, timeout: float
) -> Report:
    """Build a report on the store at `url`, with a timeout on each call to the store, and print it."""
    with failing_in_one_line():
        report = supervise(lambda: build_report(open_storage(url)), checked_timeout(timeout))
        print_report(report, show, as_json)
    return report


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        typer.echo(f"waypost: {text}", err=True)
