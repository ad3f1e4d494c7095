from waypost.universal_format.run_listing import open_folder

__all__ = ["open_folder"]
