"""Fine-tune distilgpt2 under FSDP2, and resume it with the same command at any world size.

    pip install transformers
    torchrun --standalone --nproc-per-node 2 examples/finetune_distilgpt2.py runs/distilgpt2
    # stop it or kill it at any moment, then:
    torchrun --standalone --nproc-per-node 3 examples/finetune_distilgpt2.py runs/distilgpt2

It uses one GPU per rank if there are GPUs, and the CPU otherwise.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import waypost

MODEL = "distilbert/distilgpt2"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", help="where the checkpoints go: a path or an fsspec URL")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on (default: Python's reference manual)")
    parser.add_argument("--steps", type=int, default=200, help="length of the whole run")
    parser.add_argument("--stop-at", type=int, help="save and stop at this step, to resume later")
    parser.add_argument("--save-every", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--global-batch", type=int, default=8, help="sequences per step, over all ranks")
    parser.add_argument("--length", type=int, default=128, help="tokens per sequence")
    parser.add_argument("--dropout", type=float, default=0.1, help="with 0, losses agree across world sizes")
    arguments = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")
    if arguments.global_batch < int(os.environ["WORLD_SIZE"]):
        parser.error("--global-batch must be at least the world size: GPT-2 cannot take an empty batch")
    return arguments


def sequences(path: Path | None, length: int) -> torch.Tensor:
    text = path.read_text(encoding="utf-8") if path else "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    return torch.tensor(tokens).unfold(0, length + 1, length)


def sharded_model(device: torch.device, dropout: float) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=dropout, embd_pdrop=dropout, resid_pdrop=dropout)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*model.transformer.h, model]:
        fully_shard(module, mesh=mesh)
    return model.train()


def say(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(arguments: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(dist.get_rank())
    model = sharded_model(device, arguments.dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = get_cosine_schedule_with_warmup(optimizer, arguments.steps // 20, arguments.steps)
    data = sequences(arguments.text, arguments.length)
    loader = waypost.DataLoader(data, global_batch=arguments.global_batch, drop_last=True)
    stop = min(arguments.steps, arguments.stop_at or arguments.steps)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader}
    with waypost.Checkpointer(arguments.root, state, keep=2) as ckpt:
        for step, batch in zip(ckpt.steps(stop, save_every=arguments.save_every), loader.endless(), strict=False):
            batch = batch.to(device)
            logits = model(batch[:, :-1], use_cache=False).logits
            # Shares can be uneven, so divide by the global batch's tokens, and undo FSDP's mean over ranks.
            loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="sum")
            loss = loss / (loader.current_global_batch * arguments.length)
            (weighted := loss * dist.get_world_size()).backward()
            if ckpt.check(loss=weighted):
                optimizer.step()
                scheduler.step()
            optimizer.zero_grad()

            total = loss.detach()
            dist.all_reduce(total)
            say(f"step {step + 1} loss {total.item():.6f}")


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(arguments, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
