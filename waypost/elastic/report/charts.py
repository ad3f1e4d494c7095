"""The page's picture: the metric, steps, bad steps, workers and checkpoints over one axis of time, as SVG."""

import io
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from numpy.typing import NDArray

from waypost.elastic.report import style
from waypost.elastic.report.bad_steps import AT_FAULT
from waypost.elastic.report.figures import RECOVERY, RESCALING
from waypost.elastic.report.timeline import LATE, RESCALE, SLOW, Curve, Timeline, WorkerLane

Numbers = NDArray[np.float64]

MAX_LANES = 256
_COLUMNS = 1000  # points within one of this many columns are drawn as one, which bounds the page's size
_LARGEST = 1e30
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "waypost",
    "text.parse_math": False,  # or a name with two dollar signs would be a formula
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": style.GREY,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10,
    "legend.frameon": False,
    "legend.borderaxespad": 0,
    "legend.borderpad": 0.2,
}


def draw(timeline: Timeline) -> str:
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        drawing = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        _Chart(timeline).figure.savefig(drawing, format="svg", metadata=metadata)
    return "<svg" + drawing.getvalue().partition("<svg")[2]


class _Chart:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._end = timeline, max(timeline.figures.clock.now, 1e-3)
        unit, self._unit = style.unit_for(self._end)
        lanes = _chosen(timeline.lanes)
        levels = [level for level, times in timeline.checkpoints.items() if times]
        kinds = [kind for kind, times in timeline.finding_times.items() if times]
        panels = [
            (2.4 * bool(timeline.curves), self._metric),
            (1.5, self._steps),
            (0.22 * len(kinds), lambda axes: self._bad_steps(axes, kinds)),
            (min(0.2 * len(lanes) + 0.1, 8) * bool(lanes), lambda axes: self._workers(axes, lanes)),
            (0.22 * len(levels), lambda axes: self._checkpoints(axes, levels)),
        ]
        panels = [panel for panel in panels if panel[0]]
        heights = [height for height, _ in panels]
        self.figure = Figure((11, sum(heights) + 0.4 * len(heights) + 0.5), layout="constrained")
        column = self.figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for axes, (_, fill) in zip(column, panels, strict=True):
            keys = fill(axes)
            bands = self._backdrop(axes)
            keys += bands + self._marks(axes) if axes is column[0] else []
            if keys:
                axes.legend(handles=keys, loc="lower right", bbox_to_anchor=(1, 1), ncols=6)
        column[-1].set_xlim(-0.005 * self._end / self._unit, 1.01 * self._end / self._unit)
        column[-1].set_xlabel(f"running time ({unit})")

    def _metric(self, axes: Axes) -> list[Any]:
        metric, keys = style.shown(self._timeline.metric, 30), []
        axes.set_title(metric)
        curves = sorted(self._timeline.curves.items())
        for (name, curve), colour in zip(curves, style.CURVE_COLOURS, strict=False):
            times, means, lows, highs = self._thinned(curve)
            marker, label = "o" if len(times) < 60 else "", f"from {style.shown(name or 'steps', 16)}"
            keys += axes.plot(times, means, color=colour, lw=1.3, marker=marker, ms=2.5, label=label)
            if len(times) < len(curve.times):
                axes.fill_between(times, lows, highs, color=colour, alpha=0.25, lw=0)
        if _has_spikes(np.concatenate([curve.values for _, curve in curves])):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.minorticks_off()
        if len(broken := self._distinct(self._timeline.not_finite)):
            looks = {"color": style.INK, "label": "NaN or infinite", **_along_the_edge(axes)}
            keys += axes.plot(broken, np.zeros_like(broken), "v", **looks)
        return keys if len(keys) > 1 or curves[0][0] else []

    def _steps(self, axes: Axes) -> list[Any]:
        axes.set_title("Steps")
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        keys = []
        done, saved = self._timeline.steps, self._timeline.saved_steps
        for curve, colour, label in ((done, style.BLUE, "done"), (saved, style.INK, "saved")):
            if curve.times:
                times, _, _, highs = self._thinned(curve)
                points = [*times, self._end / self._unit], [*highs, curve.values[-1]]
                keys += axes.plot(*points, drawstyle="steps-post", color=colour, lw=1.2, label=label)
        return keys if len(keys) > 1 else []

    def _bad_steps(self, axes: Axes, kinds: list[str]) -> list[Any]:
        axes.set_title("Bad steps")
        for row, kind in enumerate(kinds):
            times, (marker, colour) = self._distinct(self._timeline.finding_times[kind]), style.FINDING_MARKS[kind]
            axes.plot(times, np.full_like(times, row), marker, color=colour, ms=6)
        _name_rows(axes, kinds)
        return []

    def _workers(self, axes: Axes, lanes: list[WorkerLane]) -> list[Any]:
        left_out = len(self._timeline.lanes) - len(lanes)
        axes.set_title("Workers" + f" ({left_out:,} more are left out)" * bool(left_out))
        keys: list[Any] = []
        for state, colour in style.STATE_COLOURS.items():
            boxes = []
            for row, lane in enumerate(lanes):
                spans = [(began, ended) for (began, its), (ended, _) in pairwise(lane.states) if its == state]
                boxes += [_box(*span, row - 0.36, row + 0.36) for span in self._merged(spans)]
            if boxes:
                axes.add_collection(PolyCollection(boxes, facecolors=colour, linewidths=0))
                keys.append(Patch(color=colour, label=state))
        looks: dict[str, Any] = {"mec": "white", "mew": 0.5, "ms": 8 if len(lanes) < 60 else 4}
        if crosses := [(time, row) for row, lane in enumerate(lanes) for time in self._distinct(lane.failures)]:
            axes.plot(*zip(*crosses, strict=True), "X", color=style.RED, **looks)
        if faults := [(time, row) for row, lane in enumerate(lanes) for time in self._distinct(lane.faults)]:
            marker, colour = style.FINDING_MARKS[AT_FAULT]
            keys += axes.plot(*zip(*faults, strict=True), marker, color=colour, label="at fault", **looks)
        rows = range(0, len(lanes), -(-len(lanes) // 44))
        axes.set_yticks(rows, [self._label(lanes[row]) for row in rows])
        axes.set_ylim(len(lanes) - 0.4, -0.6)
        axes.tick_params(axis="y", length=0)
        return keys

    def _label(self, lane: WorkerLane) -> str:
        stage = "" if lane.stage is None else f", stage {lane.stage}"
        stage += "" if lane.replica is None else f", replica {lane.replica}"
        # Keep the end of a long name, since that is where a cluster's hosts differ.
        host = lane.host if len(lane.host) <= 18 else f"{lane.host[:7]}…{lane.host[-10:]}"
        return style.name_of(lane, len(self._timeline.runs)) + stage + f" on {style.shown(host)}" * bool(host)

    def _checkpoints(self, axes: Axes, levels: list[str]) -> list[Any]:
        axes.set_title("Checkpoints")
        for row, level in enumerate(levels):
            times = self._distinct(self._timeline.checkpoints[level])
            axes.plot(times, np.full_like(times, row), "|", color=style.INK, ms=9)
        _name_rows(axes, levels)
        return []

    def _backdrop(self, axes: Axes) -> list[Any]:
        keys: list[Any] = []
        for use in (RECOVERY, RESCALING):
            spans = [(gap.began, gap.ended or gap.began) for gap in self._timeline.gaps if gap.use == use]
            if boxes := [_box(*span, 0, 1) for span in self._merged(spans)]:
                looks: dict[str, Any] = {"color": style.USE_COLOURS[use], "alpha": 0.18, "linewidth": 0}
                bands = PolyCollection(boxes, transform=axes.get_xaxis_transform(), zorder=0, **looks)
                axes.add_collection(bands, autolim=False)
                keys.append(Patch(label=use, **looks))
        if len(starts := self._distinct([run.began for run in self._timeline.runs[1:]])):
            # All lines are one path, which does not affect the axes' limits.
            points = np.repeat(starts, 3), np.tile([0, 1, np.nan], len(starts))
            lines = Line2D(*points, color=style.GREY, ls="--", lw=1, label="new run")
            lines.set_transform(axes.get_xaxis_transform())
            keys.append(axes.add_artist(lines))
        return keys

    def _marks(self, axes: Axes) -> list[Any]:
        keys: list[Any] = []
        axes.autoscale_view()
        axes.set_ylim(top=(axes.transAxes + axes.transData.inverted()).transform((0, 1.2))[1])
        for row, (kind, (marker, colour)) in enumerate(style.MARKS.items()):
            if not (marks := [mark for mark in self._timeline.marks if mark.kind == kind]):
                continue
            times, height = self._distinct([mark.time for mark in marks]), 0.96 - 0.07 * row
            looks = {"color": colour, "ms": 5 if kind == RESCALE else 8, "label": kind, **_along_the_edge(axes)}
            keys += axes.plot(times, np.full_like(times, height), marker, **looks)
            for mark, later in pairwise([*marks, None]):
                if mark and mark.label and (later is None or later.time - mark.time > 0.04 * self._end):
                    place, where = (mark.time / self._unit, height), ("data", "axes fraction")
                    text = f"to {mark.label}"
                    axes.annotate(text, place, (5, -3), xycoords=where, textcoords="offset points", color=colour)
        return keys

    def _thinned(self, curve: Curve) -> tuple[Numbers, Numbers, Numbers, Numbers]:
        """Times, and each column's mean, least and greatest. A column with no number breaks the line."""
        order = np.argsort(curve.times, kind="stable")
        times, values = np.asarray(curve.times)[order], np.asarray(curve.values)[order]
        values = np.where(np.isfinite(values), values.clip(-_LARGEST, _LARGEST), np.nan)
        if len(times) <= _COLUMNS:
            return times / self._unit, values, values, values
        starts = np.unique(self._columns(times), return_index=True)[1]
        with np.errstate(invalid="ignore"):
            means = np.add.reduceat(np.nan_to_num(values), starts) / np.add.reduceat(1.0 - np.isnan(values), starts)
        return times[starts] / self._unit, means, np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)

    def _distinct(self, times: Sequence[float]) -> Numbers:
        found = np.asarray(times, dtype=np.float64)
        return found[np.unique(self._columns(found), return_index=True)[1]] / self._unit

    def _columns(self, times: Numbers) -> NDArray[np.int64]:
        return (times * (_COLUMNS / self._end)).astype(np.int64)

    def _merged(self, spans: list[tuple[float, float]]) -> list[tuple[float, float]]:
        """Merge the spans that overlap, and make each at least a column wide, so that none vanishes."""
        least, merged = self._end / _COLUMNS, list[tuple[float, float]]()
        for began, ended in spans:
            began = merged.pop()[0] if merged and began <= merged[-1][1] else began
            merged.append((began, max(ended, began + least)))
        return [(began / self._unit, ended / self._unit) for began, ended in merged]


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def _chosen(lanes: list[WorkerLane]) -> list[WorkerLane]:
    """The lanes to draw. If there are too many, those of workers that failed, erred or were slow are preferred."""

    def is_dull(lane: WorkerLane) -> bool:
        return not (lane.failures or lane.faults or any(state in (SLOW, LATE) for _, state in lane.states))

    by_interest = sorted(lanes, key=is_dull)
    return sorted(by_interest[:MAX_LANES], key=lambda lane: (lane.run, lane.worker))


def _has_spikes(values: Numbers) -> bool:
    """Whether some values are so large that a linear scale would flatten all the rest."""
    values = values[np.isfinite(values)].clip(max=_LARGEST)
    return bool(len(values) and values.min() > 1 / _LARGEST and values.max() > 100 * np.median(values))


def _box(left: float, right: float, bottom: float, top: float) -> list[tuple[float, float]]:
    return [(left, bottom), (right, bottom), (right, top), (left, top)]


def _along_the_edge(axes: Axes) -> dict[str, Any]:
    return {"transform": axes.get_xaxis_transform(), "clip_on": False, "scaley": False}
