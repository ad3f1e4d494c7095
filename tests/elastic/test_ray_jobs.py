"""A job under `ray job submit` and Ray's autoscaler, operated by someone who shares no folder with its driver."""

import json
import os
import secrets
import shlex
import signal
import subprocess
import textwrap

import msgspec
import pytest

from tests.elastic.clusters import assert_saved_undisturbed, eventually
from tests.elastic.jobs import RunningJob
from tests.elastic.ray_head import PATIENCE, WAYPOST, running_head
from waypost.elastic.driver.registry import Contact

_PROGRAM = """
    import os, pathlib
    from tests.elastic.modes import endless

    def train(job):
        beside = pathlib.Path(__file__).with_name("data.txt").read_text()
        named = __import__("never_" + "imported").NAME
        job.log("found", files=sorted(os.listdir()), beside=beside, named=named, token=os.environ["TOKEN"])
        job.log("inherited", value=os.environ["FROM_THE_SUBMISSION"])
        endless("loop")[0](job)
"""


class Submitted(RunningJob):
    def __init__(self, head, folder, *options):
        self.head, self.log = head, head.folder / "home" / "jobs" / "far" / "events.jsonl"
        self.log.unlink(missing_ok=True)
        command = [*WAYPOST, "run", "only_here:train", "--working-dir", folder / "project", "--env", "TOKEN"]
        command += ["--name", "far", "--checkpoint", folder / "project" / "my [root]", "--deterministic", *options]
        # The entry point is in `ray job list`, so the token comes from a file.
        script = f"TOKEN=$(cat {folder}/token) exec {shlex.join(map(str, command))}"
        settings = {"working_dir": str(folder / "submitted"), "env_vars": {"FROM_THE_SUBMISSION": "kept"}}
        self.id = head.submit("sh", "-c", script, options=["--runtime-env-json", json.dumps(settings)])

    def until(self, condition):
        def found():
            has_ended, outcome = self.has_ended(), condition()
            assert outcome or not has_ended, self.head.output(self.id)
            return outcome

        return eventually(found)

    def has_ended(self):
        return self.head.job(self.id)["status"] not in ("PENDING", "RUNNING")


@pytest.mark.timeout(4 * PATIENCE)
def test_a_submitted_job_is_operated_from_elsewhere(tmp_path):
    files = {"project/only_here.py": textwrap.dedent(_PROGRAM), "project/never_imported.py": "NAME = 'named'"}
    files |= {"project/data.txt": "beside", "project/my [root]/notes.txt": "", "submitted/other.txt": ""}
    files |= {"token": (token := secrets.token_hex()), "laptop/empty": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    root, laptop = tmp_path / "project" / "my [root]", tmp_path / "laptop"

    with running_head(autoscaled_nodes=2) as head:

        def remote(*arguments, status=0, **variables):
            own = {"WAYPOST_HOME": str(laptop), "RAY_TMPDIR": str(laptop), "RAY_ADDRESS": head.address} | variables
            command = [*WAYPOST, *map(str, arguments), "--json", "--timeout", str(PATIENCE)]
            ended = subprocess.run(command, env=head.environment | own, cwd=laptop, capture_output=True, text=True)
            assert ended.returncode == status, ended.stderr
            return ended.stderr if status else json.loads(ended.stdout)

        job = Submitted(head, tmp_path, "--workers", "1", "--heartbeat-timeout", PATIENCE)
        job.wait_for("step")
        found, inherited = (event["fields"] for event in job.events("user"))
        assert {*found.pop("files")} - {"__pycache__"} == {"data.txt", "never_imported.py", "only_here.py"}
        assert found == {"beside": "beside", "named": "named", "token": "$TOKEN"} and inherited == {"value": "kept"}
        secret = msgspec.json.decode(job.log.with_name("contact.json").read_bytes(), type=Contact).secret
        assert "cannot ask Ray" in remote("status", status=1, RAY_AUTH_TOKEN="another")

        # The autoscaler adds a node for the worker that takes over.
        (worker,) = remote("status")["workers"]
        assert remote("drain", worker["node"])["workers"] == [0]
        job.wait_for("formed", workers=[1], purpose="train")
        assert job.wait_for("worker started", worker=1)["node"] != worker["node"]
        assert remote("undrain", worker["node"])["node"] == worker["node"]
        saved = remote("save", "--address", head.url)["durable_step"]
        assert remote("report")["saved_step"] >= saved
        assert not job.events("rolled back")

        os.kill(job.wait_for("started")["pid"], signal.SIGKILL)
        eventually(job.has_ended)
        eventually(lambda: "no job is running on the cluster" in remote("status", status=1))
        assert remote("report", "far")["runs"] == 1

        again = Submitted(head, tmp_path, "--heartbeat-timeout", PATIENCE)
        assert again.wait_for("step")["step"] >= saved
        stopped = remote("stop")
        assert stopped["durable_step"] == stopped["step"] == again.events("step")[-1]["step"] + 1
        figures = remote("report", root, RAY_ADDRESS="")
        assert (figures["runs"], figures["outcome"], figures["step"]) == (2, "stopped", stopped["step"])
        eventually(again.has_ended)

        listed = head.job()
        logs = [path for folder in (head.folder / "home", head.folder / "ray", root) for path in folder.rglob("*")]
        texts = {path: path.read_bytes() for path in logs if path.is_file()} | {"list": json.dumps(listed).encode()}
        for hidden in (token.encode(), secret, secret.hex().encode(), msgspec.json.encode(secret)[1:-1]):
            assert [path for path, text in texts.items() if hidden in text] == []
    assert_saved_undisturbed(root, stopped["step"])
