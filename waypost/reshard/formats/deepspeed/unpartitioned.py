"""The optimizers that ZeRO has not partitioned.

The universal form has a folder for each parameter, with a file for each slot. A run without ZeRO keeps its optimizer in
the model file, and does not name its parameters.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from waypost.errors import CorruptError, MismatchError, UnsupportedError, UsageError, did_you_mean
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.state_dict_reader import sanitize
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.formats.deepspeed.layout import RankFile, check_agree, number_in, open_rank, well_formed
from waypost.reshard.formats.deepspeed.partitions import INNER, groups_of, owners_of
from waypost.reshard.model.arithmetic import is_near, step_tensor
from waypost.reshard.model.contents import MASTER, OPTIMIZER, STEP, Contents, SavedOptimizer
from waypost.reshard.model.optimizer_states import is_optimizer, optimizer_of
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.boxes import Shape
from waypost.universal_format.manifest import GROUPS_KEY, Key

COMMON_FILE, MASTER_FILE = "optimizer_state.pt", "fp32"
PARAM = "param"
_FLAT_MASTERS, _MASTERS = "fp32_groups_flat", "fp32_groups"


def universal_state(
    zero: Folder, stages: Sequence[RankFile], cut: bool, contents: Contents
) -> tuple[SavedOptimizer, RankFile]:
    """The optimizer's state and its common file. With `cut`, the model files have one tensor-parallel rank's shapes."""
    _check_present(zero, COMMON_FILE)
    state, common = SavedOptimizer(), open_rank(zero, COMMON_FILE)
    for stage in stages:
        with well_formed(common.where):
            groups, shapes = common.saved[GROUPS_KEY], stage.shapes()
            owners = owners_of(groups, len(shapes))
            state.groups += groups_of(groups, owners, shapes, contents)
            inner = common.saved.get(INNER, {}).get("state", {})
            steps = [inner.get(flat, {}).get(STEP, groups[owner].get(STEP)) for flat, owner in enumerate(owners)]
        for members, step in zip(shapes, steps, strict=True):
            state.slots |= _slots(zero, members, number_in(step), cut)
    return state, common


def check_own_masters(zero: Folder, state: SavedOptimizer, model: Mapping[str, Any], is_round_robin: bool) -> None:
    """Raise if a master is not near its weight. The folders record neither their run nor their parameter."""
    for name, slots in state.slots.items():
        weight, master = model.get(name), slots[MASTER]
        if isinstance(weight, Tensor) and weight.shape == master.shape and not is_near(weight, master):
            if not is_round_robin:
                raise MismatchError(
                    f"{zero.describe(name)} does not hold the master of that weight: one is from another step or run, "
                    "or was changed after the last step; copy it again, or take the master weights with --master"
                )
            raise CorruptError(
                f"{zero.describe(name)} does not hold that parameter, as ds_to_universal mixes them up after a run "
                "with round_robin_gradients; convert the ZeRO checkpoint that it was made from"
            )


def _slots(zero: Folder, shapes: Mapping[str, Shape], step: float | None, cut: bool) -> dict[str, dict[Key, Any]]:
    """The slots of one flat buffer's parameters, which all have the same slot names and step."""
    folders = {name: zero.sub(name) for name in shapes}
    files = {file for folder in folders.values() for file in folder.names() if file.endswith(".pt")}
    kinds = sorted({file.removesuffix(".pt") for file in files if not file.startswith(".")} | {MASTER_FILE})
    found: dict[str, dict[Key, Any]] = {}
    steps = []
    for name, folder in folders.items():
        slots = found[name] = {}
        for kind in kinds:
            _check_present(folder, file := f"{kind}.pt")
            saved = read_torch(folder, file)
            if kind == STEP:
                step = number_in(saved)
                steps.append((folder.describe(file), {STEP: step}))
            else:
                tensor = _tensor(saved, None if cut else shapes[name], folder.describe(file))
                slots[MASTER if kind == MASTER_FILE else kind] = tensor
        if step is not None:
            slots[STEP] = step_tensor(step)
    check_agree(steps)
    return found


