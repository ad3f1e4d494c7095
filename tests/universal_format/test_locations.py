"""What was meant for a store never goes to a local folder."""

import os
from pathlib import Path

import pytest
import torch

import waypost
from tests.cli.calling import failure
from waypost.errors import UsageError
from waypost.universal_format.storage import local_path, location_of, open_storage


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


@pytest.mark.parametrize("url", ["", None, 3, "a\0b"])
def test_what_is_no_location_is_refused(url):
    with pytest.raises(UsageError, match="path or a URL"):
        open_storage(url)


@pytest.mark.parametrize("scheme", ["s3", "S3", "gs", "abfs", "https", "file", "simplecache::s3", "our-own"])
@pytest.mark.parametrize(
    "mangle", [Path, os.path.normpath, os.path.abspath, lambda url: Path(url).resolve(), lambda url: f"./{url}"]
)
def test_a_url_that_was_handled_as_a_path_is_refused(scheme, mangle):
    with pytest.raises(UsageError, match="Pass the URL as a str"):
        open_storage(mangle(f"{scheme}://bucket/run"))
    with pytest.raises(UsageError, match="local_dir must be the path of a folder"):
        local_path("local_dir", mangle(f"{scheme}://bucket/run"))


def test_a_folder_that_the_mistake_has_made_already_is_refused_too():
    os.makedirs("s3:/bucket/run")
    with pytest.raises(UsageError, match="s3:// URL"):
        open_storage(Path("s3://bucket/run"))


@pytest.mark.parametrize("path", ["runs/12:30:05/a", "lr:0.1/a", "mine:/a", "a/C:/b"])
def test_other_paths_with_colons_are_local(path):
    os.mkdir("mine:")
    assert open_storage(path).url == os.path.abspath(path)


def test_a_cloud_path_object_means_its_url_and_not_its_cache():
    class CloudPath:
        def __str__(self):
            return "s3://bucket/run"

        def __fspath__(self):
            return "/tmp/cache/bucket/run"

    assert location_of(CloudPath()) == "s3://bucket/run"


def test_no_entry_point_makes_the_folder(tmp_path):
    wrong, good, state = Path("s3://bucket") / "run", tmp_path / "good", {"w": torch.zeros(1)}
    waypost.save(good, state)
    for call in (
        lambda: waypost.Checkpointer(wrong, state),
        lambda: waypost.Checkpointer(good, state, staging_dir=wrong),
        lambda: waypost.Checkpointer(good, state, local_dir=wrong),
        lambda: waypost.Follower(wrong, state),
        lambda: waypost.save(wrong, state),
        lambda: waypost.load(wrong),
        lambda: waypost.open(wrong),
        lambda: waypost.convert(good, wrong, to="zarr"),
        lambda: waypost.convert(wrong, "out", to="zarr"),
    ):
        with pytest.raises(UsageError, match="s3:"):
            call()
    for command in ("ls", "inspect", "verify", "gc", "doctor", "report"):
        assert "s3:// URL" in failure(command, wrong, status=2)
    assert os.listdir() == []
