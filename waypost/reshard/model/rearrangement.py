"""A recorded way from one set of named tensors to another, which moves elements and computes none."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from waypost.errors import MismatchError, some_of
from waypost.reshard.model.tensors import Tensor, Zeros, concat, stack


class Step(Struct, array_like=True):
    """One operation on earlier tensors, which are given by their positions."""

    kind: Literal["reshape", "permute", "narrow", "concat", "stack", "zeros"]
    inputs: Sequence[int]
    numbers: Sequence[int]

    def apply(self, tensors: Sequence[Tensor]) -> Tensor:
        match self.kind:
            case "reshape":
                return tensors[0].reshape(self.numbers)
            case "permute":
                return tensors[0].permute(self.numbers)
            case "narrow":
                return tensors[0].narrow(*self.numbers)
            case "concat":
                return concat(tensors, *self.numbers)
            case "stack":
                return stack(tensors, *self.numbers)
            case "zeros":
                return Zeros(tensors[0].dtype, self.numbers)


class Rearrangement(Struct):
    """Positions count through the inputs, and then through the result of each step."""

    inputs: list[str] = []
    steps: list[Step] = []
    outputs: dict[str, int] = {}

    def apply(self, held: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The outputs for which `held` has all inputs. A tensor that goes into none of them keeps its name."""
        made = {at: held[name] for at, name in enumerate(self.inputs) if name in held}
        for at, step in enumerate(self.steps, len(self.inputs)):
            if all(position in made for position in step.inputs):
                made[at] = step.apply([made[position] for position in step.inputs])
        outputs = {name: made[at] for name, at in self.outputs.items() if at in made}
        used = {self.outputs[name] for name in outputs}
        for at, step in reversed(list(enumerate(self.steps, len(self.inputs)))):
            if at in used:
                used.update(step.inputs)
        taken = {name for at, name in enumerate(self.inputs) if at in used}
        others = {name: tensor for name, tensor in held.items() if name not in taken}
        if twice := others.keys() & outputs.keys():
            raise MismatchError(f"the model has {some_of(sorted(twice))} twice, under an old name and under a new one")
        return outputs | others
