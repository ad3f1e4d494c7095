"""Restart mode on the simulated device and the stand-in for NCCL, with real processes and signals."""

import contextlib
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import waypost
from tests.elastic import forked as workers
from tests.elastic.programs import batch_of, generation, model_and_optimizer, plain_losses
from tests.elastic.training import wait_until
from waypost.checkpoint import hooks
from waypost.errors import JobError

STEPS = 5
# It is never reached while the survivors come out by themselves.
NEVER = {"unblock_timeout": 600, "hang_timeout": 600}


@pytest.fixture(autouse=True)
def gpus(forked):
    forked.simulate_gpus(devices=4)


def program(disturb=lambda job, step, moment: None, *, ddp=False):
    """As it is written for torchrun. It returns every step's loss."""

    def train(job):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        disturb(job, None, "set-up")
        dist.init_process_group("nccl")
        try:
            return loop(job)
        finally:
            dist.destroy_process_group()

    def loop(job):
        model = model_and_optimizer()[0].cuda()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        forward = nn.parallel.DistributedDataParallel(model) if ddp else model
        state = {"model": model, "optimizer": optimizer, "losses": torch.zeros(STEPS, device="cuda")}
        with waypost.Checkpointer(job.checkpoint, state) as checkpointer:
            for step in range(checkpointer.restore().step, STEPS):
                inputs, targets = (part[job.rank :: job.world_size].cuda() for part in batch_of(step))
                optimizer.zero_grad()
                (loss := nn.functional.mse_loss(forward(inputs), targets)).backward()
                disturb(job, step, "reduce")
                for tensor in [loss := loss.detach(), *(() if ddp else (one.grad for one in model.parameters()))]:
                    dist.all_reduce(tensor)
                    tensor.div_(job.world_size)
                optimizer.step()
                state["losses"][step] = loss
                disturb(job, step, "read")
                loss.item()
                checkpointer.snapshot(step + 1, block=True)
        return state["losses"].tolist()

    return train


def once(rank, when, act):
    """A `disturb` for the first generation."""
    return lambda job, step, moment: act() if (generation(), job.rank, (step, moment)) == (1, rank, when) else None


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def assert_undisturbed(job, replaced):
    """The losses are those of plain torch in one process, and only the workers of these first ranks were replaced."""
    assert job.result().value == pytest.approx(plain_losses(STEPS), rel=1e-4)
    first, *_, last = (event["workers"] for event in job.events("formed"))
    assert [rank for rank, worker in enumerate(first) if worker not in last] == replaced


@pytest.mark.parametrize("ddp", [False, True])
def test_survivors_of_a_peer_killed_in_a_collective_keep_their_processes(restart, ddp):
    def disturb(job, step, moment):
        if (step, moment) == (3, "reduce"):
            from tests.simulated import nccl

            held = sum(one.holds_memory for one in nccl.communicators)
            job.log("gpu", device=str(job.device), contexts=sorted(workers.gpu.contexts), communicators=held)
            once(1, (3, "reduce"), die)(job, step, moment)

    job = restart(program(disturb, ddp=ddp), workers=3, gpus=1, **NEVER)
    assert_undisturbed(job, [1])
    assert not job.events("error")
    seen = [event["fields"] for event in job.events("user")][-3:]
    assert sorted(seen, key=lambda one: one["device"]) == [
        {"device": f"cuda:{index}", "contexts": [index], "communicators": 1} for index in range(3)
    ]


def test_without_the_abort_a_survivor_never_comes_out(restart):
    def disturb(job, step, moment):
        from waypost.checkpoint.device import nccl

        nccl.abort = lambda *_: None
        if (generation(), job.rank, step, moment) == (1, 1, 3, "reduce"):
            wait_until(lambda: os.path.exists(f"{job.checkpoint}.queued"))
            die()
        if (generation(), job.rank, step, moment) == (1, 0, 3, "reduce"):
            dist.all_reduce(total := torch.zeros(1, device="cuda"))
            open(f"{job.checkpoint}.queued", "w").close()
            total.item()

    job = restart(program(disturb), workers=2, gpus=1, unblock_timeout=2)
    assert_undisturbed(job, [0, 1])


