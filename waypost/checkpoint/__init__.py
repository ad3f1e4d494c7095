"""Saving and restoring the state of a training run. It may import `universal_format`, and nothing above it.

The save path, in order: `saver` (the pipeline), `walk` (state to leaves), `freeze` (hold their values), `stager`
(agree on a layout, copy into a slot), `committer` (write and commit).
The restore path: `restore` (the rounds), `matching` and `optimizer_matching` (state against checkpoint), `reads`.
Ranks agree through `peers`. The public names are in `checkpointer`, `one_shot`, `opened`, `markers` and `data`.
"""
