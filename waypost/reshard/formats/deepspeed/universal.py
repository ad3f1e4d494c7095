"""The optimizer of the universal form: a folder for each parameter, with a file for each slot."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from waypost.errors import CorruptError, MismatchError
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.formats.deepspeed.partitions import INNER, ZeroState, groups_of, owners_of
from waypost.reshard.formats.deepspeed.ranks import RankFile, check_agree, number_in, open_rank, well_formed
from waypost.reshard.model.arithmetic import step_tensor
from waypost.reshard.model.contents import MASTER, STEP, Contents
from waypost.reshard.model.sample_checks import is_near
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.boxes import Shape
from waypost.universal_format.manifest import GROUPS_KEY, Key

COMMON_FILE, MASTER_FILE = "optimizer_state.pt", "fp32"
PARAM = "param"


def common_state(zero: Folder) -> RankFile:
    _check_present(zero, COMMON_FILE)
    return open_rank(zero, COMMON_FILE)


def universal_state(
    zero: Folder, common: RankFile, stages: Sequence[RankFile], cut: bool, contents: Contents
) -> ZeroState:
    """Read the optimizer's state. `cut` says that the model files' shapes are those of one tensor-parallel rank."""
    state = ZeroState()
    for stage in stages:
        with well_formed(common.where):
            groups, shapes = common.saved[GROUPS_KEY], stage.shapes()
            owners = owners_of(groups, len(shapes))
            state.groups += groups_of(groups, owners, shapes, contents)
            inner = common.saved.get(INNER, {}).get("state", {})
            steps = [inner.get(flat, {}).get(STEP, groups[owner].get(STEP)) for flat, owner in enumerate(owners)]
        for members, step in zip(shapes, steps, strict=True):
            state.slots |= _slots(zero, members, number_in(step), cut)
    return state


def check_own_masters(zero: Folder, state: ZeroState, model: Mapping[str, Any], is_round_robin: bool) -> None:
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
