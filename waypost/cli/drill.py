"""`waypost drill`."""

import math
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from waypost.cli import display
from waypost.cli.common import AsJson, cleaning_up_on_signals, failing_in_one_line, print_report
from waypost.cli.reports import Report
from waypost.errors import UsageError
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, checked_timeout

_ROWS = 8


def drill(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What starts the training script.")],
    checkpoints: Annotated[int, typer.Option(min=2, help="Stop each run after so many saves and snapshots.")] = 6,
    kill_after: Annotated[int | None, typer.Option(min=1, help="Kill it after so many; by default, half.")] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="A name not to compare. It can be repeated.")
    ] = None,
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
        plan = verdict.DrillOptions(
            command=command,
            checkpoints=checkpoints,
            kill_after=kill_after,
            ignore=ignore or (),
            tolerance=Tolerance(atol, rtol) if atol or rtol else None,
            timeout=checked_timeout(timeout),
            scratch=scratch,
            keep_files=keep_files,
        )
        report = verdict.drill(plan, _tell)
        print_report(report, _show, as_json)
    raise typer.Exit(0 if report["ok"] else 1)


def _tell(text: str) -> None:
    if sys.stderr.isatty():
        typer.echo(f"waypost: {text}", err=True)


def _show(report: Report) -> None:
    for text in report["output"]:
        display.line(f"| {text.expandtabs()}")
    display.line(f"{report['verdict']}: {report['summary']}", "green" if report["ok"] else "red")
    saved = [(_name(found), found["what"]) for found in report["differences"]]
    unsaved = [(_name(found), found["kind"], found["where"], _fate(found)) for found in report["variables"]]
    _table(["in the checkpoint", "first run and second"], saved)
    _table(["not in the checkpoint", "type", "where", "after the restart"], unsaved)
    if saved or unsaved:
        display.line("")
    for text in report["advice"]:
        display.line(text)
    if report["ok"]:
        counts = "{checkpoints} checkpoint(s) of {names} name(s), and {variables} variable(s) outside them"
        display.line(f"compared after the restart: {counts.format(**report['compared'])}")
    for note in report["notes"]:
        display.line(f"note: {note}", "yellow")
    if report["folder"]:
        display.line(f"the runs are in {report['folder']}")


def _table(headings: list[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        display.line("")
        display.table(headings, rows[:_ROWS])
    if len(rows) > _ROWS:
        display.line(f"and {len(rows) - _ROWS} more")


def _fate(found: Report) -> str:
    return "is missing" if found["is_missing"] else "starts over" if found["starts_over"] else "differs"


def _name(found: Report) -> str:
    return str(found["name"] if found["rank"] is None else f"{found['name']} (rank {found['rank']})")
