"""A frozen base on the simulated device: it is compared by its contents at the call, whatever is written later."""

import os

import torch
from torch import nn

import waypost
from tests.checkpoint.faults import error_of, held_stager
from tests.simulated.saving import WIDTH, build, run, train, values_of, wrong_in


def with_a_base():
    state = build()
    return state | {"base": nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))).cuda().requires_grad_(False)}


def save_and_restart(gpu, url):
    truths, files = {}, []
    for steps in ([1, 2, 3], [4]):
        state = with_a_base()
        with waypost.Checkpointer(url, state) as checkpointer:
            checkpointer.restore()
            for step in steps:
                train(state)
                if step == 3:
                    state["base"][1].weight.data[7, 7] += 1
                truths[step] = values_of(state)
                assert checkpointer.save(step).wait().blocked_by is None
                files.append(len(os.listdir(url / "shared")))
    return files, [wrong_in(url, truth, step) for step, truth in truths.items()]


def test_a_base_is_written_once_and_a_changed_tensor_again(tmp_path):
    assert run(save_and_restart, tmp_path) == ([1, 1, 2, 2], [[]] * 4)


def undo_a_change_after_the_call(gpu, url):
    state = with_a_base()
    weight = state["base"][1].weight.data
    with waypost.Checkpointer(url, state) as checkpointer:
        for step in (1, 2):
            train(state)
            checkpointer.save(step).wait()
        weight.neg_()
        with held_stager():
            handle = checkpointer.save(3)
            weight.neg_()
            torch.cuda.synchronize()
        return type(error_of(handle.wait))


def test_a_change_that_is_undone_during_the_copy_is_not_taken_for_no_change(tmp_path):
    assert run(undo_a_change_after_the_call, tmp_path) is waypost.TornError


def restore_over_damage(gpu, url):
    state = with_a_base()
    train(state)
    truth = values_of(state)
    waypost.save(url, state, 1)
    with open(next((url / "shared").iterdir()), "r+b") as file:
        file.seek(100_000)
        file.write(b"oops")
    report = waypost.load(url, into=(fresh := with_a_base()))
    return len(report.skipped), [name for name, tensor in values_of(fresh).items() if not tensor.equal(truth[name])]


def test_a_base_on_the_device_stands_in_for_its_damaged_file(tmp_path):
    assert run(restore_over_damage, tmp_path) == (1, [])
