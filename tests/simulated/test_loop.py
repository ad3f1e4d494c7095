"""The real loop on simulated GPUs and the stand-in for NCCL. Whatever happens, the weights are those of plain PyTorch.

`hang_timeout` stays longer than a test waits, unless the test is about it. So no job here is saved by that timeout.
"""

import functools
import os
import signal
import threading

import pytest
import torch
from torch import nn

import waypost
from tests.elastic import forked as worker
from tests.elastic.training import events_of, is_first, logged, wait_until
from waypost.checkpoint.device import health, nccl
from waypost.elastic.data_parallel import healing
from waypost.elastic.protocol.messages import HEAL, REDUCE, Vote
from waypost.elastic.worker import reduction
from waypost.elastic.worker.checkpoint_client import CheckpointClient
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.group import AbortableGroup

SAMPLES, BATCH, MICROBATCH = 48, 12, 2


@pytest.fixture(autouse=True)
def simulated(forked):
    forked.simulate_gpus(devices=8)


@pytest.fixture
def run(start):
    return lambda train, **options: start(train, **{"gpus": 1, "balance": False, **options}).result()


def build(device):
    torch.manual_seed(3)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    inputs = torch.randn(SAMPLES, 8).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    return model, optimizer, lambda rows: (model(inputs[rows]) - inputs[rows].sum(1, keepdim=True)).square().mean()


def assert_as_in_one_process(result, steps):
    model, optimizer, loss_of = build("cpu")
    for step in range(steps):
        optimizer.zero_grad()
        loss_of([(step * BATCH + at) % SAMPLES for at in range(BATCH)]).backward()
        optimizer.step()
    torch.testing.assert_close(result.value, model.state_dict(), rtol=0, atol=1e-5)
    assert [event["step"] for event in events_of(result, "step")] == list(range(steps))
    assert not events_of(result, "replica differs")


def after(owner, name, call):
    """In a worker: `call` gets the arguments of each call of that function, once it has returned."""
    real = getattr(owner, name)

    def wrapped(*arguments, **keywords):
        value = real(*arguments, **keywords)
        call(*arguments)
        return value

    setattr(owner, name, wrapped)


def before(owner, name, call):
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: (call(*arguments), real(*arguments, **keywords))[1])


def trainer(steps, folder, faults=(), prepare=lambda job: None):
    """Each fault is a step, a moment, a rank and what to do there. It strikes once."""

    def train(job):
        from tests.simulated import nccl as stand_in

        here = {}

        def reach(moment):
            for at, (*where, strike) in enumerate(faults):
                if where == [here["step"], moment, here["rank"]] and is_first(folder, at):
                    job.log("struck", worker=job.worker)
                    strike()

        def begin_call(group, tensor, _):
            if tensor.is_cuda:
                reach({HEAL: "healing", REDUCE: "reducing"}.get(job._client.phase, "overlapping"))

        def create(*_):
            job.log("connecting", old=sum(one.holds_memory for one in stand_in.communicators if one.queued))

        def note_open(checkpoints, _):
            here["was open"] = checkpoints._engine is not None

        reduction.BUCKET_BYTES = reduction._FIRST_BUCKET_BYTES = 128
        healing.DEVICE_CHUNK_BYTES = 2048
        before(AbortableGroup, "__init__", lambda *given: here.update(step=given[2].step, rank=given[2].position.rank))
        before(nccl, "create", create)
        before(nccl, "warm_up", lambda *_: reach("connecting"))
        after(AbortableGroup, "start", begin_call)
        before(CheckpointClient, "open", note_open)
        before(CheckpointClient, "save", lambda *_: job.log("saving", is_open=here["was open"]))
        after(ControllerClient, "send", lambda _, message: isinstance(message, Vote) and reach("voted"))
        model, optimizer, loss_of = build("cuda")
        model[4].weight.register_hook(lambda _: reach("in backward"))
        prepare(job)
        # Each rank writes something else into its buffers, and a commit gives all of them rank 0's.
        marks = nn.BatchNorm1d(2, affine=False, device="cuda")
        job.track(model=model, optimizer=optimizer, marks=marks)
        for step in job.steps(steps, samples=SAMPLES, global_batch=BATCH, microbatch=MICROBATCH, shuffle=False):
            here["step"] = step.number
            with step:
                optimizer.zero_grad()
                for rows in step.microbatches():
                    marks.running_mean.add_(0.5 * job.rank)
                    marks.num_batches_tracked.fill_(step.number + 100 * job.rank)
                    loss_of(rows).backward()
                    # As a timer would. It waits behind a dead peer, where only another thread can help.
                    torch.cuda.synchronize()
                step.commit()
                optimizer.step()
                reach("committed")
        assert (marks.running_mean.tolist(), marks.num_batches_tracked.item()) == ([0, 0], steps - 1)
        made = len(stand_in.communicators)
        job.log("ended", device=job.device.index, contexts=sorted(worker.gpu.contexts), communicators=made)
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    return train


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def struck(result):
    return [fields["worker"] for fields in logged(result, "struck")]


