"""SIGKILL a job at random moments of saving, snapshots, retention and restoring, and check each restart.

The seed fixes every job and where each kill is aimed. How far the other threads have come by then is left to chance.
"""

import os
import shutil
import statistics
import time
from collections import Counter, defaultdict, deque
from contextlib import ExitStack
from random import Random
from unittest import mock

from scripts.soaks.kills.aim import Aim
from scripts.soaks.kills.defects import DEFECTS
from scripts.soaks.saving.job import DEADLINE_SECONDS, Life, Setup, draw_actions, draw_options, live
from scripts.soaks.saving.journal import Event, Journal, read_events
from scripts.soaks.saving.promises import Promises, require
from scripts.soaks.saving.series import Tally, Trial, parser_of, play_series
from tests.ranks import start_ranks
from tests.services.s3_server import S3Server, running_server
from waypost.checkpoint.levels.node_store import NodeStore, node_stores_here
from waypost.checkpoint.reports import MEMORY
from waypost.universal_format.rank_files import SHARED, origin_of
from waypost.universal_format.storage import open_storage

_KILLS_PER_RUN = 12
# The layouts among which a run's lives choose: a letter for each rank, which names its node.
_LAYOUTS = [["a"], ["a"], ["a", "aa", "aa", "aaa"], ["a", "aa"], ["ab", "ab", "aab"], ["abc"]]
# The sizes of the state. The larger ones take direct writes, and the largest is uploaded in parts.
_ROWS = [24] * 4 + [2500] * 3 + [20_000]


def main(arguments: list[str] | None = None) -> int:
    parser = parser_of("kills", __doc__, faults=1000)
    parser.add_argument("--store", choices=["disk", "s3", "both"], default="both")
    parser.add_argument("--defect", choices=DEFECTS, help="break the product in this way, to see the soak fail")
    options = parser.parse_args(arguments)
    command = f"scripts/soak kills --store {options.store}" + (f" --defect {options.defect}" if options.defect else "")
    with ExitStack() as stack:
        stores: list[S3Server | None] = [] if options.store == "s3" else [None]
        if options.store != "disk":
            stores.append(server := stack.enter_context(running_server()))
            stack.enter_context(mock.patch.dict(os.environ, server.environment(), clear=True))
        return play_series(command, options, Killer(stores, options.defect).play)


class Killer:
    """Runs take turns among `stores`, in which None is the disk."""

    def __init__(self, stores: list[S3Server | None], defect: str | None = None) -> None:
        self._stores, self._defect = stores, defect
        # How long each phase has lately taken, for each store and size.
        self._seconds: defaultdict[tuple[str, int, str], deque[float]] = defaultdict(lambda: deque(maxlen=15))

    def play(self, trial: Trial, tally: Tally) -> None:
        random, server = trial.random, self._stores[trial.number % len(self._stores)]
        options = draw_options(random, random.choice([None, trial.folder / "disk"]))
        options |= {"staging_dir": trial.memory, "memory": random.random() < 0.85}
        url = f"s3://{server.bucket}/{trial.folder.name}/run" if server else str(trial.folder / "run")
        setup, layouts = Setup(url, trial.folder, random.choice(_ROWS), options), random.choice(_LAYOUTS)
        store, promises, kills = server.kind if server else "disk", Promises(setup), 0
        try:
            for number in range(1, 4 * _KILLS_PER_RUN):
                # Some restarts have no step left to take.
                actions = draw_actions(random, random.choice([0, *[6] * 7]), snapshots=options["memory"])
                life = Life(number, random.choice(layouts), actions)
                if number > 1 and options["memory"]:
                    tally.count("before a restart, memory was lost on", _lose_memory(random, setup, life, promises))
                phases = self._spend(setup, store, life, self._draw_aim(random, setup, store, life), promises, tally)
                if phases is not None:
                    kills, tally.faults = kills + 1, tally.faults + 1
                    tally.count("kills by store", store)
                    tally.count("kills by ranks/nodes", f"{len(life.nodes)}/{len(set(life.nodes))}:")
                    tally.count("the victim was in", *phases or ["none of these"])
                if kills == min(_KILLS_PER_RUN, trial.faults_left) or (kills and trial.is_late):
                    break
            require(kills, "no kill landed")
            last = Life(number + 1, life.nodes, ["save"])
            self._spend(setup, store, last, Aim(defect=self._defect), promises, tally)
            _check_tidy(setup, promises, server)
        except BaseException:
            for key in server.keys(url) if server else ():
                (trial.folder / "run" / key).parent.mkdir(parents=True, exist_ok=True)
                stored = server.client.get_object(Bucket=server.bucket, Key=f"{server.key_of(url)}/{key}")
                (trial.folder / "run" / key).write_bytes(stored["Body"].read())
            raise

    def _draw_aim(self, random: Random, setup: Setup, store: str, life: Life) -> Aim:
        saves = sum(action.startswith("save") for action in life.actions)
        snapshots, on_disk = len(life.actions) - saves, "local_dir" in setup.options
        # How often each phase is likely to be entered.
        entries = {"restore": 1, "claim": 1, "finishing": 1, "pinning": 1, "node retention": 4 if on_disk else 1}
        entries |= dict.fromkeys(["save staging", "save sealing", "upload", "commit", "retention"], saves)
        entries |= dict.fromkeys(["snapshot staging", "snapshot sealing"], snapshots)
        entries |= {"local disk": saves * on_disk, "parity": snapshots * (len(set(life.nodes)) > 1)}
        phases = [phase for phase, count in entries.items() if count]
        phase = random.choice([*phases, "restore", *["commit", "retention"] * bool(saves)])
        rank = random.randrange(len(life.nodes)) * (phase not in ("claim", "commit", "retention", "pinning"))
        usual = statistics.median(self._seconds[store, setup.rows, phase] or [0.003])
        return Aim(rank, phase, random.randrange(entries[phase]), random.random() * usual, self._defect)

    def _spend(
        self, setup: Setup, store: str, life: Life, aim: Aim, promises: Promises, tally: Tally
    ) -> list[str] | None:
        """The phases that the victim died in; None if it closed first."""
        Journal(setup.journal, life.number).write("planned", plan=f"{setup} {life} {aim}")
        start = setup.journal.stat().st_size
        with start_ranks(life.world_size, live, setup, life, aim) as ranks:
            ranks.outcomes(2 * DEADLINE_SECONDS, ranks=range(len(life.nodes)) if aim.rank is None else [aim.rank])
            # As under a launcher, the others outlive the victim for a moment.
            time.sleep(0.05 * (life.number % 3) * bool(life.world_size))
        events = list(read_events(setup.journal, start))
        death = min((event["fires"] for event in events if event["kind"] == "armed"), default=time.monotonic())
        for event in events:
            if event["kind"] == "raised":
                require(event["on_purpose"] and event["time"] > death, f"rank {event['rank']} raised {event['error']}")
            elif event["kind"] == "waited" and event["snapshot"] and event["time"] < death:
                is_protected = "peer" in event["levels"] or len(set(life.nodes)) == 1
                require(event["levels"] and is_protected, f"before any kill, a snapshot reached only {event['levels']}")
            elif event["kind"] == "left":
                self._seconds[store, setup.rows, event["phase"]].append(event["seconds"])
            elif event["kind"] == "restored" and event["rank"] == 0:
                tally.count("restarts checked, by level", event["level"] or "nothing yet")
        promises.follow(events)
        promises.check_root()
        return _last_phases([event for event in events if event["rank"] == (aim.rank or 0)])


