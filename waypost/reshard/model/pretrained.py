"""What a checkpoint records of the transformers and peft models in it, so that they can be exported without either.

Under one key of the state lie files, each a tensor of bytes. One of them holds a `PretrainedRecord` as JSON. Every
tensor name in the record is a name in the saved module.
"""

from typing import Any, Literal

from msgspec import Struct

PRETRAINED = "pretrained"
RECORD_FILE = "record.json"
PROCESSOR_FOLDER = "processor/"
HOW_TO_RECORD = (
    "Give the folder with its adapter_config.json as --config. A run records the settings itself if its state has "
    "waypost.integrations.pretrained.pretrained_state"
)


def model_folder(key: str) -> str:
    """The prefix of the files that belong to the module under `key`: its config and its generation config."""
    return f"models/{key}/"


class LoraRecord(Struct, omit_defaults=True):
    """One adapter's update of one weight."""

    # The weight's name once the adapter's layers have been taken away.
    weight: str
    # How B @ A becomes the weight's shape. "transposed" is a layer with fan_in_fan_out.
    kind: Literal["linear", "transposed", "embedding", "convolution", "experts", "transposed experts"]
    a: str
    b: str
    scaling: float
    # DoRA's lengths, and the bias of B.
    magnitude: str | None = None
    bias: str | None = None


class TokensRecord(Struct):
    """Trainable tokens: rows of a weight that another tensor replaces."""

    weight: str
    rows: list[int]
    values: str


class AdapterRecord(Struct, omit_defaults=True):
    # What adapter_config.json holds.
    config: dict[str, Any] = {}
    # By the name in adapter_model.safetensors.
    tensors: dict[str, str] = {}
    # Why the adapter's file cannot be made from the saved tensors.
    refusal: str | None = None


class MergeRecord(Struct, omit_defaults=True):
    """How the active adapters become part of the base model."""

    # The prefix of each of peft's layers, and that of the layer inside it which takes its place.
    unwrapped: dict[str, str] = {}
    updates: list[LoraRecord] = []
    tokens: list[TokensRecord] = []
    refusal: str | None = None


class ModelRecord(Struct, omit_defaults=True):
    # What the names of the transformers model begin with.
    prefix: str = ""
    # The weights that transformers ties again when it loads the model, each with the weight that it takes.
    tied: dict[str, str] = {}
    # `save_pretrained` writes the tensors under the names that the live model has.
    is_stored_as_it_is: bool = False
    adapters: dict[str, AdapterRecord] = {}
    merge: MergeRecord | None = None


class PretrainedRecord(Struct, omit_defaults=True):
    # By the module's key in the state.
    models: dict[str, ModelRecord] = {}
    # How Accelerate's own checkpoints of this run would be laid out: a value of `stock.layouts.LAYOUTS`.
    layout: str = "plain"
    # What whoever exports the model should know.
    notes: list[str] = []
