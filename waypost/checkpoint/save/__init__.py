"""The save path.

In order: `saver` (on the training thread: walk the state and `freeze` it), `pipeline` (the threads behind it), `stager`
(agree on a layout, copy into one of the `slots`), `sealer` (checksums, manifest, parity), `local_disk`, and `committer`
(write to the root, commit, apply `retention`).

Beside them: `claiming` and `branching` (becoming the root's writer, and of which run), `failures` (what the program is
told), and `leftovers` and `dead_runs` (what ended processes left on this node).
"""
