"""Which saves on the simulated device wait for their copy, and what they say of it."""

import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import waypost
from tests.checkpoint.faults import Gate, held_stager
from tests.simulated.saving import WIDTH, build, replay_a_graph, run, train, values_of, warnings_from_now, wrong_in
from waypost.checkpoint.save.capturer import Capturer
from waypost.checkpoint.save.tensors import guard


class Shadow:
    """An average as diffusers keeps it: loose tensors, written through `.data`."""

    def __init__(self, model):
        self.model, self.shadow = [model], [parameter.detach().clone() for parameter in model.parameters()]

    def update_parameters(self, model):
        for shadow, parameter in zip(self.shadow, model.parameters(), strict=True):
            shadow.data.lerp_(parameter.data, 0.5)

    def state_dict(self):
        return {str(number): shadow.detach() for number, shadow in enumerate(self.shadow)}

    def load_state_dict(self, state):
        raise NotImplementedError


def train_with_an_average(gpu, url, kind, first_save, updates_after_the_save):
    state, warnings, outcomes = build(), warnings_from_now(), []
    state["model"][0].requires_grad_(False)  # the base of an adapter
    state["optimizer"] = torch.optim.AdamW(state["model"][1:].parameters())
    averaged = AveragedModel(state["model"], multi_avg_fn=get_ema_multi_avg_fn(0.5))
    average = state["average"] = averaged if kind == "module" else Shadow(state["model"])
    with waypost.Checkpointer(url, state) as checkpointer:
        for step in range(first_save + 3):
            train(state)
            if not updates_after_the_save:
                average.update_parameters(state["model"])
            if step >= first_save:
                expected = values_of(state) | {f"average/{k}": v.cpu() for k, v in average.state_dict().items()}
                handle = checkpointer.save(step)
            if updates_after_the_save:
                average.update_parameters(state["model"])
                torch.cuda.synchronize()
            if step >= first_save:
                outcomes.append(handle.wait().blocked_by)
                assert wrong_in(url, expected) == []
    return outcomes, warnings


@pytest.mark.parametrize("kind", ["module", "loose"])
def test_a_frozen_base_and_an_average_do_not_make_a_save_block(tmp_path, kind):
    assert run(train_with_an_average, tmp_path, kind, 2, False) == ([None] * 3, [])


@pytest.mark.parametrize("first_save", [0, 2])
def test_an_average_that_is_updated_after_the_save_is_waited_for_and_named(tmp_path, first_save):
    reasons, (warning,) = run(train_with_an_average, tmp_path, "loose", first_save, True)
    assert all("such as average/" in reason for reason in reasons)
    assert "between the save and the next optimizer step" in reasons[-1]
    assert reasons[0] in warning


def train_with_skipped_steps(gpu, url, updates_after_the_save):
    state, real_fence = build(), Capturer.fence
    average = state["average"] = Shadow(state["model"])
    scaler = state["scaler"] = torch.amp.GradScaler(init_scale=8)

    def step(overflows):
        state["optimizer"].zero_grad()
        loss = state["model"](torch.randn(4, WIDTH, device="cuda")).square().mean()
        scaler.scale(loss * (torch.inf if overflows else 1)).backward()
        scaler.step(state["optimizer"])
        scaler.update()

    def update():
        average.update_parameters(state["model"])
        torch.cuda.synchronize()

    with waypost.Checkpointer(url, state) as checkpointer:
        for overflows in (True, False, False):
            step(overflows)
            update()
        step(overflows=True)
        if not updates_after_the_save:
            update()
        expected = values_of(state) | {f"average/{name}": one.cpu() for name, one in average.state_dict().items()}
        # The copy is held until a fence asks for it, so an update that comes before that tears it.
        with (
            held_stager() as gate,
            mock.patch.object(Capturer, "fence", lambda self, **options: gate.open() or real_fence(self, **options)),
        ):
            if updates_after_the_save:
                gate.open()
            handle = checkpointer.save(1)
            if not updates_after_the_save:
                step(overflows=True)
            update()
        return handle.wait().blocked_by, wrong_in(url, expected), scaler.get_scale()


def test_a_step_that_the_scaler_skips_waits_for_the_copy_too(tmp_path):
    assert run(train_with_skipped_steps, tmp_path, False) == (None, [], 1)


def test_a_skipped_step_does_not_hide_that_an_average_is_updated_after_the_save(tmp_path):
    reason, wrong, scale = run(train_with_skipped_steps, tmp_path, True)
    assert "between the save and the next optimizer step" in reason
    assert (wrong, scale) == ([], 2)