@pytest.mark.parametrize("group", ["default", "subgroup"])
def test_a_peer_killed_while_communicators_are_made(restart, group):
    def disturb(job, step, moment):
        if (generation(), moment) == (1, "set-up"):
            from tests.simulated import nccl

            if job.rank == 2:
                nccl.ProcessGroupNCCL._connect = lambda _: die()
            if group == "default":
                dist.init_process_group("nccl", device_id=job.device)
            dist.all_reduce(torch.ones(1, device="cuda"), group=dist.new_group())

    job = restart(program(disturb), workers=3, gpus=1, **NEVER)
    assert_undisturbed(job, [2])
    assert not job.events("error")


def test_a_peer_killed_before_its_first_receive(restart):
    def train(job):
        if job.rank == 0:
            # The send must follow this stream's work, although another thread begins it.
            with torch.cuda.stream(torch.cuda.Stream()):
                for number in (1, 2):
                    dist.send(torch.zeros(1, device="cuda").add_(number), 1)
            dist.recv(total := torch.zeros(1, device="cuda"), 1)
            return total.item()
        if generation() == 1:
            dist.group.WORLD.get_group_store().wait(["send-0-1"])
            die()
        for part in (parts := [torch.zeros(1, device="cuda") for _ in range(2)]):
            dist.recv(part, 0)
        dist.send(10 * parts[0] + parts[1], 0)

    job = restart(train, workers=2, gpus=1, heartbeat_timeout=60, **NEVER)
    assert job.result().value == 12
    assert len(job.events("worker started")) == 3 and not job.events("error")


def test_a_worker_whose_gpu_dies_is_replaced(restart):
    job = restart(program(once(1, (3, "reduce"), lambda: workers.gpu.die())), workers=2, gpus=1, **NEVER)
    assert_undisturbed(job, [1])
    assert all("illegal memory access" in event["error"] for event in job.events("error"))


@pytest.mark.parametrize("gpus_each", [1, 0.5])
def test_a_gpu_that_hangs_is_found_by_its_probes(restart, gpus_each):
    hang = once(1, (3, "reduce"), lambda: workers.gpu.die(hang=True))
    job = restart(program(hang), workers=2, gpus=gpus_each, heartbeat_timeout=5, **NEVER)
    assert_undisturbed(job, [1])
    (found,) = job.events("gpu hung") + job.events("error")
    assert found["rank"] == 1 and "has run no kernel" in found["message"]


def test_a_lone_workers_gpu_that_hangs_is_found_by_its_probes(restart):
    hang = once(0, (3, "reduce"), lambda: workers.gpu.die(hang=True))
    job = restart(program(hang), gpus=1, heartbeat_timeout=5, **NEVER)
    assert_undisturbed(job, [0])
    assert ["has run no kernel" in event["error"] for event in job.events("error")] == [True]


def test_a_gpu_that_hangs_is_found_when_it_holds_up_the_probes_of_its_peers_too(restart):
    def disturb(job, step, moment):
        from waypost.checkpoint.device import health

        if (generation(), step, moment) == (1, 3, "reduce"):
            answered, over, is_sound = health.Probe.answered, hooks.registry.launcher.over, job.rank == 0
            health.Probe.answered = lambda probe: answered(probe) if is_sound and over.is_set() else 0
            if not is_sound:
                workers.gpu.launch(lambda: threading.Event().wait(), start=True)

    job = restart(program(disturb), workers=2, gpus=1, heartbeat_timeout=5, max_failures=1, **NEVER)
    assert_undisturbed(job, [1])
    assert len(job.events("group stuck")) == len(job.events("error")) == 1


def test_a_gpu_that_is_filled_in_a_patient_block_is_kept(restart):
    def train(job):
        from waypost.checkpoint.device import health

        answered = health.Probe.answered
        with job.patient():
            health.Probe.answered = lambda _: 0
            time.sleep(6)
            health.Probe.answered = answered
        return torch.ones(1, device="cuda").item()

    job = restart(train, gpus=0.5, heartbeat_timeout=4, max_failures=0, **NEVER)
    assert job.result().value == 1 and len(job.events("worker started")) == 1


