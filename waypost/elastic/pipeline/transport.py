"""One generation of a pipeline's workers, each of which can send to any other. Every wait ends with the generation."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

import msgspec
import torch
from torch import Tensor

from waypost.checkpoint.device import streams
from waypost.elastic.pipeline.connections import Inbox, MessageHeader, Outbox, PeerMessage, metas_of
from waypost.elastic.pipeline.device_copies import CopierPool
from waypost.elastic.pipeline.trees import flatten, unflatten
from waypost.elastic.protocol.messages import MEETING, RENDEZVOUS, Broken, Form, ToWorker
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.errors import UsageError
from waypost.runtime.threads import BackgroundCall

T = TypeVar("T")
_ANNOUNCE_AFTER_SECONDS = 1.0
_POLL_SECONDS = 0.001


class P2PTransport:
    def __init__(
        self, client: ControllerClient, inbox: Inbox, downloads: CopierPool, secret: bytes, form: Form
    ) -> None:
        self.generation, self.rank, self.size, self.downloads = (
            form.generation,
            form.seat.rank,
            form.seat.size,
            downloads,
        )
        self._client, self._inbox, self._secret = client, inbox, secret
        self._addresses: list[tuple[str, int]] = []
        self._received, self._kinds, self._faults = inbox.open(form.generation)
        self._outboxes: dict[int, Outbox] = {}
        self._call, self._kind, self._has_announced = 0, "moving layers", False
        self._is_closed = False

    def learn_addresses(self, given: list[tuple[str, int]], passes_to: list[int]) -> None:
        """Before any other call. Unless they are `given`, another member passes them on."""
        if not given:
            self._client.enter(RENDEZVOUS)
            given = msgspec.msgpack.decode(self.receive("addresses").numpy().data, type=list[tuple[str, int]])
        self._addresses = given
        if passes_to:
            table = torch.frombuffer(bytearray(msgspec.msgpack.encode(given)), dtype=torch.uint8)
            for rank in passes_to:
                self.send(rank, "addresses", table)

    def begin(self, kind: str) -> None:
        """A collective call. All ranks make the same ones in the same order, and one that does not is found out."""
        self._kinds.pop(self._call, None)
        self._call, self._kind, self._has_announced = self._call + 1, kind, False

    def announce_call(self) -> None:
        """Let the next rank know which call this one is in. If any two differ, then so do two neighbours."""
        if len(self._addresses) > 1 and not self._has_announced:
            self._has_announced = True
            self._outbox((self.rank + 1) % self.size).put(MessageHeader(self._call, self._kind), [])

    def send(self, rank: int, key: str, value: Any) -> None:
        """It does not wait. The tensors must stay as they are until the peer has them."""
        self.send_flat(rank, key, *flatten(value))

    def send_flat(self, rank: int, key: str, structure: Any, tensors: list[Tensor]) -> None:
        header = MessageHeader(self._call, self._kind, key, structure, metas_of(tensors))
        if rank == self.rank:
            self._received[self._call, key] = PeerMessage(header, [tensor.detach() for tensor in tensors])
        else:
            self._outbox(rank).put(header, tensors)

    def receive(self, key: str) -> Any:
        header, tensors = self.receive_message(key)
        return unflatten(header.structure, tensors)

    def receive_message(self, key: str) -> PeerMessage:
        """Its tensors are on this rank's GPU if they were on the sender's."""
        self._wait(lambda: (self._call, key) in self._received)
        message = self._received.pop((self._call, key))
        streams.keep_for_current_stream(message.tensors)
        return message

    def wait_while_gpu_is_busy(self, key: str) -> None:
        """Return once that letter is here or the GPU has run out of work. Until then this rank waits for no other."""
        marks = streams.mark([self.downloads.device])
        while not streams.is_done(marks):
            if self._client.wait_until(lambda: (self._call, key) in self._received, self.generation, _POLL_SECONDS):
                return

    def flush(self) -> None:
        """Wait until all that was sent has left the GPU."""
        self._wait(lambda: not any(outbox.needs_device for outbox in self._outboxes.values()))

    def copy_out(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each pair is bytes in main memory, and the GPU's tensor for them. It waits for the copies."""
        if pairs:
            after = streams.mark(source.device for _, source in pairs)
            self.run_abandonable(lambda: self.downloads.copy_out(pairs, after, self.note_progress))

    def note_progress(self) -> None:
        """For a long copy in the background, which this ends once the generation is over."""
        self._client.progress += 1
        if self._is_closed:
            raise Abort

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        self._client.enter(MEETING)
        self.send(0, f"from {self.rank}", value)
        if self.rank:
            gathered: list[Any] = self.receive("all")
            return gathered
        gathered = [self.receive(f"from {rank}") for rank in range(self.size)]
        for rank in range(1, self.size):
            self.send(rank, "all", gathered)
        return gathered

    def decision(self) -> ToWorker:
        """The controller's next word. Once this rank has voted, a fault is no reason to miss a commit."""
        self._client.wait_until(lambda: self._client.has_message() or bool(self._faults), self.generation)
        if not self._client.has_message():
            self._client.send(Broken(self.generation, str(self._faults[0])))
        return self._client.receive(self.generation)

    def run_abandonable(self, work: Callable[[], T]) -> T:
        """Run something that waits for other ranks in its own way."""
        return self.result_of(self.in_background(work))

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        def run() -> T:
            streams.select(self.downloads.device)
            return work()

        call = BackgroundCall(run, keep_traceback=True)
        return self._client.wake_after(call).start("waypost-abandonable")

    def result_of(self, outcome: Future[T]) -> T:
        self._wait(outcome.done)
        return outcome.result()

    def check(self) -> None:
        self._client.check(self.generation)
        if self._faults:
            self._raise_fault()

    def close(self, *, broken: bool) -> None:
        self._is_closed = True
        self._inbox.end(self.generation)
        for outbox in self._outboxes.values():
            outbox.close(broken=broken)

    def _wait(self, is_done: Callable[[], bool]) -> None:
        def others() -> set[str]:
            return {*self._kinds.get(self._call, ())} - {self._kind}

        def is_over() -> bool:
            return is_done() or bool(self._faults or others())

        if not self._client.wait_until(
            is_over, self.generation, None if self._has_announced else _ANNOUNCE_AFTER_SECONDS
        ):
            self.announce_call()
            self._client.wait_until(is_over, self.generation)
        if other := others():
            raise UsageError(
                f"this worker is {self._kind} while another is {min(other)}; all of a pipeline's workers must make "
                "the same calls in the same order, whatever their rank"
            )
        if not is_done():
            self._raise_fault()

    def _outbox(self, rank: int) -> Outbox:
        if rank not in self._outboxes:
            address = self._addresses[rank]
            self._outboxes[rank] = Outbox(
                address, self._secret, self.generation, self._client, self.downloads, self._fail
            )
        return self._outboxes[rank]

    def _fail(self, fault: str | Exception) -> None:
        self._faults.append(fault)
        self._client.wake()

    def _raise_fault(self) -> NoReturn:
        """An error of this worker's own GPU is raised as if the trainer had met it, and a lost peer aborts the step."""
        fault = self._faults[0]
        raise fault if isinstance(fault, Exception) else Abort(fault)
