"""A stand-in for ProcessGroupNCCL on the simulated device. gloo carries its data, and it has NCCL's manners.

    nccl.install(device.install(devices=2))  # once, in a process of its own
    dist.init_process_group("nccl")  # or `dist.ProcessGroupNCCL(store, rank, size, options)`

- A collective is a kernel on the communicator's own stream. `wait` only orders streams, and a dead peer raises nothing.
- Connecting, and the first use of each collective, block the caller until all ranks have come.
- An abort does nothing to a blocking communicator that is connecting. For a non-blocking one it waits until whoever
  waits for the connection has given up, after TORCH_NCCL_NONBLOCKING_TIMEOUT.
- The first send to a rank, or receive from one, blocks its caller until that rank has come. Unless the group was
  connected by `eager_connect_single_device`, the two make a communicator of their own, and an abort does not end that.
- An abort ends this rank's kernels with garbage in their tensors, and so it does with the peers' sides of them.
- `shutdown` waits for the peers. Two ranks on one device are refused. Sends and receives ignore their tags.
- A call makes a context on its thread's current device, and a communicator takes `MEMORY` bytes of its own device.
- With NCCL 2.28, a non-blocking communicator's all-to-all of equal parts raises "NCCL Error 7".
- `ProcessGroupNCCL2`, which is the only one in torch 2.16, connects when it is made, and has no such error.
"""

import _thread
import contextlib
import functools
import os
import socket
import sys
import threading
import uuid
import zlib
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.simulated.cuda.queues import block, held_lock
from tests.simulated.cuda.state import gpu, index_of, interception_off, place_of
from waypost.checkpoint.device import health, nccl

MEMORY = 1 << 20
VERSION = 2, 28, 9
# All that this process has made. They are kept, since gloo's destructor waits for calls that are under way.
communicators = []

_c10d, _Gloo = dist.distributed_c10d, dist.ProcessGroupGloo
_FOR_EVER = timedelta(days=1)
_POLL_SECONDS = 0.02


class Options:
    def __init__(self, is_high_priority_stream=False):
        self.config, self._timeout = SimpleNamespace(blocking=None), timedelta(minutes=10)
        self.is_high_priority_stream = is_high_priority_stream


class Work(dist.Work):
    def __init__(self, event, outputs, blocks_host):
        super().__init__()
        self._event, self._outputs, self._blocks_host = event, outputs, blocks_host

    def is_completed(self):
        return self._event.query()

    def wait(self, timeout=None):
        if self._blocks_host:
            self._event.synchronize()
        else:
            self._event.wait(torch.cuda.current_stream(self._event.device))
        return True

    def get_future(self):
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._outputs)
        return future

    def result(self):
        return self._outputs


