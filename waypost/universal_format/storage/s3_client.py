"""Requests to one bucket: botocore sends each once, and this repeats those that may succeed until the deadline."""

import base64
import hashlib
import os
import re
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Any, TypeVar

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential

from waypost.errors import UsageError, WaypostError, some_of
from waypost.redaction import safe_line
from waypost.runtime.deadlines import current_timeout, note_setback, pause
from waypost.universal_format.storage.s3_options import S3Options
from waypost.universal_format.storage.s3_upload import Body

T = TypeVar("T")
Reply = dict[str, Any]

_FEW_TRIES = 3
_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 10.0
_MAX_SILENCE_SECONDS = 30.0
_MAX_CONNECTIONS = 32
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_PASSING = {
    *("RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete", "IncompleteBody", "BadDigest"),
    *("InternalError", "InternalFailure", "ServiceUnavailable", "IDPCommunicationError"),
    *("KMS.KMSInternalException", "KMS.DependencyTimeoutException", "KMS.KeyUnavailableException"),
}
# S3 passes on the codes of the services behind it, such as KMS and STS, often with the status 400.
_THROTTLED = re.compile(
    "Throttl|SlowDown|TooManyRequests|(Request|Bandwidth)LimitExceeded|(Limit|Throughput)ExceededException"
)
_RACES = {"ConditionalRequestConflict", "OperationAborted"}
_WRONG_SET_UP = {
    *("NoSuchBucket", "InvalidBucketName", "AuthorizationHeaderMalformed", "InvalidToken", "InvalidStorageClass"),
    *("AccessControlListNotSupported", "KMS.NotFoundException", "KMS.DisabledException"),
}
# A redirect that botocore could not follow, no credentials, no permission, and a store that takes no writes.
_WRONG_SET_UP_STATUSES = {301, 401, 403, 405}
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504, 509}
_BROKEN_TRANSFER = (
    exceptions.ConnectionError,
    exceptions.ConnectionClosedError,
    exceptions.IncompleteReadError,
    exceptions.ReadTimeoutError,
    exceptions.ResponseStreamingError,
    ResponseParserError,
)
_WRITES = ("PutObject", "CreateMultipartUpload")
_OUR_PARAMETERS = {"Bucket", "Key", "Body", "IfNoneMatch", "IfMatch", "ContentLength", "ContentMD5"}


class Fault(Enum):
    # Tried until the deadline; the second with credentials looked up anew.
    PASSING = auto()
    EXPIRED = auto()
    # Tried a few times, also with credentials looked up anew, in case they were being replaced.
    DOUBTFUL = auto()
    # Neither is tried again. The second says that no later request will do better.
    FINAL = auto()
    WRONG_SET_UP = auto()


_RETRIED = {Fault.PASSING, Fault.EXPIRED, Fault.DOUBTFUL}


class RequestError(OSError):
    """A failed request, with nothing of botocore's error attached, since that can hold credentials."""

    def __init__(self, reason: str, fault: Fault, code: str = "", status: int = 0) -> None:
        super().__init__(None, reason)
        self.fault, self.code, self.status = fault, code, status

    @property
    def is_permanent(self) -> bool:
        """Whether it shows, once its retries are spent, that the store cannot work as it is set up."""
        # Ceph reports a full bucket with a 403.
        if self.fault is Fault.PASSING or "Quota" in self.code:
            return False
        refused = self.code in _WRONG_SET_UP or self.status in _WRONG_SET_UP_STATUSES
        # botocore raises this one for any failure of a connection that it has no other class for.
        is_transport = str(self.strerror).startswith(exceptions.HTTPClientError.__name__)
        return refused or (self.fault in (Fault.DOUBTFUL, Fault.WRONG_SET_UP) and not is_transport)


