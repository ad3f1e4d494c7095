"""Saving and restoring the state of a training run.

`state` names what is saved, `coordination` is how the ranks agree, and `levels` is what the nodes keep. `save` and
`restore` are the two paths, and `engine` is the interface to both. `torch_compat` and `device` hide torch and CUDA.
The public names are in `checkpointer`, `one_shot`, `opened`, `follower`, `markers` and `reports`.
"""
