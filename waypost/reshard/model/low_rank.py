"""A weight with LoRA's update added to it, computed a slab at a time and rounded where peft rounds."""

import numpy as np

from waypost.errors import MismatchError, UnsupportedError
from waypost.reshard.model.arithmetic import Slabwise, floats_of, numbers_of
from waypost.reshard.model.tensors import Array, Tensor, slabs, stack
from waypost.universal_format.boxes import Box

_MERGEABLE = ("float64", "float32", "bfloat16", "float16")
# A slab has about four temporaries in float32.
_BYTES_PER_ELEMENT = 16


def with_update(
    weight: Tensor, kind: str, a: Tensor, b: Tensor, scaling: float, what: str, dora: tuple[Tensor, Tensor] | None
) -> Tensor:
    """`weight` plus the product of `b` and `a`, for a `kind` of `LoraRecord`.

    `dora` has the lengths that the result gets, and the weight before any adapter, from which peft takes the norms.
    """
    if odd := next((one for one in (weight, a, b) if one.dtype not in _MERGEABLE), None):
        raise UnsupportedError(f"{what} cannot be merged, since it or its adapter is {odd.dtype}")
    try:
        return _updated(weight, kind, a, b, scaling, dora)
    except (MismatchError, IndexError, ZeroDivisionError):
        raise MismatchError(f"{what} is {weight}, which its adapter's {a} and {b} do not fit") from None


def _updated(
    weight: Tensor, kind: str, a: Tensor, b: Tensor, scaling: float, dora: tuple[Tensor, Tensor] | None
) -> Tensor:
    if kind.endswith("experts"):
        count = weight.shape[0]
        # A has the experts' ranks one after another, and B has them interleaved.
        firsts = a.reshape((count, a.shape[0] // count, a.shape[1])).unstack(0)
        seconds = b.reshape((b.shape[0], b.shape[1] // count, count)).unstack(2)
        pairs = (_factors(*pair, kind != "experts") for pair in zip(firsts, seconds, strict=True))
        return stack([_Updated(one, *pair, scaling, True) for one, pair in zip(weight.unstack(0), pairs, strict=True)])
    is_transposed = kind in ("transposed", "embedding")
    left, right = _factors(_matrix(a), _matrix(b), is_transposed)
    updated: Tensor = _Updated(_matrix(weight), left, right, scaling, kind == "embedding" and dora is None)
    if dora is not None:
        lengths, original = dora
        direction = _Updated(_matrix(original), left, right, scaling, False)
        updated = _Rescaled(_Updated(_matrix(weight), left, right, scaling, False), direction, lengths, is_transposed)
    return updated.reshape(weight.shape)


def with_bias(bias: Tensor, added: Tensor, scaling: float, what: str) -> Tensor:
    if bias.shape != added.shape:
        raise MismatchError(f"{what} is {bias}, and its adapter's {added}")
    return _Biased(bias, added, scaling)


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape((tensor.shape[0], tensor.numel // tensor.shape[0]))


def _factors(a: Tensor, b: Tensor, is_transposed: bool) -> tuple[Tensor, Tensor]:
    return (a.permute((1, 0)), b.permute((1, 0))) if is_transposed else (b, a)


def _rounded(numbers: Array, dtype: str) -> Array:
    if dtype not in ("bfloat16", "float16"):
        return numbers
    return numbers.astype(numbers_of(np.empty(0, np.uint16), dtype).dtype).astype(numbers.dtype)


class _Updated(Slabwise):
    """A matrix plus `left @ right` times `scaling`. With `rounds_update`, that is first cast to the matrix's dtype."""

    def __init__(self, weight: Tensor, left: Tensor, right: Tensor, scaling: float, rounds_update: bool) -> None:
        if weight.shape != (left.shape[0], right.shape[1]) or left.shape[1] != right.shape[0]:
            raise MismatchError("the factors do not fit")
        super().__init__(weight.dtype, [weight, left, right], _BYTES_PER_ELEMENT)
        self._scaling, self._rounds_update = scaling, rounds_update
        # The dtype in which torch would hold the sum.
        self.sum_dtype = weight.dtype if weight.dtype == left.dtype else "float32"

    def sums(self, slab: Box) -> Array:
        weight, left, right = self.inputs
        rows, columns = (one.whole.cut(at, slab.offset[at], slab.end[at]) for at, one in enumerate((left, right)))
        update = _rounded(floats_of(left, rows) @ floats_of(right, columns) * self._scaling, left.dtype)
        sums: Array = floats_of(weight, slab) + (_rounded(update, weight.dtype) if self._rounds_update else update)
        return sums

    def _fill_slab(self, slab: Box, out: Array) -> None:
        np.copyto(numbers_of(out, self.dtype), self.sums(slab), casting="unsafe")


class _Rescaled(Slabwise):
    """DoRA: each row of `updated`, or each column, times its length and divided by its norm in `direction`."""

    def __init__(self, updated: _Updated, direction: _Updated, lengths: Tensor, by_column: bool) -> None:
        if lengths.numel != updated.shape[by_column]:
            raise MismatchError("the lengths do not fit")
        super().__init__(updated.dtype, [updated, direction, lengths], _BYTES_PER_ELEMENT)
        self._updated, self._direction, self._axis = updated, direction, int(by_column)
        self._factors: Array | None = None

    def _fill_slab(self, slab: Box, out: Array) -> None:
        if self._factors is None:  # Threads that meet here compute the same.
            self._factors = self._all_factors()
        factors = np.expand_dims(self._factors[slab.slices()[self._axis]], 1 - self._axis)
        sums = _rounded(self._updated.sums(slab), self._updated.sum_dtype)
        np.copyto(numbers_of(out, self.dtype), factors * sums, casting="unsafe")

    def _all_factors(self) -> Array:
        squares, dtype = np.zeros(self.shape[self._axis]), self._direction.sum_dtype
        for slab in slabs(self.whole, _BYTES_PER_ELEMENT, self.slab_bytes):
            sums = _rounded(self._direction.sums(slab), dtype)
            squares[slab.slices()[self._axis]] += np.square(sums).sum(1 - self._axis, np.float64)
        lengths = floats_of(self.inputs[2]).reshape(-1)
        return _rounded(lengths / _rounded(np.sqrt(squares).astype(lengths.dtype), dtype), dtype)


class _Biased(Slabwise):
    def __init__(self, bias: Tensor, added: Tensor, scaling: float) -> None:
        super().__init__(bias.dtype, [bias, added], _BYTES_PER_ELEMENT)
        self._scaling = scaling

    def _fill_slab(self, slab: Box, out: Array) -> None:
        bias, added = self.inputs
        sums = floats_of(bias, slab) + _rounded(floats_of(added, slab) * self._scaling, added.dtype)
        np.copyto(numbers_of(out, self.dtype), sums, casting="unsafe")
