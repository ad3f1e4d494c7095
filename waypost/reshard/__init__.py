"""Conversion between checkpoint formats and layouts. It copies boxes between files, and never imports torch.

Each layer imports only those before it: `model` (a checkpoint's contents, as lazy tensors), `files` (file encodings),
`spec` (renaming and resharding rules), `formats` (readers and writers) and `execute` (planning and writing). On top,
`api` has `convert`, `reader` serves other frameworks' checkpoints to `waypost.load`, and `diff` compares two.
"""
