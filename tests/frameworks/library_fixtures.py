"""Makes tests/fixtures/libraries.tar.xz: tiny models as diffusers, timm and sentence-transformers save them.

Run `python -m tests.frameworks.library_fixtures` in the environment of scripts/test-frameworks.
"""

import os
import sys
import tarfile
import tempfile
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import diffusers
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

from tests.integrations.tiny_models import tokenizer

VIT = {"img_size": 8, "patch_size": 4, "embed_dim": 6, "depth": 1, "num_heads": 2}
LORA_SETTINGS = {"r": 2, "lora_alpha": 6, "target_modules": ["to_q"]}


def import_timm():
    """timm imports torchvision, whose builds each need their own torch. Building and loading a model uses none of it.

    Both are hidden again afterwards, or transformers would take them for installed.
    """
    parts = ("", ".datasets", ".models", ".models.feature_extraction", ".ops", ".transforms", ".transforms.functional")
    stand_ins = {f"torchvision{part}": MagicMock() for part in parts}
    stand_ins["torchvision.ops.misc"] = MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (torch.nn.Module,), {}))
    sys.path.append(os.environ.get("WAYPOST_TIMM", f"{sys.prefix}/timm"))
    sys.modules.update(stand_ins)
    try:
        return import_module("timm")
    finally:
        sys.path.pop()
        for name in (*stand_ins, "timm"):
            sys.modules.pop(name, None)


def randomised(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    return randomised(diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=2, attention_head_dim=2, **blocks))


def wan():
    """It keeps some modules in float32."""
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "text_dim": 4, "freq_dim": 8, "ffn_dim": 8}
    return randomised(diffusers.WanTransformer3DModel(in_channels=2, out_channels=2, num_layers=1, **sizes))


def vit(timm):
    return randomised(timm.create_model("vit_tiny_patch16_224", num_classes=5, **VIT))


def save_vit(timm, model, folder):
    timm.models.save_for_hf(model, folder, model_args=VIT, safe_serialization=True)


def sentences(folder):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=64, max_position_embeddings=16, **sizes)).save_pretrained(
        folder
    )
    (words := tokenizer()).chat_template = None
    words.save_pretrained(folder)
    parts = [modules.Transformer(str(folder)), modules.Pooling(8, "max"), modules.Dense(8, 6), modules.Normalize()]
    return randomised(sentence_transformers.SentenceTransformer(modules=parts, device="cpu"))


def save_lora(folder, name="lora.safetensors"):
    weights = {"mid.to_q.lora_A.weight": torch.randn(2, 4), "mid.to_q.lora_B.weight": torch.randn(4, 2)}
    options = {"weight_name": name, "unet_lora_adapter_metadata": LORA_SETTINGS}
    diffusers.StableDiffusionPipeline.save_lora_weights(folder, weights, **options)


def make(top):
    model, timm = unet(), import_timm()
    diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).save_pretrained(top / "pipeline")
    model.save_pretrained(top / "shards", max_shard_size="6KB")
    model.half().save_pretrained(top / "shards", max_shard_size="3KB", variant="fp16")
    model.save_pretrained(top / "pipeline/unet", variant="fp16")
    wan().save_pretrained(top / "wan")
    diffusers.WanTransformer3DModel.from_pretrained(top / "wan", torch_dtype=torch.bfloat16).save_pretrained(
        top / "wan-bfloat16"
    )
    save_vit(timm, vit(timm), top / "timm")
    with tempfile.TemporaryDirectory() as folder:
        (model := sentences(folder)).save(str(top / "sentences"))
    (top / "sentences/README.md").write_text("A model card.\n")
    torch.save(randomised(model).state_dict(), top / "sentences.pt")
    save_lora(top)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make(Path(folder))
        with tarfile.open(Path(__file__).parents[1] / "fixtures/libraries.tar.xz", "w:xz") as archive:
            archive.add(folder, arcname=".")
