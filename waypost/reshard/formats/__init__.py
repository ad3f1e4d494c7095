"""Reading and writing each checkpoint format, with one module or folder for each.

`registry` has the table of formats, and `source` detects which one a location holds and reads it. `native` reads
waypost's own forms and writes the sharded one; `zarr` writes the other. `per_rank` is for layouts that specs describe.
"""
