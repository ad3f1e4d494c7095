"""Requests to one S3 bucket: making botocore's client from s3fs-style options, and retrying until the deadline."""

import base64
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, TypeVar

import botocore.session
import fsspec.config
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential

from waypost.errors import UsageError, WaypostError, some_of
from waypost.redaction import safe_line
from waypost.runtime.deadlines import current_timeout, note_retry_cause, pause, raise_if_abandoned

T = TypeVar("T")
Reply = dict[str, Any]

_FEW_TRIES = 3
_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 10.0
_MAX_SILENCE_SECONDS = 30.0
_MAX_CONNECTIONS = 32
_SEND_BYTES = 1 << 20
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_TRANSIENT = {
    *("RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete", "IncompleteBody", "BadDigest"),
    *("InternalError", "InternalFailure", "ServiceUnavailable", "IDPCommunicationError"),
    *("KMS.KMSInternalException", "KMS.DependencyTimeoutException", "KMS.KeyUnavailableException"),
    *("ConditionalRequestConflict", "OperationAborted"),  # races with another request
}
# S3 passes on the codes of the services behind it, such as KMS and STS, often with the status 400.
_THROTTLED = re.compile(
    "Throttl|SlowDown|TooManyRequests|(Request|Bandwidth)LimitExceeded|(Limit|Throughput)ExceededException"
)
_MISCONFIGURED = {
    *("NoSuchBucket", "InvalidBucketName", "AuthorizationHeaderMalformed", "InvalidToken", "InvalidStorageClass"),
    *("AccessControlListNotSupported", "KMS.NotFoundException", "KMS.DisabledException"),
}
# A redirect that botocore could not follow, no credentials, no permission, and a store that takes no writes.
_MISCONFIGURED_STATUSES = {301, 401, 403, 405}
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504, 509}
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

_CREDENTIALS = {"key": "aws_access_key_id", "secret": "aws_secret_access_key", "token": "aws_session_token"}
_ALIASES = {"username": "key", "password": "secret"}
_OPTION_TYPES: dict[str, type] = {
    **dict.fromkeys([*_CREDENTIALS, "profile", "endpoint_url"], str),
    **dict.fromkeys(["anon", "use_ssl", "requester_pays"], bool),
    **dict.fromkeys(["client_kwargs", "config_kwargs", "s3_additional_kwargs"], Mapping),
}
# Accepted and ignored, since nothing is cached.
_IGNORED = {"use_listings_cache", "skip_instance_cache"}
_CLIENT_ARGUMENTS = {*_CREDENTIALS.values(), "region_name", "endpoint_url", "use_ssl", "verify", "aws_account_id"}
_TRUTH = {"true": True, "1": True, "false": False, "0": False, "": False}


@dataclass(frozen=True, repr=False)
class S3Options:
    profile: str | None
    anonymous: bool
    # For botocore's `create_client`, for its `Config`, and for every request that takes them.
    client: dict[str, Any]
    config: dict[str, Any]
    request: dict[str, Any]


def read_options(given: Mapping[str, Any]) -> S3Options:
    if unknown := given.keys() - _OPTION_TYPES.keys() - _ALIASES.keys() - _IGNORED:
        names = some_of(sorted(map(str, unknown)))
        raise UsageError(f"unknown storage_options for S3: {names}; there are {', '.join(_OPTION_TYPES)}")
    options: dict[str, Any] = {}
    # fsspec's configuration also serves s3fs itself, so its unknown options are ignored.
    for source in (fsspec.config.conf.get("s3", {}), fsspec.config.conf.get("s3a", {}), given):
        for alias, value in source.items():
            if (name := _ALIASES.get(alias, alias)) in _OPTION_TYPES and value is not None:
                options[name] = _checked(name, value)
    client = dict(options.get("client_kwargs", {}))
    if unknown := client.keys() - _CLIENT_ARGUMENTS:
        raise UsageError(f"unknown client_kwargs for S3: {some_of(sorted(map(str, unknown)))}")
    client |= {argument: options[name] for name, argument in _CREDENTIALS.items() if name in options}
    for name in options.keys() & {"endpoint_url", "use_ssl"}:
        if name in given or name not in client:
            client[name] = options[name]
    if bool(client.get("aws_access_key_id")) != bool(client.get("aws_secret_access_key")):
        raise UsageError("the S3 options key and secret go together, and only one is set")
    request = dict(options.get("s3_additional_kwargs", {}))
    if options.get("requester_pays"):
        request["RequestPayer"] = "requester"
    config = dict(options.get("config_kwargs", {}))
    return S3Options(options.get("profile"), options.get("anon", False), client, config, request)


