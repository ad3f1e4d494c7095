"""Conversions with S3 on either side."""

import signal
from functools import partial

import pytest
import torch

import waypost
from tests.reshard.cases import assert_same_bits, checkpoint_of, expected_of
from tests.reshard.conversions import (
    ONE_THREAD,
    changes_made,
    fail_at,
    files_in,
    read_all,
    read_by_its_library,
    saved,
    stop_at,
    version_of,
    watching_changes,
    weights,
)
from tests.universal_format.saving import flip_bit

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Bucket:
    """The objects under one test's root, as a client other than waypost's sees them."""

    def __init__(self, server, root):
        self._server, self.root = server, root

    def _place(self, key):
        return {"Bucket": self._server.bucket, "Key": self._server.key_of(f"{self.root}/{key}")}

    def put(self, key, data):
        self._server.client.put_object(Body=data, **self._place(key))

    def delete(self, key):
        self._server.client.delete_object(**self._place(key))

    def listing(self):
        return self._server.keys(self.root)

    def download(self, name, folder):
        for key in self.listing():
            if f"{key}/".startswith(f"{name}/"):
                (folder / key).parent.mkdir(parents=True, exist_ok=True)
                (folder / key).write_bytes(self._server.client.get_object(**self._place(key))["Body"].read())
        return folder / name

    def assert_tidy(self):
        assert [key for key in self.listing() if "waypost-" in key or key.endswith(".tmp")] == []
        assert self._server.uploads(self.root) == []


@pytest.fixture
def bucket(s3_server, s3_root):
    return Bucket(s3_server, s3_root)


@pytest.mark.parametrize("to", ["sharded", "zarr", "dcp", "safetensors", "torch"])
def test_to_s3_within_it_and_back(tmp_path, bucket, to):
    expected = saved(tmp_path / "source.pt", weights())
    waypost.convert(tmp_path / "source.pt", f"{bucket.root}/first", to=to)
    waypost.convert(f"{bucket.root}/first", f"{bucket.root}/second" + "/" * (to not in ("safetensors", "torch")), to=to)
    assert_same_bits(read_by_its_library(bucket.download("second", tmp_path), to), expected)
    waypost.convert(f"{bucket.root}/second", tmp_path / "back", to="safetensors")
    assert_same_bits(read_by_its_library(tmp_path / "back", "safetensors"), expected)
    bucket.assert_tidy()


@pytest.mark.parametrize("case", ["ds_zero2_bf16", "hf_bin_sharded", "lightning_ckpt", "megatron_tp_per_rank"])
def test_other_frameworks_checkpoints_are_read_from_s3(tmp_path, bucket, case):
    for key, data in files_in(checkpoint_of(case)).items():
        bucket.put(key, data)
    waypost.convert(bucket.root, tmp_path / "out", to="safetensors", only="model")
    expected = {name: tensor for name, tensor in expected_of(case).items() if name.startswith("model/")}
    assert_same_bits(read_by_its_library(tmp_path / "out", "safetensors"), expected)


def test_what_is_on_s3_is_replaced_only_when_it_may_be(tmp_path, bucket):
    saved(source := tmp_path / "source.pt", weights())
    bucket.put("notes/a.txt", b"mine")
    waypost.convert(source, f"{bucket.root}/out", to="zarr")
    waypost.convert(source, f"{bucket.root}/out.pt", to="torch")
    before = bucket.listing()
    for origin, target, to, overwrite, message in [
        (source, "out", "zarr", False, "already exists"),
        (source, "out.pt", "torch", False, "already exists"),
        (source, "notes", "zarr", True, "is no checkpoint"),
        (source, "notes", "torch", True, "is a folder"),
        (source, "out.pt", "zarr", True, "is a file"),
        (f"{bucket.root}/out", "out", "sharded", True, "is or holds the source"),
        (f"{bucket.root}/out.pt", "out.pt", "torch", True, "is or holds the source"),
    ]:
        with pytest.raises(waypost.WaypostError, match=message):
            waypost.convert(origin, f"{bucket.root}/{target}", to=to, overwrite=overwrite)
    waypost.convert(source, f"{bucket.root}/dry", to="zarr", dry_run=True)
    assert bucket.listing() == before
    waypost.convert(source, f"{bucket.root}/out", to="dcp", overwrite=True)
    assert bucket.listing() == ["notes/a.txt", "out.pt", "out/.metadata", "out/__0_0.distcp"]


