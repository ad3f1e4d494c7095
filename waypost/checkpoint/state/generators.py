"""Random generators: the process's own, which every checkpoint holds per rank, and those that a state names."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from waypost.checkpoint.device import streams
from waypost.checkpoint.state.values import decode_value, encode_value
from waypost.errors import CorruptError, MismatchError

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_BAD_STATE = (LookupError, TypeError, ValueError, OverflowError, RuntimeError)


def capture_generators() -> dict[str, Any]:
    """Quick copies of the global generators' states. The slower `encode_generators` can run in the background."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    if streams.is_in_use():
        others = streams.generator_states()
        states |= {"cuda": others.pop(0), "cuda_others": others}
    return states


def encode_generators(states: dict[str, Any]) -> dict[str, Any]:
    return {kind: encode_value(_plain(state)) for kind, state in states.items()}


def decode_generators(encoded: dict[str, Any]) -> dict[str, Any]:
    """Decode the states, and try them on spare generators so that setting the real ones cannot fail halfway."""
    states = {kind: decode_value(state, f"the {kind} generator") for kind, state in encoded.items()}
    try:
        random.Random().setstate(states["python"])
        torch.Generator().set_state(_as_tensor(states["torch"]))
        states["numpy"]["bit_generator"]
        if "cuda" in states:
            _of_devices(states)
    except _BAD_STATE as error:
        raise CorruptError(f"the checkpoint is malformed: its generator states are not valid: {error}") from None
    return states


def restore_generators(states: dict[str, Any]) -> list[str]:
    """Set the global generators, and return a note on each that could not be set."""
    notes = []
    random.setstate(states["python"])
    torch.set_rng_state(_as_tensor(states["torch"]))
    try:
        np.random.set_state(states["numpy"])
    except _BAD_STATE as error:
        notes.append(f"NumPy's global generator was not restored: {error}")
    if "cuda" in states and streams.is_available():
        streams.set_generator_states(_of_devices(states))
    elif "cuda" in states:
        notes.append("the CUDA generator was not restored: there is no CUDA device")
    elif streams.is_in_use():
        notes.append("the CUDA generator was not restored: the checkpoint was saved without CUDA")
    return notes


def seed_new_rank(states: dict[str, Any], salt: str) -> None:
    """Seed a rank that the checkpoint did not have, differently from the others but the same at every such restore."""
    seed = xxh3_64_intdigest(states["torch"] + salt.encode())
    random.seed(seed)
    # NumPy gets another seed, since all three are Mersenne Twisters and could give the same stream.
    np.random.seed(seed >> 32)
    torch.manual_seed(seed)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Undo the block's draws from the global CPU generators."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


class GeneratorState:
    """Gives a generator object the `state_dict` protocol."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state_dict(self) -> Any:
        generator = self._generator
        if isinstance(generator, random.Random):
            return generator.getstate()
        if isinstance(generator, np.random.Generator):
            return _plain(generator.bit_generator.state)
        if isinstance(generator, np.random.RandomState):
            return _plain(generator.get_state(legacy=False))
        return _plain(generator.get_state())

    def check_state_dict(self, state: Any) -> None:
        try:
            GeneratorState(deepcopy(self._generator)).load_state_dict(state)
        except _BAD_STATE as error:
            raise MismatchError(f"it is the state of another kind of generator ({error})") from None

    def load_state_dict(self, state: Any) -> None:
        generator = self._generator
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(_as_tensor(state) if isinstance(generator, torch.Generator) else state)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(item) for key, item in state.items()}
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    return state.tolist() if isinstance(state, np.ndarray) else state


def _of_devices(states: dict[str, Any]) -> dict[int, torch.Tensor]:
    """The CUDA states, by how far each device's index is from the current device's."""
    by_distance = {**states.get("cuda_others", {}), 0: states["cuda"]}
    return {distance: _as_tensor(state) for distance, state in by_distance.items()}


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(memoryview(state)), dtype=torch.uint8)
