"""The `Trainer` on another number of ranks, or with another batch size or accumulation, than it was saved with."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from waypost.data.layout import STREAM
from waypost.data.loader import is_stream
from waypost.integrations.accelerate import unwrapped
from waypost.integrations.arguments import RunArguments
from waypost.integrations.global_batch import (
    GLOBAL_BATCH,
    GlobalBatch,
    batch_note,
    check_sizes,
    is_elastic,
    pace_of,
    refuse_resizing,
)
from waypost.integrations.resumable_loader import ResumableLoader
from waypost.integrations.schedules import Schedule
from waypost.integrations.sources import Resume
from waypost.integrations.transformers.folders import stock_size
from waypost.integrations.transformers.streams import StreamBatches
from waypost.universal_format.storage import Url

_SCHEDULE = "the schedule"


def data_ranks(trainer: Any) -> int:
    """How many ranks take different data."""
    total = trainer.get_total_train_batch_size(trainer.args)
    return int(total // trainer._train_batch_size // trainer.args.gradient_accumulation_steps)


def keep_global_batch(trainer: Any, url: Url, options: Mapping[str, Any], resume: Resume) -> dict[str, Any]:
    """In an elastic job, change the arguments so that they make the run's global batch. Returns notes to save."""
    if is_stream(trainer.train_dataset):
        return {}
    args, ranks = trainer.args, data_ranks(trainer)
    asked = args.per_device_train_batch_size, args.gradient_accumulation_steps
    # TRL's GRPO and RLOO generate for several batches at once.
    generated = getattr(args, "generation_batch_size", None) or 0
    if trainer.accelerator.split_batches:
        if is_elastic():
            check_sizes(asked[0], args.world_size, args.world_size // ranks)
        return {}
    if not is_elastic():
        # An elastic job may continue this run.
        return {GLOBAL_BATCH: batch_note(args.world_size, ranks * asked[0] * asked[1], generated)}
    stock = partial(stock_size, args.output_dir, resume, args.world_size // ranks)
    batch = GlobalBatch(url, options, args.world_size, resumes=resume is not False, otherwise=stock)
    size, count, generated = batch.split(ranks, *asked, also=generated)
    args.per_device_train_batch_size, args.gradient_accumulation_steps = size, count
    trainer._train_batch_size = args.train_batch_size
    if generated:
        args.generation_batch_size, args.steps_per_generation = generated, generated // ranks // size
    if (plugin := trainer.accelerator.state.deepspeed_plugin) is not None:
        sizes = {"train_micro_batch_size_per_gpu": size, "gradient_accumulation_steps": count}
        plugin.deepspeed_config.update(sizes, train_batch_size=ranks * size * count)
    return {GLOBAL_BATCH: batch.note}


class RunLength:
    """Fits the step count, the epochs and the schedule to the data position. Make it before the restore.

    The step count never goes back, since it names the checkpoints. So after a change of the global batch it differs by
    the loader's `step_offset` from the count at which transformers expects that position.
    """

    def __init__(self, trainer: Any, loader: ResumableLoader | StreamBatches, *, keeps_position: bool) -> None:
        self._trainer, self._loader = trainer, loader
        self._max_steps = trainer.state.max_steps
        self._schedule = Schedule(unwrapped(trainer.lr_scheduler))
        if isinstance(loader, StreamBatches):
            return
        loader.advice = "To begin the epoch anew, set ignore_data_skip=True"
        args, layout = trainer.args, loader.dealer.layout
        if layout.kind == STREAM and hasattr(args, "generation_batch_size"):
            loader.dealer.depend_on(
                {name: getattr(args, name) for name in ("generation_batch_size", "steps_per_generation")}
            )
            if keeps_position:
                refuse_resizing("TRL builds its stream of prompts from the batch size")
        if keeps_position and not layout.is_shared:
            refuse_resizing("each rank reads data of its own")

    def fit(self, arguments: RunArguments, epochs: int) -> int:
        """Call it after each restore, whether or not that found something. Returns the number of epochs of the run."""
        trainer, loader = self._trainer, self._loader
        by_epochs, note = trainer.args.max_steps < 0, arguments.notes.get(GLOBAL_BATCH)
        if trainer.state.global_step:
            saved, resize = arguments.saved_notes.get(_SCHEDULE), loader.resize if by_epochs else None
            # The Trainer builds its own schedule from the changed arguments, but the script has not.
            pace = 1 if trainer._created_lr_scheduler else pace_of(note)
            self._schedule.adapt(saved, resize, by_epochs=by_epochs, pace=pace)
        arguments.notes[_SCHEDULE] = self._schedule.state()
        if loader.resize is not None and getattr(trainer, "_buffered_inputs", ()) is None:
            # With None, TRL works out from the step count where a generation begins.
            per_generation = trainer.args.steps_per_generation * getattr(trainer, "num_iterations", 1)
            trainer._buffered_inputs = None if loader.batches % per_generation else []
        if by_epochs:
            trainer.state.max_steps = self._max_steps + loader.step_offset
        elif isinstance(loader, ResumableLoader) and loader.step_offset and (steps := loader.dealer.layout.steps):
            epochs = trainer.state.num_train_epochs = -((loader.step_offset - trainer.state.max_steps) // steps)
        return epochs
