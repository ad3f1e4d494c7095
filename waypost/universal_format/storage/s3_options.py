"""Parsing an s3:// URL, and turning s3fs-style options and fsspec's configuration into botocore's arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import fsspec.config

from waypost.errors import UsageError, some_of

_CREDENTIALS = {"key": "aws_access_key_id", "secret": "aws_secret_access_key", "token": "aws_session_token"}
_ALIASES = {"username": "key", "password": "secret"}
_KINDS: dict[str, type] = {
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

    @property
    def secrets(self) -> list[object]:
        return [*map(self.client.get, _CREDENTIALS.values()), self.request.get("SSECustomerKey")]


def split_url(url: str) -> tuple[str, str]:
    """The bucket, and the key of the root."""
    bucket, _, key = url.partition("://")[2].partition("/")
    if not bucket or ":" in bucket or "@" in bucket or "?" in url:
        # The URL is not shown, because what is wrong with it may be a secret.
        raise UsageError("an S3 location is s3://bucket/prefix; credentials and the endpoint go in storage_options")
    return bucket, "/".join(filter(None, key.split("/")))


def read_options(given: Mapping[str, Any]) -> S3Options:
    if unknown := given.keys() - _KINDS.keys() - _ALIASES.keys() - _IGNORED:
        raise UsageError(
            f"unknown storage_options for S3: {some_of(sorted(map(str, unknown)))}; there are {', '.join(_KINDS)}"
        )
    options: dict[str, Any] = {}
    # fsspec's configuration also serves s3fs itself, so its unknown options are ignored.
    for source in (fsspec.config.conf.get("s3", {}), fsspec.config.conf.get("s3a", {}), given):
        for alias, value in source.items():
            if (name := _ALIASES.get(alias, alias)) in _KINDS and value is not None:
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
    kind = _KINDS[name]
    if kind is bool and isinstance(value, str):  # as FSSPEC_S3_ANON gives it
        value = _TRUTH.get(value.lower(), value)
    if not isinstance(value, kind):
        raise UsageError(f"the S3 option {name} must be a {kind.__name__}, not a {type(value).__name__}")
    return value
