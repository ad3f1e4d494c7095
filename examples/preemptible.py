"""Train with a snapshot at every step, and stop cleanly when the scheduler says so.

    torchrun --standalone --nproc-per-node 2 examples/preemptible.py runs/preemptible
    # send SIGTERM to torchrun, or SIGTERM or SIGUSR1 to any rank, then run the same command again

A preempted rank exits with status 75. srun passes that on (see slurm_requeue.sh); torchrun prints it, and exits with 1.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import waypost

REQUEUE_ME = os.EX_TEMPFAIL


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", help="where the checkpoints go: a path or an fsspec URL")
    parser.add_argument("--steps", type=int, default=20_000, help="length of the whole run")
    parser.add_argument("--save-every", type=int, default=1000, help="steps between saves to the root")
    parser.add_argument("--grace", type=float, default=20, help="seconds to spend after a signal; torchrun allows 30")
    parser.add_argument("--staging-dir", default="/dev/shm", help="where snapshots are kept")
    return parser.parse_args()


def say(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(arguments: argparse.Namespace) -> int:
    torch.manual_seed(0)
    loader = waypost.DataLoader(torch.randn(4096, 16), global_batch=16 * dist.get_world_size())
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)))
    optimizer = torch.optim.AdamW(model.parameters())

    state = {"model": model, "optimizer": optimizer, "data": loader}
    options = {"keep": 2, "grace": arguments.grace, "staging_dir": arguments.staging_dir}
    with waypost.Checkpointer(arguments.root, state, **options) as ckpt:
        steps = ckpt.steps(arguments.steps, save_every=arguments.save_every)
        say(ckpt.stats.last_restore)
        for step, batch in zip(steps, loader.endless(), strict=False):
            loss = (model(batch) - batch.sin()).square().mean()
            loss.backward()
            if ckpt.check(loss=loss):
                optimizer.step()
            optimizer.zero_grad()
            if step % arguments.save_every == 0:
                say(f"step {step} loss {loss.item():.6f}")
    # Leaving the block has waited for the save, for the grace time at most.
    say(ckpt.preemption or "finished")
    return REQUEUE_ME if ckpt.preemption else 0


def main() -> None:
    arguments = parse_arguments()
    dist.init_process_group("gloo")
    status = train(arguments)
    dist.destroy_process_group()
    sys.exit(status)


if __name__ == "__main__":
    main()
