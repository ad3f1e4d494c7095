"""Reading a Megatron checkpoint: find the iteration, read it in either format, and check it against its args."""

import re

from waypost.errors import CorruptError, MismatchError, NotFoundError, some_of
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.locations import SourceLocation
from waypost.reshard.formats.megatron import ranks, torch_dist
from waypost.reshard.formats.megatron.gpt import OUTPUT, infer_args
from waypost.reshard.formats.megatron.layout import RELEASE, TRACKER, config_of, iteration_folder
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.options import ReadOptions

# Where the args and the tensors differ in one of these, files are missing or mixed.
_CHECKED = ("hidden_size", "num_experts", "moe_shared_expert_intermediate_size")
_CHECKED_IF_HELD = {"ffn_hidden_size", "moe_ffn_hidden_size"}
_UNTIED = "untie_embeddings_and_output_weights"


def read(source: SourceLocation, options: ReadOptions) -> Contents:
    folder = _iteration_in(source.folder, options.step) if TRACKER in source.folder.names() else source.folder
    has_ranks = any(re.fullmatch(ranks.FOLDER, name) for name in folder.names())
    contents = ranks.read(folder, options) if has_ranks else torch_dist.read(folder, options)
    inferred, args = infer_args(contents), config_of(contents.rest)
    for key in (*_CHECKED, *sorted(inferred.keys() & _CHECKED_IF_HELD)):
        if key in args and args[key] != inferred.get(key, 0):
            raise MismatchError(
                f"the args of {folder.url} have {key} {str(args[key])[:40]}, and its tensors "
                f"{inferred.get(key, 'none')}; copy all files of one checkpoint again"
            )
    # A tensor that every layer lacks shows only in the args.
    for key in ("add_bias_linear", "add_qkv_bias", "qk_layernorm"):
        if args.get(key) is True and not inferred[key]:
            raise MismatchError(f"the args of {folder.url} have {key}, and it lacks those tensors")
    if args.get(_UNTIED) and not inferred[_UNTIED]:
        raise MismatchError(f"the args of {folder.url} say that it is untied, and it has no {OUTPUT}")
    contents.config |= inferred
    if folder.url.endswith(f"/{RELEASE}") and not contents.step:
        contents.step = None
    return contents


def _iteration_in(folder: Folder, step: int | None) -> Folder:
    text = folder.text(TRACKER).strip() if step is None else str(step)
    if not re.fullmatch(rf"[0-9]{{1,18}}|{RELEASE}", text):
        raise CorruptError(f"{folder.describe(TRACKER)} should hold an iteration or `{RELEASE}`, not {text[:40]!r}")
    if not (found := folder.sub(name := RELEASE if text == RELEASE else iteration_folder(int(text)))).names():
        saved = some_of(name for name in folder.names() if name.startswith(("iter_", RELEASE)))
        asked = f"{TRACKER} names it" if step is None else f"step {step} is asked for"
        raise NotFoundError(f"{folder.describe(name)} is missing or empty, and {asked}; there is {saved or 'no other'}")
    return found
