"""How often to save, given what a save costs and how often the job fails."""

from math import sqrt


def save_interval(stall_seconds: float, durable_seconds: float, mtbf_seconds: float) -> float:
    """Young's interval, which loses the least to saving and to redoing work together.

    It is never less than twice what a save takes to become durable, so that saves do not queue up at the root.
    """
    return max(sqrt(2 * stall_seconds * mtbf_seconds), 2 * durable_seconds)
