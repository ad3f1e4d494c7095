"""Giving every rank of a process group a few bytes from each of the others."""

import torch
import torch.distributed as dist

_HEADER = 8
# Room for the reports of a few lanes, so that one collective is nearly always enough.
_USUAL_BYTES = 1024


def gather_bytes(data: bytes, group: dist.ProcessGroup | None) -> list[bytes]:
    """Every rank's `data`. The group's timeout applies."""
    # On the CPU if the group can, since reading the result from a device waits for the work that is queued there.
    kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    device = "cpu" if "cpu" in kinds else kinds[0]
    room = _USUAL_BYTES
    while True:
        framed = bytearray(len(data).to_bytes(_HEADER, "little") + data[:room].ljust(room, b"\0"))
        ours = torch.frombuffer(framed, dtype=torch.uint8).to(device)
        theirs = torch.empty(dist.get_world_size(group), len(framed), dtype=torch.uint8, device=device)
        dist.all_gather(list(theirs), ours, group=group)
        frames = [row.tobytes() for row in theirs.cpu().numpy()]
        sizes = [int.from_bytes(frame[:_HEADER], "little") for frame in frames]
        if max(sizes) <= room:
            return [frame[_HEADER : _HEADER + size] for frame, size in zip(frames, sizes, strict=True)]
        room = max(sizes)
