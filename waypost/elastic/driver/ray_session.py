"""The elastic driver's connection to Ray, and how Ray relays the workers' output."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from waypost.errors import DeadlineError, JobError, UsageError
from waypost.runtime.patching import environment
from waypost.runtime.ray_connection import ADDRESS_HINT, RayConnectError, probe_address, ray_connection

_CONNECT_SECONDS = 120.0
_PROBE_SECONDS = 5.0
# Ray polls files for the workers' output, and itself waits this long for the last lines when a driver exits.
_LAST_LINES_SECONDS = 0.5
_NOISE = "|".join(
    [
        # The controller reports these two in one line each, where Ray prints a paragraph.
        "A worker died or was killed while executing a task",
        "The node with node id: .* has been marked dead",
        # Some releases of Ray say this in every process, and the driver's own line is enough.
        ".*Failed to establish connection to the .*metrics exporter agent",
    ]
)
# Workers' lines come as they were printed: with no prefix, and none held back as another rank's duplicate.
_OUTPUT_ENVIRONMENT = {
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_DEDUP_LOGS_ALLOW_REGEX": f"^(?!{_NOISE})",
    "RAY_DEDUP_LOGS_SKIP_REGEX": f"^({_NOISE})",
}


@contextmanager
def connected(address: str | None, resources: Mapping[str, float]) -> Iterator[bool]:
    """Connect to Ray, unless the program has. Yields whether a local Ray was started for this job alone."""
    # `ray job submit` and KubeRay set RAY_ADDRESS.
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    ray = _import_ray()
    if "://" in address:
        raise UsageError(
            f"workers must reach the driver, which {address} does not allow; "
            "give the head's HOST:PORT on one of the cluster's nodes, or use `ray job submit`"
        )
    if ray.is_initialized():
        yield False
        return
    if address == "local" and (custom := sorted(resources.keys() - {"CPU", "GPU", "memory"})):
        raise UsageError(f"a local Ray has no {custom[0]}; give the address of a cluster that has")
    # The dashboard's agent has metrics to serve only with ray[default].
    # No tensor goes through the object store, which by default takes a third of the memory that snapshots need.
    local = {"serves_metrics": find_spec("opencensus") is not None, "num_cpus": 0, "object_store_memory": 1 << 28}
    with ExitStack() as stack:
        handler = signal.getsignal(signal.SIGTERM)  # ray.init replaces it
        if threading.current_thread() is threading.main_thread() and handler is not None:
            stack.callback(signal.signal, signal.SIGTERM, handler)
        try:
            stack.enter_context(ray_connection(address, _CONNECT_SECONDS, _PROBE_SECONDS, local))
        except (RayConnectError, DeadlineError) as error:
            reason = f"it has not answered in {_CONNECT_SECONDS:g} s" if isinstance(error, DeadlineError) else error
            raise JobError(f"cannot connect to Ray at {address}: {reason}; {ADDRESS_HINT}") from None
        stack.callback(time.sleep, _LAST_LINES_SECONDS)
        yield address == "local"


def node_address() -> str:
    return str(_import_ray().util.get_node_ip_address())


def own_raylet() -> str:
    """Return the HOST:PORT of this node's raylet, or "" if Ray does not list the node."""
    ray = _import_ray()
    here = ray.get_runtime_context().get_node_id()
    return next((f"{n['NodeManagerAddress']}:{n['NodeManagerPort']}" for n in ray.nodes() if n["NodeID"] == here), "")


def pickled(function: Callable[..., Any]) -> bytes:
    cloudpickle = _import_ray().cloudpickle
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise UsageError(
            f"the function cannot be sent to the workers ({error}); open files and connections inside it"
        ) from error


def why_unreachable(address: str) -> str:
    """Return why a Ray process at HOST:PORT takes no connection, or "" if it does."""
    return probe_address(address, _PROBE_SECONDS)


def _import_ray() -> Any:
    if find_spec("ray") is None:
        raise UsageError("elastic training needs Ray; install waypost with its ray extra, waypost[ray]")
    # Ray reads these when it is first imported, so a program that has imported it keeps Ray's defaults.
    with environment({name: value for name, value in _OUTPUT_ENVIRONMENT.items() if name not in os.environ}):
        import ray
    return ray
