"""The in-memory form of a checkpoint that every format is read into and written from. Nothing here opens a file.

`tensors` and `arithmetic` are lazy tensors. `contents` holds a checkpoint's model, optimizers and other state;
`manifest_entries` and `optimizer_states` convert those to and from waypost's and torch's forms. `architecture` says
what tensors a transformers model has, and `families` does so for a few by their config. `options` holds the user's
options.
"""
