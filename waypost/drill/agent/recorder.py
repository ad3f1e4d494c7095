"""Copying each checkpoint for the drill to compare. The program resumes from its own checkpoints, not from these."""

import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import sleep

from waypost.checkpoint import one_shot
from waypost.checkpoint.hooks import ObservedEngine, Observer
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import RestoreReport, SaveHandle
from waypost.drill import records
from waypost.drill.agent.own_files import FileWatch
from waypost.drill.agent.variables import variables_outside


@dataclass
class _Progress:
    """How far the run has come. It belongs to the process, since a program may make a Checkpointer for each save."""

    restored: set[str] = field(default_factory=set)
    # The root that is being compared, its last step, how many checkpoints it has had, and how many of them count.
    root: str | None = None
    step: int | None = None
    number: int = 0
    counted: int = 0


_progress = _Progress()


class Recorder(Observer):
    def __init__(self, drill: Path, watch: FileWatch, options: CheckpointerOptions) -> None:
        self._watch, self._orders = watch, records.orders_in(drill)
        self._run = drill / self._orders.run
        # What it takes to save the same state on the same ranks.
        self._options = {name: getattr(options, name) for name in ("group", "local", "timeout", "check_replicas")}

    def restored(self, engine: ObservedEngine, report: RestoreReport) -> None:
        self._watch.end_restart()
        _progress.restored.add(engine.url)
        records.post(self._run / records.RESTORED, records.RestoreRecord(engine.url, report.found, report.level))

    def started(self, engine: ObservedEngine, handle: SaveHandle) -> None:
        self._watch.end_restart()
        # So that the kill cannot lose this checkpoint, and no snapshot is skipped for want of a slot.
        engine.wait()
        root, step, progress = engine.url, handle.step, _progress
        # A root that was never restored from, beside one that was, is for exports such as the best weights.
        if progress.root is None and (root in progress.restored or not progress.restored):
            progress.root = root
        if root != progress.root or handle.wait().skipped or (step is not None and step == progress.step):
            return
        is_repeat = not progress.number and step is not None and step == self._orders.resumes
        progress.step, progress.number, progress.counted = step, progress.number + 1, progress.counted + (not is_repeat)
        state = engine.state
        copy = one_shot.save(self._run / records.COPIES, state, step, **self._options).url or ""
        variables = variables_outside(state, self._orders.with_sums)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        numbers, healthy = (progress.number, progress.counted), handle.wait().healthy
        seen = records.RankRecord(*numbers, step, engine.rank, engine.size, root, copy, variables, healthy)
        records.post(self._run / records.SEEN, seen)
        if progress.counted >= self._orders.stop_after:
            # The drill kills all ranks once they are here. A rank that died earlier would make the others fail.
            sleep(2 * self._orders.timeout)
            os.kill(os.getpid(), signal.SIGKILL)
