"""For real drivers: the small job, which sleeps in one step the first time that it gets there."""

import os
import sys
import time
from pathlib import Path

from tests.elastic.training import is_first, trainer

STEP, STEPS = 5, 8


def train(job, folder=None):
    def disturb(job, step, moment):
        place = Path(folder or sys.argv[1])
        if (step.number, moment) == (STEP, "forward") and is_first(place, "asleep"):
            (place / f"asleep {os.getpid()}").touch()
            time.sleep(10**6)

    return trainer(STEPS, disturb)(job)


if __name__ == "__main__":  # a program that starts Ray itself
    from functools import partial

    from waypost import elastic
    from waypost.runtime.ray_connection import start_local_ray

    start_local_ray(has_runtime_env=True, num_cpus=1, object_store_memory=80 << 20)
    options = {"checkpoint": f"{sys.argv[1]}/root", "save_every": 3, "deterministic": True}
    elastic.run(partial(train, folder=sys.argv[1]), **options)
