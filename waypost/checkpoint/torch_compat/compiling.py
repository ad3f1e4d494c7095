"""Telling from another thread whether the process is compiling, which torch has no public way to ask."""

import sys
from traceback import walk_stack

# A thread is in one of these only while it traces, compiles, tunes or builds, and not while compiled code runs.
_COMPILERS = frozenset(
    {
        "importlib._bootstrap",  # the compilers, and much else of torch, are imported at their first use
        "torch._dynamo.convert_frame",
        "torch._inductor.compile_fx",
        "torch._inductor.codecache",
        "torch._inductor.runtime.benchmarking",
        "torch.jit._trace",
        "torch.utils.cpp_extension",
        "triton.compiler.compiler",
        "triton.testing",
    }
)


def is_compiling() -> bool:
    """It looks at all threads, since a GPU's backward pass is compiled on one of autograd's."""
    frames = (frame for innermost in sys._current_frames().values() for frame, _ in walk_stack(innermost))
    return any(frame.f_globals.get("__name__") in _COMPILERS for frame in frames)


def compiled_graphs() -> int:
    """How many graphs `torch.compile` has made in this process."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return int(counters.get("stats", {}).get("unique_graphs", 0))
