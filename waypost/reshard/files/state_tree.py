"""Finding the model, the optimizers and the step in a nested state, as training scripts save it."""

from collections.abc import Mapping
from typing import Any

from waypost.errors import NotFoundError, UnsupportedError, did_you_mean, some_of
from waypost.reshard.files.plain import plain
from waypost.reshard.files.unpickling import Record
from waypost.reshard.model.arithmetic import scalar_of
from waypost.reshard.model.contents import MASTER, MODEL, OPTIMIZER, STEP, Contents, Level, Optimizer, tensors_in
from waypost.reshard.model.entries import as_stored, make_room_for_model
from waypost.reshard.model.optimizer_states import (
    check_given,
    is_optimizer,
    mark_own_masters,
    masters_key,
    merged_groups,
    misfit,
    names_in_model,
    optimizer_of,
    own_names,
    plain_names,
    slots_of,
    with_names,
)
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import Path, name_of

__all__ = ["is_optimizer", "merged_groups", "optimizer_of", "plain_names", "slots_of"]

_MODEL_KEYS = (MODEL, "state_dict", "model_state_dict", "model_state", "module", "net", "network")
_STEP_KEYS = (STEP, "global_step", "global_steps", "iteration", "iter_num")


def fill_from_tree(contents: Contents, saved: Any, reading: ReadOptions) -> None:
    """`saved` is as a file held it."""
    if isinstance(saved, Tensor):
        saved = {"tensor": saved}
    if not isinstance(saved, dict):
        raise UnsupportedError(f"{contents.url} holds a whole {_kind(saved)} and no dict; save its state_dict()")
    if is_optimizer(saved):
        saved = {OPTIMIZER: saved}
    if reading.model not in saved:
        saved = _unwrapped(saved, contents)
    state = _listed_apart(plain(_take_model(contents, saved, reading.model), (), contents))
    _take_optimizers(contents, state, reading)
    make_room_for_model(contents)
    contents.step = step_in(state)
    if not contents.model and (keys := [str(key) for key, value in contents.rest.items() if _is_module(value)]):
        contents.note(f"no key is known to be the model; if it is {some_of(keys)}, say which with --model")


def model_of(saved: Any, contents: Contents) -> dict[str, Any]:
    """A state dict without the names that wrappers add."""
    if not isinstance(saved, dict):
        raise UnsupportedError(f"the model in {contents.url} is a whole {_kind(saved)}; save its state_dict()")
    for name, value in saved.items():
        if isinstance(value, Record) and not str(name).endswith("_extra_state"):
            raise UnsupportedError(f"{str(name)[:200]} in {contents.url} is a {_kind(value)}, and no plain tensor")
    flat = _dotted(plain(saved, (MODEL,), contents))
    names = plain_names(list(flat))
    return {names[name]: value for name, value in flat.items()}


def step_in(state: Mapping[Any, Any]) -> int | None:
    inner = state.get("train_state")  # TorchTitan
    for found in [*map(state.get, _STEP_KEYS), inner.get(STEP) if isinstance(inner, dict) else None]:
        if isinstance(found, Tensor) and found.shape == () and "int" in found.dtype:
            found = scalar_of(found)
        if type(found) is int and 0 <= found < 1 << 62:
            return found
    return None


def _unwrapped(saved: dict[Any, Any], contents: Contents) -> dict[Any, Any]:
    """Without the one key, such as `app`, under which a script keeps its model and optimizer."""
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
    """Returns all else."""
    if (key := key or _model_key(saved)) is not None:
        if key not in saved:
            raise NotFoundError(f"{contents.url} has no key {key!r}{did_you_mean(key, map(str, saved))}")
        contents.model = model_of(saved[key], contents)
        return {other: value for other, value in saved.items() if other != key}
    loose = {name: value for name, value in saved.items() if _is_weight(name, value)}
    if any(_holds_tensor(value) for name, value in saved.items() if name not in loose):
        # Beside other state, a loose tensor may as well be a loss or a generator's state.
        trained = {name for value in saved.values() if is_optimizer(value) for name in own_names(value)}
        if not any("." in name or name in trained for name in loose):
            return saved
        loose = {name: value for name, value in loose.items() if name not in _STEP_KEYS}
    contents.model = model_of(loose, contents)
    return {name: value for name, value in saved.items() if name not in loose}


