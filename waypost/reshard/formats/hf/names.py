"""From the names in a transformers model's files to those of the live model, which a checkpoint's contents have."""

import re
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from waypost.errors import MismatchError, WaypostError, some_of
from waypost.reshard.files.inputs import spec_text
from waypost.reshard.files.side_files import quantisation_of
from waypost.reshard.formats.hf.asking import NotDescribedError, ask_architecture, ask_way
from waypost.reshard.model.architecture import NOTHING, Architecture, LiveModel
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.families import LM_HEAD, Config, built_in_architecture
from waypost.reshard.model.hf_config import add_tied_head
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.boxes import Shape

ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
# Buffers that old releases saved, and that today's models do not have at all.
_STALE = (".masked_bias", ".position_ids", ".rotary_emb.inv_freq")


def shapes_of(weights: Mapping[str, Tensor]) -> dict[str, Shape]:
    return {name: tensor.shape for name, tensor in weights.items()}


def architecture_of(contents: Contents, config: Config) -> Architecture:
    """The config's model. Raises NotDescribedError if neither waypost nor the installed transformers knows it."""
    if not isinstance(config.get("model_type"), str):
        raise NotDescribedError("its config has no model_type")
    return built_in_architecture(config, contents.model) or ask_architecture(config, shapes_of(contents.weights))


def use_live_names(contents: Contents, options: ReadOptions, *, keeps_names: bool = False) -> None:
    """Give the weights in a Hugging Face folder the names that `from_pretrained` would.

    With `keeps_names` or a spec, only the tied names are added, and the base model's prefix if that is all they lack.
    """
    config, keeps_names = contents.config, keeps_names or options.spec is not None
    if options.live is not None and not keeps_names and _fit_to_live_model(contents, options.live()):
        return
    # Codes must stay beside their scales.
    keeps_names |= (is_quantised := quantisation_of(contents) is not None)
    try:
        architecture = architecture_of(contents, config)
    except NotDescribedError as error:
        if "model_type" in config and not keeps_names:
            contents.note(f"the names are those in the files, since transformers did not describe the model: {error}")
        add_tied_head(contents)
        return
    complete(trial := copy_of(contents), architecture)
    if is_quantised or (keeps_names and architecture.missing(trial.model)):
        # The prefix would go on only some of the names.
        _drop_stale(trial := copy_of(contents), architecture)
        add_tied_names(trial.model, architecture)
    elif not keeps_names and (contents.is_hf_model or architecture.missing(trial.model)):
        with suppress(WaypostError) if architecture.is_guess else nullcontext():
            translate(trial := copy_of(contents), config, architecture)
    if architecture.is_guess and architecture.missing(trial.model):
        add_tied_head(contents)
        return
    contents.replace_with(trial)
    for fault in architecture.misshapen(shapes_of(contents.weights)) if architecture.spec else ():
        if ".mlp.experts." in fault:
            raise MismatchError(f"{contents.url} has other experts than its config: {fault}")


def copy_of(contents: Contents) -> Contents:
    """Contents whose model and remarks can be changed on trial."""
    return replace(contents, model={**contents.model}, notes=[*contents.notes], left_behind=[*contents.left_behind])


def translate(contents: Contents, config: Config, architecture: Architecture) -> None:
    if not architecture.is_built_in:
        _drop_stale(contents, architecture)
        weights = contents.weights
        _set_weights(contents, ask_way("loading", config, architecture.name, shapes_of(weights)).apply(weights))
    elif architecture.spec and any(map(ONE_EXPERT.search, contents.model)):
        apply_spec(contents, architecture.spec, to_live=True)
    complete(contents, architecture)


def apply_spec(contents: Contents, name: str, *, to_live: bool) -> None:
    """Stack or unstack the experts, with their optimizer state."""
    from waypost.reshard.spec import from_stored, parse_spec, to_stored

    after = (from_stored if to_live else to_stored)(parse_spec(spec_text(name)), replace(contents, config={}), {})
    kept = {key: getattr(contents, key) for key in ("config", "generated_config", "config_error", "parameters")}
    contents.replace_with(replace(after, **kept))


def complete(contents: Contents, architecture: Architecture) -> None:
    """Drop stale buffers, add or take off the base model's prefix, and give each tied weight all its names."""
    _drop_stale(contents, architecture)
    renamed = {architecture.live_name(name): value for name, value in contents.model.items()}
    if len(renamed) == len(contents.model) and renamed.keys() != contents.model.keys():
        contents.note(f"the names are those of a {architecture.name}, such as {next(iter(renamed))}")
        contents.model = renamed
    add_tied_names(contents.model, architecture)


def add_tied_names(model: dict[str, Any], architecture: Architecture) -> None:
    for name, owner in architecture.tied.items():
        if name in model:
            model.setdefault(owner, model[name])
    for name, owner in architecture.tied.items():
        if owner in model:
            model.setdefault(name, model[owner])


def _set_weights(contents: Contents, weights: dict[str, Tensor]) -> None:
    contents.model = weights | {name: value for name, value in contents.model.items() if not isinstance(value, Tensor)}


def _drop_stale(contents: Contents, architecture: Architecture) -> None:
    stale = None if architecture.stale == NOTHING else re.compile(architecture.stale)

    def is_stale(name: str, tensor: Tensor) -> bool:
        is_causal_mask = name.endswith(".bias") and len(tensor.shape) == 4
        return is_causal_mask or f".{name}".endswith(_STALE) or bool(stale and stale.search(name))

    unknown = (item for item in contents.weights.items() if architecture.live_name(item[0]) not in architecture.shapes)
    leave_out(contents, [name for name, one in unknown if is_stale(name, one)], "transformers works these out itself")


def leave_out(contents: Contents, names: list[str], why: str) -> None:
    for name in names:
        del contents.model[name]
    if names:
        contents.leave_behind(some_of((f"{MODEL}/{name}" for name in names), 3), why)


def _stack_of(name: str) -> str | None:
    """The numbered list of layers that a tensor lies in."""
    return found[1] if (found := re.match(r"(.*?)\.\d+\.", name)) else None


def _fit_to_live_model(contents: Contents, live: LiveModel) -> bool:
    """The model that is being filled is the authority, whatever class the config names. False if it cannot tell."""
    architecture = live.architecture
    add_tied_names(as_it_is := dict(contents.model), architecture)
    # A lone file may have the live model's names already, and a module of the user's own may have the stored ones.
    if not (architecture.missing(as_it_is) or (live.loading and contents.is_hf_model)):
        contents.model = as_it_is
        return True
    if live.loading is None:
        contents.model = as_it_is
        return False
    _drop_stale(contents, architecture)
    stored = contents.weights
    _set_weights(contents, live.loading(shapes_of(stored)).apply(stored))
    complete(contents, architecture)
    if LM_HEAD in architecture.shapes and contents.config.get("tie_word_embeddings"):
        add_tied_head(contents)
    unknown = [name for name in contents.model if name not in architecture.shapes]
    # What looks like another task's head may be a weight that is missing, or one of a layer under its stored name.
    heads = [] if architecture.missing(contents.model) else architecture.other_parts(unknown)
    stacks = {_stack_of(name) for name in stored.keys() - unknown} - {None}
    apart = [name for name in heads if _stack_of(name) not in stacks]
    unused = ({*unknown} - {*architecture.unexpected(unknown)}) | {*apart}
    leave_out(contents, [name for name in unknown if name in unused], f"a {architecture.name} has no such part")
    contents.computed = [name for name in (*architecture.unsaved, *architecture.optional) if name not in contents.model]
    return True
