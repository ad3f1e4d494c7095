"""From a checkpoint's weights to those that `save_pretrained` writes, held to the config's model or to the base's.

transformers only warns of a weight that it does not find, and makes it random. So what does not fit is refused here.
"""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NoReturn

from waypost.errors import MismatchError, UnsupportedError, UsageError, WaypostError, some_of
from waypost.reshard.files.side_files import CONFIG_FILE, quantisation_of
from waypost.reshard.formats.hf.asking import NotDescribedError, ask_architecture, ask_way
from waypost.reshard.formats.hf.names import (
    apply_spec,
    architecture_of,
    complete,
    copy_of,
    leave_out,
    shapes_of,
    translate,
)
from waypost.reshard.model.architecture import Architecture
from waypost.reshard.model.arithmetic import look_same, replicated
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.families import Config, class_in, count_in
from waypost.reshard.model.hf_config import naming_advice
from waypost.reshard.model.tensors import Tensor

_PREFIX, _LEAVE_OUT = "prefix", "leave_out"
_LIKE_ADAPTER = re.compile(r"(?<![a-z])([ld]ora|ia3|adapter|prompt|prefix)", re.IGNORECASE)
_FAMILY_SPECS = ("experts", "mixtral")


def stored_model(contents: Contents, config: Config, settings: Mapping[str, Any]) -> tuple[dict[str, Tensor], Config]:
    """The tensors for the files, and their config."""
    contents.parameters |= {_PREFIX, _LEAVE_OUT}
    if (pattern := settings.get(_LEAVE_OUT)) is not None:
        patterns = list(map(str, pattern)) if isinstance(pattern, list | tuple) else str(pattern).split(",")
        if not (names := [name for name in contents.model if any(fnmatchcase(name, one) for one in patterns)]):
            raise UsageError(f"{_LEAVE_OUT}={pattern} matches no name, such as {next(iter(contents.model))}")
        leave_out(contents, names, f"{_LEAVE_OUT} names it")
    if (prefix := settings.get(_PREFIX)) is not None:
        _unwrap(contents, f"{str(prefix).removesuffix('.')}.", is_chosen=True)
    if not config:
        return contents.weights, config
    if quantisation_of(contents) is not None and contents.base_weights():
        # Only the quantiser knows what its tensors are, so files of the same kind are the better guide.
        with suppress(MismatchError):
            return _tried(contents, _as_in_base), config
    try:
        architecture = architecture_of(contents, config)
    except NotDescribedError as error:
        return _without_model(contents, str(error)), config
    try:
        return _under_a_prefix(contents, config, architecture), config
    except MismatchError as error:
        if architecture.is_guess:
            why = f"its class is not transformers' own, and as a {architecture.name}, {error}"
            return _without_model(contents, why), config
        if (exported := _with_another_head(contents, config, architecture)) is None:
            raise
        return exported


def _with_another_head(
    contents: Contents, config: Config, named: Architecture
) -> tuple[dict[str, Tensor], Config] | None:
    """A model that `from_pretrained` gave another head has a config that still names the base's class.

    The other class must have more of the tensors, so that a model which has lost its head is not taken for a bare one.
    """
    prefix = named.wrapper_prefix(contents.model)
    own = {prefix + name for name in named.shapes} & contents.model.keys()
    if not class_in(config) or own == contents.model.keys():
        return None
    try:
        other = ask_architecture({**config, "architectures": None}, shapes_of(contents.weights))
        prefix = other.wrapper_prefix(contents.model)
        if other.name == named.name or not own < {name for name in contents.model if name.startswith(prefix)}:
            return None
        config = {**config, "architectures": [other.name]}
        stored = _tried(contents, partial(_as_saved, config, other, prefix))
    except WaypostError:
        return None
    # That head is also a classifier of one label, whose config has too many.
    if other.alike or other.name.endswith("ForMultipleChoice"):
        raise MismatchError(
            f"{contents.url} is not the {named.name} that its config names, and may be a "
            f"{' or a '.join([other.name, *other.alike])}; give --config the model's own, with its class under "
            "architectures"
        )
    contents.note(f"the weights are those of a {other.name}, so {CONFIG_FILE} names that in place of {named.name}")
    return stored, config


def _tried(contents: Contents, export: Callable[[Contents], dict[str, Tensor]]) -> dict[str, Tensor]:
    """The result of `export`, whose changes to the contents are kept only if it succeeds."""
    stored = export(trial := copy_of(contents))
    contents.replace_with(trial)
    return stored


def _without_model(contents: Contents, why: str) -> dict[str, Tensor]:
    if contents.base_weights():
        return _tried(contents, _as_in_base)
    if contents.pretrained is not None and contents.pretrained.is_stored_as_it_is:
        return contents.weights
    raise UnsupportedError(
        f"the weights of {contents.url} cannot be checked against its config, and might load as random ones: {why}. "
        "Give --config a folder that also has the base model's weights, or install a transformers 5 that has the model"
    )


