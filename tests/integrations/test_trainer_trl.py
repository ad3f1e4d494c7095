"""TRL's trainers and LoRA under the Trainer, against the stock ones, never stopped."""

import contextlib
import os

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from huggingface_hub import constants

import waypost
from tests.integrations.frameworks import whole
from tests.integrations.test_trainer_evaluation import Signal
from tests.integrations.test_transformers_trainer import Crash, Fault
from tests.integrations.tiny_models import never_repacked
from tests.ranks import run_ranks
from waypost.integrations.transformers import Trainer
from waypost.integrations.transformers.trl import _as_bits, _from_bits

pytestmark = pytest.mark.usefixtures("preloaded_frameworks")

ROWS = [{"prompt": f"w{i} w4 ", "chosen": f"w{i + 1} w5 ", "rejected": f"w{i + 2} "} for i in range(3, 13)]
COMMON = {
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "max_steps": 8,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.02,
    "logging_steps": 3,
    "save_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "per_device_eval_batch_size": 2,
}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 2}
# One generation lasts for 4 batches.
GRPO = {"num_generations": 2, "max_completion_length": 5, "steps_per_generation": 2, "num_iterations": 2, "beta": 0.1}
ENTROPY = {"use_adaptive_entropy": True, "entropy_coef": 0.01, "entropy_target": 9.0}
BEST = {"load_best_model_at_end": True, "eval_steps": 1, "greater_is_better": True, "save_total_limit": 1}
CASES = {
    "sft": ("SFT", {}),
    "sft, lora and the best model": ("SFT", BEST | {"lora": True}),
    "sft, qlora and the best model": ("SFT", BEST | {"lora": "nf4"}),
    "dpo, synced": ("DPO", SYNCED),
    "dpo, lora": ("DPO", {"lora": True}),
    "grpo, synced": ("GRPO", GRPO | SYNCED | ENTROPY),
    # A step takes 3 batches, so a generation ends in the middle of one, and an epoch in a short one.
    "grpo, lora": ("GRPO", GRPO | {"lora": True, "gradient_accumulation_steps": 3, "max_steps": 9}),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(16)}, unk_token="w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1").save_pretrained(folder)
    torch.manual_seed(0)
    # Large enough that a frozen base, and a reference model that only looks frozen, go to shared files.
    sizes = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).save_pretrained(folder)
    return folder


def offline():
    """TRL reports each trainer that is made to the Hub."""
    constants.HF_HUB_OFFLINE = constants.HF_HUB_DISABLE_TELEMETRY = True


def reward(completions, **_):
    return [float(len(text) % 7) for text in completions]


def build(base, folder, method, *, stock=False, life=0, lora=False, callbacks=(), snapshot_steps=None, **arguments):
    offline()
    kind = getattr(trl, f"{method}Trainer")
    ours = {"checkpoint_options": {"staging_dir": folder / "staging"}, "snapshot_steps": snapshot_steps}
    loading = {}
    if lora == "nf4":
        loading = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
        loading["device_map"] = "cpu"
    args = getattr(trl, f"{method}Config")(str(folder), **COMMON | arguments)
    rows = [{"text": row["prompt"] + row["chosen"]} for row in ROWS] if method == "SFT" else ROWS
    torch.manual_seed(life)
    model = transformers.LlamaForCausalLM.from_pretrained(base, **loading)
    if stock:
        never_repacked(model)
    if lora:
        model = peft.prepare_model_for_kbit_training(model) if loading else model
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1))
    # The second argument is another for each.
    second = {"SFT": (), "DPO": (None,), "GRPO": (reward,)}[method]
    return (kind if stock else type("Mine", (Trainer, kind), {}))(
        model,
        *second,
        args,
        train_dataset=datasets.Dataset.from_list(rows),
        eval_dataset=datasets.Dataset.from_list(rows[:4]),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
        callbacks=list(callbacks),
        **({} if stock else ours),
    )


def train(base, folder, method, *, stop=None, extra=(), **options):
    callbacks = [fault := Fault(stop, "raise"), *extra]
    trainer = build(base, folder, method, callbacks=callbacks, **options)
    for callback in callbacks:
        callback.trainer = trainer
    with contextlib.suppress(Crash):
        trainer.train()
        timed = ("time", "per_second", "train_loss")
        lines = [
            {k: v for k, v in line.items() if not any(it in k for it in timed)} for line in trainer.state.log_history
        ]
        # As text, so that NaN equals itself.
        return fault.began, {"weights": whole(trainer.model), "history": repr(lines)}


def stop_and_resume(rank, base, folder, case):
    method, options = CASES[case]
    straight = train(base, folder / "stock", method, stock=True, **options)[1]
    assert train(base, folder / "run", method, stop=1, **options) is None
    with pytest.raises(SystemExit, match=str(os.EX_TEMPFAIL)):
        train(base, folder / "run", method, life=1, extra=[Signal(3, True)], **options)
    assert train(base, folder / "run", method, life=2, stop=7, **options) is None
    began, resumed = train(base, folder / "run", method, life=3, **options)
    assert (began, resumed["history"]) == (7, straight["history"])
    assert resumed == straight


@pytest.mark.parametrize("case", CASES)
def test_it_ends_as_the_stock_trainer_never_stopped(base, tmp_path, case):
    stop_and_resume(0, base, tmp_path, case)
    assert (tmp_path / "run/README.md").read_text().count("trl") > 1


def test_each_rank_gets_its_own_rollouts_back(base, tmp_path):
    run_ranks(2, stop_and_resume, base, tmp_path, "grpo, synced", timeout=240)


def test_a_snapshot_holds_the_rollouts(base, tmp_path):
    straight = train(base, tmp_path / "stock", "GRPO", stock=True, **GRPO)[1]
    options = GRPO | {"save_steps": 100, "snapshot_steps": 3}
    train(base, tmp_path / "run", "GRPO", stop=4, **options)
    assert train(base, tmp_path / "run", "GRPO", life=1, **options) == (3, straight)


def test_rollouts_of_prompts_that_are_skipped_are_not_trained_on(base, tmp_path, caplog):
    train(base, tmp_path, "GRPO", stop=1, **GRPO)
    assert train(base, tmp_path, "GRPO", ignore_data_skip=True, **GRPO)[0] == 1
    assert "so new ones are generated" in caplog.text


def test_a_rollouts_nan_is_no_divergence(tmp_path):
    for step, value in enumerate([0.5, torch.nan]):
        waypost.save(tmp_path, {"rollouts": _as_bits([{"logps": torch.full((2, 3), value)[:, :2]}])}, step)
    assert _from_bits(waypost.load(tmp_path)["rollouts"])[0]["logps"].isnan().tolist() == [[True] * 2] * 2


def test_a_trainer_whose_state_is_unknown_is_refused(base, tmp_path):
    trainer = build(base, tmp_path, "SFT")
    unknown = type("GOLDTrainer", (trl.SFTTrainer,), {"__module__": "trl.experimental.gold.gold_trainer"})
    trainer.__class__ = type("Mine", (Trainer, unknown), {})
    with pytest.raises(waypost.UsageError, match="GOLDTrainer is not supported"):
        trainer.train()
