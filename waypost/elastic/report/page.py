"""The report as one HTML file, with no script and nothing to fetch."""

import html
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from waypost.elastic.protocol.config import RESTART
from waypost.elastic.report import figures
from waypost.elastic.report.bad_steps import details_of, summary_of
from waypost.elastic.report.entries import Entry
from waypost.elastic.report.style import USE_COLOURS, duration, moment, name_of, shown
from waypost.elastic.report.timeline import MAX_FINDINGS, MAX_NOTES, Timeline, WorkerLane
from waypost.errors import StorageError, UsageError, some_of

_MAX_ROWS = 100
_MAX_TRACE_LINES = 60
_MEANINGS = {
    figures.TRAINING: "steps that were done for the first time",
    figures.STALL: "saves and snapshots held the loop",
    figures.REDONE: "steps that were done again after going back",
    figures.BAD_STEPS: "steps that were vetoed, skipped or later left out",
    figures.RECOVERY: "from the last step before a failure or a rollback until training went on",
    figures.RESCALING: "planned changes of workers, and waiting for enough of them",
    figures.START_UP: "before a run's first step",
    figures.ENDING: "after a run's last step",
}
_TILES_IF_ANY = {
    "inexact_recoveries": "Inexact",
    "late_workers": "Late workers",
    "vetoed_steps": "Vetoed",
    "skipped_steps": "Skipped",
    "rollbacks": "Rollbacks",
    "left_out_steps": "Steps left out",
    "worker_faults": "Worker faults",
    "failed_audits": "Failed audits",
}
_SOURCES = {figures.LIVE: "live workers"}  # where the page names a source otherwise than the log
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_CSS = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1f2933; background: #fff; max-width: 1100px; margin: 0 auto;
       padding: 16px 24px 48px }