def _unwrap(contents: Contents, prefix: str, *, is_chosen: bool = False) -> None:
    if not prefix:
        return
    if not any(name.startswith(prefix) for name in contents.model):
        raise UsageError(f"no name in {contents.url} begins with {prefix}; one is {next(iter(contents.model))}")
    outside = [name for name in contents.model if not name.startswith(prefix)]
    if not is_chosen and (adapters := list(filter(_LIKE_ADAPTER.search, outside))):
        raise MismatchError(
            f"{contents.url} has what looks like an adapter beside the model: {some_of(adapters, 3)}. Merge it first; "
            f"if the model is whole without it, give --set {_PREFIX}={prefix[:-1]}"
        )
    leave_out(contents, outside, f"it is no part of the model under {prefix[:-1]}")
    contents.model = {name.removeprefix(prefix): value for name, value in contents.model.items()}
    contents.note(f"the model is the one under {prefix[:-1]}, and its names are written without that")


def _under_a_prefix(contents: Contents, config: Config, architecture: Architecture) -> dict[str, Tensor]:
    prefix = "."  # If none can be found, the empty one is still tried.
    try:
        prefix = architecture.wrapper_prefix(contents.model)
        return _tried(contents, partial(_as_saved, config, architecture, prefix))
    except MismatchError:
        # Stored names, such as `language_model.model.norm`, can look like a wrapper's.
        while prefix:
            prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
            with suppress(MismatchError):
                return _tried(contents, partial(_as_saved, config, architecture, prefix))
        raise


def _as_saved(config: Config, architecture: Architecture, prefix: str, contents: Contents) -> dict[str, Tensor]:
    if architecture.is_guess and not all(name.startswith(prefix) for name in contents.model):
        raise MismatchError(f"it has more than the model under {prefix[:-1]}")
    _unwrap(contents, prefix)
    complete(contents, architecture)
    is_quantised = quantisation_of(contents) is not None
    if architecture.missing(contents.model) and not is_quantised:
        # A run under transformers 4 has the names that the files have.
        translate(contents, config, architecture)
    if is_quantised:
        _check_modules(contents, architecture)
    else:
        check_fit(contents, config, architecture)
    omitted = {*_join_ties(contents, config, architecture), *architecture.unsaved}
    weights = {name: tensor for name, tensor in contents.weights.items() if name not in omitted}
    if not architecture.is_built_in:
        saving = ask_way("saving", config, architecture.name, shapes_of(contents.base_weights()))
        stored = saving.apply(weights)
        if not is_quantised:
            return stored
        pairs = ((saving.inputs[at], name) for name, at in saving.outputs.items() if at < len(saving.inputs))
        return _with_scales_moved(stored, saving.outputs.keys(), {_module(old): _module(new) for old, new in pairs})
    if not any(name.endswith(".experts.gate_up_proj") for name in weights) or architecture.spec is None:
        return weights
    apply_spec(unstacked := Contents("", contents.url, weights), architecture.spec, to_live=False)
    return unstacked.weights


def check_fit(contents: Contents, config: Config, architecture: Architecture) -> None:
    """Raise unless the model has just these tensors. A published model's own quirks are let through."""
    weights = contents.weights
    missing, unexpected = architecture.missing(weights), architecture.unexpected(weights)
    if (missing or unexpected) and (base := _live_names_of_base(contents, config, architecture)):
        is_strict, apart = architecture.is_built_in, {*architecture.other_parts(unexpected)}
        # Published files may lack a small tensor that only training uses, or have another task's head as well.
        if lacking := [name for name in missing if name not in base and _is_small(name, architecture)]:
            contents.note(f"the base's files lack {some_of(lacking, 3)} too, which transformers makes anew")
            missing = [name for name in missing if name not in lacking]
        others = [n for n in unexpected if n in base and (n in apart or not (is_strict or n.endswith("weight")))]
        unexpected = [name for name in unexpected if name not in others]
    _refuse_misfit(contents, f"the config of a {architecture.name}", architecture, missing, unexpected)


def _is_small(name: str, architecture: Architecture) -> bool:
    return not architecture.is_built_in and len(architecture.shapes[name]) < 2 and not re.search(r"\.\d+\.", name)


def _live_names_of_base(contents: Contents, config: Config, architecture: Architecture) -> set[str]:
    base = Contents("", contents.url, dict(contents.base_weights()))
    with suppress(WaypostError):
        if base.model:
            translate(base, config, architecture)
        return set(base.model)
    return set()


