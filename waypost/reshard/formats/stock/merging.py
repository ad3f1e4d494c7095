"""What peft's `merge_and_unload` does, on lazy tensors and by the run's record of its layers."""

import re
from typing import Any

from waypost.errors import MismatchError, UnsupportedError, some_of
from waypost.reshard.model.arithmetic import cast
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.low_rank import with_bias, with_update
from waypost.reshard.model.pretrained import MergeRecord, TokensRecord
from waypost.reshard.model.tensors import Tensor, concat

_INSTEAD = "convert --to peft, and merge it in peft"
_OF_PEFT = r"(^|\.)(base_layer|modules_to_save|original_module|lora_(embedding_)?[AB])\."


def merged(saved: dict[str, Any], record: MergeRecord, contents: Contents) -> dict[str, Any]:
    """The weights without peft's layers, and with what the active adapters add to them."""
    if record.refusal is not None:
        raise UnsupportedError(f"{contents.url} cannot be merged: {record.refusal[:500]}; {_INSTEAD}")
    used: set[str] = set()

    def held(source: dict[str, Any], name: str) -> Tensor:
        if name not in source:
            raise MismatchError(f"{contents.url} lacks {MODEL}/{name}, which its adapter needs")
        if not isinstance(source[name], Tensor):
            raise UnsupportedError(f"{contents.url} cannot be merged: {name} is no plain tensor; {_INSTEAD}")
        used.add(name)
        tensor: Tensor = source[name]
        return tensor

    names = {name: _plain_name(name, record.unwrapped) for name in saved}
    model = {plain: saved[name] for name, plain in names.items() if plain is not None}
    if unknown := [name for name in model if re.search(_OF_PEFT, name)]:
        raise UnsupportedError(f"{contents.url} has {some_of(unknown, 3)}, of an adapter that was added during the run")
    original = dict(model)
    # Tied layers that share their adapter stay one tensor.
    made: dict[object, Tensor] = {}
    for tokens in record.tokens:
        weight, values = held(model, tokens.weight), held(saved, tokens.values)
        replaced = _with_rows(weight, tokens, values)
        model[tokens.weight] = made.setdefault((id(weight), id(values), *tokens.rows), replaced)
    for one in record.updates:
        weight, a, b = held(model, one.weight), held(saved, one.a), held(saved, one.b)
        dora = None if one.magnitude is None else (held(saved, one.magnitude), held(original, one.weight))
        updated = with_update(weight, one.kind, a, b, one.scaling, one.weight, dora)
        model[one.weight] = made.setdefault((id(weight), id(a), id(b), one.kind, one.scaling, dora), updated)
        if one.bias is not None:
            if (bias := f"{one.weight.removesuffix('weight')}bias") not in model:
                raise UnsupportedError(f"{contents.url} cannot be merged: it has lora_bias, and there is no {bias}")
            model[bias] = with_bias(held(model, bias), held(saved, one.bias), one.scaling, bias)
    merged_in = {id(saved[name]) for name in used if name in saved}
    gone = (name for name, plain in names.items() if plain is None and id(saved[name]) not in merged_in)
    if idle := [f"{MODEL}/{name}" for name in gone if not re.search(r"\.original_module\.|_tokens_original\.", name)]:
        contents.leave_behind(some_of(idle, 3), "it is of an adapter that is not active; --to peft writes them all")
    return model


def _plain_name(name: str, unwrapped: dict[str, str]) -> str | None:
    """The name once peft's layers are gone, or None for a tensor that goes with them."""
    for dot in re.finditer(r"\.", name):
        if (inner := unwrapped.get(outer := name[: dot.end()])) is not None:
            return outer + name.removeprefix(inner) if name.startswith(inner) else None
    return name


def _with_rows(weight: Tensor, tokens: TokensRecord, values: Tensor) -> Tensor:
    values, parts, done = cast(values, weight.dtype, tokens.values), [], 0
    for row, at in sorted({row: at for at, row in enumerate(tokens.rows)}.items()):
        parts += [weight.narrow(0, done, row), values.narrow(0, at, at + 1)]
        done = row + 1
    return concat([*parts, weight.narrow(0, done, weight.shape[0])])
