"""Working out what a run would have recorded of its adapters, from their configs and the names of the tensors."""

import re
from collections.abc import Collection
from contextlib import suppress

from waypost.errors import MismatchError, UnsupportedError, UsageError, WaypostError, some_of
from waypost.reshard.files.folder import folder_or_file
from waypost.reshard.files.side_files import ADAPTER_CONFIG_FILE, CONFIG_FILE, without_adapter_configs
from waypost.reshard.formats.peft.base import EMBEDDING, HEAD, named_base, vocabulary_of
from waypost.reshard.formats.peft.reader import read_file, weight_file_in
from waypost.reshard.formats.peft.settings import (
    DEFAULT,
    LORA_KEY,
    PEFT_PREFIX,
    PROMPT_KEY,
    Settings,
    held_prefix,
    is_named,
    is_of_an_adapter,
    is_targeted,
    key_of,
    plain_name,
    scaling_of,
    second_key,
    settings_in,
)
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.pretrained import AdapterRecord, ModelRecord

# The methods whose file holds the adapter's own tensors as they are. Others compute some as they save.
_SAVED_AS_HELD = ("LORA", "IA3", "LOHA", "LOKR", "TRAINABLE_TOKENS", "PROMPT_TUNING", "PREFIX_TUNING")
_ADAPTER_NAME = re.compile(r"\.(?:lora_(?:embedding_)?A|ia3_l|hada_w1_a|lokr_w[12]\w*|trainable_tokens_delta)\.([^.]+)")


def record_adapters(contents: Contents, options: ReadOptions) -> None:
    """If adapters' configs are among the side files, set `contents.pretrained`, though with no record of a merge."""
    if not (settings := settings_in(contents)):
        return
    if contents.pretrained is not None and contents.pretrained.adapters:
        contents.side_files = without_adapter_configs(contents.side_files)
        contents.note(f"the run has recorded its adapters' settings, which are taken instead of {ADAPTER_CONFIG_FILE}")
        return
    names = list(contents.model)
    live = {found[1] for found in map(_ADAPTER_NAME.search, names) if found} - {"weight"}
    if not live:
        live = {name for name in settings if any(key_of(one, name) for one in names)}
    if not live:
        contents.pretrained = ModelRecord(PEFT_PREFIX, adapters=_as_in_files(contents, settings))
    else:
        in_files = _keys_in_config(options)
        record = contents.pretrained = ModelRecord(_prefix_of(names, live, in_files))
        for name, own in settings.items():
            held_as = next(iter(live)) if len(live) == len(settings) == 1 else name
            if held_as not in live:
                raise MismatchError(f"{contents.url} has no adapter named {name}; it has {some_of(sorted(live))}")
            keys = in_files if name == DEFAULT else ()
            record.adapters[name] = _as_in_model(contents, held_as, own, record.prefix, keys)
    for adapter in contents.pretrained.adapters.values():
        method, has_lora = adapter.config["peft_type"], any(map(LORA_KEY.fullmatch, adapter.tensors))
        if method in _SAVED_AS_HELD and has_lora != (method == "LORA"):
            _refuse_settings(contents, f"its peft_type is {method}")
        if method == "LORA":
            _check_lora(contents, adapter)


def _as_in_files(contents: Contents, settings: dict[str, dict[str, object]]) -> dict[str, AdapterRecord]:
    """For a model that is only adapters, with the keys of their files."""
    adapters = {name: AdapterRecord(own, {}) for name, own in settings.items()}
    for held in contents.model:
        name = first if (first := held.partition(".")[0]) in adapters else DEFAULT
        if name in adapters:
            adapters[name].tensors[held.removeprefix(held_prefix(name))] = held
    for name, adapter in adapters.items():
        is_lora = adapter.config["peft_type"] == "LORA"
        if not any(
            LORA_KEY.fullmatch(key) if is_lora else key.startswith(("base_model.", PROMPT_KEY))
            for key in adapter.tensors
        ):
            raise UsageError(
                f"{contents.url} has no tensor of the adapter {name}. To merge an adapter into it, give the adapter "
                "as the source, and this as --config"
            )
        # `get_peft_model_state_dict` of a model that is no PeftModel gives keys with no prefix.
        if is_lora and not any(key.startswith(PEFT_PREFIX) for key in adapter.tensors):
            adapter.tensors = {PEFT_PREFIX + key: held for key, held in adapter.tensors.items()}
    return adapters


def _keys_in_config(options: ReadOptions) -> Collection[str]:
    """The keys of the adapter that `--config` names, if its weights are there."""
    if options.config is not None:
        folder = folder_or_file(options.config, options.storage_options).folder
        with suppress(WaypostError):  # They are only a guide, and may be an empty file of a sharded run.
            if file := weight_file_in(folder):
                return read_file(folder, file, Contents("", folder.url)).keys()
    return ()


