"""The commands that start an elastic job, and report on one."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from waypost.cli.common import AsJson, failing_in_one_line, print_report, settings_of
from waypost.cli.display import line, printable, short_json
from waypost.cli.operating import ANSWER_SECONDS, Address, Timeout
from waypost.cli.reports import Report
from waypost.elastic.protocol.config import JobPolicy
from waypost.elastic.report.bad_steps import summary_of
from waypost.errors import JobError, NotFoundError, UsageError, some_of
from waypost.runtime.deadlines import checked_timeout
from waypost.universal_format.storage import local_path

_PAGE = Path("waypost-report.html")
_REPORT_HELP = "A job's name, folder or event log, or the root that jobs saved to. By default, the newest job."

_SNAPSHOT_EVERY, _COMPARE_EVERY = JobPolicy.snapshot_every or 0, JobPolicy.compare_every or 0
# The flags of `waypost run` that `elastic.run` takes unchanged, under the same name.
_PASSED_AS_GIVEN = (
    *("workers", "spares", "mode", "checkpoint", "save_every", "max_rollback", "deterministic", "seed"),
    *("cpus", "gpus", "placement", "address", "events", "balance", "max_failures", "replica_size"),
    *("heartbeat_timeout", "hang_timeout", "idle_timeout", "wait_timeout", "unblock_timeout"),
    *("resume_step", "working_dir"),
)
_VALUE_CHARACTERS = 400


def _option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar)


def run(
    context: typer.Context,
    target: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="The function, or MODULE:FUNCTION.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="The workers' sys.argv.")] = None,
    workers: Annotated[str, _option("How many workers train.", "N|MIN:MAX")] = "1",
    spares: Annotated[int, _option("Warm workers that wait to replace lost ones.")] = 0,
    mode: Annotated[str, _option("For job.steps(), or for any torch.distributed program.", "loop|restart")] = "loop",
    sizes: Annotated[str | None, _option("The valid world sizes; by default, all.", "N,N,...")] = None,
    checkpoint: Annotated[str | None, _option("Save here, and resume from here.", "ROOT")] = None,
    resume_step: Annotated[str | None, _option("Go back to this step, once, in place of the newest.", "STEP")] = None,
    save_every: Annotated[int | None, _option("By default, as often as is cheap.", "STEPS")] = None,
    checkpoint_option: Annotated[list[str] | None, _option("Such as keep=5. It can be repeated.", "NAME=VALUE")] = None,
    replica_size: Annotated[int | None, _option("Workers that share one sharded replica.", "N")] = None,
    recovery: Annotated[str | None, _option("For a pipeline: exact, stale, checkfree[+].", "METHOD,...")] = None,
    max_rollback: Annotated[int | None, _option("The most that exact recovery may redo.", "STEPS")] = None,
    snapshot_every: Annotated[int, _option("Of stages or shards; 0 for never.", "STEPS")] = _SNAPSHOT_EVERY,
    deterministic: Annotated[bool, typer.Option("--deterministic", help="The same bits on any workers.")] = False,
    seed: Annotated[int, _option("For the generators and the order of samples.")] = 0,
    cpus: Annotated[float, _option("CPUs for each worker.")] = 1,
    gpus: Annotated[float, _option("GPUs for each worker.")] = 0,
    resource: Annotated[list[str] | None, _option("A worker's custom resource. It can be repeated.", "NAME=N")] = None,
    placement: Annotated[str | None, _option("By default, pack GPUs and sharded replicas.", "pack|spread")] = None,
    address: Annotated[str | None, _option("Ray's head; by default RAY_ADDRESS, or a local Ray.", "HOST:PORT")] = None,
    working_dir: Annotated[str | None, _option("Ray copies it to the nodes, and workers run in it.", "FOLDER")] = None,
    env: Annotated[list[str] | None, _option("A variable for the workers. It can be repeated.", "NAME[=VALUE]")] = None,
    name: Annotated[str | None, _option("What status and the other commands call the job.")] = None,
    events: Annotated[str | None, _option("Append the event log to this file.", "FILE")] = None,
    compare_every: Annotated[int, _option("Compare the replicas; 0 for never.", "STEPS")] = _COMPARE_EVERY,
    balance: Annotated[bool, _option("Relieve a straggler, and go on without a late worker.")] = JobPolicy.balance,
    max_failures: Annotated[int, _option("Errors and hangs that may happen in an hour.")] = JobPolicy.max_failures,
    heartbeat_timeout: Annotated[float, _option("Seconds that a worker may be silent.")] = JobPolicy.heartbeat_timeout,
    hang_timeout: Annotated[float, _option("Seconds without progress inside a step.")] = JobPolicy.hang_timeout,
    idle_timeout: Annotated[float, _option("Seconds without progress anywhere else.")] = JobPolicy.idle_timeout,
    wait_timeout: Annotated[float, _option("Seconds to wait below the minimum of workers.")] = JobPolicy.wait_timeout,
    unblock_timeout: Annotated[float, _option("Seconds to come out of a broken group.")] = JobPolicy.unblock_timeout,
    quiet: Annotated[bool, typer.Option("--quiet", help="Leave out the progress lines.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run a training function on Ray, through any losses and gains of workers. The same command resumes it."""
    with failing_in_one_line():
        from waypost.elastic.driver import driver, program, registry

        train, name = program.program_of(target, arguments or (), working_dir), registry.checked_name(name)
        # The workers' output goes to stdout. If that is a file, buffered lines would lag, or be lost to a kill.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        with _progress_shown(quiet), redirect_stdout(sys.stderr if as_json else sys.stdout), _failing_with_traceback():
            result = driver.run(
                train,
                sizes=None if sizes is None else _sizes_of(sizes),
                checkpoint_options=settings_of(checkpoint_option),
                recovery=None if recovery is None else [method.strip() for method in recovery.split(",")],
                snapshot_every=snapshot_every or None,
                resources=settings_of(resource),
                env=_variables_of(env or []),
                name=name,
                compare_every=compare_every or None,
                **{flag: context.params[flag] for flag in _PASSED_AS_GIVEN},
            )
        report = {"job": name, "step": result.step, "value": result.value, "event_log": str(result.event_log)}
        print_report(report, _show_result, as_json)


