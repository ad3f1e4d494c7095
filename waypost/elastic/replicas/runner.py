"""A worker of a job with sharded replicas, which calls the function once for each replica that it becomes part of."""

import gc
from contextlib import closing
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.torch_compat.tensors import is_dtensor
from waypost.elastic.data_parallel.copies import HostCopies
from waypost.elastic.job import Job, JobContext, call_function
from waypost.elastic.orphans.holder import Holder
from waypost.elastic.orphans.trainer import Trainer
from waypost.elastic.protocol import messages
from waypost.elastic.replicas.call import ReplicaCall
from waypost.elastic.replicas.loop import KeptShard, ShardedLoop
from waypost.elastic.replicas.orphaned import ShardHolder
from waypost.elastic.restart.base_runner import Runner
from waypost.elastic.restart.interrupting import UnsavedSnapshot
from waypost.elastic.worker.batches import BatchSchedule
from waypost.elastic.worker.controller_client import ControllerClient, failure_of, flush_output
from waypost.elastic.worker.step import seed_generators
from waypost.elastic.worker.tracked import TrackedState
from waypost.errors import UsageError


class ReplicaRunner(Runner[ReplicaCall]):
    def __init__(self, client: ControllerClient) -> None:
        self._disbanded = 0  # the newest replica that the controller has ended
        super().__init__(client)
        self._kept: KeptShard | None = None
        self._copies = HostCopies(client)
        self._context = JobContext()  # of the call that is under way
        # The modules that exist before any call, which the collector lists only while they are not frozen.
        gc.unfreeze()
        self._imported = WeakSet(value for value in gc.get_objects() if issubclass(type(value), nn.Module))
        gc.freeze()
        self._tracked_before = WeakSet[nn.Module]()

    def run(self) -> Any:
        fault = ""
        while True:
            order = self._await_assembly(fault)
            call = ReplicaCall(self._client, self._signals, self._gpu, order)
            with self._signalling:
                self._make_current(call)
                if self._disbanded >= order.replica:
                    call.revoke()
            if order.purpose == messages.SAVE_ONLY:
                fault = self._persist_snapshot(call)
            else:
                returned, fault = self._attempt(call)
                if returned:
                    return returned[0]
            self._finish(call)

    def orphaned(self, trainer: Trainer) -> Holder | None:
        config, loop, order = self._config, self._context.loop, self._client.last_order
        if config.checkpoint is None:
            return None
        # The newest step that this worker knows of, and so the newest that a snapshot on its node may have.
        unsaved = call.unsaved if (call := self._call) else self._unsaved
        step = max(unsaved.step if unsaved else 0, order.step if order else 0, loop.number if loop else 0)
        options = CheckpointerOptions(signals=(), **config.checkpoint_options)
        newest = UnsavedSnapshot(step, config.checkpoint, options)
        return ShardHolder(self._client, trainer, newest, loop, self._find_kept)

    def _find_kept(self) -> KeptShard | None:
        return self._kept or (loop.kept if isinstance(loop := self._context.loop, ShardedLoop) else None)

    def _await_assembly(self, fault: str) -> messages.Assemble:
        client = self._client
        holds, unsaved = self._kept and self._kept.step, self._unsaved and self._unsaved.step
        client.replica = 0
        client.send(messages.Ready(holds, fault=fault, unsaved=unsaved))
        # Whatever comes before that order was meant for the last replica.
        while not isinstance(order := client.receive(), messages.Assemble):
            pass
        client.replica = order.replica
        return order

    def _attempt(self, call: ReplicaCall) -> tuple[list[Any], str]:
        """Call the function. Returns a list with its value if the job is over, and what broke the replica, if any."""
        context = self._context = JobContext()
        if self._kept is not None and self._kept.rank != call.groups.rank:
            self._kept = None
        try:
            value = self._call_function(call, context)
            flush_output()
            self._client.send(messages.Returned(0))
            while not isinstance(self._client.receive(), messages.Leave):
                pass
            return [value], ""
        except BaseException as error:
            loop = context.loop
            assert loop is None or isinstance(loop, ShardedLoop)
            if (cause_elsewhere := self._outside_cause(error, call)) is None:
                self._client.report(failure_of(error, loop.number if loop and loop.rank_and_size else None))
            was_told = call.over.is_set()
            if not was_told:
                call.revoke()
            call.close_engines(error)
            if loop is not None:
                loop.close()
                self._kept = loop.keep_shard() if self._gpu.drain() else None
            flush_output()
            return [], "" if was_told else cause_elsewhere or ""
        finally:
            self._context = JobContext()

    def _call_function(self, call: ReplicaCall, context: JobContext) -> Any:
        def new_loop(
            client: ControllerClient, state: dict[str, Any], batches: BatchSchedule, total: int
        ) -> ShardedLoop:
            self._check_is_new(TrackedState(state))
            loop = ShardedLoop(client, state, batches, total, call, self._kept, self._copies)
            self._kept = None
            return loop

        call.connect()
        job = Job(self._client, context)
        context.mesh = init_device_mesh(job.device.type, (call.groups.size,), mesh_dim_names=("shard",))
        context.new_loop = new_loop
        # The same on all ranks, which each build the whole model before they keep their shard of it.
        seed_generators(self._config.seed)
        with closing(context.rank_zero):
            value = call_function(self._train, job)
        if context.loop is not None:
            context.loop.finish(has_returned=True)
        call.check()
        call.close_engines(None)
        return value

    def _check_is_new(self, tracked: TrackedState) -> None:
        """Refuse a model that outlives a call. The next would find it trained, and sharded over a mesh that is gone."""
        trained = {*map(id, tracked.trainable)}
        for module in (*self._imported, *(part for part in tracked.parts if part in self._tracked_before)):
            if any(is_dtensor(parameter) or id(parameter) in trained for parameter in module.parameters(False)):
                raise UsageError(
                    "a model comes from a global, a closure or a cache, but with replica_size= the function is called "
                    "again after a loss; build the model inside it, or take a copy.deepcopy() of it before sharding"
                )
        self._tracked_before.update(tracked.parts)

    def _on_signal(self, message: messages.Signal) -> None:
        if isinstance(message, messages.Disband):
            with self._signalling:
                self._disbanded = max(self._disbanded, message.replica)
                if self._call is not None and self._call.replica == message.replica:
                    self._call.revoke()
