"""Reading a Hugging Face folder."""

from waypost.reshard.files.folder import SourceLocation
from waypost.reshard.files.side_files import find_config, side_files_in
from waypost.reshard.files.state_dict_reader import model_of
from waypost.reshard.files.unread import leave_unread
from waypost.reshard.formats.hf.names import ONE_EXPERT, apply_spec, use_live_names
from waypost.reshard.formats.hf.rank_files import check_sizes, join_rank_files
from waypost.reshard.formats.hf.shards import find_shards, read_shards
from waypost.reshard.formats.hf.training import StateReader, read_step
from waypost.reshard.model.contents import OPTIMIZER, Contents
from waypost.reshard.model.families import built_in_architecture
from waypost.reshard.model.options import ReadOptions


def read(source: SourceLocation, options: ReadOptions, read_state: StateReader = read_step) -> Contents:
    """`read_state` adds the training state, once the weights have the names that its optimizer has for them."""
    shards = find_shards(folder := source.folder, source.file)
    kind = "safetensors" if shards.files[0].endswith(".safetensors") else ".bin"
    title = f"Hugging Face, {kind}" + (f", {len(shards.files)} shards" if shards.files[1:] else "")
    contents = Contents(title, folder.url, is_hf_model=True)
    if shards.are_of_ranks:
        contents.model = model_of(join_rank_files(folder, shards.files, contents, options), contents)
    else:
        contents.model = model_of(read_shards(folder, shards, contents), contents)
    contents.side_files = side_files_in(folder)
    find_config(contents, folder, options)
    contents.base_weights = contents.weights.copy
    # The optimizer uses the parameter names of the transformers release that trained the model. Only the user's list
    # shows whether those are per expert, and so whether to stack the experts before or after reading it.
    is_by_expert = any(map(ONE_EXPERT.search, options.names_for(OPTIMIZER) or ()))
    known = built_in_architecture(contents.config, contents.model)
    use_live_names(contents, options, keeps_names=is_by_expert)
    taken = read_state(contents, folder, options)
    if is_by_expert and known and known.spec and options.spec is None and any(map(ONE_EXPERT.search, contents.model)):
        apply_spec(contents, known.spec, to_live=True)
    if shards.are_of_ranks:
        check_sizes(contents, options)
        if contents.unconfirmed and options.live is None:
            contents.note(contents.unconfirmed)
    leave_unread(contents, folder, [*shards.files, shards.index_file, *taken])
    return contents
