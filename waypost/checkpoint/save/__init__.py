"""The save path. docs/save-path.md has its state diagram.

Follow a save through five files: `capturer` (on the training thread), `scheduler` (moves it from thread to thread),
`stager` (copies it into a staging slot), `finalizer` (makes the slot a whole checkpoint) and `committer` (writes it to
the root). `states` lists what they hand to each other, and the engine uses them only through `saver`.

The folders, each of which imports only earlier ones: `cleanup` (what is deleted, and when), `slots` (staging memory),
`tensors` (freezing, copying and checking tensors) and `support` (the other collaborators of the five).
"""
