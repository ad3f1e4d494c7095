"""Printing the reports of `convert`, `diff` and `spec` as text."""

import re
import sys

from waypost.cli.display import line, notes_of, printable, size_of, table
from waypost.cli.reports import Report
from waypost.errors import some_of

_NUMBER = re.compile(r"(?<![^./#])\d+(?![^./])")


def conversion(report: Report) -> None:
    dry_run, tensors = report["dry_run"], report["tensors"]
    line(f"from {report['source']} ({report['source_format']})")
    if dry_run:
        rows = [(t["name"], t["dtype"], list(t["shape"]), size_of(t["nbytes"]), _origin(t)) for t in tensors]
        table(["tensor", "dtype", "shape", "size", "from"], rows)
        table(["file", "size"], [(path, size_of(nbytes)) for path, nbytes in report["files"].items()])
    else:
        table(["tensors", "count", "dtype", "shape", "size"], _folded(tensors))
    notes_of(report)
    counts = f"{len(tensors)} tensors and {len(report['values'])} values, {size_of(report['nbytes'])}"
    where = f"{report['target']} ({report['target_format']})"
    if dry_run:
        line(f"would write {counts} ({report['nbytes']} bytes), to {where}")
        return
    earlier = f"; an earlier run had written {size_of(report['resumed_bytes'])}" if report["resumed_bytes"] else ""
    rest = "" if report["left_behind"] else "; nothing is left behind"
    line(f"wrote {counts}, to {where} in {report['seconds']:.1f} s{earlier}{rest}", "green")


def comparison(report: Report) -> None:
    for side in "ab":
        line(f"{side.upper()}: {report[side]['url']} ({report[side]['format']})")
        for note in report[side]["notes"]:
            line(f"note: {note}", "yellow")
    rows = [(found["name"], found["what"]) for found in report["differences"]]
    table([], rows + [(name, f"only in {side.upper()}") for side in "ab" for name in report[side]["only"]])
    if report["unpaired_values"]:
        line(f"plain values that only one has: {some_of(report['unpaired_values'])}")
    for left in report["left_behind"]:
        line(f"not compared: {left['name']}: {left['why']}", "yellow")
    counts = [f"{report['identical']} identical"]
    counts += [f"{report['within_tolerance']} within the tolerance"] if report["within_tolerance"] else []
    counts += [f"{len(rows)} different"] if rows else []
    counts += [f"{len(report[side]['only'])} only in {side.upper()}" for side in "ab" if report[side]["only"]]
    line(f"{'same' if report['same'] else 'DIFFERENT'}: {', '.join(counts)}", "green" if report["same"] else "red")


def specs(report: Report) -> None:
    table([], [(found["name"], found["about"]) for found in report["specs"]])


def spec_text(report: Report) -> None:
    sys.stdout.write("".join(f"{printable(text)}\n" for text in report["text"].removesuffix("\n").split("\n")))


def spec_check(report: Report) -> None:
    ranks = f", ranks {' x '.join(report['ranks'])}" if report["ranks"] else ""
    line(f"ok: {report['name']} has {report['rules']} rule(s){ranks}", "green")
    if tried := report["checkpoint"]:
        line(f"ok: {tried['url']} fits its {tried['side']} side, and is {tried['tensors']} whole tensors", "green")


def _origin(tensor: Report) -> str:
    return f"tied to {tensor['alias_of']}" if tensor["alias_of"] else some_of(tensor["sources"], 2)


def _folded(tensors: list[Report]) -> list[tuple[object, ...]]:
    """One row for the tensors that differ only in their layer's or expert's number."""
    kinds: dict[tuple[str, str, tuple[int, ...], bool], list[Report]] = {}
    for found in tensors:
        key = _NUMBER.sub("*", found["name"]), found["dtype"], tuple(found["shape"]), bool(found["alias_of"])
        kinds.setdefault(key, []).append(found)
    return [
        (
            name if len(alike) > 1 else alike[0]["name"],
            len(alike),
            dtype,
            list(shape),
            "tied" if tied else size_of(sum(found["nbytes"] for found in alike)),
        )
        for (name, dtype, shape, tied), alike in kinds.items()
    ]
