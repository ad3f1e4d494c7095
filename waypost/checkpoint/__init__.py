"""Saving and restoring the state of a training run. It may import `universal_format`, and nothing above it.

The save path, in order: `saver` (on the training thread: `walk` the state and `freeze` it), `pipeline` (the threads
behind it), `stager` (agree on a layout, copy into a slot), `sealer` (checksums, manifest, parity), `local_disk`, and
`committer` (write to the root and commit).
The restore path: `restore` (the rounds), `choice` (which checkpoint), `matching` (state against checkpoint), `reads`.
Ranks agree through `peers`; `cluster` and `levels` are the nodes and what they keep; `session` ends it all.
The public names are in `checkpointer`, `one_shot`, `opened`, `markers`, `reports`, `data` and `workers`.
"""