def workers_of(result, kind):
    return [event["worker"] for event in events_of(result, kind)]


@pytest.mark.parametrize("deterministic", [False, True])
def test_peers_that_are_killed_at_any_moment_cost_no_step(run, tmp_path, deterministic):
    faults = [
        (1, "in backward", 1, kill),
        (1, "healing", 0, kill),
        (3, "reducing" if deterministic else "overlapping", 0, kill),
        (3, "healing", 2, kill),
        (5, "voted", 2, kill),
    ]
    options = {"workers": 3, "deterministic": deterministic, "max_failures": 0, "checkpoint": tmp_path / "root"}
    result = run(trainer(7, tmp_path, faults), save_every=2, **options)
    assert_as_in_one_process(result, 7)
    torch.testing.assert_close(waypost.load(tmp_path / "root")["model"], result.value, rtol=0, atol=0)
    assert workers_of(result, "worker lost") == struck(result) and len(struck(result)) == len(faults)
    assert {fields["old"] for fields in logged(result, "connecting")} == {0}
    assert logged(result, "saving")[0] == {"is_open": True}
    # No thread of a worker has touched another worker's GPU.
    ended = logged(result, "ended")
    assert all(one["contexts"] == [one["device"]] for one in ended) and len({one["device"] for one in ended}) == 3


@pytest.mark.parametrize("nonblocking", ["1", "0"])
def test_a_peer_that_is_killed_while_nccl_connects_is_not_waited_for(run, tmp_path, monkeypatch, nonblocking):
    monkeypatch.setenv(nccl.NONBLOCKING, nonblocking)
    monkeypatch.setenv("TORCH_NCCL_NONBLOCKING_TIMEOUT", "1000")
    result = run(trainer(2, tmp_path, [(0, "connecting", 1, kill)]), workers=2, heartbeat_timeout=4, max_failures=0)
    assert_as_in_one_process(result, 2)
    assert workers_of(result, "worker lost") == struck(result) != []


def test_a_loop_recovers_on_the_backend_of_torch_2_16(run, tmp_path):
    def prepare(job):
        torch.distributed.ProcessGroupNCCL = torch.distributed.ProcessGroupNCCL2

    faults = [(0, "connecting", 1, kill), (1, "in backward", 0, kill)]
    result = run(trainer(3, tmp_path, faults, prepare), workers=2, heartbeat_timeout=4, max_failures=0)
    assert_as_in_one_process(result, 3)
    assert workers_of(result, "worker lost") == struck(result) and len(struck(result)) == 2
    assert all(one["contexts"] == [one["device"]] for one in logged(result, "ended"))


def test_without_the_abort_from_the_links_thread_a_survivor_hangs(run, tmp_path):
    def take_it_out(job):
        def note_waiting(*_):
            if any(group.is_on_device for group in job._client.groups) and job._context.loop.number == 1:
                (tmp_path / "waiting").touch()

        ControllerClient.abort_nccl = lambda *_: None
        before(torch.cuda, "synchronize", note_waiting)

    def kill_once_awaited():
        """A survivor that hears of the loss before its collective never begins it."""
        wait_until((tmp_path / "waiting").exists)
        kill()

    with pytest.raises(waypost.JobError, match="all workers that had the job's state were lost") as caught:
        run(trainer(3, tmp_path, [(1, "in backward", 1, kill_once_awaited)], take_it_out), workers=2, hang_timeout=2)
    (hung,) = events_of(caught.value, "hung")
    assert hung["worker"] not in struck(caught.value) and "in synchronize" in hung["stack"]


