"""How messages travel between ranks: `KeyValue` stores them, and `Packer` encodes what many ranks share only once.

They never use the group's collectives: a background thread that shared those with the trainer would deadlock with it.
"""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar, get_args

import msgspec
from xxhash import xxh3_128_hexdigest

from waypost.errors import PeerError
from waypost.runtime.deadlines import blocking_call

REACHING = "reaching the process group's store (its host, often rank 0, may be frozen)"
# torch's store drops a connection that sends more than 8 MiB at once, so a longer value is built up under another key.
_PIECE_BYTES = 4 << 20
_INLINE, _UNDER_SECOND_KEY = b"=", b">"
T = TypeVar("T")

# Up to this length, a copy costs less than another request to the store.
_INLINE_BYTES = 256
# The encoded bytes, or their name in the store.
_Part = bytes | str
_ENVELOPE = msgspec.msgpack.Decoder(tuple[list[str], Any])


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
        """Drop the connection. It has no `close` method, and would otherwise stay open until a garbage collection."""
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


class Common(Generic[T]):
    """A part of a message that is likely to be the same for many ranks. Equal ones arrive as one object."""

    def __init__(self, value: T) -> None:
        self.value = value


class Packer:
    """Packs messages, and collects in `parts` the large common pieces that they refer to by name."""

    def __init__(self) -> None:
        # By name: the common parts, and how many messages need each.
        self.parts: dict[str, bytes] = {}
        self.uses = Counter[str]()
        self._encoded: dict[Common[Any], _Part] = {}

    def pack(self, value: Any, copies: int = 1) -> bytes:
        """Encode a message that will be sent to `copies` ranks."""
        names: set[_Part] = set()

        def encode_common(common: Any) -> _Part:
            if not isinstance(common, Common):
                raise TypeError(f"a {type(common).__name__} cannot be sent to other ranks")
            if common not in self._encoded:
                self._encoded[common] = self._set_aside(msgspec.msgpack.encode(common.value))
            names.add(self._encoded[common])
            return self._encoded[common]

        encoded = msgspec.msgpack.encode(value, enc_hook=encode_common)
        body = self._set_aside(encoded) if copies > 1 else encoded
        needed = [name for name in {*names, body} if isinstance(name, str)]
        for name in needed:
            self.uses[name] += copies
        return msgspec.msgpack.encode((needed, body))

    def _set_aside(self, encoded: bytes) -> _Part:
        if len(encoded) <= _INLINE_BYTES:
            return encoded
        self.parts[name := xxh3_128_hexdigest(encoded)] = encoded
        return name


def parts_needed(message: bytes) -> list[str]:
    return _ENVELOPE.decode(message)[0]


def unpack(messages: list[bytes], parts: Mapping[str, bytes], kind: Any) -> list[Any]:
    decoded: dict[tuple[Any, _Part], Common[Any]] = {}

    def contents(part: _Part) -> bytes:
        return parts[part] if isinstance(part, str) else part

    def decode_common(common: Any, part: _Part) -> Common[Any]:
        if (common, part) not in decoded:
            decoded[common, part] = Common(msgspec.msgpack.decode(contents(part), type=get_args(common)[0]))
        return decoded[common, part]

    decoder = msgspec.msgpack.Decoder(kind, dec_hook=decode_common)
    return [decoder.decode(contents(_ENVELOPE.decode(message)[1])) for message in messages]
