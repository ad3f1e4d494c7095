import os
import time
from contextlib import closing

import pytest

import waypost
from waypost.elastic.driver import registry
from waypost.elastic.driver.servers import ControlServer
from waypost.elastic.protocol.questions import AskScale
from waypost.elastic.report.log_files import EVENTS_FILE, jobs_folder


def test_the_controller_refuses_a_wrong_secret():
    with closing(ControlServer("127.0.0.1", b"right")) as server, registry.claimed("job") as folder:
        with registry.announced(folder, server.address, b"wrong"), pytest.raises(waypost.PeerError):
            registry.ask("job", AskScale(1), 120)
        assert server.poll(0) == ([], [])


def test_only_its_user_can_read_a_secret():
    with registry.claimed("job") as folder, registry.announced(folder, ("127.0.0.1", 0), b"secret"):
        assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
        assert registry.running_jobs() == ["job"]
    assert os.listdir(folder) == ["lock"] and registry.running_jobs() == []


def test_a_name_serves_one_job_at_a_time():
    with registry.claimed("job"), pytest.raises(waypost.UsageError, match="running already"), registry.claimed("job"):
        pass
    with registry.claimed("job") as folder:
        assert folder.is_dir()


def test_old_folders_go_but_not_the_newest_nor_a_running_one():
    def age(name, days):
        folder = jobs_folder() / name
        (folder / EVENTS_FILE).touch()
        for path in (folder / EVENTS_FILE, folder):
            os.utime(path, (time.time() - days * 24 * 3600,) * 2)

    names = [f"ended-{number}" for number in range(registry.KEPT_JOBS + 5)]
    with registry.claimed("running"):
        for name in [*names, "annotated"]:
            with registry.claimed(name):
                pass
        assert len(os.listdir(jobs_folder())) == len(names) + 2
        (jobs_folder() / "annotated" / "notes.txt").touch()
        for days, name in enumerate([*names, "annotated", "running"], 8):
            age(name, days)
        with registry.claimed("new"):
            kept = {"new", "running", "annotated", *names[: registry.KEPT_JOBS - 1]}
            assert set(os.listdir(jobs_folder())) == kept
    assert os.listdir(jobs_folder() / "annotated") == ["notes.txt"]
