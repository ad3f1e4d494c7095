"""torch.distributed.checkpoint (DCP). `metadata` reads its flat items, `reader` nests them, and `writer` writes."""
