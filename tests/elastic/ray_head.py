"""A head from `ray start`, with the job server and token authentication, and if asked Ray's autoscaler.

This file is also the process that starts the head. It adopts whatever Ray leaves behind, and kills all its descendants
when its stdin closes. So nothing outlives a test, and no other Ray on the machine is touched.
"""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[2]
PATIENCE = 240
WAYPOST = [sys.executable, "-m", "waypost.cli"]
_HEAD_ID, _SET_CHILD_SUBREAPER = "f" * 51 + "00000", 36


class Head:
    """`address` is Ray's, and `url` the dashboard's. A process with `environment` may use both."""

    def __init__(self, folder):
        self.folder, (self.port, self.http_port, self.agent_port) = folder, _free_ports(3)
        self.address, self.url = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{self.http_port}"
        paths = [str(REPOSITORY), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(paths),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_TMPDIR": str(folder),
            "WAYPOST_HOME": str(folder / "home"),
        }

    def ray(self, *arguments):
        """The output of a `ray` command."""
        command = [sys.executable, "-m", "ray.scripts.scripts", *map(str, arguments)]
        environment = self.environment | {"RAY_ADDRESS": self.url}
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    def submit(self, *command, options=()):
        """`ray job submit`, without waiting. Returns the id for `job` and `stop`."""
        name = uuid.uuid4().hex
        self.ray("job", "submit", "--no-wait", "--submission-id", name, *options, "--", *command)
        return name

    def stop(self, name):
        """What `ray job stop --no-wait` does."""
        self._request("POST", f"{name}/stop")

    def job(self, name=""):
        """The job's entry in `ray job list`, with its `status`. Without a name, all entries."""
        return self._request("GET", name)

    def output(self, name):
        return self._request("GET", f"{name}/logs")["logs"]

    def _request(self, method, path):
        import requests

        token = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        reply = requests.request(method, f"{self.url}/api/jobs/{path}", headers=token, timeout=PATIENCE)
        reply.raise_for_status()
        return reply.json()


@contextlib.contextmanager
def running_head(cpus=0, autoscaled_nodes=0):
    """The autoscaler adds up to `autoscaled_nodes` of one CPU each, and removes one that is idle for some seconds."""
    head = Head(Path(tempfile.mkdtemp(prefix="ray")))  # short, since Ray's sockets are in it
    options = [f"--port={head.port}", f"--dashboard-port={head.http_port}", f"--num-cpus={cpus}"]
    options.append(f"--dashboard-agent-listen-port={head.agent_port}")
    # On a crowded machine Ray would take a slow node for a dead one, and starve its workers.
    settings = {"health_check_timeout_ms": 1000 * PATIENCE, "worker_niceness": 0, "enable_worker_prestart": False}
    settings |= {"agent_register_timeout_ms": 1000 * PATIENCE, "worker_register_timeout_seconds": PATIENCE}
    environment = head.environment | {"RAY_raylet_start_wait_time_s": str(PATIENCE)}
    environment |= {"RAY_prestart_worker_first_driver": "0", "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(PATIENCE)}
    environment |= {"RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": str(PATIENCE)}
    if autoscaled_nodes:
        (path := head.folder / "autoscaler.json").write_text(json.dumps(_autoscaling(head, autoscaled_nodes)))
        options.append(f"--autoscaling-config={path}")
        environment |= {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        environment |= {"RAY_CLOUD_INSTANCE_ID": _HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_ID}
    else:
        options.append("--no-monitor")
    command = [sys.executable, "-P", __file__, *options, f"--system-config={json.dumps(settings)}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    try:
        with subprocess.Popen(command, env=environment, cwd=head.folder, **pipes) as process:
            assert any(line == "the head is up\n" for line in process.stdout), "is ray[default] installed?"
            _wait_for_agent(head)
            yield head
    finally:
        shutil.rmtree(head.folder, ignore_errors=True)


def _wait_for_agent(head):
    """The job server gives a node's agent only 10 s to come up."""
    deadline = time.monotonic() + PATIENCE
    while True:
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", head.agent_port)):
            return
        assert time.monotonic() < deadline
        time.sleep(0.1)


def _autoscaling(head, nodes):
    """Ray's provider of nodes on this machine, loaded as an external one, since its defaults are not in Ray's wheel."""
    provider = {"type": "external", "module": "tests.elastic.ray_provider.Provider", "gcs_address": head.address}
    provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True, "disable_launch_config_check": True}
    provider |= {"launch_multiple": True, "head_node_id": _HEAD_ID}
    worker = {"resources": {"CPU": 1, "object_store_memory": 80 << 20}, "node_config": {}}
    types = {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}}
    types["worker"] = worker | {"min_workers": 0, "max_workers": nodes}
    unused = ["initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands"]
    unused += ["head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files"]
    config = {"cluster_name": "test", "max_workers": nodes, "provider": provider, "available_node_types": types}
    config |= {"head_node_type": "ray.head.default", "idle_timeout_minutes": 0.2, "upscaling_speed": 10}
    return config | {"auth": {}, "docker": {}, "file_mounts": {}} | {name: [] for name in unused}


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _start(options):
    from ray._private import node, services
    from ray.scripts import scripts

    start = services.start_ray_process

    def start_less(command, *arguments, **keywords):
        # Another of the dashboard's modules asks cloud metadata addresses, even with usage reports off.
        if any(part.endswith("dashboard/dashboard.py") for part in command):
            command = [*command, "--modules-to-load=JobHead,NodeHead"]
        return start(command, *arguments, **keywords)

    services.start_ray_process, node.Node.start_ray_client_server = start_less, lambda *_, **__: None
    options += ["--head", "--node-ip-address=127.0.0.1", "--include-dashboard=true", "--disable-usage-stats"]
    options += [f"--object-store-memory={80 << 20}"]
    scripts.start.main([*options, "--min-worker-port=0", "--max-worker-port=0"], standalone_mode=False)


def _kill_descendants():
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        with contextlib.suppress(ChildProcessError):
            os.wait()


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        _start(sys.argv[1:])
        print("the head is up", flush=True)
        sys.stdin.read()
    finally:
        _kill_descendants()