def report(
    job: Annotated[str | None, typer.Argument(metavar="[RUN]", help=_REPORT_HELP)] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where the page goes.")] = _PAGE,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="What to plot in place of the loss.")] = None,
    run: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only this of the log's runs, from 1.")] = None,
    address: Address = None,
    as_json: AsJson = False,
    timeout: Timeout = ANSWER_SECONDS,
) -> None:
    """Write one HTML page on an elastic job: its loss, workers, failures and checkpoints, and where the time went."""
    with failing_in_one_line():
        from waypost.elastic.driver import finding
        from waypost.elastic.driver.event_log import finite
        from waypost.elastic.report import log_files, page

        local_path("--output", output, "file")
        page.check_can_draw()
        stretches = finding.find_log(job, address, checked_timeout(timeout))
        log = stretches[-1].path
        output = output / _PAGE if os.path.isdir(output) else output
        files = [stretch.path for stretch in stretches if isinstance(stretch, log_files.Stretch)]
        if os.path.exists(output) and any(map(output.samefile, files)):
            raise UsageError(f"{output} is the event log; give --output another file")
        timeline = log_files.read_log(stretches, metric or "loss", run)
        if metric and not timeline.curves:
            known = some_of(sorted(timeline.metric_names)) or "none"
            raise NotFoundError(f"{log} has no metric {metric!r}; it has {known}")
        page.write_page(timeline, output)
        places = {"page": str(output.absolute()), "event_log": str(log), "unreadable_lines": timeline.unreadable}
        at_fault = [
            {"run": lane.run, "worker": lane.worker, "host": lane.host, "faults": len(lane.faults)}
            for lane in timeline.lanes
            if lane.faults
        ]
        print_report(finite(timeline.figures.record()) | places | {"workers_at_fault": at_fault}, _show_page, as_json)


def _sizes_of(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise UsageError(f"--sizes takes world sizes such as 2,4,8, not {text!r}") from None


def _variables_of(assignments: list[str]) -> dict[str, str]:
    """A name alone takes its value from this process, which keeps a secret off the command line."""
    variables = {}
    for number, (name, equals, value) in enumerate((one.partition("=") for one in assignments), 1):
        if not equals and name not in os.environ:
            # It is not quoted, since it may be a value that has lost its name.
            raise UsageError(f"--env number {number} is neither NAME=VALUE nor the name of a variable that is set")
        variables[name] = value if equals else os.environ[name]
    return variables


class _ProgressLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        colour = "yellow" if record.levelno >= logging.WARNING else None
        try:
            typer.secho(f"waypost: {printable(record.getMessage())}", err=True, fg=colour)
        except OSError:  # a closed terminal must not stop the training
            return


@contextmanager
def _progress_shown(quiet: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("waypost"), _ProgressLines()
    level = logger.level
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def _failing_with_traceback() -> Iterator[None]:
    """Print the worker's traceback from a JobError first, so that the last line says what went wrong."""
    try:
        yield
    except JobError as error:
        summary, _, traceback = str(error).partition("\n\n")
        for text in traceback.splitlines():
            typer.echo(printable(text), err=True)
        raise JobError(summary) from None


def _show_result(report: Report) -> None:
    line(f"job {report['job']} finished at step {report['step']}; its event log is {report['event_log']}", "green")
    if report["value"] is not None:
        line(f"it returned {short_json(report['value'], _VALUE_CHARACTERS)}")


def _show_page(report: Report) -> None:
    if report["unreadable_lines"]:
        line(f"{report['unreadable_lines']} line(s) of {report['event_log']} are torn or no event", "yellow")
    goodput = "" if report["goodput"] is None else f", goodput {report['goodput']:.1%}"
    faults = f"{sum(report['failures'].values())} failure(s), {report['redone_steps']} step(s) redone"
    line(f"step {report['step']}{goodput}, {faults}")
    if bad_steps := summary_of(report):
        line(f"bad steps: {bad_steps}", "yellow")
    named = [f"worker {one['worker']} on {one['host'] or 'an unknown host'}" for one in report["workers_at_fault"]]
    if named:
        line(f"wrong results came from {some_of(named)}", "yellow")
    line(f"wrote {report['page']}", "green")
