"""The advice that a drill gives, from what differs between its runs."""

from collections.abc import Sequence

from waypost.drill.comparing import Differences
from waypost.drill.records import Variable
from waypost.drill.runs import ProgramRun
from waypost.errors import some_of

_SEEDS = {
    "python": "random.seed",
    "numpy": "numpy.random.seed",
    "torch": "torch.manual_seed",
    "cuda": "torch.manual_seed",
}


def for_nondeterminism(gap: Differences) -> list[str]:
    advice = []
    if calls := dict.fromkeys(_SEEDS.get(kind, kind) for kind in gap.generators):
        advice.append(f"Global generators differ too. If it draws from them, call {some_of(calls)} at its start.")
    return [
        *advice,
        "Look for generators with no seed, the order of a set, files that the run before left, and kernels that need "
        "torch.use_deterministic_algorithms(True).",
        "Leave out a clock or the like with --ignore NAME, and allow for rounding with --atol and --rtol.",
    ]


def for_restart(killed: ProgramRun, resumed: ProgramRun) -> list[str]:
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


def for_lost_state(
    gap: Differences, started_over: Sequence[Variable], loaders: Sequence[Variable], unseeded: Sequence[str], ranks: int
) -> list[str]:
    """`unseeded` are the generators that differ even between runs from the start."""
    # Once the checkpoints differ, so does every tensor that was computed from them.
    lost = [found.variable for found in gap.unsaved if found.variable.role != "tensors" or not gap.saved]
    if names := some_of(dict.fromkeys(variable.name for variable in lost)):
        return [f"Put {names} in the state. What need not survive a restart can be left out with --ignore NAME."]
    advice = []
    if names := some_of(dict.fromkeys(variable.name for variable in started_over)):
        advice.append(
            f"The values of {names} are those of the run's beginning. If that is the data, its position is not "
            "restored: put a waypost.DataLoader, or a position of your own, in the state."
        )
    if names := some_of(dict.fromkeys(variable.name for variable in loaders)):
        advice.append(f"No data position is saved for {names}. A waypost.DataLoader in the state keeps one.")
    if kinds := [kind for kind in gap.generators if kind not in unseeded]:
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
