import multiprocessing
import os
import runpy
import signal
import sys
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import LlamaConfig, LlamaForCausalLM

import waypost
from tests.elastic.forked import ForkedCluster
from tests.elastic.training import events_of
from waypost import elastic
from waypost.elastic.driver import driver
from waypost.elastic.worker.step import seed_generators

EXAMPLE = Path(__file__).parents[2] / "examples" / "elastic_llama.py"
STEPS = 8


def test_it_outlives_a_worker_and_trains_what_one_process_does(tmp_path, monkeypatch):
    inputs, root, results = tmp_path / "inputs", tmp_path / "run", []
    monkeypatch.setenv("WAYPOST_HOME", str(tmp_path / "home"))
    ForkedCluster(monkeypatch)

    def doomed(train, job):
        multiprocessing.set_start_method("fork", force=True)  # as in a worker of Ray's
        steps = count()
        if job.worker == 0:
            register_optimizer_step_pre_hook(
                lambda *_: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == 2 else None
            )
        return train(job)

    def run_doomed(train, **options):
        results.append(driver.run(partial(doomed, train), **options))
        return results[0]

    monkeypatch.setattr(elastic, "run", run_doomed)
    arguments = [str(root), f"--inputs={inputs}", f"--steps={STEPS}", "--workers", "4", "4"]
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *arguments])
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert [event["worker"] for event in events_of(results[0], "worker lost")] == [0]
    assert [event["step"] for event in events_of(results[0], "step")] == list(range(STEPS))

    seed_generators(0)
    model = LlamaForCausalLM(LlamaConfig.from_pretrained(inputs))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _, batch in zip(range(STEPS), example["make_loader"](inputs, 0).endless(), strict=False):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()

    waypost.convert(root, tmp_path / "pretrained", to="hf", config=inputs)
    exported, rows = LlamaForCausalLM.from_pretrained(tmp_path / "pretrained"), torch.cat(example["held_out"](inputs))
    with torch.no_grad():
        assert exported(rows, labels=rows).loss.item() == pytest.approx(results[0].value, rel=1e-5)
        assert model(rows, labels=rows).loss.item() == pytest.approx(results[0].value, rel=1e-4)
    assert results[0].value < 5
