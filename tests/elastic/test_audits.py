"""Audits on real workers: a wrong one is named before it trains on, and a healthy job trains as without them."""

import random
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

import waypost
from tests.elastic import training
from tests.elastic.pipeline import model as layers
from tests.elastic.pipeline.model import Setup, starting_together
from tests.elastic.replicas import model as sharded
from tests.elastic.training import assert_identical, events_of, signalling
from waypost import elastic

STEPS, GUARD = 7, waypost.Guard(audit_every=3)


def flip(grad):
    """The lowest bit of one element."""
    flipped = grad.clone()
    getattr(flipped, "_local_tensor", flipped).view(-1)[:1].view(torch.int32).bitwise_xor_(1)
    return flipped


def faulty(train, workers, since=0, fault=flip):
    """From that step on, these workers' devices get the gradient of every linear layer's bias wrong."""

    def train_on_faulty_device(job):
        steps, numbers = job.steps, [0]

        def noting_steps(*arguments, **options):
            for step in steps(*arguments, **options):
                numbers.append(step.number)
                yield step

        def spoil(module, *_):
            is_target = isinstance(module, nn.Linear) and module.out_features in (7, 12, 24, 32)
            if is_target and module.bias.requires_grad and not hasattr(module.bias, "is_spoilt"):
                module.bias.is_spoilt = True
                module.bias.register_hook(lambda grad: fault(grad) if numbers[-1] >= since else None)

        if job.worker in workers:
            job.steps = noting_steps
            nn.modules.module.register_module_forward_hook(spoil)
        return train(job)

    return train_on_faulty_device


def named(result):
    return [(event["worker"], event["step"]) for event in events_of(result, "worker at fault")]


def assert_all_passed(result, workers, steps=(0, 3, 6)):
    assert [(e["step"], e["exact"], e["passes"]) for e in events_of(result, "audit")] == [
        (s, workers, 1) for s in steps
    ]
    assert not named(result) and not events_of(result, "audit failed") and not events_of(result, "aborted")


def metrics_of(result):
    return [event["metrics"] for event in events_of(result, "step")]


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_healthy_loop_passes_and_ends_on_the_same_bits(forked, deterministic):
    options = {"workers": 3, "deterministic": deterministic, "balance": False}
    audited, plain = (elastic.run(training.trainer(STEPS), guard=guard, **options) for guard in (GUARD, True))
    assert_all_passed(audited, 3)
    assert_identical(audited.value, plain.value)
    assert metrics_of(audited) == metrics_of(plain) and not events_of(plain, "audit")


def test_a_flipped_bit_is_named_at_the_next_audit_and_its_node_is_kept_out(forked):
    forked.nodes = {"a": 2, "b": 2, "c": 2}
    result = elastic.run(faulty(training.trainer(STEPS), {1}, since=2), workers=3, guard=GUARD)
    [failed], [excluded] = events_of(result, "audit failed"), events_of(result, "node excluded")
    assert named(result) == [(1, 3)] and excluded["node"] == failed["node"]
    assert (failed["worker"], failed["since"], failed["passes"]) == (1, 0, 13)
    assert "Steps 0 to 2 are in doubt" in failed["message"] and "no rollback" in failed["message"]
    assert events_of(result, "formed")[-1]["workers"] == [0, 2, 3]
    assert events_of(result, "worker started")[-1]["node"] != failed["node"]


def test_a_large_error_calls_for_a_rollback_to_the_last_audit(forked):
    train = faulty(training.trainer(STEPS), {0}, since=6, fault=lambda grad: grad + 0.2)
    result = elastic.run(train, workers=3, guard=GUARD, deterministic=True)
    [failed] = events_of(result, "audit failed")
    assert named(result) == [(0, 6)] and "give resume_step= a saved step of at most 3" in failed["message"]
    # The audit came before the first step that the worker would have spoilt.
    assert_identical(result.value, elastic.run(training.trainer(STEPS), deterministic=True).value)


def test_a_spare_breaks_the_tie_of_two(forked, tmp_path):
    def wait_for_spare(job, step, moment):
        training.wait_until(lambda: (tmp_path / "log").read_text().count('"worker ready"') >= 3)

    train = faulty(training.trainer(4, wait_for_spare), {0}, since=3)
    result = elastic.run(train, workers=2, spares=1, guard=GUARD, deterministic=True, events=tmp_path / "log")
    assert named(result) == [(0, 3)] and {event["workers"] for event in events_of(result, "step")} == {2}
    assert_identical(result.value, elastic.run(training.trainer(4), deterministic=True).value)


