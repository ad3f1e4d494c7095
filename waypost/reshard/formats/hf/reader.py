"""Reading a Hugging Face folder."""

from waypost.reshard.files.folder import SourceLocation
from waypost.reshard.files.side_files import find_config, side_files_in
from waypost.reshard.files.state_dict_reader import model_of
from waypost.reshard.files.unread import leave_unread
from waypost.reshard.formats.hf.experts import PER_EXPERT, convert_experts, is_mixtral, is_per_expert
from waypost.reshard.formats.hf.rank_files import check_sizes, join_rank_files
from waypost.reshard.formats.hf.shards import find_shards, read_shards
from waypost.reshard.formats.hf.training import StateReader, read_step
from waypost.reshard.model.contents import OPTIMIZER, Contents
from waypost.reshard.model.hf_config import use_hf_names
from waypost.reshard.model.options import ReadOptions


def read(source: SourceLocation, options: ReadOptions, read_state: StateReader = read_step) -> Contents:
    """`read_state` adds the training state, once the weights have the names that its optimizer has for them."""
    shards = find_shards(folder := source.folder, source.file)
    kind = "safetensors" if shards.files[0].endswith(".safetensors") else ".bin"
    title = f"Hugging Face, {kind}" + (f", {len(shards.files)} shards" if shards.files[1:] else "")
    contents = Contents(title, folder.url, is_hf_model=True, may_omit_tied_head=True)
    if shards.are_of_ranks:
        contents.model = model_of(join_rank_files(folder, shards.files, contents, options), contents)
    else:
        contents.model = model_of(read_shards(folder, shards, contents), contents)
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
    leave_unread(contents, folder, [*shards.files, shards.index_file, *taken])
    return contents
