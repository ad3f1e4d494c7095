"""Make DeepSpeed train on CPU ranks over gloo, by itself and inside Accelerate, a Trainer or Lightning.

Call `set_up_deepspeed()` first in a rank of `tests.ranks.run_ranks`. Importing DeepSpeed takes seconds, so a test that
starts many ranks names `PRELOAD` in WAYPOST_TEST_PRELOAD, or does much in each rank.
"""

import functools
import gc
import os
import sys

PRELOAD = "tests.integrations.preloaded_deepspeed"


@functools.cache
def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # Its shared-memory all-reduce would have to be compiled.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # It asks for fast fp16 kernels, and slow ones will do.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    # Each engine collects garbage several times as it starts, which with all these modules takes seconds.
    gc.freeze()
    return deepspeed


def set_up_deepspeed():
    """Returns the module. Accelerate takes it only without `cpu=True`, and a Trainer without `use_cpu`."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=os.environ["WORLD_SIZE"])
    deepspeed = import_deepspeed()
    deepspeed.init_distributed("gloo")
    return deepspeed


def zero_config(stage, dtype="fp32", zero=None, **config):
    """Small buckets, and torch's optimizers allowed, since DeepSpeed's own would have to be compiled."""
    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000, "stage3_prefetch_bucket_size": 1000}
    return {
        "zero_optimization": {"stage": stage, **buckets, **(zero or {})},
        "bf16": {"enabled": dtype == "bf16"},
        "fp16": {"enabled": dtype == "fp16", "initial_scale_power": 6},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    } | config
