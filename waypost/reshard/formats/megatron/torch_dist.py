"""Reading Megatron's `torch_dist` format: torch.distributed.checkpoint's files, and `common.pt` for plain values."""

import re
from typing import Any

from waypost.errors import CorruptError, UnsupportedError, some_of
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.state_dict_reader import step_in
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.formats.dcp.metadata import read_items
from waypost.reshard.formats.megatron import layout
from waypost.reshard.formats.megatron.gpt import EMBEDDING, built_in_spec, refuse_variants
from waypost.reshard.model.contents import MASTER, OPTIMIZER, UNMAPPED, Contents, SavedOptimizer
from waypost.reshard.model.optimizer_states import bare_names
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec import from_stored

_BACKENDS, _COMMON = "metadata.json", "common.pt"
_OPTIMIZER_KEY = re.compile(r"(?:chained_\d+\.)*optimizer\.(?:state\.(\w+)\.(.*)|.*)", re.S)
_SLOTS = {"fp32_param": MASTER, "param": MASTER}


def read(folder: Folder, options: ReadOptions) -> Contents:
    _check_backend(folder)
    items, _ = read_items(folder)
    contents = Contents("Megatron torch_dist", folder.url, reader_specs=("megatron", "megatron-torch-dist"))
    where = folder.describe(_COMMON)
    if _COMMON not in folder.names():
        raise CorruptError(f"{where} is missing; copy the whole folder")
    common = layout.plain_state(read_torch(folder, _COMMON), where, contents)
    layout.check_version(common.get(layout.VERSION, layout.FIRST_VERSION), where)
    contents.config, contents.step = layout.config_of(common), step_in(common)
    items = layout.without_extra_state(items, contents)
    weights = {key: item for key, item in items.items() if isinstance(item, Tensor) and not _OPTIMIZER_KEY.match(key)}
    names = bare_names(list(weights))
    contents.model = {names[key]: weight for key, weight in weights.items()}
    refuse_variants(contents.model, contents.config, folder.url)
    if EMBEDDING not in contents.model:
        raise UnsupportedError(f"{folder.url} has {some_of(weights, 3)} and no {EMBEDDING}, so it is no Megatron GPT")
    others = {key: item for key, item in items.items() if key not in weights}
    _take_slots(contents, others, names)
    contents = from_stored(built_in_spec("megatron-torch-dist"), contents, options.settings)
    unmapped = layout.plain_state(others, folder.url, contents)
    unmapped |= {key: common.pop(key) for key in (*layout.RANK_LOCAL_KEYS, UNMAPPED) if key in common}
    contents.rest = common | ({UNMAPPED: unmapped} if unmapped else {})
    _add_notes(contents, unmapped)
    return contents


def _check_backend(folder: Folder) -> None:
    if _BACKENDS not in folder.names():
        raise UnsupportedError(
            f"{folder.url} has neither mp_rank_* folders nor {_BACKENDS}: its save never finished, or it has another "
            "--ckpt-format than torch and torch_dist"
        )
    if (backend := folder.json(_BACKENDS).get("sharded_backend")) != "torch_dist":
        raise UnsupportedError(
            f"{folder.describe(_BACKENDS)} names the backend {str(backend)[:40]}; load it with Megatron and save it "
            "as torch_dist"
        )


def _take_slots(contents: Contents, items: dict[str, Any], names: dict[str, str]) -> None:
    """Move the optimizer's slots from `items` to the contents: all or none, so that no optimizer is left partial."""
    found = {key: match for key in items if (match := _OPTIMIZER_KEY.fullmatch(key)) and match[1]}
    optimizer = SavedOptimizer()
    for key, match in found.items():
        weight, slots = contents.model.get(name := names.get(match[2], "")), optimizer.slots
        slot = _SLOTS.get(match[1], match[1])
        if weight is None or getattr(items[key], "shape", None) != weight.shape or slot in slots.get(name, ()):
            return
        slots.setdefault(name, {})[slot] = items[key]
    if found:
        contents.optimizers[OPTIMIZER] = optimizer
    for key in found:
        del items[key]


def _add_notes(contents: Contents, unmapped: dict[Any, Any]) -> None:
    flat = [key for key in unmapped if _OPTIMIZER_KEY.match(str(key))]
    if flat and not contents.optimizers:
        contents.note(
            f"the distributed optimizer's state is in flat buffers, as with dp_reshardable, and is kept as it is in "
            f"{UNMAPPED}; it is converted if Megatron saves it with --dist-ckpt-optim-fully-reshardable"
        )
    elif flat or OPTIMIZER in unmapped:
        contents.note(
            f"the files do not say which parameter is in which of the optimizer's groups, so those and its step "
            f"count are kept in {UNMAPPED}"
        )
    if others := {str(key).partition("/")[0] for key in unmapped if key not in (*flat, OPTIMIZER)}:
        contents.note(f"what belongs to the ranks that saved it is kept in {UNMAPPED}: {some_of(sorted(others))}")
