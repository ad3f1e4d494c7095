"""Turns an unpickled state dict into plain data of bounded size, and finds the model, optimizers and step in it."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import PosixPath
from types import SimpleNamespace
from typing import Any

from waypost.errors import CorruptError, NotFoundError, UnsupportedError, did_you_mean, some_of
from waypost.reshard.files.unpickling import Global, OpaqueObject
from waypost.reshard.model import optimizer_states
from waypost.reshard.model.arithmetic import scalar_of
from waypost.reshard.model.containers import StateLevel, items_in, tensors_in, with_items
from waypost.reshard.model.contents import MODEL, OPTIMIZER, STEP, Contents
from waypost.reshard.model.manifest_entries import make_room_for_model
from waypost.reshard.model.optimizer_states import bare_names, is_module_state, is_optimizer, saved_names
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import MAX_DEPTH, Path, name_of
from waypost.universal_format.values import Size

_MODEL_KEYS = (MODEL, "state_dict", "model_state_dict", "model_state", "module", "net", "network")
_STEP_KEYS = (STEP, "global_step", "global_steps", "iteration", "iter_num")
MAX_ITEMS = 5_000_000
_MAX_NESTING = MAX_DEPTH - 8
_SCALARS = frozenset({int, float, str, bool, type(None)})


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
    optimizer_states.take_optimizers(contents, state, options)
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
        if not isinstance(value, dict) and name not in flat:
            flat[name] = value
            continue
        is_level = isinstance(value, dict) and not name.endswith("_extra_state") and not _is_sparse(value)
        found = _dotted(value, f"{name}.") if is_level and next(tensors_in(value), None) else {name: value}
        if clash := found.keys() & flat.keys():
            raise UnsupportedError(f"two of the model's entries would both be named {some_of(clash)}")
        flat |= found
    return flat


def _kind(value: Any) -> str:
    return value.kind[:100] if isinstance(value, OpaqueObject) else type(value).__name__


def sanitize(value: Any, path: Path, contents: Contents) -> Any:
    """Return a plain copy. An object of an unknown class becomes a dict of its class name and data, with a note."""
    sanitizer = _Sanitizer(contents.url)
    cleaned = sanitizer.clean(value, path, 0)
    for kind, where in sanitizer.unknown.items():
        contents.note(f"{where} holds a {kind[:100]}, which is kept as plain data; its class was not run")
    if sanitizer.has_stream:
        contents.note("what was saved as an io.BytesIO, as some extra state is, is kept as its bytes")
    return cleaned


def _size_of(value: Any) -> int:
    if isinstance(value, (str, bytes, bytearray)):
        return len(value)
    if type(value) is int:
        return value.bit_length() // 4
    return len(str(value)) if type(value) in (Global, PosixPath, Size) else 0


def _is_key(cleaned: Any) -> bool:
    parts = cleaned if type(cleaned) is tuple else (cleaned,)
    return all(type(part) in _SCALARS or type(part) is bytes for part in parts)


class _Sanitizer:
    def __init__(self, url: str) -> None:
        self._url, self._left = url, MAX_ITEMS
        self._open: set[int] = set()
        # Each unknown class, and where it was first seen.
        self.unknown: dict[str, str] = {}
        self.has_stream = False
        # The number of tensors seen so far, and the total length of the keys above the current item.
        self._tensors = self._name_chars = 0

    def clean(self, value: Any, path: Path, depth: int) -> Any:
        # A pickle can refer to one object many times, so a small file can describe a huge tree.
        self._left -= 1 + _size_of(value) // 64 + self._name_chars // 256
        if self._left < 0 or depth > _MAX_NESTING:
            limits = f"{MAX_ITEMS} items or {_MAX_NESTING} levels"
            raise CorruptError(f"{name_of(path)[:100]} in {self._url} has more than {limits}")
        if type(value) in _SCALARS:
            return value
        if isinstance(value, Tensor):
            self._tensors += 1
            return value
        if id(value) in self._open:
            return {"class": "cycle"}
        self._open.add(id(value))
        try:
            return self._composite(value, path, depth + 1)
        finally:
            self._open.remove(id(value))

    def _composite(self, value: Any, path: Path, depth: int) -> Any:
        kind = type(value)
        if kind is Global:
            return value.name
        if kind is OpaqueObject:
            return self._record(value, path, depth)
        tensors = self._tensors
        if kind in (Namespace, SimpleNamespace):
            fields = self._dict(vars(value), path, depth)
            if self._tensors > tensors or type(fields) is not dict or any(type(key) is not str for key in fields):
                return fields
            vars(space := kind()).update(fields)
            return space
        if kind in (set, frozenset):
            items = [self.clean(item, path, depth) for item in value]
            return kind(items) if all(map(_is_key, items)) else items
        if isinstance(value, dict):
            return self._dict(value, path, depth)
        if kind in (list, tuple):
            return kind(self.clean(item, (*path, at), depth) for at, item in items_in(value))
        if isinstance(value, tuple) and kind is not Size:
            raise UnsupportedError(f"{name_of(path)[:100]} in {self._url} is a bare storage; save it as a tensor")
        return value

    def _record(self, record: OpaqueObject, path: Path, depth: int) -> Any:
        state = record.state
        if record.kind == "_io.BytesIO" and type(state) is tuple and state and type(state[0]) is bytes:
            self.has_stream = True
            return self.clean(state[0], path, depth)
        if record.kind not in self.unknown:
            self.unknown[record.kind] = name_of(path)[:100]
        parts = {"args": record.args, "state": state, "items": record.items, "pairs": record.pairs}
        return self._dict({"class": record.kind} | {name: part for name, part in parts.items() if part}, path, depth)

    def _dict(self, value: dict[Any, Any], path: Path, depth: int) -> Any:
        keys = [self.clean(key, path, depth) for key in value]
        keys, tensors, items = (
            [key if type(key) is str or _is_key(key) else repr(key) for key in keys],
            self._tensors,
            [],
        )
        for key, item in zip(keys, value.values(), strict=True):
            if type(key) is str and not key.isascii() and key.encode(errors="ignore").decode() != key:
                raise UnsupportedError(f"{self._url} has the key {key[:100]!r}, which is no valid text")
            self._name_chars += (chars := len(str(key)))
            items.append(self.clean(item, (*path, key), depth))
            self._name_chars -= chars
        if self._tensors > tensors:
            keys = [key if type(key) in (str, int) else str(key) for key in keys]
        if len(set(keys)) < len(keys):  # keys that were objects can become equal
            return list(zip(keys, items, strict=True))
        return with_items(value, dict(zip(keys, items, strict=True)))
