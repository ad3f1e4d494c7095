"""A worker's side of an audit: when one is due, and the fingerprints of what it has computed."""

import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from math import hypot
from pathlib import Path

import torch
from torch import Tensor, nn
from xxhash import xxh3_64_hexdigest

from waypost.checkpoint.device import streams
from waypost.checkpoint.torch_compat.compiling import compiled_graphs
from waypost.checkpoint.torch_compat.modules import buffers_of, non_persistent_buffers_of
from waypost.checkpoint.torch_compat.quantised import plain_tensors
from waypost.checkpoint.torch_compat.tensors import local_of
from waypost.elastic.protocol import messages
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.norms import norm_of
from waypost.elastic.worker.tracked import TrackedState, hash_of
from waypost.recovery import audits

# A result has at most this many norms. Tensors beyond that share them.
_NORMS = 32


class Fingerprint:
    """The hashes and norms of numbered tensors, which may be added in any order."""

    def __init__(self, tensors: Iterable[Tensor | None] = ()) -> None:
        self._digests: list[tuple[int, str]] = []
        self._norms: list[tuple[int, Tensor]] = []
        present = [(number, tensor) for number, tensor in enumerate(tensors) if tensor is not None]
        # One hash for all of them waits for a GPU only once.
        self._digests.append((-1, hash_of([tensor for _, tensor in present])))
        for number, tensor in present:
            self._add_norms(number, tensor)

    def add(self, number: int, tensor: Tensor) -> None:
        self._digests.append((number, hash_of([tensor])))
        self._add_norms(number, tensor)

    def digest(self) -> str:
        return xxh3_64_hexdigest(repr(sorted(self._digests)).encode())

    def norms(self) -> tuple[float, ...]:
        lanes: dict[int, list[float]] = {}
        for number, norm in self._norms:
            lanes.setdefault(number % _NORMS, []).append(float(norm))
        return tuple(hypot(*lanes.get(lane, ())) for lane in range(max(lanes, default=-1) + 1))

    def _add_norms(self, number: int, tensor: Tensor) -> None:
        for plain in plain_tensors(local_of(tensor.detach())):
            if plain.itemsize > 1 and (plain.is_floating_point() or plain.is_complex()):
                self._norms.append((number, norm_of(plain.to_dense())))


def describe_modules(parts: Sequence[nn.Module]) -> tuple[str, str]:
    """Hashes of all but the weights that a result may depend on: the modes and buffers, and then the caches."""
    buffers: dict[bool, list[Tensor]] = {False: [], True: []}
    for part in parts:
        for name, buffer in buffers_of(part).items():
            if buffer is not None and not buffer.is_meta:
                buffers[name in non_persistent_buffers_of(part)].append(buffer)
    modes = xxh3_64_hexdigest(bytes(part.training for part in parts))
    return modes + hash_of(buffers[False]), hash_of(buffers[True])


class Auditor:
    """An audit's pass is a try at a step in which all workers compute its first microbatch. It is never committed."""

    def __init__(self, client: ControllerClient, device: torch.device) -> None:
        guard = client.config.policy.guard
        self._client, self._device, self._every = client, device, guard.audit_every if guard else None
        self._generation, self._step = 0, 0  # of the last audit
        # For this audit and the one before, by part: how many graphs had been compiled, and the digest.
        self._latest: dict[object, tuple[int, str]] = {}
        self._earlier: dict[object, tuple[int, str]] = {}

    def begins_pass(self, step: int, retry: messages.Retry | None) -> bool:
        """Whether the try that begins now is a pass. All of a generation's workers give the same answer."""
        if self._every is None or retry is not None:
            return bool(retry and retry.audit)
        generation = self._client.generation
        if not audits.is_due(self._every, step, self._step if generation == self._generation else None):
            return False
        self._generation, self._step, self._earlier, self._latest = generation, step, self._latest, {}
        return True

    def result(
        self,
        found: Fingerprint,
        inputs: object,
        caches: str,
        *,
        layer: int = 0,
        is_mixed: bool = False,
        summands: int = 1,
    ) -> audits.Result:
        """`inputs` stands for all that decides the result, and `summands` is how many ranks a collective has summed."""
        digest, graphs, is_on_gpu = found.digest(), compiled_graphs(), self._device.type == "cuda"
        model = streams.model_of(self._device) if is_on_gpu else ""
        setup: list[object] | None = [torch.get_num_threads(), _processor(), caches]
        self._latest.setdefault((layer, is_mixed), (graphs, digest))
        then, earlier = self._earlier.get((layer, is_mixed), (0, ""))
        # cuDNN picks kernels by timing them for each new shape, and NCCL's order of adding depends on the wiring.
        if graphs != then or (is_on_gpu and (streams.times_kernels() or summands > 2)):
            setup = None
        elif graphs and setup:
            # Each process compiles and tunes by itself, so only those that have agreed since then must agree again.
            setup.append(earlier)
        work = xxh3_64_hexdigest(repr((inputs, model, torch.__version__)).encode())
        alike = setup and xxh3_64_hexdigest(repr(setup).encode())
        return audits.Result(layer, work, alike or None, digest, found.norms(), is_mixed)

    @contextmanager
    def watching(
        self, tracked: TrackedState, shard: int = 0, *, is_mixed: bool = False, summands: int = 1
    ) -> Iterator[list[audits.Result]]:
        """Gives a list, which gets the result of the gradients that the block makes."""
        state, caches = describe_modules(tracked.parts)
        inputs, results = (shard, hash_of(tracked.parameters), state), list[audits.Result]()
        yield results
        found = Fingerprint(parameter.grad for parameter in tracked.trainable)
        results.append(self.result(found, inputs, caches, is_mixed=is_mixed, summands=summands))

    def report(self, step: int, tries: int, results: list[audits.Result]) -> None:
        """The controller answers with `Retry` once all have reported, unless it revokes the generation."""
        self._client.enter(messages.COMMIT)
        self._client.send(messages.Audited(self._client.generation, step, tries, results))


@cache
def _processor() -> tuple[str, str]:
    """The CPU's model and vector instructions, by which libraries choose their kernels."""
    model = platform.machine()
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        model = next(chain((line for line in lines if line.startswith(("model name", "CPU part"))), [model]))
    return model, torch.backends.cpu.get_cpu_capability()
