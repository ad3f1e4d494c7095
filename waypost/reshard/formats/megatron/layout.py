"""Where Megatron keeps what, and the parts of its files that both kinds of checkpoint have."""

from collections.abc import Mapping
from typing import Any

from waypost.errors import CorruptError, UnsupportedError
from waypost.reshard.files.state_dict_reader import sanitize
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.tensors import Tensor

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
RANK_FILE = "model_optim_rng.pt"
# The files of a torch_dist checkpoint beside DCP's: its backends' names, and its plain values.
BACKENDS_FILE, COMMON_FILE = "metadata.json", "common.pt"
ARGS, ITERATION, VERSION = "args", "iteration", "checkpoint_version"
# waypost's own key. Megatron numbers its optimizer's parameters, in an order that only its code can work out.
NAMED_OPTIMIZERS = "named_optimizers"
EXTRA_STATE = "_extra_state"
# State that is valid only on the rank that saved it.
RANK_LOCAL_KEYS = ("optimizer", "rng_state", "rerun_state_machine")
# Earlier versions order the rows of queries, keys and values in other ways.
FIRST_VERSION = 3.0


def iteration_folder(iteration: int) -> str:
    return f"iter_{iteration:07d}"


def rank_folder(coords: tuple[int, int, int], pp: int, ep: int) -> str:
    """The folder of the rank at `coords`, which are along tp, pp and ep."""
    return f"mp_rank_{coords[0]:02d}" + f"_{coords[1]:03d}" * (pp > 1) + f"_{coords[2]:03d}" * (ep > 1)


def chunk_keys(vp: int) -> list[str]:
    return [MODEL] if vp == 1 else [f"{MODEL}{chunk}" for chunk in range(vp)]


def fields_of(args: Any) -> dict[str, Any]:
    fields = getattr(args, "__dict__", args)
    return {key: value for key, value in fields.items() if type(key) is str} if isinstance(fields, dict) else {}


def config_of(state: Mapping[Any, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields_of(state.get(ARGS)).items() if value is not None}


def plain_state(saved: Any, where: str, contents: Contents) -> dict[Any, Any]:
    """A saved dict as plain data, with one note in all for the objects of Megatron's classes in it."""
    if not isinstance(saved, dict):
        raise CorruptError(f"{where} holds no dict, so it is not a file that Megatron wrote")
    state: dict[Any, Any] = sanitize(saved, (), scratch := Contents("", where))
    if scratch.notes:
        contents.note("objects of Megatron's own classes, as in args, are kept as plain data; no class was run")
    return state


def check_version(version: Any, where: str) -> None:
    if type(version) not in (int, float) or version < FIRST_VERSION:
        raise UnsupportedError(
            f"{where} has the {VERSION} {str(version)[:20]}, and before 3 the attention's rows lie in other orders; "
            "load it with Megatron and save it again"
        )


def without_extra_state(model: Mapping[str, Any], contents: Contents) -> dict[str, Any]:
    if any(EXTRA_STATE in name and not _is_empty(value) for name, value in model.items()):
        why = "it is Transformer Engine's own, such as FP8 scales, which training works out again"
        contents.leave_behind(f"{MODEL}/*.{EXTRA_STATE}", why)
    return {name: value for name, value in model.items() if EXTRA_STATE not in name}


def _is_empty(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_empty, value))
    return value is None or (isinstance(value, Tensor) and not value.numel)
