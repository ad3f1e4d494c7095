"""The demo's third act: a pipeline on Ray that stores nothing loses a stage, and rebuilds it from its neighbours.

`run_act` runs in the demo's process, `main` in the job's driver, and `train` in the workers.
"""

import os
import signal
from importlib.util import find_spec

from waypost import elastic
from waypost.demo.runner import EVENTS_FILE, Demo, Event, EventNarrator, start_job

DEPTH, STAGES, KILLED_STAGE = 6, 3, 1
STEPS, KILL_AT, EVALUATE_EVERY = 80, 40, 20
_HELD_OUT = 64


def run_act(demo: Demo) -> bool:
    if find_spec("ray") is None:
        demo.say("The act in which a pipeline loses a stage needs Ray: install waypost[ray] to see it.")
        return True
    demo.say(f"Training a Llama of {DEPTH} blocks as a pipeline, with no checkpoint, snapshot, replica or spare.\n")
    demo.announce(f"On {STAGES} stages. The middle one gets SIGKILL at step {KILL_AT}.")
    narrator = EventNarrator()
    with start_job(demo.new_folder(), __name__, "checkfree") as events:
        for event in events:
            usual = narrator.line_for(event)
            if line := None if event["event"] == "formed" else _line_for(event) or usual:
                demo.say(f"   step {event.get('fields', {}).get('after', event['step']):2}: {line}")
    success = "\nNo step was redone, and the held-out loss ended lower than it was before the stage was lost."
    return demo.verdict(find_faults(narrator.events), success)


def find_faults(events: list[Event]) -> list[str]:
    """Every way in which the job falls short of what the demo claims."""
    faults = []
    if [event["step"] for event in events if event["event"] == "step"] != list(range(STEPS)):
        faults.append("not every step was committed exactly once")
    if [(e["method"], e["stages"]) for e in events if e["event"] == "recovered"] != [("checkfree", [KILLED_STAGE])]:
        faults.append("the middle stage was not rebuilt from its neighbours")
    losses = {event["fields"]["after"]: event["fields"]["loss"] for event in events if event["event"] == "user"}
    before, last = losses.get(KILL_AT - 1), losses.get(STEPS - 1)
    if not (isinstance(before, float) and isinstance(last, float) and last < before):
        faults.append(f"the held-out loss went from {before} to {last}")
    return faults


def _line_for(event: Event) -> str | None:
    match event:
        case {"event": "layout", "layers": stages, "workers": workers}:
            pairs = zip(stages, workers, strict=True)
            runs = (f"worker {one} runs layers {layers[0]}-{layers[-1]}" for layers, held in pairs for one in held)
            why = ", since neither of two stages could be averaged" if len(stages) == 1 else ""
            return ", ".join(runs) + why
        case {"event": "recovered", "layers": layers, "donors": donors, "weights": weights}:
            shares = (
                " + ".join(f"{weight / sum(norms):.2f} x layer {at}" for at, weight in zip(sources, norms, strict=True))
                for sources, norms in zip(donors, weights, strict=True)
            )
            return "; ".join(f"layer {layer} is now {share}" for layer, share in zip(layers, shares, strict=True))
        case {"event": "user", "fields": {"loss": float(loss)}}:
            return f"the held-out loss is {loss:.3f}"
    return None


def train(job: "elastic.Job") -> None:
    # Imported here, because only the workers need torch.
    import torch

    from waypost.demo.llama import layer_factories, next_byte_loss
    from waypost.demo.text import passages

    text = passages(32)
    held_out, text = text[:_HELD_OUT], text[_HELD_OUT:]
    pipe = job.pipeline(
        layer_factories(width=64, depth=DEPTH),
        loss=next_byte_loss,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, 3e-3, betas=(0.9, 0.95)),
        stages=STAGES,
    )
    is_first_try = False
    for step in job.steps(STEPS, samples=len(text), global_batch=16, microbatch=4):
        with step:
            pipe.optimizer.zero_grad()
            pipe.forward_backward(step, lambda indices: (text[indices, :-1], text[indices, 1:]))
            if is_first_try and (step.number, pipe.stage) == (KILL_AT, KILLED_STAGE):
                os.kill(os.getpid(), signal.SIGKILL)
            step.commit()
            pipe.clip_grad_norm_(1.0)
            pipe.optimizer.step()
        is_first_try = step.committed
        if step.committed and ((step.number + 1) % EVALUATE_EVERY == 0 or step.number == KILL_AT):
            loss = pipe.evaluate((rows[:, :-1], rows[:, 1:]) for rows in held_out.split(16))
            if job.rank == 0:
                job.log("held out", after=step.number, loss=loss)


def main(recovery: str) -> None:
    elastic.run(train, workers=(STAGES - 1, STAGES), recovery=recovery, events=EVENTS_FILE)
