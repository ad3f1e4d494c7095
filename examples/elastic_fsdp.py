"""An FSDP2 program as written for torchrun, which waypost restarts in warm processes when workers come and go.

    pip install ".[ray]"  # torchrun needs no extra
    python examples/elastic_fsdp.py runs/fsdp
    torchrun --standalone --nproc-per-node 2 examples/elastic_fsdp.py runs/fsdp

After a `kill -9` on a worker, `train` is called again on those that are left, and restores a snapshot from memory.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import waypost
from waypost import elastic

SAVE_EVERY = 100


def train(root: str, steps: int) -> None:
    """It needs a default group, and nothing else from whoever starts it."""
    torch.manual_seed(0)
    loader = waypost.DataLoader(torch.randn(4096, 16), global_batch=64)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())

    with waypost.Checkpointer(root, {"model": model, "optimizer": optimizer, "data": loader}, keep=2) as ckpt:
        say(f"on {dist.get_world_size()} ranks: {ckpt.restore()}")
        for step, batch in zip(ckpt.steps(steps, save_every=SAVE_EVERY), loader.endless(), strict=False):
            # Ranks may get unequal shares of the batch, and FSDP takes the plain mean of their gradients.
            loss = (model(batch) - batch.sin()).square().mean(1).sum() / loader.current_global_batch
            (weighted := loss * dist.get_world_size()).backward()
            if ckpt.check(loss=weighted):
                optimizer.step()
            optimizer.zero_grad()
            if step % SAVE_EVERY == 0:
                dist.all_reduce(total := loss.detach())
                say(f"step {step} loss {total.item():.6f}")


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", help="where the checkpoints go: a path or an fsspec URL")
    parser.add_argument("--steps", type=int, default=2000, help="length of the whole run")
    parser.add_argument("--workers", type=int, nargs=2, default=(2, 3), metavar=("LEAST", "MOST"))
    arguments = parser.parse_args()
    if "RANK" in os.environ:  # under torchrun
        dist.init_process_group("gloo")
        train(arguments.root, arguments.steps)
        dist.destroy_process_group()
    else:
        elastic.run(
            lambda job: train(job.checkpoint, arguments.steps),
            mode="restart",
            workers=tuple(arguments.workers),
            checkpoint=arguments.root,
        )


if __name__ == "__main__":
    main()
