"""Checksums that a device computes, so that only a few bytes of a large tensor cross to the host."""

from collections.abc import Sequence

import torch


def digests(tensors: Sequence[torch.Tensor]) -> list[int]:
    """64 bits for each tensor's elements, whatever its strides. It runs on the current stream, and waits for it."""
    from waypost.checkpoint.saving.staging import fingerprint

    return [fingerprint(tensor) for tensor in tensors]