def test_a_tie_of_two_is_reported_and_evicts_neither(forked):
    result = elastic.run(faulty(training.trainer(2), {1}), workers=2, guard=GUARD)
    [failed] = events_of(result, "audit failed")
    assert failed["workers"] == [0, 1] and not named(result) and len(events_of(result, "formed")) == 1


def test_one_of_two_that_disagrees_with_itself_is_named(forked):
    train = faulty(training.trainer(2), {1}, fault=lambda grad: grad * (1 + 1e-3 * random.SystemRandom().random()))
    assert named(elastic.run(train, workers=2, guard=GUARD)) == [(1, 0)]


@pytest.mark.parametrize("noise", [1e-5, 1.0])
def test_results_that_vary_on_all_workers_name_nobody_and_say_so_once(forked, noise):
    train = faulty(training.trainer(4), {0, 1, 2}, fault=lambda g: g * (1 + noise * random.SystemRandom().random()))
    result = elastic.run(train, workers=3, guard=GUARD)
    first, second = events_of(result, "audit")
    assert "cannot compare bits" in first["message"] and not second.get("message") and not second["exact"]
    assert not named(result) and not events_of(result, "audit failed")


def test_a_worker_with_other_threads_is_compared_by_its_norms(forked):
    def train(job):
        torch.set_num_threads(1 + (job.worker == 2))
        return faulty(training.trainer(1), {2})(job)

    [audit] = events_of(elastic.run(train, workers=3, guard=GUARD), "audit")
    assert (audit["exact"], audit["inexact"]) == (2, 1) and "worker 2" in audit["message"]


def test_a_replica_with_other_weights_is_healed_and_not_named(forked):
    def drift(job, step, moment):
        if (job.worker, step.number, moment) == (1, 2, "between"):
            job.state["model"][0].weight.data += 1

    result = elastic.run(training.trainer(4, drift), workers=3, guard=GUARD, deterministic=True)
    assert [(e["worker"], e["step"]) for e in events_of(result, "replica differs")] == [(1, 3)] and not named(result)
    assert_identical(result.value, elastic.run(training.trainer(4), deterministic=True).value)


def test_a_worker_that_is_lost_in_an_audit_has_it_begin_again(forked):
    train = faulty(training.trainer(4, signalling((2, 3, "forward"))), {0}, since=3)
    result = elastic.run(train, workers=3, guard=GUARD, deterministic=True)
    assert named(result) == [(0, 3)]
    assert_identical(result.value, elastic.run(training.trainer(4), deterministic=True).value)


def test_a_program_whose_gradients_depend_on_the_rank_costs_only_two_workers(forked):
    def train(job):
        return faulty(training.trainer(4), {job.worker}, fault=lambda g: flip(g) if job.rank == 1 else g)(job)

    result = elastic.run(train, workers=3, guard=GUARD)
    assert named(result) == [(1, 0), (2, 0)]
    assert [e["step"] for e in events_of(result, "audit failed") if "program is the cause" in e["message"]] == [0, 3]


def test_a_lone_worker_is_told_to_be_unchecked(forked):
    [audit] = events_of(elastic.run(training.trainer(1), guard=GUARD), "audit")
    assert audit["unchecked"] == 1 and "could not check worker 0" in audit["message"]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 45

    def __getitem__(self, index):
        return torch.full((8,), index / 45) + torch.randn(8)


def loading(source, loader_workers):
    def train(job):
        model, optimizer, scheduler = training.build()
        loader = waypost.DataLoader(source(), global_batch=18, num_workers=loader_workers)
        job.track(model=model, optimizer=optimizer, scheduler=scheduler, tally=Counter())
        for step in job.steps(STEPS, data=loader, microbatch=3):
            job.state["tally"]["evaluations"] += job.sum(lambda item: item, range(3))
            with step:
                count = 0
                for batch in step.microbatches():
                    model(batch).square().sum().backward()
                    job.state["tally"]["microbatches"] += 1
                    count += len(batch)
                step.commit(count)
                job.state["tally"]["samples"] += step.count
                optimizer.step()
        return {name: tensor.numpy() for name, tensor in model.state_dict().items()}, dict(job.state["tally"])

    return train