class ProcessGroupNCCL(dist.ProcessGroup):
    """torch takes it for a whole process group, and it is its own backend."""

    Options = Options
    supports_splitting = supports_coalescing = False

    def __init__(self, store, rank, size, options=None):
        super().__init__(rank, size)
        self.options, self._store = options or Options(), store
        chosen = self.options.config.blocking
        self.is_blocking = os.environ.get("TORCH_NCCL_USE_COMM_NONBLOCKING") != "1" if chosen is None else bool(chosen)
        # Collectives that have been queued, and those that the device has finished.
        self.queued = self.completed = 0
        self.is_aborted = self.holds_memory = self._is_eager = False
        self.device = self._id = self._data = self._meetings = self._failure = None
        self._name = self._description = ""
        self._connected, self._connecting = threading.Event(), threading.RLock()
        self._used, self._streams, self._flags = set(), {}, []
        communicators.append(self)

    @staticmethod
    def get_runtime_nccl_version():
        return VERSION

    def eager_connect_single_device(self, device):
        self._is_eager = True
        self._begin_connecting(device)

    def _begin_connecting(self, device):
        if self._id is not None:
            return
        gpu.use()
        if self.rank() == 0:
            self._store.set("id", uuid.uuid4().hex)
        identity = self._store.get("id").decode()
        device = torch.device("cuda", gpu.use(device))
        gpu.allocate(device.index, MEMORY)
        self.device, self.holds_memory = device, True
        _thread.start_new_thread(self._connect, ())
        if self.is_blocking:
            _deaf_wait(self._connected)
        self._id = identity

    def abort(self):
        if self._id is None:
            return
        with self._connecting:
            if not self.is_aborted:
                self._flags = [_flag(f"{self._id}-{number}") for number in range(self.completed, self.queued)]
                self.is_aborted = True
                self._free()

    def shutdown(self):
        if self._id is not None and not self.is_aborted:
            self._await_connection()
            self._meet()
            self.is_aborted = True
            self._free()

    def set_timeout(self, timeout):
        self.options._timeout = timeout

    def allreduce(self, tensors, opts=None):
        tensors = tensors if isinstance(tensors, list) else [tensors]
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors, opts=None):
        def run(outputs, _):
            for tensor in outputs:
                self._reduce(tensor, opts)

        return self._collective("allreduce", tensors, tensors, run)

    def reduce(self, tensors, opts):
        def run(outputs, _):
            total = self._reduce(outputs[0].clone(), opts)
            outputs[0].copy_(total if self.rank() == opts.rootRank else outputs[0])

        return self._collective("reduce", tensors, tensors, run)

    def broadcast(self, tensors, opts):
        tensors, root = (tensors, opts.rootRank) if isinstance(tensors, list) else ([tensors], opts)

        def run(outputs, inputs):
            self._data.broadcast(_bytes_of((outputs or inputs)[0]), root).wait()

        return self._collective("broadcast", *(([], tensors) if self.rank() == root else (tensors, [])), run)

    def allgather(self, output_lists, tensors, opts=None):
        def run(outputs, inputs):
            self._data.allgather([[*map(_bytes_of, outputs)]], [_bytes_of(inputs[0])]).wait()

        return self._collective("allgather", output_lists[0], tensors, run)

    def allgather_into_tensor_coalesced(self, wholes, parts, opts=None):
        def run(outputs, inputs):
            for whole, part in zip(outputs, inputs, strict=True):
                self._data.allgather([[*_bytes_of(whole).chunk(self.size())]], [_bytes_of(part)]).wait()

        return self._collective("allgather", wholes, parts, run)

    def _allgather_base(self, whole, part, opts=None):
        return self.allgather_into_tensor_coalesced([whole], [part])

    def reduce_scatter_tensor_coalesced(self, parts, wholes, opts=None):
        def run(outputs, inputs):
            for part, whole in zip(outputs, inputs, strict=True):
                part.view(-1).copy_(self._reduce(whole, opts).view(self.size(), -1)[self.rank()])

        return self._collective("reduce_scatter", parts, wholes, run)

    def _reduce_scatter_base(self, part, whole, opts=None):
        return self.reduce_scatter_tensor_coalesced([part], [whole], opts)

    def alltoall_base(self, received, sent, incoming, outgoing, opts=None):
        if type(self) is ProcessGroupNCCL and VERSION >= (2, 28) and not self.is_blocking and not incoming:
            raise RuntimeError("NCCL Error 7: NCCL operation in progress")

        def run(outputs, inputs):
            self._data.alltoall_base(outputs[0], inputs[0], incoming, outgoing).wait()

        return self._collective("alltoall", [received], [sent], run)

    all_gather_single, all_gather_single_coalesced = _allgather_base, allgather_into_tensor_coalesced
    reduce_scatter_single, reduce_scatter_single_coalesced = _reduce_scatter_base, reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1, device=self.device or "cuda")])
        work._blocks_host = True
        return work

    def send(self, tensors, peer, tag=0):
        return self._launch(("send", peer), [], tensors, lambda _, inputs: self._data.send(inputs, peer, 0).wait())

    def recv(self, tensors, peer, tag=0):
        return self._launch(("recv", peer), tensors, [], lambda outputs, _: self._data.recv(outputs, peer, 0).wait())

    # What torch asks of a process group.

    group_name = property(lambda self: self._name)
    group_desc = property(lambda self: self._description)
    _device_types = property(lambda self: [torch.device("cuda")])

    def _get_backend(self, device):
        if torch.device(device).type != "cuda":
            raise RuntimeError(f"No backend type associated with device type {torch.device(device).type}")
        return self

    def getBackendName(self):
        return "nccl"

    name = _get_backend_name = getBackendName

    def getGroupName(self):
        return self._name

    def _set_group_name(self, name):
        self._name = name

    def _set_group_desc(self, description):
        self._description = description

    def get_group_store(self):
        return self._store

    def _has_hooks(self):
        return False

    def _set_sequence_number_for_group(self):
        pass

    def _get_sequence_number_for_group(self):
        return self.queued

    def _connect(self):
        def gloo(prefix):
            options = _Gloo._Options()
            options._devices, options._timeout, options._threads = [_Gloo.create_device("127.0.0.1")], _FOR_EVER, 1
            return _Gloo(dist.PrefixStore(prefix, self._store.clone()), self.rank(), self.size(), options)

        with contextlib.suppress(RuntimeError), interception_off():
            self._data, self._meetings = gloo("data"), gloo("meetings")
            where = os.environ.get("WAYPOST_NODE"), os.environ.get("NCCL_HOSTID"), self.device.index
            places = [torch.zeros(1, dtype=torch.int64) for _ in range(self.size())]
            self._meetings.allgather([places], [torch.tensor([zlib.crc32(repr(where).encode())])]).wait()
            if len({int(place) for place in places}) < self.size():
                self._failure = "NCCL error: invalid usage. Duplicate GPU detected"
            self._connected.set()

    def _await_connection(self):
        seconds = None if self.is_blocking else int(os.environ.get("TORCH_NCCL_NONBLOCKING_TIMEOUT", "1800"))
        with self._connecting:
            if self.is_aborted:
                raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank()}")
            if not _deaf_wait(self._connected, seconds):
                raise dist.DistBackendError("NCCL timeout in: NCCLUtils.cpp")
        if self._failure:
            raise dist.DistBackendError(self._failure)

    def _meet(self):
        """Block the caller until all ranks have come, or this one is aborted."""
        self._await(_in_background(lambda: self._meetings.allreduce([torch.zeros(1)]).wait()))

    def _meet_peer(self, kind, peer):
        store, other = self._store.clone(), "recv" if kind == "send" else "send"
        store.set(f"{kind}-{self.rank()}-{peer}", "")
        met = _in_background(lambda: store.wait([f"{other}-{peer}-{self.rank()}"], _FOR_EVER))
        if not self._is_eager and (other, peer) not in self._streams:
            with contextlib.nullcontext() if self.is_blocking else self._connecting:
                _deaf_wait(met)
        self._await(met)

    def _await(self, met):
        while not _deaf_wait(met, _POLL_SECONDS):
            if self.is_aborted:
                raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank()}")

    def _free(self):
        if self.holds_memory:
            self.holds_memory = False
            gpu.allocate(self.device.index, -MEMORY)

    def _reduce(self, tensor, opts):
        chosen, operation = dist.AllreduceOptions(), getattr(opts, "reduceOp", dist.ReduceOp.SUM)
        is_mean = operation == dist.ReduceOp.AVG
        chosen.reduceOp = dist.ReduceOp.SUM if is_mean else operation
        self._data.allreduce([tensor], chosen).wait()
        return tensor.div_(self.size()) if is_mean else tensor

    def _collective(self, kind, outputs, inputs, run):
        self._prepare([*outputs, *inputs])
        if kind not in self._used:
            self._meet()
            self._used.add(kind)
        self.queued += 1
        return self._launch(None, outputs, inputs, run, self.queued - 1)

    def _prepare(self, tensors):
        gpu.check_launch()
        gpu.use()
        indices = {index_of(tensor) for tensor in tensors} - {None}
        if any(place_of(tensor) is None for tensor in tensors) and not _is_called_by_ddp():
            raise RuntimeError("No backend type associated with device type cpu")
        self._begin_connecting(min(indices, default=None))
        self._await_connection()
        if indices - {self.device.index}:
            raise dist.DistBackendError(f"a tensor is on cuda:{max(indices)}, and the communicator on {self.device}")

    def _launch(self, route, outputs, inputs, run, number=None):
        """`run` gets copies of the tensors, so that nothing writes into the real ones once the kernel has ended."""
        if route is not None:
            self._prepare([*outputs, *inputs])
            if route not in self._streams:
                self._meet_peer(*route)
        targets, sources = [*map(gpu.on_host, outputs)], [*map(gpu.on_host, inputs)]

        def kernel():
            results, given = (
                [one.clone(memory_format=torch.contiguous_format) for one in t] for t in (targets, sources)
            )
            done = threading.Event() if self.is_aborted else _in_background(lambda: run(results, given))
            while True:
                is_done = done.wait(_POLL_SECONDS)
                if self.is_aborted or _is_flagged(f"{self._id}-{number}"):
                    results = [_garbage_like(target) for target in targets]
                    break
                if is_done:
                    break
            for target, result in zip(targets, results, strict=True):
                target.copy_(result)
            self.completed += route is None

        if route not in self._streams:
            self._streams[route] = torch.cuda.Stream(self.device)
        stream = self._streams[route]
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            gpu.launch(kernel, start=True)
        # The simulation does not see C++ fetch a tensor that C++ has made.
        blocks_host = any(index_of(tensor) is None for tensor in (*outputs, *inputs))
        return Work(stream.record_event(), [*(outputs or inputs)], blocks_host)


