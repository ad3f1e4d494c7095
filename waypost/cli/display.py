"""Prints reports for people. Text from a checkpoint is shown literally, never as markup or control codes."""

import json
from collections.abc import Sequence
from typing import Any

import typer
from rich.filesize import decimal as size_of

from waypost.checkpoint.reports import ROOT
from waypost.cli.reports import Report
from waypost.elastic.report.bad_steps import summary_of
from waypost.errors import some_of
from waypost.redaction import safe_line as printable

_MAX_COLUMN = 100
_DRILL_ROWS, _GUARD_ROWS = 8, 5
_STATUS_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red", "skipped": None}

__all__ = ["printable", "size_of"]


def listing(report: Report) -> None:
    listed = sorted([*report["checkpoints"], *report["snapshots"]], key=lambda found: tuple(found["identity"].values()))
    if listed:
        line(f"run {listed[-1]['identity']['run']} at {report['root']}")
    else:
        line(f"no checkpoint yet at {report['root']}")
    rows = [
        (
            _step(found),
            found["identity"]["epoch"],
            found["identity"]["counter"],
            found.get("created", ""),
            _size(found) if "nbytes" in found else "",
            found["ranks"],
            _levels(found),
            _metrics(found) if "metrics" in found else "",
            _marks(found),
        )
        for found in listed
    ]
    table(["step", "epoch", "counter", "created", "size", "ranks", "levels", "metrics", "marks"], rows)
    for folder in report["unfinished"]:
        line(f"unfinished: {folder}", "yellow")
    _print_log_damage(report)


def contents(report: Report) -> None:
    summary = [("checkpoint", report["url"]), ("kind", report["format"]), ("step", _step(report))]
    summary += [("size", _size(report)), ("metrics", _metrics(report))]
    if report["identity"]:
        parent = report["lineage"]["parent"]
        summary += [
            ("identity", _identity(report["identity"])),
            ("parent", _identity(parent) if parent else "none"),
            ("created", report["created"]),
            ("ranks", report["ranks"]),
            ("NaN or Inf", ", ".join(report["non_finite"])),
            ("producer", ", ".join(f"{name} {version}" for name, version in report["producer"].items())),
            ("format", report["version"]),
        ]
    summary += _history(report["lineage"]["events"], report["bad_steps"])
    table([], [row for row in summary if row[1] != ""])
    tensors = [(t["name"], t["dtype"], t["shape"], size_of(t["nbytes"]), _notes(t)) for t in report["tensors"]]
    values = [(found["name"], short_json(found["value"]), _notes(found)) for found in report["values"]]
    if tensors:
        line("")
        table(["tensor", "dtype", "shape", "size", "notes"], tensors)
    if values:
        line("")
        table(["name", "value", "notes"], values)
    print_notes(report)
    _print_log_damage(report)


def _history(events: Sequence[Report], bad_steps: Report) -> list[tuple[str, str]]:
    """The rows for a lineage's inexact recoveries, and for what the guard has done."""
    rows = [("recovery", short_json(event)) for event in events if "guard" not in event]
    ranges = [_range(*steps) for steps in bad_steps["left_out"]]
    rows += [("bad steps", summary_of(bad_steps)), ("left out", f"step(s) {', '.join(ranges)}" * bool(ranges))]
    found = [event for event in events if "guard" in event]
    # The last few of each kind, since many vetoes come before a rollback.
    kinds = [event["guard"] for event in found]
    shown = [event for at, event in enumerate(found) if kinds[at:].count(kinds[at]) <= _GUARD_ROWS]
    if len(shown) < len(found):
        rows.append(("...", f"--json lists {len(found) - len(shown)} more event(s)"))
    for event in shown:
        facts = [_fact(name, value) for name, value in event.items() if name != "guard" and value not in ("", None)]
        rows.append((str(event["guard"]), ", ".join(facts)))
    return rows


def _fact(name: str, value: Any) -> str:
    match name, value:
        case "cause", _:
            return str(value)
        case "left_out", [int(start), int(stop)]:
            return f"left out {_range(start, stop)}"
    return f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"


def _range(start: int, stop: int) -> str:
    return str(start) if stop - start == 1 else f"{start} to {stop - 1}"


def findings(report: Report) -> None:
    for found in report["checkpoints"]:
        verdict, style = ("DAMAGED", "red") if found["damage"] else ("ok", "green")
        line(f"{verdict}: step {_step(found)}, {found['url']}", style)
        for message in found["damage"]:
            line(f"  {message}")
    _print_log_damage(report)


def pins(report: Report) -> None:
    for folder in report["folders"]:
        line(f"{'pinned' if report['pinned'] else 'unpinned'} step {report['step']}: {folder}")
    if not report["folders"]:
        line(f"step {report['step']} was not pinned")


def detached(report: Report) -> None:
    what = f"copied {size_of(report['nbytes'])} of shared files into" if report["copied"] else "nothing is missing from"
    line(f"step {_step(report)} stands alone: {what} {report['url']}")