def stream():
    return waypost.Shards(range(5), lambda shard: (torch.arange(8.0).mul(9 * shard + at).sin() for at in range(9)))


@pytest.mark.parametrize(("source", "loader_workers"), [(Noisy, 1), (stream, 0)])
def test_a_loaders_batches_and_the_programs_counts_stay_the_same(forked, source, loader_workers):
    options = {"workers": 2, "balance": False}
    audited, plain = (elastic.run(loading(source, loader_workers), guard=guard, **options) for guard in (GUARD, True))
    assert_all_passed(audited, 2)
    assert_identical(audited.value[0], plain.value[0])
    assert audited.value[1] == plain.value[1]


@pytest.mark.parametrize(("shard", "size"), [(sharded.fsdp, 2), (sharded.tp, 2), (sharded.fsdp_and_tp, 4)])
def test_healthy_sharded_replicas_pass(forked, shard, size):
    result = elastic.run(sharded.trainer(4, shard, counts=True), workers=4, replica_size=size, guard=GUARD)
    assert_all_passed(result, 4, (0, 3))
    sharded.assert_close(result.value, sharded.plain(4)[0])


@pytest.mark.parametrize("size", [2, 4])
def test_the_fsdp_rank_that_flips_a_bit_is_named_and_not_the_owner_of_that_shard(forked, size):
    train, options = sharded.trainer(4, dropout=0.2, batch=32), {"replica_size": size, "deterministic": True}
    result = elastic.run(faulty(train, {3}, since=3), workers=4, guard=GUARD, **options)
    assert named(result) == [(3, 3)]
    assert_identical(result.value, elastic.run(train, workers=size, **options).value)


def scheduling_dropout(job, pipe, step, moment):
    """The factories know nothing of this."""
    for module in pipe.layers.values() if moment == "start" else ():
        if isinstance(module, layers.Block):
            module.drop.p = 0.1 * step.number


@pytest.mark.parametrize(("workers", "stages"), [(3, 3), (4, 2)])
def test_a_pipelines_wrong_worker_is_named_even_if_it_is_its_stages_only_one(forked, tmp_path, workers, stages):
    trainer = partial(layers.trainer, 5, Setup(blocks=4, is_tied=True, is_noisy=True), scheduling_dropout)
    spoilt = starting_together(tmp_path, workers, faulty(trainer(stages=stages), {1}, since=3))
    result = elastic.run(spoilt, workers=workers, guard=GUARD, deterministic=True)
    first = events_of(result, "audit")[0]
    # At step 0 the program has changed each stage's dropout, which only a replica can bear out.
    assert named(result) == [(1, 3)] and (first["exact"], first["passes"]) == (workers * (workers > stages), 1)
    plain = elastic.run(trainer(), deterministic=True)
    assert_identical(result.value[0], plain.value[0])
    assert metrics_of(result) == metrics_of(plain)


def test_a_fault_in_the_modules_of_a_stages_only_replica_does_not_pass_in_silence(forked):
    def disturb(job, pipe, step, moment):
        if (step.number, moment) == (2, "start") and 1 in pipe.layers:
            pipe.layers[1].up.bias.register_hook(flip)
            job.log("culprit", worker=job.worker)

    result = elastic.run(layers.trainer(4, Setup(2, True, True), disturb, stages=2), workers=2, guard=GUARD)
    first, second = events_of(result, "audit")
    assert (first["exact"], second["exact"], second["unchecked"]) == (2, 1, 1)
    assert f"could not check worker {training.logged(result, 'culprit')[0]['worker']} " in second["message"]


def test_a_copy_tells_which_of_a_stages_two_replicas_is_right(forked, tmp_path):
    def disturb(job, pipe, step, moment):
        if (step.number, moment) == (3, "start") and 1 in pipe.layers and training.is_first(tmp_path, "fault"):
            pipe.layers[1].up.bias.register_hook(flip)
            job.log("culprit", worker=job.worker)

    train = starting_together(tmp_path, 4, layers.trainer(4, Setup(blocks=4, is_noisy=True), disturb, stages=2))
    result = elastic.run(train, workers=4, guard=GUARD)
    assert named(result) == [(training.logged(result, "culprit")[0]["worker"], 3)]
