"""Text and colours that the charts and the page share."""

from waypost.elastic.report.bad_steps import AT_FAULT, AUDIT_FAILED, ROLLED_BACK, SKIPPED, VETOED
from waypost.elastic.report.figures import USES
from waypost.elastic.report.timeline import FAILURE, IDLE, INEXACT, LATE, MEMBER, RESCALE, SLOW, STARTING, WorkerLane
from waypost.redaction import redacted, safe_line

# Of Okabe and Ito's palette, which the colour-blind can tell apart.
BLUE, SKY, GREEN, ORANGE, RED, PURPLE = "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7"
GREY, PALE, INK = "#9aa3ad", "#d5dae0", "#1f2933"
USE_COLOURS = dict(zip(USES, (BLUE, PURPLE, ORANGE, INK, RED, GREEN, GREY, PALE), strict=True))
CURVE_COLOURS = BLUE, INK, SKY, ORANGE, PURPLE, GREEN, GREY
STATE_COLOURS = {MEMBER: BLUE, SLOW: ORANGE, LATE: PURPLE, IDLE: SKY, STARTING: PALE}
MARKS = {FAILURE: ("X", RED), RESCALE: ("D", GREEN), INEXACT: ("*", PURPLE)}
FINDING_MARKS = {
    VETOED: ("o", ORANGE),
    SKIPPED: ("s", INK),
    ROLLED_BACK: ("<", RED),
    AT_FAULT: ("P", INK),
    AUDIT_FAILED: ("v", PURPLE),
}
_UNITS = (("d", 86400, 3), ("h", 3600, 3), ("min", 60, 5), ("s", 1, 1))


def shown(text: str, limit: int = 500) -> str:
    """`text` as it may be shown: secrets masked and control characters escaped, as in the commands' output."""
    text = redacted(text)
    return safe_line(text if len(text) <= limit else text[: limit - 1] + "…")


def unit_for(seconds: float) -> tuple[str, float]:
    return next(((name, size) for name, size, least in _UNITS if seconds >= least * size), ("s", 1))


def duration(seconds: float) -> str:
    name, size = ("ms", 1e-3) if 0 < seconds < 0.9995 else unit_for(seconds)
    return f"{seconds / size:,.0f} {name}" if seconds / size >= 100 else f"{seconds / size:.3g} {name}"


def moment(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"


def name_of(lane: WorkerLane, runs: int) -> str:
    return f"run {lane.run}, " * (runs > 1) + f"worker {lane.worker}"
