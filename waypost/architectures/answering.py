"""The answer to each question of a conversion. The last model is kept, since the next question is mostly about it."""

from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from msgspec.structs import replace
from transformers.models.auto import modeling_auto

from waypost.architectures.describing import build, describe
from waypost.architectures.tracing import Trace, trace_loading, trace_saving
from waypost.errors import MismatchError, UnsupportedError, some_of
from waypost.reshard.formats.hf.asking import Answer, Question
from waypost.reshard.model.architecture import Architecture
from waypost.universal_format.boxes import Shape


def answer(question: Question) -> Answer:
    if question.kind == "architecture":
        return Answer(architecture=_architecture(question.config, question.shapes))
    model = _model_of(question.config, question.architecture)
    trace = (_saving if question.kind == "saving" else _loading)(model, question.shapes)
    return Answer(rearrangement=trace.recorded)


@lru_cache(1)
def _config_of(text: str) -> Any:
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text)
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


@lru_cache(1)
def _model_of(text: str, name: str) -> Any:
    return build(getattr(transformers, name), _config_of(text))


def _model_class(name: str) -> Any:
    with suppress(AttributeError, ImportError, TypeError):  # A processor may need a package that is not there.
        if issubclass(found := getattr(transformers, name), transformers.PreTrainedModel):
            return None if name.endswith("PreTrainedModel") else found
    return None


def _classes_for(config: Any) -> list[str]:
    """The models that take this config: those of its own package, and those that the Auto classes choose for it."""
    package = import_module(type(config).__module__.rpartition(".")[0])
    names = [name for name in package.__all__ if getattr(_model_class(name), "config_class", None) is type(config)]
    for key, mapping in vars(modeling_auto).items():
        chosen = mapping.get(config.model_type, ()) if key.endswith("_MAPPING_NAMES") and "MODEL" in key else ()
        names += [chosen] if isinstance(chosen, str) else chosen
    return sorted(filter(_model_class, set(names)))


def _architecture(text: str, shapes: dict[str, Shape]) -> Architecture:
    """The class that the config names or, failing that, the one for its type that has most of these tensors."""
    config = _config_of(text)
    named, is_custom = (config.architectures or [""])[0], bool(getattr(config, "auto_map", None))
    classes = _classes_for(config)
    if named in classes:
        return replace(describe(_model_of(text, named)), is_guess=is_custom)
    scored = []
    failure: Exception = UnsupportedError(f"it has no model for a {type(config).__name__}")
    for name in classes:
        try:
            architecture = describe(model := _model_of(text, name))
        except Exception as error:  # A head may need more of the config than the model that was saved.
            failure = error
        else:
            scored.append((_score(model, architecture, shapes), architecture))
    if not scored:
        raise failure
    most = max(score for score, _ in scored)
    best, *alike = (architecture for score, architecture in scored if score == most)
    is_guess = is_custom or bool(named and not _model_class(named))
    return replace(best, is_guess=is_guess, alike=[one.name for one in alike])


def _score(model: Any, architecture: Architecture, shapes: dict[str, Shape]) -> tuple[int, ...]:
    prefix = ""
    with suppress(MismatchError):
        prefix = architecture.wrapper_prefix(shapes)
    inner = {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}
    made = _loading(model, inner).recorded.outputs.keys()
    unchanged, missing = made & inner.keys(), architecture.missing({*made, *architecture.tied})
    return len(made), -len(prefix), len(unchanged), -len(missing), -len([*architecture.misshapen(inner)])


def _loading(model: Any, shapes: dict[str, Shape]) -> Trace:
    return trace_loading(model, shapes, model.state_dict(), model.get_parameter)


def _saving(model: Any, base: dict[str, Shape]) -> Trace:
    """Other programs know a published model by the names in its files, which may be older than the usual ones."""
    usual = trace_saving(model)
    if others := base.keys() - usual.recorded.outputs.keys():
        with suppress(Exception):  # Not every conversion can be undone.
            as_base = trace_saving(model, after=_loading(model, base))
            if len(base.keys() - as_base.recorded.outputs.keys()) < len(others):
                return _checked(model, as_base)
    return _checked(model, usual)


def _checked(model: Any, saving: Trace) -> Trace:
    """For a few types, transformers saves what it does not load again. Nobody is served by such files."""
    back = _loading(model, saving.output_shapes()).output_shapes()
    if lost := [name for name, tensor in model.state_dict().items() if back.get(name) != tensor.shape]:
        raise UnsupportedError(f"from_pretrained would not find {some_of(lost, 3)} in what save_pretrained writes")
    state, prefix = model.state_dict(keep_vars=True), f"{model.base_model_prefix}."
    if twice := [name for name, tensor in state.items() if state.get(prefix + name, tensor) is not tensor]:
        raise UnsupportedError(f"from_pretrained would exchange {twice[0]} with {prefix}{twice[0]}")
    return saving