class ProcessGroupNCCL2(ProcessGroupNCCL):
    def __init__(self, store, rank, size, options=None, device_id=None):
        super().__init__(store, rank, size, options)
        self.eager_connect_single_device(torch.device("cuda", rank % gpu.devices) if device_id is None else device_id)
        self._await_connection()


def _in_background(call):
    """An event that is set once the call has ended well. If a peer has died, that is never."""
    done = threading.Event()

    def run():
        with contextlib.suppress(RuntimeError), interception_off():
            call()
            if not gpu._hangs:
                done.set()

    _thread.start_new_thread(run, ())
    return done


def _deaf_wait(event, seconds=None):
    """Wait as C++ does, where neither a signal nor another thread's exception gets through."""
    if not event.is_set():
        lock = held_lock()
        _thread.start_new_thread(lambda: (event.wait(seconds), lock.release()), ())
        block(lock)
    return event.is_set()


def _flag(name):
    """Other processes see it for as long as this one keeps it, and it leaves no file."""
    flag = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with contextlib.suppress(OSError):  # another rank has set it
        flag.bind(f"\0waypost-test-{name}")
    return flag


def _is_flagged(name):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(f"\0waypost-test-{name}") == 0


def _bytes_of(tensor):
    return tensor.view(-1).view(torch.uint8)