def _checked(name: str, value: object) -> object:
    kind = _OPTION_TYPES[name]
    if kind is bool and isinstance(value, str):  # as FSSPEC_S3_ANON gives it
        value = _TRUTH.get(value.lower(), value)
    if not isinstance(value, kind):
        raise UsageError(f"the S3 option {name} must be a {kind.__name__}, not a {type(value).__name__}")
    return value


class FailureKind(Enum):
    # Retried until the deadline. All retried kinds but TRANSIENT also reload the credentials.
    TRANSIENT = auto()
    EXPIRED = auto()
    # Retried a few times, in case credentials were being replaced. UNKNOWN_TRANSPORT never counts as permanent.
    SUSPECT = auto()
    UNKNOWN_TRANSPORT = auto()
    # Not retried. MISCONFIGURED means that no later request will do better.
    FINAL = auto()
    MISCONFIGURED = auto()


_RETRIED_BRIEFLY = {FailureKind.SUSPECT, FailureKind.UNKNOWN_TRANSPORT}
_RETRIED = {FailureKind.TRANSIENT, FailureKind.EXPIRED, *_RETRIED_BRIEFLY}


class RequestError(OSError):
    """A failed request, with nothing of botocore's error attached, since that can hold credentials."""

    def __init__(self, reason: str, kind: FailureKind, code: str = "", status: int = 0) -> None:
        super().__init__(None, reason)
        self.kind, self.code, self.status = kind, code, status

    @property
    def is_permanent(self) -> bool:
        """Whether this failure, with its retries spent, shows that the store cannot work as it is configured."""
        # Ceph reports a full bucket with a 403.
        if self.kind is FailureKind.TRANSIENT or "Quota" in self.code:
            return False
        refused = self.code in _MISCONFIGURED or self.status in _MISCONFIGURED_STATUSES
        return refused or self.kind in (FailureKind.SUSPECT, FailureKind.MISCONFIGURED)


