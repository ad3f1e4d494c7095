"""The config and tokenizer that a state carries for an export."""

import pytest
import torch
import transformers

import waypost
from tests.docs.pages import blocks, run_example
from tests.integrations.tiny_models import gpt2, tokenizer
from tests.ranks import run_ranks
from waypost.integrations.files import read_folder, write_folder
from waypost.integrations.pretrained import pretrained_state


def checkpointer(root, model, processor):
    state = {"model": model}
    return waypost.Checkpointer(root, state | pretrained_state(state, processor), staging_dir=root.parent)


def test_a_restore_does_not_mind_other_files_or_none(tmp_path):
    model = gpt2()
    waypost.save(tmp_path / "run", {"model": model}, step=1)
    for step, processor in enumerate([tokenizer(), tokenizer(9000), None], 1):
        with checkpointer(tmp_path / "run", gpt2(), processor) as ckpt:
            report = ckpt.restore()
            assert (report.step, report.missing, report.unexpected, report.skipped) == (step, [], [], [])
            assert report.bytes_read == sum(parameter.nbytes for parameter in model.parameters())
            ckpt.save(step + 1)


def _save_and_restore(rank, root):
    with checkpointer(root, gpt2(), tokenizer(64 + rank)) as ckpt:
        step = ckpt.restore().step
        ckpt.save(step + 1)
    return step


def test_ranks_may_have_different_files_and_change_in_number(tmp_path, preloaded_frameworks):
    assert run_ranks(2, _save_and_restore, tmp_path / "run") == [0, 0]
    assert _save_and_restore(0, tmp_path / "run") == 1


def test_the_manuals_loop_is_exported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = gpt2()
    names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "tokenizer": tokenizer()}
    assert len(blocks("moving.md", "python")) == 1
    run_example("moving.md", 0, names | {"waypost": waypost})
    waypost.convert("runs/a", "out", to="hf")
    assert transformers.pipeline("text-generation", "out")("w3 w4", max_new_tokens=2)[0]["generated_text"]


def test_a_plain_module_needs_nothing():
    assert pretrained_state({"model": torch.nn.Linear(2, 2), "step": 1}) == {}
    with pytest.raises(waypost.UsageError, match="tokenizer"):
        pretrained_state({"model": gpt2()}, "gpt2")


def test_files_come_back_and_stay_in_their_folder(tmp_path):
    files = {"a/b.bin": torch.tensor([1, 2], dtype=torch.uint8), "empty": torch.zeros(0, dtype=torch.uint8)}
    write_folder(files, tmp_path / "in")
    torch.testing.assert_close(read_folder(tmp_path / "in"), files)
    for name in ("../out", str(tmp_path / "out")):
        with pytest.raises(waypost.CorruptError, match="holds a file named"):
            write_folder({name: files["empty"]}, tmp_path / "in")
