"""A state whose every bit follows from its mark, so that no stored copy is needed to check a restore."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import waypost

_COLUMNS = 257
# Enough for the frozen base to go in shared files.
_LEAST_BASE_ROWS = 150


class Mark(NamedTuple):
    """Ordered as saves are. A life may repeat the steps of the one before, and then has other values at them."""

    life: int
    step: int

    def __str__(self) -> str:
        return f"step {self.step} of life {self.life}"


START = Mark(0, 0)


class State(dict[str, Any]):
    """One rank's share: uneven rows of a sharded tensor, a replicated module, a plain value and the generator.

    It also has a frozen base, so that checkpoints share files. One of its tensors is replicated and never changes. The
    other is sharded and changes every few steps, so that shared files are also replaced and deleted.
    """

    def __init__(self, rows: int, rank: int = 0, world_size: int = 1) -> None:
        self._rows, self._rank = rows, rank
        self._own = slice(rows * rank**2 // world_size**2, rows * (rank + 1) ** 2 // world_size**2)
        share = torch.empty(self._own.stop - self._own.start, _COLUMNS, dtype=torch.int32)
        self["table"] = waypost.sharded(share, (rows, _COLUMNS), offset=(self._own.start, 0))
        self["model"] = nn.Linear(_COLUMNS, 2, bias=False, dtype=torch.bfloat16).requires_grad_(False)
        self._base_rows = tall = max(rows // 8, _LEAST_BASE_ROWS)
        self._own_base = slice(tall * rank // world_size, tall * (rank + 1) // world_size)
        fixed, slow = (nn.Parameter(part.clone(), requires_grad=False) for part in self._base(START).values())
        slow = waypost.sharded(slow, (tall, _COLUMNS), offset=(self._own_base.start, 0))
        self["base"] = nn.ParameterDict({"fixed": fixed, "slow": slow})
        # With no parameter that requires a gradient, being frozen would not count as a hint.
        self["adapter"] = nn.Parameter(torch.zeros(4))
        self.move_to(START)

    @property
    def mark(self) -> Mark:
        return Mark(*self["mark"])

    def move_to(self, mark: Mark) -> None:
        """In place, as an optimizer writes."""
        self["table"].copy_(_table(mark, self._rows, self._own))
        self["model"].weight.copy_(_weight(mark))
        for name, tensor in self._base(mark).items():
            self["base"][name].copy_(tensor)
        self["mark"] = list(mark)
        torch.default_generator.manual_seed(_key(mark) + self._rank)

    def wrong_parts(self, saved_ranks: int) -> list[str]:
        generator = torch.Generator().manual_seed(_key(self.mark) + self._rank)
        right = {
            "table": torch.equal(self["table"], _table(self.mark, self._rows, self._own)),
            "model": torch.equal(self["model"].weight, _weight(self.mark)),
            "base": all(torch.equal(self["base"][name], tensor) for name, tensor in self._base(self.mark).items()),
            "generator": self._rank >= saved_ranks or torch.equal(torch.get_rng_state(), generator.get_state()),
        }
        return [name for name, is_right in right.items() if not is_right]

    def _base(self, mark: Mark) -> dict[str, torch.Tensor]:
        """Both differ from their values at the start, so that a restore which leaves them alone shows."""
        fixed, slow = (START, START) if mark == START else (Mark(1, 0), Mark(2, mark.step // 4))
        rows = self._base_rows
        return {"fixed": _table(fixed, rows, slice(0, rows)), "slow": _table(slow, rows, self._own_base)}


def _key(mark: Mark) -> int:
    return (mark.life * 4096 + mark.step) * 16


@functools.cache
def _noise(rows: int) -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).integers(1 << 32, size=(rows, _COLUMNS), dtype=np.uint32) | 1


def _table(mark: Mark, rows: int, own: slice) -> torch.Tensor:
    """The noise is odd, so every element differs between any two marks."""
    return torch.from_numpy((_noise(rows)[own] * np.uint32(_key(mark) + 1)).view(np.int32))


def _weight(mark: Mark) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(_key(mark)).random((2, _COLUMNS))).to(torch.bfloat16)
