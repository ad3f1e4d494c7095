"""Real signals, which a loop's workers send to themselves at chosen moments, some of them inside waypost."""

import os
import signal
import time
from typing import NamedTuple

from torch.nn.modules.module import register_module_forward_hook

from tests.elastic.training import is_first, trainer, wait_until
from waypost.elastic.data_parallel.state_transfer import _FIRST_CHUNK_TAG
from waypost.elastic.protocol.messages import HEAL, REDUCE, Vote
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.group import AbortableGroup, RelayedStore

IN_A_STEP = "forward", "in backward", "backward", "mid-reduce", "voted", "committed", "between"
IN_A_REGROUP = "mid-rendezvous", "sending state", "receiving state"


class Fault(NamedTuple):
    """A fault that strikes once, at the first of these ranks to reach that moment of that step."""

    step: int
    moment: str
    ranks: tuple[int, ...]
    signal: int = signal.SIGKILL
    # Seconds for which the call that has just begun may run.
    delay: float = 0.0
    # Whether it strikes all of those ranks, once all have reached the moment.
    together: bool = False


def suffering(steps, faults, folder, disturb=lambda job, step, moment: None):
    """The small job. Each signal leaves a file in `folder`."""

    def train(job):
        here = {}

        def reach(moment):
            for at, fault in enumerate(faults):
                is_due = (fault.step, fault.moment) == (here["step"], moment) and here["rank"] in fault.ranks
                if is_due and is_first(folder, f"{at} {here['rank'] * fault.together}"):
                    if fault.together:
                        wait_until(lambda at=at: struck(folder, f"{at} ") == len(faults[at].ranks))
                    time.sleep(fault.delay)
                    os.kill(os.getpid(), fault.signal)

        def after(owner, name, moment, condition=lambda *_: True):
            def call(*arguments):
                value = method(*arguments)
                if condition(*arguments):
                    reach(moment)
                return value

            method = getattr(owner, name)
            setattr(owner, name, call)

        def meet(group, client, form, **options):
            here.update(step=form.step, rank=form.position.rank)
            form_group(group, client, form, **options)

        def follow(job, step, moment):
            here["step"] = step.number
            disturb(job, step, moment)
            reach(moment)

        def is_chunk(group, data, peer, tag):
            return job._client.phase == HEAL and tag >= _FIRST_CHUNK_TAG

        def watch_backward(module, inputs, output):
            output.register_hook(lambda _: reach("in backward") if inputs[0].shape == output.shape else None)

        form_group, AbortableGroup.__init__ = AbortableGroup.__init__, meet
        register_module_forward_hook(watch_backward)
        after(AbortableGroup, "start", "mid-reduce", lambda *_: job._client.phase == REDUCE)
        after(ControllerClient, "send", "voted", lambda _, message: isinstance(message, Vote))
        after(RelayedStore, "set", "mid-rendezvous")
        after(AbortableGroup, "send", "sending state", is_chunk)
        after(AbortableGroup, "receive", "receiving state", is_chunk)
        return trainer(steps, follow)(job)

    return train


def struck(folder, prefix=""):
    return len(list(folder.glob(f"once {prefix}*")))
