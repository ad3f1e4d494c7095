"""What the adapter for `torch.distributed.checkpoint` needs beyond its public interface."""

from torch.distributed.checkpoint._nested_dict import flatten_state_dict

__all__ = ["flatten_state_dict"]
