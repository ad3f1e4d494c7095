"""What is particular to S3: options, listings, uploads and the conditional write."""

import logging
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec.config
import numpy as np
import pytest

from tests.services.s3_server import KEY, SECRET
from tests.universal_format.saving import WEIGHT, Job, keep_last, read
from waypost.errors import NotFoundError, StorageError, UnusableStoreError, UsageError
from waypost.universal_format.log_records import attempt_folder, attempt_path
from waypost.universal_format.manifest import Identity
from waypost.universal_format.run_listing import locate
from waypost.universal_format.run_log import remove_attempt, sweep
from waypost.universal_format.storage import open_storage
from waypost.universal_format.storage.base import WRITE_CHUNK_BYTES, part_bytes
from waypost.universal_format.storage.s3 import _parts_at_once

NOWHERE = {"endpoint_url": "http://127.0.0.1:1", "key": KEY, "secret": SECRET}


def begin_upload(server, root, job, counter):
    """All that is left of an attempt whose process was killed during its first file."""
    folder = attempt_folder(Identity(job.writer.run, job.writer.epoch, counter), counter)
    path = f"{attempt_path(folder)}/data-00000.safetensors"
    server.client.create_multipart_upload(Bucket=server.bucket, Key=f"{server.key_of(root)}/{path}")
    return path


def test_a_commit_is_seen_at_once_behind_more_than_a_page_of_keys(s3_server, s3_root):
    def put(number):
        s3_server.client.put_object(Bucket=s3_server.bucket, Key=f"{s3_server.key_of(s3_root)}/log/.{number}")

    reader, job = open_storage(s3_root), Job(s3_root)
    job.save(1)
    assert locate(reader)[1].manifest.step == 1
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, range(1001)))
    job.save(2)
    assert locate(reader)[1].manifest.step == 2
    assert len(reader.list("log")) == 1004
    reader.remove("log")
    assert s3_server.keys(f"{s3_root}/log") == []


def test_a_short_page_is_not_the_last(s3_root, s3_proxy):
    storage = open_storage(s3_root)
    page = "<ListBucketResult><IsTruncated>{}</IsTruncated>{}</ListBucketResult>"
    key = f"<Contents><Key>{s3_root.split('/', 3)[3]}/a</Key></Contents>"
    s3_proxy.inject("reply", match="token=next", body=page.format("false", key).encode())
    s3_proxy.inject("reply", body=page.format("true", "<NextContinuationToken>next</NextContinuationToken>").encode())
    assert storage.list("") == ["a"]


def test_one_of_many_racing_creates_wins(s3_server, s3_root):
    storages = [open_storage(s3_root) for _ in range(4)]
    # moto checks the condition and writes in two steps, so there the racers go in turn.
    with ThreadPoolExecutor(4 if s3_server.kind == "seaweedfs" else 1) as pool:
        for slot in map(str, range(2)):
            won = list(pool.map(lambda i, slot=slot: storages[i].create(slot, b"%d" % i), range(4)))
            assert sum(won) == 1 and storages[0].read(slot, 1) == b"%d" % won.index(True)


@pytest.mark.parametrize(("fault", "match"), [("lost", "PUT .*slot$"), ("lost", "PUT .*tmp$"), ("409", "PUT .*slot$")])
def test_a_create_outlasts_a_lost_reply_or_a_conflict(s3_server, s3_root, s3_proxy, fault, match):
    rule = s3_proxy.inject(fault, match=match, times=1)
    assert open_storage(s3_root).create("slot", b"mine")
    assert not open_storage(s3_root).create("slot", b"your")
    assert rule.hits == 1 and s3_server.keys(s3_root) == ["slot"]


@pytest.mark.parametrize("fault", ["unconditional", "501"])
def test_a_store_without_conditional_writes_needs_the_single_writer_option(s3_root, s3_proxy, fault):
    s3_proxy.inject(fault, match="PUT .*tmp$")
    with pytest.raises(UnusableStoreError, match="single_writer=True"):
        open_storage(s3_root).create("slot", b"1")
    assert open_storage(s3_root, single_writer=True).create("slot", b"1")


def test_a_missing_bucket_is_not_an_empty_root(s3_root):
    with pytest.raises(UnusableStoreError, match="NoSuchBucket"):
        locate(open_storage("s3://no-such-bucket/run"))


def test_a_key_that_a_bulk_delete_refused_is_an_error(s3_root, s3_proxy):
    storage = open_storage(s3_root)
    storage.publish("a/b", b"1")
    result = "<DeleteResult><Error><Key>a/b</Key><Code>{}</Code><Message>no</Message></Error></DeleteResult>"
    for code in ("AccessDenied", "InternalError"):
        s3_proxy.inject("reply", match=r"POST .*\?delete", times=1, body=result.format(code).encode())
    with pytest.raises(StorageError, match=r"removing .* AccessDenied: no \(a/b\)"):
        storage.remove("a")
    storage.remove("a")
    assert not storage.exists("a/b")


@pytest.mark.parametrize("nbytes", [1, 10_000 * WRITE_CHUNK_BYTES, 10_000 * WRITE_CHUNK_BYTES + 1, 40 << 40])
def test_parts_are_within_the_limits_of_s3(nbytes):
    size = part_bytes(nbytes)
    assert 5 << 20 <= size <= 5 << 30 and size * 10_000 >= nbytes
    assert size <= size * _parts_at_once(size) <= max(size, 1 << 30)


