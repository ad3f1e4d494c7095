"""Copying each checkpoint for the drill to compare. The program resumes from its own, which are made as ever."""

import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import sleep
from typing import Any

from waypost.checkpoint import one_shot
from waypost.checkpoint.checkpointer import Checkpointer
from waypost.checkpoint.levels.cluster import LevelOptions
from waypost.checkpoint.reports import SaveHandle
from waypost.drill import records
from waypost.drill.agent import own_files
from waypost.drill.agent.variables import variables_outside
from waypost.universal_format.storage import Url, detour, location_of


@dataclass
class _Progress:
    """Of the process, which may make a new Checkpointer for each save."""

    restored: set[str] = field(default_factory=set)
    root: str | None = None
    step: int | None = None
    number: int = 0
    counted: int = 0


_progress = _Progress()


class Recorder:
    """`options` are those that it takes to save the same state on the same ranks."""

    def __init__(self, drill: Path, url: Url, options: dict[str, Any]) -> None:
        self._drill, self._options = drill, options
        self._orders = records.orders_in(drill)
        self._run = drill / self._orders.run
        self._watch = own_files.watch(drill)
        detour.divert(location_of(url))

    def levels(self, levels: LevelOptions) -> LevelOptions:
        live = self._drill / detour.LIVE
        return replace(levels, staging_dir=str(live / "memory"), local_dir=levels.local_dir and str(live / "disk"))

    def restored(self, checkpointer: Checkpointer, found: bool, level: str | None) -> None:
        self._watch.end_restart()
        _progress.restored.add(checkpointer.url)
        records.post(self._run / records.RESTORED, records.Restored(checkpointer.url, found, level))

    def checkpointed(self, checkpointer: Checkpointer, handle: SaveHandle) -> None:
        """Collective."""
        self._watch.end_restart()
        # Whatever is killed has then been kept, and no snapshot is skipped for want of a slot.
        checkpointer.wait()
        root, step, progress = checkpointer.url, handle.step, _progress
        # One that was never restored from, beside one that was, is for exports such as the best weights.
        if progress.root is None and (root in progress.restored or not progress.restored):
            progress.root = root
        if root != progress.root or handle.wait().skipped or (step is not None and step == progress.step):
            return
        is_repeat = not progress.number and step is not None and step == self._orders.resumes
        progress.step, progress.number, progress.counted = step, progress.number + 1, progress.counted + (not is_repeat)
        state, coordinator = checkpointer.state, checkpointer._session.coordinator
        copy = one_shot.save(self._run / records.COPIES, state, step, **self._options).url or ""
        variables = variables_outside(state, self._orders.with_sums)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        numbers, healthy = (progress.number, progress.counted), handle.wait().healthy
        seen = records.Seen(*numbers, step, coordinator.rank, coordinator.size, root, copy, variables, healthy)
        records.post(self._run / records.SEEN, seen)
        if progress.counted >= self._orders.stop_after:
            # The drill kills all ranks once they are here. One that went first would make the others fail.
            sleep(2 * self._orders.timeout)
            os.kill(os.getpid(), signal.SIGKILL)
