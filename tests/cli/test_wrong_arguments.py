"""A URL in the wrong place on the command line is neither shown with its secret nor made into a folder."""

import os

from tests.cli.calling import failure, invoke


def test_the_parser_does_not_quote_a_secret():
    for arguments in (["ls", "run"], []):
        shown = invoke(*arguments, "ftp://me:HUNTER2@host", status=2).output
        assert "ftp://me:***@host" in shown and "HUNTER2" not in shown


def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for arguments in (["demo", "--root"], ["doctor", "--staging-dir"], ["doctor", "--local-dir"]):
        assert "s3:/" in failure(*arguments, "s3://bucket/run", status=2)
    assert os.listdir() == []
