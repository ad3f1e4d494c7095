"""Writing a `checkpoint-N` folder, from which transformers' own Trainer continues a run of waypost's or of its own."""

import json
import re
import sys
from typing import Any

import msgspec

from waypost.errors import CorruptError, UnsupportedError
from waypost.reshard.files.folder import decode_json
from waypost.reshard.files.output import Output, OutputFile
from waypost.reshard.files.side_files import json_bytes
from waypost.reshard.formats.deepspeed.layout import ENGINE
from waypost.reshard.formats.hf.shards import lay_out_shards
from waypost.reshard.formats.peft import writer as peft
from waypost.reshard.formats.peft.names import is_adapter_alone
from waypost.reshard.formats.stock.folder import STATE_FILE
from waypost.reshard.formats.stock.generators import take_generators, trainer_file
from waypost.reshard.formats.stock.layouts import LAYOUTS, deepspeed_files, fsdp_files, layout_of, state_of
from waypost.reshard.formats.stock.pretrained import without_tied
from waypost.reshard.formats.stock.training import (
    EXPORT_FILE,
    ExportRecord,
    check_exact,
    check_whole,
    position_in,
    take_stock_files,
    torch_file,
)
from waypost.reshard.model.contents import MODEL, OPTIMIZER, TRAINER_STATE, Contents
from waypost.reshard.model.dequantising import refuse_subclasses
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.model.pretrained import HOW_TO_RECORD, ModelRecord
from waypost.reshard.model.tensors import Tensor

_PROGRESS, _CALLBACKS = "trainer", "callbacks"
_SMALL_FILES = {"scheduler": "scheduler.pt", "scaler": "scaler.pt"}
# The fields of TrainerState that follow from the arguments. The Trainer goes by the saved ones after a resume.
_FROM_ARGUMENTS = ("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps", "train_batch_size")
# Their order in an epoch depends on what was drawn before it, which the Trainer does not draw again.
_DRAWING_SAMPLERS = ("RandomSampler", "LengthGroupedSampler", "WeightedRandomSampler", "SubsetRandomSampler")


def write(contents: Contents, options: WriteOptions) -> Output:
    check_whole(contents)
    progress, copied = contents.rest.get(_PROGRESS), take_stock_files(contents, options) or {}
    is_ours = isinstance(progress, dict) and isinstance(progress.get("state"), str)
    if not (contents.model and (is_ours or isinstance(contents.rest.get(TRAINER_STATE), dict))):
        raise UnsupportedError(
            f"{contents.url} was not saved by waypost's Trainer or by transformers'; --to hf writes the model alone"
        )
    layout = layout_of(contents, options)
    generators = [] if copied else take_generators(contents)
    if isinstance(progress, dict) and is_ours:
        _check_exact(contents, progress, options)
        state = _trainer_state(contents, progress, len(generators))
        records = [
            *_trl_files(contents, progress.get("trl")),
            (EXPORT_FILE, _record(contents, progress, len(generators))),
        ]
    else:
        state, records = _stock_state(contents), []
    small = {name: key for key, name in _SMALL_FILES.items() if key in contents.rest and name not in copied}
    files = [torch_file(name, state_of(contents, key)) for name, key in small.items()]
    for rank, (python, numpy, cpu, cuda) in enumerate(generators):
        states = {"python": python, "numpy": numpy, "cpu": cpu}
        states |= {"cuda": cuda if generators[1:] else cuda[0]} if cuda else {}
        files.append(torch_file(trainer_file(rank, len(generators)), states))
    if OPTIMIZER not in contents.state_keys():
        raise UnsupportedError(f"{contents.url} has no {OPTIMIZER}; --to hf writes the model alone")
    if layout != "deepspeed" and "scheduler" not in contents.rest:
        raise UnsupportedError(f"{contents.url} has no scheduler, without which the Trainer skips the optimizer too")
    if layout == "plain":
        files.append(torch_file("optimizer.pt", state_of(contents, OPTIMIZER)))
    elif layout == "deepspeed":
        files += deepspeed_files(contents)
    else:
        files += fsdp_files(contents, layout, 0, OPTIMIZER, state_of(contents, OPTIMIZER, by_name=True))
    closing, sides = _add_weights(contents, layout, options.shard_bytes, files)
    kept = {MODEL, OPTIMIZER, _PROGRESS, TRAINER_STATE, _CALLBACKS, *_SMALL_FILES}
    kept |= {ENGINE} if layout == "deepspeed" else set()
    contents.keep_only(lambda key: key != "data", "the Trainer works the position out from the step")
    contents.keep_only(kept.__contains__, "the Trainer's own checkpoints have no place for it")
    sides |= {name: data for name, data in copied.items() if name != STATE_FILE}
    return peft.output_of(contents, files, [*closing, *records, (STATE_FILE, state)], sides)


