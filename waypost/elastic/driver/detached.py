"""Keeping workers alive for a last save when their driver dies, and leaving nothing of them in Ray afterwards.

Ray kills an ordinary actor within a tenth of a second of its owner's death, so workers are detached ones. Those that
run end by their lifeline. Those that still wait for room would stay for ever, as demand for the autoscaler.
"""

from contextlib import suppress
from typing import Any

from waypost.elastic.protocol.config import WorkerConfig
from waypost.runtime.ray_connection import OUTLIVING_ENVIRONMENT

ACTOR_CLASS = "WaypostWorker"
_NAMESPACE = "waypost"


def actor_options(ray: Any, config: WorkerConfig, number: int, is_local: bool) -> dict[str, Any]:
    """`is_local` if the job has started its Ray itself, and so has seen to its workers' settings."""
    options: dict[str, Any] = {"lifetime": "detached", "namespace": _NAMESPACE, "name": f"{config.job}-{number}"}
    env = (OUTLIVING_ENVIRONMENT if not is_local and dies_with_driver(ray) else {}) | config.env
    # On each actor, since the environment of a whole job is in `ray job list`.
    return options | ({"runtime_env": {"env_vars": env}} if env else {})


def dies_with_driver(ray: Any) -> bool:
    """On the driver: whether its own `ray.init()` has started the Ray that it uses."""
    return bool(getattr(ray._private.worker._global_node, "head", False))


def withdraw_pending(ray: Any, own_job: bool) -> None:
    """Kill the workers that have yet to be placed, of dead drivers, and with `own_job` of this process's driver."""
    state = ray._private.state
    pending = state.actors(actor_state_name="PENDING_CREATION").values()
    if not (pending := [actor for actor in pending if actor["ActorClassName"].endswith(ACTOR_CLASS)]):
        return
    dead = {job["JobID"] for job in state.jobs() if job["IsDead"]}
    dead |= {ray.get_runtime_context().get_job_id()} if own_job else set()
    for actor in pending:
        if actor["JobID"] in dead:
            with suppress(ValueError):  # another worker has been faster
                ray.kill(ray.get_actor(actor["Name"], _NAMESPACE))
