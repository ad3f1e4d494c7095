"""Which files are side files, by the names that loaders ask for.

A looser rule would carry a user's hf_tokens.txt or wandb_config.json into a model that is then published.
"""

import re
from collections.abc import Collection

_VOCABULARY = (
    r"(tokenizer(\.\d+)*|vocab|tekken)\.json|(merges|vocab)\.txt|[\w-]+\.tiktoken|(source|target)\.spm"
    r"|tokenizer\.model(\.v\d+)?|(spiece|spm(_char)?|sentencepiece(\.bpe)?|tiktoken)\.model"
)
_TOKENIZER = rf"{_VOCABULARY}|(tokenizer_config|added_tokens|special_tokens_map|normalizer)\.json"
_PROCESSOR = r"((video_pre|pre)?processor|audio_tokenizer)_config\.json"
_TEMPLATES_FOLDER = "additional_chat_templates"
_TOKENIZER_TEMPLATE = rf"chat_template\.jinja|{_TEMPLATES_FOLDER}/.*"
_TEMPLATE = rf"{_TOKENIZER_TEMPLATE}|chat_template\.json"
_SETTINGS = (
    r"((generation|sentence_\w+|quant|quantize|hf_quant)_)?config\.json|(config_sentence_transformers|modules)\.json"
)
# What only the tokenizer or processor of a few models asks for, such as the voices of Bark and Qwen2.5-Omni.
_OF_FEW_MODELS = (
    r"((entity|target)_vocab|vocab-(src|tgt)|word_(shape|pronunciation)|byte_maps|emoji|alphabet)\.json"
    r"|dict\.txt|bpe\.codes|prophetnet\.tokenizer|speaker_embeddings_path\.json|spk_dict\.pt"
)
# The folder of a further part of a processor, such as InstructBLIP's qformer_tokenizer.
PART_FOLDER = r"(\w+_)?(tokenizer|processor|feature_extractor)"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# Folders of speech models that are read whole, each with the side file that tells of it.
_SPEECH_FOLDERS = {"language_model": "alphabet.json", "speaker_embeddings": "speaker_embeddings_path.json"}
# Files of two sets do not fit together, so a set with a file of the first pattern replaces all those of the second.
_REPLACED_TOGETHER = (
    (_VOCABULARY, _TOKENIZER),
    (_PROCESSOR, _PROCESSOR),
    (_TEMPLATE, _TEMPLATE),
    (r"tokenizer_config\.json", _TOKENIZER_TEMPLATE),  # It may hold a template, which such a file would override.
)


def is_side_file(name: str) -> bool:
    return is_processor_file(name) or bool(re.fullmatch(_SETTINGS, name))


def is_processor_file(path: str) -> bool:
    """Whether a side file belongs to the tokenizer or the processor."""
    folders = "|".join((PART_FOLDER, *_SPEECH_FOLDERS))
    return bool(re.fullmatch(f"{_TOKENIZER}|{_PROCESSOR}|{_TEMPLATE}|{_OF_FEW_MODELS}|({folders})/.*", path))


def is_loaded_unasked(name: str) -> bool:
    """Whether an old file of this name would change a new model that is written beside it."""
    return is_side_file(name) and not re.fullmatch(_OF_FEW_MODELS, name)


def is_of_a_part(path: str) -> bool:
    """Whether a loader reads this file in a further tokenizer's folder. An audio tokenizer has weights."""
    name = path.partition("/")[2]
    return is_side_file(name) or name in _WEIGHT_FILES


def whole_folders(names: Collection[str]) -> list[str]:
    """The subfolders of which every file is a side file, for a model's folder that has these `names`."""
    return [_TEMPLATES_FOLDER, *(folder for folder, sign in _SPEECH_FOLDERS.items() if sign in names)]


def not_replaced(paths: Collection[str], preferred: Collection[str]) -> list[str]:
    """The `paths` that may stay beside the `preferred` ones."""
    groups = [group for sign, group in _REPLACED_TOGETHER if any(re.fullmatch(sign, path) for path in preferred)]
    return [path for path in paths if not any(re.fullmatch(group, path) for group in groups)]
