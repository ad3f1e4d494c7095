"""The command that turns an elastic job's event log into a page."""

import os
from pathlib import Path
from typing import Annotated

import typer

from waypost.cli import display
from waypost.cli.common import AsJson, failing_in_one_line, print_report
from waypost.cli.reports import Report
from waypost.errors import NotFoundError, UsageError, some_of
from waypost.universal_format.storage import local_path

_PAGE = Path("waypost-report.html")
_RUN = "A job's name, folder or event log, or the root that jobs saved to. By default, the newest job."


def report(
    job: Annotated[str | None, typer.Argument(metavar="[RUN]", help=_RUN)] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where the page goes.")] = _PAGE,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="What to plot in place of the loss.")] = None,
    run: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only this of the log's runs, from 1.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write one HTML page on an elastic job: its loss, workers, failures and checkpoints, and where the time went."""
    with failing_in_one_line():
        from waypost.elastic.driver.event_log import finite
        from waypost.elastic.report import page, reading

        local_path("--output", output, "file")
        page.check_can_draw()
        stretches = reading.find_log(job)
        log = stretches[-1].path
        output = output / _PAGE if os.path.isdir(output) else output
        if os.path.exists(output) and any(output.samefile(stretch.path) for stretch in stretches):
            raise UsageError(f"{output} is the event log; give --output another file")
        timeline = reading.read_log(stretches, metric or "loss", run)
        if metric and not timeline.curves:
            known = some_of(sorted(timeline.metric_names)) or "none"
            raise NotFoundError(f"{log} has no metric {metric!r}; it has {known}")
        page.write_page(timeline, output)
        places = {"page": str(output.absolute()), "event_log": str(log), "unreadable_lines": timeline.unreadable}
        print_report(finite(timeline.figures.record()) | places, _show, as_json)


def _show(report: Report) -> None:
    if report["unreadable_lines"]:
        display.line(f"{report['unreadable_lines']} line(s) of {report['event_log']} are torn or no event", "yellow")
    goodput = "" if report["goodput"] is None else f", goodput {report['goodput']:.1%}"
    faults = f"{sum(report['failures'].values())} failure(s), {report['redone_steps']} step(s) redone"
    display.line(f"step {report['step']}{goodput}, {faults}")
    display.line(f"wrote {report['page']}", "green")
