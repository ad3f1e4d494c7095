"""The optimizer of a run without ZeRO, which is in the model file and does not name its parameters."""

from collections.abc import Sequence
from typing import Any

from waypost.errors import MismatchError, UnsupportedError, UsageError, did_you_mean
from waypost.reshard.files.sanitize import sanitize
from waypost.reshard.formats.deepspeed.partitions import INNER
from waypost.reshard.formats.deepspeed.ranks import RankFile, number_in, well_formed
from waypost.reshard.model.contents import MASTER, OPTIMIZER, STEP, Contents, SavedOptimizer
from waypost.reshard.model.optimizer_states import is_optimizer, optimizer_of
from waypost.reshard.model.sample_checks import is_near
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import GROUPS_KEY

_FLAT_MASTERS, _MASTERS = "fp32_groups_flat", "fp32_groups"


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
                raise MismatchError(
                    f"{name} is not at that place among the master weights in {where}; list the names in the "
                    "optimizer's order, group after group"
                )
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
