"""Finds the model, the optimizers and the step in a nested state dict, as training scripts save it."""

from collections.abc import Mapping
from typing import Any

from waypost.errors import NotFoundError, UnsupportedError, did_you_mean, some_of
from waypost.reshard.files.sanitize import sanitize
from waypost.reshard.files.unpickling import OpaqueObject
from waypost.reshard.model.arithmetic import scalar_of
from waypost.reshard.model.contents import MODEL, OPTIMIZER, STEP, Contents, StateLevel, tensors_in
from waypost.reshard.model.manifest_entries import make_room_for_model
from waypost.reshard.model.optimizer_states import (
    bare_names,
    is_module_state,
    is_optimizer,
    saved_names,
    take_optimizers,
)
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor

_MODEL_KEYS = (MODEL, "state_dict", "model_state_dict", "model_state", "module", "net", "network")
_STEP_KEYS = (STEP, "global_step", "global_steps", "iteration", "iter_num")


def fill_from_state_dict(contents: Contents, saved: Any, options: ReadOptions) -> None:
    """Fill `contents` from `saved`, the object that a file held, which need not be sanitized yet."""
    if isinstance(saved, Tensor):
        saved = {"tensor": saved}
    if not isinstance(saved, dict):
        raise UnsupportedError(f"{contents.url} holds a whole {_kind(saved)} and no dict; save its state_dict()")
    if is_optimizer(saved):
        saved = {OPTIMIZER: saved}
    if options.model not in saved:
        saved = _unwrapped(saved, contents)
    state = _split_lightning_lists(sanitize(_take_model(contents, saved, options.model), (), contents))
    take_optimizers(contents, state, options)
    make_room_for_model(contents)
    contents.step = step_in(state)
    if not contents.model and (keys := [str(key) for key, value in contents.rest.items() if is_module_state(value)]):
        contents.note(f"no key is known to be the model; if it is {some_of(keys)}, say which with --model")


def model_of(saved: Any, contents: Contents) -> dict[str, Any]:
    """Flatten a module's state dict to dotted names, without the prefixes that wrappers such as DDP add."""
    if not isinstance(saved, dict):
        raise UnsupportedError(f"the model in {contents.url} is a whole {_kind(saved)}; save its state_dict()")
    for name, value in saved.items():
        if isinstance(value, OpaqueObject) and not str(name).endswith("_extra_state"):
            raise UnsupportedError(f"{str(name)[:200]} in {contents.url} is a {_kind(value)}, and no plain tensor")
    flat = _dotted(sanitize(saved, (MODEL,), contents))
    names = bare_names(list(flat))
    return {names[name]: value for name, value in flat.items()}


def step_in(state: Mapping[Any, Any]) -> int | None:
    """The training step, if the state has it under one of the usual keys."""
    inner = state.get("train_state")  # TorchTitan
    for found in [*map(state.get, _STEP_KEYS), inner.get(STEP) if isinstance(inner, dict) else None]:
        if isinstance(found, Tensor) and found.shape == () and "int" in found.dtype:
            found = scalar_of(found)
        if type(found) is int and 0 <= found < 1 << 62:
            return found
    return None


def _unwrapped(saved: dict[Any, Any], contents: Contents) -> dict[Any, Any]:
    """Remove the single outer key, such as `app`, under which a script keeps its model and optimizer."""
    holders = [key for key, value in saved.items() if _holds_tensor(value)]
    wrappers = [key for key in holders if isinstance(saved[key], dict) and _model_key(saved[key]) is not None]
    if len(wrappers) != 1 or _model_key(saved) is not None:
        return saved
    inner, outer = saved[wrappers[0]], {key: value for key, value in saved.items() if key != wrappers[0]}
    if inner.keys() & outer.keys() or (holders[1:] and not any(map(is_optimizer, inner.values()))):
        return saved
    contents.note(f"the state was saved under the key {str(wrappers[0])[:100]!r}, which the names leave out")
    return {**inner, **outer}


def _take_model(contents: Contents, saved: dict[Any, Any], key: Any) -> dict[Any, Any]:
    """Set `contents.model` from `saved[key]`, a usual key, or top-level tensors. Returns the rest of `saved`."""
    if (key := key or _model_key(saved)) is not None:
        if key not in saved:
            raise NotFoundError(f"{contents.url} has no key {key!r}{did_you_mean(key, map(str, saved))}")
        contents.model = model_of(saved[key], contents)
        return {other: value for other, value in saved.items() if other != key}
    loose = {name: value for name, value in saved.items() if _is_weight(name, value)}
    if any(_holds_tensor(value) for name, value in saved.items() if name not in loose):
        # Beside other state, a loose tensor may as well be a loss or a generator's state.
        trained = {name for value in saved.values() if is_optimizer(value) for name in saved_names(value)}
        if not any("." in name or name in trained for name in loose):
            return saved
        loose = {name: value for name, value in loose.items() if name not in _STEP_KEYS}
    contents.model = model_of(loose, contents)
    return {name: value for name, value in saved.items() if name not in loose}


def _split_lightning_lists(state: dict[Any, Any]) -> dict[Any, Any]:
    """Give each item of Lightning's lists of optimizers and schedulers a top-level key of its own."""
    apart: dict[Any, Any] = {}
    for key, value in state.items():
        items = {key: value}
        if type(value) is list and value and (key == "lr_schedulers" or all(map(is_optimizer, value))):
            stem = "scheduler" if key == "lr_schedulers" else OPTIMIZER
            named = {f"{stem}_{at}" if value[1:] else stem: item for at, item in enumerate(value)}
            items = items if any(name in state or name in apart for name in named) else named
        apart |= items
    return apart


def _model_key(saved: Mapping[Any, Any]) -> Any:
    # A pickled nn.Module counts too, so that the error can name it.
    keys = (key for key in _MODEL_KEYS if isinstance(saved.get(key), dict | OpaqueObject))
    return next((key for key in keys if _holds_tensor(saved[key])), None)


def _holds_tensor(value: Any) -> bool:
    """Whether a tensor lies anywhere in `value`, which is not sanitized yet and so may contain itself."""
    left, seen = [value], set()
    while left:
        if isinstance(item := left.pop(), Tensor):
            return True
        if isinstance(item, dict | list | tuple | OpaqueObject) and id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, OpaqueObject):
                left += (item.args, item.state, item.items, item.pairs)
            else:
                left += item.values() if isinstance(item, dict) else item
    return False


def _is_weight(name: Any, value: Any) -> bool:
    if not isinstance(name, str):
        return False
    # An unsupported kind of tensor counts too, so that the error can name it.
    is_odd_tensor = isinstance(value, OpaqueObject) and value.kind.startswith(("torch._utils.", "torch._tensor."))
    return isinstance(value, Tensor) or _is_sparse(value) or is_odd_tensor or name.endswith("_extra_state")


def _is_sparse(value: Any) -> bool:
    return isinstance(value, StateLevel) and value.shell is not None


def _dotted(state: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in state.items():
        name = f"{prefix}{key}"
        is_level = isinstance(value, dict) and not name.endswith("_extra_state") and not _is_sparse(value)
        found = _dotted(value, f"{name}.") if is_level and next(tensors_in(value), None) else {name: value}
        if clash := found.keys() & flat.keys():
            raise UnsupportedError(f"two of the model's entries would both be named {some_of(clash)}")
        flat |= found
    return flat


def _kind(value: Any) -> str:
    return value.kind[:100] if isinstance(value, OpaqueObject) else type(value).__name__
