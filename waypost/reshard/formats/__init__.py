"""Reading and writing each checkpoint format, with one module or folder for each.

`registry` has the table of formats, `detect` finds which one a location holds, and `source` reads it with the user's
options and spec. `native` reads waypost's own forms, which `sharded` and `zarr` write. `per_rank` is for layouts that a
spec describes, and so is not in the table.
"""
