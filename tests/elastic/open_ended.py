"""The small job, kept going for as long as a test needs."""

import os
import sys
import time

from tests.elastic.training import trainer


def until_exists(flag):
    """A job that ends soon after that file appears. It spends most of its time inside steps, where faults cost most."""

    def disturb(job, step, moment):
        if moment == "forward":
            step.record(told=float(os.path.exists(flag)))
        time.sleep(0.04)

    def train(job):
        all_steps = job.steps

        def steps(*arguments, **options):
            for step in all_steps(*arguments, **options):
                yield step
                if step.committed and step.metrics["told"]:
                    return

        job.steps = steps
        return trainer(10**6, disturb)(job)

    return train


def train(job):
    """For `waypost run`."""
    print(f"a line from worker {job.worker}")
    # What Ray 2.51 would write in this process after 30 s.
    print("core_worker_process.cc:825: Failed to establish connection to the metrics exporter agent.", file=sys.stderr)
    until_exists(sys.argv[1])(job)
