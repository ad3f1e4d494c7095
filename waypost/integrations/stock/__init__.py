"""Going on from the folders that transformers' own `Trainer` and Accelerate's `save_state` write. They are only read.

`folder` knows their files, `names` gives the saved weights the live model's names, `loading` fills the live objects,
and `choice` decides between a folder and the root.
"""
