"""The demo's second act: a data-parallel job on Ray gains and loses workers, and is compared with one that does not.

`run_act` runs in the demo's process, `main` in each job's driver, and `train` in the workers.
"""

import os
import signal
import time
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import msgspec

from waypost import elastic
from waypost.demo.runner import EVENTS_FILE, SILENCE_SECONDS, Demo, Event, EventNarrator, start_job
from waypost.elastic.driver import registry
from waypost.elastic.protocol.questions import AskScale, AskStatus
from waypost.errors import DeadlineError, some_of

STEPS, ADD_AT, KILL_MIDWAY, KILL_BETWEEN = 30, 8, 16, 24
DISTURBED, UNDISTURBED, WEIGHTS_FILE = "disturbed", "undisturbed", "weights.msgpack"


def run_act(demo: Demo) -> bool:
    if find_spec("ray") is None:
        demo.say("The act in which a job gains and loses workers needs Ray: install waypost[ray] to see it.")
        return True
    demo.say(f"Training the same Llama on Ray for {STEPS} steps, data-parallel and with no checkpoints.\n")
    demo.announce("On 2 workers. A third is added, then the first two get SIGKILL: in mid-step, and between steps.")
    first, second, narrator = demo.new_folder(), demo.new_folder(), EventNarrator()
    with start_job(first, __name__, DISTURBED) as events, start_job(second, __name__, UNDISTURBED) as control_events:
        for event in events:
            if line := narrator.line_for(event):
                demo.say(f"   step {event['step']:2}: {line}")
        demo.announce("On one worker, undisturbed.")
        control = list(control_events)
    demo.event_log = first / EVENTS_FILE
    found, expected = (msgspec.msgpack.decode((folder / WEIGHTS_FILE).read_bytes()) for folder in (first, second))
    demo.say(f"\n{_table(control, narrator.events)}\n")
    weights = f"all {len(found)} tensors ({sum(map(len, found.values())):,} bytes)"
    success = f"No step was lost, and {weights} equal the undisturbed run's, bit for bit."
    return demo.verdict(find_faults(narrator.events, found, expected), success)


def find_faults(events: list[Event], found: Mapping[str, bytes], expected: Mapping[str, bytes]) -> list[str]:
    """Every way in which the disturbed job falls short of what the demo claims."""
    faults = []
    steps = [event for event in events if event["event"] == "step"]
    if [step["step"] for step in steps] != list(range(STEPS)):
        faults.append("not every step was committed exactly once")
    if all(step["workers"] < 3 for step in steps):
        faults.append("no worker was added")
    if not {0, 1} <= {event["worker"] for event in events if event["event"] == "worker lost"}:
        faults.append("the first two workers were not both killed")
    if differing := sorted(name for name in {*found, *expected} if found.get(name) != expected.get(name)):
        faults.append(f"the weights differ from the undisturbed run's in {some_of(differing)}")
    return faults


def _table(control: list[Event], disturbed: list[Event]) -> str:
    expected, found = ({e["step"]: e for e in events if e["event"] == "step"} for events in (control, disturbed))
    rows = ["step   undisturbed   disturbed   workers"]
    for step in sorted({0, ADD_AT, ADD_AT + 1, KILL_MIDWAY, KILL_BETWEEN, STEPS - 1} & expected.keys() & found.keys()):
        losses = f"{expected[step]['metrics']['loss']:11.6f}   {found[step]['metrics']['loss']:9.6f}"
        rows.append(f"{step:4}   {losses}   {found[step]['workers']:7}")
    return "\n".join(rows)


def train(job: "elastic.Job", disturbed: bool) -> dict[str, bytes]:
    # Imported here, because only the workers need torch.
    import torch

    from waypost.demo.llama import Llama, next_byte_loss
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
                loss = next_byte_loss(model(text[indices, :-1]), text[indices, 1:])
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
    """Do as `waypost scale 1:3` does, and wait for the worker: this short job would otherwise end before it starts."""
    registry.ask(DISTURBED, AskScale(most=3, least=1), SILENCE_SECONDS)
    deadline = time.monotonic() + SILENCE_SECONDS
    while all(
        worker["state"] != "spare" for worker in registry.ask(DISTURBED, AskStatus(), SILENCE_SECONDS)["workers"]
    ):
        if time.monotonic() > deadline:
            raise DeadlineError(f"no third worker started in {SILENCE_SECONDS} s; is the machine overloaded?")
        time.sleep(0.1)


def main(name: str) -> None:
    disturbed = name == DISTURBED
    function = partial(train, disturbed=disturbed)
    result = elastic.run(function, workers=2 if disturbed else 1, deterministic=True, name=name, events=EVENTS_FILE)
    Path(WEIGHTS_FILE).write_bytes(msgspec.msgpack.encode(result.value))
