"""Writing waypost's consolidated form, which is Zarr v3 with one array for each tensor."""

from functools import partial

from waypost.reshard.files.output import Band, Digests, Output
from waypost.reshard.formats.native import producer
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.manifest_entries import flatten
from waypost.reshard.model.options import WriteOptions
from waypost.universal_format.manifest import MANIFEST_FILE
from waypost.universal_format.rank_files import index_file
from waypost.universal_format.zarr_reader import node_path
from waypost.universal_format.zarr_writer import ZarrWriter, array_folder, bands, encode_nodes


def write(contents: Contents, options: WriteOptions) -> Output:
    flat = flatten(contents)
    writer = ZarrWriter(list(flat.entries.values()))

    def closing(digests: Digests) -> list[tuple[str, bytes]]:
        return writer.closing_files(
            values=flat.values,
            digests=digests.bands,
            step=contents.step,
            metrics=contents.metrics,
            lineage=contents.lineage,
            producer=producer(contents),
            generators=contents.generators,
            non_finite=contents.non_finite,
        )

    cut = [
        Band(entry.name, flat.tensors[entry.name], box, partial(writer.encode_band, entry, box))
        for entry in flat.tensor_entries
        for box in bands(entry)
    ]
    tensors = {entry.name for entry in flat.tensor_entries}
    nodes = encode_nodes({array_folder(name, tensors): {} for name in tensors}, None)
    return Output([], closing, cut, closing_paths=[*map(node_path, nodes), index_file(0), MANIFEST_FILE])
