"""Planning a conversion and writing its files.

`plan` lays out the output, and `tasks` cuts it up. `run` executes the tasks, on threads or through `ray_executor`, and
records them in the `journal`. `destination` installs the result, and `overwrite` says which files it may replace.
"""
