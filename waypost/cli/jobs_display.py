"""Prints reports on elastic jobs for people."""

from waypost.cli.display import line, short_json, table
from waypost.cli.reports import Report
from waypost.elastic.driver.progress import metrics_text
from waypost.errors import some_of

_NODE_CHARACTERS = 12
_VALUE_CHARACTERS = 400


def finished(report: Report) -> None:
    line(f"job {report['job']} finished at step {report['step']}; its event log is {report['event_log']}", "green")
    if report["value"] is not None:
        line(f"it returned {short_json(report['value'], _VALUE_CHARACTERS)}")


def status(report: Report) -> None:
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
        ("draining", some_of(map(_short, report["draining"]))),
        ("kept out", some_of(map(_short, report["excluded"]))),
        ("event log", report["event_log"]),
    ]
    table([], [row for row in summary if row[1]])
    line("")
    headings = ["worker", "rank", "state", "phase", "node", "host", "pid", "microbatches", "compute", "wait", "marks"]
    table(headings, [_row(worker) for worker in report["workers"]])


def scaled(report: Report) -> None:
    line(f"job {report['job']} now wants {_bounds(report)} worker(s)")


def drained(report: Report) -> None:
    leaving = f"worker(s) {some_of(report['workers'])} will leave" if report["workers"] else "it has no worker there"
    line(f"job {report['job']} is draining node {_short(report['node'])}: {leaving}")


def page_written(report: Report) -> None:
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
        return f"with {some_of(map(_short, fatal))} the job stops, as no permitted source would be left"
    if inexact := {node: method for node, method in methods.items() if method != "exact"}:
        return f"an inexact recovery ({some_of(sorted({*inexact.values()}))}) with {some_of(map(_short, inexact))}"
    losses = {node: steps for node, steps in report["steps_lost_if_node_dies"].items() if steps}
    if not losses:
        return "no step lost"
    most = "at most " if report["mode"] == "restart" else ""
    return f"{most}{max(losses.values())} step(s) lost with {some_of(map(_short, losses))}"


def _row(worker: Report) -> list[object]:
    marks = ["straggler"] if worker["straggler"] else []
    marks += [f"leaving: {worker['leaving']}"] if worker["leaving"] else []
    seconds = [f"{worker[key]:.3f} s" if worker[key] else "" for key in ("compute_seconds", "wait_seconds")]
    cells = [worker[key] for key in ("worker", "rank", "state", "phase")]
    cells += [_short(worker["node"] or ""), worker["host"], worker["pid"], worker["microbatches"] or None]
    return [*("" if cell is None else cell for cell in cells), *seconds, ", ".join(marks)]


def _short(node: str) -> str:
    return node[:_NODE_CHARACTERS]
