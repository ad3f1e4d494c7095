"""What peft's `merge_and_unload` does, on lazy tensors and by the run's record of its layers."""

import re
from typing import Any, NoReturn

from waypost.errors import MismatchError, UnsupportedError, some_of
from waypost.reshard.files.side_files import config_file_of, quantisation_of, set_in_config
from waypost.reshard.model.arithmetic import cast
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.dequantising import dequantise
from waypost.reshard.model.low_rank import with_bias, with_update
from waypost.reshard.model.pretrained import MergeRecord, TokensRecord
from waypost.reshard.model.tensors import Tensor, concat

_OF_PEFT = r"(^|\.)(base_layer|modules_to_save|original_module|lora_(embedding_)?[AB])\."


def merged(saved: dict[str, Any], record: MergeRecord, contents: Contents) -> dict[str, Any]:
    """The weights without peft's layers, and with what the active adapters add to them."""
    if record.refusal is not None:
        refuse_merge(contents, record.refusal[:500])
    names = {name: _plain_name(name, record.unwrapped) for name in saved}
    model = {plain: saved[name] for name, plain in names.items() if plain is not None}
    if unknown := [name for name in model if re.search(_OF_PEFT, name)]:
        raise UnsupportedError(f"{contents.url} has {some_of(unknown, 3)}, of an adapter that was added during the run")
    merged_in = {id(saved[name]) for name in apply_merge(model, saved, record, contents) if name in saved}
    gone = (name for name, plain in names.items() if plain is None and id(saved[name]) not in merged_in)
    if idle := [f"{MODEL}/{name}" for name in gone if not re.search(r"\.original_module\.|_tokens_original\.", name)]:
        contents.leave_behind(some_of(idle, 3), "it is of an adapter that is not active; --to peft writes them all")
    return model


def refuse_merge(contents: Contents, why: str) -> NoReturn:
    raise UnsupportedError(f"{contents.url} cannot be merged: {why}; convert --to peft, and merge it in peft")


def apply_merge(model: dict[str, Any], saved: dict[str, Any], record: MergeRecord, contents: Contents) -> set[str]:
    """Add the adapters' tensors in `saved` to the weights of `model`. Returns the names that took part."""
    used: set[str] = set()

    def held(source: dict[str, Any], name: str) -> Tensor:
        if name not in source:
            raise MismatchError(f"{contents.url} lacks {MODEL}/{name}, which its adapter needs")
        if not isinstance(source[name], Tensor):
            refuse_merge(contents, f"{name} is no plain tensor")
        used.add(name)
        tensor: Tensor = source[name]
        return tensor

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
    return used


def prepare_base(contents: Contents, model: dict[str, Any], asked: str | None) -> None:
    """Make floats of the base's weights, in which a sum loses nothing that the dtype `asked` for could hold."""
    if (method := quantisation_of(contents)) not in (None, "bitsandbytes"):
        widen = "widen it with --dtype bfloat16, or " if method == "fp8" else ""
        raise UnsupportedError(
            f"{contents.url} has a base that is quantised with {method}, into which no adapter is merged; {widen}"
            "convert --to peft, and merge that into the base as it was before it was quantised"
        )
    dtype = asked or config_file_of(contents).get("dtype")
    if quantised := dequantise(model, dtype if dtype in ("bfloat16", "float16") else "float32"):
        drop_quantisation(contents, quantised)
    widened: dict[int, Tensor] = {}
    for name, one in model.items() if asked else ():
        if isinstance(one, Tensor) and one.dtype in ("bfloat16", "float16") and one.dtype != asked:
            model[name] = widened.setdefault(id(one), cast(one, "float32", name))


def drop_quantisation(contents: Contents, names: list[str]) -> None:
    contents.note(f"{some_of(names, 2)}: saved quantised, and written as floats")
    set_in_config(contents, "quantization_config", None)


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
