"""Each worker's own record of every step that it applies, so that no check rests on the controller's word alone."""

import os
from typing import NamedTuple

from xxhash import xxh3_64

from scripts.soaks.jobs import require


class Entry(NamedTuple):
    step: int
    # The whole model, a shard of it, or one of a pipeline's layers.
    part: str
    digest: str
    worker: int
    node: str


def note(path, job, step, parts, optimizer):
    lines = [
        f"{step} {part} {_digest(module, optimizer)} {job.worker} {os.environ.get('WAYPOST_NODE', '-')}\n"
        for part, module in parts.items()
    ]
    with open(path, "ab", buffering=0) as file:
        file.write("".join(lines).encode())


def read(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [
        Entry(int(step), part, digest, int(worker), node) for step, part, digest, worker, node in map(str.split, lines)
    ]


def compare(entries, undisturbed):
    expected = {(entry.step, entry.part): entry.digest for entry in undisturbed}
    for entry in entries:
        require(expected.get((entry.step, entry.part)) == entry.digest, f"an undisturbed run has no {entry}")


def _digest(module, optimizer):
    digest = xxh3_64(repr([group["lr"] for group in optimizer.param_groups]).encode())
    slots = [slot for p in module.parameters() for _, slot in sorted(optimizer.state.get(p, {}).items())]
    for tensor in [*module.state_dict().values(), *slots]:
        digest.update((tensor.to_local() if hasattr(tensor, "to_local") else tensor).numpy().tobytes())
    return digest.hexdigest()