def test_a_gpu_that_never_works_is_held_so_that_the_next_worker_gets_another(forked, restart, monkeypatch, tmp_path):
    monkeypatch.setattr(workers, "_main", main_with_a_bad_gpu)
    monkeypatch.setenv("BAD_GPU_FROM", str(tmp_path / "broken"))

    def break_for_good():
        (tmp_path / "broken").touch()
        workers.gpu.die()

    job = restart(program(once(1, (3, "reduce"), break_for_good)), workers=2, gpus=1, max_failures=1, **NEVER)
    assert_undisturbed(job, [1])
    assert len(job.events("worker set aside")) == 1


def main_with_a_bad_gpu(assignment, number, node, environment, *rest):
    from tests.simulated.cuda.state import gpu

    if assignment.device == "cuda:1" and os.path.exists(environment["BAD_GPU_FROM"]):
        gpu.die()
    workers._main(assignment, number, node, environment, *rest)


def test_an_error_is_not_hidden_behind_the_programs_destroy_process_group(restart):
    def divide(job, step, moment):
        return 1 / 0 if (job.rank, step, moment) == (1, 2, "reduce") else None

    job = restart(program(divide), workers=2, gpus=1, max_failures=1, **NEVER)
    with pytest.raises(JobError, match=r"(?s)ZeroDivisionError.*in divide"):
        job.result()
    assert [event["rank"] for event in job.events("error")] == [1, 1]
    assert len(job.events("worker started")) == 2
    saved = waypost.load(job.events("started")[0]["root"])["losses"].tolist()
    assert saved[:1] == pytest.approx(plain_losses(1), rel=1e-4) and saved[2:] == [0] * (STEPS - 2)


def test_an_exit_under_destroy_process_group_aborts_nothing(restart, tmp_path):
    def train(job):
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
        if job.rank == 0:
            wait_until((tmp_path / "destroyed").exists)
            return total.item()
        try:
            sys.exit(0)
        finally:
            dist.destroy_process_group()
            (tmp_path / "destroyed").touch()

    job = restart(train, workers=2, gpus=1, **NEVER)
    assert job.result().value == 2
    assert len(job.events("formed")) == 1


def test_a_program_can_exchange_equal_parts(restart):
    def train(job):
        received = torch.zeros(2, device="cuda")
        dist.all_to_all_single(received, torch.arange(2.0, device="cuda") + 10 * job.rank)
        return received.tolist()

    assert restart(train, workers=2, gpus=1, max_failures=0, **NEVER).result().value == [0, 10]


def test_workers_that_share_a_gpu_use_gloo(restart):
    def disturb(job, step, moment):
        if moment == "read":
            assert (dist.get_backend(), job.device) == ("gloo", torch.device("cuda:0"))
        once(0, (3, "reduce"), die)(job, step, moment)

    job = restart(program(disturb), workers=2, gpus=0.5, **NEVER)
    assert_undisturbed(job, [0])
    assert not job.events("error")


def test_a_program_that_chooses_another_workers_gpu_is_refused(restart):
    def train(job):
        torch.cuda.set_device(3)
        waypost.Checkpointer(job.checkpoint, {"weight": torch.ones(1)})

    with pytest.raises(JobError, match="has chosen cuda:3, but its GPU is cuda:0"):
        restart(train, gpus=1).result()


def test_the_watchdog_names_a_rank_that_hangs_on_the_host(restart):
    job = restart(program(once(1, (3, "reduce"), lambda: threading.Event().wait())), workers=2, gpus=1, hang_timeout=3)
    assert_undisturbed(job, [1])
    assert [event["rank"] for event in job.events("hung")] == [1]


