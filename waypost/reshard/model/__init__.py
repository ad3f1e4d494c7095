"""The in-memory form of a checkpoint that every format is read into and written from. Nothing here opens a file.

`tensors` and `arithmetic` are lazy tensors. `contents` holds a checkpoint's model, optimizers and other state;
`manifest_entries` and `optimizer_states` convert those to and from waypost's and torch's forms. `hf_config` checks a
model against its transformers config. `options` holds the user's options.
"""
