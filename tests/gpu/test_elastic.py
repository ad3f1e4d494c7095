"""Elastic jobs lose a worker, and end with the bits of a job that lost none. The workers are forked, without Ray."""

from functools import partial

import pytest
from torch.distributed.fsdp import CPUOffloadPolicy

from tests.elastic.forked import ForkedCluster
from tests.elastic.training import events_of
from tests.gpu import programs
from tests.gpu.hardware import OnSeparateHosts
from waypost import elastic

OPTIONAL = pytest.mark.xfail(reason="NCCL does not promise that ranks can share a GPU")

pytestmark = pytest.mark.parametrize(
    ("backend", "fault"),
    [
        pytest.param("gloo", "killed", id="gloo, killed"),
        pytest.param("gloo", "dead GPU", id="gloo, dead GPU"),
        pytest.param("nccl", "killed", id="NCCL, killed"),
        pytest.param("shared nccl", "killed", id="NCCL on one GPU, killed", marks=OPTIONAL),
    ],
)


@pytest.fixture
def run(hardware, backend, fault, monkeypatch, tmp_path):
    """`elastic.run`. With gloo, two workers share each GPU."""
    if not hardware.count and (backend, fault) != ("gloo", "killed"):
        pytest.skip("needs a GPU")
    if backend == "nccl" and hardware.count < 2:
        pytest.skip("needs 2 GPUs")
    if backend == "shared nccl" and hardware.count > 1:
        pytest.skip("only for a machine with one GPU")
    monkeypatch.setenv("WAYPOST_HOME", str(tmp_path / "home"))
    cluster = ForkedCluster(monkeypatch)
    if hardware.kind == "simulated":
        cluster.simulate_gpus(hardware.count)
    gpus = 0 if not hardware.count else 0.5 if backend == "gloo" else 1

    def run(train, *, struck, **options):
        train = partial(
            train, partial(programs.strike_once, hardware, tmp_path, fault) if struck else programs.no_fault
        )
        if backend == "shared nccl" or hardware.kind == "simulated":  # where it changes nothing, but is exercised
            train = OnSeparateHosts(train)
        result = elastic.run(train, gpus=gpus, **options)
        # Only the worker that was struck is replaced: the others keep their processes.
        assert len(events_of(result, "worker started")) == options["workers"] + struck, result.events
        return result.value

    return run


def test_a_loop_goes_on(run):
    found = run(programs.loop, struck=True, workers=2, deterministic=True)
    assert found == run(programs.loop, struck=False, workers=1, deterministic=True)


def test_sharded_replicas_go_on(run, hardware, backend):
    """FSDP's collectives on a GPU need NCCL, so with gloo a replica is one worker."""
    size = 1 if hardware.count and (backend == "gloo" or hardware.count in (2, 3)) else 2
    # The stand-in for NCCL lacks the functional collectives that the norm of a DTensor takes.
    train = partial(programs.loop, sharded=True, clips=hardware.kind != "simulated")
    options = {"replica_size": size, "deterministic": True}
    assert run(train, struck=True, workers=2 * size, **options) == run(train, struck=False, workers=size, **options)


def test_sharded_replicas_offload_to_the_cpu(run):
    train = partial(programs.loop, sharded=True, clips=False, offload_policy=CPUOffloadPolicy(pin_memory=False))
    options = {"replica_size": 1, "deterministic": True}
    assert run(train, struck=True, workers=2, **options) == run(train, struck=False, workers=1, **options)


def test_a_program_restarts(run, backend, root):
    train = partial(programs.program, backend != "gloo")
    found = run(train, struck=True, workers=2, mode="restart", checkpoint=root)
    assert found == run(train, struck=False, workers=2, mode="restart", checkpoint=f"{root}-undisturbed")


def test_a_pipeline_recovers(run, hardware, backend):
    """NCCL carries only the sums over a stage's replicas."""
    stages, workers = (2, 2) if backend == "gloo" else (2, 4) if hardware.count >= 4 else (1, 2)
    found = run(partial(programs.pipeline, stages), struck=True, workers=workers, deterministic=True)
    assert found == run(partial(programs.pipeline, 1), struck=False, workers=1, deterministic=True)
