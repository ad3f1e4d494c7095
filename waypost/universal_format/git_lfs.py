"""Recognising the pointer that a clone without Git LFS leaves in place of each large file."""

from waypost.errors import CorruptError

MAX_POINTER_BYTES = 1024
_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(head: bytes, where: str) -> None:
    if head.startswith(_POINTER):
        raise CorruptError(f"{where} is a Git LFS pointer and not the file itself; run `git lfs pull`")