def _tensor(saved: Any, shape: Shape | None, where: str) -> Tensor:
    tensor = saved.get(PARAM) if isinstance(saved, dict) else saved
    if not isinstance(tensor, Tensor):
        raise CorruptError(f"{where} is not one of DeepSpeed's universal files: it holds no tensor")
    # A vocabulary is saved without its padding.
    if shape is None or (isinstance(saved, dict) and saved.get("vocab_tensor")):
        return tensor
    if tensor.shape not in (shape, (prod(shape),)):
        raise CorruptError(f"{where} has {tensor} for a parameter of shape {list(shape)}; it is from another run")
    return tensor.reshape(shape)


def _check_present(folder: Folder, file: str) -> None:
    if file not in folder.names():
        raise CorruptError(f"{folder.describe(file)} is missing; copy it, or make the universal checkpoint again")


def unpartitioned_optimizer(file: RankFile, names: Sequence[str] | None, contents: Contents) -> SavedOptimizer:
    saved = sanitize(file.saved[OPTIMIZER], (OPTIMIZER,), contents)
    with well_formed(file.where):
        if not is_optimizer(inner := saved.get(INNER, saved)):
            raise UnsupportedError(f"{file.where} holds one rank's share of it, or a layout that is not known")
        masters = saved.get(_FLAT_MASTERS) or [master for group in saved.get(_MASTERS, ()) for master in group]
        members = [(one, group) for group in inner[GROUPS_KEY] for one in group["params"]]
        state = inner.setdefault("state", {})
        for one, group in members:
            if state.get(one) and STEP in group:
                state[one].setdefault(STEP, group[STEP])
        if masters:
            for (one, _), master in zip(members, masters, strict=True):
                state.setdefault(one, {})[MASTER] = master
        if _FLAT_MASTERS in saved:
            # Names in the groups would be those of the parameters from before they were flattened.
            own = [name for group in inner[GROUPS_KEY] for name in group.pop("param_names", ())]
            if names := names or own:
                return optimizer_of(_unflattened(inner, names, file.where, contents), OPTIMIZER, contents, None)
            contents.note(f"each numbered parameter of {OPTIMIZER} is a whole group of the model's, flattened")
        return optimizer_of(inner, OPTIMIZER, contents, names)


def _unflattened(saved: dict[Any, Any], names: Sequence[str], where: str, contents: Contents) -> dict[Any, Any]:
    """Split the state of FP16_Optimizer, which steps one flat tensor for each group, by parameter."""
    weights, left = contents.weights, list(names)[::-1]
    if unknown := [name for name in names if name not in weights]:
        raise MismatchError(f"the model in {where} has no parameter {unknown[0]!r}{did_you_mean(unknown[0], weights)}")
    state: dict[str, dict[Any, Any]] = {}
    groups: list[dict[str, Any]] = []
    for group in saved[GROUPS_KEY]:
        (one,) = group["params"]
        flats, members, at = saved["state"][one], [], 0
        while left and at + weights[left[-1]].numel <= flats[MASTER].numel:
            weight = weights[name := left.pop()]
            state[name] = {slot: _cut(slot, flat, flats[MASTER], at, weight, where) for slot, flat in flats.items()}
            if not is_near(weight, state[name][MASTER]):
                advice = "list the names in the optimizer's order, group after group"
                raise MismatchError(f"{name} is not at that place among the master weights in {where}; {advice}")
            members.append(name)
            at += weight.numel
        if at != flats[MASTER].numel:
            raise UsageError(f"the parameter names do not fill group {len(groups)} of the optimizer in {where}")
        groups.append(group | {"params": members})
    if left:
        raise UsageError(f"the optimizer in {where} has no room for the parameter {left[-1]!r}")
    return {"state": state, GROUPS_KEY: groups}


def _cut(slot: Any, flat: Any, master: Tensor, at: int, weight: Tensor, where: str) -> Any:
    if slot == STEP:
        return number_in(flat)
    if not isinstance(flat, Tensor):
        return flat
    if flat.shape != master.shape:
        raise UnsupportedError(f"{str(slot)[:100]} in {where} is not one number for each element of the parameters")
    return flat.narrow(0, at, at + weight.numel).reshape(weight.shape)
