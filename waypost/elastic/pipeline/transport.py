"""Point-to-point messages between a pipeline's workers: tensors and plain values, in tuples, lists and dicts."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

import msgspec
import torch
from torch import Tensor

from waypost.checkpoint.device import streams
from waypost.checkpoint.state.placement import DTYPE_NAMES
from waypost.checkpoint.state.values import NotPlain, decode_value, encode_without_objects
from waypost.elastic.pipeline.connections import CopierPool, Inbox, MessageHeader, Outbox, PeerMessage, TensorMeta
from waypost.elastic.protocol.messages import MEETING, RENDEZVOUS, Broken, Form, ToWorker
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.errors import UsageError
from waypost.runtime.deadlines import BackgroundCall

T = TypeVar("T")
_ANNOUNCE_AFTER_SECONDS = 1.0
_POLL_SECONDS = 0.001


class P2PTransport:
    """Lets any member of one generation send to any other, by key. Every wait ends when the generation does."""

    def __init__(self, client: ControllerClient, inbox: Inbox, downloads: CopierPool, form: Form) -> None:
        self.generation, self.rank, self.size = form.generation, form.position.rank, form.position.size
        self._client, self._inbox, self.downloads = client, inbox, downloads
        self._addresses: list[tuple[str, int]] = []
        self._received, self._kinds, self._faults, _ = inbox.open(form.generation)
        self._outboxes: dict[int, Outbox] = {}
        self._call, self._kind, self._has_announced = 0, "moving layers", False
        self._is_closed = False

    def learn_addresses(self, given: list[tuple[str, int]], passes_to: list[int]) -> None:
        """Before any send: take the `given` addresses, or else a peer's, and forward them to the ranks `passes_to`."""
        if not given:
            self._client.enter(RENDEZVOUS)
            given = msgspec.msgpack.decode(self.receive("addresses").numpy().data, type=list[tuple[str, int]])
        self._addresses = given
        if passes_to:
            table = torch.frombuffer(bytearray(msgspec.msgpack.encode(given)), dtype=torch.uint8)
            for rank in passes_to:
                self.send(rank, "addresses", table)

    def begin(self, kind: str) -> None:
        """Begin a collective call. All ranks must make the same ones in the same order, and a mismatch is an error."""
        self._kinds.pop(self._call, None)
        self._call, self._kind, self._has_announced = self._call + 1, kind, False

    def announce_call(self) -> None:
        """Let the next rank know which call this one is in. If any two differ, then so do two neighbours."""
        if len(self._addresses) > 1 and not self._has_announced:
            self._has_announced = True
            self._outbox((self.rank + 1) % self.size).put(MessageHeader(self._call, self._kind), [])

    def send(self, rank: int, key: str, value: Any) -> None:
        """Send without waiting. The tensors must stay as they are until the peer has them."""
        self.send_flat(rank, key, *flatten(value))

    def send_flat(self, rank: int, key: str, structure: Any, tensors: list[Tensor]) -> None:
        metas = [TensorMeta(DTYPE_NAMES[t.dtype], tuple(t.shape), t.requires_grad, t.is_cuda) for t in tensors]
        header = MessageHeader(self._call, self._kind, key, structure, metas)
        if rank == self.rank:
            self._received[self._call, key] = PeerMessage(header, [tensor.detach() for tensor in tensors])
        else:
            self._outbox(rank).put(header, tensors)

    def receive(self, key: str) -> Any:
        header, tensors = self.receive_message(key)
        return unflatten(header.structure, tensors)

    def receive_message(self, key: str) -> PeerMessage:
        """Wait for a message. Its tensors are on this rank's GPU if they were on the sender's."""
        self._wait(lambda: (self._call, key) in self._received)
        message = self._received.pop((self._call, key))
        streams.keep_for_current_stream(message.tensors)
        return message

    def wait_while_gpu_is_busy(self, key: str) -> None:
        """Return once that message is here or the GPU is idle. Only after that is this rank waiting for another."""
        events = streams.record_events([self.downloads.device])
        while not streams.is_done(events):
            if self._client.wait_until(lambda: (self._call, key) in self._received, self.generation, _POLL_SECONDS):
                return

    def flush(self) -> None:
        """Wait until all that was sent has left the GPU."""
        self._wait(lambda: not any(outbox.needs_device for outbox in self._outboxes.values()))

    def copy_out(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Copy from the GPU and wait. Each pair is a target of bytes in main memory, and the GPU's tensor."""
        if pairs:
            after = streams.record_events(source.device for _, source in pairs)
            self.run_abandonable(lambda: self.downloads.copy_out(pairs, after, self.note_progress))

    def note_progress(self) -> None:
        """Report that a long copy in the background is moving, and end that copy once the generation is over."""
        self._client.progress += 1
        if self._is_closed:
            raise Abort

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        self._client.enter(MEETING)
        self.send(0, f"from {self.rank}", value)
        if self.rank:
            return list(self.receive("all"))
        gathered = [self.receive(f"from {rank}") for rank in range(self.size)]
        for rank in range(1, self.size):
            self.send(rank, "all", gathered)
        return gathered

    def barrier(self, kind: str) -> None:
        self.begin(kind)
        self.gather(None)

    def decision(self) -> ToWorker:
        """The controller's answer to a vote. A failed send is reported but not raised, since the step may commit."""
        self._client.wait_until(lambda: self._client.has_message() or bool(self._faults), self.generation)
        if not self._client.has_message():
            self._client.send(Broken(self.generation, str(self._faults[0])))
        return self._client.receive(self.generation)

    def run_abandonable(self, work: Callable[[], T]) -> T:
        """Run a call that blocks on other ranks on a thread of its own, which is abandoned if the generation ends."""
        return self.result_of(self.in_background(work))

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        def run() -> T:
            streams.select(self.downloads.device)
            return work()

        return self._client.wake_after(BackgroundCall(run, keep_traceback=True)).start("waypost-abandonable")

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

        seconds = None if self._has_announced else _ANNOUNCE_AFTER_SECONDS
        if not self._client.wait_until(is_over, self.generation, seconds):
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
            self._outboxes[rank] = Outbox(self._client, address, self.generation, self.downloads, self._faults)
        return self._outboxes[rank]

    def _raise_fault(self) -> NoReturn:
        """Raise an error of this worker's own GPU as it is, and abort the step for a lost peer."""
        fault = self._faults[0]
        raise fault if isinstance(fault, Exception) else Abort(fault)


def flatten(value: Any) -> tuple[Any, list[torch.Tensor]]:
    """The value's structure, in JSON's types, and its tensors. Raises `NotPlain` if it holds anything else."""
    tensors: list[torch.Tensor] = []
    return _structure_of(value, tensors), tensors


# Not nested in `flatten`: a closure that calls itself is a cycle, which would keep activations until a collection.
def _structure_of(part: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(part, torch.Tensor):
        if part.layout is not torch.strided or part.is_nested or part.is_quantized:
            raise NotPlain("it is a tensor that is not dense")
        tensors.append(part)
        return len(tensors) - 1
    if type(part) in (tuple, list):
        return [type(part).__name__, [_structure_of(item, tensors) for item in part]]
    if type(part) is dict:
        return ["dict", [[encode_without_objects(key), _structure_of(item, tensors)] for key, item in part.items()]]
    return ["value", encode_without_objects(part)]


def unflatten(structure: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if type(structure) is int:
        return tensors[structure]
    kind, contents = structure
    if kind == "dict":
        return {decode_value(key, "a key"): unflatten(item, tensors) for key, item in contents}
    if kind == "value":
        return decode_value(contents, "a layer's output")
    return (tuple if kind == "tuple" else list)(unflatten(item, tensors) for item in contents)
