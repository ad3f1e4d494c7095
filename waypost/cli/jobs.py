"""The commands that start an elastic job, query or steer one that runs on this machine, and report on one."""

import io
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from waypost.cli.common import AsJson, failing_in_one_line, print_report, settings_of
from waypost.cli.display import line, printable, short_json, table
from waypost.cli.reports import Report
from waypost.elastic.driver.event_log import metrics_text
from waypost.elastic.protocol.config import JobPolicy
from waypost.errors import JobError, NotFoundError, PeerError, UsageError, some_of
from waypost.runtime.deadlines import checked_timeout
from waypost.universal_format.storage import local_path

_DEFAULT_TIMEOUT = 30.0
_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[2J\x1b[H"
_PAGE = Path("waypost-report.html")
_REPORT_HELP = "A job's name, folder or event log, or the root that jobs saved to. By default, the newest job."

JobName = Annotated[str | None, typer.Option("--job", metavar="NAME", help="Which job, if several are running.")]
Timeout = Annotated[float, typer.Option(help="Give up if the job has not answered in this many seconds.")]
_SNAPSHOT_EVERY, _COMPARE_EVERY = JobPolicy.snapshot_every or 0, JobPolicy.compare_every or 0
# The flags of `waypost run` that `elastic.run` takes unchanged, under the same name.
_PASSED_AS_GIVEN = (
    *("workers", "spares", "mode", "checkpoint", "save_every", "max_rollback", "deterministic", "seed"),
    *("cpus", "gpus", "placement", "address", "events", "balance", "max_failures", "replica_size"),
    *("heartbeat_timeout", "hang_timeout", "idle_timeout", "wait_timeout", "unblock_timeout"),
)
_NODE_CHARACTERS = 12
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
    name: Annotated[str | None, _option("What status, scale and drain call the job.")] = None,
    events: Annotated[str | None, _option("Append the event log to this file.", "FILE")] = None,
    compare_every: Annotated[int, _option("Compare the replicas; 0 for never.", "STEPS")] = _COMPARE_EVERY,
    balance: Annotated[bool, _option("Give a straggler less work, or swap it for a spare.")] = JobPolicy.balance,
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

        train, name = program.program_of(target, arguments or ()), registry.checked_name(name)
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
                name=name,
                compare_every=compare_every or None,
                **{flag: context.params[flag] for flag in _PASSED_AS_GIVEN},
            )
        report = {"job": name, "step": result.step, "value": result.value, "event_log": str(result.event_log)}
        print_report(report, _show_result, as_json)


def status(
    job: JobName = None,
    watch: Annotated[bool, typer.Option("--watch", help="Again every second, until the job ends.")] = False,
    as_json: AsJson = False,
    timeout: Timeout = _DEFAULT_TIMEOUT,
) -> None:
    """Show a running job's workers, step and goodput, and what would be lost if a node died now."""
    with failing_in_one_line():
        from waypost.elastic.protocol.messages import AskStatus

        report: Report | None = _ask(job, AskStatus(), timeout)
        while report is not None:
            if watch and not as_json:
                print(_CLEAR_SCREEN if sys.stdout.isatty() else "")
            print_report(report, _show_status, as_json)
            report = _next_status(report["job"], timeout) if watch else None


def scale(
    workers: Annotated[str, typer.Argument(metavar="N|MIN:MAX", help="The most workers, or the least and the most.")],
    job: JobName = None,
    as_json: AsJson = False,
    timeout: Timeout = _DEFAULT_TIMEOUT,
) -> None:
    """Change how many workers a running job has. No step is lost."""
    with failing_in_one_line():
        from waypost.elastic.driver.arguments import bounds_of
        from waypost.elastic.protocol.messages import AskScale

        least, most = bounds_of(workers)
        answer = _ask(job, AskScale(most, least if ":" in workers else None), timeout)
        print_report(answer, _show_scaled, as_json)


def drain(
    node: Annotated[str, typer.Argument(metavar="NODE", help="A host name, an address, or the start of a node's id.")],
    job: JobName = None,
    as_json: AsJson = False,
    timeout: Timeout = _DEFAULT_TIMEOUT,
) -> None:
    """Move a running job off a node at the next step boundary, and keep it off."""
    with failing_in_one_line():
        from waypost.elastic.protocol.messages import AskDrain

        print_report(_ask(job, AskDrain(printable(node)[:1000]), timeout), _show_drained, as_json)


def report(
    job: Annotated[str | None, typer.Argument(metavar="[RUN]", help=_REPORT_HELP)] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where the page goes.")] = _PAGE,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="What to plot in place of the loss.")] = None,
    run: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only this of the log's runs, from 1.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write one HTML page on an elastic job: its loss, workers, failures and checkpoints, and where the time went."""
    with failing_in_one_line():
        from waypost.elastic.driver.event_log import finite
        from waypost.elastic.report import log_files, page

        local_path("--output", output, "file")
        page.check_can_draw()
        stretches = log_files.find_log(job)
        log = stretches[-1].path
        output = output / _PAGE if os.path.isdir(output) else output
        if os.path.exists(output) and any(output.samefile(stretch.path) for stretch in stretches):
            raise UsageError(f"{output} is the event log; give --output another file")
        timeline = log_files.read_log(stretches, metric or "loss", run)
        if metric and not timeline.curves:
            known = some_of(sorted(timeline.metric_names)) or "none"
            raise NotFoundError(f"{log} has no metric {metric!r}; it has {known}")
        page.write_page(timeline, output)
        places = {"page": str(output.absolute()), "event_log": str(log), "unreadable_lines": timeline.unreadable}
        print_report(finite(timeline.figures.record()) | places, _show_page, as_json)


def _sizes_of(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise UsageError(f"--sizes takes world sizes such as 2,4,8, not {text!r}") from None


def _ask(job: str | None, question: Any, timeout: float) -> Report:
    from waypost.elastic.driver import registry

    checked_timeout(timeout)
    return registry.ask(registry.choose_job(job), question, timeout)


def _next_status(job: str, timeout: float) -> Report | None:
    """Wait for `--watch`'s interval and ask for the status again. None once the job has ended."""
    from waypost.elastic.driver import registry
    from waypost.elastic.protocol.messages import AskStatus

    time.sleep(_WATCH_SECONDS)
    try:
        return registry.ask(job, AskStatus(), timeout)
    except PeerError:
        if job in registry.running_jobs():
            raise
    typer.echo(f"job {job} has ended", err=True)
    return None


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


def _show_status(report: Report) -> None:
    pace = f", {report['step_seconds']:.3g} s each" if report["step_seconds"] else ""
    summary = [
        ("job", f"{report['job']} ({report['mode']} mode): {report['state']}"),
        ("workers", f"{report['world_size']} training, {_bounds(report)} wanted"),
        *((f"stage {number}", _stage(stage)) for number, stage in enumerate(report.get("stages", ()))),
        ("step", f"{report['step']}{pace}"),
        ("metrics", metrics_text(report["metrics"])),
        ("goodput", "" if report["goodput"] is None else f"{report['goodput']:.1%}"),
        ("saved", "nothing" if report["durable_step"] is None else f"step {report['durable_step']}"),
        ("if a node died", _at_risk(report)),
        ("if all died", f"{report['steps_lost_if_all_die']} step(s) lost"),
        ("draining", some_of(map(_short_id, report["draining"]))),
        ("kept out", some_of(map(_short_id, report["excluded"]))),
        ("event log", report["event_log"]),
    ]
    table([], [row for row in summary if row[1]])
    line("")
    headings = ["worker", "rank", "state", "phase", "node", "host", "pid", "microbatches", "compute", "wait", "marks"]
    table(headings, [_worker_row(worker) for worker in report["workers"]])


def _show_scaled(report: Report) -> None:
    line(f"job {report['job']} now wants {_bounds(report)} worker(s)")


def _show_drained(report: Report) -> None:
    leaving = f"worker(s) {some_of(report['workers'])} will leave" if report["workers"] else "it has no worker there"
    line(f"job {report['job']} is draining node {_short_id(report['node'])}: {leaving}")


def _show_page(report: Report) -> None:
    if report["unreadable_lines"]:
        line(f"{report['unreadable_lines']} line(s) of {report['event_log']} are torn or no event", "yellow")
    goodput = "" if report["goodput"] is None else f", goodput {report['goodput']:.1%}"
    faults = f"{sum(report['failures'].values())} failure(s), {report['redone_steps']} step(s) redone"
    line(f"step {report['step']}{goodput}, {faults}")
    line(f"wrote {report['page']}", "green")


def _bounds(report: Report) -> str:
    least, most = report["min_workers"], report["max_workers"]
    return str(most) if least == most else f"{least} to {most}"


def _stage(stage: Report) -> str:
    return f"layers {stage['layers'][0]}-{stage['layers'][1]} on worker(s) {some_of(stage['workers'])}"


def _at_risk(report: Report) -> str:
    methods = report.get("recovery_if_node_dies", {})
    if fatal := [node for node, method in methods.items() if method == "none"]:
        return f"with {some_of(map(_short_id, fatal))} the job stops, as no permitted source would be left"
    if inexact := {node: method for node, method in methods.items() if method != "exact"}:
        return f"an inexact recovery ({some_of(sorted({*inexact.values()}))}) with {some_of(map(_short_id, inexact))}"
    losses = {node: steps for node, steps in report["steps_lost_if_node_dies"].items() if steps}
    if not losses:
        return "no step lost"
    most = "at most " if report["mode"] == "restart" else ""
    return f"{most}{max(losses.values())} step(s) lost with {some_of(map(_short_id, losses))}"


def _worker_row(worker: Report) -> list[object]:
    marks = ["straggler"] if worker["straggler"] else []
    marks += [f"leaving: {worker['leaving']}"] if worker["leaving"] else []
    seconds = [f"{worker[key]:.3f} s" if worker[key] else "" for key in ("compute_seconds", "wait_seconds")]
    cells = [worker[key] for key in ("worker", "rank", "state", "phase")]
    cells += [_short_id(worker["node"] or ""), worker["host"], worker["pid"], worker["microbatches"] or None]
    return [*("" if cell is None else cell for cell in cells), *seconds, ", ".join(marks)]


def _short_id(node: str) -> str:
    return node[:_NODE_CHARACTERS]
