"""Restart mode when workers die, freeze, hang and fail."""

import functools
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import waypost
from tests.elastic.programs import batch_of, generation, model_and_optimizer, plain_losses, program, signalling
from waypost.errors import JobError

STEPS = 8


def assert_same_run(losses):
    assert losses == pytest.approx(plain_losses(len(losses)), rel=1e-4)


def assert_restored_from_nodes(job, *also):
    """After the first start, and never more than 2 steps back."""
    later = [event for event in job.events("restored") if event["level"]]
    assert later
    assert {level for event in later for level in event["bytes_by_level"]} <= {"memory", "peer", *also}
    assert all(event["step"] - event["to"] <= 2 for event in job.events("rolled back"))
    assert not job.events("error") + job.events("blocked")


@pytest.mark.parametrize(("layout", "size"), [("fsdp", 3), ("tp", 3), ("ddp", 3), ("fsdp x tp", 4)])
def test_survivors_keep_their_processes_through_kills(forked, restart, memory_left, tmp_path, layout, size):
    faults = [(1, 3, "forward"), (0, 5, "backward"), (2, 7, "snapshot"), (1, None, "restore")]
    faults = faults if layout == "fsdp" else faults[:1] if size == 4 else faults[:2]
    job = restart(program(layout, STEPS, signalling(tmp_path, *faults)), workers=size)
    losses = job.result().value
    assert len(losses) == STEPS
    assert_same_run(losses)
    assert_restored_from_nodes(job)
    assert len(job.events("worker lost")) == len(faults)
    assert len(job.events("worker started")) == size + len(faults)
    # The program only takes snapshots, and ending well has committed the last.
    assert waypost.open(tmp_path / "root").step == STEPS
    assert not memory_left()


@pytest.mark.parametrize(("layout", "sizes", "after"), [("fsdp", None, 3), ("tp", [2, 4], 2), ("ddp", None, 3)])
def test_a_lost_node_is_rebuilt_from_its_peers_at_the_new_size(forked, restart, tmp_path, layout, sizes, after):
    forked.nodes = dict.fromkeys("abcd", 1)
    job = restart(program(layout, STEPS, until=tmp_path / "go"), workers=(2, 4), sizes=sizes)
    job.wait_for("step", step=3, workers=4)
    forked.kill_node(job.wait_for("restored", rank=0)["node"])
    job.wait_for("step", workers=after)
    (tmp_path / "go").touch()
    assert_same_run(job.result().value)
    # The survivor for whom `sizes` has no place passes its part on by way of the root.
    assert_restored_from_nodes(job, *(["root"] if sizes else []))
    assert len(job.events("worker started")) == 4


def test_when_everyone_dies_the_nodes_memory_remains(forked, restart):
    def disturb(job, step, moment):
        if (generation(), step, moment) == (1, 5, "forward"):
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    job = restart(program("fsdp", STEPS, disturb), workers=2)
    assert_same_run(job.result().value)
    assert_restored_from_nodes(job)


@pytest.mark.parametrize("group", ["default", "subgroup"])
def test_a_death_in_the_rendezvous_wedges_nobody(forked, restart, group):
    def train(job):
        if generation() == 1:
            store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            die_once_the_others_connect(store) if job.rank == 1 else store.wait(["counted"])
        dist.init_process_group("gloo", **({"timeout": dist.default_pg_timeout} if group == "default" else {}))
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group())
        return total.item()

    def die_once_the_others_connect(store):
        known = store.num_keys() + 1
        store.set("counted", "")
        while store.num_keys() < known + 2:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    job = restart(train, workers=3)
    assert job.result().value == 3
    assert len(job.events("worker started")) == 4
    assert not job.events("blocked") + job.events("error")


def test_a_frozen_rank_is_replaced(forked, restart, tmp_path):
    frozen = signalling(tmp_path, (1, 4, "backward"), number=signal.SIGSTOP)
    job = restart(program("fsdp", STEPS, frozen), workers=2, heartbeat_timeout=3)
    assert_same_run(job.result().value)
    assert job.events("frozen")[0]["rank"] == 1
    assert_restored_from_nodes(job)


def test_a_long_evaluation_is_left_alone_and_a_hung_rank_is_named_with_its_stack(forked, restart):
    class Calling(torch.nn.Module):
        def forward(self, work):
            work()

    def wait_for_ever():
        threading.Event().wait()

    def disturb(job, step, moment):
        if (generation(), job.rank, step, moment) == (1, 0, 1, "between"):
            for _ in range(60):
                Calling()(lambda: time.sleep(0.1))
        if (generation(), job.rank, step, moment) == (1, 1, 4, "forward"):
            Calling()(wait_for_ever)

    job = restart(program("fsdp", STEPS, disturb), workers=3, hang_timeout=3)
    assert_same_run(job.result().value)
    hung = job.events("hung")[0]
    assert (hung["rank"], hung["phase"], hung["step"]) == (1, "step", 4)
    assert "wait_for_ever" in hung["stack"]