def test_a_frozen_peer_is_replaced(run, tmp_path):
    faults = [(1, "in backward", 0, lambda: os.kill(os.getpid(), signal.SIGSTOP))]
    result = run(trainer(3, tmp_path, faults), workers=2, heartbeat_timeout=4, max_failures=0)
    assert_as_in_one_process(result, 3)
    assert workers_of(result, "frozen") == struck(result) != []


@pytest.mark.parametrize("moment", ["overlapping", "connecting"])
def test_the_others_abort_nccl_and_go_on_without_a_frozen_peer_which_rejoins(run, tmp_path, monkeypatch, moment):
    def prepare(job):
        def wake_the_late_one(_, message):
            if isinstance(message, Vote) and message.step == 3 and job.world_size == 2:
                os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)
                wait_until(lambda: "worker back" in log.read_text())

        before(ControllerClient, "send", wake_the_late_one)

    def freeze():
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)

    worker.set_patience(monkeypatch, 5)
    log, faults = tmp_path / "events", [(0 if moment == "connecting" else 1, moment, 1, freeze)]
    options = {"balance": True, "heartbeat_timeout": 20, "events": log}
    result = run(trainer(6, tmp_path, faults, prepare), workers=3, max_failures=0, **options)
    assert_as_in_one_process(result, 6)
    assert {*struck(result)} <= {*workers_of(result, "worker back")} and not events_of(result, "worker lost")
    assert events_of(result, "step")[-1]["workers"] == 3


def die():
    worker.gpu.die()


def die_unnoticed():
    """The trainer makes no further call that could raise."""
    worker.gpu.die()
    threading.Event().wait()


def hang():
    worker.gpu.die(hang=True)


def test_a_worker_whose_gpu_dies_or_hangs_is_blamed_and_replaced(run, tmp_path):
    faults = [
        (1, "in backward", 0, die),
        (2, "committed", 1, die_unnoticed),
        (4, "overlapping", 0, die),
        (6, "overlapping", 1, hang),
    ]
    result = run(trainer(8, tmp_path, faults), workers=2, heartbeat_timeout=4, max_failures=len(faults))
    assert_as_in_one_process(result, 8)
    assert workers_of(result, "error") == struck(result) and len(struck(result)) == len(faults)
    *dead, hung = [event["error"] for event in events_of(result, "error")]
    assert all("illegal memory access" in error for error in dead) and "has run no kernel for 4.0 s" in hung
    assert not any(events_of(result, kind) for kind in ("frozen", "hung", "worker lost"))


def test_a_new_worker_whose_gpu_is_dead_is_set_aside_at_no_cost(run, tmp_path):
    def prepare(job):
        if job.worker == 2:
            die()
            torch.cuda.synchronize()

    result = run(trainer(3, tmp_path, [(1, "in backward", 1, kill)], prepare), workers=2, max_failures=0)
    assert_as_in_one_process(result, 3)
    assert workers_of(result, "worker set aside") == [2]


def test_a_survivor_that_waits_for_its_device_is_not_blamed_for_a_kernel_that_hangs_on_a_peer(run, tmp_path):
    faults = [(2, "in backward", 1, lambda: worker.gpu.launch(threading.Event().wait))]
    result = run(trainer(4, tmp_path, faults), workers=2, hang_timeout=2)
    assert_as_in_one_process(result, 4)
    assert workers_of(result, "hung") == struck(result) != []


def test_a_gpu_whose_probes_are_held_up_behind_a_slow_peer_is_kept(start, tmp_path):
    def share_one_queue(job):
        before(health.Probe, "send", lambda _: torch.cuda.synchronize())

    faults = [(1, "in backward", 1, lambda: wait_until((tmp_path / "go on").exists))]
    job = start(trainer(3, tmp_path, faults, share_one_queue), workers=2, gpus=1, heartbeat_timeout=4, max_failures=0)
    assert "does not answer during a collective" in job.wait_for("group broken")["why"]
    (tmp_path / "go on").touch()
    assert_as_in_one_process(result := job.result(), 3)
    assert len(events_of(result, "worker started")) == 2


def test_workers_that_share_a_gpu_use_gloo(run, tmp_path):
    result = run(trainer(4, tmp_path, [(2, "in backward", 0, kill)]), workers=2, gpus=0.5, compare_every=1)
    assert_as_in_one_process(result, 4)
    assert logged(result, "ended") == [{"device": 0, "contexts": [0], "communicators": 0}] * 2 and struck(result)


