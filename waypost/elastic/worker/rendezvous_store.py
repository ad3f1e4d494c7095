"""Where gloo's ranks find each other. torch's TCPStore lets anyone in, and looks up a name for every connection."""

from collections.abc import Sequence

import torch.distributed as dist

from waypost.elastic.protocol.messages import Share
from waypost.elastic.worker.controller_client import ControllerClient


class LinkStore(dist.Store):  # type: ignore[name-defined,misc]
    """One generation's keys, which the driver relays. A wait ends when the controller revokes the generation."""

    def __init__(self, client: ControllerClient, generation: int, prefix: str = "") -> None:
        super().__init__()
        self._client, self._generation, self._prefix = client, generation, prefix

    def set(self, key: str, value: bytes | str) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self._client.send(Share(self._generation, self._prefix + key, data))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._client.shared(self._generation, self._prefix + key)[-1]

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._client.shared(self._generation, self._prefix + key) for key in keys)

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        self._client.wait_until(lambda: self.check(keys), self._generation)
