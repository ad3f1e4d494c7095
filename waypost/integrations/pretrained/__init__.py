"""Keeps a model's config, tokenizer and adapter settings in its checkpoints, for `waypost convert` to export."""

from waypost.integrations.pretrained.state import pretrained_state

__all__ = ["pretrained_state"]
