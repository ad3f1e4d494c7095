"""Which checkpoint to restore: the newest, by identity, that the root and the nodes may complete between them."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

from waypost.checkpoint.levels.survey import PartLocations, PartSummary, collate, outrun
from waypost.checkpoint.reports import Skipped
from waypost.errors import CorruptError, NotFoundError, some_of
from waypost.universal_format.history import SIDE_SERIES, History
from waypost.universal_format.manifest import MANIFEST_FILE, Identity, order_of
from waypost.universal_format.run_log import UNHEALTHY, Run, attempt_folder, attempt_path, read_run, unfinished_attempts
from waypost.universal_format.storage import Storage

# How the description of a checkpoint that the root lacks begins.
_ONLY_ON_NODES = "the nodes' copy of"
_FOLLOWS_DELETED = "it follows a checkpoint whose folder was deleted; name its step to take it all the same"


class Candidate(Struct, frozen=True):
    # Its folder in the root, whether or not it ever got there; "" if the location is itself a checkpoint.
    path: str
    step: int | None
    checksum: str | None
    committed: bool
    where: PartLocations | None = None
    # Another framework wrote it.
    foreign: bool = False
    # None if the location is itself a checkpoint.
    identity: Identity | None = None
    # A process that holds it on the nodes is still running.
    alive: bool = False

    @property
    def key(self) -> str:
        """Names it among those that have failed. The nodes' copy may be lost because the root has just taken it."""
        return self.path if self.committed else f"{_ONLY_ON_NODES} {self.path}"


class Unfinished(Struct, frozen=True):
    """A checkpoint that is whole on the nodes, and that its process did not live to commit."""

    step: int | None
    pin: bool
    checksum: str
    where: PartLocations


class Choice(Struct):
    # None if no checkpoint is left to try.
    candidate: Candidate | None
    skipped: list[Skipped] = []
    # Of those that failed, the ones that are still committed. The rest were removed meanwhile, or only on nodes.
    damaged: list[str] = []
    unfinished: list[Unfinished] = []
    # On the nodes, from a later state of the root than the present one.
    disowned: list[Identity] = []
    history: History = History()
    # Whether the root has any checkpoint that the run could go on from.
    has_commits: bool = False

    @property
    def dead_snapshot(self) -> Unfinished | None:
        """The candidate, if it is a snapshot of a job that has ended."""
        found = self.candidate
        if found is None or found.where is None or found.checksum is None or found.committed or found.alive:
            return None
        is_save = any(save.where.identity == found.identity for save in self.unfinished)
        return None if is_save else Unfinished(found.step, False, found.checksum, found.where)


class _Option(NamedTuple):
    current: bool
    healthy: bool
    order: tuple[int, int]
    candidate: Candidate
    # Why it cannot be taken.
    fault: str | None = None


