"""Finding NaN and infinity in tensors. `health` decides whether a finding means that training has diverged."""

import math
from collections.abc import Iterator, Sequence
from enum import IntFlag

import torch

from waypost.checkpoint.save.write_plan import Piece
from waypost.runtime.deadlines import blocking_call

_RUN_BYTES = 16 << 20
# A sum is the fastest test, and in these types it overflows only if the values are as good as infinite.
_WIDE = (torch.float32, torch.float64, torch.bfloat16)


class Holds(IntFlag):
    """Which kinds of value a tensor holds."""

    NAN = 1
    INF = 2
    NEGATIVE_INF = 4
    # These two tell an additive mask from other tensors, and are set only along with NEGATIVE_INF.
    ZERO = 8
    OTHER = 16


NOTHING = Holds(0)
INFINITE = Holds.INF | Holds.NEGATIVE_INF
NON_FINITE = Holds.NAN | INFINITE


def non_finite(slot: torch.Tensor, pieces: Sequence[Piece]) -> dict[int, Holds]:
    """By leaf, what the staged tensors hold that are not finite throughout."""
    found: dict[int, Holds] = {}
    for run in _runs(pieces):
        with blocking_call("checking for NaN and Inf"):
            if not _is_finite(slot[run[0].start : run[-1].stop].view(run[0].dtype)):
                for piece in run:
                    if holds := scan(slot[piece.start : piece.stop].view(piece.dtype)):
                        found[piece.leaf] = found.get(piece.leaf, NOTHING) | holds
    return found


def scan(tensor: torch.Tensor) -> Holds:
    """NOTHING if all of a floating-point or complex tensor is finite."""
    holds = NOTHING
    # In parts, so that the temporary tensors stay small.
    for part in tensor.reshape(-1).split(_RUN_BYTES // tensor.itemsize) if tensor.numel() else ():
        if not _is_finite(part):
            holds |= _classify(_real(part))
    return holds


def _classify(elements: torch.Tensor) -> Holds:
    low, high = map(float, torch.aminmax(elements))
    if math.isnan(low):
        return Holds.NAN | _classify(elements.nan_to_num(0.0, math.inf, -math.inf))
    holds = Holds.INF if high == math.inf else NOTHING
    if low == -math.inf:
        holds |= Holds.NEGATIVE_INF | (Holds.ZERO if high == 0 else NOTHING)
        if high > 0 or (high > low and elements.nan_to_num(neginf=0.0).amin() < 0):
            holds |= Holds.OTHER
    return holds


def _runs(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Neighbours are checked together: one pass over all of them costs less than a call for each."""
    run: list[Piece] = []
    for piece in pieces:
        if run and (
            piece.start != run[-1].stop or piece.dtype != run[0].dtype or piece.start - run[0].start > _RUN_BYTES
        ):
            yield run
            run = []
        run.append(piece)
    if run:
        yield run


def _is_finite(elements: torch.Tensor) -> bool:
    """It may say no for values that are merely huge."""
    elements = _real(elements)
    if elements.dtype in _WIDE:
        return bool(elements.sum().isfinite())
    low, high = torch.aminmax(elements)
    return bool(low.isfinite() and high.isfinite())


def _real(elements: torch.Tensor) -> torch.Tensor:
    """The same numbers in a type that torch can reduce."""
    if elements.is_complex():
        return torch.view_as_real(elements.resolve_conj())
    return elements if elements.itemsize > 1 else elements.float()