def _stock_state(contents: Contents) -> bytes:
    contents.note(
        "the Trainer works its place in the data out from the step, so keep the run's product of ranks, batch size "
        "and accumulation; on another number of ranks it does not restore the random generators"
    )
    try:
        return json_bytes(contents.rest[TRAINER_STATE])
    except (TypeError, ValueError) as error:
        raise CorruptError(f"{contents.url} has a malformed {TRAINER_STATE}: {str(error)[:200]}") from None


def _add_weights(
    contents: Contents, layout: str, shard_bytes: int, files: list[OutputFile]
) -> tuple[list[tuple[str, bytes]], dict[str, Tensor]]:
    """Add the model's or the adapters' weights to `files`. Returns the closing files, and the side files to write."""
    record, closing, for_fsdp = contents.pretrained or ModelRecord(), [], dict(contents.model)
    adapters = {name: adapter for name, adapter in record.adapters.items() if adapter.refusal is None}
    has_adapters = bool(record.adapters) or any(".base_layer." in name for name in contents.model)
    is_whole = True
    if adapters:
        saved = peft.adapter_files(contents, adapters)
        files += saved.weights
        closing += saved.configs
        # What was trained outside the adapters is restored only from a file of the whole model.
        is_whole = len(adapters) < len(record.adapters) or bool(peft.trained_besides(contents, saved.names))
        if not is_whole and layout != "deepspeed":
            peft.keep_names(contents, saved.names)
        for_fsdp = contents.model
        # In these layouts Accelerate loads only an adapter, and by peft's names.
        if layout in ("fsdp1_full", "fsdp_sharded"):
            if is_whole:
                raise UnsupportedError(
                    f"{contents.url} has trained more than its adapter, which the Trainer would not load under "
                    f"{LAYOUTS[layout]}; --set layout=plain or layout=fsdp_full keeps it all"
                )
            adapter = adapters.get("default") or next(iter(adapters.values()))
            for_fsdp = peft.tensors_of(contents, adapter) | contents.model
    elif layout in ("fsdp1_full", "fsdp_sharded") and is_adapter_alone(contents.model):
        raise UnsupportedError(f"{contents.url} holds a PEFT adapter without its settings. {HOW_TO_RECORD}")
    refuse_subclasses(contents.model, MODEL)
    if layout.startswith("fsdp"):
        files += fsdp_files(contents, layout, 0, MODEL, for_fsdp)
    if is_whole and (layout == "plain" or layout.endswith("_full")):
        for name in contents.model.keys() - contents.weights.keys():
            if contents.model[name] is not None:
                raise UnsupportedError(f"{MODEL}/{name} is no plain tensor, and the Trainer's files hold only those")
        # The Trainer looks for the shards of a whole model only if that has no adapters.
        shards, index = lay_out_shards(
            without_tied(contents.weights, record), sys.maxsize if has_adapters else shard_bytes
        )
        files += shards
        closing += index
    is_transformers = not (has_adapters or record.prefix)
    return closing, dict(contents.side_files) if is_transformers else peft.processor_files(contents)


