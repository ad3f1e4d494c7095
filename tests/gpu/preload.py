"""What the fork server imports under scripts/test-gpu. Nothing here may touch CUDA, which does not survive a fork."""

import gc
import importlib

for name in ("torch._dynamo", "torch.distributed.fsdp", "waypost.checkpoint.checkpointer", "tests.ranks"):
    importlib.import_module(name)

gc.freeze()
