"""A folder that Accelerate's `save_state` wrote. It records no step and no epoch, so these are worked out."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.reports import RestoreReport
from waypost.data.position import Position
from waypost.data.remainder import Resize
from waypost.data.replay import RngSnapshot
from waypost.errors import MismatchError, NotFoundError, WaypostError, some_of
from waypost.integrations.accelerate_hooks import has_load_hooks, is_sharded, run_load_hooks
from waypost.integrations.common import batch_size_of
from waypost.integrations.prepared_position import base_loader_of
from waypost.integrations.resumable_loader import ResumableLoader
from waypost.integrations.stock.choice import Found, announce
from waypost.integrations.stock.folder import StockFolder
from waypost.integrations.stock.loading import Wanted, check_whole, load_folder, set_generators
from waypost.integrations.stock.order import EpochOrder, check_position
from waypost.reshard.formats.stock.folder import counted_steps, name_at, step_in_name
from waypost.reshard.formats.stock.generators import ACCELERATE_KEYS
from waypost.reshard.model.contents import MODEL, STEP

_GENERATORS = "random_states_{}.pkl"


def find_states(parents: Iterable[Path]) -> list[Found]:
    """The folders directly inside `parents` that `save_state` has written, or has begun to."""
    paths = [path for parent in dict.fromkeys(it.absolute() for it in parents) for path in parent.glob("*/")]
    is_automatic = re.compile(r"checkpoints/checkpoint_\d+").fullmatch
    return [describe(it) for it in paths if _ranks_of(it) or is_automatic(f"{it.parent.name}/{it.name}")]


def find_named(path: Path) -> list[Found]:
    """The folders inside the one that the user has named, or else that one itself."""
    inside = [] if _ranks_of(path) else find_states([path, path / "checkpoints"])
    return inside or ([describe(path)] if path.is_dir() else [])


def describe(path: Path) -> Found:
    step = step_in_name(path.name)
    return Found.at(path, _counted_steps(path) if step is None else step, _GENERATORS.format(0), "optimizer.bin")


def _ranks_of(path: Path) -> int:
    numbers = [file.stem.rpartition("_")[2] for file in path.glob(_GENERATORS.format("*"))]
    return max((int(number) + 1 for number in numbers if number.isdecimal()), default=0)


def _counted_steps(path: Path) -> int | None:
    with suppress(WaypostError):
        folder = StockFolder(path)
        if (engine := folder.deepspeed(0)) is not None:
            return engine.step
        return counted_steps(folder.optimizer(0))
    return None


class AccelerateState:
    """Loads such a folder into what `accelerator` has prepared, which is `objects`, and into `loader`."""

    def __init__(
        self,
        accelerator: Any,
        objects: dict[str, Any],
        loader: ResumableLoader | None,
        skip: Sequence[str],
        strict: bool,
    ) -> None:
        self._accelerator, self._wanted = accelerator, Wanted(objects, is_sharded(accelerator), skip, strict)
        self._loader = None if self._wanted.skips("data") else loader

    def check(self, folders: list[Found], folder: StockFolder) -> None:
        """Raise CorruptError unless `folder`, which is one of `folders`, is whole."""
        check_whole(folder, self._wanted, with_weights=not has_load_hooks(self._accelerator))
        # Nothing records how many ranks there were, but a folder beside this one may show that one's file is missing.
        rank, size = self._accelerator.process_index, self._accelerator.num_processes
        is_same_size = any(_ranks_of(Path(found.path)) == size for found in folders)
        folder.check(_GENERATORS.format(rank if is_same_size or rank < _ranks_of(folder.path) else 0))

    def load(
        self,
        checkpointer: Checkpointer,
        found: Found,
        others: Sequence[str],
        step: int | None = None,
        position: tuple[int, int] | None = None,
    ) -> RestoreReport:
        """Collective. `others` are the keys of the program's own state, which no such folder has."""
        accelerator, folder, engine = self._accelerator, StockFolder(found.path), engine_of(checkpointer)
        ranks, wanted = engine.decide_on_rank_zero("counting ranks", lambda: _ranks_of(folder.path)), self._wanted
        call = f"load_state({found.path!r}"
        own_file = _GENERATORS.format(engine.rank if engine.rank < ranks else 0)
        saved: dict[str, Any] = {}
        places: list[Position] = []
        reached = found.step if step is None else step

        def check() -> None:
            if wanted.strict and (lacking := [key for key in others if not wanted.skips(key)]):
                raise NotFoundError(
                    f"{found.path} cannot hold {some_of(lacking)}; set that as it was then, and call "
                    f"{call}, skip={lacking}) in place of restore()"
                )
            registered = sum(key.startswith("registered") for key in wanted.objects)
            if wanted.strict and folder.has(name := f"custom_checkpoint_{registered}.pkl"):
                raise MismatchError(f"{found.path} has {name}, and nothing is registered for checkpointing to take it")
            saved.update(folder.load(own_file))
            if reached is None or (step is None and folder.has("scaler.pt") and step_in_name(folder.path.name) is None):
                # A scaler skips steps, which the optimizer then does not count.
                raise NotFoundError(f"{found.path} does not say at which step it was saved; call {call}, step=)")
            if self._loader is not None:
                steps = self._optimizer_steps(folder, step)
                place = self._given(*position) if position else self._worked_out(steps, ranks, saved.get(STEP, 0))
                if place is None:
                    raise NotFoundError(
                        f"{found.path} does not say where in the data it was saved, and its {ranks} rank(s) and counts "
                        f"of steps do not tell; call {call}, position=(epoch, samples)), with the samples that all "
                        'ranks had read in that epoch, or with skip=["data"] to begin the data anew'
                    )
                check_position(self._loader, place)
                places.append(place)

        engine.check_on_every_rank("placing the run", check)
        # The hooks may draw random numbers, which the run did not before its first pass.
        at_start = RngSnapshot.now()
        models: list[Any] = []
        engine.check_on_every_rank(
            "calling the load hooks", lambda: models.extend(run_load_hooks(accelerator, found.path))
        )
        # As in `load_state`, the models that are left take the files in order.
        objects = {key: it for key, it in wanted.objects.items() if not re.fullmatch(rf"{MODEL}(_\d+)?", key)}
        objects |= {name_at(MODEL, index): model for index, model in enumerate(models)}
        report = load_folder(checkpointer, folder, replace(wanted, objects=objects))
        at_start.restore()
        order = EpochOrder(self._loader, places[0]) if self._loader is not None else None
        notes = report.notes + set_generators(saved, ACCELERATE_KEYS, reached or 0, engine.rank, ranks)
        count = saved.get(STEP, 0)
        if order is not None and self._loader is not None:
            notes += order.start()
            self._loader.resize = self._resize(self._optimizer_steps(folder, step) or reached)
            count = self._loader.batches if count and ranks != engine.size else count
        accelerator.step = count - count % accelerator.gradient_accumulation_steps
        return announce(checkpointer, replace(report, step=reached or 0, world_size=ranks, notes=notes))

    def _resize(self, steps: int | None) -> Resize | None:
        """The folder records no batch size, so a change shows only in the `steps` that led to the loader's position."""
        assert self._loader is not None
        loader, layout = self._loader, self._loader.dealer.layout
        if not steps or (loader.epoch and layout.steps is None):
            return None
        after = loader.epoch * (layout.steps or 0) + ceil(loader.batches / layout.accumulation)
        return Resize(after / steps, steps, after) if after else None

    def _optimizer_steps(self, folder: StockFolder, given: int | None) -> int | None:
        """None if the folder's name and its optimizer disagree. Some scripts name a folder by its batches."""
        named = step_in_name(folder.path.name) if given is None else given
        counted = None if folder.has("scaler.pt") else _counted_steps(folder.path)
        if named is None or counted is None:
            return counted if named is None else named
        accumulation = self._accelerator.gradient_accumulation_steps
        return counted if named == counted or (accumulation > 1 and counted < named <= counted * accumulation) else None

    def _worked_out(self, steps: int | None, ranks: int, accumulated: int) -> Position | None:
        """The position after so many steps, if whole passes of today's size fit the count that `accumulate` kept."""
        assert self._loader is not None
        accumulation = self._accelerator.gradient_accumulation_steps
        if steps is None or ranks != self._accelerator.num_processes:
            return None
        epoch, batches = 0, steps * accumulation
        with suppress(TypeError):
            if self._accelerator.gradient_state.sync_with_dataloader:
                epoch, done = divmod(steps, ceil(len(self._loader) / accumulation))
                batches = done * accumulation
            else:
                epoch, batches = divmod(batches, len(self._loader))
        # It is 0 in a loop with no `accumulate`, and runs on through the epochs if they do not end an accumulation.
        expected = batches if self._accelerator.gradient_state.sync_with_dataloader else steps * accumulation
        return Position(epoch, batches, ranks, None, accumulation) if accumulated in (0, expected) else None

    def _given(self, epoch: int, samples: int) -> Position:
        assert self._loader is not None
        size, accumulation = self._accelerator.num_processes, self._accelerator.gradient_accumulation_steps
        together = getattr(self._loader, "total_batch_size", None) or batch_size_of(base_loader_of(self._loader)) or 1
        if samples % (together * accumulation) == 0:
            return Position(epoch, samples // together, size, None, accumulation)
        return Position(epoch, samples, 1, 1)
