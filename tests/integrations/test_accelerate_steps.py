"""`steps` and `check` in an Accelerate loop, against the same loop with a `continue` and no waypost."""

import contextlib
import math
from pathlib import Path

import pytest

from tests.integrations.frameworks import whole
from tests.integrations.test_accelerate import build
from tests.integrations.test_transformers_trainer import Crash
from tests.ranks import run_ranks
from waypost.integrations.accelerate import Checkpointer

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")

TOTAL = 14


def loss_of(model, batch):
    return (model(batch) - batch.cos()).square().mean()


def plain_loop(kind, left_out):
    accelerator, model, optimizer, scheduler, loader, _ = build(kind)
    step = 0
    while True:
        for batch in loader:
            with accelerator.accumulate(model):
                if step not in left_out:
                    accelerator.backward(loss_of(model, batch))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            if (step := step + accelerator.sync_gradients) == TOTAL:
                return whole(model), [step for step in range(TOTAL) if step not in left_out]


def guarded_loop(root, kind, bad, crash_after=None):
    """Returns the weights, and the steps that were trained on as a save hook has kept them."""
    accelerator, model, optimizer, scheduler, loader, _ = build(kind)
    steps = []

    def load(_, folder):
        steps[:] = map(int, Path(folder, "steps").read_text().split())

    accelerator.register_save_state_pre_hook(lambda _, __, to: Path(to, "steps").write_text(" ".join(map(str, steps))))
    accelerator.register_load_state_pre_hook(load)
    with contextlib.suppress(Crash), Checkpointer(root, accelerator, loader, staging_dir=root.parent / "shm") as ckpt:
        batches = ckpt.loader.endless()
        for count, step in enumerate(ckpt.steps(TOTAL, save_every=4)):
            if count == crash_after:
                raise Crash
            for batch in batches:
                with accelerator.accumulate(model):
                    loss = loss_of(model, batch) * (math.nan if step in bad and accelerator.is_last_process else 1)
                    accelerator.backward(loss)
                    if ckpt.check(loss=loss):
                        optimizer.step()
                        scheduler.step()
                        steps += [step] * accelerator.sync_gradients
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    break
        return whole(model), steps


def compare(rank, folder, kinds, bad):
    for kind in kinds:
        expected = plain_loop(kind, bad)
        assert guarded_loop(folder / kind / "straight", kind, bad) == expected, kind
        assert guarded_loop(folder / kind / "crashed", kind, bad, bad.stop + 1) is None
        assert guarded_loop(folder / kind / "crashed", kind, bad) == expected, kind


@pytest.mark.parametrize(
    ("ranks", "kinds", "bad"),
    [(0, ["plain", "workers", "stream"], range(3, 8)), (0, ["plain"], range(5)), (2, ["plain"], range(3, 8))],
)
def test_a_rollback_ends_as_a_loop_that_leaves_the_steps_out(tmp_path, ranks, kinds, bad):
    run_ranks(ranks, compare, tmp_path, kinds, bad, timeout=300)