def _garbage_like(tensor):
    """Finite, so that no check for NaN gives it away."""
    return torch.full_like(tensor, 77)


def _is_called_by_ddp():
    """Its C++ makes tensors of its own, which the simulation takes to be on the host."""
    frame = sys._getframe()
    while frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return frame.f_globals["__name__"] in ("torch.nn.parallel.distributed", "torch.distributed.utils")


def _running_at_once(send):
    """Nobody waits for a probe's kernel, so a simulated stream would never run it."""

    @functools.wraps(send)
    def wrapped(probe):
        send(probe)
        for stream in probe._streams:
            stream.queue.start(stream.queue.queued)

    return wrapped


def _after_the_stream(collective):
    """gloo orders a collective on a GPU's tensor after the current stream, and the simulation cannot see it do so."""

    def wrapped(backend, tensors, *arguments):
        for tensor in tensors if isinstance(tensors, list) else [tensors]:
            if index_of(tensor) is not None:
                torch.cuda.current_stream(tensor.device).run()
        with interception_off():
            return collective(backend, tensors, *arguments)

    return wrapped


def install(installed_gpu):
    assert installed_gpu is gpu and gpu.devices
    health.Probe.send = _running_at_once(health.Probe.send)
    nccl._WARM_UP_BYTES = 4, 1024  # the real sizes would take gloo most of a second
    for name in ("allreduce", "broadcast", "alltoall_base"):
        setattr(_Gloo, name, _after_the_stream(getattr(_Gloo, name)))
    for module in (dist, _c10d):
        module.ProcessGroupNCCL, module.ProcessGroupNCCL2 = ProcessGroupNCCL, ProcessGroupNCCL2
        module.is_nccl_available = lambda: True
    _c10d._NCCL_AVAILABLE = True
    # It needs a backend in C++.
    _c10d._maybe_attach_flight_recorder = lambda *_: None