@pytest.mark.parametrize(
    ("to", "replacing", "number", "every"),
    [
        ("zarr", True, signal.SIGKILL, 5),
        ("sharded", False, signal.SIGINT, 3),
        ("safetensors", True, signal.SIGKILL, 1),
        ("torch", False, signal.SIGINT, 1),
    ],
)
def test_a_stopped_conversion_shows_no_half_and_is_carried_on(tmp_path, bucket, to, replacing, number, every):
    new, old = saved(source := tmp_path / "source.pt", weights()), saved(tmp_path / "old.pt", weights(1))

    def target_for(name):
        if replacing:
            waypost.convert(tmp_path / "old.pt", f"{bucket.root}/{name}", to=to)
        return f"{bucket.root}/{name}"

    changes, resumed = changes_made(source, target_for("whole"), to=to, overwrite=replacing), []
    marking = changes.index(("write", ".waypost-unfinished")) if to in ("zarr", "sharded") else 0
    assert not replacing or to != "zarr" or marking > changes.index(("write", "manifest.json"))
    for point in range(len(changes) - 1, -1, -every):
        target = target_for(name := f"at-{point}")
        stop_at(point, number, source, target, to=to, overwrite=replacing)
        ours = version_of(partial(read_all, target), new=new, old=old)
        version_of(partial(read_by_its_library, bucket.download(name, tmp_path), to), new=new, old=old)
        assert (ours == "new") == (point == len(changes) - 1), changes[point]
        if replacing and (to == "safetensors" or point <= marking):
            assert ours is not None, changes[point]
        # A target that is already whole cannot be told from a conversion that finished.
        resumed.append(waypost.convert(source, target, to=to, overwrite=replacing or ours == "new").resumed_bytes)
        assert version_of(partial(read_all, target), new=new) == "new"
    assert any(resumed)
    bucket.assert_tidy()


def test_a_real_multipart_upload_is_carried_on(tmp_path, bucket, s3_proxy):
    expected = saved(source := tmp_path / "source.pt", {"w": torch.arange(9 << 20, dtype=torch.int32)})
    s3_proxy.inject("403", match="PUT .*partNumber=2")
    with pytest.raises(waypost.StorageError, match="AccessDenied"):
        waypost.convert(source, target := f"{bucket.root}/out.pt", to="torch", memory=ONE_THREAD)
    assert all(key.startswith(".out.pt") for key in bucket.listing())
    s3_proxy.clear()
    s3_proxy.inject("503", match="PUT .*partNumber=3", times=1)
    s3_proxy.inject("lost", match="POST .*uploadId", times=1)
    assert waypost.convert(source, target, to="torch").resumed_bytes == 16 << 20
    assert sum("partNumber=1" in request for request in s3_proxy.requests) == 1
    assert_same_bits(read_by_its_library(bucket.download("out.pt", tmp_path), "torch"), expected)
    bucket.assert_tidy()


def test_objects_and_uploads_that_are_gone_are_redone(tmp_path, bucket, s3_server):
    expected = saved(source := tmp_path / "source.pt", weights())
    fail_at("write", source, f"{bucket.root}/folder", skipped=3, to="zarr")
    bucket.delete("folder/model/w/c.0.0")
    fail_at("complete_parts", source, f"{bucket.root}/file", to="torch")
    place = {"Bucket": s3_server.bucket, "Prefix": s3_server.key_of(bucket.root)}
    (upload,) = s3_server.client.list_multipart_uploads(**place)["Uploads"]
    s3_server.client.abort_multipart_upload(Bucket=s3_server.bucket, Key=upload["Key"], UploadId=upload["UploadId"])
    for name, to in (("folder", "zarr"), ("file", "torch")):
        report = waypost.convert(source, f"{bucket.root}/{name}", to=to)
        assert report.resumed_bytes < report.nbytes
        assert_same_bits(read_by_its_library(bucket.download(name, tmp_path), to), expected)
    bucket.assert_tidy()


@pytest.mark.parametrize(("to", "method"), [("zarr", "write"), ("torch", "complete_parts")])
def test_another_source_starts_afresh_only_when_told(tmp_path, bucket, to, method):
    saved(source := tmp_path / "source.pt", weights())
    fail_at(method, source, target := f"{bucket.root}/out", skipped=3 * (to == "zarr"), to=to)
    expected = saved(source, weights(1))
    with pytest.raises(waypost.StorageError, match="unfinished conversion of other files"):
        waypost.convert(source, target, to=to)
    assert waypost.convert(source, target, to=to, overwrite=True).resumed_bytes == 0
    assert_same_bits(read_all(target), expected)
    bucket.assert_tidy()


