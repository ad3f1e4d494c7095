"""Checkpoints that are one file: what `torch.save` writes, and safetensors."""

from waypost.reshard.files.folder import Folder
from waypost.reshard.files.layout import File
from waypost.reshard.files.output import Output
from waypost.reshard.files.safetensors import is_safetensors
from waypost.reshard.files.state_tree import fill_from_tree
from waypost.reshard.files.torch_archive import read_torch
from waypost.reshard.files.torch_tree import torch_tree
from waypost.reshard.files.torch_writer import torch_segments
from waypost.reshard.formats.one_file_safetensors import fill_from_safetensors, segments_of
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.options import ReadOptions, WriteOptions


def read(folder: Folder, reading: ReadOptions, file: str) -> Contents:
    where, head = folder.describe(file), folder.read(file, 0, min(folder.size(file), 32))
    if is_safetensors(head) or (file.endswith(".safetensors") and not head.startswith(b"PK")):
        fill_from_safetensors(contents := Contents("safetensors", where), folder, file, reading)
        return contents
    saved = read_torch(folder, file)
    is_lightning = isinstance(saved, dict) and "pytorch-lightning_version" in saved
    fill_from_tree(contents := Contents("Lightning" if is_lightning else "torch.save", where), saved, reading)
    return contents


def write(contents: Contents, writing: WriteOptions) -> Output:
    if writing.format == "safetensors":
        return Output([File("", segments_of(contents))], single_file=True)
    tree = torch_tree(contents, by_name=False, weights_only=True)
    is_bare = writing.only and not contents.optimizers and not contents.rest
    return Output([File("", torch_segments(tree[MODEL] if is_bare else tree))], single_file=True)