class S3Client:
    def __init__(self, bucket: str, options: S3Options) -> None:
        self._bucket, self._options = bucket, options
        self._clients: dict[tuple[int, float], Any] = {}
        self._sends_md5 = False
        try:
            self._config(_MAX_SILENCE_SECONDS)
        except (TypeError, ValueError, exceptions.BotoCoreError) as error:
            raise UsageError(f"the S3 option config_kwargs is wrong: {self._scrub(str(error))}") from None
        if options.request:
            model = _session(None).get_service_model("s3")
            known = {name for write in _WRITES for name in model.operation_model(write).input_shape.members}
            if unknown := options.request.keys() - (known - _OUR_PARAMETERS):
                raise UsageError(f"unknown s3_additional_kwargs: {some_of(sorted(map(str, unknown)))}")

    def send(self, operation: str, **parameters: Any) -> Reply:
        """One try. Call it under `retrying`, with whatever else has to be done again if it fails."""
        client = self._client()
        model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[operation])
        extra = {name: value for name, value in self._options.request.items() if name in model.input_shape.members}
        reply: Reply = getattr(client, operation)(Bucket=self._bucket, **extra, **parameters)
        return reply

    def request(self, operation: str, **parameters: Any) -> Reply:
        return self.retrying(lambda: self.send(operation, **parameters))

    def put(self, operation: str, contents: memoryview, **parameters: Any) -> Reply:
        """Upload an object or a part. A checksum costs a pass over the data, so it goes only to a bucket that asks."""
        digest = {"ContentMD5": _md5(contents)} if self._sends_md5 else {}
        try:
            return self.retrying(lambda: self.send(operation, Body=Body(contents), **digest, **parameters))
        except RequestError as error:
            # Object Lock with a retention period refuses an upload that has no checksum.
            if digest or error.status != 400 or not re.search("content-?md5", str(error.strerror), re.IGNORECASE):
                raise
        self._sends_md5 = True
        return self.put(operation, contents, **parameters)

    def retrying(self, attempt: Callable[[], T], *, releasing: bool = False) -> T:
        """`releasing` is for clean-up after a failure, which gets a few tries even if its work was abandoned."""
        doubts = 0

        def give_up(state: RetryCallState) -> bool:
            nonlocal doubts
            error = state.outcome and state.outcome.exception()
            assert isinstance(error, RequestError)
            note_setback(str(error.strerror))
            if error.fault is not Fault.PASSING:
                self._clients = {}
            doubts += releasing or error.fault is Fault.DOUBTFUL
            # A supervisor gives up first, and says more; this is for work that has none.
            return doubts >= _FEW_TRIES or (state.seconds_since_start or 0) > current_timeout() + 1

        retrying = Retrying(
            retry=retry_if_exception(lambda error: isinstance(error, RequestError) and error.fault in _RETRIED),
            wait=wait_random_exponential(_BACKOFF_SECONDS, min(_MAX_BACKOFF_SECONDS, current_timeout() / 8)),
            stop=give_up,
            sleep=lambda seconds: pause(seconds, always=releasing),
            reraise=True,
        )
        return retrying(lambda: self._try(attempt))

    def _try(self, attempt: Callable[[], T]) -> T:
        try:
            return attempt()
        except (WaypostError, RequestError):
            raise
        except exceptions.ClientError as error:
            details, status = error.response.get("Error", {}), error.response["ResponseMetadata"]["HTTPStatusCode"]
            failure = self.refusal(details.get("Code") or "", details.get("Message") or "", status)
        except Exception as error:
            failure = RequestError(self._scrub(f"{type(error).__name__}: {error}"), _fault_of(error))
        raise failure

    def receipt(self, part: Reply) -> Reply:
        """What completing an upload must repeat from the reply to a part."""
        names = ("ETag", f"Checksum{self._options.request.get('ChecksumAlgorithm', '').upper()}")
        return {name: part[name] for name in names if name in part}

    def copy_source(self, key: str) -> Reply:
        """The parameters that name the source of a copy. A customer's encryption key is needed to read it too."""
        given = self._options.request
        encryption = {f"CopySource{name}": value for name, value in given.items() if name.startswith("SSECustomer")}
        return {"CopySource": {"Bucket": self._bucket, "Key": key}, **encryption}

    def refusal(self, code: str, message: str, status: int = 0) -> RequestError:
        reason, fault = self._scrub(f"{code}{f' ({status})' if status else ''}: {message}"), Fault.FINAL
        if code in _EXPIRED:
            fault = Fault.EXPIRED
        elif code in _PASSING | _RACES or _THROTTLED.search(code) or status in _PASSING_STATUSES:
            fault = Fault.PASSING
        elif status in (401, 403):
            reason, fault = f"{reason.rstrip('.')}; check the credentials and their permissions", Fault.DOUBTFUL
        return RequestError(reason, fault, code, status)

    def _client(self) -> Any:
        # A request that falls silent must leave time for another try. A forked child must not share connections.
        key = os.getpid(), min(max(current_timeout() / 3, 1.0), _MAX_SILENCE_SECONDS)
        # No lock, since a fork could copy it held; threads that race only make a spare client.
        if (client := self._clients.get(key)) is None:
            session = _session(self._options.profile)
            client = session.create_client("s3", config=self._config(key[1]), **self._options.client)
            client.meta.events.register("before-call.s3.DeleteObjects", _add_md5)
            client.meta.events.register("after-call.s3", _check_whole)
            client = self._clients.setdefault(key, client)
        return client

    def _config(self, silence_seconds: float) -> Any:
        given = self._options.config
        settings = {
            "connect_timeout": silence_seconds,
            "read_timeout": silence_seconds,
            "max_pool_connections": _MAX_CONNECTIONS,
            "tcp_keepalive": True,
            # The format has checksums of its own. These cost a pass over the data, and some stores reject them.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **given,
            "s3": {"payload_signing_enabled": False, **(given.get("s3") or {})},
            # botocore's retries know no deadline, and would go on after the work is abandoned.
            "retries": {"mode": "standard", "total_max_attempts": 1},
        }
        if self._options.anonymous:
            settings["signature_version"] = UNSIGNED
        return Config(**settings)

    def _scrub(self, text: str) -> str:
        """Stores and libraries quote the headers and arguments that they reject."""
        variables = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
        for secret in (*self._options.secrets, *map(os.environ.get, variables)):
            if isinstance(secret, str) and len(secret.strip()) >= 8:
                text = text.replace(secret.strip(), "***")
        text = re.sub(r"(Credential=|Invalid header value ).*", r"\1***", text)
        return safe_line(text)[:500]


