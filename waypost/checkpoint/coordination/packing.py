"""Encoding the messages of a round, so that data which many ranks send or receive is put in the store only once."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Generic, TypeVar, get_args

import msgspec
from xxhash import xxh3_128_hexdigest

T = TypeVar("T")

# Up to this length, a copy costs less than another request to the store.
_INLINE_BYTES = 256
# The encoded bytes, or their name in the store.
_Part = bytes | str
_ENVELOPE = msgspec.msgpack.Decoder(tuple[list[str], Any])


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
