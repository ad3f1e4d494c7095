"""Reading a Hugging Face folder."""

import re

from waypost.errors import some_of
from waypost.reshard.files.folder import SourceLocation
from waypost.reshard.files.side_files import find_config, side_files_in
from waypost.reshard.files.state_dict_reader import model_of
from waypost.reshard.formats.hf.experts import PER_EXPERT, convert_experts, is_mixtral, is_per_expert
from waypost.reshard.formats.hf.rank_files import check_sizes, join_rank_files
from waypost.reshard.formats.hf.shards import find_shards, read_shards
from waypost.reshard.formats.hf.training import StateReader, read_step
from waypost.reshard.model.contents import OPTIMIZER, Contents
from waypost.reshard.model.hf_config import use_hf_names
from waypost.reshard.model.options import ReadOptions

# Why a file is not read: the first pattern that matches gives the reason. Documents and images need none.
_UNREAD = (
    (r"(?i)\..*|__pycache__|(readme|licen[cs]e|notice|use_policy).*|.*\.(md|pdf|png|jpe?g|gif|svg)", None),
    (r".*\.py", "it is the model's own code, which is never run or carried over; copy it if you trust it"),
    (r"adapter_(model\..*|config\.json)", "a PEFT adapter is not merged into the model; give its file to convert it"),
    (
        r"(rng_state|scaler|training_args|(trainer|waypost)_state|optimizer|scheduler).*",
        "it is the Trainer's own state",
    ),
    (r"(?s).*", "it is none of the weights that were read, and no config or tokenizer file"),
)


def read(source: SourceLocation, options: ReadOptions, read_state: StateReader = read_step) -> Contents:
    """`read_state` adds the training state, once the weights have the names that its optimizer has for them."""
    shards = find_shards(folder := source.folder)
    kind = "safetensors" if shards.files[0].endswith(".safetensors") else ".bin"
    title = f"Hugging Face, {kind}" + (f", {len(shards.files)} shards" if shards.files[1:] else "")
    contents = Contents(title, folder.url, is_hf_model=True, may_omit_tied_head=True)
    if shards.are_of_ranks:
        contents.model = model_of(join_rank_files(folder, shards.files, contents, options), contents)
    else:
        contents.model = model_of(read_shards(folder, shards), contents)
    contents.side_files = side_files_in(folder)
    find_config(contents, folder, options)
    use_hf_names(contents, contents.config)
    # The optimizer uses the parameter names of the transformers release that trained the model. Only the user's list
    # shows whether those are per expert, and so whether to fuse the experts before or after reading it.
    is_by_expert = any(PER_EXPERT in name for name in options.names_for(OPTIMIZER) or ())
    fuses = options.spec is None and is_mixtral(contents, contents.config) and is_per_expert(contents)
    if fuses and not is_by_expert:
        contents = convert_experts(contents, contents.config, fuse=True)
    taken = read_state(contents, folder, options)
    if fuses and is_by_expert:
        contents = convert_experts(contents, contents.config, fuse=True)
    if shards.are_of_ranks:
        check_sizes(contents, options)
    used = {*(file.partition("/")[0] for file in shards.files), shards.index_file, *contents.side_files, *taken}
    unread: dict[str | None, list[str]] = {}
    for name in (name for name in folder.names() if name not in used):
        unread.setdefault(next(why for pattern, why in _UNREAD if re.fullmatch(pattern, name)), []).append(name)
    for why, names in unread.items():
        if why is not None:
            contents.leave_behind(some_of(names, 12), why)
    return contents
