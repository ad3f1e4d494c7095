"""LoRA fine-tuning that keeps its best adapter. Kill it at any time, and run the same command again.

pip install ".[transformers]" peft
python examples/lora_finetune.py runs/lora
waypost convert runs/lora/waypost runs/merged --to hf
"""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, TrainingArguments

from waypost.integrations.transformers import Trainer  # instead of transformers.Trainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("output", help="where the adapter and the checkpoints go")
parser.add_argument("--base", help="a model's name or folder; by default, a tiny untrained one")
options = parser.parse_args()

torch.manual_seed(0)
if options.base:
    base = AutoModelForCausalLM.from_pretrained(options.base)
else:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=64, **sizes))
model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", lora_dropout=0.05, task_type="CAUSAL_LM"))

# The task is to count in threes. Put your own tokenized texts here.
texts = [torch.arange(start, start + 48, 3) % 64 for start in range(272)]
data = [{"input_ids": text, "labels": text} for text in texts]
args = TrainingArguments(
    options.output,
    use_cpu=not torch.cuda.is_available(),
    learning_rate=1e-2,
    num_train_epochs=2,
    logging_steps=10,
    eval_strategy="steps",
    eval_steps=20,
    save_steps=20,
    save_total_limit=2,
    load_best_model_at_end=True,
)
trainer = Trainer(model, args, train_dataset=data[:256], eval_dataset=data[256:])
trainer.train()
trainer.save_model()