def _refuse_misfit(contents: Contents, what: str, model: Architecture, missing: list[str], extra: list[str]) -> None:
    def refuse(fault: str) -> NoReturn:
        raise MismatchError(f"{contents.url} does not fit {what}: {fault}")

    if missing:
        is_all_wrong = len(missing) > len(model.shapes) / 2
        advice = naming_advice(contents.model) if is_all_wrong else None
        besides = f", and has {some_of(extra, 3)}" if extra else ""
        advice = advice or "give --config that of the very model, with its class under architectures"
        refuse(f"it lacks {some_of(missing, 3)}{besides}; {advice}")
    for fault in model.misshapen(shapes_of(contents.weights)):
        vocabulary = count_in(contents.config.get("text_config") or contents.config, "vocab_size")
        if f"should have [{vocabulary}" in fault and re.search("embed|wte|shared|head", fault):
            refuse(f"{fault}; if the vocabulary was changed, give --config a folder with the new config and tokenizer")
        refuse(f"{fault}; check --config")
    if extra and all(name.endswith(".e_score_correction_bias") for name in extra):
        refuse(
            f"it chooses its experts with a bias, {some_of(extra, 1)}, which from_pretrained would ignore. To do "
            f"without it, and so change the model, give --set '{_LEAVE_OUT}=*.e_score_correction_bias'"
        )
    if extra:
        refuse(
            f"from_pretrained would ignore {some_of(extra, 3)}. If that is an adapter, merge it first; if the model "
            f"is whole without it, give --set {_LEAVE_OUT}=PATTERN"
        )


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _check_modules(contents: Contents, architecture: Architecture) -> None:
    """A quantised layer has tensors of other names and shapes than its weight, but it must have some."""
    held = {name[: dot.start()] for name in contents.model for dot in re.finditer(r"\.", name)}
    missing = [name for name in architecture.missing(contents.model) if _module(name) not in held]
    plain = Architecture("", {name: shape for name, shape in architecture.shapes.items() if "embed" in name})
    modules = {_module(name) for name in architecture.shapes}
    extra = [n for n in architecture.unexpected(contents.model) if _owner(n, modules) is None]
    _refuse_misfit(contents, f"the config of a {architecture.name}", plain, missing, extra)


def _owner(name: str, modules: Collection[str]) -> str | None:
    """The innermost of `modules` that a tensor lies in."""
    while (name := _module(name)) and name not in modules:
        pass
    return name or None


def _with_scales_moved(stored: dict[str, Tensor], plain: Collection[str], renamed: dict[str, str]) -> dict[str, Tensor]:
    """The scales of a quantised weight follow it to its new name."""

    def moved(name: str) -> str:
        owner = _owner(name, renamed)
        return name if owner is None or name in plain else renamed[owner] + name.removeprefix(owner)

    return {moved(name): tensor for name, tensor in stored.items()}


def _join_ties(contents: Contents, config: Config, architecture: Architecture) -> list[str]:
    """The tied names that the files leave out. Copies that a format has stored apart are compared as they are read."""
    model, omitted = contents.model, []
    for name, owner in architecture.tied.items():
        if name not in model:
            continue
        # T5's flag also scales its outputs, so it stays set where the weights differ. transformers then keeps both.
        if config.get("is_encoder_decoder") and not look_same(model[name], model[owner]):
            continue
        what = f"the weight that {CONFIG_FILE} ties (if it should not, set tie_word_embeddings to false there)"
        model[owner] = replicated([(owner, model[owner]), (name, model[name])], what)
        omitted.append(name)
    model.update({name: model[architecture.tied[name]] for name in omitted})
    if omitted:
        contents.note(f"{some_of(omitted, 3)}: not in the files, since transformers ties it again")
    if twice := [name for name in contents.ties() if name not in omitted and name not in architecture.tied.values()]:
        contents.note(f"{some_of(twice)}: tied here, but not by the config, so written as a copy")
    return omitted


def _as_in_base(contents: Contents) -> dict[str, Tensor]:
    """The tensors under just the names and shapes that the base's files have."""
    base = Architecture("", shapes_of(contents.base_weights()))
    _unwrap(contents, base.wrapper_prefix(contents.model))
    stored = Contents("", contents.url, dict(contents.weights))
    for spec in _FAMILY_SPECS if base.missing(stored.model) else ():
        with suppress(WaypostError):
            apply_spec(unstacked := copy_of(stored), spec, to_live=False)
            stored = min(stored, unstacked, key=lambda one: len(base.missing(one.model)))
    weights, extra = stored.weights, []
    for name in base.unexpected(weights):
        held = weights.pop(name)
        alike = (other for other in base.shapes if other in weights and weights[other].shape == held.shape)
        # The base's files leave out a tied name, and so do these.
        if owner := next((other for other in alike if held.shape and look_same(weights[other], held)), None):
            weights[owner] = replicated([(owner, weights[owner]), (name, held)], "a weight that the base ties")
        else:
            extra.append(name)
    stored.config = contents.config
    _refuse_misfit(stored, "the base's own weights", base, base.missing(weights), extra)
    return weights
