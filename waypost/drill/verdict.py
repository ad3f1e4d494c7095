"""The runs of a drill, the verdict on them, and the advice that goes with it.

straight   1 2 3 4 5 6
killed     1 2 3            must equal the straight run, or the program is not deterministic
resumed          4 5 6      must equal it too
control    1 2 3 4 5 6      made only if the resumed run differs: the restart is to blame if this one is equal
"""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from waypost.drill.records import RESUMED, RunOrders, Variable
from waypost.drill.runs import Comparer, Differences, ProgramRun, RecordedCheckpoint, ScratchFolder, UnsavedDifference
from waypost.errors import UsageError, some_of
from waypost.reshard.diff import Tolerance
from waypost.runtime.deadlines import DEFAULT_TIMEOUT
from waypost.universal_format.storage import redirect

RESUMES, DIFFERS, FAILS = "resumes", "differs", "fails"
NONDETERMINISTIC, INCONCLUSIVE = "nondeterministic", "inconclusive"
# These have another process start the script, which then knows nothing of the drill.
_REMOTE_COMMANDS = ("ssh", "pdsh", "docker", "podman", "kubectl", "sbatch", "qsub", "bsub", "ray")
_SEEDS = {
    "python": "random.seed",
    "numpy": "numpy.random.seed",
    "torch": "torch.manual_seed",
    "cuda": "torch.manual_seed",
}


@dataclass(frozen=True, kw_only=True)
class DrillOptions:
    command: Sequence[str]
    checkpoints: int = 6
    kill_after: int | None = None
    ignore: Sequence[str] = ()
    tolerance: Tolerance | None = None
    timeout: float = DEFAULT_TIMEOUT
    scratch: str | None = None
    keep_files: bool = False


def drill(options: DrillOptions, progress: Callable[[str], object]) -> dict[str, Any]:
    """Run the drill, and return the object that `--json` prints. `progress` is given a line as each run starts."""
    if options.command and (program := os.path.basename(options.command[0])) in _REMOTE_COMMANDS:
        raise UsageError(
            f"{program} would start the script outside the drill, where it writes to its real root; "
            "run `waypost drill` inside the container or allocation, or on the other machine"
        )
    if not options.command or shutil.which(options.command[0]) is None:
        raise UsageError(f"{some_of(options.command[:1])!r} is not a command; try `waypost drill -- python train.py`")
    if options.kill_after is not None and options.kill_after >= options.checkpoints:
        raise UsageError(f"--kill-after must be less than --checkpoints, which is {options.checkpoints}")
    if redirect.active:
        raise UsageError("a drill cannot run inside a drill")
    with closing(ScratchFolder(options.scratch, options.keep_files)) as scratch:
        return _Drill(options, scratch, progress).report()


class _Verdict(Exception):
    """The outcome of a drill. It is raised where a run ends the drill early."""

    def __init__(self, verdict: str, summary: str, advice: Sequence[str] = (), **fields: Any) -> None:
        self.fields = {"ok": verdict == RESUMES, "verdict": verdict, "summary": summary, "advice": [*advice], **fields}


