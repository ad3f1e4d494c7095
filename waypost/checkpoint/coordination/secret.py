"""Giving all ranks one secret by way of the process group's store, whose readers learn nothing of it."""

import hmac
import os
import secrets

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite

from waypost.checkpoint.coordination.coordinator import Coordinator

_SUITE = Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.AES_128_GCM)
_PURPOSE = b"waypost peer secret"


def share_secret(coordinator: Coordinator) -> bytes:
    """Collective. Each rank offers a new public key, and rank 0 encrypts a new secret to each (HPKE, RFC 9180).

    WAYPOST_SECRET is mixed in and never sent, which also keeps out whoever can replace the keys in the store.
    """
    key = X25519PrivateKey.generate()
    sealed = coordinator.gather_decide(
        "secret", "starting", key.public_key().public_bytes_raw, _seal_for_each, (bytes, bytes)
    )
    secret = _SUITE.decrypt(sealed, key, info=_PURPOSE)
    return hmac.digest(secret, os.fsencode(os.environ.get("WAYPOST_SECRET", "")), "sha256")


def _seal_for_each(public_keys: list[bytes]) -> list[bytes]:
    secret = secrets.token_bytes(32)
    return [_SUITE.encrypt(secret, X25519PublicKey.from_public_bytes(key), info=_PURPOSE) for key in public_keys]
