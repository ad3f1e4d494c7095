"""Writing the sharded form: each rank its data and then its index, and one rank the manifest, last."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from math import isfinite
from typing import Any, NamedTuple

from msgspec.structs import replace

from waypost.errors import StateError
from waypost.universal_format.checksums import FORMAT_VERSION, MAX_RECORD_BYTES, check_readable, seal, seal_of
from waypost.universal_format.layout import WriteLayout
from waypost.universal_format.manifest import (
    MANIFEST_FILE,
    Entry,
    Identity,
    Lineage,
    Manifest,
    TensorEntry,
    pre_encoded,
)
from waypost.universal_format.rank_index import RankIndex
from waypost.universal_format.storage import Storage
from waypost.universal_format.tilings import TILINGS_FILE, encode_tilings

_MAX_NON_FINITE = 64


def encode_index(index: RankIndex) -> bytes:
    return _within_limit(seal(index))


class EncodedManifest(NamedTuple):
    manifest: Manifest
    data: bytes
    tilings: bytes

    @property
    def checksum(self) -> str:
        return seal_of(self.data)

    def write(self, storage: Storage, folder: str) -> None:
        """Call this once every rank's files are durable."""
        storage.write(f"{folder}/{TILINGS_FILE}", memoryview(self.tilings))
        storage.publish(f"{folder}/{MANIFEST_FILE}", self.data)


class ManifestWriter:
    """Encodes each save's manifest. What the layout determines is encoded once, so a save costs nothing per box."""

    def __init__(self, layout: WriteLayout, producer: dict[str, str], features: tuple[str, ...] = ()) -> None:
        self._producer, self._features = producer, features
        self._tilings, places = encode_tilings(layout.tilings)
        self._places, self._entries = pre_encoded(places), pre_encoded(layout.entries)
        check_readable(bytes(self._entries), list[Entry], "the state")
        self._always_per_rank = layout.always_per_rank
        tensors = [entry for entry in layout.entries if isinstance(entry, TensorEntry)]
        self._nbytes = sum(entry.nbytes for entry in tensors if entry.alias_of is None)

    def encode(
        self,
        *,
        identity: Identity,
        step: int | None,
        lineage: Lineage,
        metrics: dict[str, float],
        values: dict[str, Any],
        differing: Iterable[str],
        indexes: Sequence[str],
        non_finite: Iterable[str] = (),
        never_finite: dict[str, list[str]] | None = None,
    ) -> EncodedManifest:
        manifest = Manifest(
            version=FORMAT_VERSION,
            features=self._features,
            identity=identity,
            step=step,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            producer=self._producer,
            lineage=lineage,
            # JSON has no NaN or infinity, and a diverged loss must not cost the checkpoint.
            metrics={name: value for name, value in metrics.items() if isfinite(value)},
            non_finite=sorted(non_finite)[:_MAX_NON_FINITE],
            never_finite=never_finite,
            nbytes=self._nbytes,
            entries=self._entries,
            values=values,
            per_rank=sorted({*self._always_per_rank, *differing}),
            tilings=self._places,
            indexes=list(indexes),
        )
        check_readable(seal(replace(manifest, entries=[], values={}, tilings=[])), Manifest, "this checkpoint")
        return EncodedManifest(manifest, _within_limit(seal(manifest)), self._tilings)


def _within_limit(record: bytes) -> bytes:
    if len(record) > MAX_RECORD_BYTES:
        raise StateError(
            f"the state's plain values take {len(record)} bytes as JSON, and the limit is {MAX_RECORD_BYTES}; "
            "keep large ones as tensors or NumPy arrays"
        )
    return record
