"""What saving and restoring cost on a GPU, for scripts/test-gpu. Each measurement is a process of its own.

A stall is all the time that the trainer's stream loses: the call, the work that the call queues, and the fence.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from time import perf_counter
from typing import Any

import torch
from torch import nn

import waypost
from scripts.benchmarks.measure import timed
from scripts.gpu_run.parts import record
from waypost.checkpoint.device.checksums import digests

# 1.0B parameters.
BLOCKS, WIDTH, TOKENS = 30, 2048, 4096
_BLOCK_STATE_BYTES = 8 * WIDTH**2 * 12
# With gradients, autocast's copies and activations.
_BLOCK_DEVICE_BYTES = 900e6
# Two snapshots in turn and one to spare.
_SLOTS = 3
_SPARE_BYTES = 3e9
_REPEATS = 5


def size_for(kind: str, device_bytes: int, shared_bytes: int, memory_bytes: int) -> tuple[int, list[str]]:
    """How many blocks this machine has room for, and why if that is not all."""
    if kind != "cuda":
        return 2, []
    room = {
        "the GPU's free memory": (device_bytes - _SPARE_BYTES) / _BLOCK_DEVICE_BYTES,
        "/dev/shm (in Docker, raise --shm-size)": shared_bytes / (_SLOTS * _BLOCK_STATE_BYTES),
        "main memory": (memory_bytes - 2 * _SPARE_BYTES) / (_SLOTS * _BLOCK_STATE_BYTES),
    }
    least = min(room, key=room.__getitem__)
    if (blocks := max(0, int(room[least]))) >= BLOCKS:
        return BLOCKS, []
    result = "a smaller model was measured, and no target is judged" if blocks else "nothing was measured"
    return blocks, [f"There is no room for 1B parameters in {least}, so {result}."]


class _Block(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input + super().forward(input)


class Trainer:
    """Weights in fp32 under autocast and fused AdamW. A step has as many microbatches as make it last a second."""

    def __init__(self, kind: str, blocks: int) -> None:
        self.device, self._is_real = "cpu" if kind == "cpu" else "cuda", kind == "cuda"
        width, tokens, self._seconds = (WIDTH, TOKENS, 1.0) if self._is_real else (256, 16, 0.05)
        with torch.device(self.device):
            self.model = nn.Sequential(*(_Block(width) for _ in range(blocks)))
            self._inputs = torch.randn(tokens, width)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self._microbatches = 1
        self.step()

    def calibrate(self) -> None:
        for _ in range(2):
            self._microbatches = max(1, round(self._microbatches * self._seconds / self.timed(self.step)))

    def backward(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)
        # Turing and older have no bfloat16.
        is_mixed = self._is_real and torch.cuda.is_bf16_supported(including_emulation=False)
        for _ in range(self._microbatches):
            with torch.autocast(self.device, torch.bfloat16, enabled=is_mixed):
                loss = self.model(self._inputs).square().mean()
            loss.backward()

    def step(self) -> None:
        self.backward()
        self.optimizer.step()
        self.wait()

    def wait(self) -> None:
        """For the trainer's stream alone, since a wait for the device would take in the copy beside it."""
        if self.device == "cuda":
            torch.cuda.current_stream().synchronize()

    def timed(self, work: Callable[[], object]) -> float:
        self.wait()
        return timed(lambda: (work(), self.wait()))

    def stall(self, save: Callable[[], object], fence: Callable[[], object]) -> float:
        """Of one step that begins with a save."""
        seconds = self.timed(save)
        self.backward()
        seconds += self.timed(fence)
        self.optimizer.step()
        return seconds

    def tensors(self) -> dict[str, torch.Tensor]:
        tensors = {name: parameter.detach() for name, parameter in self.model.named_parameters()}
        for name, parameter in self.model.named_parameters():
            tensors |= {f"{name}.{slot}": tensor for slot, tensor in self.optimizer.state[parameter].items()}
        return tensors

    def allocated(self) -> int:
        return torch.cuda.memory_allocated() if self.device == "cuda" else 0

    def peak_of(self, work: Callable[[], object]) -> int:
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() if self.device == "cuda" else 0


def plain_copy(trainer: Trainer, to_host: bool) -> float:
    """Seconds for as many bytes as the state has, in large copies to or from one pinned buffer."""
    nbytes = sum(tensor.nbytes for tensor in trainer.tensors().values())
    on_device = torch.zeros(min(nbytes, 1 << 29), dtype=torch.uint8, device=trainer.device)
    on_host = torch.zeros(len(on_device), dtype=torch.uint8, pin_memory=on_device.is_cuda)
    target, source = (on_host, on_device) if to_host else (on_device, on_host)

    def copy() -> None:
        for start in range(0, nbytes, len(source)):
            target[: nbytes - start].copy_(source[: nbytes - start], non_blocking=True)

    return median(trainer.timed(copy) for _ in range(3))


