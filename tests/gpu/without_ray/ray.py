"""All that a job with forked workers asks of Ray, for a machine that lacks it. Its function must be importable."""

import pickle as cloudpickle

__all__ = ["cloudpickle", "is_initialized"]


def is_initialized():
    return False
