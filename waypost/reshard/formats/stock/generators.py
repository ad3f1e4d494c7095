"""Each rank's random generators, between waypost's form and the files of the Trainer and of Accelerate."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from waypost.errors import CorruptError, UnsupportedError, some_of
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.model.contents import GENERATORS, Contents
from waypost.reshard.model.tensors import Constant, Tensor
from waypost.universal_format.values import NotPlain, decode_value, encode_value

# What each framework's file calls the states of Python, NumPy, torch and CUDA.
TRAINER_KEYS = ("python", "numpy", "cpu", "cuda")
ACCELERATE_KEYS = ("random_state", "numpy_random_seed", "torch_manual_seed", "torch_cuda_manual_seed")


class Generators(NamedTuple):
    """One rank's global generators, in the forms that their own `set_state` takes."""

    python: Any
    numpy: Any
    cpu: Tensor
    # The state of the rank's own device, once for each device that it sees. Empty without CUDA.
    cuda: list[Tensor]


def trainer_file(rank: int, ranks: int) -> str:
    return "rng_state.pth" if ranks == 1 else f"rng_state_{rank}.pth"


def read_generators(contents: Contents, folder: Folder, files: list[str], keys: tuple[str, ...]) -> None:
    """Give `contents` the generators in `files`, one for each rank. Only the first is read before they are needed."""
    present = set(folder.names())
    if missing := [file for file in files if file not in present]:
        return contents.leave_behind(GENERATORS, f"the folder lacks {some_of(missing, 3)}")

    @cache
    def of_rank(rank: int) -> dict[str, Any]:
        saved = read_torch(folder, files[rank])
        try:
            states = _states_in(rank, *map(saved.get, keys))
            others = [str(key)[:40] for key in saved if key not in (*keys, "step")]
            if others and rank == 0:
                contents.leave_behind(f"{GENERATORS} {some_of(others)}", "only those of the CPU and CUDA are read")
            return {kind: encode_value(state) for kind, state in states.items()}
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, NotPlain):
            raise CorruptError(f"{folder.describe(files[rank])} is not as the framework writes it") from None

    try:
        first = of_rank(0)
    except CorruptError as error:
        return contents.leave_behind(GENERATORS, str(error))
    contents.generators_by_rank = lambda: list(map(of_rank, range(len(files))))
    if files[1:]:
        why = f"kept per rank; only the sharded form with a mesh of {len(files)} keeps every rank's"
        return contents.leave_behind(GENERATORS, why)
    contents.generators = first
    return None


def _states_in(rank: int, python: Any, numpy: Any, cpu: Any, cuda: Any) -> dict[str, Any]:
    kind, key, position, has_gauss, gauss = numpy
    numpy = {"bit_generator": kind, "state": {"key": key.read().tolist(), "pos": position}}
    states = {"python": tuple(python), "numpy": numpy | {"has_gauss": has_gauss, "gauss": gauss}}
    states |= {"torch": cpu.read().tobytes()}
    if devices := [cuda] if isinstance(cuda, Tensor) else cuda:
        # The list has every device of the node, and the launchers give the ranks of a node one each, in order.
        others = {at - rank % len(devices): state.read().tobytes() for at, state in enumerate(devices)}
        return states | {"cuda": others.pop(0), "cuda_others": others}
    return states


def take_generators(contents: Contents) -> list[Generators]:
    by_rank = contents.generators_by_rank()
    if not by_rank or not all(by_rank):
        raise UnsupportedError(
            f"{contents.url} has no random generators, or --only leaves them out, so a run would not continue as it "
            "was; convert the run's own root, whole"
        )
    contents.left_behind[:] = [left for left in contents.left_behind if left.name != GENERATORS]
    try:
        return [_generators_of({kind: decode_value(state, kind) for kind, state in one.items()}) for one in by_rank]
    except (LookupError, TypeError, ValueError) as error:
        raise CorruptError(f"the checkpoint is malformed: its generator states are not valid: {error}") from None


def _generators_of(states: dict[str, Any]) -> Generators:
    numpy = states["numpy"]
    if numpy["bit_generator"] == "MT19937":
        numpy = ("MT19937", numpy["state"]["key"], numpy["state"]["pos"], numpy["has_gauss"], numpy["gauss"])
    cpu, *cuda = (Constant(np.frombuffer(states[kind], np.uint8)) for kind in ("torch", "cuda") if kind in states)
    return Generators(states["python"], numpy, cpu, [*cuda] * (1 + len(states.get("cuda_others", ()))))