def test_sweep_aborts_the_uploads_of_settled_attempts_alone(s3_server, s3_root):
    dead = Job(s3_root)
    first = begin_upload(s3_server, s3_root, dead, 1)
    sweep(dead.storage)
    assert s3_server.uploads(s3_root) == [first]
    job = Job(s3_root)
    job.save(1)
    begin_upload(s3_server, s3_root, job, 1)
    live = [begin_upload(s3_server, s3_root, job, counter) for counter in (2, 3)]
    sweep(job.storage)
    assert s3_server.uploads(s3_root) == live
    remove_attempt(job.storage, live[0].split("/")[1])
    assert s3_server.uploads(s3_root) == live[1:]
    assert np.array_equal(read(locate(job.storage)[1], "w"), WEIGHT + 1)


def test_a_store_that_will_not_list_uploads_costs_one_warning(s3_root, s3_proxy, caplog):
    s3_proxy.inject("403", match=r"GET .*\?uploads")
    job = Job(s3_root)
    for step in (1, 2):
        job.save(step, retain=keep_last(1))
        sweep(job.storage)
    assert len(job.storage.list("checkpoints")) == 1
    assert [record.levelno for record in caplog.records if "lifecycle rule" in record.message] == [logging.WARNING]


def test_a_commit_and_a_read_take_few_requests(s3_root, s3_proxy):
    job = Job(s3_root)
    job.save(1)
    s3_proxy.requests.clear()
    job.save(2, retain=keep_last(1))
    assert len(s3_proxy.requests) <= 10, s3_proxy.requests
    s3_proxy.requests.clear()
    read(locate(job.storage)[1], "w")
    assert len(s3_proxy.requests) <= 12, s3_proxy.requests


def test_a_forked_child_has_connections_of_its_own(s3_root):
    def work(name):
        for number in range(20):
            storage.publish(name, contents := f"{name}{number}".encode())
            assert storage.read(name, 100) == contents

    storage = open_storage(s3_root)
    storage.publish("warm", b"1")
    child = multiprocessing.get_context("fork").Process(target=work, args=("child",), daemon=True)
    child.start()
    work("parent")
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("source", ["options", "client_kwargs", "fsspec", "profile"])
def test_each_source_of_settings_reaches_the_request(s3_server, s3_root, s3_proxy, monkeypatch, tmp_path, source):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    (tmp_path / "keys").write_text(f"[mine]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    endpoint = {"endpoint_url": s3_proxy.endpoint}
    options = {
        "options": {"key": KEY, "secret": SECRET, **endpoint},
        "client_kwargs": {"client_kwargs": {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, **endpoint}},
        "profile": {"profile": "mine", **endpoint},
    }.get(source, {})
    if source == "fsspec":
        fsspec.config.conf["s3"] = {"key": KEY, "secret": SECRET, "anon": "false", "max_concurrency": 2, **endpoint}
    options |= {"config_kwargs": {"user_agent_extra": "ours"}, "s3_additional_kwargs": {"CacheControl": "no-store"}}
    storage = open_storage(s3_root.replace("s3:", "s3a:"), options)
    storage.publish("f", b"1")
    assert storage.read("f", 1) == b"1"
    headers = s3_proxy.headers[0]
    assert KEY in headers["Authorization"] and "ours" in headers["User-Agent"]
    assert headers["Cache-Control"] == "no-store"


def test_anonymous_requests_are_unsigned(s3_root, s3_proxy):
    s3_proxy.inject("reply", body=b"public")
    assert open_storage(s3_root, {"anon": True}).read("f", 10) == b"public"
    assert "Authorization" not in s3_proxy.headers[0]


def test_a_checksum_can_be_asked_for(s3_root):
    contents = np.random.default_rng(0).bytes(WRITE_CHUNK_BYTES + 1)
    storage = open_storage(s3_root, {"s3_additional_kwargs": {"ChecksumAlgorithm": "CRC32"}})
    storage.write("f", memoryview(contents))
    assert storage.read("f", len(contents)) == contents


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"endpoint": "x"}, "unknown storage_options for S3: endpoint"),
        ({"client_kwargs": {"region": "x"}}, "unknown client_kwargs for S3: region"),
        ({"config_kwargs": {"timeout": 1}}, "config_kwargs is wrong.*timeout"),
        ({"s3_additional_kwargs": {"Acl": "x"}}, "unknown s3_additional_kwargs: Acl"),
        ({"anon": "perhaps"}, "anon must be a bool"),
        ({"secret": None}, "key and secret go together"),
    ],
)
def test_wrong_options_are_refused_by_name(options, words):
    with pytest.raises(UsageError, match=words):
        open_storage("s3://bucket/run", NOWHERE | options)


@pytest.mark.parametrize("url", ["s3://", "s3://me:hun/ter@bucket/run", "s3://bucket/run?token=hunter"])
def test_a_url_with_no_bucket_or_with_credentials_is_refused_and_not_shown(url):
    with pytest.raises(UsageError, match="s3://bucket/prefix") as caught:
        open_storage(url, NOWHERE)
    assert "hun" not in str(caught.value)


def test_the_extra_is_named_if_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(UsageError, match=r"needs botocore.*waypost\[s3\]"):
        open_storage("s3://bucket/run", NOWHERE)


def test_a_chained_url_sees_what_others_do_and_removes_only_its_own(s3_server, s3_root):
    chained = open_storage(f"dir::{s3_root}[1]")
    with pytest.raises(NotFoundError):
        locate(chained)
    for root in (f"{s3_root}[1]", f"{s3_root}1"):
        for path in ("a/1/x", "a/10/x", "a/2/x"):
            open_storage(root).publish(path, b"1")
            assert path.split("/")[1] in chained.list("a")
    chained.remove("a/1")
    assert s3_server.keys(f"{s3_root}[1]") == ["a/10/x", "a/2/x"]
    assert len(s3_server.keys(f"{s3_root}1")) == 3
