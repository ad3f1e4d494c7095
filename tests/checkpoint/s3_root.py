"""The fault tests' view of a root on S3; see `LocalRoot`."""

import contextlib
import io
import random
import threading
from pathlib import PurePosixPath
from unittest import mock
from urllib.parse import unquote

from botocore.awsrequest import AWSResponse
from botocore.httpsession import URLLib3Session
from urllib3 import HTTPResponse

from tests.checkpoint.faults import Gate


class S3Root:
    def __init__(self, url, server, get_proxy):
        self.url, self._server, self._get_proxy = url, server, get_proxy

    def __getstate__(self):
        return vars(self) | {"_get_proxy": None}

    def files(self, pattern="**/*"):
        return [path for path in self._server.keys(self.url) if pattern == "**/*" or PurePosixPath(path).match(pattern)]

    def attempts(self):
        paths = self._server.keys(f"{self.url}/checkpoints") + self._server.uploads(f"{self.url}/checkpoints")
        return sorted({path.partition("/")[0] for path in paths})

    def read(self, path):
        return self._server.client.get_object(**self._object(path))["Body"].read()

    def write(self, path, contents):
        self._server.client.put_object(**self._object(path), Body=contents)

    def remove(self, path):
        self._server.client.delete_object(**self._object(path))

    def scramble_times(self):
        """An object's time is that of its last write."""
        for path in random.sample(paths := self.files(), len(paths)):
            self.write(path, self.read(path))

    def make_unreadable(self):
        self._get_proxy().inject("403", match="log")

    def full(self):
        """No object of this process can hold a shard."""

        def refuse(request):
            if int(request.headers.get("Content-Length", 0)) > 8192:
                error = io.BytesIO(b"<Error><Code>QuotaExceeded</Code><Message>no space</Message></Error>")
                return AWSResponse(request.url, 507, {}, HTTPResponse(error, preload_content=False))

        return self._before_each_request(refuse)

    def before(self, verb, part, action):
        def call(request):
            # Asking for an object's size is no more a read than stat is.
            reads = request.method == "GET" and request.headers.get("Range") not in ("bytes=0-0", b"bytes=0-0")
            path = unquote(request.url.partition("?")[0]).partition(self._server.key_of(self.url))[2]
            if part in path and {"read": reads, "write": request.method == "PUT"}[verb]:
                action()

        return self._before_each_request(call)

    def before_each_change(self, action):
        def call(request):
            if request.method != "GET":
                action()

        return self._before_each_request(call)

    @contextlib.contextmanager
    def stalled(self, verb, part):
        with Gate() as gate, self.before(verb, part, gate):
            yield gate

    def _before_each_request(self, call):
        """Of waypost's in this process, which a proxy could not tell from another rank's. `call` may answer it."""
        real = URLLib3Session.send

        def send(session, request):
            ours = threading.current_thread().name.startswith("waypost")
            return (ours and call(request)) or real(session, request)

        return mock.patch.object(URLLib3Session, "send", send)

    def _object(self, path):
        return {"Bucket": self._server.bucket, "Key": f"{self._server.key_of(self.url)}/{path}"}