class _UploadBody:
    """A buffer with as much of a file's interface as botocore needs, so that it is sent without a copy."""

    def __init__(self, contents: memoryview) -> None:
        self._contents, self._at = contents, 0

    def __len__(self) -> int:
        return len(self._contents)

    def read(self, size: int = -1) -> memoryview | bytes:
        # Abandoned work must not complete a request: its buffer may hold another step by now.
        raise_if_abandoned()
        # Return more than was asked for: the sender accepts that, and each call competes with training for the GIL.
        chunk = self._contents[self._at :] if size < 0 else self._contents[self._at :][: max(size, _SEND_BYTES)]
        self._at += len(chunk)
        return chunk if len(chunk) else b""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: len(self)}[whence]
        return self._at

    def tell(self) -> int:
        return self._at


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
        """Send a request once. Call this under `retrying`, together with whatever else a retry must repeat."""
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
            return self.retrying(lambda: self.send(operation, Body=_UploadBody(contents), **digest, **parameters))
        except RequestError as error:
            # Object Lock with a retention period refuses an upload that has no checksum.
            if digest or error.status != 400 or not re.search("content-?md5", str(error.strerror), re.IGNORECASE):
                raise
        self._sends_md5 = True
        return self.put(operation, contents, **parameters)

    def retrying(self, attempt: Callable[[], T], *, is_cleanup: bool = False) -> T:
        """Repeat `attempt` while it may yet succeed. Clean-up gets a few tries, even if abandoned."""
        brief_tries = 0

        def give_up(state: RetryCallState) -> bool:
            nonlocal brief_tries
            error = state.outcome and state.outcome.exception()
            assert isinstance(error, RequestError)
            note_retry_cause(str(error.strerror))
            if error.kind is not FailureKind.TRANSIENT:
                self._clients = {}
            brief_tries += is_cleanup or error.kind in _RETRIED_BRIEFLY
            # Under `supervise` the deadline fires first, with a better message. This limit is for unsupervised calls.
            return brief_tries >= _FEW_TRIES or (state.seconds_since_start or 0) > current_timeout() + 1

        retrying = Retrying(
            retry=retry_if_exception(lambda error: isinstance(error, RequestError) and error.kind in _RETRIED),
            wait=wait_random_exponential(_BACKOFF_SECONDS, min(_MAX_BACKOFF_SECONDS, current_timeout() / 8)),
            stop=give_up,
            sleep=lambda seconds: pause(seconds, always=is_cleanup),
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
            failure = RequestError(self._scrub(f"{type(error).__name__}: {error}"), _kind_of(error))
        raise failure

    def receipt(self, part: Reply) -> Reply:
        """The fields of a part's reply that the request to complete the upload must repeat."""
        names = ("ETag", f"Checksum{self._options.request.get('ChecksumAlgorithm', '').upper()}")
        return {name: part[name] for name in names if name in part}

    def copy_source(self, key: str) -> Reply:
        """The parameters that name the source of a copy. A customer's encryption key is needed to read it too."""
        given = self._options.request
        encryption = {f"CopySource{name}": value for name, value in given.items() if name.startswith("SSECustomer")}
        return {"CopySource": {"Bucket": self._bucket, "Key": key}, **encryption}

    def refusal(self, code: str, message: str, status: int = 0) -> RequestError:
        reason, kind = self._scrub(f"{code}{f' ({status})' if status else ''}: {message}"), FailureKind.FINAL
        if code in _EXPIRED:
            kind = FailureKind.EXPIRED
        elif code in _TRANSIENT or _THROTTLED.search(code) or status in _TRANSIENT_STATUSES:
            kind = FailureKind.TRANSIENT
        elif status in (401, 403):
            reason, kind = f"{reason.rstrip('.')}; check the credentials and their permissions", FailureKind.SUSPECT
        return RequestError(reason, kind, code, status)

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
        """Mask the secrets in an error's text: stores and libraries quote the headers and arguments they reject."""
        variables = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
        given = (*map(self._options.client.get, _CREDENTIALS.values()), self._options.request.get("SSECustomerKey"))
        for secret in (*given, *map(os.environ.get, variables)):
            if isinstance(secret, str) and len(secret.strip()) >= 8:
                text = text.replace(secret.strip(), "***")
        text = re.sub(r"(Credential=|Invalid header value ).*", r"\1***", text)
        return safe_line(text)[:500]


def _kind_of(error: Exception) -> FailureKind:
    if isinstance(error, exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return FailureKind.MISCONFIGURED
    if isinstance(error, _BROKEN_TRANSFER):
        return FailureKind.TRANSIENT
    # botocore has no class for a refresh that gave expired credentials.
    if isinstance(error, exceptions.CredentialRetrievalError) or "still expired" in str(error):
        return FailureKind.EXPIRED
    if isinstance(error, ValueError) and "Invalid endpoint" in str(error):
        return FailureKind.MISCONFIGURED
    if type(error) is exceptions.HTTPClientError:  # any failure of a connection that botocore has no other class for
        return FailureKind.UNKNOWN_TRANSPORT
    return FailureKind.SUSPECT if isinstance(error, exceptions.BotoCoreError) else FailureKind.FINAL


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
    """Raise on a truncated reply. botocore would take a listing that was cut off after its headers for an empty one."""
    streamed = model.has_streaming_output and http_response.status_code < 300
    if not streamed and model.http["method"] != "HEAD" and http_response.status_code != 204:
        expected, actual = int(http_response.headers.get("Content-Length", 0)), len(http_response.content)
        if actual < expected:
            raise exceptions.IncompleteReadError(actual_bytes=actual, expected_bytes=expected)
