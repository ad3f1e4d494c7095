"""`Checkpointer.steps` on real ranks: layouts, kills at every point of a rollback, and ranks that fail to check."""

import os
import shutil
import signal
from itertools import count

import pytest
import torch
from torch import nn

import waypost
from tests.checkpoint.faults import steps_in
from tests.checkpoint.guarded import Faults, build, events, guarded, plain, rows, train
from tests.checkpoint.node_stores import die, folders_of, run_until_killed
from tests.checkpoint.training import assert_same
from tests.elastic.forked import ForkedCluster
from tests.ranks import run_ranks, start_ranks
from waypost import elastic
from waypost.checkpoint.checkpointer import engine_of
from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.guarding import StepGuard
from waypost.recovery.guard import from_lineage
from waypost.universal_format.run_log import EpochWriter

BAD = range(8, 13)


def both(rank, url, layout):
    options = {"layout": layout, "dropout": 0}
    return guarded(url, 22, Faults({2, *BAD}, spoilt={17}), **options), plain(22, {2, *BAD, 16, 17}, **options)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_one_ranks_bad_data_is_skipped_and_rolled_back_on_all(run_root, layout):
    for found, expected in run_ranks(2, both, run_root.url, layout):
        assert_same(found, expected)
    # The second rollback is near the first, and so goes one step further back.
    assert [event["left_out"] for event in events(run_root.url, "rollback")] == [[8, 13], [16, 18]]


def norms(rank, url):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def tensor_parallel(model):
        parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "1": RowwiseParallel()})
        return model

    found = []
    for number, wrap in enumerate(
        [lambda model: model, nn.parallel.DistributedDataParallel, fully_shard, tensor_parallel]
    ):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3)))
        with waypost.Checkpointer(f"{url}/{number}", {"model": model}) as ckpt:
            for step in ckpt.steps(2):
                (loss := model(rows(0)).square().mean()).backward()
                ckpt.check(loss=loss, grad_norm=nn.utils.clip_grad_norm_(model.parameters(), 9) if step else None)
                model.zero_grad()
            found += from_lineage(engine_of(ckpt).lineage).norms
    return found


def test_the_norm_is_the_whole_models_in_every_layout_whether_given_or_measured(tmp_path):
    first, second = run_ranks(2, norms, tmp_path)
    assert first == second == pytest.approx([first[0]] * 8)


