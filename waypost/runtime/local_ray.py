"""Starting a Ray of one's own that neither calls out nor listens beyond loopback. It leans on Ray's private names."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from waypost.errors import JobError

_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# At Ray's own 15, any other busy process gets 30 times a worker's share of a core.
_NICENESS = "RAY_worker_niceness"
# Its input ends with its raylet, which in turn ends with it, so it must sit out a Ctrl-C.
_IDLE_AGENT = """sh -c 'trap "" INT; exec cat'"""
# Older releases of Ray give an agent that input only on request.
_AGENT_INPUT = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}
_AGENTS_PORTS = {
    "dashboard": ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port"),
    "runtime_env": ("runtime_env_agent_port",),
}


def init_ray(address: str, **options: Any) -> None:
    """`ray.init`, with nothing printed but errors."""
    import ray

    # Older releases give this tip at each start, about a setting that makes no difference to waypost.
    warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)
    ray.init(address, logging_level=logging.ERROR, **options)


def start_local_ray(serves_metrics: bool = False, **options: Any) -> None:
    """Call it on a thread that lasts, since Ray ties its processes to that thread's life."""
    # Ray has read the variable behind this constant already; its other processes have not.
    on_loopback = patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False, create=True)
    # Under `uv run` it would need an agent to rebuild the environment that is already here.
    as_it_is = patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False, create=True)
    agents = ["runtime_env"] if serves_metrics else list(_AGENTS_PORTS)
    variables = _ENVIRONMENT | {_NICENESS: os.environ.get(_NICENESS, "0")}
    with environment(variables), on_loopback, as_it_is, without_api_server(), without_agents(agents):
        try:
            init_ray("local", include_dashboard=False, **options)
        except Exception as error:
            raise JobError(f"a local Ray has failed to start: {str(error).strip().partition(chr(10))[0]}") from error


def without_api_server() -> Any:
    """Even with the dashboard and usage reports off, that process asks cloud metadata addresses where it runs."""
    return patch("ray._private.node.Node.start_api_server", lambda *_, **__: None, create=True)


def without_agents(agents: Iterable[str] = _AGENTS_PORTS) -> Any:
    """They are most of a node's cost, outlive a killed driver, and on a busy machine miss their 15 s to start."""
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

    return patch.object(services, "start_ray_process", start_without)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