class _Drill:
    def __init__(self, options: DrillOptions, scratch: ScratchFolder, progress: Callable[[str], object]) -> None:
        self._options, self._scratch, self._progress = options, scratch, progress
        self._comparer = Comparer(options.ignore, options.tolerance)
        # The variables and generators that differ even between runs from the start.
        self._noisy: set[tuple[int, str, str]] = set()
        self._unseeded: set[str] = set()
        self._report: dict[str, Any] = {
            **dict.fromkeys(["ok", "verdict", "summary", "step", "killed_after", "restored_from", "ranks"]),
            **{name: [] for name in ("steps", "differences", "variables", "advice", "notes", "output")},
            "compared": {"checkpoints": 0, "names": 0, "variables": 0},
            "folder": str(scratch.folder) if options.keep_files else None,
        }

    def report(self) -> dict[str, Any]:
        try:
            verdict = self._decide()
        except _Verdict as early:
            verdict = early
        return self._report | verdict.fields

    def _decide(self) -> _Verdict:
        options = self._options
        straight = self._from_the_start("straight", options.checkpoints)
        if self._scratch.read_a_real_root():
            straight = self._from_the_start("straight", options.checkpoints)
        points = straight.points
        kill = options.kill_after or len(points) // 2
        if not 0 < kill < len(points):
            summary = f"the command ended after {len(points)} checkpoint(s), so there was nothing to compare"
            fix = f"Make it call save or snapshot on a waypost.Checkpointer at {max(kill, 1) + 1} steps or more."
            return _Verdict(INCONCLUSIVE, summary, [fix], output=straight.output())
        last = points[kill - 1][0]
        self._report |= {"steps": [point[0].step for point in points], "killed_after": last.step, "ranks": last.ranks}
        killed = self._repeat("killed", points[:kill])
        self._progress(f"killed at {_name(points[kill - 1], kill)}; starting it again")
        resumed = self._run(RESUMED, len(points) - kill, last.step)
        self._report["restored_from"] = next((found.level for found in resumed.restores if found.found), None)
        # A program may save the step that it restored once more.
        is_repeat = bool(resumed.points) and not resumed.points[0][0].counted
        first = kill - is_repeat
        diffs = self._after_restart(points, first, killed, resumed)
        self._scratch.drop_copies(resumed)
        if any(map(self._differs, diffs)):
            self._repeat("control", points)
        self._count(diffs)
        for at, diff in enumerate(diffs):
            if self._differs(diff):
                hints = _restart_advice(killed, resumed)
                if is_repeat and not at:
                    hints.append(f"It trained step {last.step} again. Start at the step after the restored one.")
                return self._lost_state(diff, first + at + 1, points[at], resumed.points[at], hints)
        if not first:
            # A run that starts over also gives these checkpoints.
            hints = _restart_advice(killed, resumed)
            summary = f"after the restart it made its first checkpoint, of step {last.step}, again"
            return _Verdict(FAILS if hints else INCONCLUSIVE, summary, hints or ["Raise --kill-after."])
        return self._passed(points, kill, diffs)

    def _run(self, name: str, stop_after: int, resumes: int | None = None) -> ProgramRun:
        orders = RunOrders(name, stop_after, resumes, self._options.tolerance is not None, self._options.timeout)
        run = self._scratch.run(self._options.command, orders)
        if run.is_mixed:
            summary = "several processes made checkpoints, and not as the ranks of one Checkpointer"
            raise _Verdict(INCONCLUSIVE, summary, ["Drill one program at a time."], output=run.output())
        return run

    def _from_the_start(self, name: str, stop_after: int) -> ProgramRun:
        self._progress(f"{name} run: from the start, for {stop_after} checkpoints")
        self._scratch.clear()
        run = self._run(name, stop_after)
        if run.timed_out or run.status:
            fixes = ["Make it call save or snapshot more often, or raise --timeout."] if run.timed_out else []
            raise _Verdict(INCONCLUSIVE, f"before any restart, {self._ending(run)}", fixes, output=run.output())
        for number, point in enumerate(run.points, 1):
            if not point[0].healthy:
                summary = f"before any restart, the state has NaN or infinity at {_name(point, number)}"
                fix = "A restore passes over such a checkpoint. Mend the training first."
                raise _Verdict(INCONCLUSIVE, summary, [fix], step=point[0].step, output=run.output())
        return run

    def _repeat(self, name: str, points: list[RecordedCheckpoint]) -> ProgramRun:
        """Run from the start once more, and insist on the same checkpoints."""
        run = self._from_the_start(name, len(points))
        if (one := _shape(points)) != (other := _shape(run.points)):
            summary = f"two runs from the start made checkpoints at other steps or on other ranks: {one} and {other}"
            fix = "Checkpoint by step and not by the clock, and look for files that the run before left."
            raise _Verdict(NONDETERMINISTIC, summary, [fix])
        for number, pair in enumerate(zip(points, run.points, strict=True), 1):
            diff = self._comparer.compare(*pair)
            self._noisy.update(found.key for found in diff.unsaved)
            self._unseeded.update(diff.generators)
            if diff.saved:
                summary = f"two runs that were never interrupted differ at {_name(pair[0], number)}, "
                summary += f"first in {diff.saved[0].name}, so a restart cannot be judged"
                fields = {"step": diff.step, "differences": [found._asdict() for found in diff.saved]}
                raise _Verdict(NONDETERMINISTIC, summary, _nondeterminism_advice(diff), **fields)
        self._scratch.drop_copies(run)
        return run

    def _after_restart(
        self, points: list[RecordedCheckpoint], first: int, killed: ProgramRun, resumed: ProgramRun
    ) -> list[Differences]:
        """Compare the resumed run with the straight one, up to the first checkpoint that differs."""
        expected, diffs, hints = points[first:], [], _restart_advice(killed, resumed)
        for one, other in zip(expected, resumed.points, strict=False):
            if len(one) != len(other):
                summary = f"it ran on {len(one)} rank(s), and after the restart on {len(other)}"
                raise _Verdict(INCONCLUSIVE, summary)
            if one[0].step != other[0].step:
                if not hints:  # it may checkpoint by the clock
                    self._repeat("control", points)
                summary = f"after the restart it made a checkpoint of step {other[0].step}, where step {one[0].step} "
                hints = hints or ["It restored its checkpoint. Start the loop from restore().step."]
                raise _Verdict(FAILS, f"{summary}was due", hints, step=one[0].step)
            diffs.append(diff := self._comparer.compare(one, other))
            if not other[0].counted:
                diff.unsaved = []  # no step has filled them yet
            else:
                diff.unsaved += self._comparer.vanished(points[len(killed.points) - 1], one, other)
            if diff.saved:
                return diffs
        if len(diffs) < len(expected) or resumed.status:
            summary = f"after the restart, {self._ending(resumed)}, of {len(expected)} that were due"
            raise _Verdict(FAILS, summary, hints, output=resumed.output())
        return diffs

    def _differs(self, diff: Differences) -> bool:
        return bool(diff.saved or self._without_noise(diff))

    def _without_noise(self, diff: Differences) -> list[UnsavedDifference]:
        return [found for found in diff.unsaved if found.key not in self._noisy]

    def _count(self, diffs: list[Differences]) -> None:
        names = {name for diff in diffs for name in diff.names}
        variables = {key[1:] for diff in diffs for key in diff.variables - self._noisy}
        self._report["compared"] = {"checkpoints": len(diffs), "names": len(names), "variables": len(variables)}
        if noisy := some_of(sorted({name for _, _, name in self._noisy})):
            self._report["notes"].append(f"not compared, since they differ even without a restart: {noisy}")

    def _lost_state(
        self, diff: Differences, number: int, beginning: RecordedCheckpoint, point: RecordedCheckpoint, hints: list[str]
    ) -> _Verdict:
        """The verdict when `point` differs. `beginning` is as far from the start as `point` is from the restart."""
        steady = sorted(self._without_noise(diff), key=lambda found: found.variable.role == "tensors")
        names = {found.variable.name for found in steady if found.variable.within is None}
        diff.unsaved = [found for found in steady if found.variable.within not in names]
        early = {(seen.rank, it.where, it.name): it for seen in beginning for it in seen.variables}
        known = [one for one in diff.unsaved if one.key in early and not one.is_missing]
        again = [one for one in known if self._comparer.are_equal(early[one.key], one.variable)]
        loaders = [variable for variable in point[0].variables if variable.role == "loader"]
        hints = hints or _lost_state_advice(diff, again, loaders, self._unseeded, len(point))
        name = diff.saved[0].name if diff.saved else f"{diff.unsaved[0].variable.name}, which no checkpoint holds"
        variables = [
            {
                **{field: getattr(found.variable, field) for field in ("name", "kind", "where")},
                "rank": found.rank if len(point) > 1 else None,
                "starts_over": found in again,
                "is_missing": found.is_missing,
            }
            for found in diff.unsaved
        ]
        summary = f"the script is deterministic, but after a restart it differs at {_name(point, number)}, first in "
        saved = [found._asdict() for found in diff.saved]
        return _Verdict(DIFFERS, summary + name, hints, step=diff.step, differences=saved, variables=variables)

    def _passed(self, points: list[RecordedCheckpoint], kill: int, diffs: list[Differences]) -> _Verdict:
        at_kill, at_end = points[kill - 1], points[-1]
        # A state that changes by less than the tolerance, or not at all, is equal whatever a restart does.
        if not self._comparer.compare(at_kill, at_end).saved:
            summary = f"nothing that was compared changes after {_name(at_kill, kill)}, so equality proves nothing"
            fix = "Put the model itself in the state, and not a copy; or ignore less, or lower the tolerance."
            return _Verdict(INCONCLUSIVE, summary, [fix])
        if kinds := sorted({kind for diff in diffs for kind in diff.generators} - self._unseeded):
            note = f"the global generator of {some_of(kinds)} differs after the restart, with no effect so far"
            self._report["notes"].append(note)
        how = "within the tolerance of" if self._options.tolerance else "bit for bit"
        summary = f"killed at {_name(at_kill, kill)} and started again, it is {how} the run that never stopped, "
        return _Verdict(RESUMES, f"{summary}up to {_name(at_end, len(points))}")

    def _ending(self, run: ProgramRun) -> str:
        timeout = self._options.timeout
        how = f"went {timeout:g} s with no checkpoint" if run.timed_out else f"ended with status {run.status}"
        return f"the command {how}, having made {len(run.points)} checkpoint(s)"


