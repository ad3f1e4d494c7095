import os
import runpy
import signal
import sys
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import waypost
from tests.elastic.forked import ForkedCluster
from tests.elastic.training import events_of
from waypost import elastic
from waypost.elastic.driver import driver

EXAMPLE = Path(__file__).parents[2] / "examples" / "pipeline_llama.py"


def save_a_small_llama(folder):
    vocabulary = {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=3, tie_word_embeddings=True, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


def test_it_outlives_a_stage_and_transformers_loads_what_it_trained(tmp_path, monkeypatch):
    base, root, results = tmp_path / "base", tmp_path / "run", []
    save_a_small_llama(base)
    monkeypatch.setenv("WAYPOST_HOME", str(tmp_path / "home"))
    ForkedCluster(monkeypatch)

    def doomed(train, job):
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
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, str(base), str(root), "--steps=6", "--stages=3"])
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert [event["step"] for event in events_of(results[0], "step")] == list(range(6))
    assert [event["method"] for event in events_of(results[0], "recovered")] == ["stale"]

    waypost.convert(root, tmp_path / "tuned", to="hf", config=base)
    rows = example["passages"](base)[: example["HELD_OUT"]]
    before, after = (LlamaForCausalLM.from_pretrained(folder) for folder in (base, tmp_path / "tuned"))
    with torch.no_grad():
        assert after(rows, labels=rows).loss.item() == pytest.approx(results[0].value, rel=1e-5)
        assert 0 < before(rows, labels=rows).loss.item() - results[0].value < 0.5
