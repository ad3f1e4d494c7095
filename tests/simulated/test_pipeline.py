"""Pipelines whose workers have simulated GPUs, against the same training in one process on the CPU."""

import os
import signal
import threading
import time
from functools import partial

import pytest
import torch

import waypost
from tests.elastic import forked as workers
from tests.elastic.pipeline.faults import both, culprit, faulty, leaving_out, spoiling
from tests.elastic.pipeline.model import Block, Embed, Head, Plain, Setup, killing, seeded, trainer
from tests.elastic.training import assert_identical, events_of, is_first, logged
from waypost import elastic
from waypost.checkpoint.device import streams
from waypost.elastic.pipeline import connections
from waypost.elastic.pipeline.layers import LocalLayers
from waypost.elastic.protocol.messages import REDUCE
from waypost.elastic.worker import reduction
from waypost.elastic.worker.group import AbortableGroup

# Tensors straddle chunks of this size at odd bytes.
CHUNK_BYTES = 50_001
# An activation is larger, and a microbatch's tokens are smaller.
LARGE_BYTES = 700


class Wide(Setup):
    """A block's matrices are larger than a chunk, and than what a snapshot copies on the device at once."""

    def factories(self):
        makers = [Embed, *[partial(Block, self.is_noisy, 1200)] * self.blocks, Head]
        return [partial(seeded, number, make) for number, make in enumerate(makers)]


TIED = Wide(2, is_tied=True)


@pytest.fixture
def run(forked):
    """`elastic.run` on simulated GPUs. Each worker that lasts logs how it has used its own."""
    forked.simulate_gpus(devices=8)

    def run(train, gpus=1, prepare=lambda job: None, **options):
        def train_and_report(job):
            gpu, build = workers.gpu, LocalLayers.module
            connections.CHUNK_BYTES, reduction.BUCKET_BYTES, reduction._FIRST_BUCKET_BYTES = CHUNK_BYTES, 100_000, 100

            def build_unseen(layers, layer):
                """`Module.to` puts a factory's first weights on the device."""
                before = len(gpu.copies)
                module = build(layers, layer)
                gpu.copies[before:] = [copy for copy in gpu.copies[before:] if copy.thread != "MainThread"]
                return module

            LocalLayers.module = build_unseen
            prepare(job)
            value = train(job)
            job.log("gpu", **usage_of(gpu, job))
            return value

        return elastic.run(train_and_report, gpus=gpus, **options)

    return run


def usage_of(gpu, job):
    from tests.simulated import nccl

    large, trainers = [copy for copy in gpu.copies if copy.bytes >= LARGE_BYTES], torch.cuda.current_stream()
    wrong = [copy for copy in large if not copy.pinned or copy.stream == trainers or copy.thread == "MainThread"]
    return {
        "large": sum(copy.bytes for copy in large),
        "wrong": [*map(repr, wrong)],
        "pinned": gpu.pinned_bytes,
        "other_contexts": sorted(gpu.contexts - {job.device.index}),
        "collectives": sorted(communicator.completed for communicator in nccl.communicators),
    }


def trained(setup, steps):
    plain = Plain(setup)
    for step in range(steps):
        plain.backward(step), plain.update()
    return plain


def assert_trained_as(plain, result):
    weights = {name: torch.from_numpy(array) for name, array in result.value[0].items()}
    torch.testing.assert_close(weights, plain.model.state_dict(), rtol=1e-3, atol=2e-4)
    assert result.value[1] == pytest.approx(plain.evaluate(), rel=1e-4)
    assert not [seen for seen in logged(result, "gpu") if seen["other_contexts"]]


def assert_copies_are_pinned_and_aside(result):
    for seen in logged(result, "gpu"):
        assert seen["large"] and not seen["wrong"]


