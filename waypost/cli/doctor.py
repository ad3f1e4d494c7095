"""`waypost doctor`."""

from typing import Annotated

import typer

from waypost.checkpoint import options
from waypost.checkpoint.options import DEFAULT_FOLDER
from waypost.cli import display
from waypost.cli.common import AsJson, Timeout, cleaning_up_on_signals, failing_in_one_line, print_report
from waypost.cli.reports import Report
from waypost.reshard.files.inputs import byte_count
from waypost.runtime.deadlines import checked_timeout

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red", "skipped": None}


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
        from waypost.doctor.examination import examine
        from waypost.doctor.findings import Job

        job = Job(
            root=root,
            nbytes=None if size is None else byte_count(size, "--size"),
            nodes=nodes,
            keep=keep,
            grace=options.seconds("--grace", grace),
            staging_dir=options.folder("--staging-dir", staging_dir),
            local_dir=None if local_dir is None else options.folder("--local-dir", local_dir),
            single_writer=single_writer,
        )
        report = examine(job, byte_count(sample, "--sample"), checked_timeout(timeout))
        print_report(report, _show, as_json)
    raise typer.Exit(0 if report["ok"] else 1)


def _show(report: Report) -> None:
    width = max(len(found["check"]) for found in report["findings"])
    for found in report["findings"]:
        display.line(f"{found['status']:9}{found['check']:{width}}  {found['message']}", _COLOURS[found["status"]])
        if found["fix"]:
            display.line(f"{'':{9 + width}}  fix: {found['fix']}")