@pytest.mark.parametrize("phase", [HEAL, "step"])
def test_garbage_from_a_peers_abort_never_counts(run, tmp_path, phase):
    """Rank 0 aborts a collective, and tells nobody until the others have gone on with what that left them."""

    def spoil(job):
        def begin_call(group, tensor, begin):
            is_due = (
                tensor.is_cuda and group.rank == 0 and job._client.phase == phase and group.generation == generation
            )
            if not is_due or not is_first(tmp_path, "abort"):
                return real(group, tensor, begin)
            worker.gpu.launch((gate := threading.Event()).wait)
            calls = [real(group, tensor, begin)]
            group.abort_nccl()
            wait_until(lambda: group._nccl.is_aborted)
            gate.set()
            wait_until(lambda: len(list(tmp_path.glob("garbage *"))) == 2)
            return calls[0]

        def look(group, calls):
            if group.generation != generation:  # after the kill, one survivor's abort may leave another garbage too
                return
            if any((tensor == 77).all() for call in calls if call.after for tensor in call.work.result()):
                (tmp_path / f"garbage {job.worker}").touch()

        # One collective for each step and heal, so that the others get all the way through.
        reduction.BUCKET_BYTES = reduction._FIRST_BUCKET_BYTES = healing.DEVICE_CHUNK_BYTES = 1 << 20
        real, AbortableGroup.start = AbortableGroup.start, begin_call
        after(AbortableGroup, "finish", look)

    # In the second generation one of the others is a source and one a newcomer.
    faults, generation = ([(2, "in backward", 2, kill)], 2) if phase == HEAL else ([], 1)
    result = run(trainer(4, tmp_path, faults, spoil), workers=3, compare_every=1, max_failures=0)
    assert_as_in_one_process(result, 4)
    assert len(list(tmp_path.glob("garbage *"))) == 2
    assert len(events_of(result, "healed")) == 2 + len(faults)


class Doubled:
    """What it saves is not what it holds, so it must be loaded from the right values."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"double": 2 * self.value}

    def load_state_dict(self, state):
        self.value = state["double"] / 2


def varied_state(device, seed):
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    model = nn.Sequential(nn.Linear(700, 700), nn.Linear(700, 700)).to(device)
    model[1].weight = model[0].weight
    for parameter in model.parameters():
        parameter.data.copy_(draw(parameter.shape))
    return {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), torch.tensor(0.5 + seed, device=device), momentum=0.5),
        "transposed": draw(300, 500).to(device, torch.bfloat16).t(),
        "expanded": draw(5).to(device).expand(3, 5),
        "small": [draw(()).to(device), (draw(7) > 0).to(device), draw(0, 3).to(device), draw(9)],
        "doubled": Doubled(draw(11).to(device)),
    }


def on_host(state):
    optimizer = state["optimizer"]
    tensors = [*state["model"].parameters(), state["transposed"], state["expanded"], *state["small"]]
    tensors += [state["doubled"].value, optimizer.param_groups[0]["lr"]]
    return [tensor.detach().cpu() for tensor in tensors + [one["momentum_buffer"] for one in optimizer.state.values()]]


def take_a_step(state):
    for parameter in state["model"].parameters():
        parameter.grad = torch.ones_like(parameter)
    state["optimizer"].step()


def test_healing_and_comparing_replicas_copy_no_state_to_the_host(run):
    def train(job):
        healing.DEVICE_CHUNK_BYTES = 300_000
        job.track(**varied_state(job.device, job.worker))
        worker.gpu.copies.clear()
        for step in job.steps(3, samples=1, global_batch=1, microbatch=1):
            with step:
                job.state["optimizer"].zero_grad()
                list(step.microbatches())
                if (job.worker, step.number) == (0, 1):
                    kill()
                step.commit()
                take_a_step(job.state)
        copied = sum(copy.bytes for copy in worker.gpu.copies if copy.thread != "waypost-device-watch")
        return job.worker, copied, on_host(job.state)

    # The guard would copy step 0 to the host, to roll back to.
    result, state = run(train, workers=2, compare_every=1, guard=False), varied_state("cpu", 0)
    for _ in range(3):
        take_a_step(state)
    assert result.value[0] == 1 and not events_of(result, "replica differs")
    torch.testing.assert_close(result.value[2], on_host(state), rtol=0, atol=0)
    healed = [event["nbytes"] for event in events_of(result, "healed")]
    assert len(healed) == 2 and result.value[1] < min(healed) / 2
