"""Pre-train a small transformers Llama on a packed stream, in FSDP2 replicas that lose no step when a worker dies.

    pip install ".[ray]" transformers
    python examples/elastic_llama.py runs/llama
    waypost convert runs/llama pretrained --to hf --config runs/llama-inputs

While it runs, try `waypost status`, `waypost scale 2:4`, or `kill -9` on a worker. Stopped, the same command resumes.
The text is Python's language reference, and the tokens are its bytes. `--inputs` is a folder that all nodes can read.
"""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import waypost
from waypost import elastic

LENGTH, GLOBAL_BATCH, MICROBATCH, EVALUATE_EVERY = 64, 16, 4, 50
SHARDS, END_OF_TEXT = 8, 256


def write_inputs(folder: Path) -> None:
    """The model's config, and the text as shards of JSON lines. One more shard is held out."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    LlamaConfig(vocab_size=END_OF_TEXT + 1, eos_token_id=END_OF_TEXT, use_cache=False, **sizes).save_pretrained(folder)
    paragraphs = [paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n")]
    for number, name in enumerate([*(f"train-{shard}" for shard in range(SHARDS)), "held-out"]):
        lines = (json.dumps({"text": text}) + "\n" for text in paragraphs[number :: SHARDS + 1])
        (folder / f"{name}.jsonl").write_text("".join(lines))


def documents(path: Path) -> Iterator[list[int]]:
    with open(path) as lines:
        for line in lines:
            yield [*json.loads(line)["text"].encode(), END_OF_TEXT]


def make_loader(inputs: Path, num_workers: int) -> waypost.DataLoader:
    shards = waypost.Shards(sorted(inputs.glob("train-*.jsonl")), documents)
    return waypost.DataLoader(
        shards, global_batch=GLOBAL_BATCH, shuffle_buffer=100, pack=LENGTH, num_workers=num_workers
    )


def held_out(inputs: Path) -> tuple[torch.Tensor, ...]:
    """Eight batches of eight rows."""
    tokens = torch.tensor([token for document in documents(inputs / "held-out.jsonl") for token in document])
    return tokens.unfold(0, LENGTH, LENGTH)[:64].split(8)


def train(job: elastic.Job, inputs: Path, steps: int) -> float:
    model = LlamaForCausalLM(LlamaConfig.from_pretrained(inputs)).to(job.device)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=job.mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    job.track(model=model, optimizer=optimizer, scheduler=scheduler, best=float("inf"))
    batches = held_out(inputs)

    def loss_of(rows: torch.Tensor) -> float:
        return model(rows := rows.to(job.device), labels=rows).loss.item()

    for step in job.steps(steps, data=make_loader(inputs, num_workers=1), microbatch=MICROBATCH):
        with step:  # if a worker is lost, the block ends early and the same step comes again
            optimizer.zero_grad()
            tokens = 0
            for batch in step.microbatches():
                # An epoch's last rows are padded, so the losses are summed here and divided by all workers' tokens.
                count = int((batch["labels"][:, 1:] != -100).sum())
                loss = model(**{name: rows.to(job.device) for name, rows in batch.items()}, num_items_in_batch=1).loss
                loss.backward()
                step.record(loss=loss / max(count, 1))
                tokens += count
            step.commit(tokens)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()

        done = step.number + 1
        if step.committed and (done % EVALUATE_EVERY == 0 or done == steps):
            model.eval()
            # The replicas share the batches out, and redo those of one that is lost. All get the same sum.
            held_out_loss = job.sum(loss_of, batches) / len(batches)
            model.train()
            job.state["best"] = min(job.state["best"], held_out_loss)
            if job.rank == 0:
                job.log("evaluation", loss=held_out_loss)
                print(f"step {done}, epoch {step.epoch}, {job.world_size} workers: held-out loss {held_out_loss:.3f}")
    return job.state["best"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", help="where the checkpoints go: a path or an fsspec URL")
    parser.add_argument("--inputs", type=Path, default="runs/llama-inputs", help="where the text and config go")
    parser.add_argument("--steps", type=int, default=500, help="length of the whole run")
    parser.add_argument("--workers", type=int, nargs=2, default=(2, 4), metavar=("LEAST", "MOST"))
    parser.add_argument("--replica-size", type=int, default=2, help="the workers that each replica is sharded over")
    arguments = parser.parse_args()
    write_inputs(inputs := arguments.inputs.resolve())
    result = elastic.run(
        partial(train, inputs=inputs, steps=arguments.steps),
        workers=tuple(arguments.workers),
        replica_size=arguments.replica_size,
        checkpoint=arguments.root,
    )
    print(f"best held-out loss {result.value:.3f}; the events are in {result.event_log}")


if __name__ == "__main__":
    main()
