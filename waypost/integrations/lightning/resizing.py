"""A fit on another number of ranks, or with another batch size or accumulation: its schedules and its global batch."""

import math
from collections.abc import Mapping
from typing import Any

from waypost.data.layout import SAMPLES, Dealer
from waypost.data.loader import DataLoader
from waypost.data.remainder import Resize
from waypost.integrations.global_batch import GlobalBatch, is_elastic, refuse_resizing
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
        configs = self._trainer.lr_scheduler_configs
        self._schedules = [Schedule(config.scheduler) for config in configs if config.interval == "step"]
        self._knew_the_loader = self._loop._combined_loader is not None

    def state(self) -> dict[str, Any]:
        return {"accumulation": self._accumulation, "schedules": [schedule.state() for schedule in self._schedules]}

    def adapt_schedules(
        self, saved: dict[str, Any], batches: float, done: int, done_now: int, is_resized: bool
    ) -> None:
        """`done` of the saved epoch's `batches` batches have become `done_now` of today's."""
        trainer, resize = self._trainer, None
        is_resized |= saved["accumulation"] != self._accumulation
        if is_resized and math.isfinite(batches) and math.isfinite(self._loop.max_batches):
            steps = math.ceil(batches / saved["accumulation"])
            steps_now = math.ceil(self._loop.max_batches / self._accumulation)
            epoch, is_over = self._loop.epoch_progress.current.processed, done_now == self._loop.max_batches
            before = epoch * steps + math.ceil(done / saved["accumulation"])
            after = epoch * steps_now + (steps_now if is_over else done_now // self._accumulation)
            if trainer.max_steps < 0 or 0 <= trainer.max_epochs * steps_now < trainer.max_steps:
                resize = Resize(steps_now / steps, before, after)
        is_stale = self.note.get("asked") != self.note.get("total") and not self._knew_the_loader
        for schedule, state in zip(self._schedules, saved["schedules"], strict=False):
            schedule.adapt(state, resize, follows_epochs=True, prefers_saved=is_stale)
