"""Carrying side files and header metadata to the target, and naming every file that does not get there."""

import posixpath
import re

from waypost.errors import some_of
from waypost.reshard.files.folder import Folder, folder_or_file
from waypost.reshard.files.output import Output, OutputFile, TensorSegment
from waypost.reshard.files.safetensors import take_metadata
from waypost.reshard.files.side_files import CONFIG_FILE, METADATA_FILE, as_file, keep_generated_config
from waypost.reshard.files.unread import leave_files
from waypost.reshard.formats.registry import Format
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.options import ReadOptions
from waypost.universal_format.manifest import SIDE_FOLDER


def drop_hashes(contents: Contents) -> None:
    """Take the hashes of the tensors out of the metadata, for a conversion that changes them."""
    if stale := [key for key in contents.metadata if re.fullmatch(r"sshs_\w+_hash|modelspec\.hash_\w+", key)]:
        contents.metadata = {key: text for key, text in contents.metadata.items() if key not in stale}
        contents.leave_behind(f"the header's {some_of(stale)}", "it is a hash of the tensors as they were")


def place_side_files(contents: Contents, target: Format, output: Output) -> None:
    """Put into a subfolder what the writer has not placed itself, or else record it as left behind."""
    from waypost.reshard.formats.hf.base import base_list

    metadata = take_metadata(contents)
    if not target.writes_side_files and not output.single_file:
        keep_generated_config(contents)
        files = contents.side_files | ({METADATA_FILE: as_file(metadata)} if metadata else {}) | base_list(contents)
        added = [OutputFile(f"{SIDE_FOLDER}/{name}", [TensorSegment(data)]) for name, data in files.items()]
        output.files += added
        output.carried = [*output.carried, *(file.path for file in added)]
        return
    why = "one file has no place for them" if output.single_file else f"the {target.name} format has no place for them"
    written = {path.rpartition(f"/{SIDE_FOLDER}/")[2] for path in output.paths}
    if lost := [name for name in contents.side_files if name not in written]:
        contents.leave_behind(some_of(lost, len(lost)), f"{why}; --config brings them back")
    if metadata:
        contents.leave_behind(
            f"the header's {some_of(metadata, len(metadata))}", "only safetensors files have a header"
        )


def leave_other_files(contents: Contents, url: str, options: ReadOptions, read: Folder, config: Folder | None) -> None:
    """Record the files that were not read: those of the source at `url`, of `--config` and of an adapter's base."""
    folders: list[Folder] = list(filter(None, (read, config, contents.base)))
    used = {folder.storage.describe(path) for folder in folders for path in folder.stamps}
    # A config is read for its settings even where it is no model's, and then it is not carried.
    is_carried = CONFIG_FILE in contents.side_files
    used -= {folder.describe(name) for folder in folders for name in [CONFIG_FILE] * (not is_carried) + ["params.json"]}
    seen = set()
    for place in (url, options.config, contents.base and contents.base.url):
        if place is not None:
            folder, file = folder_or_file(place, options.storage_options)
            prefix = "" if place is url else f"{posixpath.basename(folder.url.rstrip('/'))}/"
            if file is None and folder.url not in seen:
                leave_files(contents, folder, used, prefix)
                seen.add(folder.url)