@pytest.mark.parametrize("gpus", [1, 0.5])
def test_replicas_and_ties_train_and_evaluate_as_one_process_through_a_few_pinned_buffers(run, gpus):
    def prepare(job):
        """Then all of a worker's peers take turns."""
        connections.MAX_COPIERS = 1

    result = run(trainer(3, TIED, stages=2), gpus, prepare, workers=4, compare_every=None)
    assert_trained_as(trained(TIED, 3), result)
    assert_copies_are_pinned_and_aside(result)
    for seen in logged(result, "gpu"):
        assert len(seen["collectives"]) == (2 if gpus == 1 else 0)
        # The device's health check pins a few bytes too.
        assert seen["pinned"] < 4 * CHUNK_BYTES + 1000


def test_over_nccl_no_gradient_of_a_replica_comes_to_the_host(run):
    def count(job, pipe, step, moment):
        if moment == "start":
            workers.gpu.copies.clear()
        if moment == "between" and step.number:  # the first takes the guard's snapshot
            job.log("step", largest=max(copy.bytes for copy in workers.gpu.copies))

    result = run(trainer(3, TIED, count, stages=1), workers=2, compare_every=None)
    assert_trained_as(trained(TIED, 3), result)
    assert [seen["largest"] < LARGE_BYTES for seen in logged(result, "step")] == [True] * 4


def test_the_bits_are_the_same_on_any_layout_and_across_a_checkpoint(run, tmp_path):
    setup, options = Wide(2, is_tied=True, is_noisy=True), {"deterministic": True, "checkpoint": tmp_path / "root"}
    alone = run(trainer(4, setup), deterministic=True)
    first = run(trainer(2, setup, stages=2), workers=4, **options)
    saved = waypost.load(tmp_path / "root")["model"]
    assert_identical({name: tensor.numpy() for name, tensor in saved.items()}, first.value[0])
    resumed = run(trainer(4, setup, stages=1), gpus=0.5, workers=3, **options)
    assert [event["step"] for event in events_of(resumed, "step")] == [2, 3]
    assert_identical(resumed.value[0], alone.value[0])
    assert not [seen for result in (first, resumed) for seen in logged(result, "gpu") if seen["other_contexts"]]


@pytest.mark.parametrize(("number", "deterministic"), [(signal.SIGKILL, False), (signal.SIGSTOP, True)])
def test_a_worker_that_is_lost_during_a_sum_holds_nobody_and_leaves_no_garbage(run, tmp_path, number, deterministic):
    def prepare(job):
        def start(group, *arguments):
            is_due = job._client.phase == REDUCE and job._context.loop.number == 1 and job.rank == 1
            if is_due and is_first(tmp_path, "sum"):
                os.kill(os.getpid(), number)
            return real(group, *arguments)

        real, AbortableGroup.start = AbortableGroup.start, start

    options = {"deterministic": deterministic, "heartbeat_timeout": 5, "compare_every": None}
    result = run(trainer(3, TIED, stages=2), prepare=prepare, workers=3, **options)
    assert_trained_as(trained(TIED, 3), result)
    assert len(events_of(result, "worker lost") + events_of(result, "frozen")) == 1
    assert [event["step"] for event in events_of(result, "step")] == [0, 1, 2]


def test_under_checkfree_plus_the_copies_of_the_ends_get_their_gradients_over_nccl(run, tmp_path):
    setup, embeddings = Setup(3, is_tied=True), tmp_path / "embeddings"
    embeddings.mkdir()

    def look(job, pipe, step, moment):
        if (step.number, moment) == (1, "between"):
            torch.save(job._context.loop.layers.modules[0].table.weight.detach().cpu(), embeddings / str(job.rank))

    result = run(trainer(2, setup, look, stages=3), workers=3, recovery="checkfree+")
    copies = [torch.load(path).numpy() for path in embeddings.iterdir()]
    assert [copy.tobytes() for copy in copies] == [result.value[0]["0.table.weight"].tobytes()] * 3
    assert (copies[0] != Plain(setup).model[0].table.weight.detach().numpy()).any()
    assert all(len(seen["collectives"]) == 1 for seen in logged(result, "gpu"))


