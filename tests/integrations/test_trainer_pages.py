"""The Python blocks of docs/trainer.md and docs/fine-tuning.md run as they stand, and so does the LoRA example."""

import datasets
import peft
import pytest
import transformers
import trl

import waypost
from tests.docs.pages import SMALLER, blocks, run_example
from tests.integrations import frameworks
from tests.integrations.test_trainer_trl import COMMON, GRPO, ROWS, base, offline, reward  # noqa: F401
from tests.integrations.test_transformers_trainer import EVALUATION

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")


def first_lines(model, _):
    args = transformers.TrainingArguments("runs/a", use_cpu=True)
    run_example("trainer.md", 0, {"model": model, "args": args, "data": EVALUATION})
    return "runs/a/waypost"


def with_trl(model, folder):
    offline()
    names = {"model": model, "reward": reward, "prompts": datasets.Dataset.from_list(ROWS)}
    names["args"] = trl.GRPOConfig("runs/a", **COMMON | GRPO | {"eval_strategy": "no", "max_steps": 3})
    run_example("trainer.md", 1, names | {"tokenizer": transformers.AutoTokenizer.from_pretrained(folder)})
    return "runs/a/waypost"


def with_lora(model, _):
    run_example("fine-tuning.md", 0, {"base": model, "data": EVALUATION}, SMALLER | {'"out"': '"out", use_cpu=True'})
    assert peft.PeftConfig.from_pretrained("out").r == 16
    return "runs/a"


def test_no_block_is_left_out():
    assert [len(blocks(page, "python")) for page in ("trainer.md", "fine-tuning.md")] == [2, 1]


@pytest.mark.parametrize("train", [first_lines, with_trl, with_lora])
def test_a_second_run_finds_the_first_ones_work(base, tmp_path, monkeypatch, train):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    models, batches = [transformers.AutoModelForCausalLM.from_pretrained(base) for _ in range(2)], []
    models[1].get_input_embeddings().register_forward_hook(lambda *_: batches.append(1))
    for model in models:
        root = train(model, base)
    assert (waypost.open(root).step, batches) == (3, [])
    assert frameworks.whole(models[0]) == frameworks.whole(models[1])


def test_the_lora_example_resumes(tmp_path):
    straight, resumed = frameworks.run_example("lora_finetune.py", tmp_path, kill_at=50)
    assert (resumed.began, resumed.weights) == (40, straight.weights)
    assert (tmp_path / "killed/adapter_model.safetensors").exists()
