"""The small key-value interface through which ranks agree, over the store of a process group.

Never the group's collectives: a background thread that shared those with the trainer would deadlock with it.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from waypost.errors import PeerError
from waypost.runtime.deadlines import blocking_call

REACHING = "reaching the process group's store (its host, often rank 0, may be frozen)"
# torch's store drops a connection that sends more than 8 MiB at once, so a longer value is built up under another key.
_PIECE_BYTES = 4 << 20
_INLINE, _UNDER_SECOND_KEY = b"=", b">"


class KeyValue:
    """A clone of a torch store. No call waits for a key and so blocks the connection. Use it under `supervise`."""

    def __init__(self, store: Any) -> None:
        # The original may be the server, which must outlive destroy_process_group() for pending saves to finish.
        self._original = store
        # The keys of recent long values, whose second key `delete` must remove too.
        self._long: deque[str] = deque(maxlen=256)
        with _store_call():
            self._store = store.clone()

    def close(self) -> None:
        """The connection has no close of its own, and would otherwise last until a cycle is collected."""
        self._store = self._original = _Closed()

    def put(self, items: dict[str, bytes]) -> None:
        values = [_INLINE + v if len(v) <= _PIECE_BYTES else self._put_long(key, v) for key, v in items.items()]
        with _store_call():
            self._store.multi_set(list(items), values)

    def has(self, keys: Sequence[str]) -> bool:
        with _store_call():
            return bool(self._store.check(list(keys)))

    def get(self, keys: Sequence[str]) -> list[bytes]:
        """The values of keys that are known to exist."""
        with _store_call():
            values = self._store.multi_get(list(keys)) if keys else []
        return [self._get_long(key) if v == _UNDER_SECOND_KEY else v[1:] for key, v in zip(keys, values, strict=True)]

    def add(self, key: str, amount: int) -> int:
        with _store_call():
            return int(self._store.add(key, amount))

    def delete(self, *keys: str) -> None:
        for key in (*keys, *(f"{key}/long" for key in keys if key in self._long)):
            with _store_call():
                self._store.delete_key(key)

    def _put_long(self, key: str, value: bytes) -> bytes:
        self._long.append(key)
        for start in range(0, len(value), _PIECE_BYTES):
            with _store_call():
                (self._store.append if start else self._store.set)(f"{key}/long", value[start : start + _PIECE_BYTES])
        return _UNDER_SECOND_KEY

    def _get_long(self, key: str) -> bytes:
        self._long.append(key)
        with _store_call():
            return bytes(self._store.get(f"{key}/long"))


class _Closed:
    def __getattr__(self, name: str) -> Any:
        raise PeerError("this rank has left the others")


@contextmanager
def _store_call() -> Iterator[None]:
    try:
        with blocking_call(REACHING):
            yield
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise PeerError(f"the process group's store is gone, so its host, often rank 0, has exited: {reason}") from None
