"""A TCPStore for each generation. Closing it wakes the workers that wait on it, and leaves no stale key."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from waypost.runtime.descriptors import listen


class RendezvousStores:
    def __init__(self, address: str) -> None:
        self._address = address
        # Starting and stopping a store takes milliseconds that a recovery should not wait for.
        self._executor = ThreadPoolExecutor(1, "waypost-stores")
        self._next: Future[list[Any]] | None = None
        self._current: list[Any] = []

    def open(self) -> None:
        """Begin to give each generation a store. Until this is called, they get none."""
        self._next = self._next or self._executor.submit(self._open)

    def advance(self) -> int:
        """Close the present store, and return the port of the next, or 0."""
        if self._next is None:
            return 0
        fresh = self._next.result()
        self.revoke()
        self._current, self._next = fresh, self._executor.submit(self._open)
        port: int = fresh[0].port
        return port

    def revoke(self) -> None:
        current, self._current = self._current, []
        if current:
            self._executor.submit(current.clear)

    def close(self) -> None:
        self.revoke()
        self._executor.shutdown()
        if self._next is not None and self._next.exception() is None:
            self._next.result().clear()

    def _open(self) -> list[Any]:
        """A new store, in a list that is the only reference to it. Clearing the list closes the store."""
        import torch.distributed as dist

        # Given only an address, torch's store would listen on every interface.
        listener = listen(self._address)
        port, descriptor = listener.getsockname()[1], listener.detach()
        store: Any = dist.TCPStore  # type: ignore[attr-defined]
        return [store(self._address, port, None, True, wait_for_workers=False, master_listen_fd=descriptor)]