def _prefix_of(names: list[str], adapters: set[str], in_files: Collection[str]) -> str:
    """What the names of the base model begin with. Adapters that were added in place have no PeftModel around them."""
    keys = [key for name in names for adapter in adapters if (key := key_of(name, adapter)) not in (None, PROMPT_KEY)]
    if not keys:
        return ""
    outer, found, _ = str(keys[0]).partition(PEFT_PREFIX)
    if found:
        return outer + found
    ends = (key.removeprefix(PEFT_PREFIX) for key in in_files)
    return next((str(keys[0]).removesuffix(end) for end in ends if f".{keys[0]}".endswith(f".{end}")), "")


def _as_in_model(
    contents: Contents, name: str, settings: Settings, prefix: str, in_files: Collection[str]
) -> AdapterRecord:
    """For a model with the names of a `state_dict()`."""
    method = settings["peft_type"]
    if method not in _SAVED_AS_HELD or settings.get("prefix_projection"):
        raise UnsupportedError(
            f"the {method[:40]} adapter of {contents.url} cannot be exported without peft; fill the model with "
            "waypost.load(into=), and call its save_pretrained"
        )

    def in_file(held: str) -> str:
        # Prompts go before the model, which then has no further wrapper.
        return held if method.endswith("_TUNING") else PEFT_PREFIX + held.removeprefix(prefix)

    tensors: dict[str, str] = {}
    for held in contents.model:
        if (key := key_of(held, name)) is not None and (key == PROMPT_KEY or held.startswith(prefix)):
            tensors[in_file(key)] = held
    if PROMPT_KEY not in tensors:
        adapted = {key.rpartition(".lora_")[0] for key in tensors}
        is_resized, tokens = _is_resized(contents, settings), settings.get("trainable_token_indices")
        for held in (held for held in contents.weights if held.startswith(prefix) and not is_of_an_adapter(held)):
            if (key := in_file(held)) in in_files or _is_saved(key, settings, adapted, is_resized):
                tensors.setdefault(key, held)
        for key, held in list(tensors.items()):
            module = key.partition(".token_adapter.")[0]
            if is_resized and ".modules_to_save." in held and re.search(f"{EMBEDDING}|{HEAD}", key):
                tensors[in_file(second_key(held, name))] = held
            elif (
                module != key
                and not is_resized
                and re.search(HEAD, f"{module}.weight")
                and not is_named(module, tokens)
            ):
                del tensors[key]  # The head only shares the embedding's trainable tokens.
    return AdapterRecord({**settings, "inference_mode": True}, tensors)


def _is_saved(key: str, settings: Settings, adapted: set[str], is_resized: bool) -> bool:
    """Whether peft saves this tensor of the base along with the adapter."""
    if key.endswith("bias") and ".original_module." not in key and settings.get("bias") in ("all", "lora_only"):
        return settings["bias"] == "all" or key.removesuffix(".base_layer.bias") in adapted
    module = plain_name(key).rpartition(".")[0]
    if not re.search(f"{EMBEDDING}|{HEAD}", f"{module}.weight"):
        return False
    return is_resized or (module in adapted and not settings.get("trainable_token_indices"))


def _is_resized(contents: Contents, settings: Settings) -> bool:
    base = named_base(settings)
    if base is None or CONFIG_FILE not in base.names():
        return False
    rows = [one.shape[:1] for name, one in contents.weights.items() if re.search(EMBEDDING, plain_name(name))]
    before = vocabulary_of(base.json(CONFIG_FILE))
    return bool(rows) and before is not None and (before,) not in rows


def _check_lora(contents: Contents, adapter: AdapterRecord) -> None:
    """Refuse settings that are another adapter's. peft would load them, and pass over some tensors in silence."""
    settings, weights = adapter.config, contents.weights
    keys = {found.groups(): held for key, held in adapter.tensors.items() if (found := LORA_KEY.fullmatch(key))}
    for (module, part), held in keys.items():
        target, targets = str(module).removeprefix(PEFT_PREFIX), settings.get("target_modules")
        if part not in ("lora_A.weight", "lora_embedding_A") or held not in weights or ".base_layer" in target:
            continue
        for flag, extra in (("use_dora", "lora_magnitude_vector"), ("lora_bias", "lora_B.bias")):
            if bool(settings.get(flag)) != ((module, extra) in keys):
                _refuse_settings(contents, f"{flag} is {bool(settings.get(flag))}, which does not fit {target}")
        is_target = targets in (None, "all-linear") or is_targeted(target, targets)
        if is_target and not settings.get("target_parameters"):
            scaling_of(settings, target, weights[held].shape[0], contents.url)
        elif not (is_target or settings.get("target_parameters") or settings.get("ensure_weight_tying")):
            _refuse_settings(contents, f"target_modules lacks {target}")


def _refuse_settings(contents: Contents, fault: str) -> None:
    raise MismatchError(f"the {ADAPTER_CONFIG_FILE} is not that of the adapter in {contents.url}: {fault}")
