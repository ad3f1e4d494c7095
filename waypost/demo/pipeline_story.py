"""The third act: a pipeline loses a stage that nothing has a copy of, told from its event log."""

from importlib.util import find_spec

from waypost.demo.elastic_job import Event, started
from waypost.demo.elastic_story import Narrator
from waypost.demo.stage import Stage

DEPTH, STAGES, VICTIM = 6, 3, 1
STEPS, KILL_AT, EVALUATE_EVERY = 80, 40, 20

_WORKER = "waypost.demo.pipeline_worker"


def tell_pipeline(stage: Stage) -> bool:
    if find_spec("ray") is None:
        stage.say("The act in which a pipeline loses a stage needs Ray: install waypost[ray] to see it.")
        return True
    stage.say(f"Training a Llama of {DEPTH} blocks as a pipeline, with no checkpoint, snapshot, replica or spare.\n")
    stage.announce(f"On {STAGES} stages. The middle one gets SIGKILL at step {KILL_AT}.")
    narrator = Narrator()
    with started(stage.new_folder(), _WORKER) as events:
        for event in events:
            usual = narrator.line_for(event)
            if line := None if event["event"] == "formed" else _line_for(event) or usual:
                stage.say(f"   step {event.get('fields', {}).get('after', event['step']):2}: {line}")
    success = "\nNo step was redone, and the held-out loss ended lower than it was before the stage was lost."
    return stage.verdict(find_faults(narrator.events), success)


def find_faults(events: list[Event]) -> list[str]:
    """Every way in which the job falls short of what the demo claims."""
    faults = []
    if [event["step"] for event in events if event["event"] == "step"] != list(range(STEPS)):
        faults.append("not every step was committed exactly once")
    if [(e["method"], e["stages"]) for e in events if e["event"] == "recovered"] != [("checkfree", [VICTIM])]:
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
            seats = (f"worker {one} runs layers {layers[0]}-{layers[-1]}" for layers, held in pairs for one in held)
            why = ", since neither of two stages could be averaged" if len(stages) == 1 else ""
            return ", ".join(seats) + why
        case {"event": "recovered", "layers": layers, "donors": donors, "weights": weights}:
            shares = (
                " + ".join(f"{weight / sum(norms):.2f} x layer {at}" for at, weight in zip(givers, norms, strict=True))
                for givers, norms in zip(donors, weights, strict=True)
            )
            return "; ".join(f"layer {layer} is now {share}" for layer, share in zip(layers, shares, strict=True))
        case {"event": "user", "fields": {"loss": float(loss)}}:
            return f"the held-out loss is {loss:.3f}"
    return None
