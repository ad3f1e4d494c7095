"""A `waypost.DataLoader` of a stream as the `Trainer`'s training data."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from waypost.data.loader import DataLoader, end_epoch_if_read, feed_of, has_batch_left, is_stream, stand_in, world_of
from waypost.errors import MismatchError, UsageError


class StreamBatches:
    """Stands where a `ResumableLoader` does. The loader has its own position, so only the Trainer's count is added.

    Each batch of the loader is one forward pass of all ranks, so a step has the same samples on any number of them.
    """

    # Nothing about the data changes with the number of ranks.
    resize, step_offset = None, 0

    def __init__(self, loader: DataLoader, accumulation: int, ranks: int) -> None:
        if not is_stream(loader):
            raise UsageError(
                "the Trainer takes a waypost.DataLoader only for a stream; pass an indexed dataset as it is"
            )
        if world_of(loader) != ranks:
            raise UsageError(
                f"the waypost.DataLoader splits each batch over {world_of(loader)} rank(s), and the Trainer has "
                f"{ranks} that take different data; give the loader the data-parallel group"
            )
        self._loader, self._accumulation = loader, accumulation
        self._epoch = self.batches = 0  # the Trainer's epoch, and the batches that it has had in it
        self._length: int | None = None  # of the epoch, once it has ended
        self.mark, self.describe_since = loader.mark, loader.describe_since
        self._stand_ins: list[tuple[Any, Any]] = []
        # An earlier `train()` may have moved it. If the run goes on from a checkpoint, that sets the position.
        feed_of(loader).begin_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self.batches = epoch, 0
            end_epoch_if_read(self._loader)

    def __iter__(self) -> Iterator[Any]:
        batches, self._length = iter(self._loader), None
        while has_batch_left(self._loader):
            other, batch = stand_in(self._loader), next(batches)
            if other is not None:
                self._stand_ins = [*self._stand_ins, (batch, other)][-self._accumulation :]
            self.batches += 1
            yield batch
        self._length, self.batches = self.batches, 0

    def epoch_length(self, guess: int) -> int:
        """`guess`, which also equals the epoch's true length once that is known.

        Older transformers steps on a short last accumulation only if it ends at this length. Otherwise its gradients
        would go into the next epoch's first step, or be lost with a save between the two.
        """
        data = self

        class Length(int):
            __hash__ = int.__hash__

            def __eq__(self, other: object) -> bool:
                return other in (guess, data._length)

        return Length(guess)

    def stand_in_for(self, batch: Any) -> Any:
        """If `batch` is an empty share, which transformers' models cannot take, a batch of one sample. Else None."""
        return next((other for empty, other in self._stand_ins if empty is batch), None)

    def note_generators(self) -> None:
        """Do nothing: the loader does not draw from the global generators."""

    def state_dict(self) -> dict[str, Any]:
        steps = -(-self.batches // self._accumulation)
        return {"stream": self._loader.state_dict(), "trainer_epoch": self._epoch, "steps": steps}

    def check_state_dict(self, state: Any) -> None:
        advice = "To begin the data anew, set ignore_data_skip=True"
        if not isinstance(state, dict) or "stream" not in state:
            raise MismatchError(f"the saved run did not read a waypost.DataLoader. {advice}")
        try:
            self._loader.check_state_dict(state["stream"])
        except MismatchError as error:
            raise MismatchError(f"{error}. {advice}") from None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.check_state_dict(state)
        self._loader.load_state_dict(state["stream"])
        self._epoch, self.batches = state["trainer_epoch"], state["steps"] * self._accumulation


def without_weight(compute_loss: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """A loss of 0 whose backward pass still reaches every parameter, since the other ranks wait for their gradients."""
    if keywords.get("num_items_in_batch") is not None:
        # It is 0 if each rank counts only its own tokens.
        keywords["num_items_in_batch"] = torch.as_tensor(keywords["num_items_in_batch"]).clamp(min=1)
    return compute_loss(*arguments, **keywords) * 0
