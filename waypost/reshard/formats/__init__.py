"""Reading and writing each checkpoint format, with one module or folder for each.

`registry` has the table of formats, and `source` detects which one a location holds and reads it. `native` reads
waypost's own forms, which `sharded` and `zarr` write. `per_rank` is for layouts that a spec describes.
"""
