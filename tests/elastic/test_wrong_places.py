"""An elastic job's files hold no secret, and go to no folder that is named after a URL."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from tests.cli.calling import failure, invoke
from waypost import elastic
from waypost.elastic.driver.event_log import EventLog
from waypost.elastic.report.log_files import logged_root
from waypost.errors import UsageError


def test_neither_the_event_log_nor_its_page_holds_a_secret(tmp_path):
    url = "sftp://me:HUNTER2@host/run?token=HUNTER2"
    with closing(EventLog(tmp_path / "events.jsonl")) as log:
        log.write("started", {"job": "a", "root": logged_root(url)})
        log.write("note", {"details": {"files": [url]}}, f"cannot read {url}")
        assert log.events()[0]["root"] == "sftp://me@host/run"
    invoke("report", log.path, "--output", tmp_path / "page.html")
    assert "HUNTER2" not in log.path.read_text() + (tmp_path / "page.html").read_text()


def test_a_url_that_was_handled_as_a_path_is_refused(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for option in ("checkpoint", "events"):
        with pytest.raises(UsageError, match="s3:/bucket"):
            elastic.run(print, workers=1, **{option: Path("s3://bucket/run")})
    assert "--output must be" in failure("report", "--output", "s3://bucket/page.html", status=2)
    assert os.listdir() == []
