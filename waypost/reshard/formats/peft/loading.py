"""Giving the tensors of an adapter's folder the names of the model that a load fills."""

from collections.abc import Mapping
from typing import Any

from waypost.errors import MismatchError, UnsupportedError, some_of
from waypost.reshard.formats.hf.names import ONE_EXPERT
from waypost.reshard.formats.peft.settings import (
    DEFAULT,
    LORA_KEY,
    PEFT_PREFIX,
    Settings,
    differences,
    held_prefix,
    key_of,
    second_key,
)
from waypost.reshard.model.architecture import LiveAdapters
from waypost.reshard.model.arithmetic import cast
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.tensors import Tensor


def fit_to_live_model(contents: Contents, saved: Mapping[str, Settings], live: LiveAdapters | None) -> None:
    """The base and the other adapters are left as they are. Whatever else the files lack is seen to be missing."""
    if live is None:
        raise MismatchError(
            f"{contents.url} is a PEFT adapter, and the model has no adapter; add one with get_peft_model, or merge "
            "this one with `waypost convert --to hf`"
        )
    pairs, model, wanted = _pairs(contents, saved, live), dict[str, Any](), set[str]()
    prefixes = tuple(held_prefix(name) for name in saved if name != DEFAULT)
    for name in saved:
        prefix = held_prefix(name)
        held = (key for key in contents.model if (key.startswith(prefix) if prefix else not key.startswith(prefixes)))
        tensors = {key.removeprefix(prefix): contents.model[key] for key in held}
        if name not in pairs:
            contents.leave_behind(f"the adapter {name}", "the model has none of that name")
            continue
        own = _names_by_key(live, pairs[name])
        names = _names_by_key(live, None) | own
        if not tensors.keys() <= names.keys():
            tensors = _with_live_keys(contents, tensors, live)
        if faults := differences(saved[name], live.settings[pairs[name]], tensors):
            raise MismatchError(f"{contents.url} has another adapter than the model: {'; '.join(faults)}")
        model |= {names.get(key, key): tensor for key, tensor in tensors.items()}
        wanted |= {*own.values()}
    by_owner = {live.tied.get(name, name): tensor for name, tensor in model.items()}
    model |= {
        name: by_owner[owner] for name in wanted - model.keys() if (owner := live.tied.get(name, name)) in by_owner
    }
    # peft trains in float32 whatever the file has, and widening loses nothing.
    narrow = {name for name, one in model.items() if isinstance(one, Tensor) and one.dtype in ("bfloat16", "float16")}
    widened = {id(model[n]): cast(model[n], "float32", n) for n in narrow if live.dtypes.get(n) == "float32"}
    contents.model = {name: widened.get(id(one), one) for name, one in model.items()}
    contents.computed = [name for name in live.dtypes if name not in wanted and name not in model]


def _pairs(contents: Contents, saved: Mapping[str, Settings], live: LiveAdapters) -> dict[str, str]:
    """The model's name for each of the folder's adapters that it has."""
    if len(saved) == 1 and (folder := contents.url.rstrip("/").rpartition("/")[2]) in live.settings:
        return {next(iter(saved)): folder}
    if len(saved) == len(live.settings) == 1:
        return {next(iter(saved)): next(iter(live.settings))}
    if pairs := {name: name for name in saved if name in live.settings}:
        return pairs
    raise MismatchError(f"{contents.url} has the adapters {some_of(saved)}, and the model {some_of(live.settings)}")


def _names_by_key(live: LiveAdapters, adapter: str | None) -> dict[str, str]:
    """The live names of an adapter's own tensors by their keys. For None, those of all tensors as they are."""
    names: dict[str, str] = {}
    for name in (name for name in live.dtypes if name.startswith(live.prefix)):
        inner = name.removeprefix(live.prefix)
        if (key := inner if adapter is None else key_of(inner, adapter)) is not None:
            # A model to which the adapter was added in place has no prefix, though its files have.
            keys = [key, second_key(inner, adapter)] if adapter and ".modules_to_save." in inner else [key]
            names |= {prefix + one: name for one in keys for prefix in ("", PEFT_PREFIX)}
    return names


def _with_live_keys(contents: Contents, tensors: dict[str, Any], live: LiveAdapters) -> dict[str, Any]:
    """Rename the modules that transformers 4 called otherwise."""
    found = {key: match for key in tensors if (match := LORA_KEY.fullmatch(key.removeprefix(PEFT_PREFIX)))}
    if any(map(ONE_EXPERT.search, found)) and not any(map(ONE_EXPERT.search, live.dtypes)):
        raise UnsupportedError(
            f"{contents.url} has an adapter for each expert, as under transformers 4, and the {MODEL}'s experts are "
            "stacked; load it with PeftModel.from_pretrained, or merge it with `waypost convert --to hf`"
        )
    weights = {key: f"{found[key][1]}.weight" if key in found else key.removeprefix(PEFT_PREFIX) for key in tensors}
    renamed = live.renaming(list(dict.fromkeys(weights.values())))

    def live_key(key: str) -> str:
        if (new := renamed.get(weights[key])) is None:
            return key
        return PEFT_PREFIX + (new.removesuffix("weight") + found[key][2] if key in found else new)

    return {live_key(key): tensor for key, tensor in tensors.items()}