@pytest.mark.parametrize("count", [2, 3])
def test_a_faulty_gpu_is_found_and_a_rollback_follows_with_no_two_stages_on_one_gpu(run, tmp_path, count):
    def note(job, pipe, step, moment):
        if (step.number, moment) == (1, "backward") and job.worker == culprit(tmp_path):
            job.log("held", extra=sorted(pipe._layers.modules.keys() - pipe.layers.keys()))

    disturb = both(faulty(tmp_path, 1, "backward", at=1, lasts=True), spoiling(3), note)
    result = run(trainer(5, TIED, disturb, stages=2), workers=count)
    assert {event["worker"] for event in events_of(result, "worker at fault")} == {culprit(tmp_path)}
    torch.testing.assert_close(result.value[0], leaving_out(5, TIED, {3}), rtol=1e-3, atol=2e-4)
    assert {len(seen["extra"]) for seen in logged(result, "held")} == {0}


def test_a_lost_stage_comes_back_from_its_snapshot(run, tmp_path):
    train = trainer(4, TIED, killing(tmp_path, (3, "forward", [0])), stages=2)
    result = run(train, workers=2, recovery="exact", compare_every=None)
    assert [event["to"] for event in events_of(result, "rolled back")] == [2]
    assert_trained_as(trained(TIED, 4), result)
    assert_copies_are_pinned_and_aside(result)


def test_a_lost_stage_is_averaged_from_its_neighbours(run, tmp_path):
    setup = Wide(3, max_norm=None)
    result = run(trainer(3, setup, killing(tmp_path, (2, "start", [1])), stages=3), workers=3, recovery="checkfree")
    (event,) = events_of(result, "recovered")
    plain = trained(setup, 1)
    plain.backward(1)
    left, lost, right = plain.model[1:4]
    grads = [[p.grad.flatten() for p in side.parameters() if p.grad is not None] for side in (left, right)]
    a, b = (torch.cat(side).norm() for side in grads)
    plain.update()
    with torch.no_grad():
        for mean, one, other in zip(lost.parameters(), left.parameters(), right.parameters(), strict=True):
            mean.copy_((a * one + b * other) / (a + b))
    assert event["layers"] == [2] and event["loss_after"] == pytest.approx(plain.backward(2), rel=1e-4)


def test_a_write_before_the_commit_does_not_tear_a_snapshot(run):
    """The weights are put aside and back through `.data`, as an EMA is evaluated, while the copy is being made."""

    def prepare(job):
        def copy_out(*arguments):
            if job.worker == 0 and job._context.loop.number == 2:
                job.may_copy.wait()
                real(*arguments)
                job.has_copied.set()
            else:
                real(*arguments)

        job.may_copy, job.has_copied = threading.Event(), threading.Event()
        real, connections.CopierPool.copy_out = connections.CopierPool.copy_out, copy_out

    def swap(job, pipe, step, moment):
        if (step.number, moment, job.worker) == (2, "start", 0):
            weight = next(layer for layer in pipe.layers.values() if isinstance(layer, Block)).up.weight.data
            kept = weight.clone()
            weight.zero_()
            torch.cuda.synchronize()
            job.may_copy.set()
            job.has_copied.wait()
            weight.copy_(kept)
        if (step.number, moment, job.worker) == (3, "start", 0):
            os.kill(os.getpid(), signal.SIGKILL)

    result = run(trainer(4, TIED, swap, stages=2), prepare=prepare, workers=2, recovery="exact")
    assert [event["to"] for event in events_of(result, "rolled back")] == [2]
    assert_trained_as(trained(TIED, 4), result)


