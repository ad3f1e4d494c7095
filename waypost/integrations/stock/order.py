"""Finds the order of the epoch that a stock folder was saved in, which the folder does not record."""

from collections import deque

import torch
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import IterableDataset, SequentialSampler

from waypost.checkpoint.torch_compat.loaders import has_unused_iterator
from waypost.data.position import Position
from waypost.data.replay import RngSnapshot, samplers_of
from waypost.integrations.resumable_loader import ResumableLoader

_UNKNOWN = "the sampler shuffles from torch's global generator, whose state at the epoch's start is not in the folder"
_UNSURE = "so the rest of this epoch may repeat some samples and skip others"


def check_position(loader: ResumableLoader, position: Position) -> None:
    """Raise MismatchError if the loader cannot go on from `position`, and leave it where it is."""
    before = loader.state_dict()
    loader.start_at(position)
    loader.load_state_dict(before)


class EpochOrder:
    """Draws what the passes before `position` drew, and loads nothing. Make it before the generators are restored.

    A script that seeds itself as it did then has its generators as they were before the first pass.
    """

    def __init__(self, loader: ResumableLoader, position: Position) -> None:
        self._loader, self._position = loader, position
        self._base = base = getattr(loader, "base_dataloader", loader)
        self._at_start = RngSnapshot.now()
        # torch's generator once the saved pass had begun, if passes take their order from it and nothing else draws.
        self._expected: torch.Tensor | None = None
        innermost = samplers_of(base)[-1]
        is_fixed = isinstance(innermost, SeedableRandomSampler | SequentialSampler)
        is_seeded = isinstance(base.dataset, IterableDataset) or isinstance(innermost, SequentialSampler)
        # The script's seed, unless the order does not follow from it. A generator's state has its seed too.
        self._seed = None if is_seeded or base.generator is not None or not position.batches else torch.initial_seed()
        if isinstance(base.dataset, IterableDataset) or (is_fixed and base.generator is None):
            return
        sampler, uses_global = base.sampler if base.batch_sampler is None else base.batch_sampler, False
        for epoch in range(position.epoch):
            loader.set_epoch(epoch)
            self._draw_workers_seed(epoch)
            before = torch.get_rng_state()
            deque(sampler, maxlen=0)
            uses_global = not torch.equal(before, torch.get_rng_state())
        self._at_start = RngSnapshot.now()
        if uses_global and position.batches:
            if base.generator is None:
                self._draw_workers_seed(position.epoch)
            next(iter(sampler), None)
            self._expected = torch.get_rng_state()

    def start(self) -> list[str]:
        """Once the generators are restored, set the loader's position. Returns notes."""
        is_sure = self._expected is None or torch.equal(self._expected, torch.get_rng_state())
        self._loader.start_at(self._position, self._at_start if self._position.batches else None)
        if self._seed not in (None, torch.initial_seed()):
            return [f"the script's seed is not that of the saved run, {_UNSURE}"]
        return [] if is_sure else [f"{_UNKNOWN}, {_UNSURE}"]

    def _draw_workers_seed(self, epoch: int) -> None:
        # A stateful loader's first iterator is made when it is prepared.
        if not (self._base.persistent_workers if epoch else has_unused_iterator(self._base)):
            torch.empty((), dtype=torch.int64).random_(generator=self._base.generator)
