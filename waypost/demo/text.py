"""Real text that needs no download: the language reference that ships with Python."""

from pydoc_data.topics import topics

import torch


def passages(length: int) -> torch.Tensor:
    """Cut the text into passages for next-byte prediction.

    Args:
        length: The number of input bytes in a passage.

    Returns:
        Rows of `length + 1` bytes, as int64. All but the last byte are the input, and all but the first the target.

    Example:
        rows = passages(64)[:16]
        inputs, targets = rows[:, :-1], rows[:, 1:]
    """
    text = "\n".join(topics[name] for name in sorted(topics))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).long().unfold(0, length + 1, length)