@pytest.mark.parametrize("hang", [False, True])
def test_a_dead_gpu_is_a_lost_worker(run, tmp_path, hang):
    def die(job, pipe, step, moment):
        if (step.number, moment, job.rank) == (2, "forward", 0) and is_first(tmp_path, "die"):
            workers.gpu.die(hang=hang)

    options = {"heartbeat_timeout": 5, "hang_timeout": 600, "recovery": "exact", "checkpoint": tmp_path / "root"}
    result = run(trainer(3, TIED, die, stages=2), workers=3, **options)
    assert_trained_as(trained(TIED, 3), result)
    assert len(events_of(result, "layout")) == 2 and not events_of(result, "hung")
    assert ("run no kernel" if hang else "illegal memory access") in events_of(result, "error")[0]["message"]


class Mixed(torch.nn.Linear):
    """It passes on tensors of every awkward kind, and checks those that it is given."""

    def forward(self, hidden, *extras):
        values = torch.arange(30_000, device=hidden.device)
        wave = torch.complex(values[:5].float(), values[5:10].float())
        made = [values % 3 > 0, values.view(100, 300).t(), torch.arange(7), values[:0], values[9], wave.conj()]
        made += [values[4::5][:1], values[:3].expand(2, 3), values.bfloat16()]
        for given, expected in zip(extras, made, strict=bool(extras)):
            assert (given.device, given.dtype) == (expected.device, expected.dtype) and torch.equal(given, expected)
        return super().forward(hidden), *made


def test_tensors_of_any_kind_arrive_as_they_left_and_those_on_the_cpu_stay_there(run):
    def train(job):
        def loss(output, target):
            return output[0].sum()

        pipe = job.pipeline([partial(Mixed, 2, 2)] * 2, loss=loss, optimizer=torch.optim.SGD, stages=2)
        for step in job.steps(1, samples=2, global_batch=2, microbatch=1):
            with step:
                pipe.forward_backward(step, lambda indices: (torch.ones(1, 2), None))
                step.commit()

    result = run(train, workers=2, compare_every=None)
    assert events_of(result, "step") and not events_of(result, "error")
    assert_copies_are_pinned_and_aside(result)


def test_a_gpu_with_no_room_for_what_arrives_raises_in_the_program(run):
    def prepare(job):
        def upload(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        if job.worker == 1:
            connections.PinnedCopier.upload = upload

    result = run(trainer(1, Setup(2), stages=2), prepare=prepare, workers=2, hang_timeout=600)
    (error,) = events_of(result, "error")
    assert "OutOfMemoryError" in error["message"] and "forward_backward" in error["traceback"]
    assert_trained_as(trained(Setup(2), 1), result)


def test_without_the_event_a_stage_sends_what_its_gpu_has_not_yet_computed(run):
    class InPlace(Block):
        """The simulation finishes an operation that makes a new tensor, and puts off one that writes in place."""

        def forward(self, *arguments):
            hidden, mask, options = super().forward(*arguments)
            return hidden.mul_(3), mask, options

    class Late(Setup):
        def factories(self):
            return [partial(seeded, number, make) for number, make in enumerate([Embed, InPlace, InPlace, Head])]

    def prepare(job):
        def put_and_wait(outbox, *arguments):
            """Otherwise the next microbatch may make the GPU catch up before the copy."""
            put(outbox, *arguments)
            while outbox.needs_device:
                time.sleep(0.001)

        put, connections.Outbox.put, streams.wait_on_stream = connections.Outbox.put, put_and_wait, lambda marks: None

    # The guard's norm of what a stage sends is a new tensor, so it would make the simulation catch up.
    setup, options = Late(2), {"workers": 2, "guard": False}
    assert_trained_as(trained(setup, 1), run(trainer(1, setup, stages=2), **options))
    unordered = run(trainer(1, setup, stages=2), prepare=prepare, snapshot_every=None, **options)
    assert events_of(unordered, "step")[0]["metrics"]["loss"] != pytest.approx(Plain(setup).backward(0), rel=1e-2)
