"""Reports for people. Whatever comes from a checkpoint is shown as it is: never as markup, never as control codes."""

import json
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from waypost.cli.reports import Report

_VALUE_CHARACTERS = 100
# Wide enough that output for a pipe keeps each row on one line.
_PIPE_COLUMNS = 10_000


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def listing(report: Report) -> None:
    listed = sorted([*report["checkpoints"], *report["snapshots"]], key=lambda found: tuple(found["identity"].values()))
    if listed:
        _line(f"run {listed[-1]['identity']['run']} at {report['root']}")
    else:
        _line(f"no checkpoint yet at {report['root']}")
    rows = [
        (
            _step(found),
            found["identity"]["epoch"],
            found["identity"]["counter"],
            found.get("created", ""),
            decimal(found["nbytes"]) if "nbytes" in found else "",
            found["ranks"],
            _levels(found),
            _metrics(found) if "metrics" in found else "",
            _marks(found),
        )
        for found in listed
    ]
    _table(["step", "epoch", "counter", "created", "size", "ranks", "levels", "metrics", "marks"], rows)
    for folder in report["unfinished"]:
        _line(f"unfinished: {folder}", "yellow")
    _log_damage(report)


def contents(report: Report) -> None:
    parent = report["lineage"]["parent"]
    summary = [
        ("checkpoint", report["url"]),
        ("step", _step(report)),
        ("identity", _identity(report["identity"])),
        ("parent", _identity(parent) if parent else "none"),
        *(("recovery", _value(event)) for event in report["lineage"]["events"]),
        ("created", report["created"]),
        ("size", decimal(report["nbytes"])),
        ("ranks", report["ranks"]),
        ("metrics", _metrics(report)),
        ("NaN or Inf", ", ".join(report["non_finite"])),
        ("producer", ", ".join(f"{name} {version}" for name, version in report["producer"].items())),
        ("format", report["version"]),
    ]
    _table([], [row for row in summary if row[1] != ""])
    tensors = [(t["name"], t["dtype"], t["shape"], decimal(t["nbytes"]), _notes(t)) for t in report["tensors"]]
    values = [(found["name"], _value(found["value"]), _notes(found)) for found in report["values"]]
    if tensors:
        _line("")
        _table(["tensor", "dtype", "shape", "size", "notes"], tensors)
    if values:
        _line("")
        _table(["name", "value", "notes"], values)
    _log_damage(report)


def findings(report: Report) -> None:
    for found in report["checkpoints"]:
        verdict, style = ("DAMAGED", "red") if found["damage"] else ("ok", "green")
        _line(f"{verdict}: step {_step(found)}, {found['url']}", style)
        for message in found["damage"]:
            _line(f"  {message}")
    _log_damage(report)


def pins(report: Report) -> None:
    for folder in report["folders"]:
        _line(f"{'pinned' if report['pinned'] else 'unpinned'} step {report['step']}: {folder}")
    if not report["folders"]:
        _line(f"step {report['step']} was not pinned")


def collected(report: Report) -> None:
    for found in report["removed"]:
        _line(f"{'would remove' if report['dry_run'] else 'removed'} {_segment(found)}")
    for found in report["kept"]:
        _line(f"kept {_segment(found)}: {found['why']}", "yellow")
    _line(f"{decimal(report['nbytes'])} {'would be freed' if report['dry_run'] else 'freed'}")


def _segment(found: Report) -> str:
    what = f"step {_step(found)}, rank {found['rank']} of {found['root']}" if found["root"] else "an unfinished part"
    return f"{what} ({found['level']}, {decimal(found['nbytes'])})"


def _levels(found: Report) -> str:
    """A level that has only some ranks' parts on this machine says how many."""
    ranks = found["ranks"]
    return ", ".join(level if n == ranks else f"{level} {n}/{ranks}" for level, n in found["levels"].items())


def _marks(found: Report) -> str:
    if "saved" in found:
        return "not in the root" if found["saved"] else "snapshot"
    marks = {"pinned": found["pinned"], "damaged": found["damaged"], "NaN or Inf": not found["healthy"]}
    return ", ".join(mark for mark, applies in marks.items() if applies)


def _log_damage(report: Report) -> None:
    for message in report["log_damage"]:
        _line(f"log: {message}", "red")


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


def _value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _VALUE_CHARACTERS else text[: _VALUE_CHARACTERS - 3] + "..."


def _line(text: str, style: str = "") -> None:
    Console().print(Text(printable(text), style), soft_wrap=True)


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if not rows:
        return
    table, console = Table(box=None, pad_edge=False, show_header=bool(headings)), Console()
    for heading in headings or [""] * len(rows[0]):
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    if not console.is_terminal:
        console.width = _PIPE_COLUMNS
    console.print(table)