def dcp(trainer: Trainer, roots: Path, memory: str) -> None:
    """DCP at its best: a flat dict made beforehand, and no writing to compete with the trainer."""
    from torch.distributed.checkpoint import FileSystemWriter, async_save
    from torch.distributed.checkpoint.staging import BlockingAsyncStager

    class Discarding(FileSystemWriter):
        def write_data(self, plan: Any, planner: Any) -> Any:
            (written := torch.futures.Future()).set_result([])
            return written

    tensors = trainer.tensors()
    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    record(parameters=parameters, nbytes=sum(tensor.nbytes for tensor in tensors.values()))
    record(to_host=plain_copy(trainer, to_host=True), to_device=plain_copy(trainer, to_host=False))
    # Not DefaultStager, which in torch 2.11 and 2.12 frees its buffers after each save. Only CUDA can pin.
    stager, stalls, pending = BlockingAsyncStager(cache_staged_state_dict=trainer.device == "cuda"), [], []

    def save() -> None:
        pending.append(async_save(tensors, storage_writer=Discarding(roots / "dcp"), async_stager=stager))

    for _ in range(1 + _REPEATS):
        stalls.append(trainer.timed(save))
        pending.pop().result()
        trainer.step()
    record(dcp_stall=median(stalls[1:]))


def saves(trainer: Trainer, roots: Path, memory: str) -> None:
    """The first two, after five seconds of training. It does not wait for the disk."""
    trainer.calibrate()
    checkpointer = _open(trainer, roots / "saves", memory)
    for step, name in enumerate(["first_stall", "second_stall"], 1):
        for _ in range(5 if step == 1 else 1):
            trainer.step()
        record(**{name: trainer.stall(lambda step=step: checkpointer.save(step), checkpointer.fence)})


def snapshots(trainer: Trainer, roots: Path, memory: str) -> None:
    trainer.calibrate()
    allocated, checkpointer = trainer.allocated(), _open(trainer, roots / "snapshots", memory)
    numbers = iter(range(1, 1000))

    def snapshot() -> waypost.SaveHandle:
        return checkpointer.snapshot(next(numbers))

    checkpointer.claim()
    for _ in range(3):
        trainer.step()
        # Without `block`, it would be skipped while its slot is being made.
        checkpointer.snapshot(next(numbers), block=True).wait()
    stalls, stagings = [], []
    for _ in range(_REPEATS):
        stalls.append(trainer.stall(snapshot, checkpointer.fence))
        checkpointer.wait()
        stagings.append(trainer.timed(lambda: (snapshot(), checkpointer.fence())))
        checkpointer.wait()
    if checkpointer.stats.skipped_snapshots:
        raise RuntimeError("a snapshot was skipped though none was pending, so its time would mean nothing")
    record(stall=median(stalls), staging=median(stagings))
    record(extra_saving=trainer.peak_of(lambda: snapshot().wait()) - allocated)
    # In turns, because a GPU's clock drifts by more than the difference.
    plain, loaded = [], []
    for _ in range(2):
        plain += [trainer.timed(trainer.step) for _ in range(3)]
        loaded += [trainer.timed(lambda: (snapshot(), trainer.step())) for _ in range(6)]
        checkpointer.wait()
    record(step=mean(plain), step_with=mean(loaded), skipped=checkpointer.stats.skipped_snapshots)
    snapshot().wait()
    (roots / "digests").write_text(_digests(trainer))


def restore(trainer: Trainer, roots: Path, memory: str) -> None:
    if not (roots / "digests").exists():
        raise RuntimeError("there is nothing to restore, since measuring snapshots did not finish")
    allocated, checkpointer, peaks = trainer.allocated(), _open(trainer, roots / "snapshots", memory), []
    for name in ("restore", "restore_again"):
        for tensor in trainer.tensors().values():
            tensor.zero_()
        trainer.wait()
        began = perf_counter()
        peaks.append(trainer.peak_of(checkpointer.restore))
        trainer.wait()
        seconds = perf_counter() - began
        if checkpointer.stats.last_restore.level != "memory" or _digests(trainer) != (roots / "digests").read_text():
            raise RuntimeError("the restore did not give the last snapshot's values from memory")
        record(**{name: seconds}, extra_restoring=max(peaks) - allocated)


def _digests(trainer: Trainer) -> str:
    return repr(digests([tensor for _, tensor in sorted(trainer.tensors().items())]))


# Dropping one would commit its last snapshot to the disk.
_checkpointers = []


def _open(trainer: Trainer, root: Path, memory: str) -> waypost.Checkpointer:
    _checkpointers.append(waypost.Checkpointer(root, trainer.state, staging_dir=memory))
    return _checkpointers[-1]


def main(name: str, kind: str, blocks: str, roots: str, memory: str) -> None:
    if kind == "simulated":
        from tests.simulated import device

        device.install()
    measurement = {"dcp": dcp, "saves": saves, "snapshots": snapshots, "restore": restore}[name]
    # Like a killed job, it leaves its snapshots in memory and does not wait for the disk.
    try:
        measurement(Trainer(kind, int(blocks)), Path(roots), memory)
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
