"""Putting layers' states into parcels in main memory, from the CPU or from a GPU."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from waypost.checkpoint.device import streams
from waypost.checkpoint.device.checksums import BLOCK_BYTES, Checksums, has_plain_memory, sum_blocks
from waypost.checkpoint.torch_compat.tensors import address_of
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.elastic.worker.serialized_state import SerializedState, bytes_of, laid_out


def packed(state: dict[str, Any], mesh: P2PTransport) -> SerializedState:
    return Packing([state], mesh).parcels[0]


class Packing:
    """The states as they are at this moment.

    A GPU's tensors whose addresses are in `steady` are not expected to change before `finish()`, and are copied while
    training goes on. Their checksums show if one did change. All else is in the parcels at once.
    """

    def __init__(self, states: Sequence[dict[str, Any]], mesh: P2PTransport, steady: Collection[int] = ()) -> None:
        self.parcels: list[SerializedState] = []
        self._mesh = mesh
        self._deferred: list[tuple[Tensor, Tensor]] = []
        at_once: list[tuple[Tensor, Tensor]] = []
        for state in states:
            entries, values, tensors, size = laid_out(state)
            data = np.zeros(size, np.uint8)
            for start, tensor in tensors:
                place = data[start : start + tensor.nbytes]
                if not tensor.is_cuda:
                    place[:] = bytes_of(tensor)
                elif tensor.numel():
                    dense = tensor.detach().to_dense()
                    can_wait = dense.is_contiguous() and has_plain_memory(dense) and address_of(dense) in steady
                    (self._deferred if can_wait else at_once).append((torch.from_numpy(place), dense))
            outline = torch.frombuffer(bytearray(msgspec.json.encode((entries, values))), dtype=torch.uint8)
            self.parcels.append(SerializedState(outline, torch.from_numpy(data)))
        mesh.copy_out(at_once)
        self._is_whole = self._start() if self._deferred else None

    @property
    def is_ready(self) -> bool:
        return self._is_whole is None or (self._is_whole.done() and self._is_whole.result())

    def finish(self) -> bool:
        """Wait for the parcels. False if a steady tensor has been written to; they are then all taken as they are now.

        That is the state which the layers would keep if this step were aborted, since such a write is not rolled back.
        """
        if self._is_whole is None or self._mesh.result_of(self._is_whole):
            return True
        self._mesh.copy_out(self._deferred)
        return False

    def _start(self) -> Future[bool]:
        checksums = Checksums([tensor for _, tensor in self._deferred])
        sums = torch.empty(checksums.sums.shape, dtype=checksums.sums.dtype, device="cpu")
        pairs, bodies = [(sums.view(-1).view(torch.uint8), checksums.sums)], []
        for (place, _), body, tail in zip(self._deferred, checksums.bodies, checksums.tails(), strict=True):
            pairs += [(place[: len(body)], body), (place[len(body) :], tail)]
            bodies += [place[: len(body)]] if len(body) else []
        mesh, after = self._mesh, streams.mark([checksums.sums.device])

        def copy_and_check() -> bool:
            mesh.downloads.copy_out(pairs, after, mesh.note_progress)
            found = torch.empty_like(sums)
            for body, rows in zip(bodies, found.split([len(body) // BLOCK_BYTES for body in bodies]), strict=False):
                sum_blocks(body, rows)
            return torch.equal(found, sums)

        return mesh.in_background(copy_and_check)
