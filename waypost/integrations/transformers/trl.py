"""What TRL's trainers keep between steps: metrics, rollouts and a reference model. This never imports TRL."""

import json
import logging
from collections import deque
from typing import Any

import torch

from waypost.errors import UsageError

_log = logging.getLogger("waypost")
# Numbers, and lists of them that wait for the next log line.
_TALLIES = ("_metrics", "_stored_metrics", "_total_train_tokens")
_ENTROPY_CONTROL = ("entropy_coef", "_last_world_entropy")
# The experimental trainers that keep nothing else. The others have buffers and teachers of their own.
_KNOWN_EXPERIMENTAL = ("CPOTrainer", "DPOTrainer", "GKDTrainer", "GMPOTrainer", "ORPOTrainer")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = {str(kind): kind for kind in (torch.bfloat16, torch.float16, torch.float32, torch.float64)}


def trl_classes(trainer: Any) -> list[type]:
    return [kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]


def has_rollouts(trainer: Any) -> bool:
    """Whether it trains on what its model generates, as GRPO and RLOO do."""
    return bool(trl_classes(trainer)) and hasattr(trainer, "_buffered_inputs")


def check_trl(trainer: Any) -> None:
    for kind in trl_classes(trainer):
        is_unknown = kind.__module__.startswith("trl.experimental.") and kind.__name__ not in _KNOWN_EXPERIMENTAL
        if is_unknown or kind.__name__.startswith("Async"):
            raise UsageError(
                f"TRL's {kind.__name__} is not supported: it keeps state between steps that waypost cannot save"
            )


def reference_state(trainer: Any) -> dict[str, Any]:
    """The reference model, if a callback moves it towards the trained one. Any other is rebuilt by the program."""
    for callback in trainer.callback_handler.callbacks:
        is_sync = any(kind.__name__ == "SyncRefModelCallback" for kind in type(callback).__mro__)
        if is_sync and callback.ref_model is not None:
            return {"reference": callback.ref_model}
    return {}


def write_model_card(trainer: Any) -> None:
    """Write README.md into `output_dir`, as TRL's own save does."""
    if trl_classes(trainer):
        name = trainer.args.hub_model_id or trainer.args.output_dir
        trainer.create_model_card(model_name=str(name).rstrip("/").rpartition("/")[2])


def trl_state(trainer: Any) -> dict[str, Any] | None:
    """None for a trainer that is not TRL's."""
    if not trl_classes(trainer):
        return None
    names = [*_TALLIES, *(_ENTROPY_CONTROL if getattr(trainer, "use_adaptive_entropy", False) else ())]
    values = {name: getattr(trainer, name) for name in names if hasattr(trainer, name)}
    if getattr(trainer, "log_completions", False):
        values["_logs"] = {name: column for name, column in trainer._logs.items() if name != "images"}
    # TRL tells training's metrics from an evaluation's by the model's mode.
    state = {"values": json.dumps(values, default=_as_json), "training": trainer.model.training}
    if has_rollouts(trainer):
        layout = _layout(trainer)
        is_used_up = trainer._step % layout[-1] == 0
        state |= {"step": trainer._step, "layout": layout}
        state["rollouts"] = None if is_used_up else _as_bits(trainer._buffered_inputs)
    return state


def load_trl_state(trainer: Any, state: dict[str, Any] | None, *, keeps_position: bool) -> None:
    """Without `keeps_position` the epoch begins anew, and the rollouts are of other prompts than the next."""
    if state is None or not trl_classes(trainer):
        return
    for name, saved in json.loads(state["values"]).items():
        if hasattr(trainer, name):
            setattr(trainer, name, _refilled(getattr(trainer, name), saved))
    trainer.model.train(state["training"])
    if "step" not in state or not has_rollouts(trainer):
        return
    if keeps_position and state["layout"] == _layout(trainer):
        # With None for a buffer, TRL would work the step out anew, wrongly if an epoch has ended in a short step.
        trainer._step, trainer._buffered_inputs = state["step"], _from_bits(state["rollouts"]) or []
        return
    trainer._step, trainer._buffered_inputs = 0, None
    if state["rollouts"] is not None and trainer.is_world_process_zero():
        _log.warning("the saved rollouts do not fit the batches that come next, so new ones are generated")


def pass_over(trainer: Any, inputs: Any) -> None:
    """Count a batch that is left out, so that the rollouts stay in line with their prompts."""
    if not has_rollouts(trainer):
        return
    per_generation = _layout(trainer)[-1]
    if trainer.args.gradient_accumulation_steps % per_generation:
        # The next step that is trained on may begin amid this generation.
        trainer.model.train()
        trainer._prepare_inputs(inputs)
    elif trainer._buffered_inputs is None:
        trainer._buffered_inputs = []
    trainer._step += 1


def _layout(trainer: Any) -> tuple[int, ...]:
    """What decides which rollouts a rank trains on at which step. The last is the batches between generations."""
    args = trainer.args
    per_generation = getattr(args, "steps_per_generation", None) or args.gradient_accumulation_steps
    sizes = (args.world_size, args.train_batch_size, args.gradient_accumulation_steps, per_generation)
    return *sizes, per_generation * getattr(trainer, "num_iterations", 1)


def _as_json(value: Any) -> Any:
    if isinstance(value, deque):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _refilled(live: Any, saved: Any) -> Any:
    """`saved`, in the live containers, since those have default values and a length limit."""
    if isinstance(live, list | deque):
        live.clear()
        live.extend(saved)
    elif isinstance(live, dict):
        has_default = getattr(live, "default_factory", None) is not None
        if has_default:
            live.clear()
        for key, item in saved.items():
            live[key] = _refilled(live[key], item) if has_default or key in live else item
    else:
        return saved
    return live


def _as_bits(value: Any) -> Any:
    """With floats as integers. A sampler marks a token with NaN, which must not be taken for a run that diverged."""
    if isinstance(value, torch.Tensor) and str(value.dtype) in _FLOATS:
        return {"bits": value.detach().contiguous().view(_INTEGERS[value.element_size()]), "of": str(value.dtype)}
    if isinstance(value, dict):
        return {key: _as_bits(item) for key, item in value.items()}
    return [_as_bits(item) for item in value] if isinstance(value, list) else value


def _from_bits(value: Any) -> Any:
    if isinstance(value, dict):
        if value.keys() == {"bits", "of"}:
            return value["bits"].view(_FLOATS[value["of"]])
        return {key: _from_bits(item) for key, item in value.items()}
    return [_from_bits(item) for item in value] if isinstance(value, list) else value
