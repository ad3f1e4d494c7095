"""Where bytes are kept: `base` is the contract, `local` POSIX, `s3` S3, and `remote` whatever else fsspec opens.

`locations` checks the paths and URLs that users give, and `redirect` is the hook by which a drill replaces them.
`linux` wraps system calls. To add a store, see `Storage`.
"""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from waypost.errors import UsageError
from waypost.universal_format.storage import redirect
from waypost.universal_format.storage.base import Readable, Ready, Storage
from waypost.universal_format.storage.local import LocalStorage
from waypost.universal_format.storage.locations import Url, local_path, location_of

__all__ = ["LocalStorage", "Readable", "Ready", "Storage", "Url", "local_path", "location_of", "open_storage"]


def open_storage(url: Url, options: Mapping[str, Any] | None = None, *, single_writer: bool = False) -> Storage:
    """The store for a path or URL. `single_writer` promises one job at a time, so exclusive create is not needed."""
    text = redirect.active.resolve(location_of(url)) if redirect.active else location_of(url)
    if "://" not in text:
        return LocalStorage(os.path.abspath(os.path.expanduser(text)), single_writer=single_writer)
    if text.startswith(("s3://", "s3a://")):
        if missing := [name for name in ("botocore", "tenacity") if find_spec(name) is None]:
            raise UsageError(f"S3 needs {' and '.join(missing)}; install waypost with its s3 extra, waypost[s3]")
        from waypost.universal_format.storage.s3 import S3Storage

        return S3Storage(text, options or {}, single_writer=single_writer)
    from waypost.universal_format.storage.remote import FsspecStorage

    return FsspecStorage(text, options or {}, single_writer=single_writer)
