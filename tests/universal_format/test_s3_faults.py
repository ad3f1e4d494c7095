"""Faults that pass are outlasted, and those that do not end loudly, with their cause and without credentials."""

import base64
import hashlib
import threading
import traceback

import numpy as np
import pytest

from tests.services.s3_server import KEY, SECRET
from tests.universal_format.saving import WEIGHT, Job, read
from waypost.errors import DeadlineError, StorageError, UnusableStoreError, WaypostError
from waypost.runtime.deadlines import supervise
from waypost.universal_format.run_listing import locate
from waypost.universal_format.storage import open_storage
from waypost.universal_format.storage.base import WRITE_CHUNK_BYTES

TWO_PARTS = np.random.default_rng(0).bytes(WRITE_CHUNK_BYTES + 5000)
# Each kind of request that writing, reading, listing and removing a large file makes.
REQUESTS = (r"POST .*\?uploads", "PUT .*partNumber=2", r"POST .*\?uploadId", "GET .*/f$", "list-type", r"\?delete")


def abandon(work, timeout):
    """The error that the deadline raises, once the work that it gave up on has ended."""
    ended = threading.Event()

    def run():
        try:
            work()
        finally:
            ended.set()

    with pytest.raises(DeadlineError) as caught:
        supervise(run, timeout)
    assert ended.wait(60)
    return str(caught.value)


@pytest.mark.parametrize("fault", ["503", "reset", "lost", "expired", "403", "throttled", "kms-throttled"])
def test_every_kind_of_request_is_tried_again(s3_root, s3_proxy, fault):
    rules = [s3_proxy.inject(fault, match=match, times=1) for match in REQUESTS]
    storage = open_storage(s3_root)
    storage.write("a/f", memoryview(TWO_PARTS))
    assert storage.read("a/f", len(TWO_PARTS)) == TWO_PARTS
    storage.remove("a")
    assert not storage.exists("a/f")
    assert [rule.hits for rule in rules] == [1] * len(rules)


def test_a_failure_inside_a_200_reply_is_tried_again(s3_root, s3_proxy):
    rule = s3_proxy.inject("error-in-200", match=r"POST .*\?uploadId", times=2)
    open_storage(s3_root).write("f", memoryview(TWO_PARTS))
    assert rule.hits == 2 and open_storage(s3_root).size("f") == len(TWO_PARTS)


@pytest.mark.parametrize("fault", ["truncated", "headers-only"])
def test_a_reply_that_breaks_off_is_neither_damage_nor_absence(s3_root, s3_proxy, fault):
    Job(s3_root).save(1)
    matches = ("list-type.*log", "log/0", "run/manifest", "checkpoints.*manifest", "tilings", "index-")
    rules = [s3_proxy.inject(fault, match=match, times=2) for match in matches]
    run, reader = locate(open_storage(s3_root))
    assert run.damage == [] and np.array_equal(read(reader, "w"), WEIGHT + 1)
    assert {rule.hits for rule in rules} == {2}


def test_a_read_goes_on_where_it_broke_off(s3_root, s3_proxy):
    storage, buffers = open_storage(s3_root), [memoryview(bytearray(size)) for size in (5, 3 << 20, 1 << 20)]
    storage.publish("f", TWO_PARTS[: 5 << 20])
    s3_proxy.inject("truncated", times=2)
    storage.read_into("f", 7, buffers)
    assert b"".join(buffers) == TWO_PARTS[7 : (4 << 20) + 12]
    assert len({headers["Range"] for headers in s3_proxy.headers[1:]}) == 3


def test_a_silent_request_is_tried_again_within_the_deadline(s3_root, s3_proxy):
    storage = open_storage(s3_root)
    storage.publish("f", b"1")
    s3_proxy.inject("delay", seconds=60, times=1)
    assert supervise(lambda: storage.read("f", 1), timeout=6) == b"1"


def test_an_outage_is_outlasted(s3_root, s3_proxy):
    job = Job(s3_root)
    s3_proxy.down()
    (timer := threading.Timer(1, s3_proxy.up)).start()
    job.save(1)
    timer.join()
    assert locate(job.storage)[1].manifest.step == 1