def choose(
    storage: Storage,
    nodes: Mapping[int, list[PartSummary]],
    step: int | None,
    failed: Collection[str],
    resuming: bool,
    witnesses: Collection[tuple[Identity, Identity]] = (),
) -> Choice:
    """`failed` are the keys of the candidates that have been tried."""
    if storage.exists(MANIFEST_FILE):
        return Choice(None, damaged=[""]) if failed else Choice(Candidate("", step, None, True))
    run = read_run(storage)
    if run.damage and not run.checkpoints:
        raise CorruptError("; ".join(run.damage))
    disowned = outrun(run, (seen.label.identity for node in nodes.values() for seen in node), witnesses)
    on_nodes = {identity: copies for identity, copies in collate(nodes, run).items() if identity not in disowned}
    # An identity that two writers used stays, since removal goes by identity.
    labels = [seen.label for node in nodes.values() for seen in node]
    disowned |= {label.identity for label in labels if run.disowns(label.identity, label.writer)} - on_nodes.keys()
    disowned |= {label.identity for label in labels if not run.has_seen(label.identity)}
    history, listed = run.history, {found.identity for found in run.checkpoints}
    on_nodes = {identity: copies for identity, copies in on_nodes.items() if identity not in history.deleted}
    choice = Choice(
        None, [Skipped("a record of the log", why) for why in run.damage], [], [], sorted(disowned), history
    )
    choice.damaged, choice.has_commits = (
        [found.path for found in run.checkpoints if found.path in failed],
        bool(run.current),
    )

    options = []
    for found in run.checkpoints:
        where = on_nodes[found.identity].where if found.identity in on_nodes else None
        candidate = Candidate(found.path, found.step, found.manifest, True, where, identity=found.identity)
        options.append(_Option(run.is_current(found), found.healthy, order_of(found.identity), candidate))
    # A job that is running here commits its own saves, and has taken over those of earlier jobs.
    running = max((identity.epoch for identity, copies in on_nodes.items() if copies.alive), default=0)
    orphaned = _after_deleted(history, witnesses) if step is None else set()
    for identity in sorted(on_nodes.keys() - listed, key=order_of):
        copies, label = on_nodes[identity], on_nodes[identity].label
        path = attempt_path(attempt_folder(identity, label.step))
        fault = copies.fault or (_FOLLOWS_DELETED if identity in orphaned else None)
        alive = identity.epoch <= running
        candidate = Candidate(path, label.step, copies.manifest, False, copies.where, identity=identity, alive=alive)
        options.append(_Option(history.is_current(identity), copies.healthy, order_of(identity), candidate, fault))
        is_owed = label.saved and copies.healthy and not alive and not history.is_superseded(identity)
        if is_owed and copies.manifest and not fault and candidate.key not in failed:
            choice.unfinished.append(Unfinished(label.step, label.pin, copies.manifest, copies.where))

    if step is None:
        options = sorted((option for option in options if option.current), key=lambda o: o.order, reverse=True)
    else:
        options = sorted(
            (option for option in options if option.candidate.step == step), key=lambda o: o[:3], reverse=True
        )
    if step is None and resuming:
        finishing = {attempt_folder(save.where.identity, save.step) for save in choice.unfinished}
        folders = (folder for folder in unfinished_attempts(run) if folder not in finishing)
        choice.skipped += [Skipped(storage.describe(attempt_path(f)), "its save never finished") for f in folders]
    for _, healthy, _, candidate, fault in options:
        if why := fault or (None if healthy or step is not None else UNHEALTHY):
            choice.skipped.append(Skipped(describe(storage, candidate), why))
        elif candidate.key not in failed:
            choice.candidate = candidate
            break
    if step is None:
        taken = order_of(choice.candidate.identity) if choice.candidate and choice.candidate.identity else (0, 0)
        gone = [found for found in run.deleted if run.is_current(found) and order_of(found.identity) > taken]
        choice.skipped += [Skipped(storage.describe(found.path), "its folder was deleted") for found in gone]
    if choice.candidate is None and not failed:
        _explain_none(run, step, resuming, choice, bool(options))
    return choice


def _explain_none(run: Run, step: int | None, resuming: bool, choice: Choice, has_options: bool) -> None:
    """Raise, unless it is right to begin at step 0 or the choice already says why there is nothing."""
    if (step is None and run.current) or (not has_options and (step is not None or not resuming)):
        run.choose(step)
    if step is None and (others := [found.step for found in reversed(run.checkpoints) if found.series != SIDE_SERIES]):
        steps = f"restore(step=) returns to any of {some_of(others)}"
        if any(map(run.history.is_current, run.history.deleted)):
            raise NotFoundError(
                f"the checkpoints that the run at {run.url} would go on from have been deleted; {steps}, "
                "and claim(fresh=True) begins at step 0"
            )
        choice.skipped.append(Skipped(f"the checkpoints at {run.url}", f"the run has begun anew since; {steps}"))


def _after_deleted(history: History, witnesses: Iterable[tuple[Identity, Identity]]) -> set[Identity]:
    """The parts that descend from a newest checkpoint whose folder was deleted, which is how users go back."""
    newest = history.newest.get(history.series, (0, 0))
    return {part for part, seen in witnesses if seen in history.deleted and order_of(seen) > newest}


def describe(storage: Storage, candidate: Candidate) -> str:
    if candidate.committed:
        return storage.describe(candidate.path)
    return f"{_ONLY_ON_NODES} {candidate.path.rpartition('/')[2]}"
