"""What a run has been promised so far, worked out from its journal alone, and whether that is kept."""

from collections import defaultdict
from collections.abc import Iterable

import waypost
from scripts.soaks.saving.job import Setup, mark_of
from scripts.soaks.saving.journal import Event
from scripts.soaks.saving.truth import START, Mark, State
from waypost.universal_format.run_listing import RunListing, read_run
from waypost.universal_format.storage import open_storage

_IN_MEMORY = {"memory", "peer"}


class BrokenPromiseError(Exception):
    pass


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise BrokenPromiseError(otherwise)


class Promises:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._levels: defaultdict[Mark, set[str]] = defaultdict(set)
        # Whether each save asked for a pin.
        self._saves: dict[Mark, bool] = {}
        # Saves that a life staged before it died. A later life has committed since, and had to finish these first.
        self._finished: set[Mark] = set()
        # Whether each save is pinned; None while that is being changed.
        self._pins: dict[Mark, bool | None] = {}
        self._restored: dict[int, Mark] = {}
        # The state that each life had when it began to close.
        self._last: dict[int, Mark] = {}

    @property
    def newest(self) -> Mark:
        """No restart may come back with less."""
        return max((mark for mark, levels in self._levels.items() if levels), default=START)

    def lose_memory(self, *, of_one_node: bool = False) -> None:
        for levels in self._levels.values():
            # Parity is spent by the loss, since a restore does not make it again.
            survives = of_one_node and "peer" in levels
            levels -= _IN_MEMORY
            levels |= {"memory"} if survives else set()

    def follow(self, events: Iterable[Event]) -> None:
        for event in events:
            mark = Mark(*event.get("mark", START))
            match event["kind"]:
                case "saving":
                    self._saves[mark] = event["pin"]
                case "reached":
                    self._reach(mark, event["levels"])
                case "ending":
                    self._last[event["life"]] = mark
                case "closed" if (last := self._last[event["life"]]) != START:
                    # A clean close commits the newest state, even one that it only restored from the nodes.
                    self._reach(last, ["root"])
                case "pinning" | "unpinning" | "pinned" | "unpinned":
                    self._change_pin(mark, event["kind"])
                case "restored":
                    self.check_restore(event)
                    other = self._restored.setdefault(event["life"], mark)
                    require(other == mark, f"one rank restored {mark} and another {other}")
                    # What one restart found, the next must find too.
                    self._levels[mark].add("memory")

    def check_restore(self, event: Event) -> None:
        mark, report = Mark(*event["mark"]), event["report"]
        require(not event["wrong"], f"{mark} was restored with a wrong {' and '.join(event['wrong'])}: {report}")
        levels = " and ".join(sorted(self._levels.get(self.newest, ())))
        require(mark >= self.newest, f"{self.newest} had reached {levels}, but the restart got {mark}: {report}")

    def check_root(self) -> RunListing:
        """All that the root lists is exact, and it lists all that retention must keep. Nothing is changed."""
        run = read_run(open_storage(self._setup.url))
        require(not run.damage, f"the log is damaged: {run.damage}")
        listed = {mark_of(checkpoint): checkpoint for checkpoint in run.checkpoints}
        for mark, checkpoint in listed.items():
            state = State(self._setup.rows)
            waypost.load(f"{self._setup.url}/{checkpoint.path}", into=state, local=True)
            require(state.mark == mark and not state.wrong_parts(1), f"{checkpoint.folder} does not hold {mark}")
        keep, every = self._setup.options["keep"], self._setup.options["keep_every"]
        for mark in self._finished.union(mark for mark, levels in self._levels.items() if "root" in levels):
            newer = [other for other in listed if other > mark]
            is_milestone = every and mark.step % every == 0 and all(other.step != mark.step for other in newer)
            may_be_retired = len(newer) >= keep and not is_milestone
            require(mark in listed or may_be_retired, f"the save of {mark} is lost: the root has {list(listed)}")
        pinned = {mark for mark, checkpoint in listed.items() if checkpoint.folder in run.pinned}
        # A save is never listed without the pin that it asked for, even before that is acknowledged.
        asked = {mark: True for mark in listed if self._saves.get(mark)}
        for mark, is_pinned in (asked | self._pins).items():
            require(is_pinned in (None, mark in pinned), f"the pin of {mark} {'is lost' if is_pinned else 'is back'}")
        return run

    def _change_pin(self, mark: Mark, kind: str) -> None:
        if kind != "pinning" or not self._pins.get(mark):
            self._pins[mark] = {"pinned": True, "unpinned": False}.get(kind)

    def _reach(self, mark: Mark, levels: list[str]) -> None:
        self._levels[mark].update(levels)
        if "root" in levels:
            if self._saves.get(mark):
                self._pins.setdefault(mark, True)
            self._finished |= {saved for saved in self._saves if saved.life < mark.life and self._levels.get(saved)}
