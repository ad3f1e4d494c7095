"""The table with which a run ends."""

from typing import Any, NamedTuple

from scripts.gpu_run.parts import Outcome

# Each figure's label, unit, how it follows from what scripts/benchmarks/gpu.py records, and its target.
_FIGURES = [
    ("parameters, under fused AdamW", "M", lambda f: f["parameters"] / 1e6, None),
    ("size of the state", "GB", lambda f: f["nbytes"] / 1e9, None),
    ("stall of DCP's async_save, pinned and reused staging", "ms", lambda f: 1e3 * f["dcp_stall"], None),
    ("stall of waypost's first save", "ms", lambda f: 1e3 * f["first_stall"], None),
    ("  as a share of DCP's steady stall", "%", lambda f: 100 * f["first_stall"] / f["dcp_stall"], ("<=", 100)),
    ("stall of its second save", "ms", lambda f: 1e3 * f["second_stall"], None),
    ("stall of a steady snapshot", "ms", lambda f: 1e3 * f["stall"], None),
    ("  as a share of DCP's", "%", lambda f: 100 * f["stall"] / f["dcp_stall"], ("<=", 5)),
    ("a step without checkpoints", "s", lambda f: f["step"], None),
    ("  added by a snapshot at every step", "%", lambda f: 100 * (f["step_with"] / f["step"] - 1), ("<=", 2)),
    ("  snapshots skipped meanwhile", "", lambda f: f["skipped"], ("<=", 0)),
    ("plain pinned copy to the host", "GB/s", lambda f: f["nbytes"] / 1e9 / f["to_host"], None),
    ("  staging, as a share of that speed", "%", lambda f: 100 * f["to_host"] / f["staging"], (">=", 80)),
    ("plain pinned copy to the device", "GB/s", lambda f: f["nbytes"] / 1e9 / f["to_device"], None),
    ("  restoring from memory in a new process", "%", lambda f: 100 * f["to_device"] / f["restore"], (">=", 80)),
    ("  restoring from memory again", "%", lambda f: 100 * f["to_device"] / f["restore_again"], (">=", 80)),
    ("extra device memory, saving", "MB", lambda f: f["extra_saving"] / 1e6, ("<=", 256)),
    ("extra device memory, restoring", "MB", lambda f: f["extra_restoring"] / 1e6, ("<=", 256)),
]
_REHEARSALS = {"cpu": "the CPU", "simulated": "a simulated device"}


class Row(NamedTuple):
    label: str
    result: str
    detail: str = ""

    @property
    def is_bad(self) -> bool:
        """Such results are in capitals."""
        return self.result.isupper()


def checks(part: str, outcome: Outcome) -> list[Row]:
    """A check that has no result counts against the run, as does a part that ends badly with no check to blame."""
    rows, is_explained = [], False
    for name, last in {fields["check"]: fields for fields in outcome.records}.items():
        result = last["result"] or "unfinished"
        if result in ("failed", "unfinished"):
            result, is_explained = f"{result} (optional)" if last["is_optional"] else result.upper(), True
        rows.append(Row(name, result, last.get("detail", f"{part} {outcome.problem}")))
    if outcome.problem and not is_explained:
        rows.append(Row(part, "FAILED", outcome.problem))
    return rows


def figures(found: dict[str, float], judged: bool) -> list[Row]:
    """The targets hold only for the full size on a GPU."""
    rows = []
    for label, unit, formula, target in _FIGURES:
        try:
            value = formula(found)
        except KeyError:
            rows.append(Row(label, "NOT MEASURED"))
            continue
        result, detail = "", f"{value:9.2f} {unit:4}"
        if target:
            sign, limit = target
            is_met = value <= limit if sign == "<=" else value >= limit
            result = "not judged" if not judged else "met" if is_met else "MISSED"
            detail += f"  target {sign} {limit}"
        rows.append(Row(label, result, detail))
    return rows


def render(machine: dict[str, Any], checked: list[Row], measured: list[Row], notes: list[str], seconds: float) -> str:
    lines = ["waypost: scripts/test-gpu"]
    if instead := _REHEARSALS.get(machine["kind"]):
        lines.append(f"THIS IS NO GPU RUN. It is a small rehearsal on {instead}, and says nothing about a GPU.")
    lines += [f"{name:9} {text}" for name, text in machine["facts"].items()]
    for title, rows in (("Checks", checked), ("Figures", measured)):
        if rows:
            width, results = (max(len(row[column]) for row in rows) for column in range(2))
            lines += ["", title]
            lines += [f"  {row.label:{width}}  {row.result:{results}}  {row.detail}".rstrip() for row in rows]
    results = [row.result for row in checked + measured if row.result]
    counts = ", ".join(f"{results.count(result)} {result}" for result in dict.fromkeys(results))
    return "\n".join([*lines, "", *notes, f"{counts}; {seconds:.0f} s in all"])