def _fault_of(error: Exception) -> Fault:
    if isinstance(error, exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Fault.WRONG_SET_UP
    if isinstance(error, _BROKEN_TRANSFER):
        return Fault.PASSING
    # botocore has no class for a refresh that gave expired credentials.
    if isinstance(error, exceptions.CredentialRetrievalError) or "still expired" in str(error):
        return Fault.EXPIRED
    if isinstance(error, ValueError) and "Invalid endpoint" in str(error):
        return Fault.WRONG_SET_UP
    return Fault.DOUBTFUL if isinstance(error, exceptions.BotoCoreError) else Fault.FINAL


def _session(profile: str | None) -> Any:
    session = botocore.session.Session(profile=profile)
    session.register_component("data_loader", _loader())
    return session


@cache
def _loader() -> Any:
    """Shared, because parsing the description of S3 is most of what a new client costs."""
    return create_loader(os.environ.get("AWS_DATA_PATH"))


def _add_md5(params: dict[str, Any], **_: object) -> None:
    """Stores that predate botocore's newer checksums refuse a bulk delete without this one."""
    params["headers"]["Content-MD5"] = _md5(params["body"])


def _md5(contents: bytes | memoryview) -> str:
    return base64.b64encode(hashlib.md5(contents, usedforsecurity=False).digest()).decode()


def _check_whole(http_response: Any, model: Any, **_: object) -> None:
    """botocore takes a listing that was cut off after its headers for an empty one."""
    streamed = model.has_streaming_output and http_response.status_code < 300
    if not streamed and model.http["method"] != "HEAD" and http_response.status_code != 204:
        expected, actual = int(http_response.headers.get("Content-Length", 0)), len(http_response.content)
        if actual < expected:
            raise exceptions.IncompleteReadError(actual_bytes=actual, expected_bytes=expected)
