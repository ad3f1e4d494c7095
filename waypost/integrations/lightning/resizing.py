"""A fit on another number of ranks, or with another batch size or accumulation: its schedules and its global batch."""

import math
from collections.abc import Mapping
from typing import Any

from waypost.data.layout import SAMPLES, Dealer
from waypost.data.loader import DataLoader
from waypost.data.remainder import Resize
from waypost.integrations.global_batch import GlobalBatch, is_elastic, pace_of, refuse_resizing
from waypost.integrations.lightning.packages import callbacks_of, imported
from waypost.integrations.schedules import Schedule
from waypost.universal_format.storage import Url


class FitSize:
    """Keeps the global batch of a fit in an elastic job, and the schedules in step with the data in any fit."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._batch: GlobalBatch | None = None
        # The script's own settings, which the first loader replaces.
        self._asked = {name: getattr(trainer, name) for name in ("limit_train_batches", "val_check_interval")}
        self._asked_accumulation = self._accumulation = trainer.accumulate_grad_batches
        self._schedules: list[Schedule] = []
        self._knew_the_loader = False
        # What to save under `GLOBAL_BATCH`. It is filled in once there is a loader.
        self.note: dict[str, Any] = {}

    def read_global_batch(self, url: Url, options: Mapping[str, Any], *, resumes: bool) -> None:
        """Collective. Call it before the loader or a schedule is built."""
        if is_elastic():
            self._batch = GlobalBatch(url, options, self._trainer.world_size, resumes=resumes)

    def keep_global_batch(self, loader: Any, dealer: Dealer | None) -> None:
        """Change the accumulation and a loader that was just built, so that they make the run's global batch."""
        if self._batch is None or isinstance(loader, DataLoader):
            return
        layout = None if dealer is None else dealer.layout
        if layout is None or layout.kind != SAMPLES or not (layout.is_shared and layout.batch_size):
            refuse_resizing("the train loader is no DataLoader with a batch_size and one indexed dataset for all ranks")
            return
        trainer, asked = self._trainer, self._asked_accumulation
        is_fixed = trainer.strategy.handles_gradient_accumulation or callbacks_of(
            trainer, "GradientAccumulationScheduler"
        )
        accumulates = trainer.lightning_module.automatic_optimization and not is_fixed
        # Lightning may build its loader again from the same one of the script's.
        size = vars(loader.batch_sampler).setdefault("_asked_size", layout.batch_size)
        size, self._accumulation, _ = self._batch.split(layout.ranks, size, asked, accumulates=accumulates)
        self.note.update(self._batch.note)
        loader.batch_sampler.batch_size = size
        if loader.batch_size is not None:
            vars(loader)["batch_size"] = size
        if accumulates:
            trainer.accumulate_grad_batches = self._accumulation
        for name, batches in self._asked.items():
            if type(batches) is int:
                setattr(trainer, name, math.ceil(batches * self._accumulation / asked))
        parse = imported(trainer, "trainer.connectors.data_connector")._parse_num_batches
        stage = imported(trainer, "trainer.states").RunningStage.TRAINING
        self._loop._combined_loader.limits = [parse(stage, len(loader), trainer.limit_train_batches)]

    def note_schedules(self) -> None:
        """Call it once the schedulers are built, and before the restore."""
        self._schedules = [Schedule(config.scheduler) for config in self._stepped_configs]
        self._knew_the_loader = self._loop._combined_loader is not None

    def state(self) -> dict[str, Any]:
        return {"accumulation": self._accumulation, "schedules": [schedule.state() for schedule in self._schedules]}

    def adapt_schedules(
        self, saved: dict[str, Any], batches: float, done: int, done_now: int, is_resized: bool
    ) -> None:
        """`done` of the saved epoch's `batches` batches have become `done_now` of today's."""
        resize = None
        is_resized |= saved["accumulation"] != self._accumulation
        if is_resized and math.isfinite(batches) and math.isfinite(self._loop.max_batches):
            steps = math.ceil(batches / saved["accumulation"])
            before = self._loop.epoch_progress.current.processed * steps + math.ceil(done / saved["accumulation"])
            resize = Resize(self._steps_per_epoch / steps, before, self._steps_until(done_now))
        for schedule, state in zip(self._schedules, saved["schedules"], strict=False):
            self._adapt(schedule, state, resize)

    def adapt_stock_schedules(self, done: int) -> None:
        """After one of Lightning's own files, of another size, with `done` of today's batches done in this epoch."""
        after = self._steps_until(done)
        for schedule, config in zip(self._schedules, self._stepped_configs, strict=False):
            # Not `global_step`, from which the schedule differs if waypost has moved it before.
            if after and (before := getattr(config.scheduler, "last_epoch", 0) * config.frequency):
                self._adapt(schedule, None, Resize(after / before, before, after))

    def _adapt(self, schedule: Schedule, saved: dict[str, Any] | None, resize: Resize | None) -> None:
        trainer, is_finite = self._trainer, math.isfinite(self._loop.max_batches)
        by_epochs = trainer.max_steps < 0 or (
            is_finite and 0 <= trainer.max_epochs * self._steps_per_epoch < trainer.max_steps
        )
        pace = 1 if self._knew_the_loader else pace_of(self.note)
        schedule.adapt(saved, resize if by_epochs else None, by_epochs=by_epochs, pace=pace)

    @property
    def _stepped_configs(self) -> list[Any]:
        return [config for config in self._trainer.lr_scheduler_configs if config.interval == "step"]

    @property
    def _steps_per_epoch(self) -> int:
        steps: float = self._loop.max_batches / self._accumulation
        return math.ceil(steps)

    def _steps_until(self, done: int) -> int:
        """The steps that a fit of today's size takes until `done` batches of this epoch are done."""
        return int(self._loop.epoch_progress.current.processed * self._steps_per_epoch + self.steps_in(done))

    def steps_in(self, batches: int) -> int:
        """The steps that an epoch's first `batches` batches take today."""
        return self._steps_per_epoch if batches == self._loop.max_batches else batches // self._accumulation