def _lose_memory(random: Random, setup: Setup, life: Life, promises: Promises) -> str:
    """Wipe the shared memory of some nodes or of none, as a reboot does, and return which for the tally."""
    nodes, draw = sorted(set(life.nodes)), random.random()
    if draw < 0.15:
        lost, where = nodes, "all nodes"
    elif draw < 0.5 and len(nodes) > 1:
        lost, where = [random.choice(nodes)], "one of several nodes"
    else:
        return "no node"
    Journal(setup.journal, life.number).write("memory lost", nodes=lost)
    for node in lost:
        node_store = NodeStore.of(MEMORY, str(setup.options["staging_dir"]), open_storage(setup.url), node)
        shutil.rmtree(node_store.path, ignore_errors=True)
    promises.lose_memory(of_one_node=lost != nodes)
    return where


def _last_phases(events: list[Event]) -> list[str] | None:
    kinds = {event["kind"] for event in events}
    if "closed" in kinds:
        return None
    require("armed" in kinds, "a rank died that was not killed")
    entered, left = (Counter(e["phase"] for e in events if e["kind"] == kind) for kind in ("entered", "left"))
    return list(entered - left)


def _check_tidy(setup: Setup, promises: Promises, server: S3Server | None) -> None:
    """After a life that saved and closed, nothing is left of what the kills cut short."""
    checkpoints = promises.check_root().checkpoints
    listed = {checkpoint.folder for checkpoint in checkpoints}
    needed = {origin for checkpoint in checkpoints for origin in checkpoint.shared}
    shared = open_storage(setup.url).list(SHARED) + (server.uploads(f"{setup.url}/{SHARED}") if server else [])
    require(needed, "no checkpoint has a shared file")
    require(not (unused := [name for name in shared if origin_of(name) not in needed]), f"the root still has {unused}")
    place = f"{setup.url}/checkpoints"
    paths = server.keys(place) + server.uploads(place) if server else os.listdir(place)
    require(not (litter := {path.partition("/")[0] for path in paths} - listed), f"the root still holds {litter}")
    for node_store in node_stores_here(str(setup.options["staging_dir"]), str(setup.folder / "disk")):
        if node_store.path.startswith((str(setup.folder), str(setup.options["staging_dir"]))):
            held = {part and part.label.identity for part in map(node_store.part_in, node_store.folders())}
            room = setup.options["local_keep"] if node_store.level == "disk" else 0
            require(None not in held and len(held) <= room, f"{node_store.path} still holds {held}")