def test_ranks_are_compared_only_in_what_they_do_together(restart, tmp_path):
    def train(job):
        pair, on_host = dist.new_group([0, 1]), dist.new_group(backend="gloo")
        if job.rank < 2:
            dist.all_reduce(torch.ones(1, device="cuda"), group=pair)
            dist.send(torch.ones(1), job.rank + 1, on_host)
        if job.rank > 0:
            dist.recv(torch.ones(1), job.rank - 1, on_host)
        if job.rank == 0:
            waypost.save(tmp_path / "aside", {"best": torch.ones(1)}, local=True)
        dist.barrier(on_host)
        job.log("counts", **hooks.registry.launcher.beat()["collectives"])

    job = restart(train, workers=3, gpus=1, heartbeat_timeout=60, **NEVER)
    job.result()
    counts = {}
    for event in job.events("user"):
        for name, count in event["fields"].items():
            counts.setdefault(name, []).append(count)
    assert all(len({*found}) == 1 for found in counts.values())
    # The subgroup, and each pair of neighbours.
    assert sorted(found for found in counts.values() if len(found) < 3) == [[1, 1], [1, 1], [2, 2]]


def test_the_heartbeat_names_the_call_in_which_the_program_waits_for_a_save(restart):
    def train(job):
        def waits_in():
            return hooks.registry.launcher.beat()["waits_in"]

        def hold_the_save(_):
            wait_until(lambda: waits_in() == "Checkpointer.close")
            job.log("seen")

        checkpointer = waypost.Checkpointer(job.checkpoint, {"weight": torch.ones(1)}, on_commit=hold_the_save)
        checkpointer.save(1)
        outside = waits_in()
        checkpointer.close()
        return outside

    job = restart(train, gpus=1, heartbeat_timeout=60, **NEVER)
    assert job.result().value == "" and len(job.events("user")) == 1


def test_the_watchdog_spares_a_rank_that_has_queued_less_than_one_whose_kernel_is_stuck(restart):
    def disturb(job, step, moment):
        if (generation(), step, moment) != (1, 3, "reduce"):
            return
        total = torch.zeros(1, device="cuda")
        if job.rank == 1:
            workers.gpu.launch(lambda: threading.Event().wait(), start=True)
        for _ in range(4 if job.rank == 1 else 1):
            dist.all_reduce(total)
        total.item()

    job = restart(program(disturb), workers=2, gpus=1, hang_timeout=3, heartbeat_timeout=5)
    assert_undisturbed(job, [1])
    assert job.events("group stuck") and not job.events("hung")
    assert "has not finished its work" in job.events("error")[0]["error"]


@pytest.mark.parametrize(("local", "is_reversed"), [(False, False), (True, False), (True, True)])
def test_what_an_abort_leaves_is_sealed_only_if_it_comes_before_the_disbanding(restart, tmp_path, local, is_reversed):
    """A save is queued behind a collective for which the last rank never comes.

    Ranks that save together are also stopped by the end of their store, so only a lone one shows the order's worth.
    """
    root, size = tmp_path / "root", 2 if local else 3

    def train(job):
        if generation() > 1:
            return
        savers = {"local": True} if local else {"group": dist.new_group([0, 1])}
        model = nn.Linear(64, 64, bias=False, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), 1)
        model.weight.grad = torch.ones_like(model.weight)
        nn.init.zeros_(model.weight)
        dist.all_reduce(model.weight.grad)
        optimizer.step()
        if job.rank == size - 1:
            wait_until(lambda: len([*tmp_path.glob("queued-*")]) == size - 1)
            die()
        with waypost.Checkpointer(root, {"model": model, "optimizer": optimizer}, **savers) as checkpointer:
            checkpointer.save(1).wait()
            dist.all_reduce(model.weight.grad)
            optimizer.step()
            save = checkpointer.save(2)
            let_the_save_end_after_the_abort(save)
            (tmp_path / f"queued-{job.rank}").touch()
            save.wait()

    def let_the_save_end_after_the_abort(save):
        """Whatever `revoke` does after its abort is held back until the save has come to its end."""
        call = hooks.registry.launcher
        end, disband = call._end, call.disbanded.set

        def slow_end():
            call.groups.abort_nccl()
            with contextlib.suppress(waypost.WaypostError):
                save.wait()
            disband()
            end()

        call._end = slow_end
        if is_reversed:
            call.disbanded.set = lambda: None

    restart(train, workers=size, gpus=1, heartbeat_timeout=60, **NEVER).result()
    with waypost.open(root) as saved:
        values = waypost.load(root)["model"]["weight"].unique().tolist()
        assert (saved.step, values) == ((2, [-size - 77]) if is_reversed else (1, [-size]))