def test_a_rank_that_computes_is_interrupted_and_one_that_cannot_be_is_replaced(forked, restart, tmp_path):
    def disturb(job, step, moment):
        if (generation(), step, moment) != (1, 4, "forward"):
            return
        if job.rank == 2:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        (tmp_path / f"stuck-{job.rank}").touch()
        while job.rank:
            time.sleep(3600 if job.rank == 2 else 0.01)

    job = restart(program("ddp", STEPS, disturb), workers=3, spares=2, unblock_timeout=4)
    job.until(lambda: len(list(tmp_path.glob("stuck-*"))) == 3)
    killed, computing, blocked = job.wait_for("formed")["workers"]
    os.kill(job.pid_of(killed), signal.SIGKILL)
    assert_same_run(job.result().value)
    assert [event["worker"] for event in job.events("blocked")] == [blocked]
    assert computing in job.events("formed")[-1]["workers"]


def test_a_bug_that_repeats_stops_the_job_with_the_guilty_ranks_traceback(forked, restart, tmp_path):
    def divide(job, step, moment):
        if (job.rank, step, moment) == (1, 3, "forward"):
            return 1 / 0

    job = restart(program("fsdp", STEPS, divide), workers=3)
    with pytest.raises(JobError, match=r"(?s)at step 3: ZeroDivisionError.*3 times.*in divide"):
        job.result()
    assert [event["error"].partition(":")[0] for event in job.events("error")] == ["ZeroDivisionError"] * 3
    assert len(job.events("worker started")) == 3
    # The program only takes snapshots.
    assert_same_run([float(word) for word in waypost.load(tmp_path / "root")["losses"]["text"].split()])
    assert waypost.open(tmp_path / "root").step == 3


def count_sharded_models():
    return sum(type(found).__name__ == "FSDPSequential" for found in gc.get_objects())


def test_a_model_that_only_a_dead_autograd_graph_holds_is_freed_before_the_next_call(forked, restart):
    def train(job):
        if generation() > 1:
            return count_sharded_models()
        model, _ = model_and_optimizer("fsdp")
        cycle = [model(batch_of(0)[0]).sum()]
        cycle.append(cycle)
        dist.barrier()
        raise waypost.PeerError("as if a peer had gone")

    assert restart(train, workers=2).result().value == 0


def test_restarts_leave_no_thread_descriptor_or_model_behind(forked, restart, memory_left):
    def train(job):
        job.log("held", threads=len(os.listdir("/proc/self/task")), files=len(os.listdir("/proc/self/fd")))
        assert not count_sharded_models()
        return program("fsdp", 15, break_group)(job)

    def break_group(job, step, moment):
        if moment == "forward" and step == generation() <= 14:
            dist.barrier()
            if job.rank == step % 2:
                raise waypost.PeerError("as if a peer had gone")

    job = restart(train, workers=2)
    assert_same_run(job.result().value)
    held = [event["fields"] for event in job.events("user") if event["worker"] == 0]
    assert len(held) > 14
    assert not job.events("error")
    for what in ("threads", "files"):
        # The last call's may still be on their way out.
        assert min(one[what] for one in held[-5:]) <= max(one[what] for one in held[1:6]), held
    assert not memory_left()


def swapping_ranks(check):
    """Rank 0 dies after `check(job)`, so rank 1's process runs it again as rank 0, on a mesh of the same shape."""

    def train(job):
        value = check(job)
        dist.barrier()
        if (generation(), job.rank) == (1, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
        return value

    return train


@functools.cache
def lasting_thread():
    return ThreadPoolExecutor(1)


def test_no_thread_keeps_the_last_calls_mesh(forked, restart):
    """A GPU's backward pass runs on a thread that outlives the call, and has DTensor caches of its own."""

    def check(job):
        mesh = init_device_mesh("cpu", (2,))
        rows = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)], src_data_rank=None)
        doubled = lasting_thread().submit(torch.add, rows, rows).result()
        return doubled.device_mesh.get_coordinate()[0], doubled.full_tensor().tolist()

    assert restart(swapping_ranks(check), workers=2).result().value == (0, [0, 2, 4, 6])


def _sum_and_rank(rows):
    return (rows * 2).full_tensor() + dist.get_rank()


def test_a_compiled_graph_is_not_kept_for_the_next_call(forked, restart):
    def check(job):
        rows = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)], src_data_rank=None)
        return torch.compile(_sum_and_rank, backend="aot_eager", fullgraph=True)(rows).tolist()

    job = restart(swapping_ranks(check), workers=2)
    assert job.result().value == [0, 2, 4, 6]
    assert not job.events("error")