def _check_exact(contents: Contents, progress: dict[str, Any], options: WriteOptions) -> None:
    position, trl = position_in(contents), progress.get("trl")
    data = contents.rest.get("data")
    layout = data["layout"] if isinstance(data, dict) and isinstance(data.get("layout"), dict) else {}
    is_later = position.get("epoch", 0) > 0
    is_drawn = any(name in _DRAWING_SAMPLERS for name in layout.get("samplers", ()))
    lasting = {
        "it read a stream through waypost.DataLoader, whose order the Trainer does not have": (
            isinstance(data, dict) and "stream" in data
        ),
        "its stream has begun again, and the Trainer would take the step for one of the first pass": (
            is_later and layout.get("batches", 0) is None
        ),
        "the global batch has changed, so the Trainer, which goes by the step, would repeat or skip samples": (
            position.get("step_offset")
        ),
        "the Trainer saves no reference model, and this run's has moved": "reference" in contents.rest,
    }
    passing = {
        "the run was resized in this epoch, so the Trainer would repeat or skip samples": (
            not position.get("is_exact", True)
        ),
        "the Trainer would shuffle this epoch anew, as it does amid any but the first with this sampler": (
            is_later and is_drawn and 0 < position["batches"] < (layout.get("batches") or 0)
        ),
        "it was saved before an evaluation, which the Trainer would leave out": progress.get("evaluation_due"),
        "it holds rollouts, which the Trainer would generate anew": isinstance(trl, dict) and trl.get("rollouts"),
    }
    reasons = [why for why, applies in (lasting | passing).items() if applies]
    check_exact(contents, options, reasons, "" if any(lasting.values()) else "convert another --step, or ")


def _trainer_state(contents: Contents, progress: dict[str, Any], ranks: int) -> bytes:
    try:
        state = json.loads(progress["state"])
        state["total_flos"] += progress["flos"] * ranks
        state |= _from_arguments(contents, progress)
        state["stateful_callbacks"] = _callback_states(contents.rest.get(_CALLBACKS, {}))
        step, best = state["global_step"], state["best_global_step"]
        text = json.dumps(state, indent=2, sort_keys=True)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise CorruptError(f"{contents.url} has a malformed {_PROGRESS}: {str(error)[:200]}") from None
    if best not in (None, step):
        contents.note(
            f"the best model so far is that of step {best}; for load_best_model_at_end to find it, also convert "
            f"--step {best} to checkpoint-{best} in the same output_dir"
        )
    return f"{text}\n".encode()


def _record(contents: Contents, progress: dict[str, Any], ranks: int) -> bytes:
    try:
        stock = json.loads(progress["stock"])
        size, accumulation = stock["train_batch_size"], stock["accumulation"]
        texts = {name: value[0] for name, value in contents.rest.get("arguments", {}).get("values", {}).items()}
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        record = msgspec.json.encode(ExportRecord(sizes, texts, contents.lineage.parent))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise CorruptError(f"{contents.url} has malformed arguments: {str(error)[:200]}") from None
    # An elastic job may have had other sizes than its script names.
    contents.note(f"continue on {ranks} rank(s), with batches of {size} and an accumulation of {accumulation}")
    return record


def _trl_files(contents: Contents, trl: Any) -> list[tuple[str, bytes]]:
    """What GRPO's own checkpoints have besides the Trainer's files."""
    text = trl.get("values") if isinstance(trl, dict) else None
    values = decode_json(text.encode(), f"TRL's state in {contents.url}") if isinstance(text, str) else None
    if not isinstance(values, dict) or "entropy_coef" not in values:
        return []
    state = {"entropy_coef": values["entropy_coef"], "last_world_entropy": values.get("_last_world_entropy")}
    return [("entropy_ctrl_state.json", json_bytes(state))]


def _from_arguments(contents: Contents, progress: dict[str, Any]) -> dict[str, Any]:
    if "stock" not in progress:
        raise UnsupportedError(
            f"{contents.url} does not record the batch size and the steps between logs, evaluations and saves, which "
            "the Trainer takes from a checkpoint; resume the run with this release of waypost, and save once"
        )
    recorded = json.loads(progress["stock"])
    return {name: recorded[name] for name in _FROM_ARGUMENTS}


def _callback_states(saved: dict[str, Any]) -> dict[str, Any]:
    """The callbacks by class name, with a list where there are several. The Trainer needs its own control there too."""
    by_class: dict[str, list[Any]] = {}
    for name, state in saved.items():
        repeated = re.fullmatch(r"(.*)_\d+", name)
        by_class.setdefault(repeated[1] if repeated and repeated[1] in saved else name, []).append(state)
    states = {name: found if found[1:] else found[0] for name, found in by_class.items()}
    return states | {"TrainerControl": {"args": {}, "attributes": {}}}
