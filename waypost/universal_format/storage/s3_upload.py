from waypost.universal_format.storage.base import part_bytes

__all__ = ["part_bytes"]
