"""What the guard adds to a step of the Trainer and of Lightning."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from threading import Semaphore
from time import perf_counter
from typing import Any

import lightning as L
import torch
import transformers

from scripts.benchmarks.elastic_training import Large
from waypost.integrations.lightning import WaypostCheckpoint
from waypost.integrations.transformers import Trainer

BATCH = 8
# It takes the task, a folder, the number of steps, and whether the guard is on.
Training = Callable[[Large, Path, int, bool], None]


class _Model(L.LightningModule):
    def __init__(self, task: Large) -> None:
        super().__init__()
        self.model, self._task = task.model, task

    def forward(self, index: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self._task.loss(self.model, index.tolist())}

    def training_step(self, batch: Any) -> Any:
        return self(**batch)

    def configure_optimizers(self) -> Any:
        return self._task.optimizer


def _rows(task: Large, steps: int) -> Any:
    return [{"index": index % len(task.data)} for index in range(steps * BATCH)]


def _in_trainer(task: Large, folder: Path, steps: int, guard: bool) -> None:
    args = transformers.TrainingArguments(
        str(folder), use_cpu=True, per_device_train_batch_size=BATCH, max_steps=steps, disable_tqdm=True
    )
    parts = {"train_dataset": _rows(task, steps), "optimizers": (task.optimizer, None)}
    trainer = Trainer(_Model(task), args, guard=guard, checkpoint_options={"signals": ()}, **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def _in_lightning(task: Large, folder: Path, steps: int, guard: bool, **options: Any) -> None:
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callback = WaypostCheckpoint(folder, guard=guard, signals=())
    trainer = L.Trainer(accelerator="cpu", max_steps=steps, callbacks=callback, **options)
    trainer.fit(_Model(task), torch.utils.data.DataLoader(_rows(task, steps), BATCH))


TRAININGS: dict[str, Training] = {
    "Trainer": _in_trainer,
    "Lightning": _in_lightning,
    "Lightning with clipping": partial(_in_lightning, gradient_clip_val=1.0),
}


def mean_step_times(name: str, folder: Path, steps: int) -> list[float]:
    """Without and with the guard. The framework owns the loop, so the two runs take turns in a thread each."""
    turns = [Semaphore(1), Semaphore(0)]

    def run(is_guarded: bool) -> float:
        task, starts, ends = Large(), [], []

        def take_turn() -> None:
            if not turns[is_guarded].acquire(timeout=120):
                raise TimeoutError("the other run has stopped")
            starts.append(perf_counter())

        def end_turn(*_: object) -> None:
            ends.append(perf_counter())
            turns[not is_guarded].release()
            take_turn()

        task.optimizer.register_step_post_hook(end_turn)
        take_turn()
        TRAININGS[name](task, folder / f"{name} {is_guarded}", steps, is_guarded)
        turns[not is_guarded].release()
        return fmean(end - start for start, end in zip(starts[8:], ends[8:], strict=False))

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return list(pool.map(run, (False, True)))
