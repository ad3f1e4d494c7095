"""Real text that needs no download: the language reference that ships with Python."""

from pydoc_data.topics import topics

import torch


def passages(length: int) -> torch.Tensor:
    """Rows of `length + 1` bytes: all but the last are the input, and all but the first the target."""
    text = "\n".join(topics[name] for name in sorted(topics))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).long().unfold(0, length + 1, length)