def save_with_something_awaited(gpu, url):
    state, real = build(), guard.ChecksumGuard.fill
    train(state)
    state["queue"] = torch.ones(WIDTH, WIDTH, device="cuda")
    expected = values_of(state)
    with waypost.Checkpointer(url, state) as checkpointer:
        with (
            Gate() as gate,
            mock.patch.object(guard.ChecksumGuard, "fill", lambda *arguments: gate() or real(*arguments)),
        ):
            handle = checkpointer.save(1)  # it would never return if it waited for the weights
            state["queue"].zero_()
            torch.cuda.synchronize()
        return handle.wait().blocked_by, wrong_in(url, expected)


def test_a_save_that_blocks_waits_only_for_what_it_must(tmp_path):
    reason, wrong = run(save_with_something_awaited, tmp_path)
    assert "such as queue: no optimizer step has shown yet" in reason
    assert wrong == []


def save_when_the_optimizer_writes_unseen(gpu, url, option):
    state = build()
    train(state)
    state["optimizer"].param_groups[0][option], expected = True, values_of(state)
    with waypost.Checkpointer(url, state) as checkpointer:
        handle = checkpointer.save(1)
        replay_a_graph(gpu, state["model"][0].weight)
        torch.cuda.synchronize()
        return handle.wait().blocked_by, wrong_in(url, expected)


@pytest.mark.parametrize(("option", "kind"), [("capturable", "capturable"), ("train_mode", "schedule-free")])
def test_what_an_optimizer_writes_outside_its_hooks_is_copied_at_the_call(tmp_path, option, kind):
    reason, wrong = run(save_when_the_optimizer_writes_unseen, tmp_path, option)
    assert kind in reason
    assert wrong == []


def step_with_a_closure(gpu, url):
    state = build()
    train(state)
    expected, passed = values_of(state), threading.Event()

    def closure():
        state["model"](torch.randn(4, WIDTH, device="cuda")).square().mean().backward()
        passed.set()

    def step():
        torch.cuda.set_device(1)
        state["optimizer"].step(closure=closure)
        torch.cuda.synchronize()

    with waypost.Checkpointer(url, state) as checkpointer:
        with held_stager():
            checkpointer.save(1)
            (stepping := threading.Thread(target=step)).start()
            has_passed = passed.wait(20)
            stepping.join(0.5)
            waits = stepping.is_alive()
        stepping.join()
    return has_passed, waits, wrong_in(url, expected)


def test_a_closures_passes_run_beside_the_copy_and_only_the_update_waits(tmp_path):
    assert run(step_with_a_closure, tmp_path) == (True, True, [])


class Quantised(torch.Tensor):
    """As torchao's: it has no memory of its own, and supports few operators."""

    is_cuda = True

    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (WIDTH, WIDTH))

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


def train_where_checksums_cannot_be_taken(gpu, url, obstacle):
    model = nn.Linear(WIDTH, WIDTH).cuda()
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 1.0)}
    model(torch.ones(WIDTH, device="cuda")).sum().backward()
    if obstacle == "subclass":
        model.register_buffer("table", Quantised(), persistent=False)
    with waypost.Checkpointer(url, state) as checkpointer:
        if obstacle == "full device":
            gpu.memory_limit = torch.cuda.memory_allocated()
        for _ in range(3):
            state["optimizer"].step()
        expected = values_of({"model": model})
        checkpointer.save(1)
    return wrong_in(url, expected)


@pytest.mark.parametrize("obstacle", ["subclass", "full device"])
def test_watching_the_first_steps_never_fails_one(tmp_path, obstacle):
    assert run(train_where_checksums_cannot_be_taken, tmp_path, obstacle) == []


def train_two_models_at_different_rates(gpu, url):
    critic, generator = build(), build(1)
    state = critic | {"generator": generator["model"], "generator's optimizer": generator["optimizer"]}
    with waypost.Checkpointer(url, state) as checkpointer:
        for step in range(3):
            train(critic)
            if step % 5 == 0:
                train(generator)
        expected, handle = values_of(state), checkpointer.save(1)
        train(generator)
        return handle.wait().blocked_by, wrong_in(url, expected)


def test_a_second_optimizer_that_steps_less_often_does_not_make_a_save_block(tmp_path):
    assert run(train_two_models_at_different_rates, tmp_path) == (None, [])
