"""S3 and the stores that speak its protocol. Nothing is cached, and only NoSuchKey ever means absent."""

import logging
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from waypost.errors import StorageError, UsageError, WaypostError
from waypost.runtime.deadlines import in_parallel, unless_abandoned
from waypost.universal_format.storage.base import PartStorage, Ready, always_ready, joined, part_bytes
from waypost.universal_format.storage.s3_client import FailureKind, Reply, RequestError, S3Client, read_options

T = TypeVar("T")

_log = logging.getLogger("waypost")
_RANGE_PAST_END = 416
_MAX_KEYS_PER_DELETE = 1000
_MAX_UPLOAD_THREADS, _MAX_BYTES_IN_FLIGHT = 8, 1 << 30
# Small enough to be still in cache when it is copied to its place.
_RECEIVE_BYTES = 1 << 20


class S3Storage(PartStorage):
    read_threads = 8
    read_bytes = 16 << 20

    def __init__(self, url: str, options: Mapping[str, Any], *, single_writer: bool = False) -> None:
        bucket, self._root = _split_url(url)
        super().__init__(url, single_writer=single_writer)
        self._client = S3Client(bucket, read_options(options))
        self._warned_of_uploads = False

    def list(self, folder: str) -> list[str]:
        prefix = self._prefix(folder)
        names = {key[len(prefix) :].rstrip("/") for key in self._keys("listing", folder, Delimiter="/")}
        return sorted(names - {""})

    def size(self, path: str) -> int:
        return self.stamp(path)[0]

    def stamp(self, path: str) -> tuple[int, str]:
        with self._call("reading", path):
            return self._stamp(path)

    def read(self, path: str, max_bytes: int) -> bytes:
        def attempt() -> bytes:
            reply = self._client.send("get_object", Key=self._key(path))
            with closing(reply["Body"]) as body:
                if reply.get("ContentLength", 0) > max_bytes:
                    raise self._too_large(path, reply["ContentLength"], max_bytes)
                contents = bytearray()
                while len(contents) <= max_bytes and (chunk := body.read(_RECEIVE_BYTES)):
                    contents += chunk
            if len(contents) > max_bytes:
                raise self._too_large(path, len(contents), max_bytes)
            return bytes(contents)

        with self._call("reading", path):
            return self._get(attempt)

    def read_into(self, path: str, start: int, buffers: Sequence[memoryview]) -> None:
        left = [buffer for buffer in reversed(buffers) if len(buffer)]
        stop = start + sum(map(len, left))

        def attempt() -> None:
            nonlocal start  # so that another try goes on where this one broke off
            reply = self._client.send("get_object", Key=self._key(path), Range=f"bytes={start}-{stop - 1}")
            with closing(reply["Body"]) as body:
                if start and "ContentRange" not in reply and reply.get("ContentLength") != 0:
                    raise RequestError("the store ignores byte ranges", FailureKind.MISCONFIGURED)
                while left:
                    # Not received into the caller's buffers, since a stuck call could write after it was abandoned.
                    # A reply that breaks off raises, so an empty read means that the object ends here.
                    if not (data := memoryview(body.read(min(_RECEIVE_BYTES, stop - start)))):
                        raise self._cut_short(path)
                    start += len(data)
                    with unless_abandoned():
                        _scatter(data, left)

        if left:
            with self._call("reading", path), _ignoring(_RANGE_PAST_END):
                return self._get(attempt)
            raise self._cut_short(path)

    def write(self, path: str, contents: memoryview, ready: Ready = always_ready) -> None:
        step = part_bytes(len(contents))
        ready(min(step, len(contents)))
        if len(contents) <= step:
            with self._call("writing", path):
                self._client.put("put_object", contents, Key=self._key(path))
            return
        token = self.begin_parts(path, len(contents))

        def send_part(start: int) -> Reply:
            part = contents[start : start + step]
            ready(start + len(part))
            return self.write_part(path, token, start // step, start, part)

        try:
            tasks = (partial(send_part, start) for start in range(0, len(contents), step))
            self.complete_parts(path, token, in_parallel(tasks, _parts_at_once(step)), len(contents))
        except BaseException:
            # If this fails too, the next sweep finds the upload.
            with suppress(WaypostError):
                self.abort_parts(path, token)
            raise

    def begin_parts(self, path: str, nbytes: int) -> str:
        with self._call("writing", path):
            return str(self._client.request("create_multipart_upload", Key=self._key(path))["UploadId"])

    def takes_parts(self, path: str, token: str) -> bool:
        with self._call("writing", path), _ignoring("NoSuchUpload"):
            # Some stores list an upload that is gone as an empty one, and restarting an empty one costs nothing.
            return bool(self._client.request("list_parts", MaxParts=1, **self._upload(path, token)).get("Parts"))
        return False

    def write_part(self, path: str, token: str, number: int, start: int, contents: memoryview) -> Reply:
        with self._call("writing", path):
            reply = self._client.put("upload_part", contents, PartNumber=number + 1, **self._upload(path, token))
        return {"PartNumber": number + 1, **self._client.receipt(reply)}

    def complete_parts(self, path: str, token: str, receipts: Sequence[Reply], nbytes: int) -> None:
        upload = self._upload(path, token)
        with self._call("writing", path):
            with _ignoring("NoSuchUpload"):  # An earlier try, whose reply was lost, may have completed the upload.
                self._client.request("complete_multipart_upload", MultipartUpload={"Parts": receipts}, **upload)
            try:
                size, _ = self._stamp(path)
            except FileNotFoundError:
                raise RequestError("the upload was aborted, perhaps by a newer writer", FailureKind.FINAL) from None
            if size != nbytes:
                raise RequestError(f"the store holds {size} bytes of the {nbytes} that were sent", FailureKind.FINAL)

    def abort_parts(self, path: str, token: str) -> None:
        with self._call("writing", path, always=True):
            self._abort(self._upload(path, token), is_cleanup=True)

    def copy(self, path: str, new_path: str) -> None:
        """Copy an object within the store, so that its bytes do not pass through this process."""
        nbytes, source = self.size(path), self._client.copy_source(self._key(path))
        if nbytes <= (step := part_bytes(nbytes)):
            with self._call("writing", new_path):
                self._client.request("copy_object", Key=self._key(new_path), **source)
            return
        token = self.begin_parts(new_path, nbytes)

        def copy_part(start: int) -> Reply:
            number, span = start // step + 1, f"bytes={start}-{min(start + step, nbytes) - 1}"
            part = {"PartNumber": number, "CopySourceRange": span, **self._upload(new_path, token)}
            with self._call("writing", new_path):
                reply = self._client.request("upload_part_copy", **part, **source)
            return {"PartNumber": number, **self._client.receipt(reply["CopyPartResult"])}

        tasks = (partial(copy_part, start) for start in range(0, nbytes, step))
        self.complete_parts(new_path, token, in_parallel(tasks, _parts_at_once(step)), nbytes)

    def publish(self, path: str, contents: bytes) -> None:
        self.write(path, memoryview(contents))

    def remove(self, path: str) -> None:
        keys = {self._prefix(path), *self._keys("removing", path)}
        # Some stores keep folders, and list an empty one until it is deleted by name, after what was in it.
        for key in tuple(keys):
            while len(key := posixpath.dirname(key)) > len(self._key(path)):
                keys.add(f"{key}/")
        to_delete = sorted((keys | {self._key(path)}) - {""}, reverse=True)
        for start in range(0, len(to_delete), _MAX_KEYS_PER_DELETE):
            with self._call("removing", path):
                self._client.retrying(partial(self._delete, to_delete[start : start + _MAX_KEYS_PER_DELETE]))

    def remove_file(self, path: str) -> None:
        with self._call("removing", path), _ignoring("NoSuchKey"):
            self._client.request("delete_object", Key=self._key(path))

    def abort_writes(self, folder: str, is_dead: Callable[[str], bool]) -> None:
        prefix = self._prefix(folder)
        try:
            for upload in tuple(self._uploads(folder)):
                if upload["Key"].startswith(prefix) and is_dead(upload["Key"][len(prefix) :]):
                    with self._call("aborting an upload in", folder):
                        self._abort(upload)
        except StorageError as error:
            if not isinstance(error.__cause__, RequestError) or error.__cause__.status not in (403, 405, 501):
                raise
            if not self._warned_of_uploads:
                self._warned_of_uploads = True
                _log.warning("unfinished uploads stay, and are billed, unless a lifecycle rule ends them: %s", error)

    def _is_permanent(self, error: Exception) -> bool:
        return isinstance(error, RequestError) and error.is_permanent

    def _create_exclusively(self, path: str, contents: bytes) -> bool:
        self._check_exclusive_create(path, self._put_if_absent)
        return self._put_if_absent(path, contents)

    def _put_if_absent(self, path: str, contents: bytes) -> bool:
        with self._call("writing", path):
            try:
                self._client.put("put_object", memoryview(contents), Key=self._key(path), IfNoneMatch="*")
            except RequestError as error:
                if error.status == 412:
                    return False
                if error.status == 501:
                    raise self._no_exclusive_create() from error
                raise
        return True

    def _upload(self, path: str, token: str) -> Reply:
        return {"Key": self._key(path), "UploadId": token}

    def _abort(self, upload: Reply, *, is_cleanup: bool = False) -> None:
        with _ignoring("NoSuchUpload"):
            self._client.retrying(lambda: self._client.send("abort_multipart_upload", **upload), is_cleanup=is_cleanup)

    def _stamp(self, path: str) -> tuple[int, str]:
        # A one-byte GET, since the reply to a HEAD has no error code to show a missing bucket or an expired token.
        def attempt() -> tuple[int, str]:
            reply = self._client.send("get_object", Key=self._key(path), Range="bytes=0-0")
            with closing(reply["Body"]) as body:
                if "ContentRange" not in reply:
                    return int(reply["ContentLength"]), reply.get("ETag", "")
                body.read()  # keeps the connection usable
            return int(reply["ContentRange"].rpartition("/")[2]), reply.get("ETag", "")

        with _ignoring(_RANGE_PAST_END):
            return self._get(attempt)
        return 0, ""

    def _get(self, attempt: Callable[[], T]) -> T:
        with _ignoring("NoSuchKey"):
            return self._client.retrying(attempt)
        raise FileNotFoundError

    def _delete(self, keys: Sequence[str]) -> None:
        reply = self._client.send("delete_objects", Delete={"Objects": [{"Key": key} for key in keys], "Quiet": True})
        for error in reply.get("Errors", ()):
            if error.get("Code") != "NoSuchKey":
                raise self._client.refusal(error.get("Code", ""), f"{error.get('Message')} ({error.get('Key')})")

    def _keys(self, verb: str, folder: str, **parameters: Any) -> Iterator[str]:
        while True:
            with self._call(verb, folder):
                page = self._client.request("list_objects_v2", Prefix=self._prefix(folder), **parameters)
                if "IsTruncated" not in page:
                    raise RequestError("the reply is not a listing; check the endpoint", FailureKind.MISCONFIGURED)
            yield from (found["Key"] for found in page.get("Contents", ()))
            yield from (found["Prefix"] for found in page.get("CommonPrefixes", ()))
            if not page["IsTruncated"]:
                return
            parameters["ContinuationToken"] = page["NextContinuationToken"]

    def _uploads(self, folder: str) -> Iterator[Reply]:
        markers: dict[str, str] = {}
        while True:
            with self._call("listing the uploads in", folder):
                page = self._client.request("list_multipart_uploads", Prefix=self._prefix(folder), **markers)
            yield from ({"Key": found["Key"], "UploadId": found["UploadId"]} for found in page.get("Uploads", ()))
            following = {name: at for name in ("KeyMarker", "UploadIdMarker") if (at := page.get(f"Next{name}"))}
            if not page.get("IsTruncated") or following == markers:
                return
            markers = following

    def _key(self, path: str) -> str:
        return joined(self._root, path).rstrip("/")

    def _prefix(self, folder: str) -> str:
        return posixpath.join(self._key(folder), "")


def _split_url(url: str) -> tuple[str, str]:
    """The bucket, and the key of the root."""
    bucket, _, key = url.partition("://")[2].partition("/")
    if not bucket or ":" in bucket or "@" in bucket or "?" in url:
        # The URL is not shown, because what is wrong with it may be a secret.
        raise UsageError("an S3 location is s3://bucket/prefix; credentials and the endpoint go in storage_options")
    return bucket, "/".join(filter(None, key.split("/")))


@contextmanager
def _ignoring(code_or_status: str | int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if code_or_status not in (error.code, error.status):
            raise


def _parts_at_once(bytes_per_part: int) -> int:
    return min(max(_MAX_BYTES_IN_FLIGHT // bytes_per_part, 1), _MAX_UPLOAD_THREADS)


def _scatter(data: memoryview, left: list[memoryview]) -> None:
    """Copy `data` into the buffers of the stack `left`, last first, and leave on the stack what is still unfilled."""
    while data:
        buffer = left.pop()
        count = min(len(buffer), len(data))
        buffer[:count], data = data[:count], data[count:]
        if count < len(buffer):
            left.append(buffer[count:])