def _name(point: RecordedCheckpoint, number: int) -> str:
    return f"checkpoint {number}" if point[0].step is None else f"step {point[0].step}"


def _shape(points: list[RecordedCheckpoint]) -> str:
    return f"{[point[0].step for point in points]} on {len(points[0]) if points else 0} rank(s)"


def _nondeterminism_advice(diff: Differences) -> list[str]:
    advice = []
    if calls := dict.fromkeys(_SEEDS.get(kind, kind) for kind in diff.generators):
        advice.append(f"Global generators differ too. If it draws from them, call {some_of(calls)} at its start.")
    return [
        *advice,
        "Look for generators with no seed, the order of a set, files that the run before left, and kernels that need "
        "torch.use_deterministic_algorithms(True).",
        "Leave out a clock or the like with --ignore NAME, and allow for rounding with --atol and --rtol.",
    ]


def _restart_advice(killed: ProgramRun, resumed: ProgramRun) -> list[str]:
    """Why the restarted program did not restore its checkpoint; empty if it did."""
    root = killed.points[0][0].root
    own = [restore for restore in resumed.restores if restore.root == root]
    if any(restore.found for restore in own):
        return []
    if own:
        return ["restore() found no checkpoint. Does the script delete its root?"]
    if resumed.points and resumed.points[0][0].root != root:
        return ["It used another root at its second start. Give it one that does not depend on the time or on chance."]
    return ["It never called restore() on its Checkpointer. waypost.load sees no snapshots."] if resumed.points else []


