"""torch.distributed.checkpoint (DCP), with a `reader` and a `writer`."""