h1 { font-size: 24px; margin: 0; overflow-wrap: anywhere } h2 { font-size: 17px; margin: 28px 0 8px }
p { margin: 4px 0; color: #52606d; overflow-wrap: anywhere }
dl { display: flex; flex-wrap: wrap; gap: 8px; margin: 14px 0 }
dl div { flex: 1 0 96px; padding: 8px 12px; background: #f3f5f7; border-radius: 6px }
dt { color: #52606d; font-size: 12px } dd { margin: 0; font-size: 20px; font-weight: 600; white-space: nowrap }
.wide { overflow-x: auto } svg { width: 100%; min-width: 720px; height: auto }
.bar { display: flex; height: 22px; margin-bottom: 8px }
.key { display: inline-block; width: 10px; height: 10px; margin-right: 6px }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 3px 16px 3px 0; border-bottom: 1px solid #e4e7eb;
         white-space: nowrap }
th { color: #52606d; font-weight: 500 }
td:last-child { width: 100%; min-width: 12em; white-space: normal; overflow-wrap: anywhere }
pre { white-space: pre-wrap; font-size: 12px; margin: 4px 0 } summary { cursor: pointer }
"""


class _Markup(str):
    """HTML that this module has made. Any other string is text, and is escaped."""


def check_can_draw() -> None:
    if find_spec("matplotlib") is None:
        raise UsageError("a report needs matplotlib; install waypost with its report extra, waypost[report]")


def write_page(timeline: Timeline, path: Path) -> None:
    page = _page_of(timeline)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None


def _page_of(timeline: Timeline) -> str:
    check_can_draw()
    from waypost.elastic.report.charts import draw

    record = timeline.figures.record()
    title = f"Job {record['job']}" if record["job"] else "A job"
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">',
        f"{_tag('title', f'{title} - waypost')}<style>{_CSS}</style></head><body>{_tag('h1', title)}",
        *(_tag("p", line) for line in _preface(timeline, record)),
        _tiles(record),
        f'<div class="wide" role="img" aria-label="The job over time">{draw(timeline)}</div>',
        *_time(record),
        *_bad_steps(timeline, record),
        *_gaps(timeline),
        *_checkpoints(record),
        *_stragglers(timeline),
        *_runs(timeline),
        *_notes(timeline),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _preface(timeline: Timeline, record: dict[str, Any]) -> Iterable[str]:
    last, is_pipeline = timeline.runs[-1], any(lane.stage is not None for lane in timeline.lanes)
    kind = "A pipeline" if is_pipeline else "A program in restart mode" if record["mode"] == RESTART else "A loop"
    kind += " over sharded replicas" * any(lane.replica is not None for lane in timeline.lanes)
    end = f"{last.outcome} at step {last.step:,}" if last.outcome else "is still running, or its driver was killed"
    yield f"{kind}, started on {_date(timeline.runs[0].wall)}. It {end}{f': {last.error}' if last.error else '.'}"
    if at_fault := [_fault_of(timeline, lane) for lane in timeline.lanes if lane.faults]:
        yield f"Wrong results came from {some_of(at_fault)}. Check that hardware."
    if not timeline.curves:
        how = "metrics= of save and snapshot" if record["mode"] == RESTART else "step.record()"
        others = f", or choose among {some_of(sorted(timeline.metric_names))} with --metric"
        yield f"No {timeline.metric} was recorded. Give it to {how}{others * bool(timeline.metric_names)}."
    if timeline.unreadable:
        yield f"{timeline.unreadable:,} line(s) of the log are torn or hold no event, and are left out."


def _fault_of(timeline: Timeline, lane: WorkerLane) -> str:
    host = f" on {shown(lane.host, 64)}" * bool(lane.host)
    return f"{name_of(lane, len(timeline.runs))}{host} ({len(lane.faults):,} time(s))"


def _tiles(record: dict[str, Any]) -> str:
    tiles = {
        "Step": f"{record['step']:,}",
        "Running time": duration(sum(record["seconds"].values())),
        "Goodput": "none" if record["goodput"] is None else f"{record['goodput']:.1%}",
        "Failures": f"{sum(record['failures'].values()):,}",
        "Recoveries": f"{record['recoveries']:,}",
        "Rescales": f"{record['rescales']:,}",
        "Steps redone": f"{record['redone_steps']:,}",
        **{title: f"{record[name]:,}" for name, title in _TILES_IF_ANY.items() if record[name]},
    }
    return _tag("dl", *(_tag("div", _tag("dt", name), _tag("dd", value)) for name, value in tiles.items()))


def _time(record: dict[str, Any]) -> Iterable[str]:
    total, bar, rows = sum(record["seconds"].values()) or 1.0, "", []
    for use, seconds in record["seconds"].items():
        colour, share = f"background: {USE_COLOURS[use]}", seconds / total
        bar += f'<div title="{use}" style="{colour}; width: {share:.3%}"></div>'
        key = _Markup(f'<span class="key" style="{colour}"></span>{use}')
        rows.append((key, duration(seconds), f"{share:.1%}", _MEANINGS[use]))
    yield f'<h2>Where the time went</h2><div class="bar">{bar}</div>'
    yield _table(["use", "time", "share", "meaning"], rows)


def _bad_steps(timeline: Timeline, record: dict[str, Any]) -> Iterable[str]:
    findings = sorted((one for kept in timeline.findings.values() for one in kept), key=lambda one: one[0])
    rows = [
        (moment(time), entry.step, entry.event, "" if entry.worker is None else entry.worker, details_of(entry))
        for time, entry in findings
    ]
    if rows or record["audits"]:
        yield _tag("h2", "Bad steps")
        audits = f" {record['audits']:,} audit(s) passed." * bool(record["audits"])
        yield _tag("p", f"{summary_of(record) or 'None was found'}.{audits}")
    if len(rows) < sum(map(len, timeline.finding_times.values())):
        yield _tag("p", f"The last {MAX_FINDINGS} of each kind.")
    if rows:
        yield _table(["at", "step", "event", "worker", "message"], rows)


def _gaps(timeline: Timeline) -> Iterable[str]:
    gaps = [gap for gap in timeline.gaps if gap.use == figures.RECOVERY]
    longest = sorted(gaps, key=lambda gap: gap.began - (gap.ended or 0))[:_MAX_ROWS]
    rows = []
    for gap in sorted(longest, key=lambda gap: gap.began):
        took = duration((gap.ended or gap.began) - gap.began) + ("" if gap.is_over else ", to the run's end")
        sources = ", ".join(sorted(_SOURCES.get(one, one) for one in gap.sources)) or "the survivors" * gap.is_over
        rows.append((moment(gap.began), gap.step, took, gap.steps_lost, sources, gap.cause))
    yield _tag("h2", "Recoveries")
    if len(gaps) > len(rows):
        yield _tag("p", f"The {len(rows)} longest of {len(gaps):,}.")
    yield _table(["at", "step", "took", "steps lost", "state from", "cause"], rows, "None was needed.")


def _checkpoints(record: dict[str, Any]) -> Iterable[str]:
    yield _tag("h2", "Checkpoints")
    saved = "Nothing is saved" if record["saved_step"] is None else f"Step {record['saved_step']:,} is saved"
    saves = f"{record['saves']:,} save(s) were committed and {record['failed_saves']:,} failed"
    snapshots = f"{record['snapshots']:,} snapshot(s) were taken and {record['skipped_snapshots']:,} skipped"
    yield _tag("p", f"{saved}. {saves}; {snapshots}.")
    rows = [(_SOURCES.get(at, at), record["checkpoints"].get(at, ""), n) for at, n in record["restores"].items()]
    yield _table(["level", "checkpoints", "restores"], rows)


def _stragglers(timeline: Timeline) -> Iterable[str]:
    rows = []
    for found in timeline.stragglers[-_MAX_ROWS:]:
        name, host = name_of(found.lane, len(timeline.runs)), shown(found.lane.host, 64)
        lasted = duration((found.ended or found.began) - found.began)
        rows.append((name, host, found.step, f"{found.ratio:.1f} times", lasted, found.outcome))
    yield _tag("h2", "Stragglers")
    yield from _of_how_many(len(rows), len(timeline.stragglers))
    none = "They are not looked for in restart mode." if timeline.figures.mode == RESTART else "None was found."
    yield _table(["worker", "host", "from step", "slower by", "for", "then"], rows, none)


def _runs(timeline: Timeline) -> Iterable[str]:
    rows = []
    for number, run in enumerate(timeline.runs, 1):
        steps = "none" if run.first_step is None else f"{run.first_step:,} to {run.step:,}"
        outcome = ": ".join(filter(None, (run.outcome or "no end is logged", run.error)))
        rows.append((number, shown(run.job, 100), _date(run.wall), duration(run.ended - run.began), steps, outcome))
    if len(rows) > 1:
        yield _tag("h2", "Runs")
        yield from _of_how_many(_MAX_ROWS, len(rows))
        yield _table(["run", "job", "started", "took", "steps", "outcome"], rows[-_MAX_ROWS:])


def _notes(timeline: Timeline) -> Iterable[str]:
    rows = []
    for time, entry in timeline.notes:
        worker = "" if entry.worker is None else entry.worker
        rows.append((moment(time), entry.step, shown(entry.event, 40), worker, _details(entry)))
    yield _tag("h2", "Events")
    yield from _of_how_many(MAX_NOTES, timeline.note_count)
    none = "There was no other." if any(timeline.findings.values()) else "Nothing went wrong, and nothing changed."
    yield _table(["at", "step", "event", "worker", "message"], rows, none)


def _details(entry: Entry) -> str:
    text = entry.message or entry.why or str(entry.error) or ", ".join(entry.methods)
    if entry.event == "layout":
        text = f"the workers by stage are {entry.workers}"
    elif entry.event == "replica formed":
        text = f"replica {entry.replica} has workers {some_of(figures.members_in(entry))}"
    elif entry.event == "replica broken":
        text = f"replica {entry.replica}: {text}"
    elif entry.event == "worker back":
        text = f"it was away for {duration(entry.seconds or 0)}"
    elif entry.event == "scaled":
        text = f"{entry.least} to {entry.most} workers are wanted"
    if not (lines := (entry.traceback or entry.stack).rstrip().split("\n")[-_MAX_TRACE_LINES:])[-1]:
        return text
    return _tag("details", _tag("summary", text), _tag("pre", _Markup("\n".join(map(_escaped, lines)))))


def _of_how_many(listed: int, count: int) -> Iterable[str]:
    if count > listed:
        yield _tag("p", f"The last {listed} of {count:,}.")


def _date(wall: float) -> str:
    return f"{datetime.fromtimestamp(wall, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]], if_empty: str = "") -> str:
    if not rows:
        return _tag("p", if_empty)
    lines = [_tag("tr", *(_tag("th", heading) for heading in headings))]
    lines += [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]
    return f'<div class="wide">{_tag("table", *lines)}</div>'


def _tag(name: str, *contents: object) -> _Markup:
    return _Markup(f"<{name}>{''.join(map(_escaped, contents))}</{name}>")


def _escaped(content: object) -> str:
    if isinstance(content, _Markup):
        return content
    return f"{content:,}" if isinstance(content, int) else html.escape(shown(str(content), 1000))
