"""No message shows a URL's secret or a raw control code."""

import http.server
import logging
import pickle
import threading
import traceback

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import waypost
from waypost.cli.commands import app
from waypost.errors import as_waypost_error
from waypost.redaction import safe_text, without_secrets
from waypost.universal_format.storage import open_storage

SECRET = "HUNTER2"
CLEAR_SCREEN = "\x1b[2J"


@pytest.fixture(scope="module")
def refusing():
    """The address of a web server that refuses everything."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def refuse(self):
            self.send_error(403)

        do_GET = do_HEAD = do_PUT = do_POST = refuse

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("url", "shown", "address"),
    [
        ("https://host/a.pt?sig=a/b+c&x=1", "https://host/a.pt?***", "https://host/a.pt"),
        ("https://token@host/a", "https://***@host/a", "https://host/a"),
        ("https://token:x@host:8443/a", "https://***@host:8443/a", "https://host:8443/a"),
        ("ftp://me:p@ss@host/a@b", "ftp://me:***@host/a@b", "ftp://me@host/a@b"),
        ("ftp://me@home.org:a/b c?d@host/a", "ftp://me@home.org:***@host/a", "ftp://me@home.org@host/a"),
        ("zip://a::sftp://me:pw@host/b?k=v", "zip://a::sftp://me:***@host/b?***", "zip://a::sftp://me@host/b"),
        ("/cwd/ftp:/me:pw@host/a", "/cwd/ftp:/me:***@host/a", None),
        ("/a.pt?X-Amz-Signature=abc", "/a.pt?***", None),
    ],
)
def test_a_secret_is_masked_in_text_and_left_out_of_an_address(url, shown, address):
    for sentence in ("reading {} failed; ask me@home", "not '{}', but", "cannot open {}: why", "see {}."):
        assert safe_text(sentence.format(url)) == safe_text(sentence.format(shown)) == sentence.format(shown)
    assert without_secrets(url) == (address or url)


@pytest.mark.parametrize(
    "text",
    [
        "abfs://container@account.dfs.core.windows.net/run",
        "hdfs://name-node:8020/user/me@home",
        "hf://datasets/me/repository@main/a",
        "github://organization:repository@main/a",
        "http://[::1]:80/a@b",
        "/data/model.safetensors?download=true",
        "データ/é\nand a second line",
    ],
)
def test_what_is_no_secret_stays(text):
    assert safe_text(text) == without_secrets(text) == text


@pytest.mark.parametrize(
    "form",
    [
        "http://{host}/a.pt?token={secret}",
        "http://me:{secret}@{host}/run",
        "http://me:{secret}/x@{host}/run",
        "http://{secret}@{host}/run",
        "simplecache::http://{host}/run?a={secret}",
        "s3://key:{secret}@bucket/run",
        "unknown://me:{secret}@{host}/run?a={secret}",
        "http:/me:{secret}@{host}/run",
    ],
)
def test_no_command_error_or_traceback_shows_a_secret(refusing, form, tmp_path):
    url = form.format(host=refusing, secret=SECRET)
    commands = ("ls", "inspect", "verify", "gc", "doctor", "report")
    shown = [CliRunner().invoke(app, [name, url, *flags]).output for name in commands for flags in ([], ["--json"])]
    assert all(shown)
    for call in (
        waypost.load,
        waypost.open,
        lambda url: waypost.save(url, {"w": torch.zeros(1)}),
        lambda url: waypost.convert(url, tmp_path / "out", to="zarr"),
    ):
        with pytest.raises(waypost.WaypostError) as caught:
            call(url)
        shown += [*traceback.format_exception(caught.value), repr(caught.value)]
    assert [text for text in shown if SECRET in text] == []


def test_a_secret_that_a_library_quotes_alone_is_masked(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError(f"{SECRET}-of-azure is not a valid signature")

    storage = open_storage("memory://run", {"sas_token": f"{SECRET}-of-azure"})
    monkeypatch.setattr(type(storage._fs), "ls", fail)
    with pytest.raises(waypost.StorageError, match=r"\*\*\* is not a valid signature") as caught:
        storage.list("log")
    assert caught.value.__cause__ is None and caught.value.__suppress_context__


def test_a_name_from_a_checkpoint_is_escaped_in_errors_and_in_the_log(tmp_path, caplog):
    save_file({"weight": torch.ones(2, 2), CLEAR_SCREEN: torch.ones(2)}, tmp_path / "a.safetensors")
    state = {"model": torch.nn.Linear(2, 2, bias=False)}
    with pytest.raises(waypost.MismatchError, match=r"\\x1b\[2J"):
        waypost.load(tmp_path / "a.safetensors", into=state)
    waypost.load(tmp_path / "a.safetensors", into=state, strict=False)
    assert "\\x1b[2J" in "".join(caplog.messages)


def test_a_cause_is_kept_unless_a_traceback_must_not_show_it(caplog):
    plain, leaking = KeyError("weight"), RuntimeError("it failed")
    leaking.__cause__ = OSError(f"GET https://host/a?sig={SECRET} {CLEAR_SCREEN}")
    assert as_waypost_error(plain).__cause__ is plain and as_waypost_error(leaking).__cause__ is None
    logging.getLogger("waypost").error("reading %s", f"ftp://me:{SECRET}@host/100%", exc_info=leaking)
    assert SECRET not in caplog.text and "GET https://host/a?*** \\x1b[2J" in caplog.text


@pytest.mark.parametrize("kind", [waypost.DeadlineError, waypost.UsageError, waypost.UnusableStoreError])
def test_an_error_is_as_clean_in_another_process(kind):
    error = pickle.loads(pickle.dumps(kind(f"ftp://me:{SECRET}@host\n{CLEAR_SCREEN}")))
    assert type(error) is kind and str(error) == "ftp://me:***@host\n\\x1b[2J"
