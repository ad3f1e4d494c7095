"""The second act's training: an ordinary elastic loop, and the script of what happens to it."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from waypost import elastic
from waypost.demo.elastic_job import EVENTS_FILE, leave_with_the_launcher
from waypost.demo.elastic_story import ADD_AT, DISTURBED, KILL_BETWEEN, KILL_MIDWAY, STEPS, WEIGHTS_FILE
from waypost.demo.job import SILENCE_SECONDS
from waypost.elastic.driver import registry
from waypost.elastic.protocol.messages import AskScale, AskStatus
from waypost.errors import DeadlineError


def train(job: "elastic.Job", disturbed: bool) -> dict[str, bytes]:
    # Here, because the driver has no use for torch.
    import torch
    from torch.nn import functional as F

    from waypost.demo.llama import Llama
    from waypost.demo.text import passages

    model, text = Llama(), passages(64)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, STEPS, final_div_factor=1, cycle_momentum=False)
    job.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for step in job.steps(STEPS, samples=len(text), global_batch=12, microbatch=2):
        if disturbed and (job.worker, step.number) == (0, ADD_AT):
            _add_a_worker()
        if disturbed and (job.worker, step.number) == (0, KILL_BETWEEN):
            os.kill(os.getpid(), signal.SIGKILL)
        with step:
            optimizer.zero_grad()
            for indices in step.microbatches():
                loss = F.cross_entropy(model(text[indices, :-1]).flatten(0, 1), text[indices, 1:].flatten())
                loss.backward()
                step.record(loss=loss)
                if disturbed and (job.worker, step.number) == (1, KILL_MIDWAY):
                    os.kill(os.getpid(), signal.SIGKILL)
            step.commit()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
    return {name: tensor.numpy().tobytes() for name, tensor in model.state_dict().items()}


def _add_a_worker() -> None:
    """As `waypost scale 1:3` does. A real job would train on meanwhile, but this one would be over by then."""

    def ask(question: AskScale | AskStatus) -> dict[str, Any]:
        return registry.ask(DISTURBED, question, SILENCE_SECONDS)

    ask(AskScale(most=3, least=1))
    deadline = time.monotonic() + SILENCE_SECONDS
    while all(worker["state"] != "spare" for worker in ask(AskStatus())["workers"]):
        if time.monotonic() > deadline:
            raise DeadlineError(f"no third worker started in {SILENCE_SECONDS} s; is the machine overloaded?")
        time.sleep(0.1)


def main(name: str) -> None:
    leave_with_the_launcher()
    disturbed = name == DISTURBED
    function = partial(train, disturbed=disturbed)
    result = elastic.run(function, workers=2 if disturbed else 1, deterministic=True, name=name, events=EVENTS_FILE)
    Path(WEIGHTS_FILE).write_bytes(msgspec.msgpack.encode(result.value))


if __name__ == "__main__":
    main(sys.argv[1])