def collected(report: Report) -> None:
    for found in report["removed"]:
        line(f"{'would remove' if report['dry_run'] else 'removed'} {_part(found)}")
    for found in report["kept"]:
        line(f"kept {_part(found)}: {found['why']}", "yellow")
    line(f"{size_of(report['nbytes'])} {'would be freed' if report['dry_run'] else 'freed'}")


def diagnosis(report: Report) -> None:
    width = max(len(found["check"]) for found in report["findings"])
    for found in report["findings"]:
        line(f"{found['status']:9}{found['check']:{width}}  {found['message']}", _STATUS_COLOURS[found["status"]])
        if found["fix"]:
            line(f"{'':{9 + width}}  fix: {found['fix']}")


def drill(report: Report) -> None:
    for text in report["output"]:
        line(f"| {text.expandtabs()}")
    line(f"{report['verdict']}: {report['summary']}", "green" if report["ok"] else "red")
    saved = [(_name_and_rank(found), found["what"]) for found in report["differences"]]
    unsaved = []
    for found in report["variables"]:
        fate = "is missing" if found["is_missing"] else "starts over" if found["starts_over"] else "differs"
        unsaved.append((_name_and_rank(found), found["kind"], found["where"], fate))
    _print_first_rows(["in the checkpoint", "first run and second"], saved)
    _print_first_rows(["not in the checkpoint", "type", "where", "after the restart"], unsaved)
    if saved or unsaved:
        line("")
    for text in report["advice"]:
        line(text)
    if report["ok"]:
        counts = "{checkpoints} checkpoint(s) of {names} name(s), and {variables} variable(s) outside them"
        line(f"compared after the restart: {counts.format(**report['compared'])}")
    for note in report["notes"]:
        line(f"note: {note}", "yellow")
    if report["folder"]:
        line(f"the runs are in {report['folder']}")


def _print_first_rows(headings: list[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        line("")
        table(headings, rows[:_DRILL_ROWS])
    if len(rows) > _DRILL_ROWS:
        line(f"and {len(rows) - _DRILL_ROWS} more")


def _name_and_rank(found: Report) -> str:
    return str(found["name"] if found["rank"] is None else f"{found['name']} (rank {found['rank']})")


def _size(found: Report) -> str:
    return size_of(found["nbytes"]) + (f" ({size_of(found['shared_bytes'])} shared)" if found["shared_bytes"] else "")


def _part(found: Report) -> str:
    if found["level"] == ROOT:
        return f"{found['path']}, which no checkpoint has ({size_of(found['nbytes'])})"
    what = f"step {_step(found)}, rank {found['rank']} of {found['root']}" if found["root"] else "an unfinished part"
    return f"{what} ({found['level']}, {size_of(found['nbytes'])})"


def _levels(found: Report) -> str:
    """The levels that hold a checkpoint, with a count where a level on this machine has only some ranks' parts."""
    ranks = found["ranks"]
    return ", ".join(level if n == ranks else f"{level} {n}/{ranks}" for level, n in found["levels"].items())


def _marks(found: Report) -> str:
    if "saved" in found:
        marks = {"not in the root" if found["saved"] else "snapshot": True}
    else:
        marks = {"pinned": found["pinned"], "damaged": found["damaged"]}
    marks |= {"NaN or Inf": not found["healthy"], "not resumed from": not found["current"]}
    return ", ".join(mark for mark, applies in marks.items() if applies)


def _print_log_damage(report: Report) -> None:
    for message in report["log_damage"]:
        line(f"log: {message}", "red")


def _step(found: Report) -> str:
    return "-" if found["step"] is None else str(found["step"])


def _identity(identity: Report) -> str:
    return f"run {identity['run']}, epoch {identity['epoch']}, counter {identity['counter']}"


def _metrics(found: Report) -> str:
    return " ".join(f"{name}={number:g}" for name, number in found["metrics"].items())


def _notes(entry: Report) -> str:
    notes = ["per rank"] if entry["per_rank"] else []
    if entry.get("alias_of") is not None:
        notes.append(f"alias of {entry['alias_of']}")
    return ", ".join(notes)


def short_json(value: Any, max_length: int = 100) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= max_length else text[: max_length - 3] + "..."


def print_notes(report: Report) -> None:
    for note in report["notes"]:
        line(f"note: {note}", "yellow")
    reasons: dict[str, list[str]] = {}
    for left in report["left_behind"]:
        reasons.setdefault(left["why"], []).append(left["name"])
    for why, names in reasons.items():
        line(f"left behind: {some_of(names)}: {why}", "yellow")


def line(text: str, colour: str | None = None) -> None:
    typer.secho(printable(text), fg=colour)


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print aligned columns. rich's tables would take a millisecond a row, and a checkpoint may have 50,000 tensors."""
    if not rows:
        return
    cells = [[printable(str(cell)) for cell in row] for row in ([headings, *rows] if headings else rows)]
    widths = [min(max(map(len, column)), _MAX_COLUMN) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    if headings:
        lines[0] = typer.style(lines[0], bold=True)
    typer.echo("\n".join(lines))
