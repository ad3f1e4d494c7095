"""One small job of each kind, for what must work in all of them."""

import time

import pytest

from tests.elastic import programs, training
from tests.elastic.pipeline import model as pipelines
from tests.elastic.replicas import model as replicas

each_mode = pytest.mark.parametrize("mode", ["loop", "pipeline", "restart", "replicas"])


def job_of(mode, steps, between=lambda job, done: None):
    """The function, and the options for `elastic.run`. `between` is given the number of steps that are done."""

    def disturb(job, *where):
        *_, step, moment = where
        if moment == "between":
            between(job, step if mode == "restart" else step.number + 1)

    return {
        "loop": (training.trainer(steps, disturb), {"deterministic": True}),
        "pipeline": (pipelines.trainer(steps, pipelines.Setup(2), disturb, stages=2), {"workers": 2}),
        "restart": (programs.program("fsdp", steps, disturb), {"workers": 2, "mode": "restart"}),
        "replicas": (replicas.trainer(steps, disturb=disturb), {"workers": 2, "replica_size": 2}),
    }[mode]


def endless(mode):
    return job_of(mode, 10**6, lambda *_: time.sleep(0.05))
