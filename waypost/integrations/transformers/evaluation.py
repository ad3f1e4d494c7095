"""Saving for a preemption before an evaluation or in the middle of one. The resumed run does that evaluation anew."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from waypost.checkpoint.engine import Engine
from waypost.checkpoint.markers import RankIndependent
from waypost.data.replay import RngSnapshot
from waypost.errors import StateError
from waypost.integrations.common import Preempted

# The keys of the state that an evaluation changes, with its log lines, its callbacks and its loaders' workers.
_CHANGED = ("trainer", "callbacks")
_SAMPLES = 16


class EvaluationStops(transformers.TrainerCallback):
    """Makes a step boundary of an evaluation's start, and of each of its batches."""

    def __init__(self, trainer: Any, engine: Engine) -> None:
        self._trainer, self._engine = trainer, engine
        self._stop: Callable[[], None] | None = None
        # The ranks have agreed to stop, but could not before the evaluation's end.
        self._is_overdue = False
        self._has_evaluated = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around an evaluation of the training loop. Raises `Preempted` once the save has begun."""
        engine, step = self._engine, self._trainer.state.global_step
        state = engine.state
        assert isinstance(state, MutableMapping)
        if engine.pass_boundary(step):
            engine.stop_now(step)
            raise Preempted
        before = {key: RankIndependent(_copied(state[key].value.state_dict())) for key in _CHANGED}
        generators, weights = RngSnapshot.now(), self._weights()
        samples = _samples(weights)

        def check_unchanged() -> None:
            # An average may have been swapped in, and `on_evaluate` may have changed a registered object.
            is_same = all(map(torch.equal, samples, _samples(weights)))
            if not is_same or (self._has_evaluated and "registered" in state):
                raise StateError("the evaluation has changed the state")

        def stop() -> None:
            try:
                engine.check_on_every_rank("comparing the weights with those before the evaluation", check_unchanged)
            except StateError:
                self._is_overdue = True
                return
            state.update(before)
            generators.restore()
            engine.stop_now(step)
            raise Preempted

        self._has_evaluated = False
        with self._stopping_by(stop):
            yield

    @contextmanager
    def watching_first(self) -> Iterator[None]:
        """Around `eval_on_start`, before which there is no work to save."""

        def stop() -> None:
            raise Preempted

        with self._stopping_by(stop):
            yield

    def stop_if_asked(self) -> None:
        """The boundary at the end of a step's logging, evaluation and save."""
        engine, step = self._engine, self._trainer.state.global_step
        has_evaluated, self._has_evaluated = self._has_evaluated, False
        if self._is_overdue or (has_evaluated and engine.pass_boundary(step)):
            engine.stop_now(step)
        if engine.should_stop(step):
            raise Preempted

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stop is not None and not self._is_overdue and self._engine.pass_boundary(state.global_step):
            self._stop()

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._has_evaluated |= self._stop is not None

    @contextmanager
    def _stopping_by(self, stop: Callable[[], None]) -> Iterator[None]:
        # The ranks must pass the same number of boundaries. transformers' loop gathers after each batch, so they do.
        is_stock = type(self._trainer).evaluation_loop is transformers.Trainer.evaluation_loop
        self._stop = stop if is_stock or self._engine.size == 1 else None
        try:
            yield
        finally:
            self._stop = None

    def _weights(self) -> list[torch.Tensor]:
        trainer = self._trainer
        trained = (weight for group in trainer.optimizer.param_groups for weight in group["params"])
        # FSDP and ZeRO 3 gather a module's parameters for each forward pass, so only the optimizer's stay in place.
        held = () if trainer.is_fsdp_enabled else trainer.model.parameters()
        return list({id(weight): weight for weight in (*trained, *held) if not hasattr(weight, "ds_id")}.values())


def _samples(weights: list[Any]) -> list[torch.Tensor]:
    with torch.no_grad():
        shards = [(weight.to_local() if hasattr(weight, "to_local") else weight).detach() for weight in weights]
        flat = (shard.reshape(-1) for shard in shards if type(shard) is torch.Tensor and shard.is_floating_point())
        return [values[:: max(len(values) // _SAMPLES, 1)].clone() for values in flat if _is_in_memory(values)]


def _is_in_memory(values: torch.Tensor) -> bool:
    """False for a weight that is offloaded, or whose memory FSDP1 has freed."""
    return not values.is_meta and values.untyped_storage().size() > 0


def _copied(value: Any) -> Any:
    """A copy of the containers that shares the tensors, since a callback's may be as large as the model."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
