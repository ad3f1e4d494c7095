"""How each system is started: `python -m scripts.benchmarks.elastic_programs PROGRAM FOLDER`."""

import multiprocessing
import os
import sys
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

from scripts.benchmarks import elastic_training as training
from scripts.benchmarks.elastic_trace import REPLICA_SIZE, WORKERS
from waypost import elastic
from waypost.runtime.ray_connection import without_api_server

# Each system is allowed as many as the benchmark could cause.
_RESTARTS = 1000


def _loop(folder: Path, kind: type = training.Small, **options: object) -> None:
    elastic.run(partial(training.loop, folder, kind), name=folder.name, **options)


def _sharded(folder: Path, kind: type, least: int, most: int) -> None:
    train, workers = partial(training.loop, folder, kind, sharded=True), (least * REPLICA_SIZE, most * REPLICA_SIZE)
    elastic.run(train, name=folder.name, workers=workers, replica_size=REPLICA_SIZE)


def _restart(folder: Path) -> None:
    elastic.run(partial(training.fsdp, folder), workers=(WORKERS - 1, WORKERS), mode="restart")


def _torchrun(function: str, workers: int, folder: Path) -> None:
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        getattr(training, function)(folder)
        return
    from torch.distributed.run import main

    # With the agent's store, the restarted ranks find the last round's keys and never get to a step.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    options = ["--standalone", f"--nproc-per-node={workers}", f"--max-restarts={_RESTARTS}", f"--log-dir={folder}"]
    main([*options, "-m", __spec__.name, *sys.argv[1:]])


def _ray_train(folder: Path, kind: type = training.Small, **environment: str) -> None:
    os.environ.update(environment, RAY_TRAIN_V2_ENABLED="1")
    import ray
    from ray import train
    from ray.train.torch import TorchTrainer

    with without_api_server():
        if "RAY_ADDRESS" in os.environ:
            ray.init()
        else:
            ray.init("local", num_cpus=WORKERS + 1, include_dashboard=False, object_store_memory=1 << 28)
    config = train.RunConfig(
        storage_path=str(folder),
        failure_config=train.FailureConfig(max_failures=_RESTARTS),
        checkpoint_config=train.CheckpointConfig(num_to_keep=2),
    )
    scaling = train.ScalingConfig(num_workers=WORKERS)
    TorchTrainer(lambda: training.ray_train_worker(folder, kind), scaling_config=scaling, run_config=config).fit()


def _torchft(
    folder: Path, kind: type = training.Small, spare: int | None = None, replicas: int = WORKERS, replica_size: int = 1
) -> None:
    """A replica that loses a process is started again at once, as waypost does with its workers."""
    from torchft.coordination import LighthouseServer

    tuning = {"heartbeat_timeout_ms": 500, "join_timeout_ms": 100, "quorum_tick_ms": 10}
    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=replicas - 1, **tuning)
    train = training.torchft_replica if replica_size == 1 else training.torchft_shard
    context, stores, processes, absent = multiprocessing.get_context("spawn"), {}, {}, set(range(replicas))
    while True:
        for replica in absent:
            for process in processes.get(replica, ()):
                process.kill()
            stores[replica] = store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            processes[replica] = []
            for shard in range(replica_size):
                seat = training.Seat(lighthouse.address(), replicas, replica, replica_size, shard, store.port)
                processes[replica].append(context.Process(target=train, args=(folder, kind, seat, replica == spare)))
                processes[replica][-1].start()
        owners = {process.sentinel: replica for replica, members in processes.items() for process in members}
        absent = {owners[sentinel] for sentinel in wait(list(owners))}


PROGRAMS = {
    "waypost": partial(_loop, workers=(WORKERS - 1, WORKERS)),
    "waypost with a spare": partial(_loop, workers=WORKERS - 1, spares=1),
    "torchft": _torchft,
    "torchft with a spare": partial(_torchft, spare=WORKERS - 1),
    "torchrun": partial(_torchrun, "ddp_with_torch_save", WORKERS),
    "Ray Train": _ray_train,
    "waypost, FSDP2": _restart,
    "torchrun, FSDP2": partial(_torchrun, "fsdp", WORKERS),
    "plain DDP": partial(_torchrun, "ddp_in_rounds", 2),
    "waypost, in rounds": partial(_loop, kind=training.Large, workers=2),
    "no guard, in rounds": partial(_loop, kind=training.Large, workers=2, guard=False),
    "deterministic, in rounds": partial(_loop, kind=training.Large, workers=2, deterministic=True),
    "waypost, 1 GB": partial(_loop, kind=training.Huge, workers=(1, 2)),
    "torchft, 1 GB": partial(_torchft, kind=training.Huge, replicas=2),
    "waypost, sharded": partial(_sharded, kind=training.Small, least=WORKERS - 1, most=WORKERS),
    "torchft, sharded": partial(_torchft, replica_size=REPLICA_SIZE),
    "plain HSDP": partial(_torchrun, "hsdp_in_rounds", 2 * REPLICA_SIZE),
    "waypost, sharded, in rounds": partial(_sharded, kind=training.Large, least=2, most=2),
    "waypost, paced": partial(_loop, kind=training.Paced, workers=(WORKERS - 1, WORKERS)),
    "torchft, paced": partial(_torchft, kind=training.Paced),
    "torchrun, paced": partial(_torchrun, "ddp_with_dcp", WORKERS),
    # Each poll takes one checkpoint, and at the default of 2 s the workers would wait for it.
    "Ray Train, paced": partial(_ray_train, kind=training.Paced, RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.2"),
}

if __name__ == "__main__":
    PROGRAMS[sys.argv[1]](Path(sys.argv[2]))
