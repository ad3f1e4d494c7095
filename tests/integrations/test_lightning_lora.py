"""A LightningModule around a peft model, whose own checkpoints hold only the adapter."""

import lightning as L
import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import waypost
from tests.integrations.lightning_fits import QUIET
from tests.integrations.tiny_models import VOCABULARY, llama, logits_of, tokenizer
from waypost.integrations.lightning import WaypostCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = torch.randint(VOCABULARY, (12, 8), generator=torch.Generator().manual_seed(0))


class Tuned(L.LightningModule):
    def __init__(self, lora):
        super().__init__()
        self.save_hyperparameters()
        self.model, self.tokenizer = peft.get_peft_model(llama(), lora), tokenizer()
        self.strict_loading = False

    def training_step(self, batch):
        return self.model(input_ids=batch, labels=batch).loss

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {name: it for name, it in checkpoint["state_dict"].items() if "lora_" in name}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.05)


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])


def fit(callback, **options):
    module = Tuned(lora())
    L.Trainer(max_epochs=2, callbacks=[callback], **QUIET).fit(module, DataLoader(TOKENS, 4), **options)
    return logits_of(module.model)


def test_a_lora_run_moves_in_from_a_ckpt_and_out_to_every_loader(tmp_path):
    truth, root = fit(ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=4)), tmp_path / "run"
    assert not torch.equal(truth, logits_of(llama()))
    assert torch.equal(fit(WaypostCheckpoint(root), ckpt_path=tmp_path / "step=4.ckpt"), truth)
    for target in ("hf", "peft", "lightning"):
        waypost.convert(root, tmp_path / target, to=target)
    torch.testing.assert_close(logits_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")), truth)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").get_vocab() == tokenizer().get_vocab()
    assert torch.equal(logits_of(peft.PeftModel.from_pretrained(llama(), tmp_path / "peft")), truth)
    assert torch.equal(logits_of(Tuned.load_from_checkpoint(tmp_path / "lightning", lora=lora()).model), truth)
