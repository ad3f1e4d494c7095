"""A process group whose blocking calls run on another thread, so that training can abandon them if a peer dies."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from time import sleep
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from waypost.checkpoint.device import nccl, streams
from waypost.checkpoint.torch_compat.process_groups import gloo_interfaces, new_gloo
from waypost.elastic.protocol.config import WorkerConfig
from waypost.elastic.protocol.messages import REDUCE, Form, Share
from waypost.elastic.worker.controller_client import Abort, ControllerClient, summary_of
from waypost.errors import UsageError
from waypost.runtime.deadlines import BackgroundCall, start_daemon
from waypost.runtime.descriptors import listen

T = TypeVar("T")

_UNUSED_TAG = 0x7FFF_FFF0
_CONNECT_SECONDS = 30.0
_POLL_SECONDS = 0.0002


def group_timeout(config: WorkerConfig) -> timedelta:
    """The collectives' timeout. It is longer than the controller's, so that the controller says who is at fault."""
    return timedelta(seconds=2 * (config.policy.idle_timeout + config.policy.hang_timeout))


def connect_store(config: WorkerConfig, form: Form, address: tuple[str, int] | None = None) -> Any:
    """Connect to the store at `address`, or else to the one that the driver serves for that order."""
    host, port = address or (config.controller[0], form.port)
    store = vars(dist)["TCPStore"](host, port, timeout=timedelta(seconds=_CONNECT_SECONDS))
    store.set_timeout(group_timeout(config))
    return store


def host_store(address: str) -> Any:
    """A new TCPStore's server, which closes with its last reference."""
    # Given only an address, torch's store would listen on every interface.
    listener = listen(address)
    port, descriptor = listener.getsockname()[1], listener.detach()
    return vars(dist)["TCPStore"](address, port, None, True, wait_for_workers=False, master_listen_fd=descriptor)


def break_gloo(backend: Any) -> None:
    """Fail the backend's calls, here and on its peers. Only a receive that times out makes gloo close its sockets."""
    for peer in range(backend.size()):
        if peer != backend.rank():
            with suppress(RuntimeError):
                backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class RelayedStore(dist.Store):  # type: ignore[name-defined,misc]
    """The store through which gloo's ranks find each other. The driver relays its keys, and a revoke ends any wait.

    torch's TCPStore would let anyone in, and looks up a host name for every connection.
    """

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


class PendingCall(NamedTuple):
    """A collective, a send or a receive that has begun."""

    work: Any
    # If the tensor is on a GPU: the work that the device must finish before it can take part.
    after: streams.StreamEvents | None