def test_new_credentials_are_picked_up_when_the_old_expire(s3_root, s3_proxy, monkeypatch, tmp_path):
    def keep_keys(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    keep_keys("old-key")
    storage = open_storage(s3_root)
    s3_proxy.inject("reply", times=1)
    storage.publish("f", b"1")
    keep_keys(KEY)
    s3_proxy.inject("expired", times=1)
    storage.publish("f", b"2")
    assert ["old-key" in headers["Authorization"] for headers in s3_proxy.headers] == [True, True, False]


@pytest.mark.parametrize(("fault", "cause"), [("503", "SlowDown"), ("expired", "ExpiredToken"), (None, "connect")])
def test_a_lasting_fault_ends_at_the_deadline_with_its_cause(s3_root, s3_proxy, fault, cause):
    s3_proxy.inject(fault) if fault else s3_proxy.down()
    message = abandon(lambda: open_storage(s3_root).publish("f", b"1"), timeout=1.5)
    assert f"writing {s3_root}/f" in message and cause in message


def test_an_abandoned_read_leaves_the_buffer_alone(s3_root, s3_proxy):
    storage = open_storage(s3_root, {"config_kwargs": {"read_timeout": 60}})
    storage.publish("f", b"1" * 1000)
    s3_proxy.inject("stalled", seconds=1.5)
    buffer = memoryview(bytearray(1000))
    abandon(lambda: storage.read_into("f", 0, [buffer]), timeout=0.5)
    assert not any(buffer[500:])


def test_a_failed_or_abandoned_upload_is_aborted_at_once(s3_server, s3_root, s3_proxy):
    def never_ready(nbytes):
        if nbytes == len(TWO_PARTS):
            raise WaypostError("staging failed")

    storage, contents = open_storage(s3_root), memoryview(TWO_PARTS)
    with pytest.raises(WaypostError, match="staging failed"):
        storage.write("f", contents, never_ready)
    s3_proxy.inject("503", match="partNumber=2")
    abandon(lambda: storage.write("f", contents), timeout=2)
    assert s3_server.uploads(s3_root) == s3_server.keys(s3_root) == []


def test_an_upload_that_the_store_only_claims_to_have_completed_is_an_error(s3_root, s3_proxy):
    storage = open_storage(s3_root)
    storage.publish("f", b"1")
    s3_proxy.inject("reply", match=r"POST .*\?uploadId", body=b"<CompleteMultipartUploadResult/>")
    with pytest.raises(StorageError, match="holds 1 bytes of the"):
        storage.write("f", memoryview(TWO_PARTS))


@pytest.mark.parametrize("match", ["", "list-type", "log/0"])
def test_a_lasting_403_fails_soon_and_is_never_an_empty_root(s3_root, s3_proxy, match):
    Job(s3_root).save(1)
    rule = s3_proxy.inject("403", match=match)
    with pytest.raises(UnusableStoreError, match=r"AccessDenied \(403\).*permissions"):
        locate(open_storage(s3_root))
    assert rule.hits == 3


def test_a_full_bucket_may_yet_be_freed(s3_root, s3_proxy):
    s3_proxy.inject("quota", match="PUT")
    with pytest.raises(StorageError, match="QuotaExceeded") as caught:
        open_storage(s3_root).publish("f", b"1")
    assert not isinstance(caught.value, UnusableStoreError)


def test_a_bucket_with_object_lock_gets_the_checksums_that_it_asks_for(s3_root, s3_proxy):
    s3_proxy.inject("object-lock", match="PUT")
    open_storage(s3_root).write("f", memoryview(TWO_PARTS))
    storage = open_storage(s3_root)
    assert storage.read("f", len(TWO_PARTS)) == TWO_PARTS and storage.create("slot", b"mine")
    asked = len(s3_proxy.headers)
    storage.publish("g", b"1")
    sent = [headers["Content-MD5"] for headers in s3_proxy.headers[asked:]]
    assert sent == [base64.b64encode(hashlib.md5(b"1").digest()).decode()]


@pytest.mark.parametrize("token", ["dummy-session-token", "dummy-session\n-token"])
def test_credentials_are_in_no_error_repr_or_file(s3_server, s3_root, s3_proxy, token):
    Job(s3_root).save(1)
    files = [open_storage(s3_root).read(path, 1 << 20) for path in s3_server.keys(s3_root)]
    s3_proxy.inject("403")
    storage = open_storage(s3_root, {"key": KEY, "secret": SECRET, "token": token})
    with pytest.raises(StorageError) as caught:
        storage.list("log")
    shown = f"{traceback.format_exception(caught.value)} {vars(storage)} {vars(storage._client)} {files}"
    assert [secret for secret in (KEY, SECRET, "dummy-session") if secret in shown] == []
