"""Running a program's own code on one rank, without the risk that it waits for the others."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "_dtensor")


class CollectivesRefused(TorchDispatchMode):
    """In this block and thread, a collective raises before it sends anything."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in _NAMESPACES:
            raise RuntimeError(f"{func} was called while the other ranks may be elsewhere")
        # A DTensor then turns the call into its collectives, which come here again.
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        return func(*args, **kwargs or {})