def stages(rank, url, left_out):
    """Only the last stage has a loss, and only the first one's gradient is bad at step 6."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    torch.manual_seed(rank)
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    schedule = ScheduleGPipe(PipelineStage(layer, rank, 2, torch.device("cpu")), 2, loss_fn=nn.functional.mse_loss)
    state = {"model": nn.ModuleDict({f"layer{rank}": layer}), "optimizer": optimizer}
    with waypost.Checkpointer(url, state) as ckpt:
        for step in ckpt.steps(16, guard=not left_out):
            if step in left_out:
                continue
            x, losses = rows(step) + (torch.nan if step in BAD else 0), []
            schedule.step(target=x, losses=losses) if rank else schedule.step(x)
            layer.bias.grad[0] += torch.nan if (rank, step) == (0, 6) else 0
            if ckpt.check(loss=losses):
                optimizer.step()
            optimizer.zero_grad()
    return layer.state_dict()


def both_pipelines(rank, url):
    return stages(rank, url, ()), stages(rank, f"{url}-plain", {6, *BAD})


def test_pipeline_stages_get_one_verdict(run_root):
    for found, expected in run_ranks(2, both_pipelines, run_root.url):
        assert_same(found, expected)


def forgets_to_check(rank, url):
    with waypost.Checkpointer(url, {}) as ckpt:
        for _ in ckpt.steps(1):
            if rank:
                return ckpt.wait() or signal.pause()
            engine_of(ckpt).options.timeout = 0.2
            with pytest.raises(waypost.DeadlineError, match="not all ranks have called check"):
                ckpt.check(loss=1.0)
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_verdict_has_a_deadline(run_root):
    with start_ranks(2, forgets_to_check, run_root.url) as ranks:
        assert ranks.outcomes(ranks=[0])[0].exit_code == -signal.SIGKILL


def die_in_rollback(point):
    """SIGKILL this rank at the `point`-th of these since a rollback began: a round, and either side of its record."""
    points, began = count(), []

    def after(kind, name, action):
        real = getattr(kind, name)
        setattr(kind, name, lambda *args, **kwargs: action(lambda: real(*args, **kwargs)))

    def pass_point(call=lambda: None):
        if began and next(points) == point:
            os.kill(os.getpid(), signal.SIGKILL)
        return call()

    after(StepGuard, "roll_back", lambda call: began.append(True) or call())
    after(Coordinator, "gather_decide", pass_point)
    after(EpochWriter, "branch", lambda call: (pass_point(call), pass_point())[0])


class Killing(Faults):
    """The loader's batch is poisoned. The step's number only says when to die."""

    dies_at = None

    def after_update(self, step, state):
        super().after_update(step, state)
        if step == self.dies_at and len(self.seen) > 1:
            os.kill(os.getpid(), signal.SIGKILL)


def run_until(rank, url, point, step, options):
    faults = Killing(spoilt={16})
    if rank == 0:
        faults.dies_at = step
        die_in_rollback(point)
    data = torch.cat([poisoned(number) for number in range(30)])
    loader = waypost.DataLoader(data, global_batch=8, shuffle=False)
    with waypost.Checkpointer(url, build("ddp") | {"data": loader}, keep=1, **options) as ckpt:
        return train(ckpt, 20, faults, batch=loader.endless().__next__, save_every=3)


def poisoned(number):
    return rows(number).index_fill(0, torch.tensor(7), torch.nan) if number in BAD else rows(number)


def control(rank):
    return plain(20, {*BAD, 15, 16}, "ddp")


def is_killed(url, point=None, step=None, **options):
    with start_ranks(2, run_until, url, point, step, options) as ranks:
        (first,) = ranks.outcomes(ranks=[0])
    assert first.returned or first.exit_code == -signal.SIGKILL, first.describe()
    return not first.returned


@pytest.mark.parametrize("memory", [True, False])
def test_a_run_that_is_killed_at_each_point_of_its_rollbacks_ends_on_the_same_bits(run_root, memory):
    """Each start gets one point further into the rollback, and then the kills fall on the steps that follow it."""
    for point in range(1, 12):
        assert is_killed(run_root.url, point, memory=memory)
    for step in (13, 16):
        is_killed(run_root.url, step=step, memory=memory)
    for found, expected in zip(
        run_ranks(2, run_until, run_root.url, None, None, {"memory": memory}), run_ranks(2, control), strict=True
    ):
        assert_same(found, expected)
    assert steps_in(run_root) == [20]


def drifts(rank, url, folder, dies_at):
    """The loss follows a weight that steps 20 to 35 push away. Each rank is a node with a memory of its own."""
    weight, most = torch.zeros(()), 0
    options = {"keep": 1, "node": rank, "staging_dir": folder / str(rank)}
    with waypost.Checkpointer(url, {"weight": waypost.PerRank(weight)}, **options) as ckpt:
        for step in ckpt.steps(44, save_every=None if dies_at else 4):
            ckpt.check(loss=1 + weight)
            weight += 5 if 20 <= step < 36 else 2**-20
            if step % 8 == 0 or step == dies_at:
                ckpt.wait()
                most = max(most, len(folders_of(url, staging_dir=folder / str(rank))))
            if step == dies_at:
                die()
    return weight.item(), most


def test_an_aged_state_outlives_kills_and_a_lost_node_and_the_memory_is_bounded(run_root, tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
    for dies_at in (14, 28):
        run_until_killed(2, drifts, run_root.url, tmp_path, dies_at)
    shutil.rmtree(next((tmp_path / "1").iterdir()))
    found = run_ranks(2, drifts, run_root.url, tmp_path, None)
    rollback, *_ = events(run_root.url, "rollback")
    assert (rollback["cause"], rollback["left_out"][0]) == ("diverged", 20)
    left_out = {step for event in events(run_root.url, "rollback") for step in range(*event["left_out"])}
    expected = sum(5 if 20 <= step < 36 else 2**-20 for step in range(44) if step not in left_out)
    assert [weight for weight, _ in found] == [pytest.approx(expected)] * 2
    assert max(most for _, most in found) <= 8
    assert steps_in(run_root) == [44]
    assert [folders_of(run_root.url, staging_dir=tmp_path / str(rank)) for rank in range(2)] == [[], []]


def test_in_restart_mode_a_divergence_ends_the_job_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WAYPOST_HOME", str(tmp_path / "home"))
    ForkedCluster(monkeypatch)

    def program(job):
        with open(tmp_path / "calls", "a") as calls:
            calls.write("x")
        guarded(job.checkpoint, 99, Faults(range(3, 99)), layout="ddp", guard=waypost.Guard(max_rollbacks=0))

    with pytest.raises(waypost.JobError, match="has diverged at step 3"):
        elastic.run(program, mode="restart", workers=2, checkpoint=tmp_path / "run")
    assert (tmp_path / "calls").read_text() == "xx"