def _lost_state_advice(
    diff: Differences, started_over: list[UnsavedDifference], loaders: list[Variable], unseeded: set[str], ranks: int
) -> list[str]:
    """Advise what to add to the state. `unseeded` are the generators that differ even between runs from the start."""
    # Once the checkpoints differ, so does every tensor that was computed from them.
    lost = [found.variable for found in diff.unsaved if found.variable.role != "tensors" or not diff.saved]
    if names := some_of(dict.fromkeys(variable.name for variable in lost)):
        return [f"Put {names} in the state. What need not survive a restart can be left out with --ignore NAME."]
    advice = []
    if names := some_of(dict.fromkeys(found.variable.name for found in started_over)):
        advice.append(
            f"The values of {names} are those of the run's beginning. If that is the data, its position is not "
            "restored: put a waypost.DataLoader, or a position of your own, in the state."
        )
    if names := some_of(dict.fromkeys(variable.name for variable in loaders)):
        advice.append(f"No data position is saved for {names}. A waypost.DataLoader in the state keeps one.")
    if kinds := [kind for kind in diff.generators if kind not in unseeded]:
        advice.append(
            f"The global generator of {some_of(kinds)} differs: something seeds it or draws from it after restore(), "
            "as iter() of torch's DataLoader does."
        )
    if not advice:
        advice.append(
            "Something that the step depends on is not in the state, or not read back from it after restore(): "
            "a counter, a generator object, a data position, or gradients that are being accumulated."
        )
    if ranks > 2:
        advice.append("If only the last bits differ, DDP has summed in another order; allow for it with --atol.")
    return advice
