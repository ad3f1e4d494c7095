"""The Ray actor that runs a worker. It outlives a dead driver for a last save, and leaves nothing in Ray afterwards.

Ray kills an ordinary actor within a tenth of a second of its owner's death, so workers are detached ones. Those that
run end by their lifeline. Those that still wait for room would stay for ever, as demand for the autoscaler.
"""

import os
import pickle
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from time import monotonic, sleep
from typing import Any

from waypost.elastic.protocol.config import RESTART, WorkerConfig
from waypost.runtime.ray_connection import OUTLIVING_ENVIRONMENT

_CLASS_NAME = "WaypostWorker"
_NAMESPACE = "waypost"
_PROBE_SECONDS = 5.0
# How long an actor that has no lifeline yet waits for a driver that does not answer, and for any.
_UNUSED_SECONDS, _MAX_UNUSED_SECONDS = 10.0, 3600.0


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
    if not (pending := [actor for actor in pending if actor["ActorClassName"].endswith(_CLASS_NAME)]):
        return
    dead = {job["JobID"] for job in state.jobs() if job["IsDead"]}
    dead |= {ray.get_runtime_context().get_job_id()} if own_job else set()
    for actor in pending:
        if actor["JobID"] in dead:
            with suppress(ValueError):  # another worker has been faster
                ray.kill(ray.get_actor(actor["Name"], _NAMESPACE))


def actor_class() -> type:
    """The actor's class. A local class is pickled whole, so it runs where waypost is missing, and can say so."""

    class WaypostWorker:
        def __init__(self, driver: tuple[str, int]) -> None:
            """A detached actor may be placed after its driver has died. Until `run` has a lifeline, this ends it."""

            def end_if_unused() -> None:
                born = reached = monotonic()
                while not self._is_tied:
                    with suppress(OSError), socket.create_connection(driver, _PROBE_SECONDS):
                        reached = monotonic()
                    # If the driver lives and is only out of reach, `run` is to tell it so.
                    reached = monotonic() if self._is_running else reached
                    if monotonic() - reached > _UNUSED_SECONDS or monotonic() - born > _MAX_UNUSED_SECONDS:
                        os._exit(0)
                    sleep(_UNUSED_SECONDS / 5)

            self._is_running = self._is_tied = False
            threading.Thread(target=end_if_unused, name="waypost-unused", daemon=True).start()

        def locate(self) -> tuple[str, list[str], list[str]]:
            """The fields of a `Location`."""
            import ray

            context = ray.get_runtime_context()
            node, own = context.get_node_id(), context.get_accelerator_ids().get("GPU", [])
            if not own or "HIP_VISIBLE_DEVICES" in os.environ:  # AMD's are left as Ray has set them
                return node, [], []
            total = int(next(one["Resources"]["GPU"] for one in ray.nodes() if one["NodeID"] == node))
            # The node's own CUDA_VISIBLE_DEVICES, which Ray has overwritten by now.
            listed = ray._private.worker.global_worker.original_visible_accelerator_ids.get("GPU")
            return node, sorted(own), [*map(str, listed or range(total))][:total]

        def run(
            self, version: str, module_paths: list[str], job: bytes, number: int, gpus: list[str], is_lasting: bool
        ) -> bytes:
            """`is_lasting` if Ray outlives the driver."""
            import ray

            # Before anything imports torch, since CUDA reads this only once.
            if gpus:
                os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            sys.path += [path for path in module_paths if path not in sys.path and os.path.exists(path)]
            where = f"{sys.executable} on {socket.gethostname()}"
            advice = f"install waypost {version} on every node, or name it in the job's runtime_env"
            self._is_running = True
            try:
                found = import_module("waypost").__version__
                from waypost.elastic.driver.lifeline import tie_to_driver
                from waypost.elastic.driver.ray_actor import withdraw_pending
                from waypost.elastic.worker_main import work
            except ImportError as error:
                raise ImportError(f"{where} cannot import waypost ({error}); {advice}") from None
            finally:
                self._is_running = False
            if found != version:
                raise ImportError(f"{where} has waypost {found}; {advice}")
            config = pickle.loads(job)
            if config.policy.mode == RESTART or config.policy.saves or config.policy.sharded:
                # Otherwise each thread that waits on a generation's store prints a C++ stack when that is closed.
                os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
            node, address = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
            self._is_running = True
            try:
                tie = tie_to_driver(config, number, lambda: withdraw_pending(ray, own_job=True) if is_lasting else None)
            finally:
                self._is_running = False
            self._is_tied = True
            value = work(config, number, node, address, tie)
            # Left to Ray, arrays would be read-only views of an object store that is about to go.
            return bytes(ray.cloudpickle.dumps(value))

    return WaypostWorker
