"""Writes a step folder that TorchTitan's checkpoint manager loads, for the model alone or to continue training."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from waypost.errors import MismatchError, SpecError, UnsupportedError, UsageError, some_of
from waypost.reshard.files.inputs import spec_text
from waypost.reshard.files.output import Output
from waypost.reshard.files.side_files import keep_generated_config
from waypost.reshard.formats.dcp import writer as dcp
from waypost.reshard.formats.megatron.gpt import as_hf
from waypost.reshard.model.arithmetic import floats_of, scalar_of, step_tensor
from waypost.reshard.model.contents import MASTER, MODEL, OPTIMIZER, STEP, Contents, SavedOptimizer
from waypost.reshard.model.hf_config import TORCHTITAN_EMBEDDING, naming_advice
from waypost.reshard.model.optimizer_states import merged_groups, slots_of
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.model.tensors import Tensor, Zeros
from waypost.reshard.spec import Spec, parse_spec, to_stored

_FUSED = {"qkv": "fused", "head": "lm_head", "ffn": "fused", "experts": "fused"}
# The names that each release gives its model, as the specs' settings. The last is the default.
_RELEASES = {
    "0.2": {"qkv": "attention", "head": "output", "ffn": "split", "experts": "grouped"},
    "0.3": {"qkv": "qkv_linear", "head": "lm_head", "ffn": "split", "experts": "routed"},
    "0.4": _FUSED,
    "0.5": _FUSED,
}
_SPECS = dict.fromkeys(("llama", "mistral"), "torchtitan-llama") | dict.fromkeys(
    ("qwen3", "qwen3_moe"), "torchtitan-qwen3"
)
# The keys of a transformers config that change the logits, and that no tensor shows.
_UNSEEN = ("rope_theta", "rope_scaling", "rope_parameters", "rms_norm_eps", "num_experts_per_tok", "norm_topk_prob")
_MOMENTS = ("exp_avg", "exp_avg_sq")
_BIAS = "e_score_correction_bias"


def write(contents: Contents, options: WriteOptions) -> Output:
    contents.replace_with(as_hf(contents, options.settings))
    spec, release = _spec_for(contents, options), _release_in(options.settings)
    settings = {**_RELEASES[release], **options.settings}
    contents.parameters.update(("release", "fuse_qkv"))
    contents.note(f"the names are those of TorchTitan {release}; --set release= takes {', '.join(_RELEASES)}")
    _check_config(contents)
    keep_generated_config(contents)
    _prepare_biases(contents, release, settings.get("expert_bias"))
    settings["expert_bias"] = True
    if contents.optimizers:
        _check_optimizer(contents)
        _take_masters(contents, options)
    stored = to_stored(spec, contents, settings)
    if options.spec is None and f"{settings['head']}.weight" not in stored.model:
        raise MismatchError(f"{contents.url} has no lm_head.weight, and its config does not tie that to the embedding")
    if contents.optimizers:
        # The model of 0.3 saves its wqkv as three tensors, and the optimizer does not.
        is_fused = release == "0.3" and settings.get("fuse_qkv", True)
        trained = to_stored(spec, contents, settings | {"qkv": "fused"}) if is_fused else stored
        _add_progress(stored, trained.optimizers[OPTIMIZER], release)
        stored.rest[OPTIMIZER] = _flattened(trained)
    stored.optimizers, stored.originals = {}, {}
    contents.replace_with(stored)
    return dcp.write(contents, replace(options, settings={f"{MODEL}_key": ""}))


def _spec_for(contents: Contents, options: WriteOptions) -> Spec:
    if TORCHTITAN_EMBEDDING in contents.model:
        raise MismatchError(f"{contents.url} needs transformers' names first: {naming_advice(contents.model)}")
    if options.spec is not None:
        return parse_spec(options.spec)
    if (kind := contents.config.get("model_type")) is None:
        if contents.config_error:
            raise SpecError(contents.config_error)
        raise UsageError(f"{contents.url} does not say what model it is; give its config.json with --config")
    if str(kind) not in _SPECS:
        raise UnsupportedError(f"{contents.url} is a {str(kind)[:40]}, and only {some_of(_SPECS)} go to TorchTitan")
    return parse_spec(spec_text(_SPECS[kind]))


def _release_in(settings: Mapping[str, Any]) -> str:
    given = str(settings.get("release", [*_RELEASES][-1]))
    if (found := re.fullmatch(r"v?(\d+\.\d+)(\.\d+)?", given)) is None or found[1] not in _RELEASES:
        raise UsageError(f"release is one of {', '.join(_RELEASES)}, and not {given[:40]}")
    return found[1]


def _check_config(contents: Contents) -> None:
    config = contents.config
    if config.get("model_type") == "mistral" and config.get("sliding_window"):
        raise UnsupportedError(f"{contents.url} attends in a sliding window, which TorchTitan's Llama lacks")
    if unseen := [f"{key} {str(config[key])[:200]}" for key in _UNSEEN if config.get(key) is not None]:
        contents.note(f"TorchTitan takes no setting from a checkpoint, so its config must match {', '.join(unseen)}")


def _prepare_biases(contents: Contents, release: str, wanted: bool | None) -> None:
    """Up to 0.3 a router must have a bias. Later it has none by default, and the loader would skip one in silence."""
    biases = [name for name in contents.weights if name.endswith(_BIAS)]
    if wanted is None and release >= "0.4" and any(floats_of(contents.model[name]).any() for name in biases):
        raise UnsupportedError(
            f"{contents.url} chooses its experts with a bias, which Qwen3 in TorchTitan {release} ignores unless its "
            "config has a load_balance_coeff; if yours has one give --set expert_bias=true, and else "
            "--set expert_bias=false, which changes the model"
        )
    for name in biases if wanted is False else ():
        del contents.model[name]
        contents.leave_behind(f"{MODEL}/{name}", "expert_bias is set to false")
    for name, router in contents.weights.items() if wanted or release < "0.4" else ():
        if name.endswith(".mlp.gate.weight"):
            contents.model.setdefault(name.removesuffix("weight") + _BIAS, Zeros("float32", router.shape[:1]))


def _check_optimizer(contents: Contents) -> None:
    advice = f"--only {MODEL} leaves it out"
    if [*contents.optimizers] != [OPTIMIZER]:
        raise UnsupportedError(
            f"{contents.url} has {some_of(contents.optimizers)}, and TorchTitan one optimizer; {advice}"
        )
    optimizer = contents.optimizers[OPTIMIZER]
    if not optimizer.is_named:
        raise UsageError(f"TorchTitan loads an optimizer by name; give --parameter-names, or {advice}")
    is_adam = all(slots.keys() >= {STEP, *_MOMENTS} for slots in optimizer.slots.values() if slots.keys() - {MASTER})
    if not is_adam or not optimizer.groups or not all("betas" in group.options for group in optimizer.groups):
        raise UnsupportedError(f"the optimizer of {contents.url} is no Adam or AdamW with its groups; {advice}")
    if len(groups := merged_groups(optimizer)) > 1:
        contents.note(
            f"the optimizer has {len(groups)} groups; configure the same in TorchTitan, which gives each of its own "
            "groups the saved settings of that group's first parameter"
        )


def _take_masters(contents: Contents, options: WriteOptions) -> None:
    """TorchTitan keeps no master weights beside its own, which are float32."""
    weights, slots = contents.weights, contents.optimizers[OPTIMIZER].slots
    masters = {id(weights[name]): own.pop(MASTER) for name, own in slots.items() if MASTER in own and name in weights}
    if masters and options.dtype:
        contents.leave_behind("the master weights", f"--dtype asks for the model in {options.dtype}")
    elif masters:
        contents.model |= {name: masters.get(id(weight), weight) for name, weight in weights.items()}
        contents.note("the master weights are written as the model's")


def _flattened(contents: Contents) -> dict[str, Any]:
    """The optimizer as `flatten_optimizer_state_dict` gives it, with every key that the loader asks for."""
    optimizer, flat = contents.optimizers[OPTIMIZER], dict[str, Any]()
    for group in optimizer.groups:
        options = dcp.ADAM_OPTIONS | {"initial_lr": group.options.get("lr")} | group.options
        # DCP replaces a plain value with the one that it loads, but cannot put a tensor in its place.
        options = {key: scalar_of(one) if isinstance(one, Tensor) else one for key, one in options.items()}
        for name in group.parameters:
            weight = contents.model[name]
            unused = {STEP: step_tensor(0)} | {slot: Zeros(weight.dtype, weight.shape) for slot in _MOMENTS}
            slots = slots_of(optimizer.slots.get(name, {})) or unused
            flat |= {f"state.{name}.{slot}": value for slot, value in slots.items()}
            flat |= {f"param_groups.{name}.{key}": value for key, value in options.items()}
    return flat


def _add_progress(contents: Contents, optimizer: SavedOptimizer, release: str) -> None:
    """Add the trainer's and the scheduler's state, which a full load requires."""
    rest = contents.rest
    if (step := contents.step) is None:
        counts = (slots_of(slots)[STEP] for slots in optimizer.slots.values() if STEP in slots)
        step = contents.step = int(max(map(scalar_of, counts), default=0))
    if "train_state" not in rest:
        rest["train_state"] = {STEP: step, "ntokens_seen": 0}
        contents.note("TorchTitan's count of the tokens seen starts at 0, and the schedule is that of its own config")
    schedule: dict[str, Any] = {"last_epoch": step}
    if release == "0.2":  # which saves all of its LambdaLR
        first = optimizer.groups[0].options
        rates = {"base_lrs": first.get("initial_lr", first.get("lr")), "_last_lr": first.get("lr")}
        schedule |= {"_step_count": step + 1, "_is_initial": False, "_get_lr_called_within_step": False}
        schedule |= {key: [scalar_of(rate) if isinstance(rate, Tensor) else rate] for key, rate in rates.items()}
    rest["lr_scheduler"] = schedule
    loader = rest.get("dataloader")
    if not isinstance(loader, dict) or ("world_size" if release < "0.4" else "dp_world_size") not in loader:
        contents.note("there is no position for this release's data loader, so add dataloader to exclude_from_loading")
