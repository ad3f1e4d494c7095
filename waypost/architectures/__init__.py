"""What the installed transformers knows of a model: its tensors, and how `save_pretrained` stores them.

`describing` builds the model on the meta device, and `tracing` records transformers' own conversions. With them,
`answering` serves a conversion, which never imports torch, from the process of `__main__`.
"""
