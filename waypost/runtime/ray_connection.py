"""Connecting to Ray for the length of a `with` block, by joining a cluster or starting a local instance.

A local Ray neither connects nor listens beyond loopback. Starting one depends on Ray's private names.
"""

import logging
import os
import re
import shlex
import socket
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from waypost.errors import JobError, UsageError
from waypost.runtime.deadlines import blocking_call, supervise
from waypost.runtime.patching import environment, replaced

ADDRESS_HINT = "give the address that `ray start --head` printed"

_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# At Ray's default niceness of 15, any other busy process gets 30 times a worker's share of a core.
_NICENESS = "RAY_worker_niceness"
# Stands in for an agent until the raylet closes its stdin. A raylet exits when an agent does, so it ignores Ctrl-C.
_IDLE_AGENT = """sh -c 'trap "" INT; exec cat'"""
# Older releases of Ray connect an agent's stdin to the raylet only on request.
_AGENT_INPUT = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}
# With these, a worker does not exit by itself when its raylet and the GCS are gone. Each is about three weeks.
OUTLIVING_ENVIRONMENT = {
    "RAY_raylet_death_check_interval_milliseconds": "2000000000",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "2000000",
}
# Runs a command that the kernel kills when its parent dies, unless it clears that setting (PR_SET_PDEATHSIG).
_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, ctypes.c_ulong(9)); os.execvp(sys.argv[1], sys.argv[1:])"
)
# The options that tell a raylet what to start. Left to itself, the dashboard's agent outlives it by a minute.
_COMMANDS = re.compile("^--(python_worker|dashboard_agent)_command=(?=.)")
_AGENTS_PORTS = {
    "dashboard": ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port"),
    "runtime_env": ("runtime_env_agent_port",),
}


class RayConnectError(Exception):
    """Why a cluster cannot be joined, for the caller's own error. If `ray.init` raised, that error is the cause."""


@contextmanager
def ray_connection(
    address: str, timeout: float, probe_seconds: float, local_options: Mapping[str, Any], **options: Any
) -> Iterator[None]:
    """Join the cluster at `address`, or for "local" start one with `local_options`. `options` go to `ray.init`.

    Joining raises RayConnectError, or DeadlineError after `timeout`. Ray must not be initialized yet.
    """
    import ray

    def join() -> None:
        activity = f"connecting to Ray at {address}"
        with blocking_call(activity):
            # Where nothing listens, Ray's own calls retry for minutes and cannot be stopped.
            if reason := probe_address(address, probe_seconds):
                raise RayConnectError(reason)
        with blocking_call(activity):
            try:
                _init_ray(address, **options)
            except Exception as error:
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                raise RayConnectError(reason or type(error).__name__) from error

    if address != "local":
        supervise(join, timeout)
    try:
        if address == "local":
            start_local_ray(**local_options, **options)
        yield
    finally:
        ray.shutdown()


def rays_copy_of(path: str) -> str | None:
    """The folder in which Ray has unpacked a job's working directory, if `path` is in one."""
    found = re.match(r"/.*/runtime_resources/working_dir_files/[^/]+", path)
    return found[0] if found else None


def check_outlasts_job(root: str) -> None:
    if rays_copy_of(root):
        raise UsageError(
            f"{root} is in Ray's copy of the working directory, which each node has for itself and deletes after the "
            "job; give the root as an absolute path that all nodes share, or as a URL"
        )


def probe_address(address: str, seconds: float) -> str:
    """Return why HOST:PORT takes no connection, or "" if it does or if the address has another form."""
    if found := re.fullmatch(r"(?:ray://)?(?!.*://)\[?(.+?)\]?:(\d+)", address):
        if len(found[2]) > 5 or int(found[2]) > 65535:
            return "there is no such port"
        try:
            socket.create_connection((found[1], int(found[2])), seconds).close()
        except (OSError, ValueError) as error:
            return str(getattr(error, "strerror", None) or error)
    return ""


def _init_ray(address: str, **options: Any) -> None:
    """`ray.init`, with nothing printed but errors."""
    import ray

    # Older releases give this tip at each start, about a setting that makes no difference to waypost.
    warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)
    ray.init(address, logging_level=logging.ERROR, **options)


def start_local_ray(
    serves_metrics: bool = False, has_runtime_env: bool = False, workers_outlive: bool = False, **options: Any
) -> None:
    """Start a one-node Ray. Call this on a long-lived thread, since Ray's processes end with that thread.

    With `workers_outlive`, a worker that clears its parent-death signal does not, and must then see to its own end.
    """
    from ray._private import ray_constants

    agents = ["dashboard"] * (not serves_metrics) + ["runtime_env"] * (not has_runtime_env)
    with (
        environment(_ENVIRONMENT | {_NICENESS: os.environ.get(_NICENESS, "0")}),
        # Stay on loopback. Ray's other processes read this from the environment, but this one has read it already.
        replaced(ray_constants, "ENABLE_RAY_CLUSTER", False, create=True),
        # Under `uv run`, Ray would need an agent to rebuild the environment that is already here.
        replaced(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False, create=True),
        without_api_server(),
        without_agents(agents),
        _outliving_workers() if workers_outlive else nullcontext(),
    ):
        try:
            _init_ray("local", include_dashboard=False, **options)
        except Exception as error:
            raise JobError(f"a local Ray has failed to start: {str(error).strip().partition(chr(10))[0]}") from error


@contextmanager
def _outliving_workers() -> Iterator[None]:
    from ray._private import services

    start = services.start_ray_process
    launcher = shlex.join([sys.executable, "-I", "-S", "-c", _WITH_PARENT]) + " "

    def start_with(command: list[str], *arguments: Any, **options: Any) -> Any:
        if command[0].endswith("/raylet"):
            options["env_updates"] = (options.get("env_updates") or {}) | OUTLIVING_ENVIRONMENT
            command = [_COMMANDS.sub(lambda option: option[0] + launcher, part) for part in command]
        return start(command, *arguments, **options)

    # A signal to the caller's process group must not reach the raylet, which would kill its workers.
    in_own_group = partial(services.ConsolePopen, process_group=0)
    with replaced(services, "start_ray_process", start_with), replaced(services, "ConsolePopen", in_own_group):
        yield


def without_api_server() -> AbstractContextManager[None]:
    """Skip Ray's API server, which queries cloud metadata addresses even with the dashboard and usage reports off."""
    from ray._private.node import Node

    return replaced(Node, "start_api_server", lambda *_, **__: None, create=True)


def without_agents(agents: Iterable[str] = _AGENTS_PORTS) -> AbstractContextManager[None]:
    """Use idle agents. Ray's are most of a node's cost, outlive a killed driver, and may miss their 15 s to start."""
    from ray._private import services

    start = services.start_ray_process

    def start_without(command: list[str], *arguments: Any, **options: Any) -> Any:
        if command[0].endswith("/raylet"):
            options["env_updates"] = (options.get("env_updates") or {}) | _AGENT_INPUT
            # A newer raylet waits for each agent to report its ports, unless it is told that there are none.
            awaits_ports = "--metrics-agent-port=0" in command
            for agent in agents:
                ports = (f"--{name}=-1" for name in _AGENTS_PORTS[agent] if awaits_ports)
                command = [*command, f"--{agent}_agent_command={_IDLE_AGENT}", *ports]
        return start(command, *arguments, **options)

    return replaced(services, "start_ray_process", start_without)