def _listed_apart(state: dict[Any, Any]) -> dict[Any, Any]:
    """Lightning keeps lists of optimizers and of schedulers. Each gets a key of its own."""
    apart: dict[Any, Any] = {}
    for key, value in state.items():
        items = {key: value}
        if type(value) is list and value and (key == "lr_schedulers" or all(map(is_optimizer, value))):
            stem = "scheduler" if key == "lr_schedulers" else OPTIMIZER
            named = {f"{stem}_{at}" if value[1:] else stem: item for at, item in enumerate(value)}
            items = items if any(name in state or name in apart for name in named) else named
        apart |= items
    return apart


def _take_optimizers(contents: Contents, state: dict[Any, Any], reading: ReadOptions) -> None:
    found = [key for key, value in state.items() if is_optimizer(value)]
    names = {key: OPTIMIZER if len(found) == 1 and OPTIMIZER not in state else str(key) for key in found}
    numbered = [names[key] for key in found if not own_names(state[key])]
    check_given(reading.parameter_names, list(names.values()), numbered, contents.url)
    contents.rest |= {key: value for key, value in state.items() if key not in names}
    for key, name in names.items():
        if (elsewhere := _of_other_modules(state[key], contents)) is not None:
            contents.rest[name] = elsewhere
            continue
        optimizer = contents.optimizers[name] = optimizer_of(state[key], name, contents, reading.names_for(name))
        _take_masters(contents, name, optimizer)


def _of_other_modules(saved: Mapping[Any, Any], contents: Contents) -> Level | None:
    """An optimizer that names parameters which are not all the model's, in the form that waypost stores."""
    if not (own := own_names(saved)):
        return None
    names = names_in_model(own, contents) if contents.model else None
    if names is not None and not misfit(with_names(saved, names), contents.weights):
        return None
    held = {name_of(path): (path, tensor) for path, tensor in tensors_in({**contents.rest, MODEL: contents.model})}
    weights = {name: tensor for name, (_, tensor) in held.items()}
    modules = [key for key, value in contents.rest.items() if _is_module(value)]
    choices = [own, *([name_of((key, name)) for name in own] for key in modules)]
    fitting = [one for one in choices if weights.keys() >= {*one} and not misfit(with_names(saved, one), weights)]
    if len(fitting) != 1:
        return None
    paths: dict[str, Path] = {name: held[name][0] for name in fitting[0]}
    return as_stored(with_names(saved, fitting[0]), paths)


def _take_masters(contents: Contents, key: str, optimizer: Optimizer) -> None:
    mark_own_masters(contents.originals, key, optimizer)
    masters = contents.rest.get(masters_key(key), {})
    if _is_module(masters) and masters.keys() <= {*optimizer.slots, *contents.model} and optimizer.is_named:
        for name, master in contents.rest.pop(masters_key(key)).items():
            optimizer.slots.setdefault(name, {})[MASTER] = master


def _model_key(saved: Mapping[Any, Any]) -> Any:
    # A whole module is chosen too, so that it is refused by name.
    keys = (key for key in _MODEL_KEYS if isinstance(saved.get(key), dict | Record))
    return next((key for key in keys if _holds_tensor(saved[key])), None)


def _holds_tensor(value: Any) -> bool:
    """For what is not yet plain, and so may hold itself."""
    left, seen = [value], set()
    while left:
        if isinstance(item := left.pop(), Tensor):
            return True
        if isinstance(item, dict | list | tuple | Record) and id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, Record):
                left += (item.args, item.state, item.items, item.pairs)
            else:
                left += item.values() if isinstance(item, dict) else item
    return False


def _is_module(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(item, Tensor) for item in value.values())


def _is_weight(name: Any, value: Any) -> bool:
    if not isinstance(name, str):
        return False
    # A tensor of a kind that is not read here counts, so that it is refused by name.
    is_odd_tensor = isinstance(value, Record) and value.kind.startswith(("torch._utils.", "torch._tensor."))
    return isinstance(value, Tensor) or _is_sparse(value) or is_odd_tensor or name.endswith("_extra_state")


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Level) and value.shell is not None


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
    return value.kind[:100] if isinstance(value, Record) else type(value).__name__