class AbortableGroup:
    """One generation's group. Give it only tensors that nothing else uses: an abandoned call may still write to them.

    It joins all members of the generation, or only `ranks`, which then need a `name` that no other group has. With
    `all_to_all`, NCCL connects for that collective too.
    """

    def __init__(
        self, client: ControllerClient, form: Form, ranks: Sequence[int] = (), name: str = "", all_to_all: bool = False
    ) -> None:
        config, ranks = client.config, ranks or range(form.position.size)
        self.generation, self.rank, self.size = form.generation, ranks.index(form.position.rank), len(ranks)
        self.device = torch.device(config.device)
        # Without NCCL, gloo carries CUDA tensors too, as it must between workers that share a GPU.
        self.has_nccl = self.size > 1 and nccl.can_connect(config.gpus)
        self._client, self._wait_limit, self._name = client, group_timeout(config), name
        self._gloo: Any = None
        self._nccl: Any = None
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._on_device: list[PendingCall] = []  # NCCL's calls that have not been finished, oldest first
        self._launching = threading.Lock()  # held during each call into NCCL, which must not overlap with an abort
        self._is_aborted = False
        # torch keeps no reference to the Python side of a store.
        self._store = RelayedStore(client, form.generation, name and f"{name}/")
        self._layout, self._layout_step, self._layout_key = b"", -1, ""
        self._awaits_layouts = False
        if self.size > 1:
            client.groups.add(self)
            start_daemon(f"waypost-group-{self.generation}", self._serve)
            try:
                self.call(lambda: self._connect(config, form, all_to_all))
            except BaseException:
                self.close(broken=True)
                raise

    def call(self, work: Callable[[], T]) -> T:
        """Run `work` on the group's thread and return its result. Raise `Abort` if it fails or the generation ends."""
        call = self._client.wake_after(BackgroundCall(work))
        self._calls.put(call.run)
        self._wait_until(call.done)
        if (error := call.exception()) is not None:
            raise Abort(error.fault if isinstance(error, Abort) else summary_of(error))
        return call.result()

    def agree_on(self, layout: bytes, step: int) -> None:
        """Check that all ranks will send tensors of the same sizes, since gloo would otherwise end their processes.

        A rank announces its layout only when that changes, and waits for the others' only at its first send. A rank
        with no change hears of the others' changes while it waits for their collectives.
        """
        self._client.forget(self._layout_key)
        self._awaits_layouts = layout != self._layout and self.size > 1
        self._layout, self._layout_step, self._layout_key = layout, step, f"layout/{step}"
        if self._awaits_layouts:
            self._client.send(Share(self.generation, self._layout_key, layout, is_from_all=True))

    def start(self, tensor: Tensor, begin: Callable[[Any], Any]) -> PendingCall:
        """Begin a call on the backend for that tensor's device. This does not wait for its end."""
        if self._awaits_layouts:
            self._await_layouts()
        try:
            if not tensor.is_cuda:
                return PendingCall(begin(self._gloo), None)
            after = streams.record_events([self.device])
            if not self.has_nccl:
                return PendingCall(begin(self._gloo), after)
            self._check_not_aborted()
            with self._launching:
                self._check_not_aborted()
                return self._track(begin(self._nccl), after)
        except RuntimeError as error:
            raise Abort(summary_of(error)) from None

    def all_reduce(self, tensor: Tensor) -> PendingCall:
        return self.start(tensor, lambda backend: backend.allreduce([tensor]))

    def broadcast(self, tensor: Tensor, root: int) -> PendingCall:
        return self.start(tensor, lambda backend: backend.broadcast(tensor, root))

    def all_to_all(self, out: Tensor, sent: Tensor, incoming: list[int], outgoing: list[int]) -> PendingCall:
        return self.start(sent, lambda backend: backend.alltoall_base(out, sent, incoming, outgoing))

    def send(self, tensor: Tensor, peer: int, tag: int) -> PendingCall:
        """Begin sending a CPU tensor."""
        return self.start(tensor, lambda backend: backend.send([tensor], peer, tag))

    def receive(self, tensor: Tensor, peer: int, tag: int) -> PendingCall:
        return self.start(tensor, lambda backend: backend.recv([tensor], peer, tag))

    def finish(self, calls: Iterable[PendingCall]) -> None:
        """Wait until the calls have ended, on the device too.

        A peer's abort can leave garbage in NCCL's results here without any error. That peer then never votes and never
        comes to a barrier, so use the results only after a commit or `barrier`.
        """
        if pending := list(calls):
            self.call(lambda: self._wait_for(pending))

    def barrier(self) -> None:
        """Wait for all ranks over gloo, which raises where NCCL would leave garbage."""
        self.finish([self.all_reduce(torch.zeros(1, device="cpu"))])

    @property
    def is_on_device(self) -> bool:
        """Whether a kernel of NCCL's may be on the device."""
        return bool(self._on_device)

    def waits_for_peers(self) -> bool:
        """Whether the device has reached a collective that has not ended, and so waits only for its peers."""
        communicator = self._nccl  # its work must not outlive it
        if communicator is None or self._is_aborted:
            return False
        oldest = next((call for call in [*self._on_device] if not call.work.is_completed()), None)
        return oldest is not None and oldest.after is not None and streams.is_done(oldest.after)

    def abort_nccl(self) -> None:
        """Free a trainer that waits for the device behind a dead peer. Any thread may call it; it does not block."""
        # Set before the abort, so that whoever sees a call end with garbage also sees the flag.
        was_aborted, self._is_aborted = self._is_aborted, True
        if (communicator := self._nccl) is not None and not was_aborted:
            nccl.abort([communicator], self.device, self._launching)

    def disconnect(self) -> None:
        """Close gloo's sockets at once. When this returns, no receive that has begun will write to its tensor again."""
        if (gloo := self._gloo) is not None:
            break_gloo(gloo)

    def close(self, *, broken: bool) -> None:
        """Close without waiting. Unless the group is `broken`, peers can still receive what was sent over gloo."""
        if self.size == 1:
            return
        # Always abort NCCL, since its shutdown waits for peers. A commit or a barrier has shown that they are done.
        self.abort_nccl()
        self._client.groups.discard(self)
        if broken:
            start_daemon("waypost-break", self._break)
        else:
            self._calls.put(None)

    def _track(self, work: Any, after: streams.StreamEvents) -> PendingCall:
        self._on_device.append(call := PendingCall(work, after))
        return call

    def _wait_for(self, calls: list[PendingCall]) -> None:
        for call in calls:
            if call.after is not None and self.has_nccl:
                # NCCL's `wait` only orders streams, and raises if the call has ended with an error.
                while not self._is_aborted and not call.work.is_completed():
                    sleep(_POLL_SECONDS)
                self._check_not_aborted()
                call.work.wait()
                self._on_device.remove(call)
            else:
                # gloo's sends and receives would otherwise keep the short timeout that it connected with.
                call.work.wait(self._wait_limit)
                if call.after is not None:
                    # gloo has made only this thread's stream wait for its copy back to the device.
                    streams.wait(streams.record_events([self.device]))
            self._client.progress += 1

    def _check_not_aborted(self) -> None:
        if self._is_aborted:
            raise Abort

    def _await_layouts(self) -> None:
        client, phase, key = self._client, self._client.phase, self._layout_key
        # Report a wait, or the watchdog would blame this rank for a peer that hangs before it announces its layout.
        client.enter(REDUCE)
        self._wait_until(lambda: len(client.shared(self.generation, key)) > 1)
        self._awaits_layouts = False
        client.enter(phase)

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        def differ() -> bool:
            return any(other != self._layout for other in self._client.shared(self.generation, self._layout_key))

        self._client.wait_until(lambda: is_done() or differ(), self.generation)
        if differ():
            raise UsageError(
                f"at step {self._layout_step} the workers differ in their trained parameters, their buffers or the "
                "arguments of job.steps(); all must build the same model and freeze the same parameters"
            )

    def _connect(self, config: WorkerConfig, form: Form, all_to_all: bool) -> None:
        streams.select(self.device)
        if self.has_nccl:
            nccl.free_memory(config.policy.heartbeat_timeout / 2)
        # gloo waits five times this long for a peer that died after it gave its address.
        timeout = timedelta(seconds=_CONNECT_SECONDS)
        self._gloo = new_gloo(self._store, self.rank, self.size, timeout, gloo_interfaces()[:1], self._client.address)
        self._gloo.set_timeout(self._wait_limit)
        if self.has_nccl:
            self._connect_nccl(dist.PrefixStore(f"nccl/{self._name}", connect_store(config, form)), all_to_all)  # type: ignore[attr-defined]

    def _connect_nccl(self, store: Any, all_to_all: bool) -> None:
        def finish(work: Any) -> None:
            self._wait_for([self._track(work, streams.record_events([self.device]))])

        self._nccl = nccl.create(store, self.rank, self.size, self.device)
        try:
            self._check_not_aborted()
            nccl.warm_up(self._nccl, self.device, finish, all_to_all=all_to_all)
            self._nccl.set_timeout(self._wait_limit)
            # No rank may close its communicator before all have connected theirs.
            self._gloo.allreduce([torch.zeros(1, device="cpu")]).wait()
        finally:
            # An abort does nothing to a communicator that NCCL has not handed over yet.
            if self._is_aborted:
                nccl.abort([self._nccl], self.device, self._launching)

    def _break(self) -> None:
        self.disconnect()
        self._calls.put(None)

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            call()
        # The destructors wait for calls that are under way, so they run here.
        self._on_device = []
        self._gloo = self._nccl = None
