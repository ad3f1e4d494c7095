"""Rebuilds a lost layer as CheckFree does: from a weighted average of its neighbours, with a higher learning rate."""

from collections.abc import Iterable, Mapping, Sequence
from math import fsum, isfinite, sqrt
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_hexdigest

from waypost.errors import MismatchError, UsageError, some_of
from waypost.recovery.policy import LR_BOOST

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer
if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


def kind_of(layer: "nn.Module") -> str | None:
    """Tell which layers can be averaged with each other.

    Args:
        layer: One layer of the pipeline.

    Returns:
        A key that is equal for layers whose parts have the same classes, names, shapes and dtypes. None if the layer
        has frozen parameters, which training could never bring back from an average.

    Example:
        kinds = [recovery.kind_of(layer) for layer in layers]
    """
    if not all(parameter.requires_grad for parameter in layer.parameters()):
        return None
    parts = [(name, type(part).__qualname__) for name, part in layer.named_modules()]
    forms = [(name, _shape_and_dtype(value)) for name, value in layer.state_dict().items()]
    return f"{type(layer).__name__}/{xxh3_64_hexdigest(repr((parts, forms)).encode())}"


def gradient_norm(parameters: Iterable["Tensor"]) -> float:
    """Measure a stage's weight in an average.

    Args:
        parameters: The stage's parameters. Those with no gradient are left out.

    Returns:
        The L2 norm of all their gradients together, not squared.

    Example:
        norm = recovery.gradient_norm(stage.parameters())
    """
    grads = (parameter.grad for parameter in parameters if parameter.grad is not None)
    return sqrt(fsum(float(_widened(grad).norm()) ** 2 for grad in grads))


def average(states: Sequence[Mapping[str, Any]], weights: Sequence[float]) -> dict[str, Any]:
    """Compute `(w1*W1 + w2*W2) / (w1 + w2)` of state dicts, in float32 or wider.

    Args:
        states: State dicts with the same names, shapes and dtypes.
        weights: A weight for each state.

    Returns:
        A state dict of new tensors. Integer tensors and other values are those of the state with the largest weight.

    Raises:
        UsageError: The weights are not one for each state, finite, at least 0 and not all 0.
        MismatchError: The states differ in names, shapes or dtypes.

    Example:
        mixed = recovery.average([before.state_dict(), after.state_dict()], [0.3, 0.1])
    """
    if not states or len(states) != len(weights):
        raise UsageError(f"there must be a weight for each state: {len(states)} state(s), {len(weights)} weight(s)")
    weights = [float(weight) for weight in weights]
    if not all(isfinite(weight) and weight >= 0 for weight in weights) or not any(weights):
        raise UsageError(f"the weights must be finite, at least 0, and not all 0: {weights}")
    heaviest = states[weights.index(max(weights))]
    for state in states:
        _check_alike(state, heaviest)
    averaged = {}
    for name, value in heaviest.items():
        if _shape_and_dtype(value) is None:
            averaged[name] = value
        elif len(states) == 1 or not (value.is_floating_point() or value.is_complex()):
            averaged[name] = value.detach().clone()
        else:
            tensors = [_widened(state[name].detach().to(value.device)) for state in states]
            # A tensor that is equal in all states, such as a mask of infinities, is copied bit for bit.
            mixed: Any = sum(weight * tensor for weight, tensor in zip(weights, tensors, strict=True)) / sum(weights)
            is_constant = all(tensor.equal(tensors[0]) for tensor in tensors[1:])
            averaged[name] = value.detach().clone() if is_constant else mixed.to(value.dtype)
    return averaged


def repair(
    layer: "nn.Module", optimizer: "Optimizer | None", states: Sequence[Mapping[str, Any]], weights: Sequence[float]
) -> None:
    """Load the `average` of `states` into a layer, and drop its gradients and optimizer state.

    Args:
        layer: The layer to overwrite.
        optimizer: The layer's optimizer, or None.
        states: The donors' state dicts.
        weights: A weight for each state.

    Raises:
        UsageError: The weights are invalid, as for `average`.
        MismatchError: The states differ from each other or from the layer's.

    Example:
        recovery.repair(layers[2], optimizer, [layers[1].state_dict(), layers[3].state_dict()], [0.3, 0.1])
    """
    averaged = average(states, weights)
    _check_alike(averaged, layer.state_dict())
    layer.load_state_dict(averaged)
    for parameter in layer.parameters():
        parameter.grad = None
        if optimizer is not None:
            optimizer.state.pop(parameter, None)


def _check_alike(first: Mapping[str, Any], second: Mapping[str, Any]) -> None:
    names = [key for key in first if key in second and _shape_and_dtype(first[key]) != _shape_and_dtype(second[key])]
    if differing := sorted({*names, *(first.keys() ^ second.keys())}):
        raise MismatchError(f"these layers cannot be averaged, since they differ in {some_of(differing)}")


def _shape_and_dtype(value: Any) -> object:
    return (tuple(value.shape), str(value.dtype)) if hasattr(value, "is_floating_point") else None


def _widened(tensor: "Tensor") -> "Tensor":
    return tensor.float() if tensor.itemsize < 4 else tensor


class Boost:
    """Steps some of an optimizer's parameters at `factor` times their group's learning rate.

    The boosted parameters have groups of their own only inside `step()`. So a scheduler neither wipes the boost out nor
    compounds it, and it is not in the optimizer's state dict. Discard an optimizer whose `step` has raised.

    Args:
        optimizer: The optimizer, which gets a hook before and after its step.
        factor: What the learning rate is multiplied by.

    Example:
        boost = recovery.Boost(optimizer)
        boost.add(layers[2].parameters())
    """

    def __init__(self, optimizer: "Optimizer", factor: float = LR_BOOST) -> None:
        self._factor = factor
        self._boosted: dict[int, Tensor] = {}
        self._original_groups: list[dict[str, Any]] | None = None
        self._depth = 0
        optimizer.register_step_pre_hook(self._split)
        optimizer.register_step_post_hook(self._join)

    def add(self, parameters: Iterable["Tensor"]) -> None:
        """Boost more parameters, until `clear`.

        Args:
            parameters: Parameters of the optimizer. One that is added twice is boosted once.
        """
        self._boosted |= {id(parameter): parameter for parameter in parameters}

    def clear(self) -> None:
        """Stop boosting all parameters."""
        self._boosted = {}

    def _split(self, optimizer: "Optimizer", *_: Any) -> None:
        # A subclass's step may call its parent's, and with it the hooks.
        self._depth += 1
        if self._original_groups is not None or not self._boosted:
            return
        self._original_groups, optimizer.param_groups = optimizer.param_groups, []
        for group in self._original_groups:
            for is_boosted, lr in ((False, group["lr"]), (True, group["lr"] * self._factor)):
                members = [p for p in group["params"] if (id(p) in self._boosted) == is_boosted]
                optimizer.param_groups.append(group | {"params": members, "lr": lr})

    def _join(self, optimizer: "Optimizer", *_: Any) -> None:
        self._depth -= 1
        if self._original_groups is None or self._depth:
            return
        # Some optimizers count their steps in the group.
        for group, stepped in zip(self._original_groups, optimizer.param_groups[::2], strict=True):
            group.update(stepped | {"params": group["params"]})
        optimizer.param_groups, self._original_groups = self._original_groups, None
