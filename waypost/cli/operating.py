"""The commands that query or steer a running elastic job, from its machine or any that reaches its cluster."""

import sys
import time
from contextlib import suppress
from typing import Annotated, Any

import typer

from waypost.cli.common import AsJson, failing_in_one_line, print_report
from waypost.cli.display import line, printable, table
from waypost.cli.reports import Report
from waypost.elastic.driver.event_log import metrics_text
from waypost.elastic.report.bad_steps import summary_of
from waypost.errors import NotFoundError, PeerError, some_of
from waypost.runtime.deadlines import checked_timeout

ANSWER_SECONDS, _SAVE_SECONDS = 30.0, 600.0
_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[2J\x1b[H"
_NODE_CHARACTERS = 12
_ADDRESS_HELP = "Ray's head, its dashboard's URL, or auto. By default this machine's jobs, and those at RAY_ADDRESS."

JobName = Annotated[str | None, typer.Option("--job", metavar="NAME", help="Which job, if several are running.")]
Address = Annotated[str | None, typer.Option(metavar="HOST:PORT|URL", help=_ADDRESS_HELP)]
Timeout = Annotated[float, typer.Option(help="Give up if the job has not answered in this many seconds.")]
SaveTimeout = Annotated[float, typer.Option(help="Wait no longer than this many seconds. The order stands.")]
Node = Annotated[str, typer.Argument(metavar="NODE", help="A host name, an address, or the start of a node's id.")]


def status(
    job: JobName = None,
    address: Address = None,
    watch: Annotated[bool, typer.Option("--watch", help="Again every second, until the job ends.")] = False,
    as_json: AsJson = False,
    timeout: Timeout = ANSWER_SECONDS,
) -> None:
    """Show a running job's workers, step and goodput, and what would be lost if a node died now."""
    with failing_in_one_line():
        from waypost.elastic.protocol.questions import AskStatus

        report: Report | None = _ask(job, address, AskStatus(), timeout)
        while report is not None:
            if watch and not as_json:
                print(_CLEAR_SCREEN if sys.stdout.isatty() else "")
            print_report(report, _show_status, as_json)
            report = _next_status(report["job"], address, timeout) if watch else None


def scale(
    workers: Annotated[str, typer.Argument(metavar="N|MIN:MAX", help="The most workers, or the least and the most.")],
    job: JobName = None,
    address: Address = None,
    as_json: AsJson = False,
    timeout: Timeout = ANSWER_SECONDS,
) -> None:
    """Change how many workers a running job has. No step is lost."""
    with failing_in_one_line():
        from waypost.elastic.driver.arguments import bounds_of
        from waypost.elastic.protocol.questions import AskScale

        least, most = bounds_of(workers)
        answer = _ask(job, address, AskScale(most, least if ":" in workers else None), timeout)
        print_report(answer, _show_scaled, as_json)


def drain(
    node: Node, job: JobName = None, address: Address = None, as_json: AsJson = False, timeout: Timeout = ANSWER_SECONDS
) -> None:
    """Move a running job off a node at the next step boundary, and keep it off."""
    with failing_in_one_line():
        from waypost.elastic.protocol.questions import AskDrain

        print_report(_ask(job, address, AskDrain(printable(node)[:1000]), timeout), _show_drained, as_json)


def undrain(
    node: Node, job: JobName = None, address: Address = None, as_json: AsJson = False, timeout: Timeout = ANSWER_SECONDS
) -> None:
    """Let a running job use a node again that was drained, or is kept out for its failures."""
    with failing_in_one_line():
        from waypost.elastic.protocol.questions import AskUndrain

        print_report(_ask(job, address, AskUndrain(printable(node)[:1000]), timeout), _show_undrained, as_json)


def save(
    job: JobName = None, address: Address = None, as_json: AsJson = False, timeout: SaveTimeout = _SAVE_SECONDS
) -> None:
    """Have a running job save at its next step boundary, and wait until the root has that step."""
    with failing_in_one_line():
        from waypost.elastic.protocol.questions import AskSave

        print_report(_ask(job, address, AskSave(timeout), timeout), _show_saved, as_json)


def stop(
    job: JobName = None, address: Address = None, as_json: AsJson = False, timeout: SaveTimeout = _SAVE_SECONDS
) -> None:
    """Have a running job save at its next step boundary and end, and wait for that. The same `run` resumes it."""
    with failing_in_one_line():
        from waypost.elastic.protocol.questions import AskStop

        print_report(_ask(job, address, AskStop(timeout), timeout), _show_stopped, as_json)


def _ask(job: str | None, address: str | None, question: Any, timeout: float) -> Report:
    from waypost.elastic.driver import finding

    return finding.ask(job, address, question, checked_timeout(timeout))


def _next_status(job: str, address: str | None, timeout: float) -> Report | None:
    """Wait for `--watch`'s interval and ask for the status again. None once the job has ended."""
    from waypost.elastic.protocol.questions import AskStatus

    try:
        # A job that is ending is listed for a while after it has stopped answering.
        for _ in range(max(round(timeout / _WATCH_SECONDS), 1)):
            time.sleep(_WATCH_SECONDS)
            began = time.monotonic()
            with suppress(PeerError):
                return _ask(job, address, AskStatus(), timeout)
            if time.monotonic() - began > timeout / 2:
                break
        return _ask(job, address, AskStatus(), timeout)
    except NotFoundError:
        typer.echo(f"job {job} has ended", err=True)
        return None


def _show_status(report: Report) -> None:
    pace = f", {report['step_seconds']:.3g} s each" if report["step_seconds"] else ""
    age = "" if report["last_step_age_seconds"] is None else f", the last {report['last_step_age_seconds']:.1f} s ago"
    silent = [worker["worker"] for worker in report["workers"] if worker["silent_seconds"]]
    late = [worker["worker"] for worker in report["workers"] if worker["state"] == "late"]
    summary = [
        ("job", f"{report['job']} ({report['mode']} mode): {report['state']}"),
        ("workers", f"{report['world_size']} training, {_bounds(report)} wanted"),
        ("silent", f"worker(s) {some_of(silent)}" * bool(silent)),
        ("late", f"worker(s) {some_of(late)}; the others go on meanwhile" * bool(late)),
        *((f"stage {number}", _stage(stage)) for number, stage in enumerate(report.get("stages", ()))),
        *((f"replica {one['replica']}", f"worker(s) {some_of(one['workers'])}") for one in report.get("replicas", ())),
        ("step", f"{report['step']}{pace}{age}"),
        ("metrics", metrics_text(report["metrics"])),
        ("goodput", "" if report["goodput"] is None else f"{report['goodput']:.1%}"),
        *_bad_steps(report["bad_steps"]),
        ("snapshot", _step(report["snapshot_step"], "none") if "snapshot_step" in report else ""),
        ("saved", _step(report["durable_step"], "nothing")),
        (
            "if a worker died",
            _lost(report["steps_lost_if_worker_dies"]) if "steps_lost_if_worker_dies" in report else "",
        ),
        ("if a node died", _at_risk(report)),
        ("if all died", _lost(report["steps_lost_if_all_die"]) + _fails(report)),
        ("if the driver died", "the same, since the workers have nowhere to save" * bool(_fails(report))),
        ("draining", some_of(map(_short_id, report["draining"]))),
        ("kept out", some_of(map(_short_id, report["excluded"]))),
        ("event log", report["event_log"]),
    ]
    table([], [row for row in summary if row[1]])
    line("")
    headings = ["worker", "rank", "state", "phase", "node", "host", "pid", "microbatches", "compute", "wait", "marks"]
    at_fault = {one["worker"] for one in report["bad_steps"]["workers_at_fault"]}
    table(headings, [_worker_row(worker, worker["worker"] in at_fault) for worker in report["workers"]])


def _bad_steps(found: Report) -> list[tuple[str, str]]:
    last, at_fault = found["last"], found["workers_at_fault"]
    return [
        ("bad steps", summary_of(found)),
        ("last bad step", f"{last['event']} at step {last['step']}: {last['message']}" if last else ""),
        ("at fault", some_of([f"worker {one['worker']} ({one['faults']} time(s))" for one in at_fault])),
        ("audits", f"{found['audits']} passed" * bool(found["audits"])),
    ]


def _show_scaled(report: Report) -> None:
    line(f"job {report['job']} now wants {_bounds(report)} worker(s)")


def _show_drained(report: Report) -> None:
    leaving = f"worker(s) {some_of(report['workers'])} will leave" if report["workers"] else "it has no worker there"
    line(f"job {report['job']} is draining node {_short_id(report['node'])}: {leaving}")


def _show_undrained(report: Report) -> None:
    line(f"job {report['job']} may use node {_short_id(report['node'])} again")


def _show_saved(report: Report) -> None:
    line(f"job {report['job']} has saved step {report['durable_step']}", "green")


def _show_stopped(report: Report) -> None:
    ending, saved = f"job {report['job']} has {report['outcome']} at step {report['step']}", report["durable_step"]
    line(f"{ending}; {_step(saved, 'nothing')} is saved", "yellow" if saved is None else "green")


def _step(step: int | None, if_none: str) -> str:
    return if_none if step is None else f"step {step}"


def _bounds(report: Report) -> str:
    least, most = report["min_workers"], report["max_workers"]
    return str(most) if least == most else f"{least} to {most}"


def _stage(stage: Report) -> str:
    return f"layers {stage['layers'][0]}-{stage['layers'][1]} on worker(s) {some_of(stage['workers'])}"


def _lost(steps: int | None) -> str:
    if steps is None:
        return "unknown, as the program has named no step to a Checkpointer"
    return f"{steps} step(s) lost" if steps else "no step lost"


def _fails(report: Report) -> str:
    is_fatal = report["step"] and not report["has_root"] and report["durable_step"] is None
    return ", and the job fails, as it has no checkpoint=" if is_fatal else ""


def _at_risk(report: Report) -> str:
    methods, by_node = report.get("recovery_if_node_dies", {}), report["steps_lost_if_node_dies"]
    if None in by_node.values():
        return _lost(None)
    parts = []
    if fatal := [node for node, method in methods.items() if method == "none"]:
        parts.append(f"with {some_of(map(_short_id, fatal))} the job stops, as no permitted source would be left")
    if inexact := {node: method for node, method in methods.items() if method not in ("exact", "none")}:
        kinds = some_of(sorted({*inexact.values()}))
        parts.append(f"an inexact recovery ({kinds}) with {some_of(map(_short_id, inexact))}")
    if losses := {node: steps for node, steps in by_node.items() if steps and node not in fatal}:
        most = "up to " * (len({*losses.values()}) > 1)
        parts.append(f"{most}{_lost(max(losses.values()))} with {some_of(map(_short_id, losses))}")
    return "; ".join(parts) or _lost(0)


def _worker_row(worker: Report, is_at_fault: bool) -> list[object]:
    marks = [f"silent for {worker['silent_seconds']:.0f} s"] if worker["silent_seconds"] else []
    marks += ["straggler"] if worker["straggler"] else []
    marks += ["at fault"] if is_at_fault else []
    marks += [f"leaving: {worker['leaving']}"] if worker["leaving"] else []
    seconds = [f"{worker[key]:.3f} s" if worker[key] else "" for key in ("compute_seconds", "wait_seconds")]
    cells = [worker[key] for key in ("worker", "rank", "state", "phase")]
    cells += [_short_id(worker["node"] or ""), worker["host"], worker["pid"], worker["microbatches"] or None]
    return [*("" if cell is None else cell for cell in cells), *seconds, ", ".join(marks)]


def _short_id(node: str) -> str:
    return node[:_NODE_CHARACTERS]