@pytest.mark.parametrize("to", ["sharded", "safetensors"])
def test_a_damaged_source_leaves_nothing(tmp_path, bucket, to):
    whole = torch.arange(4000.0)
    torch.save({"model": {"view": whole[:3000]}}, source := tmp_path / "source.pt")
    flip_bit(source, source.read_bytes().index(whole[5:9].numpy().tobytes()))
    with pytest.raises(waypost.CorruptError, match="does not match its CRC"):
        waypost.convert(source, f"{bucket.root}/out", to=to)
    assert bucket.listing() == []
    bucket.assert_tidy()


def test_the_old_checkpoint_and_its_neighbours_outlive_a_damaged_source(tmp_path, bucket, s3_server):
    old = saved(tmp_path / "old.pt", weights(1))
    waypost.convert(tmp_path / "old.pt", target := f"{bucket.root}/out", to="sharded", mesh=2)
    bucket.put("out/notes/a.txt", b"mine")
    before = bucket.listing()
    place = {"Bucket": s3_server.bucket, "Key": s3_server.key_of(f"{target}/other-run/data")}
    upload = s3_server.client.create_multipart_upload(**place)["UploadId"]
    large = {"w": torch.arange(17 << 18, dtype=torch.int32)}  # More than one part, also for the copy.
    new = saved(source := tmp_path / "source.pt", large)
    flip_bit(source, 100_000)
    with pytest.raises(waypost.CorruptError):
        waypost.convert(source, target, to="sharded", overwrite=True)
    assert bucket.listing() == before
    assert_same_bits(read_all(target), old)

    saved(source, large)
    waypost.convert(source, target, to="sharded", overwrite=True)
    assert_same_bits(read_all(target), new)
    assert [key for key in bucket.listing() if key in before] == ["out/log/000000000000000001.json", "out/notes/a.txt"]
    assert len(s3_server.uploads(bucket.root)) == 1
    s3_server.client.abort_multipart_upload(UploadId=upload, **place)
    bucket.assert_tidy()


def test_a_store_that_refuses_to_copy_keeps_the_old_checkpoint(tmp_path, bucket):
    old = saved(source := tmp_path / "source.pt", weights(1))
    waypost.convert(source, target := f"{bucket.root}/out", to="dcp")
    saved(source, weights())
    fail_at("copy", source, target, to="dcp", overwrite=True)
    assert_same_bits(read_all(target), old)


def test_starting_afresh_removes_only_what_the_unfinished_conversion_wrote(tmp_path, bucket):
    saved(source := tmp_path / "source.pt", weights())
    fail_at("write", source, target := f"{bucket.root}/out", skipped=3, to="zarr")
    bucket.put("out/notes.txt", b"mine")
    with pytest.raises(waypost.StorageError, match=r"holds notes\.txt and is no checkpoint"):
        waypost.convert(source, target, to="dcp", overwrite=True)
    assert bucket.listing() == ["out/notes.txt"]


def test_of_two_conversions_at_once_one_stops(tmp_path, bucket):
    expected = saved(source := tmp_path / "source.pt", weights())
    saved(tmp_path / "other.pt", weights(1))
    target, intruded = f"{bucket.root}/out", []

    def intrude(method, path):
        if path.endswith("c.0") and not intruded:
            intruded.append(path)
            with pytest.raises(waypost.StorageError, match="unfinished conversion of other files"):
                waypost.convert(tmp_path / "other.pt", target, to="zarr")
            waypost.convert(source, target, to="zarr")

    with watching_changes(intrude), pytest.raises(waypost.FencedError, match="another conversion has taken over"):
        waypost.convert(source, target, to="zarr", memory=ONE_THREAD)
    assert_same_bits(read_all(target), expected)
    bucket.assert_tidy()


def test_a_store_that_hangs_ends_the_conversion(tmp_path, bucket, s3_proxy):
    saved(tmp_path / "source.pt", weights())
    s3_proxy.inject("delay", match="PUT .*partNumber", seconds=30)
    with pytest.raises(waypost.DeadlineError, match="no progress for 2 s"):
        waypost.convert(tmp_path / "source.pt", f"{bucket.root}/out", to="torch", timeout=2)
