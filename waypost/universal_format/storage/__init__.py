"""Where bytes are kept: `base` is the contract, `local` POSIX, `s3` S3, and `remote` whatever else fsspec opens."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from waypost.errors import UsageError
from waypost.universal_format.storage.base import Readable, Ready, Storage, always_ready
from waypost.universal_format.storage.local import LocalStorage

__all__ = ["Readable", "Ready", "Storage", "Url", "always_ready", "open_storage"]

Url = str | os.PathLike[str]


def open_storage(url: Url, options: Mapping[str, Any] | None = None, *, single_writer: bool = False) -> Storage:
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"a checkpoint's location must be a path or a URL, not {url!r}")
    if text.encode(errors="ignore").decode() != text:
        raise UsageError(f"a checkpoint's location must be valid UTF-8, and {text!r} is not")
    text = text.removeprefix("file://").removeprefix("local://")
    if "://" not in text:
        return LocalStorage(os.path.abspath(os.path.expanduser(text)), single_writer=single_writer)
    if text.startswith(("s3://", "s3a://")):
        if missing := [name for name in ("botocore", "tenacity") if find_spec(name) is None]:
            raise UsageError(f"S3 needs {' and '.join(missing)}; install waypost with its s3 extra, waypost[s3]")
        from waypost.universal_format.storage.s3 import S3Storage

        return S3Storage(text, options or {}, single_writer=single_writer)
    from waypost.universal_format.storage.remote import FsspecStorage

    return FsspecStorage(text, options or {}, single_writer=single_writer)
