"""Collects the objects that an `Accelerator` holds. The transformers adapter uses this too."""

from collections.abc import Iterable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from waypost.errors import UsageError
from waypost.integrations.common import check_release


def check_supported(accelerator: Any) -> None:
    """Refuse set-ups that keep some weights or optimizer state outside the prepared objects."""
    check_release("accelerate")
    kind = accelerator.distributed_type.value
    if kind == "FSDP" and not accelerator.is_fsdp2:
        raise UsageError("FSDP1 is not supported; set the FSDP version to 2")
    if kind not in ("NO", "FSDP") and not kind.startswith("MULTI_"):
        raise UsageError(f"{kind} is not supported: waypost resumes one process, DDP or FSDP2")
    config = getattr(accelerator, "parallelism_config", None)
    if config is not None and (config.cp_enabled or config.sp_enabled):
        raise UsageError("context and sequence parallelism are not supported: no resume under them has been tested")


def unwrapped(prepared: Any) -> Any:
    while isinstance(prepared, AcceleratedOptimizer | AcceleratedScheduler):
        prepared = prepared.optimizer if isinstance(prepared, AcceleratedOptimizer) else prepared.scheduler
    return prepared


def prepared_state(accelerator: Any) -> dict[str, Any]:
    return {
        **_numbered("model", accelerator._models),
        **_numbered("optimizer", accelerator._optimizers),
        **_numbered("scheduler", accelerator._schedulers),
        **auxiliary_state(accelerator),
    }


def auxiliary_state(accelerator: Any) -> dict[str, Any]:
    """The gradient scaler, and what was given to `register_for_checkpointing`."""
    scalers = [] if accelerator.scaler is None else [accelerator.scaler]
    return _numbered("scaler", scalers) | _numbered("registered", accelerator._custom_objects)


def _numbered(key: str, objects: Iterable[Any]) -> dict[str, Any]:
    return {f"{key}_{number}" if number else key: unwrapped(found) for number, found in enumerate(objects)}
